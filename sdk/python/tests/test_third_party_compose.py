"""Tests of what a compose file from a third party may use. They need no daemon."""

import pytest

from sandboxd._compose.third_party import check_third_party
from sandboxd._compose.values import NotGranted


@pytest.fixture
def check(tmp_path):
    """Checks a file in the folder `task`. The file `canary` is beside that folder."""
    root = tmp_path.resolve() / "task"
    (root / "sub").mkdir(parents=True)
    (tmp_path / "canary").write_text("A=1")
    for link in "link", "sub/.env":
        (root / link).symlink_to(tmp_path / "canary")
    (root / "own.env").write_text("A=$DECLARED")
    (root / "greedy.env").write_text("KEY")
    (root / "empty.yaml").write_text("services: {}")

    def check(service, rest=""):
        (root / "a.yaml").write_text(f"services: {{web: {{image: a, {service}}}}}\n{rest}")
        granted, withheld = {"DECLARED": "1"}, {"DECLARED": "2", "KEY": "3"}
        check_third_party([root / "a.yaml"], folder=root, root=root, granted=granted, withheld=withheld)

    return check


@pytest.mark.parametrize(
    ("service", "rest", "named"),
    [
        ("env_file: ../canary", "", "canary"),
        ("env_file: link", "", "link"),
        ("build: ..", "", "leads out"),
        ("build: {dockerfile: ../canary}", "", "canary"),
        ("volumes: ['../canary:/a']", "", "canary"),
        ("extends: {file: ../canary, service: a}", "", "canary"),
        ("", "secrets: {a: {file: ../canary}}", "canary"),
        ("", "include: [link]", "link"),
        ("", "include: [{path: empty.yaml, env_file: ../canary}]", "canary"),
        ("", "include: [{path: empty.yaml, project_directory: sub}]", ".env"),
        ("command: 'echo ${KEY:-none}'", "", "KEY"),
        ("environment: [KEY]", "", "KEY"),
        ("build: {args: [KEY]}", "", "KEY"),
        ("env_file: greedy.env", "", "KEY"),
        ("x-sandboxd: {host_ports: [8080]}", "", "host_ports"),
        ("x-sandboxd: {allow: [example.com]}", "", "allow"),
        ("x-sandboxd: {backend: jail}", "", "backend"),
    ],
)
def test_only_the_files_own_folder_and_variables_can_be_used(check, service, rest, named):
    check("build: ., env_file: own.env, volumes: ['./sub:/a'], user: '${ABSENT:-a}', x-sandboxd: {pids: 9}")
    with pytest.raises(NotGranted, match=named):
        check(service, rest)
