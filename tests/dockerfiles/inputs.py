"""Makes what the Dockerfiles in `cases` are built from: a base image, a context and files to download.

They are made here, because git keeps no owners, hard links or special modes.
"""

import bz2
import gzip
import lzma
import shutil
import subprocess
import tarfile
from pathlib import Path

from image_builder import file, folder, hard_link, layer, member, symlink

PASSWD = b"""root:x:0:0:root:/root:/bin/sh
app:x:1200:1300::/home/app:/bin/sh
nobody:x:65534:65534::/:/bin/false
"""
GROUP = b"root:x:0:\nstaff:x:50:app\napp:x:1300:\nnogroup:x:65534:\n"
# The value of `security.capability` that grants CAP_NET_RAW.
NET_RAW = bytes.fromhex("0100000200200000000000000000000000000000")
TOOLS = """awk cat chgrp chmod chown cp cut dd echo env find grep head id ln ls mkdir mkfifo mv
printf pwd readlink rm rmdir sed seq sh sort stat tar test touch tr true truncate wc wget""".split()


def base_layer():
    """Returns the only layer of the image `shell`. It has BusyBox, and files for the cases to change."""
    busybox = Path(shutil.which("busybox")).read_bytes()
    folders = "bin dev etc home opt opt/old opt/old/deep proc run sys usr usr/lib usr/share".split()
    return layer(
        *map(folder, folders),
        folder("root", mode=0o700),
        folder("tmp", mode=0o1777),
        folder("home/app", mode=0o750, uid=1200, gid=1300),
        folder("shared", mode=0o2775, gid=50),
        file("bin/busybox", busybox),
        *(symlink(f"bin/{name}", "busybox") for name in TOOLS),
        file("etc/passwd", PASSWD, mode=0o644),
        file("etc/group", GROUP, mode=0o644),
        file("etc/motd", b"welcome\n", mode=0o644),
        file("opt/old/one", b"1\n", mode=0o644),
        file("opt/old/deep/two", b"2\n", mode=0o600, uid=1200),
        file("usr/lib/ping", b"ping\n", pax_headers={"SCHILY.xattr.security.capability": NET_RAW.decode()}),
        symlink("lib", "usr/lib"),
        symlink("docs", "/usr/share"),
    )


def archive(name):
    """Returns a tar archive of the folder `name`, with several kinds of member and owner."""
    return layer(
        folder(name, mode=0o750, uid=7, gid=8),
        file(f"{name}/tool", name.encode(), mode=0o4755, uid=7, gid=8),
        member(f"{name}/twin", tarfile.LNKTYPE, linkname=f"{name}/tool", mode=0o4755, uid=7, gid=8),
        symlink(f"{name}/link", "tool"),
        member(f"{name}/pipe", tarfile.FIFOTYPE, mode=0o640),
    )


def zstd(data):
    return subprocess.run(["zstd", "-c"], input=data, capture_output=True, check=True).stdout


def write_context(path):
    """Makes the context in the folder `path`. Its files do not belong to root, as a user's would not."""
    texts = """a.txt b.txt notes.md README.md .hidden x1.log x22.log src/main.py src/util.py src/main.pyc
    src/pkg/mod.py src/pkg/mod.pyc src/pkg/data/table.csv conf/app.ini conf/dev/app.ini conf/prod/app.ini
    old/one old/three old/deep/four node_modules/dep/index.js node_modules/keep/index.js""".split()
    odd_names = ["odd/with space.txt", "odd/naïve ü.txt", "odd/arr[0].txt", "odd/{a,b}.txt", "odd/$cash"]
    members = [
        *(file(name, f"{name}\n".encode(), mode=0o644) for name in texts + odd_names),
        file("run.sh", b"#!/bin/sh\necho ran with $1 >/ran\n"),
        # No file is setuid, because buildah clears that bit in a context's files, and Docker keeps it.
        folder("modes"),
        folder("modes/empty", mode=0o700),
        folder("modes/sticky", mode=0o1777),
        folder("modes/read-only", mode=0o555),
        file("modes/read-only/inside", mode=0o444),
        file("modes/secret", mode=0o600),
        file("modes/nothing", b"", mode=0o644),
        file("links/real", mode=0o644),
        hard_link("links/twin", "links/real"),
        symlink("links/relative", "real"),
        symlink("links/absolute", "/etc/motd"),
        symlink("links/dangling", "nowhere"),
        symlink("links/up", "../src"),
        symlink("to-file", "a.txt"),
        symlink("to-folder", "conf"),
        file("archives/plain.tar", archive("plain")),
        file("archives/gzip.tgz", gzip.compress(archive("gzip"))),
        file("archives/bzip2.tar.bz2", bz2.compress(archive("bzip2"))),
        file("archives/xz.tar.xz", lzma.compress(archive("xz"), preset=0)),
        file("archives/zstd.tar.zst", zstd(archive("zstd"))),
        file("disguised.bin", gzip.compress(archive("disguised"))),
        file("text.gz", gzip.compress(b"only text\n" * 100), mode=0o644),
        file("text.tar", b"only text\n" * 100, mode=0o644),
        file("update.tar", layer(folder("old"), file("old/one", b"new\n"), file("old/implied/file"))),
    ]
    path.mkdir()
    subprocess.run(["tar", "-xpC", path], input=layer(*members), check=True)
    subprocess.run(["chown", "-hR", "4000:4001", path], check=True)


def write_downloads(path):
    """Writes the files that the mock web server has."""
    (path / "data.txt").write_text("downloaded\n")
    (path / "remote.tar").write_bytes(archive("remote"))
