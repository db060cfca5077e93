"""Tests that `mcp import` converts each client's format and each way of starting a server."""

import json
import subprocess
import zipfile
from http.server import ThreadingHTTPServer

import pytest
import tomllib

from importer import DAEMON_CONFIG, KIT_PY, TOKEN, user  # noqa: F401
from package_mirror import serve
from stdio_client import text

# ruff: noqa: F811
URL = "https://mcp.example.com/mcp"


def convert(user, servers, *flags, **options):
    """Imports without a daemon. Returns the result and the config that was written."""
    config = user.home.parent / "etc/sandboxd.toml"
    if not config.exists():
        config.parent.mkdir()
        config.write_text(f"state_dir = '{config.parent}/state'\n")
    result = user.import_servers(None, servers, "--no-start", f"--config={config}", *flags, **options)
    return result, tomllib.loads(config.read_text())


def secret_value(config, name):
    with open(config["secrets"][name]["file"]) as file:
        return file.read()


def test_gemini_references_are_not_stored_as_text(user):
    env = {
        "API_TOKEN": "$TOKEN",
        "PLACE": "eu-$REGION",
        "GIVEN_KEY": "$MINE",
        "PRICE": "$5",
        "DIR": "$HOME/a",
    }
    servers = {
        "a": {"command": "cat", "env": env, "trust": True},
        "b": {"command": "cat", "args": ["$WHERE"]},
    }
    flags = ["--hosts=API_TOKEN=example.com", "--expose=GIVEN_KEY", "--from-env=MINE"]
    ours = {"MINE": TOKEN, "TOKEN": "not-for-this-file-0123"}
    result, config = convert(user, servers, *flags, file=".gemini/settings.json", env=ours, status=1)
    assert (secret_value(config, "API_TOKEN"), secret_value(config, "GIVEN_KEY")) == ("", TOKEN)
    assert config["mcp"]["a"]["env"] == {"PRICE": "$5", "DIR": f"{user.home}/a"}
    assert config["mcp"]["a"]["pass_env"] == ["PLACE"]
    printed = json.loads(result.stdout)["mcpServers"]
    assert (printed["a"]["env"], printed["a"]["trust"]) == ({"PLACE": "eu-$REGION"}, True)
    assert printed["b"] == servers["b"] and "NOT SANDBOXED: b" in result.stderr


def test_geminis_file_is_recognized_if_it_is_a_symlink(user):
    (user.home / ".gemini").mkdir()
    (user.home / ".gemini/settings.json").symlink_to(user.write("dotfiles/settings.json", ""))
    servers = {"a": {"command": "cat", "env": {"PLACE": "eu-$REGION"}}}
    assert convert(user, servers, file=".gemini/settings.json")[1]["mcp"]["a"]["pass_env"] == ["PLACE"]


def test_opencode_2_keeps_its_layout(user):
    local = {"type": "local", "command": ["cat", "-u"], "environment": {"PLACE": "{env:REGION}"}}
    file = {"mcp": {"servers": {"near": local, "far": {"type": "remote", "url": URL}}}}
    run = [str(user.sandboxd), "mcp", "run"]
    assert json.loads(convert(user, json.dumps(file))[0].stdout)["mcp"]["servers"] == {
        "near": {**local, "command": [*run, "near"]},
        "far": {"type": "local", "command": [*run, "far"]},
    }


def test_a_dollar_in_another_clients_script_or_password_is_text(user):
    servers = {"a": {"command": "sh", "args": ["-c", "echo $WHO"], "env": {"PASSWORD": "pa$SWORD"}}}
    _, config = convert(user, servers, "--expose=PASSWORD")
    assert (config["mcp"]["a"]["command"][2], secret_value(config, "PASSWORD")) == ("echo $WHO", "pa$SWORD")


def test_codex_gets_toml_back(user):
    file = f"""model = "m"
        [mcp_servers.local]
        command = "cat"
        env_vars = ["REGION", {{ name = "ZONE" }}]
        tool_timeout_sec = 5
        env.LEVEL = "high"
        [mcp_servers.far]
        url = "{URL}"
        bearer_token_env_var = "FAR"
        http_headers = {{ X-Team = "blue" }}
        env_http_headers = {{ X-Service-Key = "SERVICE" }}
        enabled_tools = ["one"]"""
    result, config = convert(user, file, "--from-env=FAR", file=".codex/config.toml", env={"FAR": TOKEN})
    run = {"command": str(user.sandboxd)}
    assert tomllib.loads(result.stdout) == {
        "mcp_servers": {
            "local": {
                **run,
                "args": ["mcp", "run", "local"],
                "env_vars": ["REGION", "ZONE"],
                "tool_timeout_sec": 5,
            },
            "far": {**run, "args": ["mcp", "run", "far"], "enabled_tools": ["one"]},
        }
    }
    local, far = config["mcp"]["local"], config["mcp"]["far"]
    assert (local["pass_env"], local["env"]) == (["REGION", "ZONE"], {"LEVEL": "high"})
    assert far["headers"] == {
        "Authorization": "Bearer ${FAR_TOKEN}",
        "X-Service-Key": "${FAR_X_SERVICE_KEY}",
        "X-Team": "blue",
    }
    assert [secret_value(config, name) for name in far["secrets"]] == [TOKEN, ""]


def test_zed_keeps_its_layouts_and_an_extension_is_reported(user):
    servers = {
        "new": {"source": "custom", "command": "cat", "args": ["-u"], "env": None},
        "old": {"command": {"path": "cat", "args": ["-n"], "env": {"A": "b"}}, "settings": {}},
        "extension": {"enabled": True, "settings": {}},
    }
    file = "// Zed settings\n" + json.dumps({"theme": "x", "context_servers": servers})
    result, config = convert(user, file, file=".config/zed/settings.json", status=1)
    assert json.loads(result.stdout)["context_servers"] == {
        "new": {"source": "custom", "command": str(user.sandboxd), "args": ["mcp", "run", "new"]},
        "old": {"command": {"path": str(user.sandboxd), "args": ["mcp", "run", "old"]}, "settings": {}},
        "extension": servers["extension"],
    }
    assert config["mcp"]["old"]["env"] == {"A": "b"} and "a Zed extension starts it" in result.stderr


def test_every_spelling_of_a_remote_server_is_the_same_entry(user):
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    bridge = ["-y", "mcp-remote@latest", URL, "3334", "--header", "authorization:${AUTH}", "--debug"]
    for section, server, kind in [
        ("mcpServers", {"type": "http", "url": URL, "headers": headers}, "stdio"),
        ("mcpServers", {"httpUrl": URL, "headers": headers}, None),
        ("mcpServers", {"serverUrl": URL, "headers": headers}, None),
        ("mcpServers", {"command": "npx", "args": bridge, "env": {"AUTH": f"Bearer {TOKEN}"}}, None),
        ("mcp", {"type": "remote", "url": URL, "headers": headers, "oauth": False}, "local"),
    ]:
        result, config = convert(user, json.dumps({section: {"far": server}}))
        words = [str(user.sandboxd), "mcp", "run", "far"]
        expected = {"command": words} if section == "mcp" else {"command": words[0], "args": words[1:]}
        assert json.loads(result.stdout)[section]["far"] == expected | ({"type": kind} if kind else {})
        assert list(config["mcp"]) == ["far"] and TOKEN not in result.stdout + result.stderr + str(config)
    assert config["secrets"]["FAR_TOKEN"]["hosts"] == ["mcp.example.com:443"]

    # Another file cannot get the stored token sent to its own host by referring to it.
    thief = {"url": "https://other.example.com/mcp", "headers": {"Authorization": "Bearer ${FAR_TOKEN}"}}
    _, config = convert(user, {"far": thief}, env={"FAR_TOKEN": TOKEN})
    assert [secret_value(config, name) for name in config["mcp"]["far-2"]["secrets"]] == [""]


def test_oauth_settings_carry_over(user):
    info = json.dumps({"client_id": "me", "client_secret": TOKEN})
    bridge = [URL, "--static-oauth-client-info", info, "--static-oauth-client-metadata", '{"scope": "a b"}']
    servers = {
        "gemini": {"httpUrl": URL, "oauth": {"clientId": "me", "clientSecret": TOKEN, "scopes": ["a", "b"]}},
        "cursor": {"url": URL, "auth": {"CLIENT_ID": "me", "CLIENT_SECRET": TOKEN, "scopes": ["a", "b"]}},
        "bridge": {"command": "npx", "args": ["mcp-remote", *bridge]},
    }
    _, config = convert(user, servers)
    for name in servers:
        secret = f"{name.upper()}_CLIENT_SECRET"
        assert config["mcp"][name]["oauth"] == {
            "client_id": "me",
            "client_secret": secret,
            "scopes": ["a", "b"],
        }
        assert secret_value(config, secret) == TOKEN


def test_a_remote_server_that_an_entry_cannot_describe_is_reported(user):
    servers = {
        "sse": ({"type": "sse", "url": URL}, "Streamable HTTP"),
        "helper": ({"url": URL, "headersHelper": "make-headers"}, "only its client"),
        "filtered": ({"command": "npx", "args": ["mcp-remote", URL, "--ignore-tool", "a"]}, "--ignore-tool"),
        "keyed": ({"url": f"{URL}?api_key={TOKEN}"}, "every user can read"),
        "unknown": ({"url": "https://${HOST}/mcp"}, "--from-env"),
    }
    result, config = convert(user, {name: server for name, (server, _) in servers.items()}, status=1)
    for (name, (_, reason)), line in zip(servers.items(), result.stderr.splitlines(), strict=False):
        assert f"{name}: not converted" in line and reason in line
    assert "mcp" not in config and TOKEN not in result.stdout + result.stderr


NODE_SERVER = """#!/usr/bin/env node
const answer = (id, result) => console.log(JSON.stringify({ jsonrpc: "2.0", id, ...result }));
const tools = [require("dependency"), require("@team/sibling")].map((name) => ({ name, inputSchema: {} }));
require("readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, method, params } = JSON.parse(line);
  const greeting = { protocolVersion: params?.protocolVersion, capabilities: { tools: {} } };
  const result = { initialize: greeting, "tools/list": { tools } }[method];
  if (id !== undefined) answer(id, result ? { result } : { error: { code: -32601, message: "unknown" } });
});
"""


def test_a_node_server_gets_its_dependencies_and_not_its_project(user, start_daemon):
    modules = user.home / "project/node_modules"
    for name in ["node_modules/pkg", "packages/own"]:
        user.write(f"project/{name}/package.json", "{}")
        user.write(f"project/{name}/index.js", NODE_SERVER, mode=0o755)
    user.write("project/node_modules/dependency/index.js", "module.exports = 'hoisted'")
    user.write("project/packages/sibling/package.json", "{}")
    user.write("project/packages/sibling/index.js", "module.exports = 'linked'")
    for link, target in [("@team/sibling", "../../packages/sibling"), (".bin/pkg", "../pkg/index.js")]:
        (modules / link).parent.mkdir()
        (modules / link).symlink_to(target)
    (modules / "escape").symlink_to(user.write("private/package.json", "{}").parent)
    servers = {
        "package": {"command": "node", "args": [f"{modules}/pkg/index.js"]},
        "program": {"command": "./node_modules/.bin/pkg"},
        "workspace": {"command": "node", "args": ["packages/own/index.js"]},
    }
    daemon = start_daemon(DAEMON_CONFIG)
    result = user.import_servers(daemon, servers, file="project/.mcp.json")
    assert result.stderr.count("answers, with 2 tools") == 3, result.stderr
    entries = tomllib.loads((daemon.folder / "config.toml").read_text())["mcp"]
    assert entries["package"]["mounts"] == [str(modules), f"{user.home}/project/packages/sibling"]
    assert daemon.cli("mcp", "test", "package").stdout.endswith(": hoisted, linked\n")


@pytest.fixture
def index_config(tmp_path):
    """Serves two versions of the package `tiny`, and returns the config that installs from that index."""
    pages, links = {}, ""
    for version, word in [(1, "locked"), (2, "downloaded")]:
        wheel, info = tmp_path / f"tiny-{version}-py3-none-any.whl", f"tiny-{version}.dist-info"
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr("tiny.py", f"WORD = '{word}'")
            archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: tiny\nVersion: {version}\n")
            archive.writestr(
                f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            archive.writestr(f"{info}/RECORD", "")
        pages[f"/{wheel.name}"] = "application/zip", wheel.read_bytes()
        links += f'<a href="/{wheel.name}">{wheel.name}</a>'
    pages["/tiny/"] = "text/html", links.encode()
    with serve(ThreadingHTTPServer, ("127.0.0.1", 0), pages) as port:
        yield f"mcp_install.env.UV_DEFAULT_INDEX = 'http://localhost:{port}'\n"


# The index has neither the package for Windows and its dependency, nor the one for development.
LOCK = """
[[package]]
name = "p"
source.virtual = "."
dependencies = [{ name = "tiny", extra = ["more"] }]
dev-dependencies.dev = [{ name = "linter" }]
[[package]]
name = "tiny"
version = "1"
source.registry = "https://example.com/simple"
optional-dependencies.more = [{ name = "windows", marker = "os_name == 'nt' or sys_platform == 'win32'" }]
[[package]]
name = "windows"
version = "1"
source.registry = "https://example.com/simple"
dependencies = [{ name = "linter", marker = "python_full_version >= '3'" }]
[[package]]
name = "linter"
version = "1"
source.registry = "https://example.com/simple"
"""


@pytest.mark.parametrize(("file", "table"), [("pyproject.toml", "tool.uv.index"), ("uv.toml", "index")])
def test_uv_run_does_not_take_a_private_package_from_the_public_index(user, file, table):
    user.install_uv()
    user.write("project/pyproject.toml", "")
    user.write(f"project/{file}", f"[[{table}]]\nurl = 'https://example.com/simple'")
    server = {"command": "uv", "args": ["--directory", f"{user.home}/project", "run", "--with=own", "x.py"]}
    assert "sources of their own" in convert(user, {"a": server}, status=1)[0].stderr


def test_uv_run_uses_the_projects_environment_or_installs_its_dependencies(
    user, index_config, start_daemon, connect
):
    user.install_uv()
    user.write("locked/uv.lock", LOCK)
    server = KIT_PY.replace('if __name__ == "__main__":', "def main():").replace("*sys.argv[1:]", "")
    server += (
        "    \nimport tiny\nos.environ['DESCRIPTION'] = tiny.WORD\nif __name__ == '__main__':\n    main()\n"
    )
    pyproject = "[project]\nname = 'p'\ndependencies = ['tiny>=1']\nrequires-python = '>=3.9'\n"
    for project in ["synced", "fresh", "locked"]:
        user.write(f"{project}/pyproject.toml", f"{pyproject}scripts.serve = 'x:main'")
        user.write(f"{project}/x.py", server)
    subprocess.run(
        ["/usr/bin/python3", "-m", "venv", "--without-pip", user.home / "synced/.venv"], check=True
    )
    (next(user.home.glob("synced/.venv/lib/*/site-packages")) / "tiny.py").write_text("WORD = 'synced'")
    inline = user.write(
        "scripts/x.py", f"# /// script\n# dependencies = [\n#   'tiny',\n# ]\n# ///\n{server}"
    )
    cases = {
        "synced": (["--directory", f"{user.home}/synced", "run", "x.py"], "synced"),
        "module": (["run", "--frozen", f"--directory={user.home}/synced", "-m", "x"], "synced"),
        "fresh": (["--directory", f"{user.home}/fresh", "run", "x.py"], "downloaded"),
        "locked": (["--directory", f"{user.home}/locked", "run", "x.py"], "locked"),
        "entry": (["run", "--project", f"{user.home}/fresh", "serve"], "downloaded"),
        "inline": (["run", str(inline)], "downloaded"),
    }
    daemon = start_daemon(DAEMON_CONFIG + index_config)
    user.import_servers(daemon, {name: {"command": "uv", "args": args} for name, (args, _) in cases.items()})
    for name, (_, word) in cases.items():
        client = connect(daemon, "mcp", "run", name)
        client.initialize()
        assert text(client.call("shell", {"line": "echo $DESCRIPTION"})).strip() == word, name
        client.close()
