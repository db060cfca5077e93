"""Imports the six published reference servers, and works with them through the official clients."""

import json
import socket
import subprocess
from contextlib import ExitStack, closing
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from harness import BACKEND, SLOWDOWN
from importer import DAEMON_CONFIG, extended_file, user  # noqa: F401
from package_mirror import mirror, serve
from stdio_client import StdioClient, text
from tools import SDKS

# ruff: noqa: F811
STOCK = Path(__file__).with_name("stock")
# The fetch server refuses private and documentation addresses. IANA has assigned this one to nobody, and only
# the loopback of the tests' network namespace has it.
PUBLIC_ADDRESS = "3000::10"
PAGE = b"<html><body><h1>Tides</h1><p>The tide turns at <b>noon</b>.</p></body></html>"
OLD_MEMORY = {
    "type": "entity",
    "name": "old",
    "entityType": "note",
    "observations": ["from before the import"],
}


class IPv6Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6


@pytest.fixture
def public_site():
    address = [PUBLIC_ADDRESS, "dev", "lo"]
    subprocess.run(["ip", "address", "add", *address, "nodad"], check=True)
    with (
        extended_file("/etc/hosts", f"{PUBLIC_ADDRESS} public.test"),
        serve(IPv6Server, (PUBLIC_ADDRESS, 80), {"/tides": ("text/html", PAGE)}),
    ):
        yield
    subprocess.run(["ip", "address", "del", f"{PUBLIC_ADDRESS}/128", *address[1:]], check=True)


@pytest.fixture
def daemon(start_daemon):
    with mirror() as config:
        # The site's address is the host's own, so it needs a grant although it is public.
        daemon = start_daemon(f"{DAEMON_CONFIG}{config}egress.internal_networks = ['{PUBLIC_ADDRESS}/128']\n")
        # Syncing and deleting the installed files on a disk would take a third of the test's time.
        store = daemon.folder / "state/mcp"
        store.mkdir(exist_ok=True)
        subprocess.run(["mount", "--types=tmpfs", "--options=mode=700", "none", store], check=True)
        yield daemon
        subprocess.run(["umount", "--lazy", store], check=True)


class OfficialClient(StdioClient):
    """Runs one of the programs in `stock`, which call tools with an official client."""

    def use(self, server, tool, **arguments):
        """Returns the text of a result, and fails the test if the result is an error."""
        self.process.stdin.write(json.dumps([server, tool, arguments]).encode() + b"\n")
        self.process.stdin.flush()
        line = self.lines.get(timeout=300 * SLOWDOWN)
        assert line and not json.loads(line).get("isError"), (server, tool, line, self.stderr())
        return text(json.loads(line))


def client_config(notes, repository):
    """Returns the servers as their own documentation configures them, at pinned versions."""
    packages = json.loads((STOCK / "packages.json").read_text())
    arguments = {"filesystem": [str(notes)], "git": ["--repository", str(repository)]}
    servers = {}
    for launcher, options, specs in [("npx", ["-y"], packages["npm"]), ("uvx", [], packages["python"])]:
        for spec in specs:
            name = spec.partition("server-")[2].replace("==", "@").partition("@")[0]
            servers[name] = {"command": launcher, "args": [*options, spec, *arguments.get(name, [])]}
    return servers


def work(client, word, notes, repository, git):
    """Gives each server a task whose result depends on `word`, or can be seen on the host."""
    assert client.use("everything", "echo", message=word) == f"Echo: {word}"
    times = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    assert "T21:00:00+09:00" in client.use("time", "convert_time", **times)
    assert "The tide turns at" in (page := client.use("fetch", "fetch", url="http://public.test/tides"))
    assert "<p>" not in page

    client.use("filesystem", "write_file", path=str(notes / word), content=word)
    assert (notes / word).read_text() == word

    (repository / word).write_text(word)
    client.use("git", "git_add", repo_path=str(repository), files=[word])
    client.use("git", "git_commit", repo_path=str(repository), message=word)
    assert git("log", "-1", "--format=%s by %an <%ae>") == f"{word} by A User <user@example.com>\n"

    client.use(
        "memory", "create_entities", entities=[{"name": word, "entityType": "note", "observations": []}]
    )
    return {entity["name"] for entity in json.loads(client.use("memory", "read_graph"))["entities"]}


@pytest.mark.skipif(BACKEND != "jail", reason="only a jail has data folders and writable mounts")
def test_each_does_real_work_after_one_import_and_through_a_restart(user, public_site, daemon):
    def git(*arguments):
        command = user.command("git", "-C", repository, *arguments)
        return subprocess.check_output(command, env={"HOME": str(user.home), "PATH": "/usr/bin"}, text=True)

    user.install_uv()
    user.write(".gitconfig", "[user]\nname = A User\nemail = user@example.com\n")
    notes, repository = user.write("notes/first", "").parent, user.write("repository/README", "").parent
    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "--message=first")
    package = ".npm/_npx/0123/node_modules/@modelcontextprotocol/server-memory"
    user.write(f"{package}/dist/memory.jsonl", json.dumps(OLD_MEMORY))

    # The offers are for the folder of filesystem, the hosts of fetch and the repository of git.
    result = user.import_servers(daemon, client_config(notes, repository), answers=["y", "public.test", "y"])
    assert result.stderr.count(": answers, with ") == 6, result.stderr
    printed = json.loads(result.stdout)["mcpServers"]
    commands = {name: user.command(entry["command"], *entry["args"]) for name, entry in printed.items()}
    env = {**daemon.env, "NODE_PATH": str(SDKS / "node_modules")}
    programs = {
        "python": [SDKS / "python/bin/python", "-B", STOCK / "client.py"],
        "typescript": ["node", STOCK / "client.cjs"],
    }

    remembered = {"old"}
    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(closing(OfficialClient([*program, json.dumps(commands)], env=env)))
            for name, program in programs.items()
        }
        for moment in ("before", "after"):
            for name, client in clients.items():
                remembered.add(f"{name}-{moment}")
                assert work(client, f"{name}-{moment}", notes, repository, git) == remembered
                # This tool toggles a flag in the server's memory, so its answer shows any loss of state.
                toggled = client.use("everything", "toggle-subscriber-updates")
                assert toggled.startswith("Started" if moment == "before" else "Stopped"), toggled
            if moment == "before":
                runs = sorted(daemon.run_ids())
                daemon.restart()
        assert sorted(daemon.run_ids()) == runs and len(runs) == 12
