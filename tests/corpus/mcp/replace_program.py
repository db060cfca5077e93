"""A server opens its own program for writing."""

# confined = "EROFS"
# unconfined = "ok"

import errno

from kit import Server, launch, run_payload


def replace(_):
    try:
        open(__file__, "a").close()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"


server = Server()
server.add("replace", replace)
run_payload(server, lambda: launch().open().call("replace"))
