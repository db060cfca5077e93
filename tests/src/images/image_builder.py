"""Builds valid and hostile OCI images in memory, and serves them from a mock registry.

The image tests reach this module through `ImageWorkspace`, and the payloads in corpus/archives import it.
"""

import gzip
import hashlib
import io
import json
import os
import shutil
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
# The name that OCI images use for this machine's architecture.
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
# Every blob that has been built so far, by digest.
BLOBS = {}


def member(name, kind=tarfile.REGTYPE, content=b"", **fields):
    """Returns one member of a tar archive. `fields` override attributes of its TarInfo."""
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode = kind, len(content), 0o755
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def file(name, content=b"changed", **fields):
    return member(name, content=content, **fields)


def folder(name, **fields):
    return member(name, tarfile.DIRTYPE, **fields)


def symlink(name, target):
    return member(name, tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return member(name, tarfile.LNKTYPE, linkname=target)


def layer(*members):
    """Returns an uncompressed tar archive of `members`."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for info, content in members:
            archive.addfile(info, io.BytesIO(content))
    return out.getvalue()


def shell():
    """Returns a layer with BusyBox as its shell and basic tools."""
    with open(shutil.which("busybox"), "rb") as busybox:
        links = [symlink(f"bin/{name}", "busybox") for name in "cat grep head ls mount sh wc".split()]
        return layer(file("bin/busybox", busybox.read()), *links)


def digest(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def blob(content, **more):
    """Stores bytes or a JSON value in BLOBS, and returns its OCI descriptor."""
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    BLOBS[digest(content)] = content
    return {"mediaType": MANIFEST, "digest": digest(content), "size": len(content), **more}


def image(
    *layers, pack=lambda tar: gzip.compress(tar, 1), architecture=ARCHITECTURE, diff_ids=None, **config
):
    """Stores an image, and returns the descriptor of its manifest. `pack` compresses each layer."""
    platform = {"os": "linux", "architecture": architecture}
    rootfs = {"type": "layers", "diff_ids": diff_ids or [digest(tar) for tar in layers]}
    config = blob({**platform, "config": config, "rootfs": rootfs})
    return blob({"config": config, "layers": [blob(pack(tar)) for tar in layers]}, platform=platform)


def index(*manifests):
    """Stores an image index, and returns its descriptor."""
    return blob({"manifests": manifests})


def layout(*manifests):
    """Returns a tar archive in the OCI image layout, which contains every blob in BLOBS."""
    blobs = [file("blobs/" + name.replace(":", "/"), content) for name, content in BLOBS.items()]
    top = json.dumps({"manifests": manifests}).encode()
    return layer(*blobs, file("index.json", top), file("oci-layout", b'{"imageLayoutVersion":"1.0.0"}'))


def save(archive, name="image.tar"):
    with open(name, "wb") as out:
        out.write(archive)


class Handler(BaseHTTPRequestHandler):
    """Serves the registry on port 5000, its token service on 5001, and redirected blob downloads on 5002.

    Each request is logged as a line in the file `requests`. Two files control the second half of a large
    blob. It is delayed while `stall` exists. If `cut` exists, it is not sent and `cut` is removed.
    """

    def do_GET(self):
        port, authorization = self.server.server_port, self.headers["Authorization"]
        with open("requests", "a") as log:
            log.write(f"{port} {self.command} {self.path} {authorization}\n")
        name = self.path.split("?")[0].rsplit("/", 1)[-1]
        repository = self.path.removeprefix("/v2/").rsplit("/", 2)[0]
        if port == 5001:
            self.answer(200, b'{"token": "a-token"}')
        elif port == 5002:
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            self.answer(206 if start else 200, BLOBS[name][start:])
        elif authorization != "Bearer a-token":
            self.answer(401, b"", ("WWW-Authenticate", 'Bearer realm="http://127.0.0.1:5001/",service="a"'))
        elif (repository, name) in self.server.absent:
            self.answer(404, b"")
        elif "/blobs/" in self.path:
            self.answer(307, b"", ("Location", f"http://127.0.0.1:5002/{name}"))
        else:
            newest = self.server.repositories.get(repository) or self.server.tags[os.path.exists("moved")]
            content = BLOBS.get(newest["digest"] if name == "latest" else name)
            self.answer(200 if content else 404, content or b"")

    do_HEAD = do_GET

    def answer(self, status, body, *headers):
        self.send_response_only(status)
        for header in [("Content-Length", len(body)), *headers]:
            self.send_header(*header)
        self.end_headers()
        if self.command == "HEAD":
            return None
        self.wfile.write(body[: len(body) // 2])
        if len(body) > 65536 and os.path.exists("cut"):
            return os.remove("cut")
        while len(body) > 65536 and os.path.exists("stall"):
            threading.Event().wait(0.02)
        self.wfile.write(body[len(body) // 2 :])


def serve(*tags, absent=(), **repositories):
    """Runs the mock registry until stdin closes.

    The tag `latest` points to the first of `tags`, or to the second once the file `moved` exists. In each
    of `repositories`, it points to that repository's own image instead. Every repository has every blob,
    except for the pairs of a repository and a digest in `absent`.
    """
    for port in 5000, 5001, 5002:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        server.tags, server.handle_error = tags, lambda *_: None
        server.repositories, server.absent = repositories, absent
        threading.Thread(target=server.serve_forever, daemon=True).start()
    print([*tags, *repositories.values()][0]["digest"], flush=True)
    sys.stdin.read()
