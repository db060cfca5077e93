"""Converts a kernel's messages to the JSON lines that `events.rs` parses.

Each event must fit in one gRPC message of 4 MiB.
"""

from __future__ import annotations

import base64
import json
import re
from typing import Any

from kernel import Message

MAX_RESULT_BYTES = 3584 << 10
STREAM_CHUNK_CHARS = 32 << 10
MAX_TEXT_CHARS = 128 << 10
COLOR_CODE = re.compile(r"\x1b\[[0-9;]*m")


def encode(event: object) -> bytes:
    # A lone surrogate, which UTF-8 cannot hold, becomes a question mark.
    return json.dumps(event, ensure_ascii=False).encode(errors="replace") + b"\n"


def convert(message: Message) -> list[object]:
    kind, content = message.kind, message.content
    if kind == "stream":
        name, text = "stderr" if content["name"] == "stderr" else "stdout", content["text"]
        return [{name: text[at : at + STREAM_CHUNK_CHARS]} for at in range(0, len(text), STREAM_CHUNK_CHARS)]
    if kind in ("execute_result", "display_data", "update_display_data") and content.get("data"):
        return result(content["data"], is_main=kind == "execute_result")
    if kind == "error":
        texts = [content.get("ename") or "", content.get("evalue") or "", "\n".join(content["traceback"])]
        name, value, traceback = (shorten(COLOR_CODE.sub("", str(text))) for text in texts)
        return [{"error": {"name": name, "value": value, "traceback": traceback}}]
    return []


def shorten(text: str) -> str:
    half = MAX_TEXT_CHARS // 2
    if len(text) <= MAX_TEXT_CHARS:
        return text
    return f"{text[:half]}\n[{len(text) - MAX_TEXT_CHARS} characters are left out]\n{text[-half:]}"


def to_bytes(media_type: str, value: Any) -> bytes:
    """Undoes the encoding that a Jupyter message gives each kind of format."""
    if not isinstance(value, str) or media_type.endswith(("/json", "+json")):
        value = json.dumps(value, ensure_ascii=False)
    elif media_type == "text/plain":
        value = COLOR_CODE.sub("", value)
    elif media_type == "application/pdf" or (media_type.startswith("image/") and "+xml" not in media_type):
        try:
            return base64.b64decode(value)
        except ValueError:
            pass
    return str(value).encode(errors="replace")


def result(data: dict[str, Any], *, is_main: bool) -> list[object]:
    """Returns the event of a value. If that is too large, its largest formats are left out, with a note."""
    formats = {media_type: to_bytes(media_type, value) for media_type, value in data.items()}
    notes: list[object] = []
    while sum(len(name) + len(value) + 16 for name, value in formats.items()) > MAX_RESULT_BYTES:
        notes = ["result_too_large"]
        largest = max(formats, key=lambda name: len(formats[name]))
        value = formats.pop(largest)
        if largest == "text/plain" and len(value) > MAX_RESULT_BYTES // 4:
            formats[largest] = shorten(value.decode()).encode()
    encoded = {name: base64.b64encode(value).decode() for name, value in formats.items()}
    return [*notes, {"result": {"formats": encoded, "is_main": is_main}}]
