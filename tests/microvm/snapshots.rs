//! Tests of snapshot behaviour that only the microVM backend has.

use std::fs;
use std::time::SystemTime;

use sandboxd_tests::*;
use tonic::Code;

#[tokio::test]
async fn a_copy_has_the_hosts_time_and_one_that_cannot_be_restored_says_why() {
    let daemon = Daemon::with_config("profiles.default.memory = '128M'");
    let run = daemon.run().await;
    run.snapshot("saved").await.unwrap();
    let root = format!("/proc/{}/root", daemon.agent_or_vmm_pid(&run));
    assert!(
        fs::read_dir(root).unwrap().all(|entry| !entry
            .unwrap()
            .file_name()
            .to_string_lossy()
            .starts_with("next"))
    );
    let create = async || {
        daemon.client().create(CreateRunRequest { snapshot: "saved".into(), ..Default::default() }).await
    };

    tokio::time::sleep(scaled_secs(2)).await;
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (before, copy) = (now(), create().await.unwrap());
    assert!(
        (before..=now() + scaled_secs(10).as_secs()).contains(&copy.sh("date +%s").await.parse().unwrap())
    );

    let dir = fs::read_dir(daemon.path("state/snapshots")).unwrap().next().unwrap().unwrap().path();
    // Without this removal, the checksums would reject each change below before the intended check is
    // reached.
    fs::remove_file(dir.join("checksums")).unwrap();
    for (file, why) in [
        ("state", "Firecracker refused"),
        ("image-hold", "base, has been replaced"),
        ("cpu", "another model of CPU"),
    ] {
        fs::remove_file(dir.join(file)).and_then(|()| fs::write(dir.join(file), "other")).unwrap();
        let status = assert_refused(create().await, Code::FailedPrecondition, "SNAPSHOT_UNUSABLE");
        assert!(status.message().contains(why), "{status}");
    }
    assert_eq!(copy.sh("echo unharmed").await, "unharmed");
}
