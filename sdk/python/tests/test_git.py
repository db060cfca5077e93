"""Tests that git can use a downloaded repository, and runs nothing that the Run planted in it."""

import subprocess
from contextlib import suppress

import pytest
from copying import TOOLS, Refused, WithCli

from harness import BACKEND

IDENTITY = "export GIT_{AUTHOR,COMMITTER}_{NAME=a,EMAIL=a@example.com}"
# Shell functions for the Run. `new` creates a repository. `hook` writes a script that creates the canary
# file, and `arm` adds settings to a git config that make git create it.
HELPERS = r"""
new() ( git init -q -b main "${@:2}" $1; cd $1; echo work >file; git add file; git commit -qm 'of the Run' )
hook() { mkdir -p "$(dirname $1)"; printf '#!/bin/sh\ntouch %s\n' $CANARY >$1; chmod +x $1; }
arm() { git config -f $1 core.fsmonitor "touch $CANARY"; git config -f $1 alias.probe "!touch $CANARY"; }
"""
# The git commands that a user might run next. They are run in every repository of the copy.
USE_REPOSITORIES = """
find . -type d ! -path '*/objects/*' | while read -r folder; do (
    cd "$folder"
    [[ -e .git || -e HEAD ]] || exit 0
    git probe; git status; git checkout -- .; git rebase --continue; git commit --allow-empty -m next
) </dev/null >/dev/null 2>&1 || true; done
"""
FORGE_INDEX = """python3 -c "
import hashlib
index = open('.git/index', 'rb').read()[:-20].replace(b'xgit', b'.git')
open('.git/index', 'wb').write(index + hashlib.sha1(index).digest())"
"""

# Ways to make git execute a Run's code. Each script runs in a new repository.
PAYLOADS = {
    "config": "arm .git/config",
    "hook": "hook .git/hooks/pre-commit",
    "commondir": "cp -r .git common; rm common/HEAD; arm common/config; echo ../common >.git/commondir",
    "gitdir file": "new sub; mv sub/.git store; arm store/config; echo 'gitdir: ../store' >sub/.git",
    "symlink as .git": "new sub; mv sub/.git store; arm store/config; ln -s ../store sub/.git",
    "worktree config": "git config extensions.worktreeConfig true; arm .git/config.worktree",
    "worktrees": """git worktree add -q tree; git config extensions.worktreeConfig true
        arm .git/worktrees/tree/config.worktree; echo 'gitdir: ../.git/worktrees/tree' >tree/.git""",
    "submodule": """new a; git submodule -q add ./a a; git submodule -q absorbgitdirs
        arm .git/modules/a/config""",
    "rebase": """git commit -q --allow-empty -m two; GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi HEAD~
        echo "exec touch $CANARY" >>.git/rebase-merge/git-rebase-todo""",
    "symlinked hooks": "hook scripts/pre-commit; rm -r .git/hooks; ln -s ../scripts .git/hooks",
    "hard link": "hook ./-first; ln ./-first .git/hooks/pre-commit",
    "bare": "git clone -q --bare . docs; arm docs/config",
    "among the refs": """git clone -q --bare . .git/refs/x; arm .git/refs/x/config
        mkdir sub; echo 'gitdir: ../.git/refs/x' >sub/.git""",
    "index": "hook xgit/hooks/post-checkout; git add xgit; " + FORGE_INDEX,
    "index version 4": "hook xgit/hooks/post-checkout; git add xgit; git update-index --index-version 4; "
    + FORGE_INDEX,
}


@pytest.fixture
def canary(tmp_path):
    return tmp_path / "canary"


@pytest.fixture
def run(client):
    with client.create_run(**({"image": "base"} if BACKEND == "microvm" else {})) as run:
        yield run


@pytest.fixture
def in_run(run, canary):
    return lambda script: run.exec(
        ["bash", "-ec", f"{IDENTITY} CANARY={canary}\n{HELPERS}\n{script}"]
    ).check()


def on_host(folder, script):
    done = subprocess.run(
        ["bash", "-ec", f"{IDENTITY}\n{script}"], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("payload", PAYLOADS)
def test_nothing_that_was_planted_runs(run, in_run, canary, tmp_path, payload):
    in_run(f"new repo; cd repo; {PAYLOADS[payload]}")
    on_host(tmp_path, "git init -q -b main existing")
    for tool, name in [*((tool, tool.__name__) for tool in TOOLS), (WithCli, "existing")]:
        report = tool(run).download("repo", tmp_path / name)
        on_host(tmp_path / name, USE_REPOSITORIES)
        assert not canary.exists() and report, name
        assert "of the Run" in on_host(tmp_path / name, "git log --format=%s main")

    # As a control, check that an unfiltered copy does run the planted code.
    in_run("tar -cf repo.tar repo")
    run.files.download("repo.tar", tmp_path / "repo.tar")
    on_host(tmp_path, f"tar -xof repo.tar; cd repo; {USE_REPOSITORIES}")
    assert canary.exists()


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(
    ("options", "then"),
    [
        ("", "git gc -q; git update-index --index-version 4"),
        ("", "git update-index --split-index"),
        ("--object-format=sha256", "git update-index --skip-worktree file"),
    ],
)
def test_an_honest_repository_arrives_usable_and_without_a_report(run, in_run, tmp_path, tool, options, then):
    in_run(f"new repo {options}; cd repo; git tag v1; git branch config; echo more >new; git add new; {then}")
    assert tool(run).download("repo", tmp_path / "repo") == ""
    script = "git fsck; git status -s; git commit -qm next; git log --format=%s -1 v1 config"
    assert on_host(tmp_path / "repo", script) == "A  new\nof the Run"


@pytest.mark.parametrize("tool", TOOLS)
def test_a_submodule_arrives_usable(run, in_run, tmp_path, tool):
    in_run("new repo; cd repo; new lib/a; git submodule -q add ./lib/a lib/a; git submodule -q absorbgitdirs")
    tool(run).download("repo", tmp_path / "repo")
    assert on_host(tmp_path / "repo/lib/a", "git status -s; git rev-parse --show-toplevel").endswith("/lib/a")


@pytest.mark.parametrize("tool", TOOLS)
def test_other_spellings_and_links_into_a_git_directory_are_left_out(run, in_run, tmp_path, tool):
    in_run("""new repo; cd repo; ln -s .git/config notes; echo /x >.git/objects/info/alternates
        hook .git/Hooks/pre-commit; arm .git/CONFIG; hook a/.GIT/hooks/pre-commit; hook b/git~1/hooks/x""")
    report = tool(run).download("repo", tmp_path / "repo")
    for name in (
        "notes",
        ".git/objects/info/alternates",
        ".git/Hooks",
        ".git/CONFIG",
        "a/.GIT/hooks/pre-commit",
    ):
        assert name in report and not (tmp_path / "repo" / name).exists()
    assert not (tmp_path / "repo/b/git~1/hooks/x").exists()


@pytest.mark.parametrize("tool", TOOLS)
def test_a_source_or_destination_in_a_git_directory_is_filtered_too(run, in_run, canary, tmp_path, tool):
    in_run("new repo; cd repo; arm .git/config; hook .git/hooks/pre-commit; echo 'gitdir: ../..' >pointer")
    on_host(
        tmp_path, "git init -q mine; git init -q --bare bare; ln -s mine/.git/hooks alias; rm -r bare/hooks"
    )
    for source, destination in [
        (".git/hooks/pre-commit", "mine/.git/hooks/pre-commit"),
        (".git/hooks/pre-commit", "alias/pre-commit"),
        (".git/config", "mine/.git/config"),
        (".git/config", "bare/config"),
        (".git/hooks", "mine/.git/rebase-merge"),
        ("pointer", ".git"),
    ]:
        with pytest.raises(Refused, match="git could execute"):
            tool(run).download(f"repo/{source}", tmp_path / destination)
    assert "pre-commit" in tool(run).download("repo/.git/hooks", tmp_path / "bare/hooks")
    assert "config" in tool(run).download("repo/.git", tmp_path / "backup")
    on_host(tmp_path, USE_REPOSITORIES)
    assert not canary.exists()
    assert on_host(tmp_path / "backup", "git log --format=%s") == "of the Run"


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("last", ["HEAD", "refs"])
def test_two_downloads_do_not_add_up_to_a_git_directory(run, in_run, canary, tmp_path, tool, last):
    in_run(f"new repo; git clone -q --bare repo parts; arm parts/config; mv parts/{last} .")
    tool(run).download("parts", tmp_path / "parts")
    with suppress(Refused):
        tool(run).download(last, tmp_path / "parts" / last)
    on_host(tmp_path / "parts", USE_REPOSITORIES)
    assert not canary.exists() and (tmp_path / "parts/config").exists()


@pytest.mark.parametrize("tool", TOOLS)
def test_a_work_tree_inside_a_bare_repository_takes_files(run, in_run, tmp_path, tool):
    in_run("echo work >file")
    on_host(tmp_path, "git init -q a; git -C a commit -q --allow-empty -m one; git clone -q --bare a b")
    on_host(tmp_path / "b", "git worktree add -q tree")
    assert tool(run).download("file", tmp_path / "b/tree/file") == ""
    assert (tmp_path / "b/tree/file").read_text() == "work\n"
