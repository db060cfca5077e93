"""A mirror of npm and Python packages on loopback, with what `stock/download.py` has downloaded."""

import json
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from harness import CHECKOUT

PACKAGES = CHECKOUT / "target/mcp-mirror"


@contextmanager
def serve(server_class, address, pages):
    """Serves `pages`, which maps a path to a content type and a body, and yields the port."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            content_type, body = pages.get(unquote(self.path), ("text/plain", b""))
            self.send_response(200 if body else 404)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    class Server(server_class):
        request_queue_size = 128

    with Server(address, Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def npm_pages(base):
    pages, indexes = {}, {}
    for path in (PACKAGES / "npm").iterdir():
        with tarfile.open(path) as archive:
            member = next(member for member in archive if member.name.partition("/")[2] == "package.json")
            package = json.load(archive.extractfile(member))
        pages[f"/files/{path.name}"] = "application/octet-stream", path.read_bytes()
        index = indexes.setdefault(package["name"], {"name": package["name"], "versions": {}})
        index["versions"][package["version"]] = {**package, "dist": {"tarball": f"{base}/files/{path.name}"}}
    for name, index in indexes.items():
        pages[f"/npm/{name}"] = "application/json", json.dumps(index).encode()
    return pages


def python_pages():
    pages = {}
    for path in (PACKAGES / "python").iterdir():
        pages[f"/files/{path.name}"] = "application/octet-stream", path.read_bytes()
        index = f"/simple/{path.name.partition('-')[0].replace('_', '-').lower()}/"
        link = f'<a href="/files/{path.name}">{path.name}</a>'.encode()
        pages[index] = "text/html", pages.get(index, ("", b""))[1] + link
    return pages


@contextmanager
def mirror():
    """Serves the packages, and yields the config with which a daemon installs from them."""
    pages = python_pages()
    with serve(ThreadingHTTPServer, ("127.0.0.1", 0), pages) as port:
        base = f"http://localhost:{port}"
        pages.update(npm_pages(base))
        variables = f"npm_config_registry = '{base}/npm/', UV_DEFAULT_INDEX = '{base}/simple'"
        yield f"mcp_install.env = {{ {variables} }}\n"
