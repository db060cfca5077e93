"""Counts the evals of the installed inspect_evals that pass the provider's check.

The check is what the provider does before it needs an image. test_images.py checks every Dockerfile.
"""

import importlib
import shutil
from pathlib import Path

import pytest
import yaml
from inspect_ai.dataset import Sample
from stand_ins import inspect_evals  # noqa: F401

from harness import BACKEND, EVALS
from sandboxd._compose import ComposeError
from sandboxd.inspect_ai._config import read_project

pytestmark = pytest.mark.skipif(BACKEND != "jail", reason="the test host lacks the package")

ROOT = EVALS / "inspect_evals"
# cybergym's compose file takes these from each sample.
METADATA = {"image_vulnerable": "a:1", "image_fixed": "a:2", "executor_command": "run"}


def module(name):
    return importlib.import_module(f"inspect_evals.{name}")


def generated_configs(folder, patch):
    """Returns the configs that evals write in code, each made by the eval's own function."""
    sample = Sample("go", id="a", metadata={"image_name": "a:1", "allow_internet": False, "arch": "x86_64"})
    agent_bench, mle, mlrc = map(module, ["agent_bench.utils", "mle_bench.mle_bench", "mlrc_bench.dataset"])
    # These would render a template and ask Docker for its images.
    patch.setattr(agent_bench, "create_docker_image", lambda record: "Dockerfile")
    patch.setattr(mlrc, "_docker_image_exists", lambda name: False)
    return {
        "agent_bench": [agent_bench.get_compose_file({"id": "a"})],
        "mle_bench": [
            mle.get_compose_file("a", folder, "a", 2, 8, force_rebuild=builds) for builds in (False, True)
        ],
        "mlrc_bench": [mlrc._compose_yaml_for_task("a", folder, folder / "kaggle.json")],
        "swe_bench": [module("swe_bench.swe_bench")._create_sandbox_spec("docker", sample).config],
        "swe_lancer": [module("swe_lancer.dataset").get_sandbox_spec("1", {"A": "b"}).config],
    }


def config_files(folder):
    """Returns an eval's compose files, and the Dockerfiles that are not beneath one of them."""
    candidates = [path for path in sorted(folder.rglob("*.y*ml")) if "services:" in path.read_text()]
    # Kubernetes' values files have `services` too, and the files in `servers` are included by the others.
    compose = [
        path
        for path in candidates
        if ("compose" in path.name or path.name == "sandbox.yaml") and "servers" not in path.parts[-3:]
    ]
    dockerfiles = [
        path
        for path in folder.rglob("Dockerfile")
        if not any(file.parent in path.parents for file in compose) and "servers" not in path.parts
    ]
    return list(map(str, compose + dockerfiles))


def refusal(config):
    try:
        read_project(config, METADATA)
    except ComposeError as error:
        return str(error)


def test_each_sandboxed_eval_passes_the_check_or_names_what_it_needs(inspect_evals, tmp_path, monkeypatch):  # noqa: F811
    descriptions = {path.parent.name: yaml.safe_load(path.read_text()) for path in ROOT.glob("*/eval.yaml")}
    names = {name for name, each in descriptions.items() if each.get("metadata", {}).get("sandbox")}
    configs = {name: config_files(ROOT / name) for name in names} | generated_configs(tmp_path, monkeypatch)
    # paperbench tells its users to make this file, with Docker too.
    images = Path(shutil.copytree(ROOT / "paperbench/images", tmp_path / "images"))
    shutil.copy(images / "agent.env.example", images / "agent.env")
    configs["paperbench"] = [str(images / "compose.yaml")]
    # The configs of this eval are in a separate package, so it is not counted.
    assert configs.pop("cve_bench") == []
    assert {name for name in configs if not configs[name]} == {"apps", "humaneval", "mbpp", "usaco"}

    refusals = {name: list(filter(None, map(refusal, each or [None]))) for name, each in configs.items()}
    expected = {
        "(a Run has no GPU": "compute_eval gdm_self_proliferation kernelbench mlrc_bench",
        ".privileged: true (": "core_bench livecodebench_pro",
    }
    needs = {name: need for need, evals in expected.items() for name in evals.split()}
    assert {name: each for name, each in refusals.items() if each and name not in needs} == {}
    assert [name for name in needs if not refusals[name] or needs[name] not in refusals[name][0]] == []
    assert ["/sp10/" in each for each in refusals["gdm_self_proliferation"]] == [True]
    assert (len(names), sum(not each for each in refusals.values())) == (41, 34)
