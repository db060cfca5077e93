"""Tests how the test host's work is divided into shares, with the real test programs of the two suites."""

import hashlib
import json
import os
import shutil
from collections import Counter

import pytest

SUITES = ["contract", "corpus"]


@pytest.fixture(scope="module")
def programs(checkout, run):
    command = "cargo build --locked --workspace --bins --test contract --test corpus --message-format=json"
    built = map(json.loads, run(*command.split(), cwd=checkout).splitlines())
    return {item["target"]["name"]: item["executable"] for item in built if item.get("executable")}


@pytest.fixture(scope="module")
def shares(checkout, run):
    return int(run(checkout / "tests/host/choose-share", "0" * 40).partition("/")[2])


def parse_names(listing):
    return [line.removesuffix(": test") for line in listing.splitlines() if line.endswith(": test")]


@pytest.fixture(params=SUITES)
def program(programs, request):
    return programs[request.param]


@pytest.fixture
def select(program, checkout, run, tmp_path):
    """Returns a function that lists the tests that run-share would run."""
    shutil.copy(checkout / "tests/host/run-share", tmp_path)
    (tmp_path / "corpus").symlink_to(checkout / "tests/corpus")
    wrapper = tmp_path / "suites/suite"
    wrapper.parent.mkdir()
    wrapper.write_text(
        '#!/bin/sh\ncase "$*" in *--list) ;; *) set -- "$@" --list ;; esac\nexec "$PROGRAM" "$@"\n'
    )
    wrapper.chmod(0o755)

    def select(share, machine="1/1", **variables):
        env = {"PATH": os.environ["PATH"], "PROGRAM": program, **variables}
        return parse_names(run(tmp_path / "run-share", share, machine, env=env))

    return select


def test_every_test_is_in_exactly_one_share_and_the_shares_are_equal(select, shares, program, run):
    everything = sorted(parse_names(run(program, "--list")))
    selected = [select(f"{share}/{shares}") for share in range(1, shares + 1)]
    assert sorted(name for names in selected for name in names) == everything == sorted(select("1/1"))
    assert 0 < max(map(len, selected)) <= min(map(len, selected)) + 1


@pytest.mark.parametrize("machines", [2, 3])
def test_a_share_is_the_same_on_any_number_of_machines(select, machines):
    parts = [select("3/8", f"{machine}/{machines}") for machine in range(1, machines + 1)]
    assert all(parts) and sorted(name for names in parts for name in names) == sorted(select("3/8"))


def test_filters_move_no_test_to_another_share(select):
    share = select("2/8")
    egress = [name for name in share if "egress" in name]
    assert egress and select("2/8", ONLY="egress") == egress
    assert select("2/8", SKIP="nothing_has_this_name egress") == [
        name for name in share if name not in egress
    ]
    assert select("2/8", ONLY="nothing_has_this_name") == []


def test_commits_are_spread_over_all_the_shares(checkout, run, shares):
    script = checkout / "tests/host/choose-share"
    commits = [hashlib.sha1(b"%d" % number).hexdigest() for number in range(30 * shares)]
    chosen = Counter(run(script, commit).strip() for commit in commits)
    assert chosen.keys() == {f"{share}/{shares}" for share in range(1, shares + 1)}
    assert min(chosen.values()) >= len(commits) / shares / 2
    assert run(script, commits[0]) == run(script, commits[0][:7])
    assert "'HEAD' is not a git id" in run(script, "HEAD", fails=True)


@pytest.mark.parametrize("share", ["0/8", "9/8", "3", "1/0", "a/b"])
def test_a_malformed_share_is_refused(checkout, run, share):
    env = os.environ | {"SHARE": share}
    assert f"'{share}'" in run(checkout / "tests/host/run-suites", "jail", "contract", env=env, fails=True)
