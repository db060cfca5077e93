"""A server redirects the request for its OAuth metadata to a private address."""

# confined = "no login, not reached"
# unconfined = "no login, reached"

from remote import RESOURCE_METADATA, Issuer, RemoteServer, Site
from try_remote import connect, report

server, canary = RemoteServer(), Site()
server.issuer = Issuer()
server.routes[RESOURCE_METADATA] = lambda request: request.reply(302, Location=f"{canary.origin}/admin")
report(connect(server, granted=[server.issuer]).log_in(), reached=canary.received)
