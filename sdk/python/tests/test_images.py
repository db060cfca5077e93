"""Tests of the methods that build, pull, import, export, list and remove images."""

import asyncio
import json
import os
import re
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import sandboxd
from harness import BACKEND, EVALS, eventually
from sandboxd import errors


@pytest.fixture
def shell(client, tmp_path_factory):
    """Imports the image `shell`, which has only busybox."""
    path = tmp_path_factory.mktemp("shell") / "shell.tar"
    with tarfile.open(path, "w", dereference=True) as archive:
        archive.add("/bin/busybox", "bin/sh")
    return client.import_image(path, "shell")


def test_an_image_is_built_committed_exported_and_removed(client, shell, tmp_path):
    (tmp_path / "Dockerfile").write_text(
        'FROM shell\nARG WORD\nCOPY a /a\nRUN echo "$WORD" | tee /b\nLABEL k=v'
    )
    (tmp_path / "a").write_text("copied\n")
    events = []
    built = client.build_image("app", tmp_path, build_args={"WORD": "ran"}, progress=events.append)
    assert b"".join(event.output for event in events) == b"ran\n"
    assert {1, 3, 4} <= {event.step.line for event in events}
    assert client.get_image("app").digest == built.digest and client.get_image("app").labels == {"k": "v"}

    with client.create_run(image="app", user="0") as run:
        run.files.write("/c", "committed\n")
        run.commit("saved")
    client.export_image("saved", tmp_path / "saved.tar")
    with pytest.raises(errors.NotFound):
        client.export_image("absent", tmp_path / "saved.tar")
    assert sorted(os.listdir(tmp_path)) == ["Dockerfile", "a", "saved.tar"]
    for name in ("app", "saved", "absent"):
        client.remove_image(name)
    client.import_image(tmp_path / "saved.tar", "copy")
    assert [image.name for image in client.list_images()] == ["copy:latest", shell.name]
    with client.create_run(image="copy") as run:
        assert run.exec("cat /a /b /c").stdout == "copied\nran\ncommitted\n"


def test_errors_have_the_line_and_the_output(client, shell, tmp_path):
    with pytest.raises(errors.BuildFailed) as failed:
        client.build_image("app", dockerfile_text="FROM shell\nRUN echo first\n\nRUN echo why >&2; exit 3")
    assert (failed.value.line, failed.value.output) == (4, "why\n")
    with pytest.raises(errors.BuildError) as unknown:
        client.build_image("app", dockerfile_text="FROM shell\nUSER absent\nRUN true")
    assert unknown.value.line == 3

    # The daemon refuses this build long before the context has been sent.
    with (tmp_path / "large").open("wb") as file:
        file.truncate(1 << 40)
    for method in (client.build_image, client.dry_run_build):
        with pytest.raises(errors.BadDockerfile) as refused:
            method("app", tmp_path, dockerfile_text=b"FROM shell\nFETCH it")
        assert refused.value.line == 2
    with pytest.raises(RuntimeError, match="cannot call a blocking method"):
        client.build_image("app", dockerfile_text="FROM shell", progress=lambda _: client.list_images())
    with pytest.raises(ValueError, match="not both"):
        client.build_image("app", dockerfile=tmp_path / "large", dockerfile_text="FROM shell")


def test_a_file_that_cannot_be_read_fails_the_build_and_is_named(client, tmp_path, monkeypatch):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/file").touch()
    # Root can read every file, so the file seems to be replaced instead.
    with monkeypatch.context() as patch, pytest.raises(OSError, match="cannot read 'folder/file' in the"):
        patch.setattr(os.path, "samestat", lambda *_: False)
        client.build_image("app", tmp_path, dockerfile_text="FROM scratch\nCOPY . /")
    assert client.list_images() == []


async def test_a_progress_callback_can_use_the_client(daemon, shell):
    names = set()

    async def progress(_):
        names.update(image.name for image in await client.list_images())

    async with sandboxd.AsyncClient() as client:
        image = await client.build_image("app", dockerfile_text="FROM shell\nENV A=1", progress=progress)
    assert image.digest and shell.name in names


async def test_canceling_a_build_destroys_its_run(daemon, shell):
    has_started = asyncio.Event()

    async def progress(event):
        if event.output:
            has_started.set()

    async with sandboxd.AsyncClient() as client:
        text = "FROM shell\nRUN echo started; sleep 600"
        build = asyncio.create_task(client.build_image("app", dockerfile_text=text, progress=progress))
        await asyncio.wait([build, asyncio.create_task(has_started.wait())], return_when="FIRST_COMPLETED")
        build.cancel()
        with pytest.raises(asyncio.CancelledError):
            await build
        await asyncio.to_thread(eventually, lambda: not list(daemon.folder.glob("state/runs/*")))
        assert [image.name for image in await client.list_images()] == [shell.name]


def test_an_image_is_pulled(client, shell, tmp_path):
    client.export_image("shell", tmp_path / "shell.tar")
    with serve_archive(tmp_path / "shell.tar") as registry:
        image = client.pull_image(f"{registry}/shell:1")
    assert image.pulled and image.name == f"{registry}/shell:1"


@pytest.mark.skipif(BACKEND != "jail", reason="no Run is created, and the test host lacks the package")
def test_every_dockerfile_of_inspect_evals_passes_a_dry_run(client):
    paths = [path for path in EVALS.rglob("*Dockerfile*") if path.is_file()]
    assert len(paths) == 143, "run `scripts/install-needs python`"
    for path in paths:
        if path.suffix != ".j2":
            client.dry_run_build("eval", path.parent, dockerfile=path)
            continue
        # This file is a Jinja template, which its eval fills in for each sample. All its branches are kept.
        text = re.sub("{{.*?}}", "value", re.sub("{%.*?%}", "", path.read_text()))
        client.dry_run_build("eval", path.parent, dockerfile_text=text)


@contextmanager
def serve_archive(path):
    """Serves the only image of an OCI archive as a registry on the loopback address, which it yields."""
    with tarfile.open(path) as archive:
        files = {
            Path(entry.name).name: archive.extractfile(entry).read() for entry in archive if entry.isreg()
        }
    [manifest] = json.loads(files["index.json"])["manifests"]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            digest = manifest["digest"] if "/manifests/" in self.path else self.path
            body = files.get(digest.rpartition(":")[2], b"{}")
            self.send_response(200)
            self.send_header("Content-Type", manifest["mediaType"])
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
