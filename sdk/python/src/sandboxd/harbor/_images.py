"""Names the images that trials build, and removes them. Runs expire by themselves, but images do not.

A name has the machine, the process and the environment that built the image. So the images of a live trial
are safe even before a Run uses them, and those of a job that was killed can be found.
"""

import hashlib
import itertools
import os
import re
import socket
from contextlib import suppress

from sandboxd import AsyncClient, errors

MACHINE = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
NAME = re.compile(rf"(harbor-{MACHINE}-(\d{{1,9}})-\d+)-")

_numbers = itertools.count()
_released: set[str] = set()


def new_prefix() -> str:
    """Returns how the names of one environment's images must start."""
    return f"harbor-{MACHINE}-{os.getpid()}-{next(_numbers)}"


async def release(client: AsyncClient, prefix: str) -> None:
    """Removes the images with `prefix`, and those that earlier environments and jobs could not remove."""
    _released.add(prefix)
    # A caller who may not list images cannot have built any.
    with suppress(errors.PermissionDenied):
        for image in await client.list_images():
            if (match := NAME.match(image.name)) and (match[1] in _released or _has_ended(int(match[2]))):
                # An image is in use for as long as another trial has one with the same contents. That
                # trial then removes both.
                with suppress(errors.FailedPrecondition):
                    await client.remove_image(image.name)


def _has_ended(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
