"""The sandbox provider for Inspect AI. Select it with `sandbox="sandboxd"`; no import is needed."""

from sandboxd._compose.service import SandboxdConfig
from sandboxd.inspect_ai._provider import SandboxdEnvironment

__all__ = ["SandboxdConfig", "SandboxdEnvironment"]
