"""Downloads the packages in packages.json, with their dependencies, for the mirror that the tests serve.

Usage: download.py FOLDER
Run it with a Python that has pip, and whose version is that of the system's Python, which a jail has.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def download_npm(specs, folder):
    with tempfile.TemporaryDirectory() as project:
        resolve = ["npm", "install", "--silent", "--package-lock-only", "--no-audit", "--prefix", project]
        subprocess.run([*resolve, *specs], check=True)
        locked = json.loads(Path(project, "package-lock.json").read_text())["packages"]
    wanted = {
        f"{package.get('name', path.rpartition('node_modules/')[2])}@{package['version']}"
        for path, package in locked.items()
        if path
    }
    folder.mkdir(parents=True)
    subprocess.run(["npm", "pack", "--silent", *wanted], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def download_python(requirements, folder):
    # Each server has an environment of its own, so their dependencies need not agree.
    for requirement in requirements:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        subprocess.run([*download, "--dest", folder, requirement], check=True)


if __name__ == "__main__":
    packages = json.loads(Path(__file__).with_name("packages.json").read_text())
    download_npm(packages["npm"], Path(sys.argv[1], "npm"))
    download_python(packages["python"], Path(sys.argv[1], "python"))
