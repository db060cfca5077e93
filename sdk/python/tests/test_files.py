"""Tests of `Run.files`, and of unpacking a hostile archive."""

import io
import os
import tarfile
import tempfile

import pytest

from sandboxd import _unpack, errors, v1


def test_files_are_written_listed_read_and_removed(run):
    run.files.write("a/b.txt", "héllo", mode=0o600)
    run.files.make_dir("a/c")
    assert [(entry.name, entry.type) for entry in run.files.list_dir("a")] == [
        ("b.txt", v1.FILE_TYPE_REGULAR),
        ("c", v1.FILE_TYPE_DIRECTORY),
    ]
    assert (run.files.read_text("a/b.txt"), run.files.read_part("a/b.txt", 3, 2)) == ("héllo", b"ll")
    assert run.files.stat("a/b.txt").mode == 0o600
    run.files.remove("a", recursive=True)
    with pytest.raises(FileNotFoundError):
        run.files.read("a/b.txt")


def test_a_long_listing_comes_whole_up_to_its_limit(run):
    run.exec("seq 1500 | xargs touch").check()
    assert len(run.files.list_dir(max_entries=1500)) == 1500
    with pytest.raises(errors.TooLarge):
        run.files.list_dir(max_entries=1499)


def test_a_file_that_only_looks_huge_fills_neither_memory_nor_disk(run, tmp_path):
    run.exec("truncate -s 1000 small; mkdir d; truncate -s 200M d/huge").check()
    assert run.files.read("small", max_bytes=1000) == bytes(1000)
    for read in [
        lambda: run.files.read("small", max_bytes=999),
        lambda: run.files.download("d/huge", tmp_path / "file", max_bytes="1M"),
        lambda: run.files.download("d", tmp_path / "folder", max_bytes="1M"),
    ]:
        with pytest.raises(errors.TooLarge):
            read()
    assert list(tmp_path.iterdir()) == []


def test_a_write_that_is_refused_on_the_way_gives_the_daemons_reason(client):
    with client.create_run(disk="16M") as run:
        for _ in range(10):
            with pytest.raises(errors.FilePermissionDenied):
                run.files.write("/etc/passwd", bytes(30 << 20))
        with pytest.raises(errors.ResourceExhausted) as refusal:
            run.files.write("big", bytes(30 << 20))
        assert refusal.value.reason == "DISK_FULL"


def test_a_folder_goes_in_and_comes_out_without_the_links_that_lead_out_of_it(run, tmp_path):
    (tmp_path / "in/bin").mkdir(parents=True)
    (tmp_path / "in/bin/tool").write_text("#!/bin/sh\necho ran")
    (tmp_path / "in/bin/tool").chmod(0o755)
    run.files.upload(tmp_path / "in", "project")
    run.files.upload(tmp_path / "in/bin/tool", "project/copy")
    pairs = [
        "../copy bin/inside",
        "/etc absolute",
        ".. bin/up",
        "bin/up/.. sly",
        "../x above",
        "copy " + "n" * 200,
    ]
    links = "; ".join(f"ln -s {pair}" for pair in pairs)
    assert run.exec(f"cd project; {links}; bin/tool; ./copy").stdout == "ran\nran\n"
    assert sorted(run.files.download("project", tmp_path / "out")) == ["above", "absolute", "sly"]
    assert (tmp_path / "out" / ("n" * 200)).samefile(tmp_path / "out/copy")
    assert os.access(tmp_path / "out/bin/inside", os.X_OK)
    with pytest.raises(FileExistsError):
        run.files.download("project", tmp_path / "out")


SYMLINK, HARD_LINK, FILE = tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.REGTYPE


@pytest.mark.parametrize(
    "entries",
    [
        [("../canary", FILE, "")],
        [("{outside}/canary", FILE, "")],
        [("link", HARD_LINK, "../canary")],
        [("link", HARD_LINK, "{outside}/canary")],
        [("here", SYMLINK, "."), ("here/up", SYMLINK, "..")],
        [("long" * 2000, FILE, "")],
        [("/".join("d" * depth), tarfile.DIRTYPE, "") for depth in range(1, 258)],
        [("twice", FILE, ""), ("twice", FILE, "")],
    ],
)
def test_a_forged_archive_is_refused_and_reaches_nothing_outside(tmp_path, entries):
    canary, folder, forged = tmp_path / "canary", tmp_path / "folder", io.BytesIO()
    canary.write_text("intact")
    folder.mkdir()
    with tarfile.open(fileobj=forged, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, kind, target in entries:
            entry = tarfile.TarInfo(name.format(outside=tmp_path))
            entry.type, entry.linkname = kind, target.format(outside=tmp_path)
            archive.addfile(entry)
    with pytest.raises(errors.BadArchive):
        _unpack.unpack(io.BytesIO(forged.getvalue()), folder, 2 << 20)
    assert (canary.read_text(), canary.stat().st_nlink) == ("intact", 1)


def test_a_user_can_download_into_its_own_read_only_folder(run):
    run.files.write("file", "text")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chown(folder, 54003, -1)
        os.chmod(folder, 0o555)
        os.seteuid(54003)
        try:
            run.files.download("file", f"{folder}/file")
        finally:
            os.seteuid(0)
        assert (os.listdir(folder), os.stat(folder).st_mode & 0o777) == (["file"], 0o555)
