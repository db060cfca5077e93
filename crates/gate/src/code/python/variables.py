"""Writes the code that sets environment variables in a kernel for one execution, and restores them."""

from __future__ import annotations

import json
import os
import shlex


def scripts(language: str, env: dict[str, str]) -> tuple[str, str] | None:
    """Returns the code to run before and after the execution, or None if the language is unknown."""
    if language == "python":
        call = '__import__("sys").modules["sandboxd_ipython_setup"].'
        return f"{call}set_variables({env!r})", f"{call}restore_variables()"
    if language not in ("bash", "javascript", "typescript", "r"):
        return None
    before = [assignment(language, name, value) for name, value in env.items()]
    after = [assignment(language, name, os.environ.get(name)) for name in env]
    # In bash, only the failure of the last statement would count otherwise.
    return (" && " if language == "bash" else "; ").join(before), "; ".join(after)


def assignment(language: str, name: str, value: str | None) -> str:
    """Returns a statement that sets a variable, or removes it if `value` is None."""
    if language == "bash":
        return f"unset {shlex.quote(name)}" if value is None else f"export {shlex.quote(f'{name}={value}')}"
    # JavaScript and R both read a JSON string as a literal.
    key, text = (json.dumps(item, ensure_ascii=False) for item in (name, value))
    if language == "r":
        return f"Sys.unsetenv({key})" if value is None else f"Sys.setenv({key} = {text})"
    return f"delete process.env[{key}]" if value is None else f"process.env[{key}] = {text}"
