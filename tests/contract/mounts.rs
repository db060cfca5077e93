//! Tests of mounts, which show host files and folders in a Run.

mod git;
mod space;

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::Path;

use sandboxd_tests::*;
use tonic::Code;

/// Returns a request for a Run with these mounts. Each tuple is a source, a target, and whether it is
/// writable.
fn request(mounts: &[(&Path, &str, bool)]) -> CreateRunRequest {
    let mount = |(source, target, writable): &(&Path, &str, bool)| Mount {
        source: source.to_str().unwrap().into(),
        target: target.to_string(),
        writable: *writable,
        ..Default::default()
    };
    CreateRunRequest { mounts: mounts.iter().map(mount).collect(), ..Default::default() }
}

fn writable(source: &Path, target: &str) -> Mount {
    request(&[(source, target, true)]).mounts.remove(0)
}

/// Asserts that a writable mount was refused, because a microVM gets only a copy of a mount's source.
#[track_caller]
fn assert_only_copies_are_offered(outcome: Result<TestRun, tonic::Status>) {
    let status = assert_refused(outcome, Code::InvalidArgument, "INVALID_FIELD");
    assert!(error_field(&status) == "mounts" && status.message().contains("only a copy"), "{status}");
}

#[tokio::test]
async fn a_later_change_to_a_source_shows_in_a_jail_but_not_in_a_microvm() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    fs::write(host.path().join("file"), "old").unwrap();
    let run = daemon.client().create(request(&[(host.path(), "/data", false)])).await.unwrap();
    fs::write(host.path().join("file"), "new").unwrap();
    assert_eq!(run.sh("cat /data/file").await, if on_microvm() { "old" } else { "new" });
}

#[tokio::test]
async fn a_mount_gives_no_more_than_its_owner_may_read() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    for (name, owner, mode) in [("own", 0, 0o600), ("public", 4001, 0o644), ("private", 4001, 0o600)] {
        let path = host.path().join(name);
        fs::write(&path, name).and_then(|()| chown(&path, Some(owner), Some(owner))).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    }
    let run = daemon.client().create(request(&[(host.path(), "/data", false)])).await.unwrap();
    for user in ["sandbox", "root"] {
        assert_eq!(run.sh_as(user, "cat /data/* || true").await, "ownpublic", "{user}");
    }
}

#[tokio::test]
async fn a_mount_is_read_only_and_at_its_own_path_by_default() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    fs::write(host.path().join("private"), "owner only").unwrap();
    fs::set_permissions(host.path().join("private"), fs::Permissions::from_mode(0o600)).unwrap();
    let mounts = [(host.path(), "", false), (&host.path().join("private"), "/etc/one/file", false)];
    let run = daemon.client().create(request(&mounts)).await.unwrap();
    let path = host.path().display();
    assert_eq!(run.sh(&format!("cat {path}/private /etc/one/file")).await, "owner onlyowner only");
    assert!(run.sh(&format!("! touch {path}/new 2>&1")).await.contains("Read-only file system"));
}

#[tokio::test]
async fn what_a_run_writes_in_a_mount_belongs_to_the_folders_owner() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let (folder, file) = (host.path().join("folder"), host.path().join("file"));
    fs::create_dir(&folder).and_then(|()| fs::write(&file, "old-and-long")).unwrap();
    chown(&folder, Some(4001), Some(4002)).unwrap();
    let created =
        daemon.client().create(request(&[(&folder, "/workspace", true), (&file, "/file", true)])).await;
    if on_microvm() {
        return assert_only_copies_are_offered(created);
    }
    let run = created.unwrap();
    run.sh("git init -q . && echo 'int main() {}' >a.c && gcc a.c && ./a.out").await;
    run.write("uploaded", "x").await.unwrap();
    run.write("/file", "new").await.unwrap();
    run.destroy().await.unwrap();

    for name in [".git", "a.out", "uploaded"] {
        let metadata = folder.join(name).metadata().unwrap();
        assert_eq!((metadata.uid(), metadata.gid()), (4001, 4002), "{name}");
    }
    assert_eq!(fs::read_to_string(file).unwrap(), "new");
}

#[tokio::test]
async fn a_caller_mounts_only_what_the_profile_grants() {
    let host = scratch_dir();
    let [shared, granted, secret] = ["shared", "granted", "secret"].map(|name| host.path().join(name));
    let [own, roots] = ["own", "roots"].map(|name| granted.join(name));
    [&shared, &own, &roots, &secret].iter().for_each(|dir| fs::create_dir_all(dir).unwrap());
    [&granted, &own].iter().for_each(|dir| chown(dir, Some(4001), None).unwrap());
    let config = format!(
        "[profiles.default]\ncallers = [1001]\nmounts = ['{}:/shared']\nmax.mounts = ['{}:rw']",
        shared.display(),
        granted.display()
    );
    let daemon = Daemon::with_config(&config);
    let user = daemon.client_as(1001);

    let run = user.create(request(&[(&own, "/own", !on_microvm())])).await.unwrap();
    run.sh(if on_microvm() { "test -d /shared -a -O /own" } else { "test -d /shared && touch /own/x" }).await;
    for (source, writable) in [(secret, false), (shared, true), (roots, false)] {
        assert_refused(
            user.create(request(&[(&source, "/x", writable)])).await,
            Code::PermissionDenied,
            "ABOVE_PROFILE_MAX",
        );
    }
}

#[tokio::test]
async fn a_symlink_that_one_run_plants_redirects_no_later_mount_even_an_admins() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let [project, secret] = ["project", "secret"].map(|name| host.path().join(name));
    fs::create_dir(&project).and_then(|()| fs::create_dir_all(secret.join("sub"))).unwrap();
    // Only a jail can have the writable mount that is needed to plant a symlink.
    let planting_request =
        CreateRunRequest { backend: Backend::Jail.into(), ..request(&[(&project, "/workspace", true)]) };
    daemon.client().create(planting_request).await.unwrap().sh("ln -s ../secret out").await;
    for source in ["out", "out/sub"] {
        let later = daemon.client().create(request(&[(&project.join(source), "/x", false)])).await;
        assert!(
            assert_refused(later, Code::InvalidArgument, "INVALID_FIELD").message().contains("real path")
        );
    }
}

#[tokio::test]
async fn a_folder_with_a_setuid_file_can_be_mounted_only_for_reading() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let file = host.path().join("deep/down/tool");
    fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(&file, "")).unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o4700)).unwrap();
    for source in [host.path(), &file] {
        let writable = daemon.client().create(request(&[(source, "/x", true)])).await;
        let reason = if on_microvm() { "only a copy" } else { "deep/down/tool, which" };
        assert!(assert_refused(writable, Code::InvalidArgument, "INVALID_FIELD").message().contains(reason));
        daemon.client().create(request(&[(source, "/x", false)])).await.unwrap();
    }
}

#[tokio::test]
async fn a_symlink_on_the_way_to_a_target_cannot_lead_to_the_host() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let [outer, inner] = ["outer", "inner"].map(|name| host.path().join(name));
    fs::create_dir(&outer).and_then(|()| fs::create_dir(&inner)).unwrap();
    // While a Run is being built, one of these descriptors is the writable mount of `inner`.
    for fd in 3..16 {
        symlink(format!("/proc/self/fd/{fd}"), outer.join(fd.to_string())).unwrap();
        let mounts = [(&*outer, "/outer", false), (&*inner, &*format!("/outer/{fd}/made"), !on_microvm())];
        assert_refused(
            daemon.client().create(request(&mounts)).await,
            Code::InvalidArgument,
            "INVALID_FIELD",
        );
    }
    assert_eq!(fs::read_dir(inner).unwrap().count(), 0);
}

#[tokio::test]
async fn a_profile_whose_mount_is_missing_gives_no_run() {
    let daemon = Daemon::with_config("[profiles.default]\nmounts = ['/no/such/folder']");
    let status = assert_refused(
        daemon.client().create(Default::default()).await,
        Code::InvalidArgument,
        "INVALID_FIELD",
    );
    assert!(status.message().contains("/no/such/folder"), "{status}");
}

#[tokio::test]
async fn a_copy_of_a_snapshot_writes_in_a_mount_only_if_it_asks_again() {
    let (asked, granted) = (scratch_dir(), scratch_dir());
    let config = format!("[profiles.default]\nmounts = ['{}:/granted:rw']", granted.path().display());
    let daemon = Daemon::with_config(&config);
    let asking =
        CreateRunRequest { backend: Backend::Jail.into(), ..request(&[(asked.path(), "/asked", true)]) };
    let original = daemon.client().create(asking.clone()).await.unwrap();
    original.sh("touch /asked/file /granted/file").await;
    original.snapshot("saved").await.unwrap();

    let asking = CreateRunRequest { snapshot: "saved".into(), ..asking };
    let copy =
        daemon.client().create(CreateRunRequest { mounts: Vec::new(), ..asking.clone() }).await.unwrap();
    copy.sh("! rm /asked/file && ! rm /granted/file && cat /asked/file /granted/file").await;
    assert!(copy.get().await.unwrap().mounts.iter().all(|mount| !mount.writable));
    daemon.client().create(asking).await.unwrap().sh("rm /asked/file && ! rm /granted/file").await;
}
