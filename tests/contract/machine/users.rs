//! Tests of the uids and gids that a Run has, and of the files that its root creates in a writable mount.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;

use sandboxd_tests::images::*;
use sandboxd_tests::*;
use tempfile::TempDir;
use tonic::Code;

const OWNER: (u32, u32) = (4001, 4002);
/// An id that no Run has on either backend.
const MISSING_ID: u32 = 1 << 31;

fn as_user(user: &str, request: CreateRunRequest) -> CreateRunRequest {
    CreateRunRequest { defaults: Some(CallDefaults { user: user.into(), ..Default::default() }), ..request }
}

/// Returns a request for a jail in which `source` is writable at /workspace. A microVM has no writable
/// mounts.
fn mounting(source: &Path) -> CreateRunRequest {
    let source = source.to_str().unwrap().into();
    let mount = Mount { source, target: "/workspace".into(), writable: true, ..Default::default() };
    CreateRunRequest { backend: Backend::Jail.into(), mounts: vec![mount], ..Default::default() }
}

fn make_folder(path: &Path, (uid, gid): (u32, u32)) {
    fs::create_dir_all(path).and_then(|()| chown(path, Some(uid), Some(gid))).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

fn folder_of(owner: (u32, u32)) -> TempDir {
    let folder = scratch_dir();
    make_folder(folder.path(), owner);
    folder
}

fn owner(path: impl AsRef<Path>) -> (u32, u32) {
    path.as_ref().symlink_metadata().map(|found| (found.uid(), found.gid())).unwrap()
}

/// Runs a script in `folder` on the host as [`OWNER`], and asserts that it succeeds.
#[track_caller]
fn sh_as_owner(folder: &Path, script: &str) -> String {
    let mut command = std::process::Command::new("sh");
    command.args(["-ec", script]).current_dir(folder).uid(OWNER.0).gid(OWNER.1);
    assert_success(command.output().unwrap())
}

#[tokio::test]
async fn root_unpacks_a_tar_file_with_high_owners_and_an_id_that_the_run_lacks_fails() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let script = "touch file; tar -cf a.tar --owner=:197609 --group=:262143 file; tar -xf a.tar -C /opt
        stat -c %u:%g /opt/file";
    assert_eq!(run.sh_as("root", &format!("set -e; {script}")).await, "197609:262143");
    assert_eq!(
        run.sh_as("197609:65536", "echo x >/opt/file && echo $(id -u):$(id -g)").await,
        "197609:65536"
    );

    let script = format!("! chown {MISSING_ID} /opt/file && stat -c %u /opt/file");
    assert_eq!(run.sh_as("root", &script).await, "197609");
    let refused = run.exec(Command { user: MISSING_ID.to_string(), ..argv(&["true"]) }).await.result;
    assert!(refused.message.contains(&format!("does not have the id {MISSING_ID}")), "{refused:?}");
    assert!(refused.message.contains("with it as the default user"), "{refused:?}");
}

#[tokio::test]
async fn a_program_that_fails_on_an_id_that_a_jail_lacks_gets_a_hint() {
    let daemon = Daemon::start();
    let jail = CreateRunRequest { backend: Backend::Jail.into(), ..Default::default() };
    let run = daemon.client().create(jail).await.unwrap();
    for (script, has_hint) in [
        ("touch x; tar -cf a.tar --owner=:1234567 --group=:1234567 x; tar -xf a.tar", true),
        ("setpriv --reuid 1234567 true", true),
        ("chown 1 absent; echo 'read: Invalid argument'; false", false),
    ] {
        let result = run.exec(Command { user: "root".into(), ..shell(script) }).await.result;
        assert_eq!(result.hint.contains("up to 262143"), has_hint, "{result:?}");
    }
}

#[tokio::test]
async fn a_user_with_a_high_gid_can_open_a_ping_socket() {
    let daemon = Daemon::start();
    let script = "python3 -c 'from socket import *; socket(AF_INET, SOCK_DGRAM, IPPROTO_ICMP)'";
    daemon.run().await.sh_as("1000:65536", script).await;
}

#[tokio::test]
async fn an_image_keeps_the_high_ids_of_its_user_its_files_and_its_accounts() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let files = "file('etc/passwd', b'root:x:0:0::/:\\napp:x:5000000:5000001::/:'),
        file('etc/group', b'team:x:6000000:app'), file('own', uid=1000660000, mode=0o600),
        file('far', uid=7000000, gid=4294967294)";
    workspace.import(&daemon, "own", &format!("layout(image(shell(), layer({files}), User='1000660000'))"));
    let run = daemon.client().create(request_for_image("own")).await.unwrap();
    let script = "echo x >>/own && touch new && echo $(id -u) $(stat -c %u:%g new /far)";
    assert_eq!(run.sh(script).await, "1000660000 1000660000:0 7000000:4294967294");
    assert_eq!(run.sh_as("app", "echo $(id -u) $(id -G)").await, "5000000 5000001 6000000");
    run.sh_as("root", "echo x >>/far && chown app:team /far").await;

    let named = daemon.client().create(as_user("app", request_for_image("own"))).await.unwrap();
    assert_eq!(named.sh("stat -c %u .").await, "5000000");
    assert_eq!(named.sh_as("1000660000", "cat /own").await, "changed");
}

#[tokio::test]
async fn an_image_may_have_128_high_owners_and_any_number_of_accounts() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let with_owners = |count: u32| {
        format!(
            "layout(image(shell(), layer(*[file(f'f{{n}}', uid=4000000000 + n) for n in range({count})],
             file('etc/passwd', b''.join(b'u%d:x:%d:0::/:\\n' % (n, 4100000000 + n) for n in range(500))))))"
        )
    };
    workspace.import(&daemon, "full", &with_owners(128));
    let run = daemon.client().create(as_user("u499", request_for_image("full"))).await.unwrap();
    assert_eq!(run.sh("echo $(id -u) $(stat -c %u /f127)").await, "4100000499 4000000127");

    workspace.run_python(&format!("save({})", with_owners(129)));
    let error = daemon.image_error(&["import", workspace.path("image.tar").to_str().unwrap(), "over"]);
    assert!(error.contains("more than 128 different uids and gids"), "{error}");
}

#[tokio::test]
async fn any_id_can_be_the_default_user_and_a_copy_keeps_its_files() {
    let daemon = Daemon::start();
    let run = daemon.client().create(as_user("1000660000:1000660001", Default::default())).await.unwrap();
    run.sh("echo kept >file").await;
    run.snapshot("saved").await.unwrap();
    let request = CreateRunRequest { snapshot: "saved".into(), ..Default::default() };
    let copy = daemon.client().create(as_user("root", request)).await.unwrap();
    assert_eq!(copy.sh("echo more >>file && stat -c %u:%g file").await, "1000660000:1000660001");
}

#[tokio::test]
async fn the_host_uid_behind_a_high_id_is_refused_as_a_caller() {
    let daemon = Daemon::start();
    let jail = CreateRunRequest { backend: Backend::Jail.into(), ..Default::default() };
    let run = daemon.client().create(jail).await.unwrap();
    let host_uid = run.sh("awk '$1 == 65536 { print $2 }' /proc/self/uid_map").await.parse().unwrap();
    let refused = daemon.client_as(host_uid).create(Default::default()).await;
    assert_refused(refused, Code::Unauthenticated, "UNKNOWN_CALLER");
}

#[tokio::test]
async fn root_works_in_a_writable_mount_and_the_owner_gets_its_files() {
    let (daemon, host, outside) = (Daemon::start(), folder_of(OWNER), scratch_dir());
    let path = |name: &str| host.path().join(name);
    sh_as_owner(host.path(), "echo old >edited; touch removed");
    fs::write(path("roots"), "").and_then(|()| chown(path("roots"), Some(0), Some(OWNER.1))).unwrap();
    let run = daemon.client().create(mounting(host.path())).await.unwrap();
    let script = "set -e; touch new gone; echo new >>edited; chmod 600 edited; rm removed
        install -D -m 500 /bin/true prefix/bin/tool; chmod 700 prefix; ln -s roots link; chgrp root edited
        mkdir -p deep/$(printf 'folder/%.0s' $(seq 700)); stat -c %U:%G new prefix/bin";
    assert_eq!(run.sh_as("root", script).await, "root:root\nroot:root");
    run.sh_as("root", "! (echo x >roots) && ! chmod 666 roots && ! chown root roots").await;

    let stand_in = owner(path("new"));
    assert!(![0, OWNER.0].contains(&stand_in.0) && ![0, OWNER.1].contains(&stand_in.1), "{stand_in:?}");
    sh_as_owner(host.path(), "rm -f gone");
    // A file of the stand-in that is outside the mount shows whether a symlink is followed.
    make_folder(&outside.path().join("inner"), stand_in);
    symlink(outside.path(), path("out")).unwrap();

    run.destroy().await.unwrap();
    assert_eq!(["new", "edited", "link", "prefix/bin/tool"].map(|name| owner(path(name))), [OWNER; 4]);
    assert_eq!([owner(path("roots")), owner(outside.path().join("inner"))], [(0, OWNER.1), stand_in]);
    assert_eq!(sh_as_owner(host.path(), "rm -rf new prefix deep; cat edited"), "old\nnew");
}

#[tokio::test]
async fn another_user_is_told_why_it_cannot_create_a_file_in_a_mount() {
    let (daemon, host) = (Daemon::start(), folder_of(OWNER));
    let run = daemon.client().create(mounting(host.path())).await.unwrap();
    let result = run.exec(Command { user: "nobody".into(), ..shell("touch new") }).await.result;
    assert!(result.hint.contains("default user and root"), "{result:?}");
}

#[tokio::test]
async fn the_owners_files_in_a_mount_can_be_changed_whatever_their_group() {
    let (daemon, host) = (Daemon::start(), folder_of(OWNER));
    let path = |name: &str| host.path().join(name);
    let (own, colleagues) = ((OWNER.0, 50), (4003, 50));
    make_folder(&path("shared"), own);
    for (name, (uid, gid)) in [("changed", own), ("shared/removed", own), ("colleagues", colleagues)] {
        fs::write(path(name), "old").and_then(|()| chown(path(name), Some(uid), Some(gid))).unwrap();
        fs::set_permissions(path(name), fs::Permissions::from_mode(0o660)).unwrap();
    }
    let run = daemon.client().create(mounting(host.path())).await.unwrap();
    run.sh("echo new >changed && chmod 600 changed && rm shared/removed && touch shared/made").await;
    assert_eq!((fs::read_to_string(path("changed")).unwrap(), owner(path("changed"))), ("new\n".into(), own));

    // Not even root can use the group's rights.
    let as_group = "setpriv --regid 50 --groups 50,65534 --reuid sandbox";
    run.sh_as("root", &format!("{as_group} true && ! cat colleagues && ! {as_group} cat colleagues")).await;
    let result = run.exec(shell("rm -f colleagues")).await.result;
    assert!(result.hint.contains("`chown` on the host"), "{result:?}");
    chown(path("colleagues"), Some(OWNER.0), None).unwrap();
    run.sh("rm colleagues").await;
}

#[tokio::test]
async fn roots_files_stay_roots_until_the_last_run_that_can_write_them_has_ended() {
    let (mut daemon, other_daemon, host) = (Daemon::start(), Daemon::start(), folder_of(OWNER));
    let path = |name: &str| host.path().join(name);
    make_folder(&path("inner"), OWNER);
    let first = other_daemon.client().create(mounting(host.path())).await.unwrap();
    first.sh_as("root", "mkdir outer inner/made && chown root:root inner").await;
    let last = daemon.client().create(mounting(&path("inner"))).await.unwrap();

    first.destroy().await.unwrap();
    assert_eq!(owner(path("outer")), OWNER);
    assert_eq!(last.sh_as("root", "touch made/more && stat -c %U made").await, "root");

    // The last Run dies while its daemon is down.
    let agent = daemon.agent_or_vmm_pid(&last);
    daemon.kill();
    rustix::process::kill_process(agent, rustix::process::Signal::KILL).unwrap();
    daemon.restart();
    eventually("root's files are handed over", async || owner(path("inner/made/more")) == OWNER).await;
    assert_eq!([owner(path("inner")), owner(path("inner/made"))], [OWNER; 2]);
}

#[tokio::test]
async fn root_cannot_reach_what_root_made_in_a_nested_folder_of_another_owner() {
    let (daemon, host) = (Daemon::start(), folder_of(OWNER));
    // The two owners have the same group, and the inner one has a uid as high as a directory service's.
    let (inner, inner_owner) = (host.path().join("inner"), (1_500_004_001, OWNER.1));
    make_folder(&inner, inner_owner);
    let theirs = daemon.client().create(mounting(&inner)).await.unwrap();
    theirs.sh_as("root", "mkdir made && echo secret >made/file && chmod 600 made/file").await;

    let ours = daemon.client().create(mounting(host.path())).await.unwrap();
    ours.sh_as("root", "cd inner/made && ! cat file && ! touch planted && ! rm file && ! chown root .").await;
    ours.destroy().await.unwrap();
    theirs.destroy().await.unwrap();
    assert_eq!(owner(inner.join("made/file")), inner_owner);
}

#[tokio::test]
async fn hooks_in_the_owners_home_stay_protected_while_root_has_the_git_directory() {
    let (daemon, host) = (Daemon::start(), folder_of((0, 0)));
    // The owner's home is /root, so this path leads back into the mount.
    let script = r#"git init -q && mkdir hooks && git config core.hooksPath "~/..$PWD/hooks""#;
    assert_success(
        std::process::Command::new("sh").args(["-c", script]).current_dir(&host).output().unwrap(),
    );
    let mut request = mounting(host.path());
    request.mounts[0].allow_commits = true;
    let first = daemon.client().create(request.clone()).await.unwrap();
    first.sh_as("root", "! touch hooks/pre-commit && chown root:root .git").await;

    let second = daemon.client().create(request).await.unwrap();
    second.sh("touch other && ! touch hooks/pre-commit").await;
}
