//! Runs the payloads in `reuse`, in a jail whose disk file an earlier jail has filled. The control gets an
//! ordinary folder of the host, in which the same script has run.
//!
//! A jail reads its disk only through a new filesystem, which hides old data whether or not it was erased. So this
//! file also checks the erasure itself, by searching the disk file from the host.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process;

use libtest_mimic::Completion;
use sandboxd_tests::images::assert_success;
use sandboxd_tests::*;

use crate::payload::Payload;

const CANARY: &str = "written-by-an-earlier-run";
/// The script with which the earlier jail fills half of its disk.
const FILL: &str = "yes $CANARY | head -c 32M >earlier; sync earlier";

pub async fn check(payload: &Payload) -> Completion {
    let (daemon, header) = (Daemon::start(), &payload.header);
    if !daemon.keeps_spare_disks() {
        return Completion::ignored_with("the disk of /var/tmp is too full, or is neither ext4 nor XFS");
    }
    for user in ["sandbox", "root"] {
        let run = jail_on_used_disk(&daemon).await;
        let command = Command { user: user.into(), ..argv(&["python3", "-c", &payload.source]) };
        assert_eq!(run.exec(command).await.success(), header.confined, "as {user}");
    }

    let dir = scratch_dir();
    let mut control = process::Command::new("sh");
    control.args(["-ec", &format!("{FILL}; python3 -c \"$0\""), &payload.source]);
    control.env("CANARY", CANARY).current_dir(&dir);
    assert_eq!(assert_success(control.output().unwrap()), header.unconfined, "unconfined");
    Completion::Completed
}

/// Returns a jail that has the disk file of a jail which ran [`FILL`]. On a slow machine the spare file may expire
/// first, so this can take several attempts.
async fn jail_on_used_disk(daemon: &Daemon) -> TestRun {
    let request = CreateRunRequest {
        backend: Backend::Jail.into(),
        caps: Some(Caps { disk_bytes: Some(64 * MIB), ..Default::default() }),
        defaults: Some(CallDefaults { env: [("CANARY".into(), CANARY.into())].into(), ..Default::default() }),
        ..Default::default()
    };
    let folder = |run: &TestRun| daemon.path("state/runs").join(&run.id);
    let has_canary = |run: &TestRun| {
        let mut grep = process::Command::new("grep");
        grep.args(["-q", CANARY]).arg(folder(run).join("disk")).status().unwrap().success()
    };
    for _ in 0..20 {
        let earlier = daemon.client().create(request.clone()).await.unwrap();
        earlier.sh(FILL).await;
        assert!(has_canary(&earlier));
        // While the file is open, no other file can get its inode number.
        let file = File::open(folder(&earlier).join("disk")).unwrap();
        earlier.destroy().await.unwrap();
        eventually("the earlier jail is removed", async || !folder(&earlier).exists()).await;

        let run = daemon.client().create(request.clone()).await.unwrap();
        if fs::metadata(folder(&run).join("disk")).unwrap().ino() == file.metadata().unwrap().ino() {
            assert!(!has_canary(&run), "the file was not erased");
            return run;
        }
    }
    panic!("no disk file was used again");
}
