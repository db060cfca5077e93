"""Tests of the forms that arguments may take, and of the errors for those that they may not."""

import inspect
import math
import re
import socket
from datetime import timedelta
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import get_args

import pytest

import sandboxd
from harness import KIT
from sandboxd import Mount, Secret, errors

DURATIONS = ["900", " 900 ", "+900.", "1.5e3", "10m", "10m30s", "10m 30s", "10 m", "10.5m", "900001ms"]
DURATIONS += ["900000001µs", "1.5h", "2hrs 1min", "1d", "1w", "1M", "0.5y", "9 00s", "900secs 5ns"]
NOT_DURATIONS = ["", "-5", "-5s", "soon", "nan", "inf", "1e99", "1_0", "1H", "1m30", ".5s", "1.s", "1.0ns"]
NOT_DURATIONS += ["1.0001h", "1s,2s", "١s", "1 m s"]
SIZES = ["256M", "256m", "256MB", "256MiB", " 256 mib ", "256Mi", "0.3G", ".5G", "1.G", "268435456"]
SIZES += ["268435456B", "262144k", "0.0005T"]
NOT_SIZES = ["", "M", "-1G", "1X", "1e9", "1.2.3M", "99999999999T", "12 M B", "1iB", "١G"]


@pytest.mark.parametrize(
    "option, valid, invalid", [("ttl", DURATIONS, NOT_DURATIONS), ("memory", SIZES, NOT_SIZES)]
)
def test_a_duration_or_a_size_means_the_same_as_on_the_command_line(daemon, client, option, valid, invalid):
    """A repeated key is accepted only with an identical request, so the daemon compares the two values."""
    for index, text in enumerate(valid):
        # A jail is used because each memory cap would make a microVM boot a new template.
        created = daemon.cli("create", "--backend=jail", f"--key={index}", f"--{option}={text}")
        with client.create_run(backend="jail", key=str(index), **{option: text}) as run:
            assert run.id == created.stdout.strip()
            with pytest.raises(errors.KeyReused):
                client.create_run(backend="jail", key=str(index), **{option: 30_000_000})
    for text in invalid:
        with pytest.raises(ValueError, match=f"^{option}: ") as caught:
            client.create_run(**{option: text})
        problem = str(caught.value).removeprefix(f"{option}: ").replace("'", '"')
        assert problem in daemon.cli("create", f"--{option}={text}", check=False).stderr


def test_a_mount_means_the_same_as_on_the_command_line(daemon, client, tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    monkeypatch.chdir(tmp_path)
    for text in ["a", "a:rw", "a:/b", "a:/b:ro", "./a/:/b:rw", "gone/../a:/b:rw,commit", f"{tmp_path}/a::rw"]:
        # Only a jail can have a writable mount.
        with client.get_run(daemon.cli("create", "--backend=jail", f"--mount={text}").stdout.strip()) as run:
            assert client.dry_run(backend="jail", mounts=[text]).mounts == run.info.mounts, text
    for text in ["", ":/b", "a:/b:rx", "a:/b:ro:rw"]:
        assert daemon.cli("create", f"--mount={text}", check=False).returncode != 0
        with pytest.raises(ValueError, match=r"^mounts\[0\]: "):
            client.create_run(mounts=[text])

    monkeypatch.setenv("HOME", str(tmp_path))
    for mount in "~/a", Path("a"), Mount("a"), Mount(Path("a"), tmp_path / "a"):
        [made] = client.dry_run(mounts=[mount]).mounts
        assert (made.source, made.target, made.writable) == (f"{tmp_path}/a", f"{tmp_path}/a", False)


def test_text_is_taken_for_every_duration_size_and_port(daemon):
    options = {"ttl": "10m", "cpus": "0.5", "pids": "64", "disk": "1G", "host_ports": ["8080"]}
    with sandboxd.Client(patience="1m") as client, client.create_run(wait="1s", **options) as run:
        caps = run.info.caps
        assert (caps.cpus, caps.pids, caps.disk_bytes) == (0.5, 64, 1 << 30)
        run.allow(host_ports=["8081"])
        run.revoke(host_ports=["8080"])
        assert run.info.egress.host_ports == [8081]

        def lifetime():
            return run.info.expire_time.ToDatetime() - run.info.create_time.ToDatetime()

        for change, minutes in (lambda _: None, 10), (run.extend, 20), (run.keep_alive, 30):
            change(f"{minutes}m")
            assert timedelta(minutes=minutes - 1) < lifetime() < timedelta(minutes=minutes + 9)
        result = run.exec("sleep 600", timeout="100ms", kill_grace="0", kept_output="1K", max_output="1K")
        assert result.ending is sandboxd.Ending.TIMED_OUT
        run.files.write("file", bytes(1024) + b"end")
        assert run.files.read_part("file", "1K", "1K") == b"end"
        assert run.snapshot("saved", ttl="5m").HasField("expire_time")
        client.delete_snapshot("saved")

        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        with run.forward(f"{port}:80") as forward:
            assert forward.port == port


def test_a_path_object_is_taken_for_every_path(client, tmp_path):
    folder = PurePosixPath("/workspace/project")
    with client.create_run(workdir=folder, env={"OWN": folder}) as run:
        run.files.make_dir(Path("a"))
        run.files.write(PureWindowsPath(r"a\script"), '#!/bin/sh\necho "$PWD $OWN" "$@"', mode=0o755)
        script = folder / "a/script"
        assert run.exec([script, Path("x")], workdir=Path("a")).stdout == f"{folder}/a {folder} x\n"
        assert run.exec(script).stdout == f"{folder} {folder}\n"
        run.files.download(Path("a"), tmp_path / "copy")
        run.files.upload(tmp_path / "copy", Path("b"))
        assert run.files.read(Path("b/script")) == run.files.read(script)
        run.files.remove(Path("a"), recursive=True)
        assert [entry.name for entry in run.files.list_dir(folder)] == [run.files.stat(Path("b")).name]


def test_a_tilde_is_the_home_in_the_run_for_the_sdk_and_for_cp(daemon, run, tmp_path):
    run.files.write("~/x", "user ")
    run.files.write(Path("~/x"), "root", user="root")
    assert run.exec("ls -A; cat /home/sandbox/x /root/x", user="root").stdout == "user root"
    daemon.cli("cp", f"{run.id}:~/x", tmp_path / "y")
    daemon.cli("cp", tmp_path / "y", f"{run.id}:~")
    assert run.exec("ls -A; cat ~/y").stdout == "user "


def test_none_leaves_an_option_out(daemon):
    with sandboxd.Client(None, **dict.fromkeys(sandboxd.ClientOptions.__annotations__)) as client:
        with client.create_run(**dict.fromkeys(sandboxd.RunOptions.__annotations__)) as run:
            assert run.exec("true", **dict.fromkeys(sandboxd.CallOptions.__annotations__)).ok


def test_every_parameter_is_named_when_it_has_the_wrong_type(start_daemon, tmp_path):
    """The parameters come from the signatures, so a new parameter that is not checked fails this test."""
    daemon = start_daemon(KIT)
    valid = {"path": "x", "local": tmp_path, "data": "", "offset": 0, "length": 1, "command": "true"}
    valid |= {"port": 80, "name": "x", "value": "x", "ttl": 60, "rows": 1, "columns": 1, "number": 0}
    valid |= {"run_id": "x", "call_id": "x", "server": "kit", "tool": "echo"}
    valid |= {"new_path": "y", "code": "1", "context": "x"}
    with sandboxd.Client() as client, client.create_run() as run, client.start_mcp("kit") as session:
        call, run_ids = run.start("true"), daemon.run_ids()
        methods = [
            method
            for owner in (client, run, run.files, run.code_contexts, call, session)
            for name, method in inspect.getmembers(owner, inspect.ismethod)
            if not name.startswith("_")
        ]
        for method in [sandboxd.Client, *methods]:
            parameters = inspect.signature(method, eval_str=True).parameters.values()
            named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
            required = {each.name: valid[each.name] for each in named if each.default is each.empty}
            names = [each.name for each in named]
            for options in (each.annotation for each in parameters if each.kind is each.VAR_KEYWORD):
                names += get_args(options)[0].__annotations__
            for name in names:
                with pytest.raises(TypeError, match=f"^{name} takes "):
                    method(**required | {name: object()})
        assert (daemon.run_ids(), len(run.list_calls())) == (run_ids, 1)


RUN_MISTAKES = [
    ({"networks": {"back": "db"}}, TypeError, "networks['back'] takes a list; write ['db']"),
    ({"tmpfs": ["/a:size=1M"]}, ValueError, "tmpfs[0]: a path cannot carry options"),
    ({"volumes": ["data:/data"]}, TypeError, "volumes[0] takes a Volume"),
    ({"ulimits": {"nofile": (1, 2, 3)}}, TypeError, "ulimits['nofile'] takes an int, or a pair"),
    ({"ttl": True}, TypeError, "ttl takes a number of seconds"),
    ({"ttl": b"10m"}, TypeError, "not bytes b'10m'"),
    ({"ttl": math.inf}, ValueError, "ttl: inf is longer than"),
    ({"wait": math.nan}, ValueError, "wait: nan is not a duration"),
    ({"wait": None}, TypeError, "wait takes a number of seconds"),
    ({"memory": True}, TypeError, "memory takes a number of bytes"),
    ({"memory": 1e9}, TypeError, "not float 1000000000.0"),
    ({"disk": -1}, ValueError, "disk: -1 is not a size"),
    ({"disk": 1 << 63}, ValueError, "disk: 9223372036854775808 is out of range"),
    ({"cpus": True}, TypeError, "cpus takes a number, not bool True"),
    ({"cpus": "many"}, ValueError, "cpus: could not convert string to float: 'many'"),
    ({"pids": "1k"}, ValueError, "pids: '1k' is not a whole number"),
    ({"user": 1000}, TypeError, "user takes a str, not int 1000"),
    ({"image": b"debian"}, TypeError, "image takes a str, not bytes"),
    ({"workdir": "/\udcff"}, ValueError, "workdir: the character at index 1 cannot be encoded"),
    ({"mounts": "a:/b"}, TypeError, "mounts takes a list; write ['a:/b']"),
    ({"mounts": Path("a")}, TypeError, "mounts takes a list"),
    ({"mounts": {"a": "/b"}}, TypeError, "mounts takes a list, not dict"),
    ({"mounts": ["a", None]}, TypeError, "mounts[1] takes a Mount"),
    ({"mounts": [Mount("/a", "/b", "ro")]}, TypeError, "mounts[0].writable takes True or False"),
    ({"host_ports": "80"}, TypeError, "host_ports takes a list; write ['80']"),
    ({"host_ports": b"80"}, TypeError, "host_ports takes a list, not bytes"),
    ({"host_ports": 80}, TypeError, "host_ports takes a list, not int 80"),
    ({"host_ports": [True]}, TypeError, "host_ports[0] takes an int, not bool"),
    ({"host_ports": [65536]}, ValueError, "host_ports[0]: there is no port 65536"),
    ({"labels": {1: "a"}}, TypeError, "a key of labels takes a str"),
    ({"env": {"A": None}}, TypeError, "env['A'] takes a str or a Path, not None"),
    ({"env": {"A": b"hunter2"}}, TypeError, "env['A'] takes a str or a Path, not bytes"),
    ({"env": ["A=hunter2"]}, TypeError, "env takes a dict, not list"),
    ({"secrets": "hunter2"}, TypeError, "secrets takes a list"),
    ({"secrets": [("A", "hunter2")]}, TypeError, "secrets[0] takes a Secret"),
    ({"secrets": [Secret("A", b"hunter2", ["example.com"])]}, TypeError, "secrets[0].value takes a str"),
    ({"secrets": [Secret("A", "hunter2", "example.com")]}, TypeError, "secrets[0].hosts takes a list"),
]


async def test_a_mistake_is_named_and_shows_no_secret(daemon):
    async with sandboxd.AsyncClient() as client:
        for options, kind, message in RUN_MISTAKES:
            with pytest.raises(kind, match=re.escape(message)) as caught:
                await client.create_run(**options)
            assert "hunter2" not in str(caught.value)
        async with client.create_run() as run:
            for request, kind, message in [
                (run.exec(b"true"), TypeError, "command takes a str or a list, not bytes"),
                (run.exec(None), TypeError, "command takes a str or a list, not None"),
                (run.exec(["sleep", 1]), TypeError, "command[1] takes a str or a Path, not int 1"),
                (run.exec("cat", stdin=5), TypeError, "stdin takes bytes or a str, not int"),
                (run.exec("true", terminal=True), TypeError, "terminal takes a pair of rows and columns"),
                (run.allow(["example.com"]), TypeError, "rules[0] takes a str, not list"),
                (run.extend(None), TypeError, "ttl takes a number of seconds"),
                (run.forward(80, all_users="no"), TypeError, "all_users takes True or False, not str 'no'"),
                (run.forward("80:0"), ValueError, "port: there is no port 0"),
                (run.forward("81:80", local_port=82), ValueError, "has a local port already"),
                (run.files.read(b"x"), TypeError, "path takes a str or a Path, not bytes"),
                (run.files.write("x", None), TypeError, "data takes bytes or a str, not None"),
                (run.files.write("x", "", mode="755"), TypeError, "mode takes an int, not str '755'"),
            ]:
                with pytest.raises(kind, match=re.escape(message)):
                    await request
            assert (await run.list_calls(), await run.files.list_dir()) == ([], [])
