"""Tests of writable mounts."""

import subprocess
from pathlib import Path

import sandboxd

COMMIT = "cd /project && git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m first"


def test_a_commit_needs_the_option_and_the_remark_says_so(client: sandboxd.Client, tmp_path: Path) -> None:
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    # Only a jail can have a writable mount.
    with client.create_run(backend="jail", mounts=[sandboxd.Mount(tmp_path, "/project", True)]) as run:
        assert "allow_commits" in run.exec(COMMIT).remark
    mount = sandboxd.Mount(tmp_path, "/project", writable=True, allow_commits=True)
    with client.create_run(backend="jail", mounts=[mount]) as run:
        assert run.exec(COMMIT).ok
