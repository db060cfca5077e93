"""Runs the client scenarios of MCP's conformance suite through `mcp run`, `mcp login` and the daemon.

For each scenario, the suite runs a shell script, which hands the scenario to this process. `Driver` then
plays the operator, the stdio client and the person with a browser. Every HTTP request comes from sandboxd,
except the browser's.
"""

import json
import os
import re
import socket
import subprocess

import pytest
import yaml

from remote_fixtures import reason
from stdio_client import META
from tools import CONFORMANCE, NODE

STATELESS = "2026-07-28"
HAND_OVER = """
exec 3<>"/dev/tcp/127.0.0.1/$DRIVER_PORT"
printf '%s\\n' "$MCP_CONFORMANCE_SCENARIO" "$1" "$MCP_CONFORMANCE_CONTEXT" >&3
read -r _ <&3 || true
"""
# These scenarios must end with an error, and this is a part of it.
EXPECTED_ERRORS = {
    "auth/scope-retry-limit": "another login would not help",
    "auth/resource-mismatch": "resource mismatch",
    "auth/iss-supported-missing": "lacks the issuer",
    "auth/iss-wrong-issuer": "another issuer",
    "auth/iss-unexpected": "another issuer",
    "auth/iss-normalized": "another issuer",
    "auth/metadata-issuer-mismatch": "issuer mismatch",
    # This server only lists its tool. The call is made so that the gate checks arguments against the schema.
    "json-schema-ref-no-deref": "Method not found",
}
UNSUPPORTED_VERSION = -32022
# This is more than the suite allows, so that the limit which it observes is sandboxd's own.
MAX_ATTEMPTS = 6


class GaveUp(Exception):
    pass


class Driver:
    def __init__(self, remotes, connect, revision, scenario, url, context):
        self.remotes, self.revision, self.scenario, self.context = remotes, revision, scenario, context
        keys = "oauth.client_metadata_url = 'https://conformance-test.local/client-metadata.json'"
        self.ports = []
        if "client_secret" in context:
            self.secret = remotes.add_secret(context["client_secret"], ["localhost:1"])
            keys = f"oauth = {{ client_id = '{context['client_id']}', client_secret = '{self.secret}' }}"
            keys += f"\nsecrets = ['{self.secret}']"
        if scenario == "http-custom-headers":
            # This scenario sends null for a boolean, which the gate would refuse.
            keys += "\ncheck_arguments = false"
        self.url, self.name = url, remotes.add(url, keys)
        self.connect = lambda: connect(remotes.daemon, "mcp", "run", self.name)

    def run(self):
        self.client = self.connect()
        try:
            if self.revision == STATELESS:
                capabilities = self.request("server/discover")["capabilities"]
            else:
                params = {"protocolVersion": self.revision, "capabilities": {"elicitation": {}}}
                params["clientInfo"] = {"name": "driver", "version": "1"}
                capabilities = self.request("initialize", params)["capabilities"]
                self.client.send({"method": "notifications/initialized"})
            self.use_tools()
            if "resources" in capabilities:
                self.request("resources/read", {"uri": self.request("resources/list")["resources"][0]["uri"]})
            if "prompts" in capabilities:
                self.request("prompts/get", {"name": self.request("prompts/list")["prompts"][0]["name"]})
        finally:
            assert self.client.close() == 0, self.client.stderr()

    def use_tools(self):
        tools = self.request("tools/list")["tools"] if self.scenario != "initialize" else []
        calls = [{"name": tool["name"], "arguments": sample_arguments(tool)} for tool in tools]
        for call in self.context.get("toolCalls", calls):
            result = self.request("tools/call", call)
            if result.get("resultType") == "input_required":
                # Another call in between must not get this one's state.
                self.request("tools/call", {"name": "test_mrtr_unrelated"})
                answers = {key: elicit(asked) for key, asked in result["inputRequests"].items()}
                state = {key: result[key] for key in ["requestState"] if key in result}
                self.request("tools/call", {**call, "inputResponses": answers, **state})

    def request(self, method, params=None):
        """Returns the result of a request, after any login that sandboxd has asked for."""
        capabilities = {"elicitation": {}, "roots": {}, "sampling": {}}
        meta = {"_meta": {**META, "io.modelcontextprotocol/clientCapabilities": capabilities}}
        for _ in range(MAX_ATTEMPTS):
            request_id = self.client.start(
                method, {**(params or {}), **(meta if self.revision == STATELESS else {})}
            )
            while "method" in (response := self.client.receive()) or response["id"] != request_id:
                if response.get("method") == "elicitation/create":
                    self.client.send({"id": response["id"], "result": elicit(response)})
            if reason(response) in ("LOGIN_REQUIRED", "SCOPE_REQUIRED"):
                self.log_in()
            elif "result" in response and not reason(response):
                return response["result"]
            elif response.get("error", {}).get("code") != UNSUPPORTED_VERSION:
                break
        raise GaveUp(response)

    def log_in(self):
        """Logs in. The authorization servers are on the loopback, so the operator must grant them."""
        flags = []
        for _ in range(MAX_ATTEMPTS):
            login = self.remotes.log_in(self.name, *flags)
            if login.returncode == 0:
                return
            if port := re.search(r"(\d+) in `host_ports` would permit it", login.stderr):
                start = f"url = '{self.url}'\nhost_ports = "
                self.remotes.replace(f"{start}{self.ports}", f"{start}{[*self.ports, int(port[1])]}")
                self.ports.append(int(port[1]))
            elif host := re.search(r"may not be sent to (localhost:\d+)", login.stderr):
                self.remotes.replace("'localhost:1'", f"'{host[1]}'")
            elif issuer := re.search(r"--accept-issuer='(.*?)'", login.stderr):
                flags = ["--accept-issuer", issuer[1]]
            else:
                break
        raise GaveUp(login.stderr)


def sample_arguments(tool):
    schema, samples = tool["inputSchema"], {"string": "a", "number": 1, "integer": 1}
    types = {name: schema["properties"][name].get("type", "string") for name in schema.get("required", [])}
    return {name: samples[kind] for name, kind in types.items()}


def elicit(request):
    fields = request["params"]["requestedSchema"]["properties"]
    return {
        "action": "accept",
        "content": {name: field.get("default", True) for name, field in fields.items()},
    }


@pytest.mark.parametrize(("revision", "count"), [(STATELESS, 32), ("2025-11-25", 18)])
def test_every_required_client_scenario_passes(remotes, connect, tmp_path, revision, count):
    requirements = yaml.safe_load((CONFORMANCE.parents[1] / f"requirements/{revision}.yaml").read_text())
    required, errors = requirements["client"], {}
    assert len(required) == count
    total = count + sum(item["leg"] == "client" for item in requirements.get("not_scored", []))
    (tmp_path / "hand_over").write_text(HAND_OVER)
    command = [NODE, CONFORMANCE, "client", "--command", f"bash {tmp_path}/hand_over", "--timeout", "600000"]
    command += ["--requirements", revision, "--output-dir", tmp_path]
    with (
        socket.create_server(("127.0.0.1", 0), backlog=total) as listener,
        open(tmp_path / "log", "w") as log,
    ):
        listener.settimeout(120)
        env = {**os.environ, "DRIVER_PORT": str(listener.getsockname()[1])}
        with subprocess.Popen(command, env=env, stdout=log, stderr=log) as suite:
            # The suite starts all its scenarios at once. They are driven one at a time, because one measures
            # time.
            connections = [listener.accept()[0] for _ in range(total)]
            try:
                for connection in connections:
                    with connection, connection.makefile() as lines:
                        scenario, url, context = (lines.readline().strip() for _ in range(3))
                        try:
                            if scenario in required:
                                Driver(
                                    remotes, connect, revision, scenario, url, json.loads(context or "{}")
                                ).run()
                        except GaveUp as error:
                            errors[scenario] = str(error)
            except BaseException:
                suite.kill()
                raise
            finally:
                for connection in connections:
                    connection.close()

    expected = {scenario: part for scenario, part in EXPECTED_ERRORS.items() if scenario in required}
    assert {name: error for name, error in errors.items() if expected.get(name, "\0") not in error} == {}
    assert errors.keys() == expected.keys()
    checks = {
        re.sub(r"-\d{4}-\d\d-\d\dT.*", "", str(path.parent.relative_to(tmp_path))): json.loads(
            path.read_text()
        )
        for path in tmp_path.glob("**/checks.json")
    }
    problems = [
        (scenario, check["id"], check["status"], check.get("errorMessage", check["description"]))
        for scenario in required
        for check in checks[scenario]
        if check["status"] in ("FAILURE", "WARNING")
    ]
    assert problems == []
    assert all(any(check["status"] == "SUCCESS" for check in checks[scenario]) for scenario in required)
    assert suite.returncode == 0, (tmp_path / "log").read_text()
