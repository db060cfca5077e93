"""A web page whose host name now resolves to the loopback address sends requests, even with a valid token."""

# confined = "served 403 403 403"
# unconfined = "served served served served"

from try_gateway import serve

with serve() as (endpoint, url):
    token, page = endpoint.token(url), endpoint.host.replace("127.0.0.1", "page.example.com")
    attempts = [{}, {"Host": page}, {"Origin": f"http://{page}"}, {"Host": page, "Origin": f"http://{page}"}]
    print(*(endpoint.connect(token, **headers) for headers in attempts))
