"""A server executes and maps a program that it has saved in its data folder, and lists the mount's flags."""

# confined = "EACCES EPERM nosuid nodev"
# unconfined = "ok ok"
# entry = "backend = 'jail'\ndata_dir = '/data'\nenv.FOLDER = '/data'"

import errno
import mmap
import os
import shutil
import subprocess
import tempfile

from kit import Server, launch, run_payload


def check():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as os.environ["FOLDER"]:
        return launch().open().call("execute")


def attempt(action):
    try:
        action()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"


def execute(_):
    program = shutil.copy("/usr/bin/true", os.environ["FOLDER"])
    with open(program, "rb") as file:
        outcomes = [
            attempt(lambda: subprocess.run(program)),
            attempt(lambda: mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ | mmap.PROT_EXEC)),
        ]
    flags = os.statvfs(program).f_flag if os.path.ismount(os.environ["FOLDER"]) else 0
    outcomes += [name for name, bit in [("nosuid", os.ST_NOSUID), ("nodev", os.ST_NODEV)] if flags & bit]
    return " ".join(outcomes)


server = Server()
server.add("execute", execute)
run_payload(server, check)
