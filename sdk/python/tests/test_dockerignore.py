"""Tests that the SDK and `sandboxd build` send the same context. A mock daemon records what they send."""

import io
import os
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import sandboxd
from harness import SANDBOXD
from sandboxd import v1

FILES = "#c a.log b.md é.md {a}.md README.md .git/config src/a.log src/x.js src/lib/.js src/lib/y.js".split()
TOP = "#c a.log b.md é.md {a}.md README.md"
SOURCES = "src/ src/a.log src/x.js src/lib/ src/lib/.js src/lib/y.js"
EVERYTHING = f"{TOP} .git/ .git/config {SOURCES}"

# Each case has the content of .dockerignore, and the entries that are left out, or those that are kept.
LEFT_OUT = [
    ("", ""),
    ("*.log", "a.log"),
    ("**/*.log", "a.log src/a.log"),
    ("**.log", "a.log src/a.log"),
    ("*/*.log", "src/a.log"),
    ("/a.log\n./b.md\n//src/lib/../x.js", "a.log b.md src/x.js"),
    ("src/", SOURCES),
    ("src/**", SOURCES.removeprefix("src/ ")),
    ("src/**/*.js", "src/x.js src/lib/.js src/lib/y.js"),
    ("src/**.js", "src/lib/.js"),
    ("s**", SOURCES),
    ("**/lib", "src/lib/ src/lib/.js src/lib/y.js"),
    ("?.md", "b.md é.md"),
    ("[a-b].*", "a.log b.md"),
    ("[^a-b].*", "é.md"),
    ("[!b].md", "b.md"),
    ("{a}.md\n{a,b}.log", "{a}.md"),
    ("#c\n\n  \n.\n/\n../a.log\nlib\nreadme.md\nsrc?x.js", ""),
    (" #c", "#c"),
    ("\\#c\n\\b.md", "#c b.md"),
    ("\ufeffa.log\r\n# b.md\r\n  README.md \t\r\n", "a.log README.md"),
    ("*.md\n! README.md", "b.md é.md {a}.md"),
    ("!README.md\n*.md", "b.md é.md {a}.md README.md"),
    ("src\n!src/absent", SOURCES),
    ("*a*a*a*a*a*a*a*a*a*a*a*a*a*a*a*a*a*a*a*a*b", ""),
]
KEPT = [
    ("*", ""),
    ("**", ""),
    ("*\n!src/lib/y.js", "src/ src/lib/ src/lib/y.js"),
    ("*\n!/src\nsrc/lib", "src/ src/a.log src/x.js"),
    ("*\n!**/*.log", "a.log src/ src/a.log"),
    ("*\n!src/*/*.js\n**/y.*", "src/ src/lib/ src/lib/.js"),
    ("*\n!src/x.js\nsrc", ""),
]
CASES = [(rules, set(EVERYTHING.split()) - set(names.split())) for rules, names in LEFT_OUT]
CASES += [(rules, set(names.split())) for rules, names in KEPT]


class Recorder(v1.ImageServiceServicer, v1.HostServiceServicer):
    def GetHost(self, request, context):
        return v1.GetHostResponse()

    def BuildImage(self, requests, context):
        first, *rest = requests
        assert rest[-1].HasField("finish")
        self.dockerfile, self.archive = first.start.dockerfile, b"".join(part.data for part in rest)
        yield v1.BuildImageResponse(image=v1.Image(name="built", digest="sha256:0"))


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    recorder, server = Recorder(), grpc.server(ThreadPoolExecutor(2))
    recorder.address = str(tmp_path_factory.mktemp("recorder") / "socket")
    v1.add_ImageServiceServicer_to_server(recorder, server)
    v1.add_HostServiceServicer_to_server(recorder, server)
    server.add_insecure_port(f"unix:{recorder.address}")
    server.start()
    yield recorder
    server.stop(None).wait()


@pytest.fixture(params=["sdk", "cli"])
def send(request, recorder):
    """Returns a function that sends a context, and returns its entries. A refusal is a `ValueError`."""

    def send(context, dockerfile=None):
        if request.param == "sdk":
            with sandboxd.Client(recorder.address) as client:
                client.build_image("built", context, dockerfile=dockerfile)
        else:
            command = [SANDBOXD, "build", "-t", "built", *(["-f", dockerfile] if dockerfile else []), context]
            env = {**os.environ, "SANDBOXD_ADDRESS": recorder.address}
            if (done := subprocess.run(command, env=env, capture_output=True, text=True)).returncode:
                raise ValueError(done.stderr)
        with tarfile.open(fileobj=io.BytesIO(recorder.archive)) as archive:
            entries = {entry.name + "/" * entry.isdir(): entry for entry in archive}
            assert len(entries) == len(archive.getmembers())
        return entries

    return send


@pytest.fixture
def context(tmp_path):
    for name in FILES:
        (tmp_path / "context" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "context" / name).write_text(name)
    (tmp_path / "Outside").write_text("FROM outside")
    return tmp_path / "context"


def test_each_pattern_leaves_out_what_docker_leaves_out(send, context):
    for rules, expected in CASES:
        (context.parent / "Outside.dockerignore").write_bytes(rules.encode())
        assert set(send(context, context.parent / "Outside")) == expected, rules


def test_a_bad_pattern_is_refused_with_its_line(send, context):
    (context / "Dockerfile").touch()
    for line in [b"[a", b"[]", b"[^]", b"[b-a]", b"[a-]", b"a\\", b"!", b"caf\xe9", ".env".encode("utf-16")]:
        (context / ".dockerignore").write_bytes(b"# caf\xe9\r\n" + line)
        with pytest.raises(ValueError, match=r"context/\.dockerignore:2: "):
            send(context)


def test_the_dockerfile_is_found_and_its_own_rules_come_first(send, recorder, context):
    (context / ".dockerignore").write_text("*\n!a.log")
    (context / "Containerfile").write_text("FROM second")
    assert (set(send(context)), recorder.dockerfile) == ({"a.log"}, b"FROM second")
    (context / "Dockerfile").write_text("FROM first")
    (context / "Dockerfile.dockerignore").write_text("*\n!b.md")
    assert (set(send(context)), recorder.dockerfile) == ({"b.md"}, b"FROM first")

    (context / "Dockerfile").unlink()
    (context / "Dockerfile").symlink_to("../Outside")
    with pytest.raises(ValueError, match="leads out of the context"):
        send(context)


def test_links_and_modes_are_sent_as_they_are(send, context):
    (context / "Dockerfile").touch()
    (context / "up").symlink_to("..")
    os.symlink(odd_target := "./a//" * 30, context / "odd")
    (context / "twin").hardlink_to(context / "a.log")
    os.mkfifo(context / "pipe")
    os.truncate(context / "b.md", 3 << 20)
    os.chown(context / "b.md", 1_000_660_000, 5)
    (context / "b.md").chmod(0o6751)
    (context / "src").chmod(0o1777)
    (context / (odd_name := os.fsdecode(b"\xe9" * 200))).touch()
    entries = send(context)
    assert set(entries) == {*EVERYTHING.split(), "Dockerfile", "up", "odd", "twin", odd_name}
    assert entries["up"].issym() and [entries[name].linkname for name in ("up", "odd")] == ["..", odd_target]
    assert entries["twin"].islnk() and entries["twin"].linkname == "a.log"
    file = entries["b.md"]
    assert (file.type, file.size, file.mode, file.uid, file.gid) == (tarfile.REGTYPE, 3 << 20, 0o6751, 0, 0)
    assert entries["src/"].mode == 0o1777
