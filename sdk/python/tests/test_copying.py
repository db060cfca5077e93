"""Tests that the blocking SDK, the asyncio SDK and `sandboxd cp` treat unusual files alike."""

import os
import socket
import stat
from pathlib import Path

import pytest
from copying import TOOLS, Refused, WithAsyncSdk

pytestmark = pytest.mark.parametrize("tool", [*TOOLS, WithAsyncSdk])


def test_a_symlink_as_the_source_is_copied_as_a_symlink_unless_it_is_followed(run, tool, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/file").write_text("text")
    (tmp_path / "link").symlink_to("real")
    (out := tmp_path / "out").mkdir()
    tool(run).upload(tmp_path / "link", "link")
    tool(run).upload(tmp_path / "link", "real", follow=True)
    tool(run).upload(f"{tmp_path}/link/.", "dotted")
    assert run.exec("readlink link; cat link/file dotted/file").stdout == "real\ntexttext"

    for _ in range(2):
        tool(run).download("link", out / "link")
    tool(run).download("link", out / "real", follow=True)
    tool(run).download("link/.", out / "dotted")
    assert [path.is_symlink() for path in sorted(out.iterdir())] == [False, True, False]
    assert [(path / "file").read_text() for path in out.iterdir()] == ["text"] * 3


def test_a_downloaded_symlink_leads_to_nothing_of_this_machine(run, tool, tmp_path):
    (tmp_path / "canary").write_text("intact")
    (tmp_path / "mine").mkdir()
    targets = [tmp_path / "canary", "../x", "x/../canary", "canary", "./canary", "mine/x", ".", ".profile"]
    for target in targets:
        run.exec(["ln", "-sfn", target, "link"]).check()
        with pytest.raises(Refused, match="this machine's own files"):
            tool(run).download("link", tmp_path / "link")
    run.exec("ln -sfn absent link").check()
    with pytest.raises(Refused, match="git could"):
        tool(run).download("link", tmp_path / ".git")
    assert sorted(os.listdir(tmp_path)) == ["canary", "mine"]


def test_a_tree_with_special_files_and_read_only_folders_is_copied_twice(run, tool, tmp_path):
    source = tmp_path / "in"
    (source / "ro").mkdir(parents=True)
    (source / "ro/file").write_text("old")
    (source / "twin").hardlink_to(source / "ro/file")
    os.mkfifo(source / "a-pipe")
    os.mknod(source / "a-device", stat.S_IFCHR, 0)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(source / "a-socket"))
    (source / "ro").chmod(0o2555)
    for folder in (source, source / "ro"):
        os.utime(folder, (1e9, 1e9))
    for text in ("first", "second"):
        (source / "ro/file").write_text(text)
        report = tool(run).upload(f"{source}/.", "tree")
        assert all(name in report for name in ("a-pipe", "a-device", "a-socket"))
    assert run.exec("stat -c %a tree/ro; ls tree; cat tree/twin").stdout == "555\nro\ntwin\nsecond"

    run.exec("mkfifo tree/b-pipe; touch -d @1000000000 tree").check()
    (out := tmp_path / "out").mkdir()
    assert "b-pipe" in tool(run).download("tree", out)
    assert sorted(os.listdir(out)) == ["ro", "twin"] and (out / "twin").samefile(out / "ro/file")
    assert [path.stat().st_mtime for path in (out, out / "ro")] == [1e9, 1e9]


def test_a_single_file_keeps_its_modification_time(run, tool, tmp_path):
    (tmp_path / "in").write_text("text")
    os.utime(tmp_path / "in", (1e9, 1e9))
    tool(run).upload(tmp_path / "in", "file")
    tool(run).download("file", tmp_path / "out")
    assert (run.files.stat("file").modify_time.seconds, (tmp_path / "out").stat().st_mtime) == (1e9, 1e9)


def test_a_sparse_file_fits_on_a_disk_that_is_smaller_than_its_length(client, tool, tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        os.pwrite(file.fileno(), b"end", 300 << 20)
    with client.create_run(disk="128M") as run:
        tool(run).upload(tmp_path, "tree")
        assert run.files.read_part("tree/sparse", 300 << 20, 9) == b"end"


def test_a_name_that_is_not_utf_8_survives(run, tool, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    (tmp_path / name).write_text("text")
    (tmp_path / "link").symlink_to(name)
    (out := tmp_path / "out").mkdir()
    tool(run).upload(tmp_path / name, f"d/{name}")
    tool(run).upload(tmp_path / "link", f"{name}/{name}")
    assert run.exec("cat d/caf$(printf '\\351')").stdout == "text"

    [entry] = run.files.list_dir("d")
    assert run.files.read(f"d/{entry.name}") == run.files.read(Path("d", name)) == b"text"
    tool(run).download(f"{name}/{entry.name}", out / "link")
    tool(run).download(f"d/{entry.name}", out / name)
    assert (out / "link").read_text() == "text"
    run.files.remove(f"d/{entry.name}")
    assert run.files.list_dir("d") == []
