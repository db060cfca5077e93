"""The sandbox provider for Inspect AI. Inspect finds it by itself, as `sandbox="sandboxd"`."""

from sandboxd.inspect_ai._config import SandboxdConfig
from sandboxd.inspect_ai._provider import SandboxdEnvironment

__all__ = ["SandboxdConfig", "SandboxdEnvironment"]
