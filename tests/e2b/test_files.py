"""Tests reading, writing, listing and watching a sandbox's files through E2B's Python SDK."""

import asyncio
import hashlib
import io
import random
import re
import socket
from pathlib import Path

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
    NotFoundException,
    RateLimitException,
    Sandbox,
    SandboxException,
    TimeoutException,
)

from harness import eventually

CREATE, WRITE, REMOVE = FilesystemEventType.CREATE, FilesystemEventType.WRITE, FilesystemEventType.REMOVE


def peak_memory_mib(endpoint):
    status = Path(f"/proc/{endpoint.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def test_each_kind_of_upload_is_read_back_unchanged(sandbox):
    data = random.randbytes(3 << 20)
    for index, options in enumerate([{}, {"use_octet_stream": True}, {"gzip": True}]):
        info = sandbox.files.write(f"new/{index}", data, **options)
        assert (info.name, info.path, info.type) == (str(index), f"/home/user/new/{index}", FileType.FILE)
        assert sandbox.files.read(info.path, format="bytes", gzip=True) == data
    assert sandbox.commands.run("sha256sum < new/2").stdout.split()[0] == hashlib.sha256(data).hexdigest()

    texts = {"empty": "", "a b/ü;=.txt": "line\r\n--\r\n", "back\\slash": "ü", "/tmp/absolute": "x"}
    written = sandbox.files.write_files([{"path": path, "data": text} for path, text in texts.items()])
    assert [info.path for info in written] == [str(Path("/home/user", path)) for path in texts]
    assert {path: sandbox.files.read(path) for path in texts} == texts


def test_large_files_pass_through_without_being_held(start_endpoint):
    endpoint = start_endpoint()
    sandbox, size = Sandbox.create(), 96 << 20
    sandbox.files.write("small", "x")
    before = peak_memory_mib(endpoint)
    for options in {"use_octet_stream": False}, {"gzip": True}:
        sandbox.files.write("large", io.BytesIO(bytes(size)), **options)
        assert sum(map(len, sandbox.files.read("large", format="stream"))) == size
    assert peak_memory_mib(endpoint) - before < 48


def test_an_upload_that_is_cut_off_leaves_the_old_file(endpoint, sandbox):
    sandbox.files.write("kept/file", "old")
    url = httpx.URL(sandbox.upload_url("kept/file"))
    head = f"POST {url.raw_path.decode()} HTTP/1.1\r\nHost: {sandbox.get_host(49983)}\r\n"
    with socket.create_connection(("127.0.0.1", endpoint.port)) as connection:
        head += "Content-Type: application/octet-stream\r\nContent-Length: 100\r\n\r\n"
        connection.sendall(head.encode() + b"new")
        eventually(lambda: len(sandbox.files.list("kept")) == 2)
    eventually(lambda: len(sandbox.files.list("kept")) == 1)
    assert sandbox.files.read("kept/file") == "old"


def test_a_form_cannot_go_beyond_its_signed_path_or_fill_the_endpoint(endpoint, sandbox):
    host, path = sandbox.get_host(49983), httpx.URL(sandbox.upload_url("signed")).raw_path.decode()
    response = endpoint.request(host, "POST", path, files=[("file", ("one", "1")), ("file", ("two", "2"))])
    assert response.status_code == 400 and "two files" in response.text
    assert [sandbox.files.exists(name) for name in ("signed", "one", "two")] == [True, False, False]

    endless_header = b"--b\r\nX: " + b"x" * (8 << 20)
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    response = endpoint.request(host, "POST", path, headers, content=endless_header)
    assert response.status_code == 400 and "over 2 MiB" in response.text


def test_a_browser_cannot_take_a_download_for_a_page(endpoint, sandbox):
    name = 'page"\r\n.html'
    sandbox.files.write(name, "<script></script>")
    path = httpx.URL(sandbox.download_url(name)).raw_path.decode()
    response = endpoint.request(sandbox.get_host(49983), path=path)
    assert response.text == "<script></script>"
    assert response.headers["Content-Type"] == "application/octet-stream"
    assert response.headers["Content-Disposition"] == "attachment; filename*=UTF-8''page%22%0D%0A%2Ehtml"
    assert response.headers["X-Content-Type-Options"] == "nosniff"
    assert "sandbox" in response.headers["Content-Security-Policy"]


def test_any_path_can_be_written_and_the_named_user_owns_the_result(sandbox):
    sandbox.files.write("/app/src/main.py", "")
    assert sandbox.files.write("~/note", "secret", user="root").path == "/root/note"
    owners = sandbox.commands.run("stat -c %U /app /app/src/main.py /root/note", user="root").stdout
    assert owners.split() == ["user", "user", "root"]
    assert sandbox.files.read("note", user="root") == sandbox.files.read("/root/note") == "secret"


def test_a_profile_without_root_keeps_the_users_permissions_and_a_full_disk_is_named(
    start_daemon, start_endpoint
):
    start_endpoint(start_daemon('profiles.default.allow_root = false\nprofiles.default.disk = "16M"\n'))
    sandbox = Sandbox.create()
    sandbox.files.write("own", "fine")
    with pytest.raises(SandboxException, match=r"(?i)permission denied"):
        sandbox.files.write("/etc/planted", "x")
    with pytest.raises(NotEnoughSpaceException):
        sandbox.files.write("own", bytes(48 << 20))
    assert sandbox.files.read("own") == "fine"


def test_wrong_paths_and_users_raise_the_sdks_own_exceptions(sandbox):
    files = sandbox.files
    files.write("file", "")
    for operation in files.read, files.get_info, files.list, files.watch_dir:
        with pytest.raises(FileNotFoundException):
            operation("missing")
        with pytest.raises(AuthenticationException, match="mallory"):
            operation("/tmp", user="mallory")
    for operation, path in [
        (files.read, "/tmp"),
        (files.list, "file"),
        (files.make_dir, "file"),
        (files.watch_dir, "file"),
        (files.make_dir, "~root/folder"),
        (files.remove, ""),
    ]:
        with pytest.raises(InvalidArgumentException):
            operation(path)
    assert not files.exists("file/beneath")
    # A sandbox that has gone must not be taken for a missing file.
    sandbox.kill()
    for operation in files.read, files.exists:
        with pytest.raises(TimeoutException, match="sandbox was not found"):
            operation("file")


def test_a_listing_is_depth_first_and_describes_symlinks_by_their_targets(sandbox):
    sandbox.commands.run(
        "mkdir -p t/a/b/c many; echo hi > t/z; chmod 640 t/z; ln -s a t/link; cd many; touch $(seq 1500)"
    )
    entries = {entry.path.removeprefix("/home/user/t/"): entry for entry in sandbox.files.list("./t/", 2)}
    assert list(entries) == ["a", "a/b", "link", "z"]
    file, link = entries["z"], entries["link"]
    assert (file.size, file.mode, file.permissions) == (3, 0o640, "-rw-r-----")
    assert (file.owner, file.group, file.symlink_target) == ("user", "user", None)
    assert (link.type, link.symlink_target, link.permissions) == (
        FileType.DIR,
        "/home/user/t/a",
        "Lrwxrwxrwx",
    )
    assert sandbox.files.get_info("t/z") == file
    assert [entry.path for entry in sandbox.files.list("t/link")] == ["/home/user/t/link/b"]
    assert len(sandbox.files.list("many")) == 1500


def test_folders_are_made_moved_and_removed_and_metadata_follows_its_file(sandbox):
    files, metadata = sandbox.files, {"author": "agent"}
    assert (files.make_dir("a/b"), files.make_dir("a/b")) == (True, False)
    assert files.write("a/b/file", "text", metadata=metadata).metadata == metadata
    assert files.rename("a", "new/place").path == "/home/user/new/place"
    assert files.get_info("new/place/b/file").metadata == metadata
    assert files.write("new/place/b/file", "other").metadata is None
    with pytest.raises(FileNotFoundException):
        files.rename("a", "b")
    for _ in range(2):
        files.remove("new")
        assert not files.exists("new")


def test_a_polled_watcher_reports_changes_under_their_real_names(sandbox):
    sandbox.files.make_dir("watched/sub")
    watcher, events = sandbox.files.watch_dir("watched", recursive=True, include_entry=True), []

    def has_reported(kind):
        events.extend(watcher.get_new_events())
        return any(event.type == kind for event in events)

    sandbox.files.write("watched/sub/file", "text")
    eventually(lambda: has_reported(WRITE))
    assert (events[0].type, events[0].entry.path) == (CREATE, "/home/user/watched/sub/file")
    sandbox.commands.run("rm watched/sub/file")
    eventually(lambda: has_reported(REMOVE))
    assert {event.name for event in events} == {"sub/file"}


def test_polled_watchers_are_bounded_and_say_when_they_are_lost(start_endpoint):
    endpoint = start_endpoint()
    sandbox = Sandbox.create()
    sandbox.files.make_dir("busy")
    flooded = sandbox.files.watch_dir("busy")
    watchers = [sandbox.files.watch_dir("/var/tmp") for _ in range(31)]
    with pytest.raises(RateLimitException, match="32 watchers"):
        sandbox.files.watch_dir("/var/tmp")
    watchers.pop().stop()
    sandbox.files.watch_dir("/var/tmp")

    def count_processes():
        return len(sandbox.commands.run("echo /proc/[0-9]*", user="root").stdout.split())

    # Each watch is a process in the sandbox. Polling before this one has ended would empty the watcher.
    before = count_processes()
    sandbox.commands.run("cd busy; seq -f %0250g 5000 | xargs touch")
    eventually(lambda: count_processes() < before)
    assert len(flooded.get_new_events()) > 3000
    with pytest.raises(SandboxException, match="too many changes"):
        flooded.get_new_events()

    endpoint.restart()
    with pytest.raises(NotFoundException, match="endpoint restarted"):
        watchers[0].get_new_events()


def test_the_async_sdk_streams_uploads_and_changes(endpoint):
    async def main():
        sandbox, events = await AsyncSandbox.create(), asyncio.Queue()
        watcher = await sandbox.files.watch_dir("~", on_event=events.put_nowait)
        await sandbox.files.write("file", io.StringIO("text"))
        first, second = await events.get(), await events.get()
        assert [(first.name, first.type), (second.name, second.type)] == [("file", CREATE), ("file", WRITE)]
        await watcher.stop()
        assert await sandbox.files.read("file") == "text"

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_sandbox_reports_its_variables_and_its_usage(endpoint):
    sandbox = Sandbox.create(envs={"COLOR": "green"})
    host, token = sandbox.get_host(49983), {"X-Access-Token": sandbox._envd_access_token}
    assert endpoint.request(host, path="/envs", headers=token).json()["COLOR"] == "green"
    metrics = endpoint.request(host, path="/metrics", headers=token).json()
    assert 0 < metrics["disk_used"] < metrics["disk_total"] and metrics["cpu_count"] >= 1
