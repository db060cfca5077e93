"""Tests logins to a remote server: who gets tokens, where they go, and how they are renewed."""

import json
import shutil
import subprocess
import threading
import time
import urllib.error
from urllib.parse import parse_qsl, urlsplit

import pytest

from filter_harness import APPROVER_CONFIG, decide
from harness import SANDBOXD, eventually
from remote_fixtures import Remotes, give_to_nobody, outcome, reason, remote
from stdio_client import META, text

NOBODY = 65534


@pytest.fixture
def issuer(site):
    return site(remote.Issuer)


@pytest.fixture
def server(site, issuer):
    server = site(remote.RemoteServer)
    server.issuer = issuer
    return server


@pytest.fixture
def name(remotes, server, issuer):
    return remotes.add(server.url, ports=[issuer.port])


@pytest.fixture
def logged_in(remotes, connect, name):
    """An initialized client whose caller has logged in."""
    assert (login := remotes.log_in(name)).returncode == 0, login.stderr
    client = connect(remotes.daemon, "mcp", "run", name)
    client.initialize()
    return client


def stored_logins(daemon, name):
    return list(daemon.folder.glob(f"state/mcp/{name}/logins/*/*/*.json"))


def test_a_session_says_what_to_run_and_works_after_the_login(remotes, connect, name, server, issuer):
    client = connect(remotes.daemon, "mcp", "run", name)
    assert remotes.listing(name)["login"] is None
    refusal = client.request("initialize", {"protocolVersion": "2025-11-25"})
    assert (reason(refusal), f"`sandboxd mcp login {name}`" in refusal["error"]["message"]) == (
        "LOGIN_REQUIRED",
        True,
    )
    assert remotes.listing(name)["login"] == "required"
    assert f"sandboxd mcp login {name}" in remotes.daemon.cli("mcp", "pin", name, check=False).stderr

    login = remotes.log_in(name)
    assert (login.returncode, issuer.origin in login.stdout) == (0, True), login.stderr
    assert [(asked["scope"], asked["resource"]) for asked in issuer.logins] == [("read", server.url)]
    client.initialize()
    assert "Bearer ***" in text(client.call("headers"))
    assert remotes.listing(name)["login"] == "logged_in"
    assert remotes.audit("login_mcp_server")[-1]["detail"] == {"issuer": issuer.origin, "scopes": ["read"]}

    [file] = stored_logins(remotes.daemon, name)
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    others = [path for path in remotes.daemon.folder.rglob("*") if path.is_file() and path != file]
    shown = (login.stdout + login.stderr + client.stderr()).encode() + b"".join(
        map(type(file).read_bytes, others)
    )
    for secret in [*issuer.access_tokens, *issuer.refresh_tokens, issuer.client["client_secret"]]:
        assert secret in file.read_text() and secret.encode() not in shown
    assert not server.has_seen("refresh-")

    assert "Logged out" in remotes.daemon.cli("mcp", "logout", name).stdout
    assert stored_logins(remotes.daemon, name) == []
    assert reason(client.call("echo")) == "LOGIN_REQUIRED"


def test_a_step_up_keeps_the_scopes_and_the_same_key_then_makes_the_call(
    remotes, logged_in, name, server, issuer
):
    key = {"sandboxd/idempotency-key": "step-up"}
    refusal = logged_in.call("write", _meta=key)
    assert (reason(refusal), refusal["_meta"]["sandboxd/scopes"]) == ("SCOPE_REQUIRED", "write")
    assert f"`sandboxd mcp login {name}`" in text(refusal)
    assert (outcome(logged_in.call("echo")), remotes.listing(name)["login"]) == ("echo", "needs_scopes")
    assert len(issuer.logins) == 1

    login = remotes.log_in(name, "--scope", "extra")
    assert "New scopes:            extra write" in login.stdout
    assert issuer.logins[-1]["scope"] == "extra read write"
    assert [outcome(logged_in.call("write", _meta=key)) for _ in range(2)] == ["written"] * 2
    assert server.calls == ["echo", "write"]


def test_an_approval_survives_a_step_up_and_serves_one_call(start_daemon, connect, server, issuer, folder):
    (policy := folder / "policy.cedar").write_text(
        'permit (principal, action, resource);\n@id("calls") @ask("Is this call right?")\n'
        'forbid (principal, action == Action::"call_tool", resource);'
    )
    own = Remotes(start_daemon(f"{APPROVER_CONFIG}policy.file = '{policy}'"))
    assert own.log_in(name := own.add(server.url, ports=[issuer.port])).returncode == 0
    client = connect(own.daemon, "mcp", "run", name)
    client.initialize()
    decide(own.daemon, client.call("write"))
    assert reason(client.call("write")) == "SCOPE_REQUIRED"
    assert own.log_in(name).returncode == 0
    assert [outcome(client.call("write")) for _ in range(2)] == ["written", "APPROVAL_REQUIRED"]
    assert server.calls == ["write"]


def test_a_login_belongs_to_one_caller_and_subject(start_daemon, connect, server, issuer, folder):
    own = Remotes(start_daemon(f"socket_group = {NOBODY}"))
    name, closed = own.add(server.url, ports=[issuer.port]), own.add(server.url, "callers = ['root']")
    assert own.log_in(name, "--subject", "it's me").returncode == 0
    assert reason(connect(own.daemon, "mcp", "run", name).call("echo", _meta=META)) == "LOGIN_REQUIRED"
    assert "were not logged in" in own.daemon.cli("mcp", "logout", name).stdout
    assert own.log_in(name).returncode == 0

    def as_nobody(*arguments, input=""):
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        options = {"env": own.daemon.env, "input": input, "capture_output": True, "text": True, **user}
        return subprocess.run([folder / "sandboxd", "mcp", *arguments], **options)

    shutil.copy(SANDBOXD, folder / "sandboxd")
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "echo", "_meta": META}}
    assert reason(json.loads(as_nobody("run", name, input=json.dumps(call)).stdout)) == "LOGIN_REQUIRED"
    assert "were not logged in" in as_nobody("logout", name).stdout
    assert "`callers`" in as_nobody("login", closed).stderr
    assert outcome(connect(own.daemon, "mcp", "run", name).call("echo", _meta=META)) == "echo"
    assert "Logged out" in own.daemon.cli("mcp", "logout", "--subject", "it's me", name).stdout


def test_an_entry_that_is_pointed_elsewhere_gets_no_token(remotes, connect, logged_in, name, server, site):
    other = site(remote.RemoteServer)
    remotes.replace(server.url, other.url)
    assert "Bearer" not in text(connect(remotes.daemon, "mcp", "run", name).call("headers", _meta=META))


def test_an_entry_that_is_removed_and_added_again_gets_no_token(start_daemon, connect, server, issuer):
    own = Remotes(start_daemon())
    name = own.add(server.url, ports=[issuer.port])
    config = own.config.read_text()
    assert [own.log_in(name, *flags).returncode for flags in ([], ["--subject", "ann"])] == [0, 0]
    assert len(stored_logins(own.daemon, name)) == 2
    own.daemon.cli("mcp", "rm", name)
    assert stored_logins(own.daemon, name) == []
    own.replace(own.config.read_text(), config)
    assert reason(connect(own.daemon, "mcp", "run", name).call("echo", _meta=META)) == "LOGIN_REQUIRED"


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2"])
def test_a_token_is_not_sent_to_a_port_that_another_user_has_taken(remotes, connect, server, issuer, host):
    server.origin, server.url = (url.replace("localhost", host) for url in (server.origin, server.url))
    name = remotes.add(server.url, ports=[issuer.port])
    assert remotes.log_in(name).returncode == 0
    give_to_nobody(server)
    client = connect(remotes.daemon, "mcp", "run", name)
    assert "belongs to another user" in text(client.call("echo", _meta=META))
    assert not server.has_seen("access-")
    assert remotes.log_in(name).returncode == 0
    assert outcome(client.call("echo", _meta=META)) == "echo"


def test_many_sessions_share_one_refresh(remotes, connect, logged_in, name, issuer):
    clients = [connect(remotes.daemon, "mcp", "run", name) for _ in range(3)]
    assert [outcome(client.call("echo", _meta=META)) for client in clients] == ["echo"] * 3
    for refreshes in (1, 2):
        issuer.access_tokens.clear()
        params = {"name": "echo", "_meta": META}
        calls = [(client, client.start("tools/call", params)) for client in clients for _ in range(4)]
        assert [outcome(client.response(call)["result"]) for client, call in calls] == ["echo"] * 12
        assert issuer.refreshes == refreshes


def test_a_token_is_renewed_before_it_expires_and_is_on_disk_before_it_is_used(
    remotes, connect, name, server, issuer
):
    issuer.lifetime = 1
    assert remotes.log_in(name).returncode == 0
    [file] = stored_logins(remotes.daemon, name)
    server.tools["echo"] = lambda _: json.loads(file.read_text())["grant"]["refresh_token"][-12:]
    client = connect(remotes.daemon, "mcp", "run", name)
    first = next(iter(issuer.refresh_tokens))
    stored = eventually(lambda: (end := text(client.call("echo", _meta=META))) not in first and end)
    assert [token[-12:] for token in issuer.refresh_tokens] == [stored]


def test_a_rotated_token_survives_the_end_of_its_session_and_a_crash(start_daemon, connect, server, issuer):
    own = Remotes(start_daemon())
    assert own.log_in(name := own.add(server.url, ports=[issuer.port])).returncode == 0
    [file], started, has_left = stored_logins(own.daemon, name), threading.Event(), threading.Event()
    issuer.before_refresh = lambda: (started.set(), has_left.wait(60))
    issuer.access_tokens.clear()
    client = connect(own.daemon, "mcp", "run", name)
    client.start("ping", {"_meta": META})
    assert started.wait(60)
    client.process.kill()
    client.process.wait()
    has_left.set()
    eventually(lambda: any(token in file.read_text() for token in list(issuer.access_tokens)))
    own.daemon.restart()
    issuer.access_tokens.clear()
    assert outcome(connect(own.daemon, "mcp", "run", name).call("echo", _meta=META)) == "echo"
    assert issuer.refreshes == 2


def test_a_daemon_that_stops_first_stores_the_rotated_token(start_daemon, connect, server, issuer):
    own = Remotes(start_daemon())
    assert own.log_in(name := own.add(server.url, ports=[issuer.port])).returncode == 0
    started, may_answer = threading.Event(), threading.Event()
    issuer.before_refresh = lambda: (started.set(), may_answer.wait(60))
    issuer.access_tokens.clear()
    connect(own.daemon, "mcp", "run", name).start("ping", {"_meta": META})
    assert started.wait(60)
    own.daemon.process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        own.daemon.process.wait(1)
    may_answer.set()
    assert own.daemon.process.wait(60) == 0
    own.daemon.start()
    assert outcome(connect(own.daemon, "mcp", "run", name).call("echo", _meta=META)) == "echo"
    assert issuer.refreshes == 1


def test_a_write_that_a_crash_interrupted_is_finished_if_it_is_whole(remotes, logged_in, name, issuer):
    [file] = stored_logins(remotes.daemon, name)
    before = file.read_text()
    file.with_suffix(".new").write_text(before[:-1])
    issuer.access_tokens.clear()
    assert outcome(logged_in.call("echo")) == "echo"
    # This is what a daemon leaves if it dies while it waits for the disk.
    file.rename(file.with_suffix(".new"))
    file.write_text(before)
    assert (outcome(logged_in.call("echo")), issuer.refreshes) == ("echo", 1)
    assert list(file.parent.iterdir()) == [file]


def test_a_token_that_may_be_spent_is_not_sent_again_while_the_login_works(remotes, connect, name, issuer):
    def lose_the_answer(request):
        request.reply = lambda *_: request.connection.shutdown(2)
        issuer.issue_tokens(request)

    def call_when_the_token_has(seconds_left):
        login, now = json.loads(file.read_text()), int(time.time())
        login["grant"]["validity"] = [now - 3600, now + seconds_left]
        file.write_text(json.dumps(login))
        return outcome(client.call("echo", _meta=META))

    assert remotes.log_in(name).returncode == 0
    [file], client = stored_logins(remotes.daemon, name), connect(remotes.daemon, "mcp", "run", name)
    issuer.routes["/token"] = lose_the_answer
    assert ([call_when_the_token_has(60) for _ in range(2)], issuer.refreshes) == (["echo"] * 2, 1)
    issuer.routes["/token"] = issuer.issue_tokens
    assert (call_when_the_token_has(0), issuer.refreshes) == ("LOGIN_REQUIRED", 2)


def test_an_answer_to_the_server_is_sent_again_with_a_renewed_token(logged_in, server, issuer):
    def ask(request):
        issuer.access_tokens.clear()
        request.start_stream()
        request.send_event({"id": 7, "method": "elicitation/create", "params": {}})
        eventually(lambda: sum('"decline"' in received for received in server.received) == 2)
        request.send_event(remote.answer(request, remote.tool_result("asked")))

    server.tools["echo"] = ask
    call = logged_in.start("tools/call", {"name": "echo"})
    assert logged_in.receive()["method"] == "elicitation/create"
    logged_in.send({"id": 7, "result": {"action": "decline"}})
    assert (text(logged_in.response(call)["result"]), issuer.refreshes) == ("asked", 1)


def test_an_issuer_that_is_down_costs_no_login_and_one_that_refuses_does(remotes, logged_in, name, issuer):
    assert outcome(logged_in.call("echo")) == "echo"
    issuer.access_tokens.clear()
    issuer.routes["/token"] = lambda request: request.reply(503, "down")
    assert "could not be renewed" in text(logged_in.call("echo"))
    issuer.routes["/token"] = issuer.issue_tokens
    assert outcome(logged_in.call("echo")) == "echo"
    issuer.revoke()
    assert [outcome(logged_in.call("echo")) for _ in range(2)] == ["LOGIN_REQUIRED"] * 2
    assert (issuer.refreshes, remotes.listing(name)["login"]) == (2, "required")
    assert remotes.log_in(name).returncode == 0
    assert outcome(logged_in.call("echo")) == "echo"


def test_another_issuer_needs_explicit_acceptance(remotes, server, issuer, site):
    other = site(remote.Issuer)
    name = remotes.add(server.url, ports=[issuer.port, other.port])
    assert remotes.log_in(name, "--scope", "write").returncode == 0
    server.issuer = other
    for flags in [], ["--accept-issuer", issuer.origin]:
        assert f"--accept-issuer='{other.origin}'" in remotes.log_in(name, *flags).stderr
    assert not other.has_seen("POST")
    assert remotes.log_in(name, "--accept-issuer", other.origin).returncode == 0
    assert other.logins[0]["scope"] == "read" and not other.has_seen(issuer.client["client_id"])


def test_a_registered_client_goes_only_to_its_issuer(remotes, connect, server, issuer, site):
    other, value = site(remote.Issuer), "client-secret-0123456789"
    secret = remotes.add_secret(value, [f"localhost:{issuer.port}"])
    keys = f"secrets = ['{secret}']\noauth = {{ client_id = 'mine', client_secret = '{secret}' }}"
    name = remotes.add(server.url, keys, ports=[issuer.port, other.port])
    issuer.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post"]
    server.issuer = other
    for token_endpoint in other.metadata["token_endpoint"], issuer.metadata["token_endpoint"]:
        other.metadata["token_endpoint"] = token_endpoint
        assert f"may not be sent to localhost:{other.port}" in remotes.log_in(name).stderr
    server.issuer = issuer
    assert remotes.log_in(name).returncode == 0
    issuer.access_tokens.clear()
    assert outcome(connect(remotes.daemon, "mcp", "run", name).call("echo", _meta=META)) == "echo"
    assert sum(f"client_secret={value}" in request for request in issuer.received) == 2
    assert value not in stored_logins(remotes.daemon, name)[0].read_text()
    server.issuer = other
    assert "must set oauth.issuer" in remotes.log_in(name, "--accept-issuer", other.origin).stderr
    assert not other.has_seen("mine")


def test_a_pasted_address_finishes_the_login_and_a_stray_request_does_not(remotes, name, issuer):
    def browse_elsewhere(page, login):
        query = dict(parse_qsl(urlsplit(page).query))
        with pytest.raises(urllib.error.HTTPError, match="404"):
            remote.visit(f"{query['redirect_uri']}?code=forged&state=guess")
        issuer.codes["pasted"] = query
        login.stdin.write(
            f"nonsense\n {query['redirect_uri']}?code=pasted&state={query['state']}&iss={issuer.origin}\r\n"
        )
        login.stdin.flush()

    login = remotes.log_in(name, "--redirect-uri", "http://localhost:0/back", browser=browse_elsewhere)
    assert (login.returncode, "paste the whole address" in login.stderr) == (0, True), login.stderr


def test_a_denied_login_keeps_the_earlier_one(remotes, logged_in, name, issuer):
    def deny(page, _):
        query = dict(parse_qsl(urlsplit(page).query))
        error = "error=access_denied&error_description=no%1B[2J"
        remote.visit(f"{query['redirect_uri']}?{error}&state={query['state']}&iss={issuer.origin}")

    login = remotes.log_in(name, browser=deny)
    assert login.returncode != 0 and "access_denied: no" in login.stderr and "\x1b" not in login.stderr
    assert outcome(logged_in.call("echo")) == "echo"


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"authorization_endpoint": "javascript:alert(1)"}, "not a plain https URL"),
        ({"authorization_endpoint": "http://example.com@localhost/"}, "not a plain https URL"),
        ({"code_challenge_methods_supported": None}, "PKCE"),
        ({"code_challenge_methods_supported": ["plain"]}, "PKCE"),
        ({"registration_endpoint": None}, "oauth.client_id"),
    ],
)
def test_an_unusable_issuer_is_refused_before_a_page_is_shown(remotes, name, issuer, change, problem):
    issuer.metadata.update(change)
    login = remotes.log_in(name)
    assert (login.stdout, problem in login.stderr) == ("", True), login.stderr


def test_a_server_without_oauth_has_no_login(remotes, site):
    server = site(remote.RemoteServer)
    del server.routes[remote.RESOURCE_METADATA]
    assert "publishes no OAuth metadata" in remotes.log_in(remotes.add(server.url)).stderr
    remotes.append("[mcp.local]\ncommand = ['true']")
    assert "has no `url`" in remotes.log_in("local").stderr
