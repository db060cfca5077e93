"""Tests of what `mcp import` starts and grants, and of `mcp test`, `mcp unpin` and `mcp rm`."""

import json
import os
import shutil
import stat
import subprocess
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tomllib

from harness import BASE_CONFIG, SANDBOXD, Daemon, eventually
from importer import DAEMON_CONFIG, TOKEN, config_of, entries, has_started, kit, shell, user  # noqa: F401

# ruff: noqa: F811
RECORD = json.dumps({"type": "entity", "name": "old", "entityType": "note", "observations": []})


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(DAEMON_CONFIG)


def test_each_server_is_checked_and_one_that_fails_is_reported(user, daemon):
    broken = {"command": "sh", "args": ["-c", "echo no database >&2; exit 3"]}
    servers = {"good": kit(user), "broken": broken, "off": {**broken, "disabled": True}}
    result = user.import_servers(daemon, servers, status=1)
    assert "good: answers, with" in result.stderr
    assert "no database" in result.stderr and "imported, but not working: broken\n" in result.stderr
    assert not has_started(daemon, "off") and daemon.run_ids() == []
    assert "echo, " in daemon.cli("mcp", "test", "good").stdout
    failed = daemon.cli("mcp", "test", "broken", check=False)
    assert failed.returncode != 0 and "exited with status 3" in failed.stderr


def test_a_private_daemon_checks_and_removes_if_none_is_running(user, folder):
    config = folder / "sandboxd.toml"
    config.write_text(before := f"state_dir = '{folder}/state'\n{BASE_CONFIG}")
    result = user.import_servers(None, {"kit": kit(user)}, "--config", config)
    assert "kit: answers" in result.stderr and "start the daemon" in result.stderr
    assert user.sudo(None, "mcp", "rm", "kit", "--config", config).returncode == 0
    assert config.read_text() == before


class DaemonWithoutConfig(Daemon):
    def start(self):
        with open(self.folder / "log", "a") as log:
            command = [SANDBOXD, "serve", "--state-dir=state", "--socket=socket"]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        eventually(lambda: self.cli("ls", check=False).returncode == 0)


@pytest.fixture
def no_default_config(folder):
    """Gives the tests' mount namespace an /etc whose changes are discarded, and which has no config."""
    subprocess.run(["mount", "--types=tmpfs", "--options=mode=755", "none", folder], check=True)
    for name in ["upper", "work"]:
        (folder / name).mkdir()
    # In an overlay, this device hides the lower file of the same name.
    os.mknod(folder / "upper/sandboxd", stat.S_IFCHR)
    # An overlay does not show the files that the tests have mounted in /etc.
    for name in ["passwd", "nsswitch.conf", "resolv.conf"]:
        shutil.copy(f"/etc/{name}", folder / "upper")
    layers = f"--options=lowerdir=/etc,upperdir={folder}/upper,workdir={folder}/work"
    subprocess.run(["mount", "--types=overlay", layers, "none", "/etc"], check=True)
    yield
    subprocess.run(["umount", "--lazy", "/etc", folder], check=True)


def test_a_daemon_that_started_without_a_config_gets_the_default_one(user, no_default_config):
    with closing(DaemonWithoutConfig()) as daemon:
        result = user.import_servers(daemon, {"kit": kit(user)})
        assert "added to /etc/sandboxd/sandboxd.toml" in result.stderr and "kit: answers" in result.stderr
        daemon.cli("mcp", "rm", "kit")
        assert "kit" not in daemon.cli("mcp", "ls").stdout


def test_a_daemon_with_another_config_is_left_alone(user, daemon, folder):
    result = user.import_servers(daemon, {"kit": kit(user)}, "--config", folder / "other.toml")
    assert "no server was installed or checked" in result.stderr and entries(daemon) == {}
    refused = user.sudo(daemon, "mcp", "rm", "kit", "--config", folder / "other.toml")
    assert "nothing was removed" in refused.stderr and "[mcp.kit]" in (folder / "other.toml").read_text()


def test_importing_again_changes_nothing_and_another_server_gets_its_own_name(user, daemon):
    first = kit(user, env={"API_TOKEN": TOKEN, "A_KEY": "${input:sort}"})
    printed = user.import_servers(daemon, {"kit": first}, "--expose=API_TOKEN", "--plain=A_KEY").stdout
    saved = config_of(daemon).read_text()
    # The flags are not needed again, and another client's file is recognized too.
    assert user.import_servers(daemon, {"kit": first}).stdout == printed
    user.import_servers(daemon, json.dumps({"servers": {"kit": first}}), file=".config/Code/mcp.json")
    assert "kit: answers" in user.import_servers(daemon, printed).stderr
    assert config_of(daemon).read_text() == saved

    second = {"kit": kit(user, env={"API_TOKEN": "another-0123456789abcdef", "A_KEY": "${input:sort}"})}
    flags = ["--expose=API_TOKEN", "--plain=A_KEY"]
    for _ in range(2):
        result = user.import_servers(daemon, second, *flags)
        assert json.loads(result.stdout)["mcpServers"]["kit"]["args"][2] == "kit-2"
    assert [shell(user, daemon, name, "echo $API_TOKEN")[:3] for name in entries(daemon)] == ["a-t", "ano"]

    user.import_servers(daemon, {"kit": kit(user)}, "--replace=kit")
    assert shell(user, daemon, "kit", "echo $API_TOKEN.") == "."
    assert [path.name for path in (daemon.folder / "secrets").iterdir()] == ["API_TOKEN_kit_2"]


def test_another_users_entry_is_not_shared(user, daemon):
    server = {"kit": kit(user)}
    user.import_servers(daemon, server)
    config_of(daemon).write_text(config_of(daemon).read_text().replace('["importer"]', '["nobody"]'))
    user.import_servers(daemon, server)
    assert {name: entry["callers"] for name, entry in entries(daemon).items()} == {
        "kit": ["nobody"],
        "kit-2": ["importer"],
    }


def test_write_access_comes_only_from_a_flag_or_an_answer(user, daemon):
    notes = user.write("notes/note", "").parent
    servers = {name: kit(user, notes) for name in ["flag", "yes", "no"]}
    result = user.import_servers(daemon, servers, "--write=flag=~/notes", answers=["y", ""])
    assert f"yes: let it write in {notes}?" in result.stderr and "flag: let it" not in result.stderr
    user.import_servers(daemon, {"unasked": kit(user, notes)}, "--yes")
    for name in entries(daemon):
        shell(user, daemon, name, f"touch {notes}/{name}")
    assert {path.name for path in notes.iterdir()} == {"note", "flag", "yes"}

    # A later import grants more, whether the client has its old entries or the printed ones.
    user.import_servers(daemon, result.stdout, f"--write=no={notes}", "--allow=no=example.com")
    assert (entries(daemon)["no"]["mounts"], entries(daemon)["no"]["allow"]) == (
        [f"{notes}:rw"],
        ["example.com"],
    )


@pytest.mark.parametrize(
    ("flag", "problem"),
    [
        ("--write=kit=~", "too wide"),
        ("--write=kit=~/missing", "No such file"),
        ("--allow=kit=http://", "--allow: "),
        ("--allow=other=example.com", "does not list"),
    ],
)
def test_a_bad_grant_changes_nothing(user, folder, flag, problem):
    result = user.import_servers(
        None, {"kit": kit(user)}, flag, "--no-start", "--config", folder / "c", status=1
    )
    assert problem in result.stderr and list(folder.iterdir()) == []


def test_a_remote_server_that_asks_for_a_login_is_imported_and_a_token_is_sent(user, daemon):
    seen = set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.add((self.path, self.headers["Authorization"]))
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Bearer")
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        result = user.import_servers(
            daemon, {"far": {"url": f"http://localhost:{server.server_port}/mcp"}}, "-y"
        )
        tested = daemon.cli("mcp", "test", "far", check=False)
        keyed = {
            "url": f"http://127.0.0.1:{server.server_port}/keyed",
            "headers": {"Authorization": f"Bearer {TOKEN}"},
        }
        user.import_servers(daemon, {"keyed": keyed}, "-y", status=1)
        server.shutdown()
    assert seen == {("/mcp", None), ("/keyed", f"Bearer {TOKEN}")}
    assert "`sandboxd mcp login far`" in result.stderr
    assert tested.returncode != 0 and "`sandboxd mcp login far`" in tested.stderr


def test_memory_keeps_its_data_and_no_later_server_gets_it_unasked(user, daemon):
    def memory(file):
        return {"memory": kit(user, name="mcp-server-memory", env={"MEMORY_FILE_PATH": str(file)})}

    read = 'cat "$MEMORY_FILE_PATH"'
    old = user.write(".notes/memory.json", RECORD)
    assert f"copied {old}" in user.import_servers(daemon, memory(old)).stderr
    assert shell(user, daemon, "memory", f'{read}; echo new >"$MEMORY_FILE_PATH"') == RECORD
    user.import_servers(daemon, memory(old))
    assert (shell(user, daemon, "memory", read), old.read_text()) == ("new", RECORD)
    refused = user.import_servers(daemon, memory(user.write(".ssh/id", "a key")), status=1)
    assert "is not a memory file of yours" in refused.stderr

    # The entry is deleted by hand, so its data is still in place.
    config_of(daemon).write_text(BASE_CONFIG + DAEMON_CONFIG)
    assert "has left logins or data" in user.import_servers(daemon, memory(old)).stderr
    user.import_servers(daemon, memory(old), "--replace=memory")
    assert [shell(user, daemon, name, read) for name in entries(daemon)] == [RECORD, "new"]

    assert "kept its callers' data in" in daemon.cli("mcp", "rm", "memory").stderr
    stored = daemon.folder / "state/mcp/memory"
    assert list(stored.glob("removed-data-*/*/disk"))
    user.import_servers(daemon, memory(user.home / "none.json"))
    assert shell(user, daemon, "memory", "ls /data | grep -c memory") == "0"
    daemon.cli("mcp", "rm", "memory", "--delete-data")
    assert not stored.exists()


def test_memory_keeps_using_a_file_whose_folder_it_is_granted(user, daemon):
    old = user.write("notes/memory.json", RECORD)
    server = kit(user, name="mcp-server-memory", env={"MEMORY_FILE_PATH": str(old)})
    user.import_servers(daemon, {"memory": server}, "--write=memory=~/notes")
    shell(
        user,
        daemon,
        "memory",
        'echo new >"$MEMORY_FILE_PATH.tmp"; mv "$MEMORY_FILE_PATH.tmp" "$MEMORY_FILE_PATH"',
    )
    assert old.read_text() == "new\n"
    # Without the flag, it is still the same server.
    user.import_servers(daemon, {"memory": server}, "--no-start")
    assert list(entries(daemon)) == ["memory"]


def test_unpin_and_rm_are_for_admins_and_rm_leaves_the_config_as_it_was(user, daemon):
    before = (
        f"\ufeff# Mine.\n{BASE_CONFIG}{DAEMON_CONFIG}\n[mcp.own]  # Keep.\ncommand = ['cat']\n# The end.\n"
    )
    config_of(daemon).write_bytes(before := before.replace("\n", "\r\n").encode())
    user.import_servers(daemon, {"kit": kit(user, env={"API_TOKEN": TOKEN})}, "--hosts=API_TOKEN=example.com")
    assert b"\n" not in config_of(daemon).read_bytes().replace(b"\r\n", b"")
    daemon.cli("mcp", "pin", "kit")
    for command in ["unpin", "rm"]:
        line = user.command(user.sandboxd, "mcp", command, "kit")
        refused = subprocess.run(line, env=daemon.env, capture_output=True, text=True)
        assert refused.returncode != 0 and "admin" in refused.stderr
    assert [daemon.cli("mcp", "unpin", "kit").stdout for _ in range(2)] == [
        "Unpinned kit.\n",
        "kit has no pin.\n",
    ]

    daemon.cli("mcp", "pin", "kit")
    daemon.cli("mcp", "rm", "kit")
    assert config_of(daemon).read_bytes() == before
    assert [*daemon.folder.glob("secrets/*"), *daemon.folder.glob("state/mcp/*")] == []
    assert "kit" not in daemon.cli("mcp", "ls").stdout
    assert "did you mean own?" in daemon.cli("mcp", "rm", "owm", check=False).stderr


LAYOUTS = [
    "mcp.kit.command = ['cat']\n@mcp.other.command = ['true']\n@# A note.\nmcp.kit.callers = ['importer']\n",
    "@[mcp]\n@# A note.\nkit = { command = ['cat'] }  # Its own.\n@other.command = ['true']\n",
    "@# A note.\n[mcp.kit]\ncommand = [\n  'cat',\n]\nallow = [\n  'a.example.com', # Why.\n]\n"
    "@[mcp.other]\n@command = ['true']\n[mcp.kit.env]\nA = 'b'",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_entry_in_any_layout_is_edited_and_removed_in_place(user, daemon, layout):
    """The lines of `layout` that start with `@` do not belong to the entry `kit`."""
    start = BASE_CONFIG + DAEMON_CONFIG
    config_of(daemon).write_text(start + layout.replace("@", ""))
    notes = user.write("notes/note", "").parent
    client = {"kit": {"command": "sandboxd", "args": ["mcp", "run", "kit"]}}
    user.import_servers(daemon, client, "--no-start", f"--write=kit={notes}", "--allow=kit=example.com")
    entry, edited = entries(daemon)["kit"], config_of(daemon).read_text()
    assert (entry["mounts"], entry["allow"][-1], entry["callers"]) == (
        [f"{notes}:rw"],
        "example.com",
        ["importer"],
    )
    assert edited.count("#") == layout.count("#")
    daemon.cli("mcp", "rm", "kit")
    others = [line[1:] for line in layout.splitlines(keepends=True) if line.startswith("@")]
    assert config_of(daemon).read_text() == start + "".join(others)


def test_rm_keeps_a_secret_that_is_shared_or_hand_made(user, daemon):
    user.import_servers(daemon, {"kit": kit(user, env={"API_TOKEN": TOKEN})}, "--expose=API_TOKEN")
    (own := daemon.folder / "secrets/OWN").write_text(TOKEN)
    with config_of(daemon).open("a") as config:
        config.write(f"[secrets.OWN]\nfile = '{own}'\nexpose = true\n")
        config.write("[mcp.other]\ncommand = ['cat']\nsecrets = ['API_TOKEN', 'OWN']\n")
    daemon.cli("mcp", "rm", "kit")
    assert (daemon.folder / "secrets/API_TOKEN").read_text() == TOKEN
    daemon.cli("mcp", "rm", "other")
    assert list(tomllib.loads(config_of(daemon).read_text())["secrets"]) == ["OWN"]
    assert own.exists() and not (daemon.folder / "secrets/API_TOKEN").exists()
