"""Applies random file operations beneath the folder `tree`, and prints the tree before and after them.

The arguments are a seed and a number of operations. Equal trees and equal seeds give equal output.
"""

import errno
import os
import random
import shutil
import stat
import sys
import zlib
from pathlib import Path

ROOT = Path("tree")
rng = random.Random(sys.argv[1])


def describe():
    first_names = {}
    for path in sorted(ROOT.rglob("*")):
        status = path.lstat()
        facts = [path, oct(status.st_mode)]
        if not stat.S_ISDIR(status.st_mode):
            facts += [status.st_nlink, first_names.setdefault((status.st_dev, status.st_ino), path)]
        if stat.S_ISREG(status.st_mode):
            facts += [status.st_size, zlib.crc32(path.read_bytes())]
        facts += [os.getxattr(path, name) for name in os.listxattr(path, follow_symlinks=False)]
        print(*facts)


def append(path):
    with path.open("ab") as file:
        file.write(rng.randbytes(rng.randrange(6000)))


def change():
    listing = sorted(os.walk(ROOT))
    folders = [folder for folder, _, _ in listing[1:]]
    files = sorted(f"{folder}/{name}" for folder, _, names in listing for name in names)
    new = Path(rng.choice([ROOT, *folders]), rng.choice("abcdefghijklmnop"))
    file, folder = (Path(rng.choice(paths or [new])) for paths in (files, folders))
    deep = Path(max(rng.choices(folders or [str(new)], k=2), key=len))
    operations = [
        (4, lambda: append(new)),
        (3, new.mkdir),
        (6, lambda: os.link(file, new)),
        (3, lambda: append(file)),
        (1, lambda: os.truncate(file, rng.randrange(20000))),
        (2, lambda: file.chmod(0o600 | rng.randrange(64))),
        (1, lambda: folder.chmod(0o700 | rng.randrange(64))),
        (1, lambda: os.setxattr(rng.choice([file, folder]), "user.note", rng.randbytes(4))),
        (3, lambda: file.rename(new)),
        (2, lambda: folder.rename(new)),
        (2, file.unlink),
        (1, lambda: (append(file), file.unlink())),
        (0.3, lambda: shutil.rmtree(deep)),
        (0.3, lambda: (shutil.rmtree(deep), deep.mkdir())),
        (0.3, lambda: new.symlink_to("nowhere/at/all")),
    ]
    weights, functions = zip(*operations, strict=True)
    try:
        rng.choices(functions, weights)[0]()
    except OSError as error:
        print(errno.errorcode[error.errno])


ROOT.mkdir(exist_ok=True)
describe()
for _ in range(int(sys.argv[2])):
    change()
describe()
