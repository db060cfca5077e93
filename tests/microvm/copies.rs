//! Tests of mounts in a microVM, which gets a copy of each mount's source.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use sandboxd_tests::*;
use tonic::Code;

use crate::daemon;

fn request(source: &Path) -> CreateRunRequest {
    let mount =
        Mount { source: source.to_str().unwrap().into(), target: "/data".into(), ..Default::default() };
    let caps = Caps { disk_bytes: Some(16 * MIB), ..Default::default() };
    CreateRunRequest { mounts: vec![mount], caps: Some(caps), ..Default::default() }
}

#[tokio::test]
async fn a_copy_keeps_modes_times_and_links_and_says_what_it_lacks() {
    let (daemon, host) = (daemon(""), scratch_dir());
    let make =
        "mkdir -p a/b; echo x >a/b/tool; chmod 4750 a/b/tool; chmod 555 a/b; ln -s a/b/tool link; mkfifo pipe
                touch -h -d @1000 a a/b a/b/tool link";
    assert!(
        std::process::Command::new("sh").args(["-ec", make]).current_dir(&host).status().unwrap().success()
    );
    let run = daemon.client().create(request(host.path())).await.unwrap();
    let listing = run.sh("cd /data; find * -printf '%p %m %u %Ts %l,'; cat link").await;
    assert_eq!(
        listing,
        "a 755 sandbox 1000 ,a/b 555 sandbox 1000 ,a/b/tool 750 sandbox 1000 ,link 777 sandbox 1000 a/b/tool,x"
    );
    let caveats = run.get().await.unwrap().enforcement.unwrap().caveats;
    assert!(caveats.iter().any(|caveat| caveat.contains("/data lacks 1 ")), "{caveats:?}");
}

#[tokio::test]
async fn copies_fit_in_the_disk_cap_or_are_refused() {
    let (daemon, host) = (daemon(""), scratch_dir());
    fs::write(host.path().join("file"), vec![1; 14 << 20]).unwrap();
    let run = daemon.client().create(request(host.path())).await.unwrap();
    run.sh("cp /data/file . && cmp /data/file file").await;
    run.destroy().await.unwrap();

    fs::write(host.path().join("file"), vec![1; 16 << 20]).unwrap();
    let status = assert_refused(
        daemon.client().create(request(host.path())).await,
        Code::InvalidArgument,
        "INVALID_FIELD",
    );
    assert!(status.message().contains("disk cap of 16MiB"), "{status}");
    daemon.assert_no_leftovers();
}

#[tokio::test]
async fn a_folder_that_is_swapped_for_a_symlink_during_the_copy_leads_nowhere() {
    let (daemon, host, outside) = (daemon(""), scratch_dir(), scratch_dir());
    fs::write(outside.path().join("canary"), "").unwrap();
    let pairs: Vec<_> =
        (0..200).map(|n| ["folder", "link"].map(|kind| host.path().join(format!("{kind}{n}")))).collect();
    pairs
        .iter()
        .for_each(|[folder, link]| fs::create_dir(folder).and_then(|()| symlink(&outside, link)).unwrap());
    daemon.client().create(request(host.path())).await.unwrap();

    static IS_COPIED: AtomicBool = AtomicBool::new(false);
    let swapper = std::thread::spawn(move || {
        for [folder, link] in
            pairs.iter().cycle().take(10_000_000).take_while(|_| !IS_COPIED.load(Ordering::Relaxed))
        {
            renameat_with(CWD, folder, CWD, link, RenameFlags::EXCHANGE).unwrap();
        }
    });
    let run = daemon.client().create(request(host.path())).await;
    IS_COPIED.store(true, Ordering::Relaxed);
    swapper.join().unwrap();
    assert_eq!(run.unwrap().sh("test -n \"$(ls /data)\" && find /data -name canary").await, "");
}
