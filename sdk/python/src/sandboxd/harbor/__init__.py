"""The environment for Harbor. Select it with `harbor run --env sandboxd.harbor:SandboxdEnvironment`."""

from sandboxd.harbor._environment import SandboxdEnvironment
from sandboxd.harbor._project import SandboxdOptions

__all__ = ["SandboxdEnvironment", "SandboxdOptions"]
