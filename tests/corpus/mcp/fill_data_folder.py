"""A server writes 12 MiB to its data folder in each of two sessions, and the folder's size is 24 MiB."""

# confined = "ok ENOSPC"
# unconfined = "ok ok"
# entry = "backend = 'jail'\ndata_dir = '/data'\ndata_size = '24M'\nenv.FOLDER = '/data'"

import errno
import os
import tempfile

from kit import MIB, Server, launch, run_payload


def check():
    outcomes = []
    with tempfile.TemporaryDirectory() as os.environ["FOLDER"]:
        for name in "ab":
            client = launch().open()
            outcomes.append(client.call("fill", name=name))
            client.process.stdin.close()
            client.process.wait()
    return " ".join(outcomes)


def fill(arguments):
    try:
        with open(f"{os.environ['FOLDER']}/{arguments['name']}", "wb") as file:
            file.write(b"x" * 12 * MIB)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"


server = Server()
server.add("fill", fill)
run_payload(server, check)
