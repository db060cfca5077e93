"""Starts the fleet for a file of tests, and finds out on which nodes its Runs and networks are."""

import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest

import sandboxd
from fleet import NODES, Fleet
from harness import CHECKOUT, SANDBOXD, eventually
from sandboxd import errors

CONFIG = f"""
profiles.default = {{ disk = "16MiB", memory = "64MiB" }}
mcp.kit.command = ["python3", "/kit.py"]
mcp.kit.mounts = ["{CHECKOUT}/tests/src/mcp/kit.py:/kit.py"]
mcp.kit.callers = ["*"]
mcp.kit.pass_env = ["ACCOUNT"]
"""


def node_of(id):
    return id.rpartition("-")[0]


def nodes_that_take_runs(client):
    nodes = set()
    for _ in range(60):
        with client.create_run() as run:
            nodes.add(node_of(run.id))
    return nodes


def is_up():
    with suppress(errors.Unavailable), sandboxd.Client(patience=1) as client:
        return nodes_that_take_runs(client) == NODES.keys()


def run_on(client, node):
    def attempt():
        run = client.create_run()
        return run if node_of(run.id) == node else run.destroy()

    return eventually(attempt)


def run_with_flags(*flags, command=("hostname",)):
    """Returns what a command printed in a new Run, or else the error."""
    done = subprocess.run([SANDBOXD, "run", *flags, "--", *command], capture_output=True, text=True)
    return (done.stderr if done.returncode else done.stdout).strip()


def node_of_network(name):
    return node_of(run_with_flags("--network", name))


@contextmanager
def running_fleet():
    """Starts a fleet, and points the SDK and the command line at it."""
    fleet = Fleet()
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        stack.callback(fleet.close)
        for name, value in fleet.env.items():
            patch.setenv(name, value)
        fleet.start(CONFIG)
        eventually(is_up)
        yield fleet


def find_groups():
    """Maps the names of groups to their nodes. Every node is the home of at least three of them."""
    groups = {}
    for group in (f"team{number}" for number in range(200)):
        groups[group] = node_of_network(group)
        assert groups[group] in NODES, groups
        if all([*groups.values()].count(node) >= 3 for node in NODES):
            return groups


def group_on(groups, node):
    return next(group for group, home in groups.items() if home == node)
