"""Builds each Dockerfile in `cases` with sandboxd and with buildah, and compares the two images.

    compare.py SANDBOXD DOWNLOADS [NAME...]

main.rs runs this in an empty folder, with a daemon and a mock web server that serves the folder DOWNLOADS.
With NAMEs, only the cases whose names contain one of them are built. README.md describes the cases.
"""

import difflib
import hashlib
import io
import json
import re
import shlex
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import inputs

CASES = Path(__file__).parent / "cases"
BASE = CASES / "shell.Dockerfile"
SANDBOXD, DOWNLOADS, *NAMES = sys.argv[1:]
# The script gives buildah private storage and settings.
BUILDAH = [Path(__file__).with_name("buildah"), "--storage-driver=vfs"]
CONFIG_KEYS = """User Env WorkingDir Entrypoint Cmd Labels ExposedPorts Volumes StopSignal Shell OnBuild
Healthcheck""".split()


class Failure(Exception):
    pass


def run(*argv):
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        output = (done.stdout + done.stderr).decode(errors="replace")
        raise Failure(f"{shlex.join(map(str, argv))} failed:\n{output}")
    return done.stdout


def describe_files(tar):
    """Returns a line for each file in a tar archive, with everything but its times."""
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        members = {Path("/", member.name): member for member in archive}
        # Each path maps to the member with its content, which differs from its own only for a hard link.
        inodes = {path: members[Path("/", m.linkname)] if m.islnk() else m for path, m in members.items()}
        inodes.pop(Path("/"), None)
        lines = []
        for path, inode in sorted(inodes.items()):
            words = [str(path), f"type={inode.type.decode()} {inode.mode & 0o7777:o} {inode.uid}:{inode.gid}"]
            if inode.issym():
                words.append(f"-> {inode.linkname}")
            if inode.isreg():
                content = archive.extractfile(inode).read()
                words.append(repr(content) if len(content) < 2000 else hashlib.sha256(content).hexdigest())
                words += sorted(f"={twin}" for twin in inodes if inodes[twin] is inode and twin != path)
            words += sorted(f"{key}={value!r}" for key, value in inode.pax_headers.items() if "xattr" in key)
            lines.append(" ".join(words))
        return lines


def describe_config(config):
    # The order of the variables has no meaning.
    config["Env"] = sorted(config.get("Env") or [])
    # The default working directory may be stated or left out.
    config["WorkingDir"] = config.get("WorkingDir") or "/"
    return [f"{key} {json.dumps(config[key], sort_keys=True)}" for key in CONFIG_KEYS if config.get(key)]


def build_with_sandboxd(name, options):
    run(SANDBOXD, "image", "build", "--allow=open.test:80", "-t", name, *options, name)
    run(SANDBOXD, "image", "export", name, f"{name}.oci")
    with tarfile.open(f"{name}.oci") as archive:
        blobs = {
            Path(member.name).name: archive.extractfile(member).read() for member in archive if member.isreg()
        }

    def read(descriptor):
        return blobs[descriptor["digest"].removeprefix("sha256:")]

    manifest = json.loads(read(json.loads(blobs["index.json"])["manifests"][0]))
    [layer] = manifest["layers"]
    return describe_config(json.loads(read(manifest["config"]))["config"]) + describe_files(read(layer))


def build_with_buildah(name, options):
    # Only Docker's format has ONBUILD, SHELL and HEALTHCHECK.
    flags = [
        "--format=docker",
        "--pull=never",
        "--identity-label=false",
        f"--output=type=tar,dest={name}.tar",
    ]
    run(*BUILDAH, "build", *flags, "-t", name, *options, name)
    config = json.loads(run(*BUILDAH, "inspect", "--type=image", name))["Docker"]["config"]
    return describe_config(config) + describe_files(Path(f"{name}.tar").read_bytes())


def prepare(case):
    """Makes a case's context in a folder of the case's name, and returns its options for the build."""
    name, text = case.stem, case.read_text()
    run("cp", "--archive", "context", name)
    if case == BASE:
        Path(name, "base.tar").write_bytes(inputs.base_layer())
    newline = "\r\n" if "crlf" in name else "\n"
    for source, target in (case, "Dockerfile"), (case.with_suffix(".dockerignore"), ".dockerignore"):
        if source.exists():
            Path(name, target).write_text(source.read_text(), newline=newline)
    return shlex.split(" ".join(re.findall(r"^# Options: (.*)", text, re.MULTILINE)))


def main():
    inputs.write_context(Path("context"))
    inputs.write_downloads(Path(DOWNLOADS))
    cases = [case for case in CASES.glob("*.Dockerfile") if any(part in case.stem for part in NAMES or [""])]
    cases = [BASE, *sorted(set(cases) - {BASE}, key=lambda case: case.stem)]
    failed = []
    with ThreadPoolExecutor() as pool:
        for case in cases:
            options = prepare(case)
            builds = [
                pool.submit(build, case.stem, options) for build in (build_with_buildah, build_with_sandboxd)
            ]
            errors = [str(build.exception()) for build in builds if build.exception()]
            images = [] if errors else [build.result() for build in builds]
            problems = errors or list(difflib.unified_diff(*images, "buildah", "sandboxd", n=0, lineterm=""))
            print(f"{case.stem}: {'FAILED' if problems else 'same'}", *problems, sep="\n", flush=True)
            failed += [case.stem] if problems else []
    if failed:
        sys.exit(f"{len(failed)} of {len(cases)} cases failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
