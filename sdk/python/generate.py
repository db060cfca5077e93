"""The build hook that generates the package `sandboxd.v1` from the .proto files.

The folder `proto` beside this file is a copy of the repository's public protos. `make update-sdk` updates it.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The generator is an older version, because users need protobuf and grpcio at least as new as it is.
GENERATOR = ["grpcio-tools==1.76.0", "mypy-protobuf==5.1.0"]
OUTPUTS = ["python", "grpc_python", "mypy", "mypy_grpc"]


# The number of type parameters of BuildHookInterface depends on the version of hatchling.
class Generate(BuildHookInterface):  # type: ignore[type-arg]
    def is_in_sdist(self) -> bool:
        """An sdist already has the generated code, so it builds even where the generator has no wheel."""
        return Path(self.root, "PKG-INFO").exists()

    def dependencies(self) -> list[str]:
        return [] if self.is_in_sdist() else GENERATOR

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.is_in_sdist():
            return
        root = Path(self.root)
        protos, package = root / "proto", root / "src/sandboxd/v1"
        shutil.rmtree(package, ignore_errors=True)
        sources = sorted(protos.glob("sandboxd/v1/*.proto"))
        flags = [f"--{output}_out={root / 'src'}" for output in OUTPUTS]
        flags += ["--mypy_opt=quiet", "--mypy_grpc_opt=quiet"]
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", f"-I{protos}", *flags, *sources], check=True
        )
        imports = [f"from .{source.stem}_pb2 import *\n" for source in sources]
        imports += [f"from .{source.stem}_pb2_grpc import *\n" for source in sources]
        (package / "__init__.py").write_text(
            '"""The messages and stubs of the gRPC API."""\n\n' + "".join(imports)
        )
