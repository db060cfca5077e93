"""Times an Inspect eval of 100 samples with sandboxd, beside the same eval with Inspect's `local` sandbox.

Each sample gets a file, and a scripted model runs three commands. The scorer then reads a file. `make bench`
runs this program, with sdk/python/tests on its path for the helpers.
"""

import os
import resource
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from evals import scripted_model
from inspect_ai import Task, eval
from inspect_ai.agent import react
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.tool import tool
from inspect_ai.util import sandbox

from harness import Daemon

SAMPLES, AT_ONCE, ROUNDS = 100, 10, 5
COMMANDS = ["cat number", "echo $(($(cat number) * 2)) >answer", "cat answer"]
COMPOSE = """services:
  default: {image: 'example.com/tiny:1', command: tail -f /dev/null, network_mode: none, mem_limit: 1g}
"""
SANDBOXES = {
    "local": "local",
    "sandboxd": "sandboxd",
    "sandboxd with a compose file": ("sandboxd", "bench-compose.yaml"),
}


@tool
def shell():
    async def execute(command: str):
        """Runs a command.

        Args:
            command: The command.
        """
        return (await sandbox().exec(["sh", "-c", command])).stdout

    return execute


@scorer(metrics=[accuracy()])
def answer_file():
    async def score(state, target):
        return Score(value=(await sandbox().read_file("answer")).strip() == target.text)

    return score


def next_call(messages):
    done = sum(message.role == "tool" for message in messages)
    return ("shell", {"command": COMMANDS[done]}) if done < len(COMMANDS) else ("submit", {"answer": "done"})


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime


def measure(spec, count=SAMPLES):
    """Returns the eval's duration, and the CPU time of this process, in seconds."""
    samples = [Sample("go", target=str(2 * n), files={"number": f"{n}\n"}) for n in range(count)]
    task = Task(samples, solver=react(tools=[shell()]), scorer=answer_file(), sandbox=spec)
    start, cpu_start = time.monotonic(), cpu_seconds()
    [log] = eval(task, model=scripted_model(next_call), max_samples=AT_ONCE, display="none")
    times = time.monotonic() - start, cpu_seconds() - cpu_start
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1
    return times


def set_up(daemon):
    Path("root/bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", "root/bin")
    for program in "cat", "sh", "tail":
        Path("root/bin", program).symlink_to("busybox")
    daemon.cli("image", "import", os.path.abspath("root"), "example.com/tiny:1")
    Path("bench-compose.yaml").write_text(COMPOSE)
    os.environ.update(SANDBOXD_ADDRESS=daemon.address, XDG_DATA_HOME=os.getcwd(), XDG_CACHE_HOME=os.getcwd())
    for spec in SANDBOXES.values():
        measure(spec, count=2)


def main():
    daemon = Daemon("profiles.default.max.disk = '1GiB'")
    try:
        set_up(daemon)
        rounds = [{name: measure(spec) for name, spec in SANDBOXES.items()} for _ in range(ROUNDS)]
    finally:
        daemon.close()
    print(f"{SAMPLES} Inspect samples, {AT_ONCE} at once. Each figure is the median of {ROUNDS} rounds.")
    for name in SANDBOXES:
        seconds, cpu = (statistics.median(each[name][column] for each in rounds) for column in (0, 1))
        ratio = statistics.median(each[name][0] / each["local"][0] for each in rounds)
        print(
            f"{name:30} {seconds:6.2f} s  {ratio:4.2f} times local  {cpu:6.2f} s of CPU in Inspect's process"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
