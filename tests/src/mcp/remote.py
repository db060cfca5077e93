"""A mock remote MCP server, a mock OAuth authorization server, and a person who logs in with a browser.

The tests of remote servers and the corpus use them. They need only the standard library.
"""

import base64
import hashlib
import json
import re
import secrets
import socket
import subprocess
import threading
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

STATELESS = "2026-07-28"
RESOURCE_METADATA = "/.well-known/oauth-protected-resource/mcp"
ISSUER_METADATA = "/.well-known/oauth-authorization-server"


class Request(BaseHTTPRequestHandler):
    """One HTTP request, with the means to answer it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def dispatch(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.route, self.query = urlsplit(self.path).path, dict(parse_qsl(urlsplit(self.path).query))
        site = self.server.site
        site.received.append(f"{self.requestline}\n{self.headers}{self.body}")
        site.routes.get(self.route, lambda request: request.reply(404))(self)

    do_GET = do_POST = do_DELETE = dispatch

    def reply(self, status, body="", **headers):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_head(status, **{"Content_Type": "application/json", **headers}, Content_Length=len(data))
        self.wfile.write(data)

    def send_head(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def start_stream(self):
        self.send_head(200, Content_Type="text/event-stream", Connection="close")

    def send_event(self, message, **fields):
        lines = [f"{name}: {value}" for name, value in fields.items()]
        data = json.dumps({"jsonrpc": "2.0", **message}) if message else ""
        self.wfile.write("\r\n".join([*lines, f"data: {data}", "", ""]).encode())

    def wait_until_closed(self):
        with suppress(OSError):
            self.connection.settimeout(120)
            self.connection.recv(1)

    def log_message(self, *_):
        pass


class Site:
    """A web server. `received` has the text of each request, and `routes` maps each path to its function.

    It listens on the loopback, unless it is given a `listener` and the `origin` that leads there.
    """

    def __init__(self, listener=None, origin=None):
        self.received, self.routes = [], {}
        self.http = ThreadingHTTPServer(None, Request, bind_and_activate=False)
        self.http.socket.close()
        self.http.socket = listener or socket.create_server(("127.0.0.1", 0), backlog=256)
        self.http.site, self.http.handle_error = self, lambda *_: None
        self.port = self.http.socket.getsockname()[1]
        self.origin = origin or f"http://localhost:{self.port}"
        threading.Thread(target=self.http.serve_forever, args=[0.02], daemon=True).start()

    def has_seen(self, text):
        return any(text in request for request in self.received)

    def close(self):
        self.http.shutdown()
        self.http.socket.close()


class Issuer(Site):
    """An authorization server that approves every login.

    It accepts each refresh token once. If it sees one again, it revokes all its tokens.
    """

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.lifetime, self.refreshes, self.logins = 3600, 0, []
        self.codes, self.access_tokens, self.refresh_tokens, self.spent = {}, {}, {}, set()
        self.before_refresh = lambda: None
        self.metadata = {
            "issuer": self.origin,
            "authorization_endpoint": f"{self.origin}/authorize",
            "token_endpoint": f"{self.origin}/token",
            "registration_endpoint": f"{self.origin}/register",
            "code_challenge_methods_supported": ["S256"],
            "authorization_response_iss_parameter_supported": True,
        }
        self.routes = {
            ISSUER_METADATA: lambda request: request.reply(200, self.metadata),
            "/register": self.register,
            "/authorize": self.authorize,
            "/token": self.issue_tokens,
        }

    def register(self, request):
        self.client = {"client_id": secrets.token_hex(8), "client_secret": secrets.token_hex(16)}
        request.reply(201, {**json.loads(request.body), **self.client})

    def authorize(self, request):
        code = secrets.token_hex(16)
        self.codes[code] = request.query
        self.logins.append(request.query)
        answer = urlencode({"code": code, "state": request.query["state"], "iss": self.origin})
        request.reply(302, Location=f"{request.query['redirect_uri']}?{answer}")

    def issue_tokens(self, request):
        form = dict(parse_qsl(request.body))
        if form["grant_type"] == "refresh_token":
            self.before_refresh()
            if form["refresh_token"] in self.spent:
                self.revoke()
            self.spent.add(form["refresh_token"])
            grant = self.refresh_tokens.pop(form["refresh_token"], None)
            self.refreshes += 1
        else:
            grant = self.codes.pop(form["code"])
            digest = hashlib.sha256(form["code_verifier"].encode()).digest()
            assert base64.urlsafe_b64encode(digest).decode().rstrip("=") == grant["code_challenge"]
        if not grant or form["resource"] != grant["resource"]:
            return request.reply(400, {"error": "invalid_grant"})
        access, refresh = f"access-{secrets.token_hex(16)}", f"refresh-{secrets.token_hex(16)}"
        self.access_tokens[access] = self.refresh_tokens[refresh] = grant
        tokens = {"access_token": access, "refresh_token": refresh, "expires_in": self.lifetime}
        request.reply(200, {"token_type": "Bearer", **tokens})

    def revoke(self):
        self.access_tokens.clear()
        self.refresh_tokens.clear()


class RemoteServer(Site):
    """An MCP server that speaks both the stateless revision and one with sessions.

    If it has an `issuer`, it needs a token from there with the scope `read`, and `write` for the tool of that
    name. A tool in `tools` returns its text, or None if it has answered the HTTP request itself.
    """

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.url, self.issuer, self.sessions, self.calls = f"{self.origin}/mcp", None, set(), []
        self.unknown_session_status, self.schemas = 404, {}
        self.on_get = lambda request: request.reply(405)
        self.tools = {
            "echo": lambda request: request.arguments.get("text", "echo"),
            "write": lambda _: "written",
            "headers": lambda request: str(request.headers),
        }
        self.routes = {"/mcp": self.serve, RESOURCE_METADATA: self.describe}

    def describe(self, request):
        request.reply(200, {"resource": self.url, "authorization_servers": [self.issuer.origin]})

    def serve(self, request):
        request.message = message = json.loads(request.body or "{}")
        method, params = message.get("method"), message.get("params", {})
        session = request.headers["Mcp-Session-Id"]
        if not self.is_authorized(request, {"write"} if params.get("name") == "write" else {"read"}):
            return
        if method == "initialize":
            self.sessions.add(session := secrets.token_hex(8))
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
            return request.reply(200, answer(request, result), Mcp_Session_Id=session)
        if request.headers["MCP-Protocol-Version"] != STATELESS and session not in self.sessions:
            error = {"code": -32000, "message": "no such session"}
            request.reply(self.unknown_session_status, {"jsonrpc": "2.0", "id": None, "error": error})
        elif request.command == "GET":
            self.on_get(request)
        elif request.command == "DELETE":
            self.sessions.remove(session)
            request.reply(200)
        elif method is None or "id" not in message:
            request.reply(202)
        elif method == "tools/call":
            request.arguments = params.get("arguments", {})
            self.calls.append(params["name"])
            if (text := self.tools[params["name"]](request)) is not None:
                request.reply(200, answer(request, tool_result(text)))
        else:
            tools = [{"name": name, "inputSchema": self.schemas.get(name, {})} for name in self.tools]
            greeting = {"supportedVersions": [STATELESS], "capabilities": {"tools": {}}}
            results = {"tools/list": {"tools": tools}, "server/discover": greeting}
            request.reply(200, answer(request, results.get(method, {})))

    def is_authorized(self, request, scopes):
        if not self.issuer:
            return True
        grant = self.issuer.access_tokens.get(request.headers.get("Authorization", "")[len("Bearer ") :])
        challenge = f'Bearer resource_metadata="{self.origin}{RESOURCE_METADATA}"'
        if not grant or grant["resource"] != self.url:
            request.reply(401, WWW_Authenticate=f'{challenge}, scope="read"')
        elif not scopes <= set(grant.get("scope", "").split()):
            challenge += f', error="insufficient_scope", scope="{" ".join(scopes)}"'
            request.reply(403, WWW_Authenticate=challenge)
        else:
            return True
        return False


def answer(request, result):
    return {"jsonrpc": "2.0", "id": request.message["id"], "result": result}


def tool_result(text):
    return {"content": [{"type": "text", "text": text}]}


def visit(page, _login=None, context=None):
    """Opens a page as a browser does, and follows its redirects."""
    handlers = [urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)]
    return urllib.request.build_opener(*handlers).open(page).read()


def log_in(command, browser=visit, **options):
    """Runs an `mcp login` command, and calls `browser` with the page that it prints and with its process."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes, **options) as login:
        try:
            printed = ""
            for line in login.stdout:
                printed += line
                if page := re.fullmatch(r"  (http\S+)\n", line):
                    browser(page[1], login)
            return subprocess.CompletedProcess(command, login.wait(), printed, login.stderr.read())
        finally:
            login.kill()
