"""Makes the data for the benchmarks in layers.rs: images for the mock registry, and a build context.

The files resemble those of a distribution. Most are small, most of the bytes are in a few large ones, and the
content is cut from Python's program and sources, so it compresses as such files do.
"""

import gzip
import json
import random
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import image_builder
from image_builder import ARCHITECTURE, MANIFEST, blob, digest, file, layer, shell

KIB, MIB = 1 << 10, 1 << 20
SOURCES = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
CONTENT = b"".join(path.read_bytes() for path in [Path(sys.executable), *SOURCES]) * 2
# The sizes of the files in about 10 MiB.
SIZES = [n % 8 * KIB + 500 for n in range(250)] + [(n % 8 + 1) * 16 * KIB for n in range(40)] + [6 * MIB]


class Handler(image_builder.Handler):
    """Adapts the mock registry to skopeo and buildah, which try TLS first and need a media type."""

    def answer(self, status, body, *headers):
        super().answer(status, body, ("Content-Type", MANIFEST), *headers)

    def log_message(self, *_):
        pass


image_builder.Handler = Handler


def files(top, size):
    """Returns tar members below the folder `top`, whose contents add up to `size` bytes."""
    members, choose = [], random.Random(top)
    while size > 0:
        number = len(members)
        length = min(size, SIZES[number % len(SIZES)])
        start = choose.randrange(len(CONTENT) - length)
        members.append(file(f"{top}/{number // 20}/{number}", CONTENT[start : start + length]))
        size -= length
    return members


def store_layer(tar):
    """Returns a layer's diff id and the descriptor of its blob."""
    return digest(tar), blob(gzip.compress(tar, 1), mediaType="application/vnd.oci.image.layer.v1.tar+gzip")


def store_layers(top, sizes):
    with ThreadPoolExecutor(2) as pool:
        tops = [f"{top}/{number}" for number in range(len(sizes))]
        return list(pool.map(lambda top, size: store_layer(layer(*files(top, size))), tops, sizes))


def store_image(layers):
    """Stores an image with all the fields that skopeo, umoci and buildah need, and returns its descriptor."""
    diff_ids, descriptors = zip(*layers, strict=True)
    config = {
        "os": "linux",
        "architecture": ARCHITECTURE,
        "config": {"Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
        # Without a history, buildah finds none of its cached steps.
        "history": [{"created": "2020-01-01T00:00:00Z"} for _ in layers],
    }
    config = blob(config, mediaType="application/vnd.oci.image.config.v1+json")
    return blob({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": descriptors})


def publish(*images):
    """Stores images, writes their digests to the file `digests`, and returns their descriptors."""
    descriptors = [store_image(layers) for layers in images]
    Path("digests").write_text(json.dumps([descriptor["digest"] for descriptor in descriptors]))
    return descriptors


def sharing_a_base(base_size, own_size, count):
    base = store_layers("base", [base_size * percent // 100 for percent in (60, 25, 15)])
    return publish(*([*base, own] for own in store_layers("own", [own_size] * count)))


def shallow_and_deep(count):
    """Publishes the same files as one layer and as `count` layers. The shell is in the lowest."""
    parts = [files(f"usr/{number}", 256 * KIB) for number in range(count - 1)]
    # An archive ends at its first empty blocks, so those are cut from the shell's before more is appended.
    start = shell().rstrip(b"\0")
    start += bytes(-len(start) % 512)
    shallow = [store_layer(start + layer(*(member for part in parts for member in part)))]
    return publish(shallow, [store_layer(shell()), *(store_layer(layer(*part)) for part in parts)])


def large(size):
    return publish(store_layers("usr", [size * percent // 100 for percent in (12, 5, 18, 40, 2, 8, 14, 1)]))


def base_and_context(size):
    """Publishes a base image of five times `size`, and writes a context with two parts of `size` each."""
    for info, content in files("context/src", size):
        Path(info.name).parent.mkdir(parents=True, exist_ok=True)
        Path(info.name).write_bytes(content)
    Path("context/packages.tgz").write_bytes(gzip.compress(layer(*files("packages", size)), 1))
    Path("context/requirements.txt").write_text("packages\n")
    return publish([store_layer(shell()), *store_layers("usr", [5 * size])])
