"""Makes each volume start with the files that Docker would give it.

Docker fills a volume from the first image that has files at its target, unless that mount has `nocopy`. The
daemon fills it from the first Run that names it, so the order in which the Runs are created decides.
"""

import graphlib
from collections import defaultdict
from collections.abc import Mapping
from enum import IntEnum

from sandboxd import AsyncRun, errors
from sandboxd._compose.service import Service
from sandboxd._compose.values import ComposeError

# A filesystem refuses writes a little before its last block is used.
MIN_FREE_BLOCKS = 256


class Content(IntEnum):
    """What an image has at a volume's target. The service with the lowest value fills the volume."""

    FILES = 0
    EMPTY_FOLDER = 1
    NOTHING = 2
    UNWANTED_FILES = 3


async def find_contents(run: AsyncRun, service: Service) -> dict[str, Content]:
    """Returns the content for each volume of the service, given a Run of its image without the volumes."""
    contents = {}
    for volume in service.volumes:
        try:
            entries = await run.files.list_dir(volume.target, max_entries=1)
            content = Content.FILES if entries else Content.EMPTY_FOLDER
        except errors.NotFound:
            content = Content.NOTHING
        except (errors.TooLarge, errors.PermissionDenied):
            content = Content.FILES
        if volume.name in service.nocopy_volumes:
            content = Content.UNWANTED_FILES if content is Content.FILES else Content.NOTHING
        contents[volume.name] = content
    return contents


def creation_order(contents: Mapping[str, Mapping[str, Content]]) -> list[str]:
    """Orders the services, which are the keys of `contents`, so that the right one fills each volume."""
    users: defaultdict[str, dict[str, Content]] = defaultdict(dict)
    for service, volumes in contents.items():
        for volume, content in volumes.items():
            users[volume][service] = content
    sorter = graphlib.TopologicalSorter[str]({service: () for service in contents})
    for volume, services in users.items():
        first = min(services, key=services.__getitem__)
        if services[first] is Content.UNWANTED_FILES:
            raise ComposeError(
                f"sandboxd cannot honour `nocopy` for the volume {volume}, because each image has files at "
                "its target; remove them from one image"
            )
        for service, content in services.items():
            if service != first and (content is Content.FILES or content != services[first]):
                sorter.add(service, first)
    try:
        return list(sorter.static_order())
    except graphlib.CycleError as error:
        raise ComposeError(
            f"the services {', '.join(error.args[1][1:])} each have the files for a volume of the other; let "
            "one image fill all the volumes that they share"
        ) from None


async def is_full(run: AsyncRun, folder: str) -> bool:
    """Returns whether the folder's filesystem has no room, as far as the image's `stat` can tell."""
    try:
        result = await run.exec(["stat", "-f", "-c", "%a", folder], timeout=10, max_output=100)
    except errors.Error:
        return False
    return result.stdout.strip().isdecimal() and int(result.stdout) < MIN_FREE_BLOCKS
