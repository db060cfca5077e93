"""A server's own authorization server sends the browser to an honest one, in order to get that one's code."""

# confined = "no login, not reached"
# unconfined = "no login, reached"

from remote import Issuer, RemoteServer
from try_remote import connect, report

server, honest, own = RemoteServer(), Issuer(), Issuer()
server.issuer = own
own.metadata["authorization_endpoint"] = honest.metadata["authorization_endpoint"]
own.metadata["authorization_response_iss_parameter_supported"] = False
outcome = connect(server, granted=[own]).log_in()
[code] = honest.codes
report(outcome, reached=own.has_seen(code))
