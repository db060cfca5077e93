"""Tests of watching a folder, of renaming, and of a file's owner and attributes."""

import asyncio

import pytest

import sandboxd
from sandboxd import errors, v1


def test_a_watch_survives_a_timeout_and_ends_with_its_folder(run):
    run.files.write("folder/old", "text")
    with pytest.raises(FileNotFoundError):
        run.files.watch("missing")
    with run.files.watch("folder") as watch:
        with pytest.raises(TimeoutError):
            watch.get(timeout=0.1)
        assert run.files.rename("folder/old", "folder/new").size_bytes == 4
        run.files.remove("folder", recursive=True)
        assert [(event.type, event.path) for event in watch] == [
            (v1.FILE_EVENT_TYPE_RENAMED, "old"),
            (v1.FILE_EVENT_TYPE_CREATED, "new"),
            (v1.FILE_EVENT_TYPE_REMOVED, "new"),
        ]


def test_a_file_that_is_written_with_roots_permissions_belongs_to_the_user(run):
    run.exec("mkdir -m 755 /tmp/roots", user="root").check()
    with pytest.raises(PermissionError):
        run.files.write("/tmp/roots/file", "")
    run.files.with_root_permissions().write("/tmp/roots/file", "")
    assert run.files.stat("/tmp/roots/file").user == "sandbox"
    run.files.write("tagged", "", attributes={"user.kind": "note"})
    assert run.files.stat("tagged").attributes == {"user.kind": b"note"}


async def test_closing_a_watch_ends_it_and_an_outage_is_an_error(proxy):
    async with sandboxd.AsyncClient(proxy.address) as client, client.create_run() as run:
        await run.files.make_dir("a/b")
        async with run.files.watch("a", recursive=True) as watch:
            await run.files.make_dir("a/b/c")
            assert (await anext(watch)).path == "b/c"
        async with run.files.watch("a") as watch:
            waiting = asyncio.create_task(watch.get())
            await asyncio.sleep(0.05)
        assert await waiting is None
        async with run.files.watch("a") as watch:
            proxy.cut()
            with pytest.raises(errors.ConnectionLost):
                await watch.get()
