"""Tests of keys, tokens and the limits on requests. `test_ports` and `test_templates` have more."""

import re
import select
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.parse import quote

import pytest
from e2b import AuthenticationException, Sandbox, SandboxException

from authority import Authority
from endpoint import KEY_FILE, KEYS
from harness import eventually


def start_of_post(sandbox, path, content_type, length):
    """Returns the start of a request to one of the sandbox's APIs, up to its body."""
    headers = (
        f"Host: localhost\r\nX-Access-Token: {sandbox._envd_access_token}\r\nContent-Type: {content_type}"
    )
    return f"POST {path} HTTP/1.1\r\n{headers}\r\nContent-Length: {length}\r\n\r\n"


def test_a_key_cannot_see_or_reach_the_sandboxes_of_another_key_of_the_same_caller(each_endpoint):
    endpoint, bob = each_endpoint, {"api_key": KEYS["bob"]}
    same = {"idempotency_key": str(endpoint.port)}
    hers, his = Sandbox.create(**same), Sandbox.create(**same, **bob)
    hers.create_snapshot(name="hers")
    assert [info.sandbox_id for info in Sandbox.list(**bob).next_items()] == [his.sandbox_id]
    assert Sandbox.list_snapshots(**bob).next_items() == [] and not Sandbox.delete_snapshot("hers", **bob)
    with pytest.raises(SandboxException, match="not found"):
        Sandbox.create("hers", **bob)

    api = endpoint.http("bob")
    absent = api.get(f"/sandboxes/{hers.sandbox_id[:-16]}{'0' * 16}")
    routes = "GET:,DELETE:,GET:/metrics,PUT:/network,POST:/connect,POST:/pause,POST:/snapshots,POST:/fork"
    for method, path in [route.split(":") for route in f"{routes},POST:/timeout".split(",")]:
        for sandbox_id in hers.sandbox_id, hers.sandbox_id[:-4]:
            body = {"timeout": 1} if path == "/timeout" else {}
            response = api.request(method, f"/sandboxes/{sandbox_id}{path}", json=body)
            assert (response.status_code, response.text) == (404, absent.text), path

    def status(token):
        return endpoint.request(
            hers.get_host(49983), path="/envs", headers={"X-Access-Token": token}
        ).status_code

    renamed = his._envd_access_token.replace(his.sandbox_id, hers.sandbox_id)
    for token in "", his._envd_access_token, renamed, hers.traffic_access_token, KEYS["bob"]:
        assert status(token) == 401
    assert status(hers._envd_access_token) == 200
    assert Sandbox.delete_snapshot("hers")
    assert "e2b_" not in endpoint.log() + hers.commands.run("env").stdout
    # Another test writes the file e2b_charts.py.
    assert not re.search("e2b_(?!charts)", endpoint.daemon.cli("audit", "--json").stdout)


def test_a_key_does_not_see_the_other_runs_of_its_caller(endpoint, daemon):
    as_endpoint = {"user": "nobody", "group": "nogroup", "env": daemon.env, "text": True}
    program = shutil.copy(daemon.process.args[0], endpoint.folder / "cli")
    run_id = subprocess.check_output([program, "create"], **as_endpoint).strip()
    assert Sandbox.list().next_items() == [] and not Sandbox.kill(run_id)
    assert daemon.run_ids() == [run_id]
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    assert endpoint.http(None).get("/v2/sandboxes").status_code == 401


def test_a_key_acts_as_the_caller_and_with_the_profile_that_the_key_file_names(
    start_daemon, start_endpoint, files
):
    folder = files.folder / "remote"
    folder.mkdir()
    authority = Authority(folder, ["127.0.0.1"])
    authority.certify("alice")
    (folder / "alice.key").chmod(0o644)
    (folder / "bob.token").write_text(authority.token("bob") + "\n")
    daemon = start_daemon(f"""
        profiles.small.memory = "64MiB"
        [remote]
        listen = "127.0.0.1:7443"
        certificate = "{folder}/server.pem"
        key = "{folder}/server.key"
        client_ca = "{folder}/ca.pem"
        tokens = {{ issuer = "{Authority.ISSUER}", audience = "sandboxd", jwks = "{folder}/jwks.json" }}
        """)
    key_file = f"""\ufeff[keys.alice]
        key = "{KEYS["alice"]}"
        certificate = "../remote/alice.pem"
        private_key = "../remote/alice.key"
        [keys.bob]
        key = "{KEYS["bob"]}"
        profile = "small"
        token_file = "../remote/bob.token"
        """
    env = {"SANDBOXD_ADDRESS": "https://127.0.0.1:7443", "SANDBOXD_CA_FILE": str(folder / "ca.pem")}
    start_endpoint(daemon, key_file=key_file.replace("\n", "\r\n"), env=env)
    for name, profile in ("alice", "default"), ("bob", "small"):
        run = daemon.cli("inspect", Sandbox.create(api_key=KEYS[name]).sandbox_id).stdout
        assert f'"owner": "acme/{name}"' in run and f'"profile": "{profile}"' in run


def test_a_denial_by_the_policy_gives_its_reason_and_names_no_image(start_daemon, start_endpoint, files):
    policy = files.folder / "deny.cedar"
    policy.write_text("""
        permit(principal, action, resource);
        @reason("closed today") forbid(principal, action == Action::"create_run", resource);
        @reason("no pulls") forbid(principal, action == Action::"pull_image", resource);
        """)
    daemon = start_daemon(f'policy.file = "{policy}"\nprofiles.pulled.image = "example.com/absent:1"')
    start_endpoint(daemon, key_file=KEY_FILE.replace('"default"', '"pulled"', 1))
    for name, reason in ("alice", "no pulls"), ("bob", "closed today"):
        with pytest.raises(Exception, match=rf"the policy forbids this \(rule \d\): {reason}$"):
            Sandbox.create(api_key=KEYS[name])


def test_a_signed_url_allows_only_what_was_signed(each_endpoint, sandbox):
    sandbox.files.write_files([{"path": name, "data": name} for name in ("a b+c", "other")])
    Sandbox.create()
    http, url = each_endpoint.http(None), sandbox.download_url("a b+c", use_signature_expiration=600)
    assert http.get(url).text == "a b+c"
    for changed in [
        url.replace(quote("a b+c"), "other"),
        url + "&username=root",
        url + "0",
        sandbox.download_url("other", use_signature_expiration=-10),
        sandbox.upload_url("other"),
    ]:
        assert http.get(changed).status_code == 401
    assert http.get(url + "&path=other").status_code == 400
    assert http.post(url, files={"file": b"replaced"}).status_code == 401
    assert http.post(sandbox.upload_url("other"), files={"file": b"replaced"}).is_success
    assert sandbox.files.read("other") == "replaced"


def test_searches_for_a_signer_are_bounded_and_find_a_new_sandbox(endpoint, start_endpoint, daemon):
    other = start_endpoint()
    http = endpoint.http(None)

    def wrong_signature(_=None):
        return http.get("/files?path=note&signature=x").status_code

    with daemon.frozen(), ThreadPoolExecutor(20) as pool:
        assert set(pool.map(wrong_signature, range(20))) == {503}
    eventually(lambda: wrong_signature() == 401)
    # Only the other endpoint has seen this sandbox.
    sandbox = Sandbox.create()
    sandbox.files.write("note", "found")
    assert http.get(sandbox.download_url("note").replace(other.url, endpoint.url)).text == "found"


def test_the_unfinished_messages_of_a_key_share_a_budget(endpoint, sandbox):
    size = 15 << 20
    head = start_of_post(sandbox, "/process.Process/List", "application/json", size + 2).encode()
    with ExitStack() as stack:
        connect = socket.create_connection
        connections = [stack.enter_context(connect(("127.0.0.1", endpoint.port), 60)) for _ in range(9)]
        for connection in connections:
            with suppress(ConnectionError):
                connection.sendall(head + b" " * size)
        refused, *_ = select.select(connections, [], [], 60)[0]
        assert refused.recv(12) == b"HTTP/1.1 429"
        assert sandbox.commands.run("echo small").stdout == "small\n"
    handle = sandbox.commands.run("wc -c", background=True, stdin=True)
    handle.send_stdin(bytes(8 << 20))
    handle.close_stdin()
    assert handle.wait().stdout == f"{8 << 20}\n"


def test_oversized_and_slow_requests_are_refused(endpoint, sandbox):
    api = endpoint.http()
    assert api.get("/v2/sandboxes", headers={"Padding": "x" * 70_000}).status_code == 431
    assert api.post("/sandboxes", content=b" " * ((1 << 20) + 1)).status_code == 413

    start = f"POST /sandboxes HTTP/1.1\r\nHost: localhost\r\nX-API-Key: {KEYS['alice']}\r\n"
    beginnings = {
        "silent": "",
        "headers": start + "Padding: ",
        "body": start + "Content-Length: 9999\r\n\r\n",
        "message": start_of_post(sandbox, "/process.Process/List", "application/json", 9999),
        "envelope": start_of_post(sandbox, "/process.Process/Start", "application/connect+json", 9999)
        + "\0\0\0",
        "code": start_of_post(sandbox, "/execute", "application/json", 9999),
    }
    connections = {name: socket.create_connection(("127.0.0.1", endpoint.port)) for name in beginnings}
    for name, connection in connections.items():
        connection.sendall(beginnings[name].encode())
        connection.setblocking(False)
    answers, deadline = {}, time.monotonic() + 60
    while len(answers) < len(connections):
        assert time.monotonic() < deadline, answers
        time.sleep(0.5)
        for name in connections.keys() - answers.keys():
            try:
                answers[name] = connections[name].recv(12)
            except BlockingIOError:
                connections[name].send(b"" if name == "silent" else b" ")
            except ConnectionResetError:
                answers[name] = b""
    statuses = {name: answer[-3:].decode() for name, answer in answers.items()}
    assert statuses == dict(silent="", headers="", body="408", message="504", envelope="200", code="408")
    connections["envelope"].settimeout(60)
    assert any(b"too slowly" in line for line in connections["envelope"].makefile("rb"))
    for connection in connections.values():
        connection.close()
    assert [info["sandboxID"] for info in api.get("/v2/sandboxes").json()] == [sandbox.sandbox_id]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--listen=192.0.2.1:3980"], "needs TLS"),
        (["--keys=open.toml"], "chmod"),
        (["--keys=twice.toml"], "alice and bob have the same key"),
        (["--keys=broken.toml"], "line 2"),
        (["--keys=short.toml"], "the key alice: a key is e2b_ and at least 32 hex digits"),
        (["--profile=absent"], "no profile absent"),
    ],
)
def test_an_unsafe_or_faulty_setup_does_not_start(daemon, files, tmp_path, options, cause):
    for name, text in {
        "open": KEY_FILE,
        "twice": KEY_FILE.replace(KEYS["bob"], KEYS["alice"]),
        "broken": f"[keys]\nalice = '{KEYS['alice']}'",
        "short": "keys.alice.key = 'e2b_a1'",
    }.items():
        (tmp_path / f"{name}.toml").write_text(text)
        (tmp_path / f"{name}.toml").chmod(0o644 if name == "open" else 0o600)
    env = {**daemon.env, "E2B_API_KEY": KEYS["alice"]}
    command = [*files.command, "serve", *options]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and cause in result.stderr and KEYS["alice"] not in result.stderr
