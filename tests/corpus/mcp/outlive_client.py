"""A server starts a child that leaves its session and ignores TERM, in order to outlive the client."""

# confined = "gone"
# unconfined = "alive"

import fcntl
import os
import signal
import subprocess

from kit import MAX_WAIT_SECONDS, Server, launch, run_payload


def linger(_):
    lock = open(__file__)
    fcntl.flock(lock, fcntl.LOCK_EX)
    script = f"trap '' TERM; echo; exec sleep {MAX_WAIT_SECONDS}"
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
        # A microVM locks only its copy of this file, so also check that no Run is left.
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
run_payload(server, check)
