"""The build hook that generates `sandboxd.v1` from the protos."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

OUTPUTS = ["python", "grpc_python", "mypy", "mypy_grpc"]


class Generate(BuildHookInterface):  # type: ignore[type-arg]  # How many it has depends on its release.
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        protos, package = root.parents[1] / "proto", root / "src/sandboxd/v1"
        if (root / "PKG-INFO").exists():
            return  # A source archive has the generated code, and no protos.
        shutil.rmtree(package, ignore_errors=True)
        sources = sorted(protos.glob("sandboxd/v1/*.proto"))
        flags = [f"--{output}_out={root / 'src'}" for output in OUTPUTS]
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", f"-I{protos}", *flags, *sources], check=True
        )
        imports = [f"from .{source.stem}_pb2 import *\n" for source in sources]
        imports += [f"from .{source.stem}_pb2_grpc import *\n" for source in sources]
        (package / "__init__.py").write_text(
            '"""The messages and stubs of the gRPC API."""\n\n' + "".join(imports)
        )
