"""A mock authorization server for the gateway. It grants Alice whatever a client requests."""

import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class MockIssuer(ThreadingHTTPServer):
    """`metadata` and `keys` can be changed. `requests` has each path, and `logins` each login's query.

    With `tls`, which is the folder of an `Authority`, it serves https.
    """

    def __init__(self, key, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls / "server.pem", tls / "server.key")
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/realm"
        self.key, self.keys, self.requests, self.logins = key, [key.jwk], [], []
        self.metadata = {
            "issuer": self.url,
            "jwks_uri": f"{self.url}/keys",
            **{
                f"{name}_endpoint": f"{self.url}/{name}"
                for name in ("authorization", "token", "registration")
            },
            "response_types_supported": ["code"],
            "code_challenge_methods_supported": ["S256"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["ES256"],
        }
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer, url = self.server, urlsplit(self.path)
        issuer.requests.append(url.path)
        if url.path == "/realm/authorization":
            issuer.logins.append(login := dict(parse_qsl(url.query)))
            return self.reply({"code": str(len(issuer.logins) - 1), "state": login.get("state")})
        documents = {
            "/realm/.well-known/openid-configuration": issuer.metadata,
            "/realm/keys": {"keys": issuer.keys},
        }
        self.reply(documents.get(url.path))

    def do_POST(self):
        issuer, body = self.server, self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/realm/registration":
            return self.reply({**json.loads(body), "client_id": "client"})
        login = issuer.logins[int(dict(parse_qsl(body))["code"])]
        claims = {"iss": issuer.url, "aud": login["resource"], "sub": "alice", "scope": login["scope"]}
        token = issuer.key.sign({**claims, "exp": int(time.time()) + 3600})
        self.reply({"access_token": token, "token_type": "Bearer", "scope": login["scope"]})

    def reply(self, document):
        body = json.dumps(document).encode()
        self.send_response(200 if document else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
