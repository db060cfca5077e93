"""Tests the gateway as an OAuth resource server: tokens, scopes and the issuer's keys."""

import json
import subprocess
import time
from contextlib import ExitStack, closing

import jwt
import pytest

from authority import Authority
from gateway_issuer import MockIssuer
from gateway_process import ISSUER, SigningKey, challenge_of, error_of, wait_call
from harness import SANDBOXD, eventually

LISTEN = ("subscriptions/listen", {"notifications": {"toolsListChanged": True}})


def call(tool):
    return "tools/call", {"name": tool, "arguments": {}}


def status_of(client):
    """Sends a request that starts no server. It gets 405 if its token is accepted."""
    return client.delete().status_code


@pytest.mark.parametrize("path", ["/mcp/both", "/mcp/unknown", "/sandbox"])
def test_a_request_without_a_token_is_told_where_to_get_one(gateway, path):
    scope = path.strip("/").replace("/", ":") + ":connect"
    for method in "POST", "GET", "DELETE":
        response = gateway.http.request(method, f"{gateway.url}{path}?access_token={gateway.token(path)}")
        assert (response.status_code, response.headers["Connection"]) == (401, "close")
    metadata_url = f"{gateway.url}/.well-known/oauth-protected-resource{path}"
    assert challenge_of(response) == {"scope": scope, "resource_metadata": metadata_url}
    assert gateway.http.get(metadata_url).json() == {
        "resource": gateway.url + path,
        "authorization_servers": [ISSUER],
        "scopes_supported": [scope],
        "bearer_methods_supported": ["header"],
    }


def test_the_first_login_can_request_everything(start_gateway):
    gateway = start_gateway("--initial-scope=all")
    assert challenge_of(gateway.http.post(f"{gateway.url}/mcp/both"))["scope"] == "mcp:both"


def test_a_token_with_any_flaw_is_refused_and_starts_nothing(gateway, gateway_daemon, user):
    claims = jwt.decode(gateway.token("/mcp/both", sub=user), options={"verify_signature": False})
    flawed = [
        ("another audience", {"aud": f"{gateway.url}/mcp/handshake"}),
        ("another audience", {"aud": gateway.url}),
        ("another issuer", {"iss": "https://other.example.com"}),
        ("has expired", {"exp": int(time.time()) - 1}),
        ("not valid yet", {"nbf": int(time.time()) + 600}),
        ("no signature", {"key": SigningKey("first")}),
        ("no signature", {"token": jwt.encode(claims, gateway.key.jwk["x"], "HS256")}),
        ("not a signed JWT", {"token": jwt.encode(claims, None, "none")}),
        ('"sub"', {"sub": ""}),
        *[(f'"{name}"', {name: None}) for name in ("aud", "exp", "iss", "sub")],
    ]
    runs = gateway_daemon.run_ids()
    for why, options in flawed:
        response = gateway.client(**{"sub": user, **options}).post("tools/list")
        assert (response.status_code, challenge_of(response)["error"]) == (401, "invalid_token"), why
        assert why in response.json()["error"]["message"]
    assert set(gateway_daemon.run_ids()) <= set(runs)
    assert gateway.client(sub=user, aud=["other", f"{gateway.url}/mcp/both"]).call("echo") == "{}"


def test_a_session_id_is_no_substitute_for_its_owners_token(gateway, user):
    alice = gateway.client(sub=user).initialize()
    session = {"Mcp-Session-Id": alice.headers["Mcp-Session-Id"]}
    assert alice.post("ping", headers={"Authorization": None}).status_code == 401
    for other in gateway.client(sub="bob"), gateway.client("/mcp/handshake", sub=user):
        other.is_stateless = False
        other.headers.update(session)
        assert other.post("ping").status_code == other.delete().status_code == 404
        assert gateway.http.get(other.url, headers=other.headers).status_code == 404
    assert gateway.client(sub=user, scope="mcp:other").delete().status_code == 403
    assert alice.result("ping") == {}


@pytest.mark.parametrize("has_session", [False, True])
def test_each_tool_has_its_own_scope(gateway, user, has_session):
    client = gateway.client(sub=user, scope="openid mcp:both:tools:echo mcp:both:tools:received")
    if has_session:
        client.initialize()
    assert client.call("echo") == "{}"
    response = client.post(*call("run_id"), request_id="mine")
    assert (response.status_code, response.json()["id"]) == (403, "mine")
    assert challenge_of(response) == {
        "error": "insufficient_scope",
        "scope": "mcp:both:tools:run_id mcp:both:tools:echo mcp:both:tools:received",
        "resource_metadata": f"{gateway.url}/.well-known/oauth-protected-resource/mcp/both",
    }
    assert "run_id" not in json.dumps(client.received())


def test_a_scope_allows_what_is_below_it_and_nothing_else(gateway, user):
    requests = {
        "connect": ("tools/list",),
        "tools:echo": call("echo"),
        "tools:odd%20%22name%22": call('odd "name"'),
        "tools": ("tasks/list",),
        "prompts": ("prompts/get", {"name": "test_simple_prompt"}),
        "resources": ("resources/read", {"uri": "test://static-text"}),
    }
    tools = {"tools", "tools:echo", "tools:odd%20%22name%22"}
    allowed = {
        "mcp:both": set(requests),
        "mcp:both:tools": {"connect", *tools},
        "mcp:both:tools:ech mcp:both:tool": {"connect"},
        "mcp mcp:bot mcp:both2 sandbox MCP:BOTH": set(),
        **{f"mcp:both:{name}": {"connect", name} for name in requests if name != "tools"},
    }
    for scope, expected in allowed.items():
        for name, request in requests.items():
            response = gateway.client(sub=user, scope=None, scp=scope.split()).post(*request)
            assert (response.status_code != 403) == (name in expected), (scope, name)
            if name not in expected:
                assert challenge_of(response)["scope"].split()[0] == f"mcp:both:{name}"


def test_no_other_spelling_or_method_avoids_a_scope(gateway, user):
    client = gateway.client(sub=user, scope="mcp:both:tools:echo").initialize()
    for needed, request in [
        ("mcp:both", ("Resources/Read", {"uri": "test://static-text"})),
        ("mcp:both", ("notifications/with_an_id",)),
        ("mcp:both:resources", ("resources/subscribe", {"uri": "test://static-text"})),
        ("mcp:both:resources", ("subscriptions/listen", {"notifications": {"resourceSubscriptions": ["a"]}})),
        ("mcp:both:resources", ("subscriptions/listen", {"notifications": {"ResourceSubscriptions": ["a"]}})),
        ("mcp:both:prompts", ("completion/complete", {"ref": {"type": "ref/prompt"}})),
        ("mcp:both:tools:echo%3Ax", call("echo:x")),
    ]:
        assert challenge_of(client.post(*request))["scope"].split()[0] == needed
    assert error_of(client.post("tools/call", {"name": "echo", "Name": "run_id"})) == (400, -32602)
    twice = '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"run_id","name":"echo"}}'
    headers = {**client.headers, "Content-Type": "application/json"}
    assert error_of(gateway.http.post(client.url, content=twice, headers=headers)) == (400, -32600)


def test_the_token_reaches_neither_the_server_nor_a_log(gateway, gateway_daemon, user):
    client = gateway.client(sub=user)
    signature = client.headers["Authorization"].rsplit(".", 1)[1]
    seen = client.call("received")
    assert "tools/call" in seen and user in gateway.log()
    assert signature not in seen + gateway.log() + gateway_daemon.log()


def test_at_a_tokens_expiry_its_streams_end_and_its_open_call_continues(gateway, user):
    lasting, session = gateway.client(sub=user), gateway.client(sub=user).initialize()
    lasting.call("echo")
    with ExitStack() as stack:
        # On a slow machine, a token can expire before all three are open. A longer one is then tried.
        for seconds in 2, 8, 32, 128:
            client = gateway.client(sub=user, exp=int(time.time()) + seconds)
            session.headers["Authorization"] = client.headers["Authorization"]
            try:
                standalone = stack.enter_context(session.stream())
                notifications = stack.enter_context(client.stream(*LISTEN))
                messages = stack.enter_context(client.stream(*wait_call(work="kept")))
                break
            except AssertionError as error:
                assert "has expired" in str(error)
                stack.close()
        assert "the token has expired" in list(notifications)[-1]["error"]["message"]
        assert list(standalone) == []
        eventually(lambda: client.post("tools/list").status_code == 401)
        lasting.call("release")
        assert "kept" in list(messages)[-1]["result"]["content"][0]["text"]
    listen_id = [it["id"] for it in lasting.received() if it["method"] == LISTEN[0]][-1]
    eventually(lambda: listen_id in lasting.cancellations())
    session.headers["Authorization"] = lasting.headers["Authorization"]
    assert session.result("ping") == {}


def test_changes_to_the_key_file_apply_without_a_restart(start_gateway):
    gateway, second = start_gateway(), SigningKey("second")
    old, new = gateway.client(), gateway.client(key=second)
    assert (status_of(old), status_of(new)) == (405, 401)
    gateway.trust(second)
    eventually(lambda: (status_of(old), status_of(new)) == (401, 405))
    gateway.trust()
    eventually(lambda: status_of(new) == 503)


def test_the_keys_come_from_the_issuers_metadata_and_can_rotate(start_gateway, folder):
    first, second = SigningKey("first"), SigningKey("second")
    Authority(folder, ["127.0.0.1"])
    (folder / "ca.pem").chmod(0o644)
    with closing(MockIssuer(first, tls=folder)) as issuer:
        with pytest.raises(ChildProcessError, match="certificate"):
            start_gateway(issuer=issuer.url)
        gateway = start_gateway(issuer=issuer.url, env={"SSL_CERT_FILE": str(folder / "ca.pem")})
        assert status_of(gateway.client(key=first)) == 405
        issuer.keys[:] = [second.jwk]
        started = time.monotonic()
        assert status_of(gateway.client(key=second)) == 405
        assert {status_of(gateway.client(key=first)) for _ in range(20)} == {401}
        assert issuer.requests.count("/realm/keys") <= 2 + (time.monotonic() - started) // 5
    assert status_of(gateway.client(key=first)) == 401
    assert status_of(gateway.client(key=second)) == 405


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"issuer": ISSUER}, "it is for the issuer"),
        ({"jwks_uri": "http://keys.example.com/"}, "no https URL"),
    ],
)
def test_metadata_that_cannot_be_trusted_stops_the_start(start_gateway, change, error):
    with closing(MockIssuer(SigningKey("first"))) as issuer, pytest.raises(ChildProcessError, match=error):
        issuer.metadata.update(change)
        start_gateway(issuer=issuer.url)


def test_without_an_issuer_only_the_tokens_of_the_gateways_own_user_work(start_gateway):
    gateway, other = start_gateway(issuer=None), start_gateway(issuer=None)
    url = f"{gateway.url}/mcp/both"

    def client(source, *options):
        return gateway.client(token=source.cli("mcp", "token", url, *options).stdout.strip())

    assert client(gateway).call("echo", a=1) == '{"a": 1}'
    assert client(gateway, "--scope=mcp:both:tools:run_id").post(*call("echo")).status_code == 403
    refused = client(other).post("tools/list")
    assert refused.status_code == 401 and f"sandboxd mcp token {url}" in refused.text
    assert "end in /mcp/NAME" in gateway.cli("mcp", "token", gateway.url).stderr
    assert "start with mcp:both:" in gateway.cli("mcp", "token", url, "--scope=echo").stderr

    key_file = gateway.folder / ".local/state/sandboxd/mcp-gateway-key"
    assert key_file.stat().st_mode & 0o777 == 0o600
    key_file.chmod(0o644)
    assert "chmod" in gateway.cli("mcp", "token", url).stderr


def test_the_gateway_does_not_run_as_root(gateway_daemon):
    command = [SANDBOXD, "mcp", "gateway", "--listen=127.0.0.1:0"]
    outcome = subprocess.run(command, env=gateway_daemon.env, capture_output=True, text=True, timeout=60)
    assert outcome.returncode != 0 and "does not run as root" in outcome.stderr
