"""The two sandboxes that `compare.py` compares. Each runs a command in a fresh copy of the same image."""

import json
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Setting:
    user: str
    # Whether /workspace is a writable mount of a host folder in the Run, and a volume under runc.
    has_mount: bool = False

    def __str__(self) -> str:
        return f"as {self.user}" + " in a mount" * self.has_mount


# Runs a command, and returns its stdout.
Sandbox = Callable[[Setting, list[str]], bytes]

UIDS = {"sandbox": 1000, "root": 0}
MEMORY_BYTES = 4 << 30
PIDS = 4096
# These are Docker's default capabilities, without NET_RAW and MKNOD.
CAPABILITIES = [
    f"CAP_{name}"
    for name in (
        "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID "
        "SYS_CHROOT"
    ).split()
]

# This runs in a private mount namespace, with the image's root as its argument. Like a Run, the container
# writes to an ext4 disk of its own. `xino` keeps inode numbers as they would be on a single filesystem.
START_RUNC = """
mkdir disk rootfs
mke2fs -q -t ext4 -O ^has_journal disk.ext4 8G >/dev/null
mount -o loop,noinit_itable disk.ext4 disk
mkdir disk/upper disk/work
install --directory --owner=1000 --group=1000 disk/volume
mount -t overlay -o "lowerdir=$1,upperdir=disk/upper,workdir=disk/work,xino=on" overlay rootfs
install --directory --owner=1000 --group=1000 rootfs/workspace
exec runc --root=state run "compat-$$"
"""


def output_of(*command: str | Path, folder: str | Path | None = None) -> bytes:
    return subprocess.check_output(command, cwd=folder, stdin=subprocess.DEVNULL)


def environment(user: str) -> list[str]:
    home = "/root" if user == "root" else f"/home/{user}"
    return ["PATH=/usr/local/bin:/usr/sbin:/usr/bin", f"HOME={home}", "LANG=C.UTF-8"]


@contextmanager
def sandboxd(binary: Path, image: Path) -> Iterator[Sandbox]:
    """Starts a daemon that has the image. Its profile has the default settings, except for larger caps."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        caps = f"cpus = {len(os.sched_getaffinity(0))}\nmemory = {MEMORY_BYTES}\npids = {PIDS}"
        limits = "disk = '8G'\nttl = '6h'\ntimeout = '6h'\noutput = '64M'"
        Path(folder, "config.toml").write_text(f"[profiles.default]\n{caps}\n{limits}\n")
        client = ["env", f"SANDBOXD_ADDRESS={folder}/socket", str(binary)]

        def run(setting: Setting, command: list[str]) -> bytes:
            flags = ["--image=compat", f"--user={setting.user}"]
            with tempfile.TemporaryDirectory(dir="/var/tmp") as source:
                if setting.has_mount:
                    os.chown(source, UIDS[setting.user], UIDS[setting.user])
                    flags.append(f"--mount={source}:/workspace:rw")
                return output_of(*client, "run", *flags, "--", "env", *environment(setting.user), *command)

        serve = [str(binary), "serve", "--config=config.toml", "--state-dir=state", "--socket=socket"]
        daemon = subprocess.Popen(serve, cwd=folder, env=os.environ | {"SANDBOXD_LOG": "error"})
        try:
            while daemon.poll() is None and not Path(folder, "socket").exists():
                time.sleep(0.05)
            output_of(*client, "image", "import", image / "root", "compat")
            yield run
        finally:
            daemon.terminate()
            daemon.wait()


def runc(image: Path) -> Sandbox:
    """Returns runc with Docker's default settings, and with no network."""

    def run(setting: Setting, command: list[str]) -> bytes:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as bundle:
            output_of("runc", "spec", folder=bundle)
            path = Path(bundle, "config.json")
            config = json.loads(path.read_text())
            apply_docker_defaults(config, setting.user, json.loads((image / "seccomp.json").read_text()))
            # The shell stays as PID 1 and reaps orphans, like the init that `docker run --init` adds.
            init = ["bash", "-c", '"$@"; exit', "init"]
            config["process"]["args"] = [*init, "env", *environment(setting.user), *command]
            if setting.has_mount:
                volume = {"destination": "/workspace", "source": "disk/volume", "options": ["bind"]}
                config["mounts"].append(volume)
            path.write_text(json.dumps(config))
            return output_of(
                "unshare", "--mount", "sh", "-ec", START_RUNC, "sh", image / "root", folder=bundle
            )

    return run


def apply_docker_defaults(config: dict[str, Any], user: str, profile: dict[str, Any]) -> None:
    held = CAPABILITIES if user == "root" else []
    config["hostname"] = "compat"
    config["root"]["readonly"] = False
    config["process"] |= {
        "terminal": False,
        "cwd": "/workspace",
        "user": {"uid": UIDS[user], "gid": UIDS[user]},
        "capabilities": {"bounding": CAPABILITIES, "effective": held, "permitted": held},
        "noNewPrivileges": False,
        "rlimits": [],
    }
    config["linux"]["resources"] |= {"memory": {"limit": MEMORY_BYTES}, "pids": {"limit": PIDS}}
    config["linux"]["sysctl"] = {
        "net.ipv4.ip_unprivileged_port_start": "0",
        "net.ipv4.ping_group_range": "0 2147483647",
    }
    config["linux"]["seccomp"] = {
        "defaultAction": profile["defaultAction"],
        "defaultErrnoRet": profile["defaultErrnoRet"],
        "syscalls": [rule for rule in profile["syscalls"] if docker_applies(rule)],
    }


def docker_applies(rule: dict[str, Any]) -> bool:
    """Returns whether Docker applies a rule of its profile on this machine, given `CAPABILITIES`."""
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    includes, excludes = rule.get("includes", {}), rule.get("excludes", {})
    return (
        architecture in includes.get("arches", [architecture])
        and architecture not in excludes.get("arches", [])
        and set(includes.get("caps", [])) <= set(CAPABILITIES)
        and not set(excludes.get("caps", [])) & set(CAPABILITIES)
    )
