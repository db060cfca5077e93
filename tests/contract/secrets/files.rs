//! Tests that no mount can expose the config, or a file from which the config takes a password.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use sandboxd_tests::internet::Internet;
use sandboxd_tests::*;
use tonic::Code;

async fn mount(daemon: &Daemon, source: PathBuf) -> Result<TestRun, tonic::Status> {
    let mount =
        Mount { source: source.to_str().unwrap().into(), target: "/data".into(), ..Default::default() };
    daemon.client().create(CreateRunRequest { mounts: vec![mount], ..Default::default() }).await
}

async fn assert_mount_refused(daemon: &Daemon, source: PathBuf) {
    let status = assert_refused(mount(daemon, source).await, Code::InvalidArgument, "INVALID_FIELD");
    assert!(status.message().contains("would expose the config"), "{status}");
}

#[tokio::test]
async fn the_config_cannot_be_mounted_by_its_path_its_folder_or_a_hard_link() {
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let path = |name: &str| host.path().join(name);
    assert_mount_refused(&daemon, daemon.path("config.toml")).await;

    ["etc", "linked/deep", "clean"].iter().for_each(|name| fs::create_dir_all(path(name)).unwrap());
    fs::rename(daemon.path("config.toml"), path("etc/real.toml")).unwrap();
    std::os::unix::fs::symlink(path("etc/real.toml"), daemon.path("config.toml")).unwrap();
    fs::hard_link(path("etc/real.toml"), path("linked/deep/other")).unwrap();
    for source in ["etc", "linked", "linked/deep/other"] {
        assert_mount_refused(&daemon, path(source)).await;
    }
    mount(&daemon, path("clean")).await.unwrap();
}

#[tokio::test]
async fn a_password_file_cannot_be_mounted_through_a_bind_mount_or_a_hard_link() {
    // The mock internet gives this test a private mount namespace.
    let internet = Internet::start();
    let host = scratch_dir();
    let path = |name: &str| host.path().join(name);
    let on_host = |script| {
        assert!(Command::new("sh").args(["-ec", script]).current_dir(&host).status().unwrap().success());
    };
    on_host(
        "mkdir -p 'real store/inner' etc alias linked clean; echo hunter2 >'real store/inner/password'
         mount --bind 'real store/inner' etc; mount --bind 'real store' alias",
    );
    let login = format!(
        "registries.'example.com' = {{ username = 'me', password_file = {:?} }}",
        path("etc/password")
    );
    let daemon = internet.daemon(&login);
    fs::hard_link(internet.path("token"), path("linked/token")).unwrap();
    for source in ["real store", "alias", "alias/inner/password", "linked"] {
        assert_mount_refused(&daemon, path(source)).await;
    }
    mount(&daemon, path("clean")).await.unwrap();
    drop(daemon);
    on_host("umount etc alias");
}
