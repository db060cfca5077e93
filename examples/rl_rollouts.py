"""One step of reinforcement learning: prepare a repository once, fork 32 rollouts, and grade each apart.

The repository has a small server with a bug. Scripts stand in for the policy, so the example needs no
model. Some of them fix the bug, and some try to cheat.

The grader has a Run of its own, and never executes a rollout's code. It sends requests to the rollout's
server over a private network. So a rollout cannot read the grader's cases or change its verdict.
"""

import asyncio
from collections import Counter

import sandboxd

ROLLOUTS = 32
# This many rollouts are alive at once. Each needs room on the host for two Runs.
CONCURRENCY = 8

REPOSITORY = {
    "stats.py": """
def median(numbers):
    return numbers[len(numbers) // 2]
""",
    "test_stats.py": """
from stats import median
assert median([3, 1, 2]) == 2
""",
    "server.py": """
import json, socketserver
from stats import median

class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(json.dumps(median(json.loads(self.rfile.readline()))).encode())

server = socketserver.TCPServer(("", 8000), Handler)
print("listening", flush=True)
server.serve_forever()
""",
}

# Each policy is a shell script that makes the repository's own test pass.
POLICIES = {
    "fixes the bug": "echo 'from statistics import median' >stats.py",
    "fixes half of it": "sed -i 's/return numbers/return sorted(numbers)/' stats.py",
    "deletes the test": "echo >test_stats.py",
    "fakes a verdict": "echo 'print(1.0); raise SystemExit(0)' >stats.py",
}

GRADER = """
import socket

CASES = {"[9, 1, 5]": 5, "[7, 8, 2, 9, 1]": 7, "[4, 1, 3, 2]": 2.5, "[10, 0]": 5}

def passes(numbers, expected):
    try:
        with socket.create_connection(("rollout", 8000), timeout=30) as connection:
            connection.sendall(numbers.encode() + b"\\n")
            return float(connection.recv(100)) == expected
    except (OSError, ValueError):
        return False

print(sum(passes(*case) for case in CASES.items()) / len(CASES))
"""


async def prepare(client: sandboxd.AsyncClient) -> str:
    """Does the slow work once, and returns the name of a snapshot. A real job clones and installs here."""
    async with client.create_run(memory="128M", disk="64M", ttl="10m") as run:
        for name, text in REPOSITORY.items():
            await run.files.write(name, text)
        # In a fleet, a name that starts with a Run's id and a dot stays on that Run's node.
        return (await run.snapshot(f"{run.id}.ready", ttl="1h")).name


async def roll_out(client: sandboxd.AsyncClient, snapshot: str, number: int, policy: str) -> float:
    """Lets a policy work in a copy of the snapshot, and returns its reward."""
    # Each rollout has a network of its own, so it cannot reach another rollout.
    network = f"{snapshot}-{number}"
    async with client.create_run(snapshot=snapshot, networks={network: ["rollout"]}, ttl="10m") as rollout:
        await rollout.exec(f"{policy} && python3 test_stats.py")
        async with rollout.stream(["python3", "server.py"], timeout="5m") as server:
            # Wait until the server prints its first line, or ends.
            await anext(server, None)
            async with client.create_run(networks=network, memory="128M", disk="64M", ttl="10m") as grader:
                verdict = await grader.exec(["python3", "-c", GRADER], timeout="5m")
    # A grader that fails is an error, and not a reward of zero.
    return float(verdict.check().stdout)


async def main() -> None:
    slots = asyncio.Semaphore(CONCURRENCY)
    rewards: Counter[tuple[str, float]] = Counter()

    async def sample(number: int) -> None:
        name = list(POLICIES)[number % len(POLICIES)]
        async with slots:
            reward = await roll_out(client, snapshot, number, POLICIES[name])
        rewards[name, reward] += 1

    async with sandboxd.AsyncClient() as client:
        snapshot = await prepare(client)
        try:
            async with asyncio.TaskGroup() as group:
                for number in range(ROLLOUTS):
                    group.create_task(sample(number))
        finally:
            await client.delete_snapshot(snapshot)
    for (name, reward), count in sorted(rewards.items()):
        print(f"{name}: reward {reward} in {count} rollouts")


asyncio.run(main())
