"""Runs tasks with `harbor run`. Harbor is slow to start, so the tasks are grouped into a few jobs."""

import json
import shutil
import signal
import time

import pytest
from jobs import DOCKERFILE, REACH, Harbor, write, write_task

import sandboxd
from harness import eventually

COMPOSE = """
services:
  main:
    depends_on: {store: {condition: service_healthy}}
    environment: {STORE: "${STORE_NAME}"}
  store:
    image: ubuntu:24.04
    command: sh -c 'mkdir /data && echo 42 >/data/index.html && exec httpd -f -vv -h /data 2>/requests'
    healthcheck: {test: "wget -qO /dev/null http://127.0.0.1/", interval: 1s, retries: 300}
"""
COMPOSE_CONFIG = """
artifacts = ["/app/answer", {source = "/count", service = "store"}]
environment = {network_mode = "no-network", env = {STORE_NAME = "store"}}
verifier.environment_mode = "separate"
verifier.collect = [{service = "store", command = "grep -c url:/index.html /requests >/count"}]
"""
PHASES_CONFIG = """
environment.network_mode = "allowlist"
environment.allowed_hosts = ["listed.example.com", "2000::/3"]
environment.healthcheck = {command = "test -e /started", interval_sec = 0.1, retries = 3000}
agent.network_mode = "no-network"
verifier.network_mode = "public"
"""
PRIVATE_CONFIG = 'environment = {network_mode = "allowlist", allowed_hosts = ["192.0.2.10"]}\n'
REPOSITORY_CONFIG = """
artifacts = [
  "/app", {source = "/other", exclude = ["*.md"]},
  "/app/.git", "/app/.git/config",
  "/single/.git/hooks/pre-commit", "/single/.git/config",
  "/late/.git", "/late",
]
verifier.environment_mode = "separate"
"""
# The agent also puts an archive of its own where the environment would, with a file that is excluded.
REPOSITORY_SOLUTION = """
mkdir -p .git/hooks /other
echo hook >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit
printf '[remote "origin"]\\nurl = https://example.com/a\\n' >.git/config
ln -s /tests/test.sh link
for folder in /single /late; do mkdir $folder; cp -r .git $folder; done
touch /other/kept notes.md; tar -cf /other/.sandboxd-unfiltered.tar notes.md
"""
REPOSITORY_CHECK = """
for git in /app/.git /single/.git /late/.git; do
  test -x $git/hooks/pre-commit && grep -qx hook $git/hooks/pre-commit && grep -q origin $git/config &&
    [[ $(ls -A $git | xargs) == "config hooks" ]] || { echo "$git is filtered"; failed=1; }
done
ls -A /app /other; test -z "$failed"
"""
REACH_ALL = "reach listed; reach granted; reach other"
# The entrypoint shows what a service can reach when it starts, before Harbor's first command.
PHASES_FILES = {
    "environment/Dockerfile": f'{DOCKERFILE}COPY start /\nENTRYPOINT ["bash", "/start"]\n',
    "environment/start": f'{REACH}({REACH_ALL}) >/started.new; mv /started.new /started; exec "$@"\n',
}


@pytest.fixture(scope="module")
def harbor(tmp_path_factory):
    harbor = Harbor(tmp_path_factory.mktemp("harbor"))
    yield harbor
    harbor.close()


def write_phases_task(folder):
    write_task(folder, PHASES_CONFIG, REACH_ALL, f"cat /started; echo then; {REACH_ALL}", PHASES_FILES)


@pytest.fixture(scope="module")
def open_job(harbor):
    """A job with SANDBOXD_OPEN_NETWORK=1, which the template needs to install pytest."""
    tasks = harbor.folder / "open"
    for name, answer in ("right", 42), ("wrong", 41):
        task = shutil.copytree(harbor.template, tasks / name)
        config = (task / "task.toml").read_text().replace("artifacts = []", 'artifacts = ["/app"]')
        test = "def test_answer():\n    assert open('/app/answer').read() == '42\\n'\n"
        solve = f"#!/bin/bash\necho {answer} >answer\n"
        files = {"task.toml": config.replace("example/template", f"example/{name}"), "instruction.md": "Go."}
        write(task, files | {"tests/test_outputs.py": test, "solution/solve.sh": solve})
    write_phases_task(tasks / "phases")
    return harbor.run(tasks, SANDBOXD_OPEN_NETWORK="1")


@pytest.fixture(scope="module")
def job(harbor):
    """A job with the default settings."""
    tasks = harbor.folder / "default"
    steps = harbor.init("steps", "--steps", "2", "--no-pytest", "--no-package", "--verifier-mode", "shared")
    for name, second in ("steps-right", "echo two >>notes"), ("steps-wrong", "echo two >notes"):
        task = shutil.copytree(steps, tasks / name)
        for step, solve, notes in ("step-1", "echo one >notes", "one"), ("step-2", second, "one two"):
            test = f'[[ $(xargs <notes) == "{notes}" ]]\necho $((! $?)) >/logs/verifier/reward.txt\n'
            scripts = {
                "solution/solve.sh": f"#!/bin/bash\n{solve}\n",
                "tests/test.sh": f"#!/bin/bash\n{test}",
            }
            write(task / "steps" / step, scripts | {"instruction.md": "Go."})
    for name, solve in (
        ("compose-right", "wget -qO answer http://$STORE/index.html"),
        ("compose-wrong", "echo 42 >answer"),
    ):
        files = {"environment/Dockerfile": DOCKERFILE, "environment/docker-compose.yaml": COMPOSE}
        files["tests/Dockerfile"] = f"{DOCKERFILE}COPY --chmod=755 . /tests/\n"
        write_task(tasks / name, COMPOSE_CONFIG, solve, "[[ $(cat answer /count | xargs) == '42 1' ]]", files)
    write_task(
        tasks / "image",
        "agent.user = 'agent'\nartifacts = [{source = '/solution', exclude = ['*.md']}]\n"
        "environment = {docker_image = 'ubuntu:24.04', workdir = '/srv/work', env = {PRICE = '$5 and $x'}}\n",
        'whoami; pwd; cat input; echo "$PRICE" >&2; cd /logs/artifacts; mkdir sub; echo kept >sub/file\n'
        "ln -s /etc/passwd link",
        "[[ $(whoami) == root && $(stat -c %u /tests/test.sh) == 0 ]]",
        {"environment/input": "uploaded\n", "solution/notes.md": ""},
    )
    write_task(
        tasks / "limits",
        "environment = {cpus = 0.5, memory_mb = 64, storage_mb = 32}\n",
        "dd if=/dev/zero of=/dev/null bs=128M count=1; echo memory $?",
        "dd if=/dev/zero of=big bs=1M count=64; status=$?; rm big; nproc; exit $status",
    )
    write_task(
        tasks / "unlimited",
        solve="dd if=/dev/zero of=/dev/null bs=700M count=1 && touch done",
        check="ls done",
    )
    write_task(
        tasks / "timeout",
        "verifier.collect = [{command = 'httpd -h /solution; sleep 600', timeout_sec = 1}]\n",
        check="for _ in {1..600}; do wget -qO- http://127.0.0.1/solve.sh && exit; sleep 0.1; done; false",
    )
    files = {"environment/Dockerfile": DOCKERFILE}
    verifier = {"tests/Dockerfile": f"{DOCKERFILE}COPY --chmod=755 . /tests/\n"}
    write_task(
        tasks / "repository", REPOSITORY_CONFIG, REPOSITORY_SOLUTION, REPOSITORY_CHECK, files | verifier
    )
    for name, keys in ("privileged", "privileged: true"), ("greedy", "environment: [CANARY]"):
        compose = {"environment/docker-compose.yaml": f"services: {{main: {{{keys}}}}}"}
        write_task(tasks / name, files=files | compose)
    write_task(tasks / "private", PRIVATE_CONFIG)
    write_phases_task(tasks / "phases")
    return harbor.run(tasks, CANARY="1")


def test_the_task_template_scores_a_right_and_a_wrong_solution(open_job):
    assert (open_job["right"].reward, open_job["wrong"].reward) == (1, 0)
    assert json.loads(open_job["wrong"].read("verifier/ctrf.json"))["results"]["summary"]["failed"] == 1
    assert "sandboxd:" not in open_job.output


def test_a_multi_step_task_keeps_its_files_and_scores_each_step(job):
    def rewards(trial):
        return [step["verifier_result"]["rewards"]["reward"] for step in trial.result["step_results"]]

    assert (rewards(job["steps-right"]), rewards(job["steps-wrong"])) == ([1, 1], [1, 0])


def test_a_separate_verifier_gets_the_evidence_of_a_second_service(job):
    assert (job["compose-right"].reward, job["compose-wrong"].reward) == (1, 0)
    assert "sandboxd: compose" not in job.output


def test_a_prebuilt_image_gets_the_tasks_files_users_and_variables(job):
    assert job["image"].read("agent/oracle.txt") == "agent\n/srv/work\nuploaded\n$5 and $x\n"
    assert job["image"].reward == 1


def test_artifacts_are_downloaded_without_excluded_files_or_symlinks_to_this_machine(job):
    artifacts = job["image"].folder / "artifacts/logs/artifacts"
    assert [path.name for path in artifacts.iterdir()] == ["sub"]
    assert (artifacts / "sub/file").read_text() == "kept\n"
    assert [path.name for path in (job["image"].folder / "artifacts/solution").iterdir()] == ["solve.sh"]
    assert "files not downloaded: /logs/artifacts/link" in job["image"].read("trial.log")


def test_a_separate_verifier_gets_git_hooks_and_config_but_this_machine_does_not(job):
    trial = job["repository"]
    assert trial.read("verifier/test-stdout.txt").split() == ["/app:", ".git", "notes.md", "/other:", "kept"]
    assert trial.reward == 1
    assert not (trial.folder / "artifacts/app/.git/hooks/pre-commit").exists()
    assert "origin" not in trial.read("artifacts/app/.git/config")
    for name in "hooks/pre-commit", "config":
        path = trial.folder / "artifacts/single/.git" / name
        assert all(line.startswith("# ") for line in path.read_text().splitlines())
        assert not path.stat().st_mode & 0o111


def test_a_task_gets_no_variable_and_no_private_address_that_its_user_has_not_granted(job):
    assert "reads the variable CANARY" in job["greedy"].error and "trust_tasks" in job["greedy"].error
    assert "192.0.2.10, which is not a public address" in job["private"].error


def test_limits_are_enforced_and_reported(job):
    trial = job["limits"]
    assert trial.reward == 0 and trial.read("agent/oracle.txt").endswith("memory 137\n")
    assert "caps reached: disk, memory" in trial.read("trial.log")
    assert f"  {trial.folder.name}: caps reached: disk, memory\n" in job.output


def test_a_task_without_limits_gets_more_than_the_profiles_default(job):
    assert job["unlimited"].reward == 1


def test_a_server_outlives_the_timeout_of_its_command_as_in_docker(job):
    assert "Command timed out after 1 seconds" in job["timeout"].read("trial.log")
    assert job["timeout"].reward == 1


def test_each_phase_gets_exactly_its_network(open_job):
    trial = open_job["phases"]
    assert trial.read("agent/oracle.txt") == ""
    assert trial.read("verifier/test-stdout.txt").split() == ["listed", "then", "listed", "granted", "other"]


def test_the_public_network_needs_the_setting_and_only_its_denials_are_reported(job):
    trial = job["phases"]
    assert trial.read("verifier/test-stdout.txt").split() == ["listed", "then", "granted"]
    assert "hosts denied: listed.example.com, other.example.com\n" in trial.read("trial.log")
    assert f"  {trial.folder.name}: hosts denied: listed.example.com, other.example.com\n" in job.output
    assert job.output.count("a task asks for the public network") == 1


def test_a_privileged_task_fails_alone_before_its_agent_starts(job):
    assert "services.main.privileged" in job["privileged"].error
    assert job["privileged"].result["agent_execution"] is None


def start_endless_job(harbor, tasks):
    """Starts a job, and returns its process and its Run once the agent is at work."""
    write_task(tasks / "endless", solve="touch /working; sleep 600")
    process = harbor.start(tasks)

    def working_run():
        assert process.poll() is None, process.stdout.read()
        runs = harbor.daemon.run_ids()
        return [
            run
            for run in runs
            if not harbor.daemon.cli("exec", run, "ls", "/working", check=False).returncode
        ]

    return process, eventually(working_run)[0]


def test_ctrl_c_leaves_nothing_behind(harbor, tmp_path):
    process, _ = start_endless_job(harbor, tmp_path / "tasks")
    assert len(harbor.leftovers()) == 2
    process.send_signal(signal.SIGINT)
    output = process.communicate()[0]
    assert harbor.leftovers() == [], output


def test_a_killed_jobs_run_expires_and_the_next_job_removes_its_image(harbor, tmp_path):
    process, run_id = start_endless_job(harbor, tmp_path / "tasks")
    process.kill()
    process.communicate()
    with sandboxd.Client(harbor.daemon.address) as client:
        run = client.get_run(run_id)
        assert run.info.expire_time.seconds <= time.time() + 300
        run.destroy()
    assert len(harbor.leftovers()) == 1

    # `run` checks that nothing is left. This job also tests the options.
    compose = {"environment/docker-compose.yaml": "services: {main: {environment: [CANARY]}}"}
    check = 'reach listed && reach granted && ! reach other && test -n "$CANARY"'
    write_task(tmp_path / "next/next", check=check, files={"environment/Dockerfile": DOCKERFILE} | compose)
    options = ["allow=example.org,listed.example.com:*", "profile=default", "trust_tasks=true"]
    job = harbor.run(tmp_path / "next", *(f"--ek={option}" for option in options), CANARY="1")
    assert job["next"].reward == 1


def test_a_task_that_needs_a_gpu_is_refused_with_the_way_forward(harbor, tmp_path):
    write_task(tmp_path / "gpu/gpu", "environment.gpus = 1\n")
    job = harbor.run(tmp_path / "gpu")
    assert job.status != 0 and "needs a GPU" in job.output and "--override-gpus 0" in job.output
