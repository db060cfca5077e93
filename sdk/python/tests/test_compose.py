"""Tests of how the Inspect provider reads a compose service. They need no daemon."""

import re

import pytest
from inspect_ai.util import ComposeConfig, ComposeService

from sandboxd import Mount, Tmpfs, Volume, v1
from sandboxd._compose import ComposeError
from sandboxd._compose.service import Healthcheck
from sandboxd.inspect_ai._config import read_project


@pytest.fixture
def plan(tmp_path):
    def plan(service, rest=""):
        (tmp_path / "compose.yaml").write_text(f"services: {{web: {{image: tiny, {service}}}}}\n{rest}")
        metadata = {"a b": "x", "empty": "", "up": "../x", "home": "~/x"}
        return read_project(str(tmp_path / "compose.yaml"), metadata).services["web"]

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
        ("runtime: nvidia", "services.web.runtime: nvidia (a Run has no GPU"),
        ("privileged: true", "services.web.privileged: true ("),
        ("privileged: true, cap_add: [SYS_ADMIN]", "is enough); services.web.cap_add"),
        ("healthcheck: {test: [x]}", "healthcheck.test"),
        ("healthcheck: {test: x, interval: soon}", "healthcheck.interval"),
        ("ports: ['80:http']", "80:http"),
        ("ports: ['70000']", "65535"),
        ("cap_drop: [ALL]", "services.web.cap_drop: ALL"),
        ("security_opt: [seccomp=unconfined]", "services.web.security_opt"),
        ("security_opt: ['no-new-privileges:true']", "services.web.security_opt"),
        ("networks: [absent]", "the network absent"),
        ("networks: {default: {ipv4_address: 10.0.0.2}}", "the daemon chooses"),
        ("networks: [default], network_mode: none", "contradicts"),
        ("depends_on: [absent]", "depends on absent"),
        ("depends_on: [web]", "cycle"),
        ("depends_on: {web: {condition: ready}}", "service_healthy"),
        ("extends: web", "cycle"),
        ("extends: {file: './$SAMPLE_METADATA_UP', service: a}", "SAMPLE_METADATA_UP"),
        ("restart: sometimes", "sometimes"),
        ("tmpfs: '/a:uid=7'", "uid"),
        ("ulimits: {nofile: {soft: 1}}", "ulimits.nofile"),
        ("secrets: [absent]", "absent"),
        ("user: a, user: b", "repeats the key `user`"),
        ("user: [a]", "`user` must be a text"),
        ("user: [", "not valid YAML on line"),
        ("network_mode: host", "services.web.network_mode"),
        ("deploy: {resources: {reservations: {devices: []}}}", "services.web.deploy.resources.reservations"),
        ("deploy: 1", "services.web.deploy"),
        ("x-sandbox: {}", "services.web.x-sandbox"),
        ("x-sandboxd: {alow: []}", "alow"),
        ("x-sandboxd: {allow: example.com}", "allow"),
        ("network_mode: none, x-sandboxd: {allow: [example.com]}", "contradicts"),
        ("volumes: ['named:/data']", "the volume named"),
        ("volumes: ['./a:/data:rshared']", "./a:/data:rshared"),
        ("volumes: [{type: npipe, target: /a}]", "npipe"),
        ("environment: [A: b]", "NAME=VALUE"),
        ("deploy.resources.limits.memory: 1g", "deploy.resources.limits.memory"),
        ("mem_limit: 1g, deploy: {resources: {limits: {memory: 2g}}}", "contradicts"),
        ("tty: maybe", "tty"),
        ("volumes: ['./d/${SAMPLE_METADATA_UP}:/d']", "SAMPLE_METADATA_UP"),
        ("volumes: ['./d/${SAMPLE_METADATA_EMPTY}:/d']", "SAMPLE_METADATA_EMPTY"),
        ("mem_limit: lots", "lots"),
        ("user: '${ABSENT_HERE:?needed}'", "ABSENT_HERE is not set: needed"),
        ("volumes: ['./d/${ABSENT_HERE}:/d']", "ABSENT_HERE"),
        ("user: '${A/b/c}'", "malformed"),
        ("}, db: {image: other", "web, db"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(plan, service, named):
    with pytest.raises(ComposeError, match=re.escape(named)):
        plan(service)


def test_a_misspelt_key_gets_a_suggestion(plan):
    with pytest.raises(ValueError, match="did you mean `depends_on`"):
        plan("depend_on: [db]")


def test_keys_at_the_top_are_checked_too(plan):
    assert plan("", "version: '3'\nx-notes: 1").name == "web"
    with pytest.raises(ValueError, match="cannot honour networks.a.external"):
        plan("", "networks: {a: {external: true}}")


def test_variables_follow_compose(plan):
    text = "$$A $@A_B ${@EMPTY:-d}${@EMPTY-e} ${@A_B:+f} $1 ${@NO:-${@NO-$@A_B}}$@NO".replace(
        "@", "SAMPLE_METADATA_"
    )
    environment = f"environment: {{A: '{text}', B: true, SAMPLE_METADATA_A_B: null, ABSENT_HERE: null}}"
    assert plan(environment).options["env"] == {"A": "$A x d f $1 x", "B": "true", "SAMPLE_METADATA_A_B": "x"}


def test_images_and_volumes_mean_what_they_do_in_docker(plan, tmp_path):
    options = plan("volumes: ['./a:/a', {type: bind, source: /b, target: /b, read_only: true}]").options
    assert options["image"] == "tiny:latest"
    assert options["mounts"] == [Mount(f"{tmp_path}/a", "/a", True), Mount("/b", "/b", False)]
    assert plan("x-local: true").pull_policy == "never"


def test_volumes_and_tmpfs_are_read_in_both_syntaxes(plan):
    volumes = "volumes: ['data:/a:ro,z', /b, {type: tmpfs, target: /c, tmpfs: {size: 1m, mode: 0700}}]"
    made = plan(f"{volumes}, tmpfs: '/d:size=2m,mode=755'", "volumes: {data: {x-sandboxd: {size: 1g}}}")
    assert made.volumes[0] == Volume("data", "/a", True, 1 << 30) and made.volumes[1].target == "/b"
    assert made.options["tmpfs"] == [Tmpfs("/d", 2 << 20, 0o755), Tmpfs("/c", 1 << 20, 0o700)]


def test_ports_hosts_and_limits_are_read_in_every_syntax(plan):
    ports = "ports: [80, '81:82', '[::1]:90-91:92-93', '127.0.0.1::94', {target: 95, published: 96}, 53/udp]"
    hosts = "extra_hosts: ['a:::1', 'b=[::2]', 'c:host-gateway']"
    made = plan(f"{ports}, {hosts}, cpuset: '0', ulimits: {{stack: -1, nofile: {{soft: 9, hard: 1000000}}}}")
    assert made.ports == [(80, 0), (82, 81), (92, 90), (93, 91), (94, 0), (95, 96)]
    assert made.options["extra_hosts"] == {"a": "::1", "b": "::2", "c": "127.0.0.1"}
    assert (made.options["cpus"], made.options["ulimits"]) == (1, {"stack": (-1, -1), "nofile": (9, 65536)})
    assert all(words in str(made.warnings) for words in ["host-gateway", "65536 open files", "53/udp"])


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

    options = read_project(config(cpus=0.5, **{"x-sandboxd": {"disk": "2G"}}), {}).services["default"].options
    assert (options["cpus"], options["disk"]) == (0.5, "2G")
    with pytest.raises(ValueError, match="services.default.read_only"):
        read_project(config(read_only=True), {})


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


def test_a_healthcheck_has_the_images_settings_and_then_dockers_defaults(plan):
    def check(keys, **of_image):
        return plan(f"healthcheck: {{{keys}}}").effective_healthcheck(v1.Image(healthcheck=of_image))

    assert check("test: a b") == Healthcheck(["/bin/sh", "-c", "a b"], 30, 30, 3, 0)
    given = "test: [CMD, a], interval: 1m30s, timeout: 500ms, retries: 7, start_period: 2s"
    assert check(given, test=["CMD", "b"]) == Healthcheck(["a"], 90, 0.5, 7, 2)
    assert check("interval: 1s", test=["CMD", "b"], retries=9) == Healthcheck(["b"], 1, 30, 9, 0)
    assert check("test: [NONE]", test=["CMD", "b"]) is check("disable: true", test=["CMD", "b"]) is None
    assert check("") is check("", test=["NONE"]) is None


def test_the_open_network_reaches_every_build_but_no_offline_service(plan, monkeypatch):
    def rules(service):
        made = plan(f"build: ., {service}")
        return made.build.options["allow"], made.options.get("allow", ())

    assert rules("") == ((), ())
    assert rules("network_mode: none, x-sandboxd: {allow: [example.com]}") == (("example.com",), ())
    monkeypatch.setenv("SANDBOXD_OPEN_NETWORK", "1")
    assert rules("") == (("*:*",), ("*:*",))
    assert rules("network_mode: none") == (("*:*",), ())
    assert plan("", "networks: {default: {internal: true}}").options["allow"] == ()
    assert plan("networks: [default, a]", "networks: {a: {internal: true}}").options["allow"] == ("*:*",)
