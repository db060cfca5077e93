"""Makes a small base image for templates from this machine's own programs, with no download."""

import io
import re
import subprocess
import tarfile

PROGRAMS = ["/bin/bash", "/usr/sbin/useradd"]
FILES = {"etc/passwd": "root:x:0:0:root:/root:/bin/bash\n", "etc/group": "root:x:0:\n"}


def write_base_image(path):
    """Writes the image's root filesystem as a tar file."""
    libraries = set(re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *PROGRAMS], text=True)))
    applets = subprocess.check_output(["/bin/busybox", "--list"], text=True).split()
    with tarfile.open(path, "w", dereference=True) as archive:

        def add(name, data=b"", **fields):
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            for field, value in fields.items():
                setattr(entry, field, value)
            archive.addfile(entry, io.BytesIO(data))

        for folder in "bin", "etc", "home", "root", "usr", "usr/bin":
            add(folder, type=tarfile.DIRTYPE, mode=0o755)
        for file in "/bin/busybox", *PROGRAMS, *libraries:
            archive.add(file)
        for link in {f"bin/{applet}" for applet in applets} - {"bin/busybox"} | {"usr/bin/env"}:
            add(link, type=tarfile.SYMTYPE, linkname="/bin/busybox")
        for name, text in FILES.items():
            add(name, text.encode())
