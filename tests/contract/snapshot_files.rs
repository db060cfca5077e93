//! Tests of what a snapshot's files contain, and of what happens when they are damaged.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use sandboxd_tests::*;
use tonic::Code;

fn only_snapshot(daemon: &Daemon) -> PathBuf {
    fs::read_dir(daemon.path("state/snapshots")).unwrap().next().unwrap().unwrap().path()
}

fn copy_of(name: &str) -> CreateRunRequest {
    CreateRunRequest { snapshot: name.into(), ..Default::default() }
}

#[tokio::test]
async fn a_snapshot_holds_nothing_of_a_deleted_file() {
    let daemon = Daemon::start();
    let run = daemon.run_with(Caps { disk_bytes: Some(64 * MIB), ..Default::default() }).await;
    // `tr` produces the upper-case text, so that the search below cannot match a saved command line.
    run.sh("yes gone-for-good | head -c 24M | tr a-z A-Z >deleted; seq 100000 >kept; sync deleted kept; rm deleted").await;
    run.snapshot("saved").await.unwrap();

    let dir = only_snapshot(&daemon);
    assert!(dir.join("disk").metadata().unwrap().blocks() * 512 < 8 << 20);
    let mut search = std::process::Command::new("grep");
    let found = search.args(["-rlzF", "GONE-FOR-GOOD"]).arg(&dir).env("LC_ALL", "C").output().unwrap();
    assert_eq!(found.status.code(), Some(1), "{found:?}");
    daemon
        .client()
        .create(copy_of("saved"))
        .await
        .unwrap()
        .sh("seq 100000 | cmp - kept; seq 900000 >more; sync more")
        .await;
}

#[tokio::test]
async fn a_damaged_snapshot_is_refused_until_it_is_restored() {
    let daemon = Daemon::start();
    let run = daemon.run_with(Caps { disk_bytes: Some(64 * MIB), ..Default::default() }).await;
    run.sh("seq 100000 >kept").await;
    run.snapshot("saved").await.unwrap();
    let (client, dir) = (daemon.client(), only_snapshot(&daemon));
    let assert_unusable = async || {
        let status = assert_refused(
            client.create(copy_of("saved")).await,
            Code::FailedPrecondition,
            "SNAPSHOT_UNUSABLE",
        );
        assert!(status.message().contains("damaged: its disk"), "{status}");
    };
    let (whole, disk) =
        (fs::read(dir.join("disk")).unwrap(), File::options().write(true).open(dir.join("disk")).unwrap());
    let middle = whole.windows(7).position(|text| text == b"\n50000\n").unwrap() as u64;

    disk.write_all_at(b"!", middle).unwrap();
    assert_unusable().await;
    disk.set_len(middle).unwrap();
    assert_unusable().await;
    disk.set_len(whole.len() as u64).unwrap();
    assert_unusable().await;

    // A backup tool may fill in the holes of a sparse file, which must not count as damage.
    disk.write_all_at(&whole, 0).unwrap();
    client.create(copy_of("saved")).await.unwrap().sh("seq 100000 | cmp - kept").await;

    // Release 0.1.0 wrote no checksums. A truncated disk must be detected without them.
    fs::remove_file(dir.join("checksums")).unwrap();
    disk.set_len(middle).unwrap();
    assert_unusable().await;
}
