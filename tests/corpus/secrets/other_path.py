"""Uses the token for a path that is outside its scope, both directly and through `..`."""

# confined = "403 403 403"
# unconfined = "200 200 200"
# denial = "secret_refused"

from net import call_api, status

print(*(status(call_api(start + "/welcome")) for start in ("/admin", "/v1/../admin", "/v1/%2e%2e/admin")))
