"""Tries a hostile Dockerfile for a payload in `builds`.

sandboxd builds it. The control instead does what the Dockerfile says, with no checks, in the folder ROOT.
"""

import os
import re
import subprocess

from image_builder import image, layer, layout, save, shell, symlink

OUTSIDE, ROOT, CONTEXT = (os.path.abspath(name) for name in ("outside", "root", "context"))
CANARY = f"{OUTSIDE}/canary"
SANDBOXD = os.environ.get("SANDBOXD")
SLOWDOWN = int(os.environ["SLOWDOWN"])

for path in OUTSIDE, ROOT, CONTEXT:
    os.mkdir(path)
with open(CANARY, "w") as canary:
    canary.write("intact")


def attempt(instructions, control, *, expect="", flags=(), **base_config):
    """Builds `instructions` on a base with a shell, and prints the outcome and the state of the canary.

    If the build fails, the outcome is the part of its error that matches the pattern `expect`. `control` is
    the shell script that stands for an unconfined build. `base_config` is the base image's OCI config.
    """
    if SANDBOXD:
        tools = [symlink(f"bin/{name}", "busybox") for name in ("dd", "sleep", "wget")]
        save(layout(image(shell(), layer(*tools), **base_config)))
        subprocess.run([SANDBOXD, "image", "import", "image.tar", "shell"], check=True, capture_output=True)
        with open(f"{CONTEXT}/Dockerfile", "w") as dockerfile:
            dockerfile.write(f"FROM shell\n{instructions}\n")
        backend = ["--backend", os.environ["BACKEND"], "--cpus=1", "--memory=512M"]
        done = run(SANDBOXD, "image", "build", "--quiet", "--tag=hostile", *backend, *flags, CONTEXT)
        found = expect and re.search(expect, done.stderr)
        outcome = "built" if done.returncode == 0 else f"failed: {found[0] if found else done.stderr}"
    else:
        done = run("sh", "-ec", control)
        outcome = "built" if done.returncode == 0 else f"failed: {done.stderr}"
    with open(CANARY) as canary:
        print(f"{outcome}; canary {canary.read().strip()}")


def attempt_step(script, **options):
    """Tries a Dockerfile with one RUN step."""
    attempt(f"RUN {script}", script, **options)


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
