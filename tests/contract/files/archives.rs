//! Tests of what `UploadArchive` and `DownloadArchive` keep and skip, with archives that other programs make.

use std::fs;
use std::os::unix::fs::MetadataExt;

use futures_util::TryStreamExt;
use sandboxd_tests::*;
use tar::EntryType;
use tonic::Code;

use super::{download_archive, upload_archive};

/// Builds an archive of empty entries, each with a type, a name, a mode and a link's target.
fn archive(entries: &[(EntryType, &str, u32, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (kind, name, mode, target) in entries {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(*kind);
        header.set_mode(*mode);
        header.set_size(0);
        header.set_link_name_literal(target).unwrap();
        builder.append_data(&mut header, name, std::io::empty()).unwrap();
    }
    builder.into_inner().unwrap()
}

#[tokio::test]
async fn pipes_sockets_and_devices_are_skipped_and_named_both_ways() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let entries = [
        (EntryType::Fifo, "pipe", 0o644, ""),
        (EntryType::Link, "twin", 0o644, "./pipe"),
        (EntryType::Char, "dev/char", 0o644, ""),
        (EntryType::Block, "dev/block", 0o644, ""),
        (EntryType::Regular, "rest", 0o644, ""),
    ];
    let skipped = upload_archive(&run, "t", archive(&entries)).await.unwrap().skipped.unwrap();
    assert_eq!((skipped.paths.join(" "), skipped.count), ("pipe twin dev/char dev/block".into(), 4));
    assert_eq!(run.sh("ls -A t").await, "rest");

    run.python("import os, socket; os.mkfifo('t/pipe'); socket.socket(socket.AF_UNIX).bind('t/socket')")
        .await;
    let request = DownloadArchiveRequest { location: run.location("t") };
    let chunks = run.client.files().download_archive(request).await.unwrap().into_inner();
    let mut chunks: Vec<_> = chunks.try_collect().await.unwrap();
    assert_eq!(chunks.pop().unwrap().skipped.unwrap().paths, ["pipe", "socket"]);
    let data: Vec<u8> = chunks.into_iter().flat_map(|chunk| chunk.data).collect();
    assert_eq!(upload_archive(&run, "copy", data).await.unwrap().skipped, None);
    assert_eq!(run.sh("ls -A copy").await, "rest");
}

#[tokio::test]
async fn skipped_files_are_counted_when_their_names_no_longer_fit() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let name = "n".repeat(3000);
    let pipes = archive(&[(EntryType::Fifo, &name[..], 0o644, ""); 400]);
    let skipped = upload_archive(&run, "t", pipes).await.unwrap().skipped.unwrap();
    assert_eq!((skipped.paths.len(), skipped.count), (21, 400));
}

#[tokio::test]
async fn an_upload_can_be_repeated_over_read_only_folders_which_stay_read_only() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let mut entries = vec![
        (EntryType::Directory, "ro", 0o555, ""),
        (EntryType::Regular, "ro/file", 0o444, ""),
        (EntryType::Symlink, "ro/link", 0o777, "file"),
        (EntryType::Link, "ro/twin", 0o444, "ro/file"),
        (EntryType::Link, "ro/twin", 0o444, "ro/file"),
        (EntryType::Directory, "ro/closed", 0, ""),
        (EntryType::Directory, "ro/closed/inner", 0o500, ""),
    ];
    upload_archive(&run, "t", archive(&entries)).await.unwrap();
    run.sh("chmod 2555 t/ro").await;
    let describe =
        async || run.sh_as("root", "cd t; stat -c %a ro ro/closed ro/closed/inner; ls -A ro").await;
    let expected = "2555\n0\n500\nclosed\nfile\nlink\ntwin";
    upload_archive(&run, "t", archive(&entries)).await.unwrap();
    assert_eq!(describe().await, expected);

    entries.push((EntryType::Regular, "ro/file/beneath", 0o644, ""));
    let failed = upload_archive(&run, "t", archive(&entries)).await;
    assert_refused(failed, Code::FailedPrecondition, "NOT_A_DIRECTORY");
    assert_eq!(describe().await, expected);

    run.sh_as("root", "chown root t/ro").await;
    let foreign = upload_archive(&run, "t", archive(&entries[..2])).await;
    assert_refused(foreign, Code::PermissionDenied, "FILE_PERMISSION_DENIED");
}

#[tokio::test]
async fn an_upload_can_be_repeated_over_setgid_folders_in_a_writable_mount() {
    // A microVM has no writable mounts.
    if on_microvm() {
        return;
    }
    let (daemon, host) = (Daemon::start(), scratch_dir());
    let mode = |name| host.path().join(name).metadata().unwrap().mode() & 0o7777;
    for (name, mode) in [("shared", 0o2775), ("shared/ro", 0o2555)] {
        fs::create_dir(host.path().join(name)).unwrap();
        fs::set_permissions(host.path().join(name), std::os::unix::fs::PermissionsExt::from_mode(mode))
            .unwrap();
    }
    let source = host.path().to_str().unwrap().into();
    let mounts = vec![Mount { source, target: "/data".into(), writable: true, ..Default::default() }];
    let run = daemon.client().create(CreateRunRequest { mounts, ..Default::default() }).await.unwrap();
    let entries = [
        (EntryType::Directory, ".", 0o755, ""),
        (EntryType::Directory, "plain", 0o755, ""),
        (EntryType::Directory, "new", 0o2555, ""),
        (EntryType::Regular, "new/file", 0o6755, ""),
        (EntryType::Directory, "ro", 0o2555, ""),
        (EntryType::Regular, "ro/file", 0o644, ""),
    ];
    for _ in 0..2 {
        upload_archive(&run, "/data/shared", archive(&entries)).await.unwrap();
    }
    assert_eq!(["shared", "shared/plain", "shared/new/file"].map(mode), [0o2775, 0o2755, 0o755]);
    assert_eq!(["shared/new", "shared/ro"].map(mode), [0o2555; 2]);

    run.sh("mkdir -p own/ro; chmod 2555 own/ro").await;
    upload_archive(&run, "own", archive(&entries)).await.unwrap();
    assert_eq!(run.sh("stat -c %a own/ro; ls own/ro").await, "2555\nfile");
}

#[tokio::test]
async fn hard_links_symlinks_holes_and_old_times_survive_gnu_tar_and_the_trip_out_and_in() {
    let daemon = Daemon::start();
    let run = daemon.run_with(Caps { disk_bytes: Some(128 * MIB), ..Default::default() }).await;
    run.sh("mkdir -p t/old/inner; cd t; echo text >file; ln file old/twin; ln -s old link
         truncate -s 300M sparse; echo end >>sparse; touch -h -d @1000 link old/inner old .
         tar --format=gnu -cSf ../t.tar .")
        .await;
    upload_archive(&run, "first", run.read("t.tar").await.unwrap()).await.unwrap();
    upload_archive(&run, "second", download_archive(&run, "first").await.unwrap()).await.unwrap();
    let describe = "stat -c '%N %Y %h' file link old old/inner; stat -c %s sparse; tail -c 4 sparse";
    let expected = run.sh(&format!("cd t; {describe}")).await;
    for copy in ["first", "second"] {
        assert_eq!(run.sh(&format!("cd {copy}; {describe}")).await, expected);
    }
    assert_eq!(run.sh("stat -c %Y first").await, "1000");
}
