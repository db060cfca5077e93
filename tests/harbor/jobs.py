"""Writes Harbor tasks, and runs them with the real `harbor` command and a real daemon."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import offline

import sandboxd
from harness import CHECKOUT, SLOWDOWN, Daemon

HARBOR = CHECKOUT / "target/python/harbor/bin/harbor"
ENVIRONMENT = "sandboxd.harbor:SandboxdEnvironment"
CONFIG = """
egress.internal_networks = ["192.0.2.0/24"]
capacity = { disk_overcommit = 100, memory_overcommit = 100 }
profiles.default.allow = ["granted.example.com:*"]
"""
DOCKERFILE = "FROM ubuntu:24.04\nWORKDIR /app\n"
# `reach NAME` prints whether the mirror answers under that name.
REACH = f"reach() {{ wget -qO /dev/null http://$1.example.com:{offline.PORT}/ 2>/dev/null && echo $1; }}\n"


@dataclass
class Trial:
    folder: Path

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    @property
    def reward(self):
        result = self.result
        assert result["verifier_result"], result["exception_info"] or result["step_results"]
        return result["verifier_result"]["rewards"]["reward"]

    @property
    def error(self):
        return self.result["exception_info"]["exception_message"]

    def read(self, path):
        return (self.folder / path).read_text()


@dataclass
class Job:
    folder: Path
    status: int
    output: str

    def __getitem__(self, task_name):
        trials = list(self.folder.glob(f"{task_name}__*"))
        assert len(trials) == 1, self.output
        return Trial(trials[0])


class Harbor:
    """A daemon that has the images and can reach the mirror, and a folder for tasks and jobs."""

    def __init__(self, folder):
        self.folder, self.mirror = folder, offline.serve_mirror(folder)
        self.daemon = Daemon(CONFIG)
        self.env = {name: value for name, value in self.daemon.env.items() if name != "SANDBOXD_OPEN_NETWORK"}
        self.env |= {"HOME": str(folder), "HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        self.env |= {"COLUMNS": "1000", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
        # The SDK is the one that these tests import, and none of pytest's other paths may leak into Harbor.
        (folder / "sdk").mkdir()
        (folder / "sdk/sandboxd").symlink_to(Path(sandboxd.__file__).parent)
        self.env["PYTHONPATH"] = str(folder / "sdk")
        self.template = self.init("template")
        [uv_image] = re.findall(r"--from=(\S+)", (self.template / "tests/Dockerfile").read_text())
        offline.import_images(self.daemon, folder, uv_image)
        self.imported_images = self.images()

    def init(self, name, *flags):
        """Creates a task from Harbor's template."""
        command = [HARBOR, "init", "--task", f"example/{name}", *flags]
        subprocess.run(command, cwd=self.folder, env=self.env, input=b"", check=True)
        return self.folder / name

    def start(self, tasks, *flags, **env):
        """Starts a job with the oracle agent, which runs each task's solution."""
        command = [HARBOR, "run", "--env", ENVIRONMENT, "--agent", "oracle", "--path", tasks, "--yes"]
        command += ["--jobs-dir", f"{tasks}-jobs", "--job-name", "job", *flags]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=self.folder, env=self.env | env, text=True, **pipes)

    def run(self, tasks, *flags, **env):
        process = self.start(tasks, *flags, **env)
        try:
            output = process.communicate(timeout=600 * SLOWDOWN)[0]
        finally:
            process.kill()
        assert self.leftovers() == [], output
        return Job(Path(f"{tasks}-jobs/job"), process.returncode, output)

    def images(self):
        return {json.loads(line)["name"] for line in self.daemon.cli("images", "--json").stdout.splitlines()}

    def leftovers(self):
        return [*self.daemon.run_ids(), *(self.images() - self.imported_images)]

    def close(self):
        self.mirror.shutdown()
        self.daemon.close()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write_task(folder, config="", solve="", check="true", files=None):
    """Writes a task whose reward is 1 if the script `check` succeeds in the agent's environment."""
    test = f"{REACH}({check})\necho $((! $?)) >/logs/verifier/reward.txt\n"
    common = {"task.toml": config, "instruction.md": "Solve it.\n"}
    scripts = {"solution/solve.sh": f"#!/bin/bash\n{REACH}{solve}\n", "tests/test.sh": f"#!/bin/bash\n{test}"}
    write(folder, common | scripts | ({"environment/Dockerfile": DOCKERFILE} if files is None else files))
