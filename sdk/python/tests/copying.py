"""Wraps the SDK and `sandboxd cp` in one interface, so that each test of a transfer covers both."""

import os
import subprocess

import sandboxd
from harness import SANDBOXD


class Refused(Exception):
    pass


class WithSdk:
    def __init__(self, run):
        self.files = run.files

    def upload(self, local, path):
        self.files.upload(local, path)

    def download(self, path, local, limit=None):
        """Returns the report of the entries that were left out."""
        try:
            return " ".join(self.files.download(path, local, **({"max_bytes": limit} if limit else {})))
        except sandboxd.Error as error:
            raise Refused(str(error)) from error


class WithCli:
    def __init__(self, run):
        self.run_id = run.id

    def upload(self, local, path):
        self.cp(local, f"{self.run_id}:{path}")

    def download(self, path, local, limit=None):
        source = f"{self.run_id}:{path}" + ("/." if os.path.isdir(local) else "")
        return self.cp(*(["--max-size", limit] if limit else []), source, local)

    def cp(self, *arguments):
        done = subprocess.run([SANDBOXD, "cp", *arguments], capture_output=True, text=True)
        if done.returncode:
            raise Refused(done.stderr)
        return done.stderr


TOOLS = [WithSdk, WithCli]
