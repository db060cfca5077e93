"""The daemon's address and the caller's credentials, from which `Connection` opens its channels.

The environment variables are the same ones that the command line reads.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import grpc

from sandboxd._arguments import to_local_path, to_secret_text
from sandboxd._keys import current_step
from sandboxd._options import ClientOptions

DEFAULT_SOCKET = "/run/sandboxd/sandboxd.sock"
CONNECT_TIMEOUT_SECONDS = 5

Channel = TypeVar("Channel")

CHANNEL_OPTIONS = [
    # Keep the flow-control window small. Output that is in flight when a stream breaks has to be sent again,
    # and a Run keeps only a limited amount for that.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Despite its name, this option is the timeout of one connection attempt.
    ("grpc.min_reconnect_backoff_ms", CONNECT_TIMEOUT_SECONDS * 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    # The result of a tool call can be as large as 32 MiB.
    ("grpc.max_receive_message_length", 40 << 20),
]
# Without keepalives, a call with no output would wait forever for a daemon that hangs, or on a connection
# that a firewall has dropped. On Linux, gRPC also applies the keepalive timeout to data that it cannot send.
REMOTE_OPTIONS = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Endpoint:
    """Opens gRPC channels to one address, and supplies the headers for each request."""

    def __init__(self, address: str, options: ClientOptions) -> None:
        self.address = address
        self._options = {
            name: to_secret_text(name, value) if name == "token" else to_local_path(name, value)
            for name, value in options.items()
            if name != "patience" and value is not None
        }
        self.is_remote = address.startswith("https://")
        if "://" in address and not address.startswith(("https://", "unix://")):
            raise ValueError(
                f"the address {address!r} must be a socket's path, a unix:// URL or an https:// URL"
            )
        if self.is_remote and bool(self._setting("cert_file")) != bool(self._setting("key_file")):
            raise ValueError("give both cert_file and key_file, or neither")

    def open_channel(self, secure: Callable[..., Channel], insecure: Callable[..., Channel]) -> Channel:
        """Opens a channel. `secure` and `insecure` are the channel constructors of `grpc` or `grpc.aio`."""
        if self.is_remote:
            ca, key, certificate = map(self._read_file, ["ca_file", "key_file", "cert_file"])
            credentials = grpc.ssl_channel_credentials(ca, key, certificate)
            host = self.address.removeprefix("https://").rstrip("/")
            return secure(f"dns:///{host}", credentials, CHANNEL_OPTIONS + REMOTE_OPTIONS)
        path = os.path.abspath(self.address.removeprefix("unix:").removeprefix("//"))
        # By default gRPC sends the socket's path as the HTTP/2 authority, and a path is not a valid
        # authority.
        return insecure(f"unix://{quote(path)}", [*CHANNEL_OPTIONS, ("grpc.default_authority", "localhost")])

    def headers(self) -> tuple[tuple[str, str], ...]:
        """Returns the metadata for one request: the token, the audit log's step and the trace context."""
        token = self._token()
        headers = {
            "authorization": token and f"Bearer {token}",
            "sandboxd-step": current_step.get() or os.environ.get("SANDBOXD_STEP", ""),
            "traceparent": os.environ.get("TRACEPARENT", ""),
        }
        return tuple((name, value) for name, value in headers.items() if value)

    def _token(self) -> str:
        """Returns the bearer token, or "" if the connection is not protected by TLS.

        A token file is read for every request, so that the token can be renewed.
        """
        if not self.is_remote:
            return ""
        in_file = None if "token" in self._options else self._read_file("token_file")
        token = (self._setting("token") if in_file is None else in_file.decode(errors="replace")).strip()
        # Check the token here, because gRPC's own error message would include it.
        if not (token.isascii() and token.isprintable()):
            raise ValueError("the token cannot be sent in a header; it must be one line of ASCII")
        return token

    def _setting(self, name: str) -> str:
        """Returns the option `name`, or else the environment variable SANDBOXD_<NAME>."""
        given = self._options.get(name)
        return os.environ.get(f"SANDBOXD_{name.upper()}", "") if given is None else given

    def _read_file(self, name: str) -> bytes | None:
        """Returns the content of the file that the setting `name` points to, or None if it is not set."""
        path = self._setting(name)
        return Path(path).read_bytes() if path else None
