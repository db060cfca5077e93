//! Tests of volumes. Their Runs are jails whichever backend is under test, because a microVM has no volumes.

use sandboxd_tests::images::ImageWorkspace;
use sandboxd_tests::*;
use tonic::Code;

fn volume(name: &str, target: &str) -> Volume {
    Volume { name: name.into(), target: target.into(), size_bytes: Some(32 * MIB), read_only: false }
}

fn request_with(volumes: &[Volume]) -> CreateRunRequest {
    CreateRunRequest { backend: Backend::Jail.into(), volumes: volumes.into(), ..Default::default() }
}

#[tokio::test]
async fn jails_share_a_volume_with_its_owners_until_the_last_of_them_ends() {
    let mut daemon = Daemon::start();
    let client = daemon.client();
    let writer = client.create(request_with(&[volume("data", "/data")])).await.unwrap();
    let defaults = Some(CallDefaults { user: "1500".into(), ..Default::default() });
    let request = CreateRunRequest { defaults, ..request_with(&[volume("data", "/srv/deep/data")]) };
    let other = client.create(request).await.unwrap();
    let read_only = Volume { read_only: true, ..volume("data", "/data") };
    let reader = client.create(request_with(std::slice::from_ref(&read_only))).await.unwrap();
    assert_eq!(reader.get().await.unwrap().volumes, [read_only]);

    writer.sh_as("root", "cd /data; mkdir -m 1777 open; echo private >private; chmod 600 private").await;
    other.sh("cd /srv/deep/data; echo shared >open/file; ! cat private").await;
    assert_eq!(writer.sh("cd /data; stat -c %u private open/file; cat open/file").await, "0\n1500\nshared");
    assert_eq!(reader.read("/data/open/file").await.unwrap(), b"shared\n");
    let errors = reader.sh_as("root", "! touch /data/new 2>&1 && ! rm /data/private 2>&1").await;
    assert_eq!(errors.matches("Read-only file system").count(), 2, "{errors}");
    let stranger = daemon.client_as(1001).create(request_with(&[volume("data", "/data")])).await.unwrap();
    assert_eq!(stranger.sh("ls -A /data").await, "");

    writer.destroy().await.unwrap();
    daemon.kill();
    daemon.restart();
    let client = daemon.client();
    let [other, reader] = [other, reader].map(|run| run.with_client(client.clone()));
    let late = client.create(request_with(&[volume("data", "/data")])).await.unwrap();
    other.sh("echo again >>/srv/deep/data/open/file").await;
    assert_eq!(late.sh("cat /data/open/file; echo late >/data/open/late").await, "shared\nagain");
    assert_eq!(reader.sh("cat /data/open/late").await, "late");

    for run in [other, reader, late] {
        run.destroy().await.unwrap();
    }
    let fresh = client.create(request_with(&[volume("data", "/data")])).await.unwrap();
    assert_eq!(fresh.sh("ls -A /data").await, "");
}

#[tokio::test]
async fn a_new_volume_gets_the_images_files_and_stays_out_of_snapshots_and_commits() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let files = "folder('data', uid=70, gid=71, mode=0o750), file('data/seed', b'seed', uid=72, mode=0o640), \
                 symlink('data/link', '/etc/passwd')";
    workspace.import(&daemon, "seeded", &format!("layout(image(shell(), layer({files})))"));
    let client = daemon.client();
    let request = CreateRunRequest { image: "seeded".into(), ..request_with(&[volume("data", "/data")]) };
    let first = client.create(request.clone()).await.unwrap();
    let describe = "cd /data; busybox stat -c '%u:%g %a' . seed; busybox readlink link; cat seed";
    assert_eq!(first.sh_as("0", describe).await, "70:71 750\n72:0 640\n/etc/passwd\nseed");
    first.sh_as("0", "busybox rm /data/seed; echo new >/data/new; echo kept >/kept").await;
    let list = "echo $(ls /data) $(cat /kept)";
    assert_eq!(client.create(request).await.unwrap().sh_as("0", list).await, "link new");

    first.snapshot("saved").await.unwrap();
    daemon.image(&["commit", &first.id, "committed"]);
    for request in [
        CreateRunRequest { snapshot: "saved".into(), ..request_with(&[]) },
        CreateRunRequest { image: "committed".into(), ..request_with(&[]) },
    ] {
        let run = client.create(request).await.unwrap();
        assert_eq!(run.get().await.unwrap().volumes, []);
        assert_eq!(run.sh_as("0", list).await, "link seed kept");
    }
}

#[tokio::test]
async fn a_volume_holds_no_more_than_its_size_which_the_profile_limits() {
    let daemon = Daemon::with_config("profiles.default = { disk = '16M', max.disk = '64M' }");
    let client = daemon.client_as(1001);
    let sized = |mib: i64| request_with(&[Volume { size_bytes: Some(mib * MIB), ..volume("data", "/data") }]);
    assert_refused(client.create(sized(65)).await, Code::PermissionDenied, "ABOVE_PROFILE_MAX");
    let run = client.create(sized(48)).await.unwrap();
    run.sh("head -c 24M /dev/zero >/data/fits").await;
    let error = run.sh("! head -c 32M /dev/zero 2>&1 >/data/too-much").await;
    assert!(error.contains("No space left"), "{error}");
    assert_eq!(run.sh("echo own disk >file; cat file").await, "own disk");

    let status = assert_refused(client.create(sized(16)).await, Code::InvalidArgument, "INVALID_FIELD");
    assert!(status.message().contains("size"), "{status}");
}

#[tokio::test]
async fn bad_volumes_are_refused_and_so_is_any_volume_of_a_microvm() {
    let daemon = Daemon::start();
    let names = ["", "..", "a/b", &"n".repeat(64)].map(|name| vec![volume(name, "/data")]);
    let targets = ["", "data", "/", "/proc/data", "/a/../b"].map(|target| vec![volume("data", target)]);
    let others = [
        vec![volume("a", "/data"), volume("b", "/data")],
        vec![Volume { size_bytes: Some(-1), ..volume("data", "/data") }],
    ];
    let mut requests =
        Vec::from_iter([&names[..], &targets, &others].concat().iter().map(|v| request_with(v)));
    if on_microvm() {
        requests.push(CreateRunRequest { volumes: vec![volume("data", "/data")], ..Default::default() });
    }
    for request in requests {
        let outcome = daemon.client().create(request.clone()).await;
        assert!(outcome.is_err(), "{:?}", request.volumes);
        let status = assert_refused(outcome, Code::InvalidArgument, "INVALID_FIELD");
        assert!(error_field(&status).starts_with("volumes"), "{status}");
    }
}
