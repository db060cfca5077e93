"""A test fleet of three nodes, with real Nomad and HAProxy.

Each machine is a set of namespaces. They share a bridge that has no route to the outside.
"""

import json
import os
import shutil
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from authority import Authority
from harness import CHECKOUT, SANDBOXD, eventually

PROXY = "192.0.2.1"
# The names test the proxy's parsing of ids: one is a prefix of another, and one contains a hyphen.
NODES = {"a": "192.0.2.11", "a-b": "192.0.2.12", "c3": "192.0.2.13"}
# A node that joins the fleet later.
NEWCOMER, NEWCOMER_ADDRESS = "d", "192.0.2.14"
# The address of a client that has a machine of its own.
CLIENT_ADDRESS = "192.0.2.21"

NOMAD_AGENT_CONFIG = """
name = "{name}"
data_dir = "{folder}/nomad"
bind_addr = "{address}"
disable_update_check = true
server {{
  enabled = {is_server}
  bootstrap_expect = 1
}}
client {{
  enabled = true
  servers = ["{server}"]
  node_class = "{node_class}"
  network_interface = "eth0"
  cpu_total_compute = 2000
  options = {{
    "fingerprint.denylist" = "env_aws,env_azure,env_digitalocean,env_gce,consul,vault"
    "driver.allowlist" = "raw_exec"
  }}
}}
consul {{
  auto_advertise = false
  client_auto_join = false
  server_auto_join = false
}}
plugin "raw_exec" {{
  config {{ enabled = true }}
}}
"""
# Nomad would create cgroups at this machine's cgroup root, so the boot script hides them by moving the mount.
# `WITH_CGROUPS` is a command prefix that moves the mount back for the daemon.
BOOT_SCRIPT = (
    'read wired; ip link set lo up; mount --move /sys/fs/cgroup /mnt; nomad agent -config "$0" & wait'
)
WITH_CGROUPS = [
    "/usr/bin/unshare",
    "--mount",
    "/bin/sh",
    "-ec",
    'mount --move /mnt /sys/fs/cgroup; exec "$@"',
    "-",
]


def ip(words, namespace_pid=None):
    enter = ["nsenter", f"--net=/proc/{namespace_pid}/ns/net"] if namespace_pid else []
    subprocess.run([*enter, "ip", *words.split()], check=True)


def connect(name: str, address: str, namespace_pid: int) -> None:
    """Connects the network namespace that a process is about to create to the fleet's bridge."""
    eventually(lambda: not os.path.samefile(f"/proc/{namespace_pid}/ns/net", "/proc/self/ns/net"))
    ip(f"link add name to-{name} master eth0 up type veth peer name eth0 netns {namespace_pid}")
    ip(f"address add {address}/24 dev eth0", namespace_pid)
    ip("link set eth0 up", namespace_pid)


def disconnect(name: str) -> None:
    """Removes a machine's network link, if it has one. Its peers see no reset."""
    subprocess.run(["ip", "link", "delete", f"to-{name}"], stderr=subprocess.DEVNULL)


@contextmanager
def client_machine() -> Iterator[list[str]]:
    """Creates a machine named "client", and yields the command prefix that runs a program on it."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as machine:
        connect("client", CLIENT_ADDRESS, machine.pid)
        try:
            yield ["nsenter", f"--net=/proc/{machine.pid}/ns/net"]
        finally:
            disconnect("client")


class Fleet:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="sandboxd-test-", dir="/var/tmp"))
        self.folder.chmod(0o755)
        self.authority = Authority(self.folder, [PROXY, *NODES.values(), NEWCOMER_ADDRESS])
        self.machines = {}
        self.env = {
            "SANDBOXD_ADDRESS": f"https://{PROXY}:7443",
            "SANDBOXD_CA_FILE": str(self.folder / "ca.pem"),
            "SANDBOXD_TOKEN": self.authority.token("alice"),
        }

    def start(self, config):
        for words in "link add name eth0 type bridge", f"address add {PROXY}/24 dev eth0", "link set eth0 up":
            ip(words)
        self.boot("proxy", PROXY)
        # Wait for a leader, because a Nomad client that finds none waits a long time before it tries again.
        eventually(lambda: self.ask_nomad("status/leader"))
        for name, address in NODES.items():
            self.boot(name, address)
        eventually(lambda: [node["Status"] for node in self.ask_nomad("nodes")] == ["ready"] * 4)

        node_folder = f"{self.folder}/${{node.unique.name}}"
        command = [*WITH_CGROUPS, SANDBOXD, "serve", f"--socket={node_folder}/socket"]
        command = json.dumps(command).replace("${", "$${")
        state_dir = f"{node_folder}/state"
        self.run_job("sandboxd", issuer=Authority.ISSUER, command=command, state_dir=state_dir, config=config)
        (self.folder / "proxy.pem").write_text(
            "".join((self.folder / name).read_text() for name in ["server.pem", "server.key"])
        )
        eventually(lambda: len(self.ask_nomad("service/sandboxd-identity")) == len(NODES))
        done = self.key_homes("init")
        assert done.returncode == 0, done.stderr
        self.run_job("haproxy", haproxy=shutil.which("haproxy"))

    def boot(self, name, address):
        folder, is_proxy = self.folder / name, name == "proxy"
        folder.mkdir(exist_ok=True)
        settings = {"is_server": str(is_proxy).lower(), "node_class": "proxy" if is_proxy else "sandboxd"}
        (folder / "agent.hcl").write_text(
            NOMAD_AGENT_CONFIG.format(name=name, folder=folder, address=address, server=PROXY, **settings)
        )
        namespaces = ["--pid", "--mount-proc", "--kill-child", *([] if is_proxy else ["--net"])]
        with open(folder / "log", "w") as log:
            command = ["unshare", *namespaces, "sh", "-ec", BOOT_SCRIPT, folder / "agent.hcl"]
            machine = self.machines[name] = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log
            )
        if not is_proxy:
            connect(name, address, machine.pid)
        machine.stdin.write(b"\n")
        machine.stdin.close()

    def ask_nomad(self, path):
        with (
            suppress(OSError),
            urllib.request.urlopen(f"http://{PROXY}:4646/v1/{path}") as response,
        ):
            return json.load(response)
        return []

    def nomad(self, *arguments):
        self.as_operator("nomad", *arguments, check=True)

    def key_homes(self, *arguments):
        return self.as_operator("./key-homes", *arguments, capture_output=True, text=True)

    def as_operator(self, *command, **options):
        env = {"PATH": os.environ["PATH"], "NOMAD_ADDR": f"http://{PROXY}:4646"}
        return subprocess.run(command, cwd=CHECKOUT / "deploy/fleet", env=env, **options)

    def run_job(self, job, **variables):
        flags = [f"-var={name}={value}" for name, value in {"tls_dir": self.folder, **variables}.items()]
        self.nomad("job", "run", "-detach", *flags, f"{job}.nomad.hcl")

    def proxy_config(self) -> str:
        [path] = self.folder.glob("proxy/nomad/alloc/*/haproxy/local/haproxy.cfg")
        return path.read_text()

    @contextmanager
    def proxy_without_nomad(self) -> Iterator[str]:
        """Runs a second proxy, whose config stays as it is now, and yields that proxy's address."""
        config = self.proxy_config().replace(f"bind {PROXY}:7443", f"bind {PROXY}:7444")
        path = self.folder / "stale-proxy.cfg"
        path.write_text(config.replace("abns@sandboxd-key-homes", "abns@stale-key-homes"))
        with subprocess.Popen(["haproxy", "-db", "-f", path]) as proxy:
            try:
                yield f"https://{PROXY}:7444"
            finally:
                proxy.kill()

    def members(self):
        """Returns the nodes in HAProxy's config, which follows Nomad's list after some seconds."""
        config = self.proxy_config()
        return {name for name in [*NODES, NEWCOMER] if f"backend node_{name}\n" in config}

    def on_node(self, name, *arguments):
        """Returns the argv that runs a `sandboxd` command as root on the given node."""
        return ["env", f"SANDBOXD_ADDRESS={self.folder}/{name}/socket", SANDBOXD, *arguments]

    def power_off(self, name):
        """Kills a machine. Its network link is removed first, so that its peers see no reset."""
        disconnect(name)
        machine = self.machines.pop(name)
        machine.kill()
        machine.wait()

    def reinstall(self, name: str, address: str) -> None:
        """Replaces a machine with an empty one that has the same name and address."""
        self.power_off(name)
        (self.folder / name).rename(tempfile.mkdtemp(prefix="old-", dir=self.folder))
        self.boot(name, address)

    def lose_state(self, name: str) -> None:
        """Takes the state directory away from a node, and restarts its daemon in the same allocation."""
        (self.folder / name / "state").rename(Path(tempfile.mkdtemp(prefix="old-", dir=self.folder), "state"))
        [allocation] = self.folder.glob(f"{name}/nomad/alloc/*/sandboxd")
        self.nomad("alloc", "restart", "-task", "sandboxd", allocation.parent.name)

    def close(self):
        for name in list(self.machines):
            self.power_off(name)
        # The next fleet makes its own bridge. This one has none if its start has failed early.
        subprocess.run(["ip", "link", "delete", "eth0"], stderr=subprocess.DEVNULL)
        for log in sorted(
            [*self.folder.glob("*/log"), *self.folder.glob("*/nomad/alloc/*/alloc/logs/*.stderr.0")]
        ):
            print(f"--- {log}", *log.read_text().splitlines()[-8:], sep="\n")
        # Start each node's daemon once more, so that it cleans up after its dead Runs.
        for state in self.folder.glob("*/state"):
            socket = state.with_name("sweeping")
            with subprocess.Popen(
                [SANDBOXD, "serve", "--config=/dev/null", f"--state-dir={state}", f"--socket={socket}"],
                stderr=subprocess.PIPE,
            ) as daemon:
                assert any(b"serving" in line for line in daemon.stderr)
                daemon.terminate()
            assert list(state.glob("runs/*")) == []
        shutil.rmtree(self.folder)
