"""Runs Inspect evals whose sandbox is a compose file or a Dockerfile."""

import os
from pathlib import Path

import anyio
import pytest
from evals import evaluate, own_folders, reports, script, script_outputs  # noqa: F401
from inspect_ai._util.error import PrerequisiteError
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

import sandboxd
from sandboxd._compose.caps import GENEROUS
from sandboxd.inspect_ai import SandboxdEnvironment


def write_service(keys=""):
    Path("compose.yaml").write_text(f"services: {{default: {{image: 'example.com/tiny:1', {keys}}}}}")


def caps_of_a_sample():
    async def look():
        environments = await SandboxdEnvironment.sample_init("caps", "compose.yaml", {})
        await SandboxdEnvironment.task_cleanup("caps", "compose.yaml", True)
        return environments["default"].run.info.caps

    return anyio.run(look)


def image_names():
    with sandboxd.Client() as client:
        return [image.name for image in client.list_images()]


COMPOSE = """
services:
  default:
    image: example.com/tiny:${TAG:-1}
    command: sh -c 'echo $$GREETING >/started; tail -f /dev/null'
    init: true
    working_dir: /app
    environment: ["GREETING=hello ${SAMPLE_METADATA_NAME}"]
    volumes: ["./data:/data:ro"]
    network_mode: none
    mem_limit: 0.5gb
    deploy: {resources: {limits: {pids: 77}}}
    stop_grace_period: 1s
"""


def test_a_compose_file_beside_the_task_is_honoured(start_with_image):
    start_with_image("profiles.default.allow = ['example.com']")
    Path("data").mkdir()
    Path("data/note").write_text("mounted\n")
    Path("compose.yaml").write_text(COMPOSE)
    seen = []

    @solver
    def look():
        async def solve(state, _):
            seen.append(await sandbox().as_type(SandboxdEnvironment).run.refresh())
            return state

        return solve

    steps = [look(), script("until [ -s /started ]; do sleep 0.1; done; cat /started /data/note; id -u; pwd")]
    assert script_outputs(evaluate(steps, samples=[Sample("go", metadata={"name": "you"})])) == [
        "hello you\nmounted\n0\n/app\n"
    ]
    assert (seen[0].caps.memory_bytes, seen[0].caps.pids, list(seen[0].egress.allow)) == (512 << 20, 77, [])


def test_a_dockerfile_is_built_once_for_all_samples_and_its_image_is_removed(start_with_image, capsys):
    start_with_image()
    Path("note").write_text("copied\n")
    Path("Dockerfile").write_text("FROM example.com/tiny:1\nCOPY note /\nRUN echo ran >>/note")
    log = evaluate(script("cat note; id -u"), samples=[Sample("go") for _ in range(3)])
    assert script_outputs(log) == ["copied\nran\n0\n"] * 3
    assert capsys.readouterr().out.count("default: [3/3] RUN echo ran") == 1
    assert image_names() == ["example.com/tiny:1"]


def test_a_later_eval_builds_again_and_the_cleanup_command_removes_what_was_kept(start_with_image):
    start_with_image("profiles.default.max.disk = '1GiB'")
    for word in "first", "second":
        Path("Dockerfile").write_text(f"FROM example.com/tiny:1\nRUN echo {word} >/word")
        assert script_outputs(evaluate(script("cat /word"), sandbox_cleanup=False)) == [f"{word}\n"]
    assert len(image_names()) == 3
    anyio.run(SandboxdEnvironment.cli_cleanup, None)
    assert image_names() == ["example.com/tiny:1"]


def test_a_build_can_depend_on_the_sample_and_leaves_the_name_in_image_alone(start_with_image):
    start_with_image()
    Path("app").mkdir()
    stages = "FROM example.com/tiny:1 AS first\nARG WORD\nRUN echo $WORD >/word\nFROM first\nRUN exit 1"
    Path("app/own.Dockerfile").write_text(stages)
    write_service(
        "build: {context: app, dockerfile: own.Dockerfile, target: first, args: ['WORD=$SAMPLE_METADATA_W']}"
    )
    samples = [Sample("go", metadata={"w": word}) for word in "aba"]
    assert script_outputs(evaluate(script("cat /word"), samples=samples)) == ["a\n", "b\n", "a\n"]
    with sandboxd.Client() as client, client.create_run(image="example.com/tiny:1") as run:
        assert not run.exec("cat /word").ok


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ('build: {dockerfile_inline: "FROM example.com/tiny:1\\nRUN echo why; exit 3"}', "why"),
        ("platform: linux/s390x, build: {dockerfile_inline: 'FROM example.com/tiny:1'}", "emulates no other"),
        (
            'build: {dockerfile_inline: "FROM example.com/tiny:1\\nRUN busybox nc example.com 80"}',
            "x-sandboxd",
        ),
        ("privileged: true", "services.default.privileged"),
    ],
)
def test_a_service_that_cannot_work_fails_before_any_sample(start_with_image, keys, problem):
    start_with_image()
    write_service(keys)
    with pytest.raises(PrerequisiteError, match=problem):
        anyio.run(SandboxdEnvironment.task_init, "task", "compose.yaml")
    assert image_names() == ["example.com/tiny:1"]


def test_a_sample_starts_only_when_its_service_is_healthy(start_with_image):
    start_with_image()
    platform = {"x86_64": "linux/amd64", "aarch64": "linux/arm64/v8"}[os.uname().machine]
    command = "command: sh -c 'sleep 1; echo up >/ready'"
    write_service(f"platform: {platform}, {command}, healthcheck: {{test: cat /ready}}")
    assert script_outputs(evaluate(script("cat /ready"))) == ["up\n"]
    write_service("healthcheck: {test: echo down; exit 1, interval: 10ms}")
    log = evaluate(script("true"))
    assert log.status == "error" and "is unhealthy" in log.error.message and "down" in log.error.message


def test_a_service_without_limits_gets_generous_caps_within_its_profile(start_with_image):
    start_with_image("profiles.default.max = { memory = '1GiB', disk = '2GiB' }")
    write_service("pids_limit: 99")
    caps = caps_of_a_sample()
    assert (caps.memory_bytes, caps.disk_bytes, caps.pids) == (1 << 30, 2 << 30, 99)


def test_generous_caps_shrink_until_they_fit(start_with_image, capsys, monkeypatch):
    monkeypatch.setitem(GENEROUS, "cpus", ("cpus", 1024))
    start_with_image("limits.memory = '3GiB'\nprofiles.default.max = { disk = '1GiB', cpus = 1024 }")
    write_service()
    caps = caps_of_a_sample()
    assert caps.memory_bytes == 2 << 30 and 1 <= caps.cpus <= len(os.sched_getaffinity(0))
    assert "no room for larger caps" in capsys.readouterr().out


def test_generous_caps_do_not_shrink_because_other_runs_are_using_the_room(start_with_image):
    start_with_image("limits.memory = '2GiB'\nprofiles.default.max = { memory = '2GiB', disk = '1GiB' }")
    write_service()
    with sandboxd.Client() as client, client.create_run():
        anyio.run(SandboxdEnvironment.task_init, "caps", "compose.yaml")
    assert caps_of_a_sample().memory_bytes == 2 << 30


def test_caps_and_denials_are_in_the_samples_log_and_in_a_summary(start_with_image, caplog):
    start_with_image("profiles.default.max.disk = '1GiB'")
    commands = "busybox nslookup example.com; busybox dd if=/dev/zero of=/dev/null bs=200M count=1"
    write_service("mem_limit: 128m")
    log = evaluate(script(commands), samples=[Sample("go"), Sample("go")])
    assert reports(log) == [{"caps_reached": ["memory"], "hosts_denied": ["example.com"]}] * 2
    assert "memory (2)" in caplog.text and "example.com (2)" in caplog.text

    # Docker would deny every host to this service too.
    write_service("network_mode: none")
    assert reports(evaluate(script(commands))) == []
