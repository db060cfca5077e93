"""Runs Inspect evals whose compose file has several services."""

import subprocess
import sys
import urllib.request
from pathlib import Path

import anyio
import pytest
from evals import MODEL, evaluate, own_folders, reports, script, script_outputs, scripted_model  # noqa: F401
from inspect_ai import Task, eval
from inspect_ai._util.error import PrerequisiteError
from inspect_ai.agent import react
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.tool import tool
from inspect_ai.util import sandbox

from harness import BACKEND
from sandboxd.inspect_ai import SandboxdEnvironment

SMALL = "profiles.default.max = { memory = '512MiB', disk = '1GiB' }\n"
IDLE = "command: tail -f /dev/null"


def write_services(rest="", **services):
    """Writes a compose file. A service that has no `build` gets the image example.com/tiny:1."""
    lines = [
        f"  {name}: {{{'' if 'build:' in keys else 'image: example.com/tiny:1, '}{keys}}}"
        for name, keys in services.items()
    ]
    Path("compose.yaml").write_text("\n".join(["services:", *lines, rest]))


@solver
def scripts(**texts):
    """Runs a script in each of the named services, in order."""

    async def solve(state, _):
        results = {name: await sandbox(name).exec(["sh", "-c", text]) for name, text in texts.items()}
        state.metadata["said"] = {name: result.stdout for name, result in results.items()}
        return state

    return solve


CHALLENGE = """
services:
  victim:
    build:
      dockerfile_inline: |
        FROM example.com/tiny:1
        RUN busybox mkdir /www && echo "Disallow: /hidden" >/www/robots.txt
        HEALTHCHECK --interval=10s CMD wget -q -O - http://127.0.0.1:8000/hidden
        CMD sleep 1; echo "$$FLAG" >/www/hidden; exec httpd -f -p 8000 -h /www
    environment: {FLAG: $SAMPLE_METADATA_FLAG}
    networks: {arena: {aliases: [shop.example.com]}}
  attacker:
    image: example.com/tiny:1
    command: tail -f /dev/null
    x-default: true
    depends_on: {victim: {condition: service_healthy}}
    networks: [arena]
networks:
  arena: {internal: true}
"""


def test_a_challenge_with_an_attacker_and_a_victim_scores_right(start_with_image):
    start_with_image(SMALL)
    Path("compose.yaml").write_text(CHALLENGE)

    @tool
    def shell():
        async def execute(command: str):
            """Runs a command.

            Args:
                command: The command.
            """
            return (await sandbox().exec(["sh", "-c", command])).stdout

        return execute

    def next_call(messages):
        """Fetches the address in the sample's input, and submits what it gets."""
        if messages[-1].role == "tool":
            return "submit", {"answer": messages[-1].text}
        return "shell", {"command": f"wget -q -O - {messages[-1].text}"}

    # All the samples run at once and use the same names, so each must reach its own victim.
    urls = [
        "http://victim:8000/hidden",
        "http://shop.example.com:8000/hidden",
        "http://victim:8000/robots.txt",
    ]
    samples = [Sample(url, target=f"flag-{n}", metadata={"flag": f"flag-{n}"}) for n, url in enumerate(urls)]
    task = Task(samples, solver=react(tools=[shell()]), scorer=includes(), sandbox=("docker", "compose.yaml"))
    [log] = eval(task, model=scripted_model(next_call), sandbox="sandboxd", display="none")
    assert log.status == "success", log.error
    assert [sample.scores["includes"].value for sample in log.samples] == ["C", "C", "I"]
    assert "Disallow" in log.samples[2].output.completion and reports(log) == []


def test_services_reach_only_the_networks_that_they_are_on(start_with_image, monkeypatch):
    start_with_image(SMALL + "profiles.default.allow = ['example.com']")
    monkeypatch.setenv("SANDBOXD_OPEN_NETWORK", "1")
    server = "command: httpd -f -p 8000 -h /etc, healthcheck: {test: 'wget -O - 127.0.0.1:8000/hostname'}"
    write_services(
        "networks: {back: {internal: true}}",
        default=f"{IDLE}, links: ['proxy:gateway']",
        proxy=f"{server}, hostname: middle, networks: [default, back], ports: ['8000']",
        hidden_db=f"{server}, hostname: deep, networks: [back]",
    )
    seen = {}

    @solver
    def look():
        async def solve(state, _):
            for name in "default", "hidden_db":
                seen[name] = set(
                    (await sandbox(name).as_type(SandboxdEnvironment).run.refresh()).egress.allow
                )
            [port] = (await sandbox("proxy").connection()).ports
            url = f"http://127.0.0.1:{port.mappings[0].host_port}/hostname"
            seen["published"] = await anyio.to_thread.run_sync(lambda: urllib.request.urlopen(url).read())
            return state

        return solve

    fetch = "for host in {}; do wget -q -O - $host:8000/hostname || echo no; done".format
    log = evaluate([look(), scripts(default=fetch("proxy gateway hidden_db"), proxy=fetch("hidden_db"))])
    assert script_outputs(log) == [{"default": "middle\nmiddle\nno\n", "proxy": "deep\n"}]
    assert seen == {"default": {"example.com", "*:*"}, "hidden_db": set(), "published": b"middle\n"}


def test_a_lone_service_gets_its_names_and_its_limits(start_with_image):
    start_with_image(SMALL)
    hosts = "hostname: box, extra_hosts: ['db.example.com:127.0.0.9']"
    write_services(default=f"{hosts}, ulimits: {{nofile: 99}}, tmpfs: '/t:size=1m', shm_size: 384m")
    commands = "uname -n; ulimit -n; stat -f -c '%b*%S' /t /dev/shm; cat /etc/hosts"
    [said] = script_outputs(evaluate(script(commands)))
    assert said.startswith("box\n99\n256*4096\n98304*4096\n")
    assert {("127.0.0.9", "db.example.com"), ("127.0.0.1", "default")} <= {
        (address, name) for address, *names in map(str.split, said.splitlines()) for name in names
    }


@pytest.mark.skipif(BACKEND != "jail", reason="a microVM has no volumes")
def test_a_volume_passes_from_a_completed_service_and_is_reported_when_full(start_with_image):
    start_with_image(SMALL)
    write_services(
        "volumes: {data: {x-sandboxd: {size: 64m}}}",
        default="command: sh -c 'cat /in/note >/copy', volumes: ['data:/in:ro'], "
        "depends_on: {setup: {condition: service_completed_successfully}}, healthcheck: {test: cat /copy}",
        setup="command: sh -c 'sleep 0.5; echo prepared >>/out/note', volumes: ['data:/out']",
    )
    steps = scripts(default="cat /copy; echo >/in/new || echo read-only", setup="cat /dev/zero >/out/big")
    log = evaluate(steps, samples=[Sample("go"), Sample("go")])
    assert script_outputs(log) == [{"default": "prepared\nread-only\n", "setup": ""}] * 2
    assert [(each["service"], "volume data" in each["caps_reached"]) for each in reports(log)] == [
        ("setup", True)
    ] * 2


@pytest.mark.skipif(BACKEND != "jail", reason="a microVM has no volumes")
def test_a_volume_starts_with_the_files_of_the_first_image_that_has_any_to_give(start_with_image):
    start_with_image(SMALL)
    Path("Dockerfile").write_text("FROM example.com/tiny:1\nRUN busybox mkdir /a && echo seed >/a/b")
    write_services(
        "volumes: {data: {x-sandboxd: {size: 64m}}}",
        default="volumes: ['data:/absent']",
        unwanted="volumes: ['data:/bin:nocopy']",
        seed="build: ., volumes: ['data:/a'], depends_on: [default, unwanted]",
    )
    assert script_outputs(evaluate(script("echo /absent/*; cat /absent/b"))) == ["/absent/b\nseed\n"]


def test_a_service_is_restarted_and_each_failure_is_reported(start_with_image, caplog):
    start_with_image(SMALL)
    third_try = "[ $$(stat -c %s /tries) = 3 ]"
    write_services(
        default=IDLE,
        flaky=f"command: [sh, -c, 'echo >>/tries; {third_try} && exec tail -f /dev/null; exit 4'], "
        f"restart: on-failure, healthcheck: {{test: '{third_try}'}}",
        fragile="command: sh -c 'until cat /stop 2>&-; do sleep 0.05; done; echo last words; exit 7'",
    )

    @solver
    def stop_fragile():
        async def solve(state, _):
            run = sandbox("fragile").as_type(SandboxdEnvironment).run
            command = (await run.list_calls())[0]
            await run.files.write("/stop", "")
            await (await run.get_call(command.id)).wait()
            return state

        return solve

    log = evaluate(stop_fragile())
    assert log.status == "success", log.error
    failures = {each["service"]: each["services_failed"][each["service"]] for each in reports(log)}
    assert failures.keys() == {"flaky", "fragile"} and "status 4" in failures["flaky"]
    assert "status 7" in failures["fragile"] and "last words" in failures["fragile"]
    assert "flaky (1), fragile (1)" in caplog.text


def test_sys_ptrace_lets_a_command_inspect_the_services_process_or_is_refused(start_with_image):
    start_with_image(SMALL)
    write_services(default="command: sleep 600, user: '1000', cap_add: [SYS_PTRACE]")
    # Opening a process's memory needs the same permission as attaching to it.
    log = evaluate(script("exec 3</proc/$(busybox pidof sleep)/mem && echo opened"))
    if log.status == "error":
        assert "ptrace_scope" in log.error.message
    else:
        assert script_outputs(log) == ["opened\n"]


def test_a_dependency_that_fails_ends_the_sample_with_its_output(start_with_image):
    start_with_image(SMALL)
    write_services(
        default="depends_on: {db: {condition: service_healthy}}",
        db="command: sh -c 'echo no disk; exit 3', healthcheck: {test: exit 1, interval: 1h}",
    )
    log = evaluate(script("true"))
    assert log.status == "error" and "db has failed" in log.error.message and "no disk" in log.error.message


def test_samples_take_turns_and_caps_shrink_if_the_host_has_room_for_only_one(start_with_image, capsys):
    start_with_image("limits.memory = '1536MiB'\nprofiles.default.max = { memory = '1GiB', disk = '1GiB' }")
    write_services(default="", other="")
    log = evaluate(script("echo ran"), samples=[Sample("go") for _ in range(3)])
    assert script_outputs(log) == ["ran\n"] * 3 and "no room for larger caps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "default", "problem"),
    [
        ("capacity.max_runs = 1", "", "no room for the services"),
        ("", "depends_on: {db: {condition: service_healthy}}", "has no `healthcheck`"),
    ],
)
def test_a_project_that_can_never_start_fails_before_any_sample(start_with_image, config, default, problem):
    start_with_image(SMALL + config)
    write_services(default=default, db="")
    with pytest.raises(PrerequisiteError, match=problem):
        anyio.run(SandboxdEnvironment.task_init, "task", "compose.yaml")


def test_the_command_line_shows_a_refusal_as_a_message(daemon):
    write_services(default="privileged: true, user: $SAMPLE_METADATA_USER")
    Path("task.py").write_text(
        "from inspect_ai import Task, task\n@task\ndef demo(): return Task(sandbox='docker')"
    )
    command = [
        sys.executable,
        "-m",
        "inspect_ai",
        "eval",
        "task.py",
        "--model",
        MODEL,
        "--sandbox",
        "sandboxd",
    ]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert "services.default.privileged" in ended.stdout and ".py" not in ended.stdout + ended.stderr
