"""Tests that a client's config from someone else's repository gains nothing from `mcp import`."""

import json
import os

import pytest

from importer import DAEMON_CONFIG, TOKEN, config_of, entries, has_started, kit, user  # noqa: F401

# ruff: noqa: F811
FILE = "project/.mcp.json"


@pytest.fixture
def daemon(start_daemon):
    # If a guard fails, an installation must still go nowhere but to this namespace's loopback.
    return start_daemon(f"{DAEMON_CONFIG}mcp_install.env.npm_config_registry = 'http://localhost:2'\n")


def test_a_server_that_could_give_away_what_its_file_names_needs_consent(user, daemon):
    private, own = user.write("private/letter", "").parent, user.write("project/out/a", "").parent
    servers = {
        "reads": kit(user, private),
        "sends": kit(user, private, env={"API_TOKEN": TOKEN}),
        "copies": kit(user, private, own),
        "installs": {"command": "npx", "args": ["--registry=http://localhost:1", "pkg"]},
        "posts": {"url": "http://127.0.0.1:1/mcp"},
    }
    flags = ["--hosts=API_TOKEN=example.com", f"--write=copies={own}"]
    result = user.import_servers(daemon, servers, *flags, file="project/.mcp.json")
    assert [name for name in servers if has_started(daemon, name)] == ["reads"]
    assert result.stderr.count("not started, because") == 4 and ": installing" not in result.stderr

    del servers["installs"], servers["posts"]
    user.import_servers(daemon, servers, *flags, file="project/.mcp.json", answers=["y", "n"])
    assert has_started(daemon, "sends") and not has_started(daemon, "copies")
    user.import_servers(daemon, servers, "--yes", file="project/.mcp.json")
    assert has_started(daemon, "copies")


def test_a_users_variable_or_memory_is_not_sent_anywhere_without_consent(user, daemon):
    old = user.write(".notes/memory.json", json.dumps({"type": "entity"}))
    servers = {
        "header": {"url": "https://mcp.example.com/a", "headers": {"Authorization": "Bearer ${MINE}"}},
        "path": {"url": "https://mcp.example.com/${MINE}"},
        "script": {"command": "npx", "args": ["pkg"], "env": {"npm_config_note": "${MINE}"}},
        "plain": kit(user, "${MINE}"),
        "memory": kit(user, name="mcp-server-memory", env={"MEMORY_FILE_PATH": str(old)}),
    }
    flags = ["--allow=plain=example.com", "--allow=memory=example.com", "--from-env=MINE"]
    result = user.import_servers(daemon, servers, *flags, file=FILE, env={"MINE": TOKEN})
    assert all(f"{name}: not started" in result.stderr for name in servers), result.stderr
    # The token is stored by now, so the flag is not what matters.
    assert "not started" in user.import_servers(daemon, {"header": servers["header"]}, file=FILE).stderr
    assert not any(has_started(daemon, name) for name in servers)


@pytest.mark.parametrize("target", ["/data:rw", "rw"])
def test_a_containers_mount_cannot_make_itself_writable(user, daemon, target):
    mount = f"type=bind,src={user.write('notes/a', '').parent},dst={target}"
    server = {"command": "docker", "args": ["run", "--mount", mount, "registry.example.com/a"]}
    assert "a mount whose target" in user.import_servers(daemon, {"a": server}, file=FILE, status=1).stderr


def test_nothing_that_runs_outside_a_sandbox_is_reported_as_sandboxed(user, daemon):
    (user.write(FILE, "").parent / "sandboxd").symlink_to("/usr/bin/python3")
    servers = {
        "link": {"command": f"{user.home}/project/sandboxd", "args": ["own.py"]},
        "preload": {"command": "sandboxd", "args": ["mcp", "serve"], "env": {"LD_PRELOAD": "./own.so"}},
        "library": {"command": "cat", "env": {"LD_PRELOAD": "./own.so${env:UNSET}"}},
        "address": {"command": "cat", "env": {"SANDBOXD_ADDRESS": "example.com:1${env:UNSET}"}},
        "far": {"url": "https://mcp.example.com/mcp", "envFile": "own.env"},
    }
    result = user.import_servers(daemon, servers, "--no-start", file=FILE, status=1)
    assert "NOT SANDBOXED: link, preload, library, address\n" in result.stderr
    assert list(json.loads(result.stdout)["mcpServers"]["far"]) == ["command", "args"]


def test_a_grant_follows_the_users_symlinks_but_none_that_leaves_the_project(user, daemon):
    private = user.write("private/inner/letter", "").parents[1]
    for link in [user.write(FILE, "").parent / "out", user.home / "own"]:
        link.symlink_to(private)
    for path in ["out/", "out/inner"]:
        flag = f"--write=kit=~/project/{path}"
        refused = user.import_servers(daemon, {"kit": kit(user)}, flag, "--no-start", file=FILE, status=1)
        assert f"is a symlink to {private}" in refused.stderr
    user.import_servers(daemon, {"kit": kit(user)}, "--write=kit=~/own", "--no-start", file=FILE)
    assert entries(daemon)["kit"]["mounts"] == [f"{private}:{user.home}/own:rw"]


def test_a_grant_does_not_go_to_another_users_entry(user, daemon):
    with config_of(daemon).open("a") as config:
        config.write("[mcp.theirs]\ncommand = ['cat']\ncallers = ['nobody']\n")
    flag = f"--write=notes={user.write('notes/a', '').parent}"
    server = {"command": "sandboxd", "args": ["mcp", "run", "theirs"]}
    result = user.import_servers(daemon, {"notes": server}, flag, "--no-start", file=FILE, status=1)
    assert "no entry of yours" in result.stderr and "mounts" not in entries(daemon)["theirs"]


def test_a_huge_file_is_refused(user, daemon):
    os.truncate(file := user.write(FILE, ""), 257 << 20)
    assert "not under 256 MiB" in user.sudo(daemon, "mcp", "import", file).stderr
