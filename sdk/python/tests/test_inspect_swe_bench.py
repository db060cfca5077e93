"""Runs the task `swe_bench` of the installed inspect_evals, with its own agent, compose file and scorer.

The instance is made from a release of marshmallow, a repository of SWE-bench, by taking out one of its fixes.
"""

import difflib
import json
import platform
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from evals import own_folders, reports, scripted_model  # noqa: F401
from inspect_ai import eval
from stand_ins import inspect_evals  # noqa: F401

from harness import BACKEND, EVALS

pytestmark = pytest.mark.skipif(BACKEND != "jail", reason="the test host lacks the packages")

FIXED, BROKEN = "getattr(self.root.opts,", "getattr(schema.opts,"
OLD_TESTS = """from marshmallow import Schema, fields


def test_alone():
    assert Schema.from_dict({"at": fields.DateTime()})().load({"at": "2020-01-02T03:04:05"})["at"].day == 2
"""
NEW_TEST = """

def test_in_a_list():
    schema = Schema.from_dict({"at": fields.List(fields.DateTime())})()
    assert schema.load({"at": ["2020-01-02T03:04:05"]})["at"][0].day == 2
"""
DOCKERFILE = """FROM example.com/tools:1
COPY . /testbed
WORKDIR /testbed
RUN git init -q && git add . && git -c user.name=test -c user.email=test@example.com commit -qm base
RUN git tag base
"""
PYTEST_MODULES = "_pytest iniconfig packaging pluggy py pygments pytest".split()


def copy_tools(root):
    """Makes a root filesystem with this machine's bash, git, Python and pytest."""
    library, packages = Path(sysconfig.get_path("stdlib")), Path(pytest.__file__).parents[1]
    unneeded = shutil.ignore_patterns("test", "config-*", "idlelib", "lib2to3", "*-packages")
    copied = shutil.copytree(library, root / library.relative_to("/"), ignore=unneeded)
    modules = [path for path in packages.iterdir() if re.split("[-.]", path.name)[0] in PYTEST_MODULES]
    subprocess.run(["cp", "-a", *modules, copied], check=True)
    programs = ["/bin/bash", "/bin/busybox", "/usr/bin/git", "/usr/bin/python3"]
    linked = subprocess.run(
        ["ldd", *programs, *library.glob("lib-dynload/*.so")], capture_output=True, text=True
    )
    for path in {*programs, *re.findall(r"(/\S+) \(0x", linked.stdout)}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    for program in "chmod sh sleep uname".split():
        (root / "bin" / program).symlink_to("busybox")
    (root / "bin/pytest").write_text('#!/bin/sh\nexec python3 -m pytest "$@"\n')
    (root / "bin/pytest").chmod(0o755)
    root.chmod(0o755)


def make_instance(repository):
    """Writes the repository with its bug, and returns the dataset's record without an id and a statement."""
    source = shutil.copytree(EVALS / "marshmallow", repository / "marshmallow") / "fields.py"
    fixed = source.read_text()
    assert fixed.count(FIXED) == 1
    source.write_text(fixed.replace(FIXED, BROKEN))
    (repository / "test_dates.py").write_text(OLD_TESTS)

    def diff(name, old, new):
        lines = difflib.unified_diff(old.splitlines(True), new.splitlines(True), f"a/{name}", f"b/{name}")
        return f"diff --git a/{name} b/{name}\n{''.join(lines)}"

    return {
        "repo": "marshmallow-code/marshmallow",
        "version": "3.15",
        "patch": diff("marshmallow/fields.py", source.read_text(), fixed),
        "test_patch": diff("test_dates.py", OLD_TESTS, OLD_TESTS + NEW_TEST),
        "PASS_TO_PASS": json.dumps(["test_dates.py::test_alone"]),
        "FAIL_TO_PASS": json.dumps(["test_dates.py::test_in_a_list"]),
        **dict.fromkeys(["base_commit", "environment_setup_commit"], "base"),
        **dict.fromkeys(["hints_text", "created_at"], ""),
    }


def next_call(messages):
    """Edits the source, correctly only if the statement has the right hint, and then submits."""
    if messages[-1].role == "tool":
        return "submit", {"answer": "done"}
    new = FIXED if "root" in messages[-1].text else "getattr(self.parent.opts,"
    edit = f"file.write_text(file.read_text().replace({BROKEN!r}, {new!r}))"
    return "python", {"code": f"import pathlib; file = pathlib.Path('marshmallow/fields.py'); {edit}"}


def test_swe_bench_scores_a_correct_and_a_wrong_patch(inspect_evals, start_daemon, tmp_path):  # noqa: F811
    from inspect_evals.swe_bench import swe_bench

    daemon = start_daemon("profiles.default.max.disk = '1GiB'")
    copy_tools(tmp_path / "root")
    daemon.cli("image", "import", str(tmp_path / "root"), "example.com/tools:1")
    instance = make_instance(tmp_path / "repository")
    Path("Dockerfile.swe").write_text(DOCKERFILE)
    image = "example.com/sweb.eval.{arch}.{repo}:latest"
    arch = platform.machine().replace("aarch64", "arm64")
    name = image.format(arch=arch, repo="marshmallow")
    daemon.cli("build", "-t", name, "-f", "Dockerfile.swe", "repository")
    statement = "A DateTime field cannot be in a List. Look at the field's {}."
    records = [
        instance
        | {"instance_id": f"marshmallow-code__marshmallow-{n}", "problem_statement": statement.format(hint)}
        for n, hint in enumerate(["root", "parent"])
    ]
    Path("dataset.json").write_text(json.dumps(records))

    task = swe_bench(dataset="dataset.json", image_name_template=image, arch=arch)
    [log] = eval(task, model=scripted_model(next_call), sandbox="sandboxd", display="none")
    assert log.status == "success", log.error
    right, wrong = (sample.scores["swe_bench_scorer"] for sample in log.samples)
    assert (right.value, wrong.value, reports(log)) == (1, 0, []), right.explanation
    assert "+            or getattr(self.parent.opts," in wrong.metadata["model_patch"]
    passes, failures = (json.loads(part) for part in re.findall(r"\{.*?\}", wrong.explanation, re.DOTALL))
    assert (passes["failure"], failures["failure"]) == ([], ["test_dates.py::test_in_a_list"])
