"""Starts a Jupyter kernel, and exchanges messages with it.

This speaks the wire protocol with `zmq` alone, because importing `jupyter_client` would add the time and the
memory of a second kernel to each context.
"""

from __future__ import annotations

import contextlib
import hmac
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import time
from typing import Any, NamedTuple

import contexts

if not importlib.util.find_spec("ipykernel"):
    sys.exit(
        f"{sys.executable} has no ipykernel; install it in the image, with `pip install ipykernel` or "
        "`apt-get install python3-ipykernel`"
    )

import zmq

CHANNELS = ["shell", "iopub", "stdin", "control", "hb"]
DELIMITER = b"<IDS|MSG>"
CONNECTION_FILE = "connection.json"
# With `-m ipykernel_launcher`, a user's file such as `random.py` could keep the kernel from starting. IPython
# adds the working directory to the module path again, after the standard library.
LAUNCHER = """import sys
sys.path = [folder for folder in sys.path if folder]
from ipykernel.kernelapp import launch_new_instance
launch_new_instance()"""
# `ipython_setup` captures the output of child processes instead of ipykernel. There is no pager for `name?`.
IPYTHON_ARGUMENTS = [
    "--IPKernelApp.capture_fd_output=False",
    "--HistoryManager.hist_file=:memory:",
    "--InteractiveShell.display_page=True",
]


class KernelDiedError(Exception):
    pass


class Message(NamedTuple):
    kind: str
    # The id of the request that caused the message.
    parent: str
    content: dict[str, Any]

    def ends(self, request: str) -> bool:
        return self.parent == request and self.content.get("execution_state") == "idle"


def find_command(language: str, connection_file: str) -> tuple[list[str], dict[str, str]]:
    """Returns the arguments and the extra variables with which the kernel for `language` starts."""
    if language == "python":
        return [sys.executable, "-c", LAUNCHER, "-f", connection_file, *IPYTHON_ARGUMENTS], {}
    from jupyter_client.kernelspec import KernelSpecManager

    installed = KernelSpecManager().get_all_specs()
    matches = [found for name, found in installed.items() if name == language]
    matches += [found for found in installed.values() if found["spec"]["language"].lower() == language]
    if not matches:
        languages = ", ".join(sorted({found["spec"]["language"].lower() for found in installed.values()}))
        for_bash = "run `pip install bash_kernel && python3 -m bash_kernel.install`"
        advice = for_bash if language == "bash" else "install one"
        sys.exit(f"the Run has no Jupyter kernel for {language}, only for {languages}; {advice}")
    spec, folder = matches[0]["spec"], matches[0]["resource_dir"]
    argv = [word.replace("{connection_file}", connection_file) for word in spec["argv"]]
    argv = [word.replace("{resource_dir}", folder) for word in argv]
    return [sys.executable if argv[0] == "python" else argv[0], *argv[1:]], spec.get("env", {})


def free_ports() -> list[int]:
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in CHANNELS
        ]


class Kernel:
    def __init__(self, context_id: str, language: str) -> None:
        self.key = os.urandom(32).hex()
        # Unix sockets keep a kernel from the Run's other users, but not every kernel supports them.
        if language == "python":
            transport, address, ports = "ipc", contexts.path(context_id, "kernel"), [1, 2, 3, 4, 5]
        else:
            transport, address, ports = "tcp", "127.0.0.1", free_ports()
        connection = {
            "transport": transport,
            "ip": address,
            "key": self.key,
            "signature_scheme": "hmac-sha256",
        }
        connection_file = contexts.path(context_id, CONNECTION_FILE)
        with open(connection_file, "w") as file:
            json.dump({**connection, **{f"{name}_port": ports[i] for i, name in enumerate(CHANNELS)}}, file)

        argv, env = find_command(language, connection_file)
        self.process = subprocess.Popen(
            argv, env={**os.environ, **env}, stdout=subprocess.DEVNULL, start_new_session=True
        )
        context = zmq.Context.instance()
        self.shell, self.iopub = context.socket(zmq.DEALER), context.socket(zmq.SUB)
        self.iopub.subscribe(b"")
        for channel, port in [(self.shell, ports[0]), (self.iopub, ports[1])]:
            # With a limit on the queue, the kernel would silently drop the output of a slow reader.
            channel.rcvhwm, channel.linger, channel.reconnect_ivl = 0, 0, 20
            channel.connect(f"{transport}://{address}{'-' if transport == 'ipc' else ':'}{port}")

    def wait_until_ready(self) -> None:
        """Waits for a first broadcast. Until then, the subscription may not have reached the kernel."""
        while True:
            self.send("kernel_info_request", {})
            while not self.shell.poll(50):
                self.check_alive()
            self.shell.recv_multipart()
            if self.iopub.poll(200):
                return

    def send(self, kind: str, content: dict[str, Any]) -> str:
        """Sends a request, and returns its id."""
        request = os.urandom(16).hex()
        date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        header = {"msg_id": request, "msg_type": kind, "date": date, "version": "5.3"}
        header.update(session="sandboxd", username="sandboxd")
        parts = [json.dumps(part).encode() for part in [header, {}, {}, content]]
        signature = hmac.new(self.key.encode(), b"".join(parts), "sha256").hexdigest()
        self.shell.send_multipart([DELIMITER, signature.encode(), *parts])
        return request

    def execute(self, code: str, *, silent: bool) -> str:
        options = {"user_expressions": {}, "allow_stdin": False, "stop_on_error": False}
        return self.send(
            "execute_request", {"code": code, "silent": silent, "store_history": not silent, **options}
        )

    def receive(self) -> Message | None:
        """Returns the next broadcast, if one is waiting. Replies say nothing more, and are discarded."""
        while self.shell.poll(0):
            self.shell.recv_multipart()
        if not self.iopub.poll(0):
            return None
        parts = self.iopub.recv_multipart()
        texts = [part.decode(errors="replace") for part in parts[parts.index(DELIMITER) + 2 :][:4]]
        header, parent, _, content = map(json.loads, texts)
        return Message(header["msg_type"], (parent or {}).get("msg_id", ""), content)

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            raise KernelDiedError(f"it exited with status {self.process.returncode}")

    def interrupt(self) -> None:
        self.signal_group(signal.SIGINT)
        # During a top-level `await`, ipykernel acts on the signal only once its event loop wakes.
        self.send("kernel_info_request", {})

    def kill(self) -> None:
        self.signal_group(signal.SIGKILL)
        self.process.wait()

    def signal_group(self, number: int) -> None:
        # A process that has become root cannot be signaled. The agent kills it when the supervisor exits.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)
