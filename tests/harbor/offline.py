"""Local stand-ins for the images and the package mirror that Harbor's tasks use. Nothing has a route out."""

import ctypes
import functools
import re
import shutil
import subprocess
import sysconfig
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from harness import CHECKOUT

WHEELS = CHECKOUT / "target/python/harbor/wheels"
CLONE_NEWNS = 0x20000
ADDRESS = "192.0.2.10"
# All of these names lead to the mirror.
NAMES = "mirror.example.com listed.example.com granted.example.com other.example.com"
PORT = 8080


def serve_mirror(folder):
    """Serves the wheels. This process is already in a network namespace that has only loopback."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{ADDRESS} {NAMES}\n")
    subprocess.run(["mount", "--make-rslave", "/"], check=True)
    subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)
    subprocess.run(["busybox", "ip", "address", "add", f"{ADDRESS}/32", "dev", "lo"], check=True)
    server = ThreadingHTTPServer(
        (ADDRESS, PORT), functools.partial(SimpleHTTPRequestHandler, directory=WHEELS)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def import_images(daemon, folder, uv_image):
    """Imports images under the names that Harbor's task template has in FROM and COPY."""
    root, uv = folder / "root", folder / "uv"
    for path in root / "bin", root / "etc", uv:
        path.mkdir(parents=True)
    copy_programs(root, "/bin/bash")
    copy_programs(root, "/bin/tar")
    shutil.copy("/bin/busybox", root / "bin")
    for name in set(subprocess.check_output(["busybox", "--list"], text=True).split()) - {"busybox", "tar"}:
        (root / "bin" / name).symlink_to("busybox")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\nagent:x:1234:1234::/tmp:/bin/bash\n")
    daemon.cli("image", "import", str(root), "ubuntu:24.04")

    library = Path(sysconfig.get_path("stdlib"))
    unneeded = shutil.ignore_patterns(
        "config-*", "dist-packages", "test", "EXTERNALLY-MANAGED", "sitecustomize.py"
    )
    shutil.copytree(library, root / library.relative_to("/"), ignore=unneeded, symlinks=True)
    with zipfile.ZipFile(next(WHEELS.glob("uv-*.whl"))) as wheel:
        (uv / "uv").write_bytes(wheel.read(next(name for name in wheel.namelist() if name.endswith("/uv"))))
    (uv / "uv").chmod(0o755)
    copy_programs(root, "/usr/bin/python3", libraries_of=[uv / "uv", *library.glob("lib-dynload/*.so")])
    (root / "etc/uv").mkdir()
    (root / "etc/uv/uv.toml").write_text(
        f"no-index = true\nfind-links = ['http://mirror.example.com:{PORT}/']\n"
    )
    daemon.cli("image", "import", str(root), "python:3.12-slim")
    daemon.cli("image", "import", str(uv), uv_image)


def copy_programs(root, program, libraries_of=()):
    """Copies a program of this machine into `root`, with the shared libraries that it needs."""
    listing = subprocess.check_output(["ldd", program, *libraries_of], text=True)
    for path in {program, *re.findall(r"(/\S+) \(0x", listing)}:
        target = root / path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
