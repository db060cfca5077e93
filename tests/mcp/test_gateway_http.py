"""Tests what the gateway accepts over HTTP: addresses, hosts, origins, headers and bodies."""

import os
import socket
import ssl

import httpx
import pytest

from authority import Authority
from gateway_process import USER, HttpClient, error_of

MISMATCH = (400, -32020)


def test_only_the_gateways_own_host_names_are_served(gateway):
    client, port = gateway.client(), gateway.url.rsplit(":", 1)[1]
    metadata = f"{gateway.url}/.well-known/oauth-protected-resource/mcp/both"
    for host in f"page.example.com:{port}", "127.0.0.1", f"localhost:{port}.example.com", "":
        assert client.post("tools/list", headers={"Host": host}).status_code == 403
        assert gateway.http.get(metadata, headers={"Host": host}).status_code == 403
    assert client.post("tools/list", headers={"Host": f"LOCALHOST:{port}"}).status_code == 200


def test_only_pages_from_listed_origins_are_served(start_gateway):
    allowed = "https://app.example.com"
    client = (gateway := start_gateway(f"--allow-origin={allowed}/")).client()
    for origin in "null", "http://app.example.com", "http://localhost:8080", f"{allowed}.example.com":
        for response in (
            client.post("tools/list", headers={"Origin": origin}),
            gateway.http.options(client.url, headers={"Origin": origin}),
        ):
            assert response.status_code == 403 and "Access-Control-Allow-Origin" not in response.headers
    asked = {"Origin": allowed, "Access-Control-Request-Headers": "authorization,mcp-method"}
    preflight = gateway.http.options(client.url, headers=asked)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,mcp-method"
    response = client.post("tools/list", headers={"Origin": allowed})
    assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (200, allowed)
    assert "WWW-Authenticate" in response.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize(
    ("argument", "error"),
    [
        ("--listen=0.0.0.0:0", "needs TLS"),
        ("--url=http://mcp.example.com", "unencrypted"),
        ("--url=https://mcp.example.com/path", "no path"),
        ("--allow-origin=https://*.example.com", "no wildcard"),
        ("--issuer=http://login.example.com", "https URL"),
        ("--max-body=33M", "1K to 32M"),
    ],
)
def test_an_unsafe_setting_stops_the_start(start_gateway, argument, error):
    with pytest.raises(ChildProcessError, match=error):
        start_gateway(argument, issuer=None)


def test_tls_is_served_at_the_public_url(start_gateway, folder):
    Authority(folder, ["127.0.0.2"])
    os.chown(folder / "server.key", USER.pw_uid, USER.pw_gid)
    tls = [
        "--listen=0.0.0.0:3991",
        f"--tls-certificate={folder}/server.pem",
        f"--tls-key={folder}/server.key",
    ]
    with pytest.raises(ChildProcessError, match="--url"):
        start_gateway(*tls)
    gateway = start_gateway(*tls, "--url=https://127.0.0.2:3991")
    with httpx.Client(verify=ssl.create_default_context(cafile=folder / "ca.pem"), timeout=60) as http:
        client = HttpClient(http, "https://127.0.0.2:3991/mcp/both", gateway.token("/mcp/both"))
        assert client.call("echo") == "{}"
        assert client.post("tools/list", headers={"Host": "localhost:3991"}).status_code == 403


def test_behind_a_proxy_the_audience_is_the_public_url(start_gateway):
    gateway = start_gateway("--listen=127.0.0.1:3992", "--url=https://MCP.example.com:443")
    assert gateway.url == "https://mcp.example.com"
    local = "http://127.0.0.1:3992/mcp/both"
    client = HttpClient(gateway.http, local, gateway.token("/mcp/both"))
    for host in "mcp.example.com", "127.0.0.1:3992":
        assert client.post("tools/list", headers={"Host": host}).status_code == 200
    assert HttpClient(gateway.http, local, gateway.token("/mcp/both", aud=local)).delete().status_code == 401


def test_an_entry_that_does_not_exist_is_not_found(gateway):
    for path in "/mcp/unknown", "/mcp/both/", "/mcp/b%6fth", "/":
        response = gateway.client(path).post("tools/list")
        assert response.status_code == 404 and "handshake" not in response.text


def test_a_malformed_request_gets_an_error_that_says_why(gateway):
    client = gateway.client()
    headers = {**client.headers, "Content-Type": "application/json"}
    for body, expected, why in [
        (b"{", (400, -32700), "not JSON"),
        (b'"\xff"', (400, -32700), "not UTF-8"),
        (b'[{"jsonrpc":"2.0","id":1,"method":"ping"}]', (400, -32600), "batch"),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping"}', (400, -32600), "no Mcp-Session-Id"),
    ]:
        response = gateway.http.post(client.url, content=body, headers=headers)
        assert error_of(response) == expected and why in response.text
    assert client.post("tools/list", headers={"Content-Type": "text/plain"}).status_code == 415
    assert client.post("tools/list", headers={"Content-Encoding": "gzip"}).status_code == 415
    assert client.post("tools/list", headers={"Accept": "application/json"}).status_code == 406
    assert client.post("tools/list", headers={"Accept": "*/*"}).status_code == 200
    assert gateway.http.put(client.url, headers=headers).status_code == 405


def test_a_message_reaches_the_server_as_one_line_with_its_own_text(gateway, user):
    client = gateway.client(sub=user).initialize()
    arguments = '{"big": 123456789012345678901234567890, "real": 1.50}'
    params = f'{{"name": "echo", "arguments": {arguments}}}'
    body = f'{{\r\n"jsonrpc": "2.0", "id": 7, "method": "tools/call",\n"params": {params}}}'
    headers = {**client.headers, "Content-Type": "Application/JSON; charset=utf-8"}
    assert "result" in gateway.http.post(client.url, content="\ufeff" + body, headers=headers).json()
    assert arguments.replace('"', '\\"') in client.call("received")


def test_a_body_is_limited_whether_or_not_its_length_is_declared(start_gateway):
    client = (gateway := start_gateway("--max-body=4K")).client()
    assert len(client.call("echo", text="x" * 3000)) > 3000
    headers = {**client.headers, "Content-Type": "application/json"}
    assert gateway.http.post(client.url, content=iter([b" " * 4097]), headers=headers).status_code == 413
    # The refusal comes before any of the body has been sent.
    url = httpx.URL(client.url)
    with socket.create_connection((url.host, url.port), timeout=60) as connection:
        headers |= {"Host": url.netloc.decode(), "Content-Length": 1 << 40}
        lines = [f"POST {url.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        connection.sendall("\r\n".join([*lines, "", ""]).encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_headers_that_disagree_with_the_body_are_refused(gateway, user):
    client, echo = gateway.client(sub=user), ("tools/call", {"name": "echo"})
    for name, wrong in {
        "Mcp-Method": "tools/list",
        "Mcp-Name": "wait",
        "MCP-Protocol-Version": "2025-11-25",
    }.items():
        assert error_of(client.post(*echo, headers={name: wrong})) == MISMATCH
        assert error_of(client.post(*echo, headers={name: None})) == MISMATCH
    request = client.build(*echo)
    twice = [*request["headers"].items(), ("Mcp-Name", "wait")]
    assert error_of(gateway.http.post(client.url, json=request["json"], headers=twice)) == MISMATCH
    assert client.post(*echo, headers={"Mcp-Name": "=?base64?ZWNobw==?="}).status_code == 200

    session = gateway.client(sub=user).initialize()
    assert error_of(session.post(*echo, headers={"Mcp-Name": "wait"})) == MISMATCH
    assert session.post(*echo, headers={"MCP-Protocol-Version": "1999-01-01"}).status_code == 400


def test_the_arguments_that_a_tool_marks_must_be_in_headers_too(gateway, user):
    client = gateway.client(sub=user)

    def status(arguments, **headers):
        headers = {f"Mcp-Param-{name}": value for name, value in headers.items()}
        return client.post("tools/call", {"name": "mirrored", "arguments": arguments}, headers).status_code

    assert status({"region": "north"}) == status({}, Region="north") == 400
    assert status({"region": "north"}, Region="south") == status({"limits": {"rows": 5}}, Rows="6") == 400
    assert status({"region": "é", "limits": {"rows": 5}}, Region="=?base64?w6k=?=", Rows="5") == 200
    assert (
        status({"limits": {"rows": 42}}, Rows="42.0") == status({"limits": {"rows": 42.0}}, Rows="42") == 200
    )
    assert status({"limits": {"rows": 42}}, Rows="42.5") == status({"region": "42"}, Region="42.0") == 400
    assert status({"region": "north", "REGION": "north"}) == 400
    assert status({}, Other="ignored") == 200
