"""The build hook that generates the package `sandboxd.v1` from the .proto files."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

OUTPUTS = ["python", "grpc_python", "mypy", "mypy_grpc"]


# The number of type parameters of BuildHookInterface depends on the version of hatchling.
class Generate(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        protos, package = root.parents[1] / "proto", root / "src/sandboxd/v1"
        if (root / "PKG-INFO").exists():
            return  # A source distribution already has the generated code, and has no .proto files.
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
