"""Adds mirrors and scripted failures to the mock registry of `image_builder`, for `registries.rs`.

Ports 5003 and 5004 are mirrors that ask for a password. The file `faults` lists answers, each of which
replaces the answer to one matching request. Each request is logged in the file `details`.
"""

import json
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from image_builder import BLOBS, Handler

LOCK = threading.Lock()
serve_normally = Handler.do_GET


def take_fault(request):
    faults = json.loads(Path("faults").read_text())
    fault = next((fault for fault in faults if fault["at"] in request), None)
    if fault:
        faults.remove(fault)
        Path("faults").write_text(json.dumps(faults))
    return fault


def do_get(self):
    port = self.server.server_port
    request = f"{port}{self.path}"
    with LOCK, open("details", "a") as log:
        print(
            json.dumps({"at": request, "time": time.monotonic(), "login": self.headers["Authorization"]}),
            file=log,
        )
        fault = take_fault(request)
    name = urlsplit(self.path).path.rsplit("/", 1)[-1]
    if fault:
        self.answer(fault["status"], b"", *fault.get("headers", {}).items())
    elif port == 5001 and "manifest" in self.headers.get("Accept", ""):
        self.answer(406, b"")
    elif port < 5003:
        serve_normally(self)
    elif not self.headers["Authorization"]:
        self.answer(401, b"", ("WWW-Authenticate", 'Basic realm="mirror"'))
    else:
        self.answer(200, BLOBS[self.server.tag["digest"] if name == "latest" else name])


def install(tag):
    """Starts the mirrors, which serve `tag` under every name, and returns it."""
    Handler.do_GET = do_get
    for port in 5003, 5004:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        server.tag = tag
        threading.Thread(target=server.serve_forever, daemon=True).start()
    return tag
