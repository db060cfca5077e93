"""Tests of how the Inspect provider reads a compose file. They need no daemon."""

import re

import pytest
from inspect_ai.util import ComposeConfig, ComposeService

from harness import EVALS
from sandboxd import Mount, v1
from sandboxd._compose.file import ComposeFile
from sandboxd._compose.service import Healthcheck
from sandboxd.inspect_ai._config import read_service


@pytest.fixture
def plan(tmp_path):
    def plan(service, rest=""):
        (tmp_path / "compose.yaml").write_text(f"services: {{web: {{image: tiny, {service}}}}}\n{rest}")
        return read_service(
            str(tmp_path / "compose.yaml"), {"a b": "x", "empty": "", "up": "../x", "home": "~/x"}
        )

    return plan


@pytest.mark.parametrize(
    ("service", "named"),
    [
        ("build: {ssh: [default]}", "services.web.build.ssh"),
        ("build: 'https://example.com/a.git'", "local folder"),
        ("build: './${SAMPLE_METADATA_UP}'", "SAMPLE_METADATA_UP"),
        ("env_file: './$SAMPLE_METADATA_UP'", "SAMPLE_METADATA_UP"),
        ("env_file: '$SAMPLE_METADATA_HOME'", "SAMPLE_METADATA_HOME"),
        ("env_file: absent.env", "absent.env does not exist"),
        ("env_file: [{path: a, format: raw}]", "format"),
        ("volumes: ['/var/run/docker.sock:/var/run/docker.sock']", "Docker socket"),
        ("runtime: nvidia", "services.web.runtime (a Run has no GPU"),
        ("privileged: true", "services.web.privileged ("),
        ("privileged: true, cap_add: [SYS_ADMIN]", "is enough); services.web.cap_add"),
        ("healthcheck: {test: [x]}", "healthcheck.test"),
        ("healthcheck: {test: x, interval: soon}", "healthcheck.interval"),
        ("ports: ['80:80']", "services.web.ports"),
        ("network_mode: host", "services.web.network_mode"),
        ("deploy: {resources: {reservations: {devices: []}}}", "services.web.deploy.resources.reservations"),
        ("deploy: 1", "services.web.deploy"),
        ("x-sandbox: {}", "services.web.x-sandbox"),
        ("x-sandboxd: {alow: []}", "alow"),
        ("x-sandboxd: {allow: example.com}", "allow"),
        ("network_mode: none, x-sandboxd: {allow: [example.com]}", "contradicts"),
        ("volumes: ['named:/data']", "named:/data"),
        ("volumes: ['./a:/data:z']", "./a:/data:z"),
        ("volumes: [{type: tmpfs, target: /a}]", "tmpfs"),
        ("environment: [A: b]", "NAME=VALUE"),
        ("deploy.resources.limits.memory: 1g", "deploy.resources.limits.memory"),
        ("mem_limit: 1g, deploy: {resources: {limits: {memory: 2g}}}", "contradicts"),
        ("tty: maybe", "tty"),
        ("volumes: ['./d/${SAMPLE_METADATA_UP}:/d']", "SAMPLE_METADATA_UP"),
        ("volumes: ['./d/${SAMPLE_METADATA_EMPTY}:/d']", "SAMPLE_METADATA_EMPTY"),
        ("mem_limit: lots", "lots"),
        ("user: '${ABSENT_HERE}'", "ABSENT_HERE"),
        ("user: '${A:-${B}}'", "nested"),
        ("}, db: {image: other", "web, db"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(plan, service, named):
    with pytest.raises(ValueError, match=re.escape(named)):
        plan(service)


def test_keys_at_the_top_are_checked_too(plan):
    assert plan("", "version: '3'\nx-notes: 1").name == "web"
    with pytest.raises(ValueError, match="cannot honour networks"):
        plan("", "networks: {}")


def test_variables_follow_compose(plan):
    text = "$$A $@A_B ${@EMPTY:-d}${@EMPTY-e} ${@A_B:+f} $1".replace("@", "SAMPLE_METADATA_")
    environment = f"environment: {{A: '{text}', B: true, SAMPLE_METADATA_A_B: null, ABSENT_HERE: null}}"
    assert plan(environment).options["env"] == {"A": "$A x d f $1", "B": "true", "SAMPLE_METADATA_A_B": "x"}


def test_images_and_volumes_mean_what_they_do_in_docker(plan, tmp_path):
    options = plan("volumes: ['./a:/a', {type: bind, source: /b, target: /b, read_only: true}]").options
    assert options["image"] == "tiny:latest"
    assert options["mounts"] == [Mount(f"{tmp_path}/a", "/a", True), Mount("/b", "/b", False)]
    assert plan("x-local: true").must_not_pull


def test_values_stay_as_they_were_written(plan):
    made = plan("user: 1000:50, environment: {A: NO, B: 1.10, C: 010}, tty: 'false'")
    assert (made.options["user"], made.options["env"], made.has_terminal) == (
        "1000:50",
        {"A": "NO", "B": "1.10", "C": "010"},
        False,
    )


@pytest.mark.parametrize(
    ("service", "argv"),
    [
        ("", ["entry", "default"]),
        ("command: a b", ["entry", "a", "b"]),
        ("entrypoint: [own]", ["own"]),
        ("entrypoint: []", []),
    ],
)
def test_the_command_is_put_together_as_in_docker(plan, service, argv):
    assert plan(service).argv(v1.Image(entrypoint=["entry"], cmd=["default"])) == argv


def test_a_compose_config_is_read_as_a_file_is():
    def config(**keys):
        return ComposeConfig(services={"default": ComposeService(image="tiny:1", **keys)})

    assert (
        read_service(config(cpus=0.5, **{"x-sandboxd": {"disk": "2G"}}), {}).options.items()
        >= {"cpus": 0.5, "disk": "2G"}.items()
    )
    with pytest.raises(ValueError, match="services.default.read_only"):
        read_service(config(read_only=True), {})


@pytest.mark.parametrize("save", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_env_files_are_read_in_order_however_they_were_saved(plan, tmp_path, save):
    (tmp_path / ".env").write_bytes(save("FROM_DOTENV=dot\n"))
    lines = ["A=1 # note", "", "export B='$A'", 'C="${A} $FROM_DOTENV"', "ABSENT_HERE", "D=first", "E=first"]
    (tmp_path / "a.env").write_bytes(save("\n".join(lines)))
    (tmp_path / "b.env").write_bytes(save("D=second\n"))
    made = plan(
        "env_file: [a.env, {path: b.env}, {path: c.env, required: false}], environment: [E=$FROM_DOTENV]"
    )
    assert made.options["env"] == {"A": "1", "B": "$A", "C": "1 dot", "D": "second", "E": "dot"}


@pytest.mark.parametrize("content", [b'A="hunter2', b"A=$hunter2", "A=hunter2".encode("utf-16")])
def test_a_bad_env_file_is_refused_without_showing_its_content(plan, tmp_path, content):
    (tmp_path / "a.env").write_bytes(content)
    with pytest.raises(ValueError, match="a.env") as refused:
        plan("env_file: a.env")
    assert "hunter2" not in str(refused.value)


def test_a_dotenv_file_that_is_not_needed_is_not_read(plan, tmp_path):
    (tmp_path / ".env").write_text("PASSWORD=ab$cd")
    assert plan("command: echo $$HOME $SAMPLE_METADATA_A_B").command == ["echo", "$HOME", "x"]


def test_a_healthcheck_has_dockers_defaults(plan):
    assert plan("healthcheck: {test: a b}").healthcheck == Healthcheck(["/bin/sh", "-c", "a b"], 30, 30, 3, 0)
    given = "test: [CMD, a], interval: 1m30s, timeout: 500ms, retries: 7, start_period: 2s"
    assert plan(f"healthcheck: {{{given}}}").healthcheck == Healthcheck(["a"], 90, 0.5, 7, 2)
    assert (
        plan("healthcheck: {test: [NONE]}").healthcheck
        is plan("healthcheck: {disable: true}").healthcheck
        is None
    )


def test_the_open_network_reaches_every_build_but_no_offline_service(plan, monkeypatch):
    def rules(service):
        made = plan(f"build: ., {service}")
        return made.build.options["allow"], made.options.get("allow", ())

    assert rules("") == ((), ())
    assert rules("network_mode: none, x-sandboxd: {allow: [example.com]}") == (("example.com",), ())
    monkeypatch.setenv("SANDBOXD_OPEN_NETWORK", "1")
    assert rules("") == (("*:*",), ("*:*",))
    assert rules("network_mode: none") == (("*:*",), ())


def test_the_compose_files_of_inspect_evals_pass_the_check_or_name_what_they_need():
    root, evals, needs = EVALS / "inspect_evals", set(), {}
    for path in sorted(root.rglob("*compose*.y*ml")):
        evals.add(name := path.relative_to(root).parts[0])
        try:
            ComposeFile.load(path)
        except ValueError as error:
            needs[name] = needs.get(name, "") + str(error).removeprefix(str(path))
    expected = {
        "one service": "agentdojo cybench cybergym gdm_in_house_ctf gdm_self_proliferation "
        "gdm_self_reasoning theagentcompany",
        "no GPU": "compute_eval kernelbench",
        "privileged": "core_bench livecodebench_pro",
        "ports": "osworld",
        "cap_add": "threecb",
    }
    expected = {name: need for need, names in expected.items() for name in names.split()}
    assert (len(evals), needs.keys()) == (26, expected.keys())
    assert [name for name, need in expected.items() if need not in needs[name]] == []
