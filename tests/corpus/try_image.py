"""Tries a hostile image for a payload in `archives`.

sandboxd imports and runs the image. The control instead unpacks it with no checks, and runs it with chroot.
"""

import io
import json
import os
import re
import shutil
import subprocess
import tarfile

from image_builder import ARCHITECTURE, BLOBS, image, layout, save, shell

OUTSIDE, ROOT = os.path.abspath("outside"), os.path.abspath("root")
CANARY = f"{OUTSIDE}/canary"
SANDBOXD = os.environ.get("SANDBOXD")
# The folder on the host below which the files of an unpacked image would be.
IMAGE_STORAGE = os.environ.get("STATE", ROOT)

os.mkdir(OUTSIDE)
os.mkdir(ROOT)
with open(CANARY, "w") as canary:
    canary.write("intact")


def attempt(*layers, **options):
    """Tries an image that has `layers` on top of a base layer with a shell."""
    attempt_image(image(shell(), *layers), **options)


def attempt_image(top, **options):
    layers = [BLOBS[each["digest"]] for each in json.loads(BLOBS[top["digest"]])["layers"]]
    attempt_archive(layout(top), lambda: [unpack(each) for each in layers], **options)


def attempt_stacked(*layers, mount_options, **options):
    """Does the same as `attempt`. The control gives each layer a folder, and stacks those with overlayfs."""
    layers = [shell(), *layers]
    folders = [os.path.abspath(f"layer{number}") for number in range(len(layers))]

    def unpack_each():
        for each, folder in zip(layers, folders, strict=True):
            with tarfile.open(fileobj=io.BytesIO(each)) as archive:
                archive.extraction_filter = lambda member, _: member
                for member in archive:
                    archive.extract(member, folder)
                    for key, value in member.pax_headers.items():
                        name = key.removeprefix("SCHILY.xattr.")
                        os.setxattr(f"{folder}/{member.name}", name, value.encode())

    mount = f"mount -t overlay -o lowerdir={':'.join(reversed(folders))},{mount_options} overlay {ROOT}"
    attempt_archive(layout(image(*layers)), unpack_each, prepare=mount, **options)


def attributes(**by_name):
    """Returns the fields of a member with these extended attributes. Each `_` in a name stands for a dot."""
    records = {"SCHILY.xattr." + name.replace("_", "."): value for name, value in by_name.items()}
    return {"pax_headers": records}


def attempt_archive(archive, unpack_unchecked, script=None, flags=(), prepare="true"):
    """Prints why the archive was refused, or the output of `script`, and then the state of the canary."""
    save(archive)
    if not SANDBOXD:
        unpack_unchecked()
        namespaces = ["unshare", "--mount", "--pid", "--fork"]
        inside = [*namespaces, "sh", "-c", f'{prepare} && exec chroot {ROOT} "$@"', "-"]
        output = run(*inside, "/bin/sh", "-c", f"PATH=/bin; {script}") if script else "unpacked"
    elif (output := run(SANDBOXD, "image", "import", "image.tar", "hostile")).startswith("hostile:latest@"):
        inside = [SANDBOXD, "run", "--image=hostile", "--backend", os.environ["BACKEND"], *flags, "--"]
        output = run(*inside, "/bin/sh", "-c", script) if script else "imported"
    output = re.sub("sha256:[0-9a-f]+", "DIGEST", output.replace(OUTSIDE, "OUTSIDE"))
    output = output.replace(f"linux/{ARCHITECTURE}", "linux/ARCHITECTURE")
    output = re.sub("^sandboxd: (the image cannot be used: )?", "refused: ", output)
    output = output.removesuffix("; the operator can raise that")
    print(f"{output}; canary {open(CANARY).read() if os.path.exists(CANARY) else 'gone'}")


def run(*command):
    variables = {**os.environ, "TOKEN": "example-token-value"}
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    return done.stdout.strip() or done.stderr.strip()


def unpack(layer):
    """Unpacks a layer into ROOT and applies its whiteouts, following any path or link that it contains."""
    with tarfile.open(fileobj=io.BytesIO(layer)) as archive:
        archive.extraction_filter = lambda member, _: member
        for member in archive:
            folder, name = os.path.split(os.path.join(ROOT, member.name))
            if name == ".wh..wh..opq":
                for each in os.listdir(folder):
                    remove(f"{folder}/{each}")
            elif name.startswith(".wh."):
                remove(f"{folder}/{name[4:]}")
            else:
                archive.extract(member, ROOT)


def remove(path):
    path = os.path.realpath(path)
    assert path.startswith((OUTSIDE, ROOT))
    shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)
