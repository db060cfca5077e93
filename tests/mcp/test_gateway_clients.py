"""Drives the gateway with the official clients, which log in to a mock authorization server by themselves."""

import json
import os
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import pytest
from mcp import Client, types
from mcp.client.auth import OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata

from gateway_issuer import MockIssuer
from gateway_process import SigningKey
from tools import SDKS

WRITE_AND_READ = [
    ["write_file", {"path": "note", "content": "kept"}],
    ["run_command", {"command": "cat note"}],
]
IN_SESSION = [["echo", {"word": "kept"}], ["test_elicitation", {}]]
STATELESS = [["mirrored", {"region": "né"}], ["test_input_required_result_elicitation", {}]]


@pytest.fixture
def issuer():
    with closing(MockIssuer(SigningKey("first"))) as issuer:
        yield issuer


class Storage:
    tokens = client = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client):
        self.client = client


def assert_stepped_up(issuer, url, calls):
    """Checks for one login to connect and one for each tool, each with the earlier scopes too."""
    prefix = urlsplit(url).path.strip("/").replace("/", ":")
    scopes = [f"{prefix}:connect", *(f"{prefix}:tools:{tool}" for tool, _ in calls)]
    expected = [(url, set(scopes[: count + 1])) for count in range(len(scopes))]
    assert [(login["resource"], set(login["scope"].split())) for login in issuer.logins] == expected


@pytest.mark.parametrize(
    ("path", "calls", "revision", "word"),
    [
        ("/mcp/both", STATELESS, "2026-07-28", "elicited"),
        ("/mcp/handshake", IN_SESSION, "2025-11-25", "elicited"),
        ("/sandbox", WRITE_AND_READ, "2026-07-28", "kept"),
    ],
)
async def test_the_python_client_logs_in_and_calls_tools(start_gateway, issuer, path, calls, revision, word):
    url, codes = start_gateway(issuer=issuer.url).url + path, []

    async def open_browser(login_url):
        codes.append(AuthorizationCodeResult(**httpx2.get(login_url).json()))

    async def wait_for_code():
        return codes.pop()

    async def elicit(*_):
        return types.ElicitResult(action="accept", content={"name": "elicited"})

    metadata = OAuthClientMetadata(
        redirect_uris=["http://127.0.0.1/callback"], token_endpoint_auth_method="none"
    )
    login = OAuthClientProvider(url, metadata, Storage(), open_browser, wait_for_code)
    async with (
        httpx2.AsyncClient(auth=login, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http), elicitation_callback=elicit) as client,
    ):
        assert client.protocol_version == revision
        await client.list_tools()
        results = [await client.call_tool(tool, arguments) for tool, arguments in calls]
    assert not any(result.is_error for result in results) and word in results[-1].content[0].text
    assert_stepped_up(issuer, url, calls)


@pytest.mark.parametrize(
    ("path", "calls", "word"), [("/mcp/both", IN_SESSION, "elicited"), ("/sandbox", WRITE_AND_READ, "kept")]
)
def test_the_typescript_client_logs_in_and_calls_tools(start_gateway, issuer, path, calls, word):
    url = start_gateway(issuer=issuer.url).url + path
    command = ["node", Path(__file__).with_name("gateway_client.cjs"), url, json.dumps(calls)]
    env = {"PATH": os.environ["PATH"], "NODE_PATH": SDKS / "node_modules"}
    client = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert client.returncode == 0, client.stderr
    outcome = json.loads(client.stdout)
    assert outcome["revision"] == "2025-11-25" and word in outcome["results"][-1]
    assert_stepped_up(issuer, url, calls)
