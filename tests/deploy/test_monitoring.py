"""Tests of metrics, alerts, traces, logs, `top` and draining. They use the fixtures of the SDK's tests."""

import json
import re
import socket
import subprocess
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

import sandboxd
from harness import CHECKOUT, SANDBOXD, eventually
from sandboxd import errors

RULES = CHECKOUT / "deploy/alerts.yml"
METRICS = "monitoring.metrics = '127.0.0.1:9464'"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def get(url):
    with urllib.request.urlopen(url) as response:
        return response.read().decode()


def ask_prometheus(path):
    with suppress(OSError):
        return json.loads(get(f"http://127.0.0.1:9090/api/v1/{path}"))["data"]


def metric_value(query):
    answer = ask_prometheus(f"query?query={urllib.parse.quote(query)}")
    return float(answer["result"][0]["value"][1]) if answer and answer["result"] else None


@pytest.fixture
def prometheus(tmp_path):
    (tmp_path / "config").write_text(f"""
        global: {{scrape_interval: 1s, evaluation_interval: 1s}}
        rule_files: [{RULES}]
        scrape_configs: [{{job_name: sandboxd, static_configs: [targets: ["127.0.0.1:9464"]]}}]""")
    flags = ["--config.file=config", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:9090"]
    with subprocess.Popen(["prometheus", *flags], cwd=tmp_path) as process:
        yield
        process.kill()


def test_prometheus_sees_what_has_happened_and_a_lost_run_raises_its_alert(start_daemon, prometheus):
    daemon = start_daemon(f"{METRICS}\ncapacity.max_runs = 4\nusers.0.tenant = 'acme'")
    with sandboxd.Client() as client, socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with client.create_run(host_ports=[port]) as run:
            run.exec(["bash", "-c", f"echo four >/dev/tcp/127.0.0.1/{port}; getent hosts example.com"])
            run.exec("while :; do :; done", timeout=0.5)
            with pytest.raises(errors.FileNotFound):
                run.files.read("absent")
            eventually(lambda: metric_value('sandboxd_refusals_total{reason="FILE_NOT_FOUND"}') == 1)
            expected = {
                'sandboxd_runs{tenant="acme",backend="jail"}': 1,
                'sandboxd_capacity_used_ratio{resource="runs"}': 0.25,
                'sandboxd_commands_total{ending="timed_out"}': 1,
                'sandboxd_tenant_calls_total{tenant="acme"}': 2,
                'sandboxd_request_duration_seconds_count{method="CreateRun"}': 1,
                "sandboxd_egress_connections_total": 1,
                'sandboxd_tenant_egress_bytes_total{tenant="acme"}': 5,
                'sandboxd_egress_denials_total{reason="not_allowed"} > bool 0': 1,
                'sandboxd_tenant_cpu_seconds_total{tenant="acme"} > bool 0': 1,
                'sandboxd_tenant_memory_bytes{tenant="acme"} > bool 0': 1,
            }
            assert {query: metric_value(query) for query in expected} == expected
            assert ask_prometheus("alerts")["alerts"] == []

            cgroup = json.loads((daemon.folder / "state/cgroups.json").read_text())["unified"]
            with open(f"{cgroup}/{run.id}/cgroup.kill", "w") as kill:
                kill.write("1")
            [alert] = eventually(lambda: ask_prometheus("alerts")["alerts"])
            assert alert["labels"]["alertname"] == "SandboxdRunsLost"


def test_promtool_accepts_the_rules_and_each_is_explained_and_uses_real_metrics(start_daemon):
    start_daemon(METRICS)
    subprocess.run(["promtool", "check", "rules", RULES], check=True)
    rules, text = RULES.read_text(), get("http://127.0.0.1:9464/metrics")
    names = set(re.findall(r"sandboxd_\w+", rules))
    assert names and names <= set(re.findall(r"^\w+", text, re.MULTILINE))
    manual = (CHECKOUT / "docs/operations.md").read_text()
    assert [name for name in re.findall(r"alert: (\w+)", rules) if name not in manual] == []


def test_a_made_up_method_becomes_no_label(start_daemon):
    daemon = start_daemon(METRICS)
    with grpc.insecure_channel(
        f"unix:{daemon.address}", [("grpc.default_authority", "localhost")]
    ) as channel:
        with pytest.raises(grpc.RpcError):
            channel.unary_unary("/sandboxd.v1.RunService/MadeUp")(b"")
    text = get("http://127.0.0.1:9464/metrics")
    assert "ListRuns" in text and "MadeUp" not in text


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.requests = []

    def Export(self, request, _):
        self.requests.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    def spans(self):
        scopes = (
            scope for request in self.requests for one in request.resource_spans for scope in one.scope_spans
        )
        return {span.name.split("/")[1]: span for scope in scopes for span in scope.spans}


def test_a_collector_gets_spans_under_the_callers_trace_with_no_argument_or_result(start_daemon, monkeypatch):
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    server.add_insecure_port("127.0.0.1:4317")
    server.start()
    start_daemon("monitoring.traces = 'http://127.0.0.1:4317'")
    with sandboxd.Client() as client, client.create_run() as run:
        monkeypatch.setenv("TRACEPARENT", f"00-{TRACE}-{PARENT}-00")
        run.refresh()
        monkeypatch.setenv("TRACEPARENT", f"00-{TRACE}-{PARENT}-01")
        run.exec(["/bin/sh", "-c", "echo canary; sleep 1"], env={"A": "canary"})
        with pytest.raises(errors.FileNotFound):
            run.files.read("canary")
        monkeypatch.delenv("TRACEPARENT")
    eventually(lambda: len(collector.spans()) >= 2)
    server.stop(None)

    spans = collector.spans()
    call = spans["StreamExec"]
    assert (spans.keys(), call.trace_id.hex(), call.parent_span_id.hex()) == (
        {"StreamExec", "ReadFile"},
        TRACE,
        PARENT,
    )
    assert call.end_time_unix_nano - call.start_time_unix_nano >= 1e9 and run.id in str(call.attributes)
    assert spans["ReadFile"].status.message == "FILE_NOT_FOUND"
    assert not re.search("canary|/bin/sh", str(collector.requests))


def test_a_collector_that_is_down_harms_no_call(start_daemon, monkeypatch):
    start_daemon("monitoring.traces = 'http://127.0.0.1:4317'")
    monkeypatch.setenv("TRACEPARENT", f"00-{TRACE}-{PARENT}-01")
    with sandboxd.Client() as client, client.create_run() as run:
        assert run.exec("true").ok


def test_each_line_of_the_log_can_be_json(start_daemon, monkeypatch):
    monkeypatch.setenv("SANDBOXD_LOG_FORMAT", "json")
    daemon = start_daemon()
    with sandboxd.Client() as client, client.create_run() as run:
        lines = [json.loads(line) for line in daemon.log().splitlines()]
    assert [line["run"] for line in lines if line["message"] == "created"] == [run.id]


def test_top_puts_the_busiest_run_first_with_its_use_against_its_caps(daemon, client):
    with client.create_run() as idle, client.create_run(cpus=0.5, memory="64M", pids=9) as busy:
        busy.start("while :; do :; done", timeout=120)
        _, first, second = daemon.cli("top").stdout.splitlines()
    assert re.match(rf"{busy.id} .* 0\.\d\d / 0\.5 .* / 64MiB .* 1 / 9 ", first) and second.startswith(
        idle.id
    )


def test_a_draining_host_refuses_new_runs_and_lets_the_others_finish(daemon, client):
    def takes_runs():
        with grpc.insecure_channel(
            f"unix:{daemon.address}", [("grpc.default_authority", "localhost")]
        ) as channel:
            name = b"sandboxd.v1.RunService"
            return (
                channel.unary_unary("/grpc.health.v1.Health/Check")(b"\n%c%b" % (len(name), name))
                == b"\x08\x01"
            )

    with client.create_run(key="k") as run, ThreadPoolExecutor(1) as pool:
        assert takes_runs()
        daemon.cli("drain")
        daemon.restart()
        with pytest.raises(errors.Unavailable) as refusal:
            client.create_run()
        assert (refusal.value.reason, takes_runs()) == ("DRAINING", False)
        assert run.exec("true").ok and client.create_run(key="k").id == run.id

        with subprocess.Popen([SANDBOXD, "drain", "--wait"], env=daemon.env, stderr=subprocess.PIPE) as drain:
            assert b"live Runs: 1" in drain.stderr.readline() and drain.poll() is None
            run.destroy()
            assert drain.wait() == 0
        waiting = pool.submit(client.create_run, wait=600)
        daemon.cli("drain", "--undo")
        waiting.result().destroy()
        assert takes_runs()


def test_a_pool_shows_what_is_ready_and_whether_it_was_of_use(start_daemon):
    start_daemon(f"{METRICS}\nprofiles.a.warm = 1")

    def has(line):
        return f"\nsandboxd_pool_{line}\n" in get("http://127.0.0.1:9464/metrics")

    eventually(lambda: has('ready{profile="a"} 1') and has('size{profile="a"} 1'))
    with sandboxd.Client() as client, client.create_run(profile="a"), client.create_run(profile="a", pids=7):
        assert has('requests_total{profile="a",outcome="hit"} 1')
        assert has('requests_total{profile="a",outcome="different"} 1')
