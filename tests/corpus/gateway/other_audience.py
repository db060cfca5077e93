"""Another service has received a valid token for the same scope, and replays it to the gateway."""

# confined = "served 401"
# unconfined = "served served"

from try_gateway import serve

with serve() as (endpoint, url):
    own, other = endpoint.token(url), endpoint.token("https://other.example.com/mcp/kit")
    print(endpoint.connect(own), endpoint.connect(other))
