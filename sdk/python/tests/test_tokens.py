"""Tests of what happens to an open request when its token stops being valid."""

import shutil
from collections.abc import Callable
from pathlib import Path

import pytest

import sandboxd
from authority import Authority
from harness import Daemon
from sandboxd import errors


def test_a_stream_goes_on_only_with_a_renewed_token(
    start_daemon: Callable[[str], Daemon], tmp_path: Path
) -> None:
    (tmp_path / "next").mkdir()
    first, second = (Authority(folder, ["127.0.0.1"]) for folder in (tmp_path, tmp_path / "next"))
    daemon = start_daemon(f"""
        [remote]
        listen = "127.0.0.1:7443"
        certificate = "{tmp_path}/server.pem"
        key = "{tmp_path}/server.key"
        tokens = {{ issuer = "{Authority.ISSUER}", audience = "sandboxd", jwks = "{tmp_path}/jwks.json" }}
        """)
    token, first_keys = tmp_path / "token", (tmp_path / "jwks.json").read_text()
    token.write_text(first.token("bob"))
    with sandboxd.Client("https://127.0.0.1:7443", ca_file=tmp_path / "ca.pem", token_file=token) as client:
        run = client.create_run()
        with run.stream("echo one; read line; echo two; read line", open_stdin=True) as call:
            chunks = iter(call)
            assert next(chunks).data == b"one\n"
            token.write_text(second.token("bob"))
            shutil.copy(tmp_path / "next/jwks.json", tmp_path)
            daemon.cli("config", "reload")
            call.write("\n")
            assert next(chunks).data == b"two\n"

            (tmp_path / "jwks.json").write_text(first_keys)
            daemon.cli("config", "reload")
            with pytest.raises(errors.Unauthenticated):
                next(chunks)
            token.write_text(first.token("bob"))
        run.destroy()
