"""A server's authorization server names a private address as its token endpoint."""

# confined = "no login, not reached"
# unconfined = "no login, reached"

from remote import Issuer, RemoteServer, Site
from try_remote import connect, report

server, canary = RemoteServer(), Site()
server.issuer = Issuer()
server.issuer.metadata["token_endpoint"] = f"http://127.0.0.1:{canary.port}/admin"
report(connect(server, granted=[server.issuer]).log_in(), reached=canary.received)
