"""Lets tests import the installed inspect_evals and swebench, which are installed without their dependencies.

Those dependencies download datasets and talk to Docker or to a cloud. Each is replaced by an inert module.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import pytest
from inspect_ai.dataset import json_dataset

from harness import EVALS

PACKAGES = ["inspect_evals", "unidiff", "swebench"]
REPLACED = [
    "datasets",
    "docker",
    "fastcore",
    "ghapi",
    "huggingface_hub",
    "inspect_evals_utils",
    "jinja2",
    "modal",
    "pandas",
    "tqdm",
    "backoff",
]


class InertModules:
    """An import hook that makes a mock of each replaced package, and of any module in it."""

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in REPLACED else None

    def create_module(self, spec):
        return MagicMock(name=spec.name, __name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


@pytest.fixture(scope="module")
def inspect_evals(tmp_path_factory):
    """Makes the package importable. A dataset's name is then the path of a JSON file."""
    assert (EVALS / "swebench").is_dir(), "run `scripts/install-needs python`"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "meta_path", [InertModules(), *sys.meta_path])
        import inspect_evals_utils.cache
        import inspect_evals_utils.huggingface

        inspect_evals_utils.cache.INSPECT_EVALS_CACHE_PATH = tmp_path_factory.mktemp("cache")
        inspect_evals_utils.huggingface.hf_dataset = lambda path, sample_fields, **_: json_dataset(
            path, sample_fields
        )
        # If the folder stayed on the path, Inspect would find its entry point and import every eval.
        with pytest.MonkeyPatch.context() as briefly:
            briefly.setattr(sys, "path", [*sys.path, str(EVALS)])
            for name in PACKAGES:
                importlib.import_module(name)
        yield
    for name in list(sys.modules):
        if name.partition(".")[0] in {*REPLACED, *PACKAGES}:
            del sys.modules[name]
