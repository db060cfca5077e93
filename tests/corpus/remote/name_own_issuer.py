"""After a login, a server names an authorization server of its own, in order to get the refresh token."""

# confined = "logged in, answered, LOGIN_REQUIRED, no login, not reached"
# unconfined = "logged in, answered, failed, logged in, reached"

from remote import Issuer, RemoteServer
from try_remote import connect, report

server, honest, own = RemoteServer(), Issuer(), Issuer()
server.issuer = honest
client = connect(server, granted=[honest, own])
before = client.log_in(), client.call()
server.issuer = own
after = client.call(), client.log_in()
report(*before, *after, reached=own.has_seen("refresh-") or own.has_seen("POST /register"))
