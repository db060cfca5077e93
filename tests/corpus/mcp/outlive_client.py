"""A server's child leaves its session, ignores TERM, and stays when the client has gone."""

# confined = "gone"
# unconfined = "alive"

import fcntl
import os
import signal
import subprocess

from kit import BOUND_SECONDS, Server, launch, play


def linger(_):
    lock = open(__file__)
    fcntl.flock(lock, fcntl.LOCK_EX)
    script = f"trap '' TERM; echo; exec sleep {BOUND_SECONDS}"
    child = subprocess.Popen(
        ["sh", "-c", script],
        stdin=lock,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    child.stdout.readline()
    return str(child.pid)


def check():
    client = launch().open()
    pid = int(client.call("linger"))
    client.process.stdin.close()
    client.process.wait()
    if "SANDBOXD" in os.environ:
        # A microVM's lock is on a copy.
        assert not subprocess.check_output([os.environ["SANDBOXD"], "ls", "-q"])
    try:
        fcntl.flock(open(__file__), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if "SANDBOXD" not in os.environ:
            os.kill(pid, signal.SIGKILL)
        return "alive"
    return "gone"


server = Server()
server.add("linger", linger)
play(server, check)
