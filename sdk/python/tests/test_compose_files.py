"""Tests of how several compose files and services become one project. They need no daemon."""

import pytest

from sandboxd import Mount
from sandboxd._compose import ComposeError, load_project


@pytest.fixture
def load(tmp_path):
    def load(files, *sources, **variables):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        sources = [tmp_path / each if isinstance(each, str) else each for each in sources or ["a.yaml"]]
        return load_project(sources, variables=variables, open_network=False)

    return load


def test_files_are_merged_as_the_specification_says(load, tmp_path):
    first = """
    services:
      web:
        image: a
        command: [one]
        environment: [A=1, B=1, C=1]
        volumes: ['./x:/x:ro', './y:/y']
        ports: ['80']
        tmpfs: /t
        user: someone
    """
    second = """
    services:
      web:
        command: [two]
        environment: {B: 2, C: !reset null}
        volumes: ['./z:/x']
        ports: !override ['81']
        tmpfs: [/u]
        user: !reset null
    """
    third = {"services": {"web": {"cpus": 2, "tty": True, "ports": [82]}}}
    web = load({"a.yaml": first, "sub/b.yaml": second}, "a.yaml", "sub/b.yaml", third).services["web"]
    assert (web.command, web.ports, web.has_terminal) == (["two"], [(81, 0), (82, 0)], True)
    assert [web.options[key] for key in ("env", "user", "cpus")] == [{"A": "1", "B": "2"}, None, 2]
    assert web.options["mounts"] == [Mount(f"{tmp_path}/z", "/x", True), Mount(f"{tmp_path}/y", "/y", True)]
    assert [tmpfs.target for tmpfs in web.options["tmpfs"]] == ["/t", "/u"]


def test_extended_and_included_files_keep_their_own_folders_and_variables(load, tmp_path):
    files = {
        "a.yaml": "include: [db/a.yaml]\n"
        "services: {web: {extends: {file: base/a.yaml, service: b}, environment: [B=2], links: ['db:sql']}}",
        "base/a.yaml": "services: {a: {build: ., environment: [A=1, B=1]}, b: {extends: a}, c: {pid: host}}",
        "db/a.yaml": "services: {db: {image: 'db:$TAG', container_name: $NAME, secrets: [key]}}\n"
        "secrets: {key: {file: key.txt}}",
        "db/.env": "TAG=7\nNAME=ignored",
    }
    services = load(files, NAME="store").services
    assert list(services) == ["db", "web"]
    db, web = services.values()
    assert (web.build.context, web.options["env"]) == (tmp_path / "base", {"A": "1", "B": "2"})
    assert (db.options["image"], db.networks) == ("db:7", {"default": ["db", "store", "sql"]})
    assert db.options["mounts"] == [Mount(f"{tmp_path}/db/key.txt", "/run/secrets/key")]


def test_a_service_of_an_inactive_profile_is_neither_checked_nor_started(load):
    files = {
        "a.yaml": "services: {web: {image: a, depends_on: {extra: {required: false}}},"
        " extra: {image: a, profiles: [more]}, gpu: {image: a, profiles: [gpu], gpus: all, env_file: absent}}"
    }
    assert list(load(files).services) == ["web"]
    assert list(load(files, COMPOSE_PROFILES="other,more").services) == ["extra", "web"]
    with pytest.raises(ComposeError, match="services.gpu.gpus"):
        load(files, COMPOSE_PROFILES="gpu")


def test_a_service_can_use_the_image_that_another_builds(load):
    services = load({"a.yaml": "services: {a: {image: own}, b: {image: 'own:latest', build: .}}"}).services
    assert services["a"].build is services["b"].build is not None


def test_an_unset_variable_is_empty_and_gives_a_warning(load):
    project = load({"a.yaml": "services: {web: {image: a, environment: ['A=x$ABSENT']}}"})
    assert project.services["web"].options["env"] == {"A": "x"} and "ABSENT" in project.warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same_project(load, encoding):
    text = "services:\n  web:\n    image: a\n    command: |\n      echo 'é\n      x'\n"
    assert load({"a.yaml": text.replace("\n", "\r\n").encode(encoding)}) == load({"a.yaml": text})


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({}, "cannot read"),
        ({"a.yaml": ""}, "`services`"),
        ({"a.yaml": "services: {a: {image: é}}".encode("latin-1")}, "not UTF-8"),
        ({"a.yaml": "services: &a {a: *a}"}, "contains itself"),
        ({"a.yaml": "[" * 1000 + "]" * 1000}, "nested too deeply"),
        (
            {"a.yaml": f"x-a: &a [{'0,' * 110}]\nx-b: &b [{'*a,' * 110}]\nx-c: [{'*b,' * 110}]"},
            "1,000,000 values",
        ),
        ({"a.yaml": "include: [a.yaml]"}, "cycle"),
        (
            {"a.yaml": "include: [b]\nservices: {a: {image: a}}", "b": "services: {a: {image: b}}"},
            "services.a",
        ),
        ({"a.yaml": "include: [b]", "b": "services: {a: {image: b, privileged: true}}"}, "a.privileged"),
        ({"a.yaml": "services: {a: {image: a, links: ['b:c']}, b: {image: a}, c: {image: a}}"}, "`links`"),
    ],
)
def test_a_bad_project_is_refused_with_the_file_and_the_cause(load, files, named):
    with pytest.raises(ComposeError, match=f"a.yaml.*{named}"):
        load(files)
