"""Tests that a transfer keeps hard links and holes, and that a download is limited whatever the Run sends."""

import filecmp
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from copying import TOOLS, Refused

import sandboxd
from sandboxd import v1

MIB = 1 << 20
RUN_ID = "node-" + "a" * 16
pytestmark = pytest.mark.parametrize("tool", TOOLS)


def make_sparse(path, length, offsets):
    with path.open("wb") as file:
        file.truncate(length)
        for offset in offsets:
            os.pwrite(file.fileno(), b"data", offset)


def test_links_holes_and_times_survive_both_ways(client, tool, tmp_path):
    source, copy = tmp_path / "in", tmp_path / "out"
    (source / "old").mkdir(parents=True)
    (source / ("f" * 150)).write_bytes(os.urandom(MIB))
    for number in range(80):
        (source / f"old/{number}").hardlink_to(source / ("f" * 150))
    shapes = {"s" * 150: range(MIB, 40 * MIB, MIB), "hole": [], "ends": [0, 48 * MIB - 4]}
    for name, offsets in shapes.items():
        make_sparse(source / name, 48 * MIB, offsets)
    os.mkfifo(source / "pipe")
    os.utime(source / "old", (1e9, 1e9))

    with client.create_run(disk="32M") as run:
        tool(run).upload(source, "tree")
        # Before the second upload the file gets a second hard link, so it is then written in place.
        tool(run).upload(source / ("s" * 150), "single")
        run.exec("ln single twin").check()
        tool(run).upload(source / "ends", "single")
        assert tool(run).download("tree", copy, "16M") == ""
        tool(run).download("twin", tmp_path / "single", "16M")
    for name, path in [*((name, copy / name) for name in shapes), ("ends", tmp_path / "single")]:
        assert filecmp.cmp(source / name, path, shallow=False) and path.stat().st_blocks * 512 < MIB
    assert ((copy / "old/0").stat().st_nlink, (copy / "old").stat().st_mtime) == (81, 1e9)
    assert (copy / "old/0").read_bytes() == (source / "old/0").read_bytes()


def test_a_file_with_more_holes_than_a_header_lists_arrives_whole(run, tool, tmp_path):
    (tmp_path / "in").mkdir()
    make_sparse(tmp_path / "in/file", 100 * MIB, [*range(0, 4200 * 8192, 8192), 99 * MIB])
    tool(run).upload(tmp_path / "in", "tree")
    tool(run).download("tree", tmp_path / "out", "50M")
    assert filecmp.cmp(tmp_path / "in/file", tmp_path / "out/file", shallow=False)
    assert (tmp_path / "out/file").stat().st_blocks * 512 < 20 * MIB


def header(name, kind=tarfile.REGTYPE, size=0):
    entry = tarfile.TarInfo(name)
    entry.type, entry.size = kind, size
    return entry.tobuf(tarfile.GNU_FORMAT)


def huge_hole():
    from sandboxd import _pack

    entry = tarfile.TarInfo("hole")
    entry.size = 1 << 60
    return [_pack._sparse_header(entry, []), bytes(1024)]


# Responses that are larger than the size that was reported. Each ends by itself, after at most 32 MiB.
LIES = {
    "file": lambda: [b"x" * MIB] * 32,
    "file of zeros": lambda: [bytes(MIB)] * 32,
    "large entry": lambda: [header("big", size=8 * MIB), *[b"x" * MIB] * 8, bytes(1024)],
    "many entries": lambda: [*(header(str(number)) for number in range(1000)), bytes(1024)],
    "huge hole": huge_hole,
}


@pytest.mark.parametrize("lie", LIES)
def test_a_run_that_lies_about_sizes_is_stopped_at_the_bound(tool, lie, tmp_path, monkeypatch):
    kind = v1.FILE_TYPE_REGULAR if lie.startswith("file") else v1.FILE_TYPE_DIRECTORY

    def unary(answer):
        return grpc.unary_unary_rpc_method_handler(lambda *_: answer.SerializeToString())

    class Liar(grpc.GenericRpcHandler):
        def service(self, call):
            if call.method.endswith(("ReadFile", "DownloadArchive")):
                parts = (v1.ReadFileResponse(data=data).SerializeToString() for data in LIES[lie]())
                return grpc.unary_stream_rpc_method_handler(lambda *_: parts)
            if call.method.endswith("StatFile"):
                return unary(v1.StatFileResponse(info=v1.FileInfo(type=kind, size_bytes=1, mode=0o644)))
            if call.method.endswith("GetRun"):
                return unary(v1.GetRunResponse(run=v1.Run(id=RUN_ID)))
            return unary(v1.GetHostResponse())

    server = grpc.server(ThreadPoolExecutor(2), handlers=[Liar()])
    server.add_insecure_port(f"unix:{tmp_path}/socket")
    monkeypatch.setenv("SANDBOXD_ADDRESS", f"{tmp_path}/socket")
    (tmp_path / "host").mkdir()
    server.start()
    try:
        with sandboxd.Client() as client, pytest.raises(Refused, match="raise (max_bytes|--max-size)"):
            tool(client.get_run(RUN_ID)).download("x", tmp_path / "host/out", "1M")
    finally:
        server.stop(None).wait()
    assert list((tmp_path / "host").iterdir()) == []
