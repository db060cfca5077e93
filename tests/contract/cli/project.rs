//! Tests of `--project`, and of the notice about the files that the scan after a Run has renamed.
//!
//! Only a jail can have a writable mount, so the tests that write use one whatever the backend under test is.

use std::process::Command;

use sandboxd_tests::{Daemon, backend, sandboxd, scratch_dir};
use tempfile::TempDir;

use super::run_to_end;

/// The start of each script. `repo DIR` makes a repository with one commit, `jail` runs a command in a jail, and
/// `sources` prints the mounts that `--project` gives a Run, relative to the test's folder.
const PRELUDE: &str = r#"
    set -e; top=$PWD; export HOME=$top/home GIT_CONFIG_NOSYSTEM=1 LC_ALL=C; mkdir -p "$HOME"
    git config --global user.name 'Ada Example'; git config --global user.email ada@example.com
    repo() { git init -q "$1" && (cd "$1" && mkdir src && echo a >src/a && git add . && git commit -qm first); }
    jail() { "$SANDBOXD" run --backend jail "$@"; }
    sources() {
        run=$("$SANDBOXD" create --backend "$BACKEND" --project)
        "$SANDBOXD" inspect "$run" | sed -n "s|.*\"source\": \"$top/\(.*\)\",|\1|p" | sort | xargs
        "$SANDBOXD" rm "$run"
    }
"#;

/// A daemon, and a folder on the host for a test's repositories.
struct Host(Daemon, TempDir);

impl Host {
    fn with(setup: &str) -> Self {
        let host = Self(Daemon::start(), scratch_dir());
        host.sh(setup);
        host
    }

    /// Runs a script on the host, asserts that it succeeds, and returns its stdout and stderr.
    #[track_caller]
    fn sh(&self, script: &str) -> (String, String) {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{PRELUDE}\n{script}")]).current_dir(&self.1);
        command.env("SANDBOXD", sandboxd()).env("BACKEND", backend());
        command.env("SANDBOXD_ADDRESS", self.0.path("socket"));
        let (status, stdout, stderr) = run_to_end(command);
        assert_eq!(status, 0, "{script}\n{stdout}\n{stderr}");
        (stdout, stderr)
    }
}

#[test]
fn a_command_starts_in_the_current_folder_of_a_read_only_project() {
    let host = Host::with("repo p; echo top >p/top; mkdir plain");
    let script = r#"cd p/src
        "$SANDBOXD" run --backend "$BACKEND" --project sh -c 'cat a ../top; ! touch new'
        "$SANDBOXD" run --backend "$BACKEND" --project -w /tmp pwd
        run=$("$SANDBOXD" create --backend "$BACKEND" --project); test "$("$SANDBOXD" exec "$run" pwd)" = "$PWD"
        cd ../../plain; sources"#;
    assert_eq!(host.sh(script).0, "a\ntop\n/tmp\nplain");
    let (_, stderr) = host.sh("cd p; if jail --project rw -- touch x; then exit 1; fi");
    assert!(stderr.contains("write --project=rw") && !stderr.contains("--image"), "{stderr}");
}

#[test]
fn git_works_in_a_worktree_and_a_submodule_whose_git_directories_stay_read_only() {
    let host = Host::with(
        "repo p; repo lib; git -C p worktree add -q ../linked; echo private >p/untracked
        git -C p -c protocol.file.allow=always submodule -q add ../lib sub",
    );
    assert_eq!(host.sh("cd linked/src; sources").0, "linked p/.git");
    assert_eq!(host.sh("cd p/sub; sources").0, "p/.git/modules/sub p/sub");
    for folder in ["linked", "p/sub"] {
        let work = r#"echo b >>a; git status --short; git log --format=%s
            if git add a || echo x >../.git || touch "$(git rev-parse --git-common-dir)/new" || cat $0; then exit 1; fi"#;
        let script = format!("cd {folder}/src; jail --project=rw sh -c '{work}' $top/p/untracked");
        assert_eq!(host.sh(&script).0, " M a\nfirst", "{folder}");
    }
}

#[test]
fn the_documented_recipe_commits_in_a_worktree_whose_config_and_hooks_stay_protected() {
    let host = Host::with("repo p; git -C p worktree add -q ../linked");
    let recipe = r#"
        if name=$(git config user.name) && email=$(git config user.email); then
            for role in AUTHOR COMMITTER; do
                echo "GIT_${role}_NAME=$name"
                echo "GIT_${role}_EMAIL=$email"
            done >~/.git-identity.env
        else
            echo "First set user.name and user.email with git config --global." >&2
        fi"#;
    let (_, stderr) =
        host.sh(&format!("git config --global --unset user.email{recipe}; test ! -e ~/.git-identity.env"));
    assert!(stderr.contains("First set user.name"), "{stderr}");
    host.sh(recipe);
    let script = r#"cd linked; echo b >>src/a
        jail --project=rw,commit --env-file ~/.git-identity.env git commit -qam second
        git log -1 --format='%s, %an <%ae>, %cn <%ce>'
        for file in ../p/.git/config ../p/.git/hooks/pre-commit ../p/.git/worktrees/linked/commondir .git; do
            jail --project=rw,commit sh -c "! (echo >>$file)"
        done"#;
    let identity = "Ada Example <ada@example.com>";
    let (stdout, stderr) = host.sh(script);
    assert_eq!(stdout, format!("second, {identity}, {identity}"));
    assert!(!stderr.contains("renamed"), "{stderr}");
}

#[test]
fn a_hostile_dot_git_gets_no_other_folder_mounted() {
    let host = Host::with(
        "repo other; repo lib; git -C other worktree add -q ../linked; mkdir secrets
        git -C other -c protocol.file.allow=always submodule -q add ../lib sub",
    );
    let forged = "mkdir -p worktrees/x; echo $PWD/.git >worktrees/x/gitdir; echo $top/other/.git >worktrees/x/commondir
        echo 'gitdir: worktrees/x' >.git";
    for (attack, has_note) in [
        ("echo \"gitdir: $top/secrets\" >.git", true),
        ("echo 'gitdir: ../other/.git' >.git", true),
        ("cp ../linked/.git .git", true),
        ("ln ../linked/.git .git", true),
        ("ln -s ../linked/.git .git", true),
        ("ln -s ../other/.git .git", true),
        ("echo 'gitdir: ../other/.git/modules/sub' >.git", true),
        ("ln -s ../other/.git/worktrees worktrees; echo 'gitdir: worktrees/linked' >.git", true),
        ("mkfifo .git", true),
        (forged, false),
        ("mkdir .git; echo $top/other/.git >.git/commondir", false),
    ] {
        let (mounted, stderr) =
            host.sh(&format!("rm -rf hostile; mkdir hostile; cd hostile; {attack}; sources"));
        assert_eq!((&mounted[..], stderr.contains("git will not work")), ("hostile", has_note), "{attack}");
    }
}

#[test]
fn a_home_folder_or_a_shared_folder_is_never_taken_for_the_project() {
    let host = Host::with("repo home; repo shared; chmod 1777 shared; repo theirs; chown 65534 theirs");
    for folder in ["home/src", "shared/src", "theirs/src"] {
        assert_eq!(host.sh(&format!("cd {folder}; sources")).0, folder);
    }
    let (_, stderr) = host.sh("cd home; if jail --project true; then exit 1; fi");
    assert!(stderr.contains("is or contains a home folder"), "{stderr}");
}

#[test]
fn run_and_rm_say_which_files_the_scan_renamed() {
    let host = Host::with("mkdir p");
    let plant = |name: &str| format!("sh -c 'git init -q {name}; git -C {name} config core.fsmonitor true'");
    let (_, stderr) = host.sh(&format!("cd p; jail --project=rw {}", plant("one")));
    assert!(
        stderr.contains("renamed what git could") && stderr.contains("p/one/.git/config.untrusted-"),
        "{stderr}"
    );

    let script = format!(
        r#"cd p; run=$("$SANDBOXD" create --backend jail --project=rw)
        "$SANDBOXD" exec "$run" {}; "$SANDBOXD" rm "$run""#,
        plant("two")
    );
    let (_, stderr) = host.sh(&script);
    assert!(stderr.contains("p/two/.git/config.untrusted-") && !stderr.contains("p/one"), "{stderr}");
}
