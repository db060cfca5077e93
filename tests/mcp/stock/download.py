"""Downloads the packages in packages.json, with their dependencies, for the mirror that the tests serve.

Usage: download.py FOLDER
Run it with a Python that has pip, and whose version is that of the system's Python, which a jail has.

`locked` in packages.json has the version of every dependency, so that no new release can break the tests.
After you change a server's version, delete that key. This script then writes it again.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def resolve_npm(specs):
    with tempfile.TemporaryDirectory() as project:
        resolve = ["npm", "install", "--silent", "--package-lock-only", "--no-audit", "--prefix", project]
        subprocess.run([*resolve, *specs], check=True)
        locked = json.loads(Path(project, "package-lock.json").read_text())["packages"]
    return {
        f"{package.get('name', path.rpartition('node_modules/')[2])}@{package['version']}"
        for path, package in locked.items()
        if path
    }


def download_npm(specs, folder):
    folder.mkdir(parents=True)
    subprocess.run(["npm", "pack", "--silent", *specs], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def download_python(requirements, constraints, folder):
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", folder]
    with tempfile.NamedTemporaryFile("w") as file:
        print(*constraints, sep="\n", file=file, flush=True)
        subprocess.run([*download, "--constraint", file.name, *requirements], check=True)


if __name__ == "__main__":
    listing, mirror = Path(__file__).with_name("packages.json"), Path(sys.argv[1])
    packages = json.loads(listing.read_text())
    locked = packages.get("locked") or {"npm": sorted(resolve_npm(packages["npm"])), "python": []}
    download_npm(locked["npm"], mirror / "npm")
    download_python(packages["python"], locked["python"], mirror / "python")
    if "locked" not in packages:
        locked["python"] = sorted("==".join(wheel.name.split("-")[:2]) for wheel in mirror.glob("python/*"))
        listing.write_text(json.dumps({**packages, "locked": locked}, indent=2) + "\n")
