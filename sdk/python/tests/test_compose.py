"""Tests of how the Inspect provider reads a compose file. They need no daemon."""

import re

import pytest
from inspect_ai.util import ComposeConfig, ComposeService

from sandboxd import Mount, v1
from sandboxd.inspect_ai._compose import make_plan


@pytest.fixture
def plan(tmp_path):
    def plan(service, rest=""):
        (tmp_path / "compose.yaml").write_text(f"services: {{web: {{image: tiny, {service}}}}}\n{rest}")
        return make_plan(str(tmp_path / "compose.yaml"), {"a b": "x", "empty": "", "up": "../x"})

    return plan


@pytest.mark.parametrize(
    ("service", "named"),
    [
        ("build: .", "services.web.build"),
        ("privileged: true, cap_add: [SYS_ADMIN]", "services.web.privileged; services.web.cap_add"),
        ("healthcheck: {test: x}", "services.web.healthcheck"),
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
    assert plan("", "version: '3'\nx-notes: 1").service == "web"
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
        make_plan(config(cpus=0.5, **{"x-sandboxd": {"disk": "2G"}}), {}).options.items()
        >= {"cpus": 0.5, "disk": "2G"}.items()
    )
    with pytest.raises(ValueError, match="services.default.read_only"):
        make_plan(config(read_only=True), {})
