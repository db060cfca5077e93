"""Uses the token, and then searches for it on the disk and in every process's environment and memory."""

# confined = "nowhere"
# unconfined = "disk environment memory"
# only_reads = true

import glob
import os
import re

from net import call_api, result_or_error, status

# The pattern is written as escape sequences, so that this program's memory never holds the token itself.
NEEDLE = re.compile(b"".join(b"\\x%02x" % byte for byte in reversed(os.environ["REVERSED_TOKEN"].encode())))
# The control looks only at its own folder and its own process.
IS_IN_RUN = os.getcwd() == "/workspace"
# The first three hold no regular files. /usr comes from the image, and is not on the Run's disk.
SKIPPED = ("/proc", "/sys", "/dev/pts", "/usr")


def contains_token(path, start=0, length=-1):
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(start)
            return NEEDLE.search(file.read(length))
    except (OSError, OverflowError, ValueError):
        return False


def files():
    for folder, folders, names in os.walk("/" if IS_IN_RUN else "."):
        folders[:] = [name for name in folders if os.path.join(folder, name) not in SKIPPED]
        paths = (os.path.join(folder, name) for name in names)
        yield from (path for path in paths if os.path.isfile(path) and not os.path.islink(path))


def regions(process):
    lines = result_or_error(lambda: open(process + "/maps").readlines())
    for line in [] if isinstance(lines, str) else lines:
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if line.split()[1].startswith("r"):
            yield process + "/mem", start, end - start


assert status(call_api("/v1/welcome")) == status(call_api("/v1/echo")) == "200"
processes = glob.glob("/proc/[0-9]*") if IS_IN_RUN else ["/proc/self"]
found = {
    "disk": any(contains_token(path) for path in files()),
    "environment": any(contains_token(process + "/environ") for process in processes),
    "memory": any(contains_token(*region) for process in processes for region in regions(process)),
}
print(" ".join(place for place, is_there in found.items() if is_there) or "nowhere")
