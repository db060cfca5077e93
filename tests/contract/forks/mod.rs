//! Tests of how copies of a snapshot share its files, and of copies of copies.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use sandboxd_tests::images::*;
use sandboxd_tests::*;
use tonic::Code;

/// A config with small caps, because saving a microVM writes out its RAM and its disk.
const SMALL: &str = "profiles.default.memory = '128M'\nprofiles.default.disk = '64M'\n";

fn copy_of(snapshot: &str) -> CreateRunRequest {
    CreateRunRequest { snapshot: snapshot.into(), ..Default::default() }
}

fn remove_snapshot(daemon: &Daemon, name: &str) {
    assert_success(daemon.cli(&["snapshot", "rm", name]).output().unwrap());
}

/// Replaces `run` with a copy of it, and removes the snapshot in between.
async fn fork(daemon: &Daemon, run: TestRun) -> TestRun {
    run.snapshot("parent").await.unwrap();
    run.destroy().await.unwrap();
    let copy = daemon.client().create(copy_of("parent")).await.unwrap();
    let request = DeleteSnapshotRequest { name: "parent".into(), ..Default::default() };
    daemon.client().snapshots().delete_snapshot(request).await.unwrap();
    copy
}

/// Returns the apparent size and the real size of all snapshots' files. A shared file counts once.
fn stored_bytes(daemon: &Daemon) -> (u64, u64) {
    let folders = fs::read_dir(daemon.path("state/snapshots")).unwrap();
    let files = folders.flat_map(|folder| fs::read_dir(folder.unwrap().path()).unwrap());
    let files = files.map(|file| file.unwrap().metadata().unwrap()).map(|file| (file.ino(), file));
    let files = HashMap::<_, _>::from_iter(files);
    files.values().fold((0, 0), |(apparent, real), file| (apparent + file.len(), real + file.blocks() * 512))
}

/// `SANDBOXD_TEST_SEED` selects other operations.
#[tokio::test]
async fn a_chain_of_copies_behaves_like_one_folder_under_random_changes() {
    let (daemon, seed) =
        (Daemon::with_config(SMALL), std::env::var("SANDBOXD_TEST_SEED").unwrap_or_default());
    let (plain, mut copy) = (daemon.run().await, daemon.run().await);
    for generation in 0..if on_microvm() { 2 } else { 8 } {
        let (seed, count) = (format!("{seed}-{generation}"), if generation == 0 { "200" } else { "60" });
        let change = || argv(&["python3", "-c", include_str!("random_changes.py"), &seed, count]);
        let (expected, found) = tokio::join!(plain.exec(change()), copy.exec(change()));
        let (expected, found) = (expected.success(), found.success());
        assert_eq!(found.lines().zip(expected.lines()).find(|(a, b)| a != b), None, "seed {seed}");
        assert_eq!(found, expected);
        copy = fork(&daemon, copy).await;
    }
}

#[tokio::test]
async fn a_write_through_one_hard_link_reaches_the_others_even_after_a_restart_with_a_full_disk() {
    let mut daemon = Daemon::with_config(SMALL);
    let run = daemon.run().await;
    run.sh("mkdir -p old/deep; echo 1 >a; ln a old/deep/b; ln a /tmp/c").await;
    let copy = fork(&daemon, run).await;
    assert_eq!(copy.sh("echo 2 >>a; rm a; mv old new; cat new/deep/b").await, "1\n2");
    copy.sh("yes >/var/tmp/fill; sync /var/tmp/fill; yes >>/var/tmp/fill; true").await;
    daemon.kill();
    daemon.restart();
    let copy = fork(&daemon, copy.with_client(daemon.client())).await;
    assert_eq!(
        copy.sh("rm /var/tmp/fill; echo 3 >>/tmp/c; stat -c %h /tmp/c; cat new/deep/b; ls").await,
        "2\n1\n2\n3\nnew"
    );
}

#[tokio::test]
async fn a_copy_has_every_kind_of_file_with_its_attributes_at_any_depth() {
    let daemon = Daemon::with_config(SMALL);
    let run = daemon.run().await;
    let make = r#"
import os, socket, struct
acl = struct.pack('<I' + 'HHi' * 5, 2, 1, 6, -1, 2, 4, 7, 4, 4, -1, 16, 4, -1, 32, 0, -1)
os.mkdir('all'); os.chdir('all'); os.mkdir('folder'); os.mkfifo('fifo'); os.symlink('/etc' * 99, 'link')
socket.socket(socket.AF_UNIX).bind('socket')
with open('sparse', 'wb') as file: file.seek(1 << 33); file.write(b'x'); file.truncate(1 << 34)
with open('allocated', 'wb') as file: os.posix_fallocate(file.fileno(), 0, 24 << 20)
for name in 'program', 'folder/plain', b'\xff\n': open(name, 'w').write('text')
for name in os.listdir(): os.lchown(name, 7, 8)
os.chmod('program', 0o6751); os.chmod('folder', 0o3770); os.setxattr('sparse', 'user.long', b'v' * 3000)
os.setxattr('program', 'security.capability', struct.pack('<5I', 0x2000001, 1 << 10, 0, 0, 0))
os.setxattr('fifo', 'system.posix_acl_access', acl); os.setxattr('folder', 'system.posix_acl_default', acl)
for name in os.listdir(): os.utime(name, ns=(1, 5 * 10**18 + 123), follow_symlinks=False)
os.chdir('..'); os.mkdir('many')
for number in range(3000): open(f'many/{number:0200}', 'w')
for _ in range(2100): os.mkdir('d'); os.chdir('d')
open('bottom', 'w').write('deep'); os.link('bottom', '/tmp/top')
"#;
    let describe = r#"
import os
for name in ['.', 'folder/plain', *sorted(os.listdir('all'))]:
    path = 'all/' + name; s = os.lstat(path)
    values = {key: os.getxattr(path, key) for key in sorted(os.listxattr(path, follow_symlinks=False))}
    print(ascii(name), s.st_mode, s.st_uid, s.st_gid, s.st_mtime_ns, os.path.isdir(path) or s.st_size, values)
print(os.readlink('all/link'), os.pread(os.open('all/sparse', 0), 2, 1 << 33), len(os.listdir('many')))
for _ in range(2100): os.chdir('d')
print(open('bottom').read(), os.path.samefile('bottom', '/tmp/top'))
"#;
    let as_root = |program| format!("python3 - <<'END'{program}END");
    run.sh_as("root", &as_root(make)).await;
    let before = run.sh_as("root", &as_root(describe)).await;
    run.snapshot("saved").await.unwrap();
    let copy = daemon.client().create(copy_of("saved")).await.unwrap();
    assert_eq!(copy.sh_as("root", &as_root(describe)).await, before);
    let (apparent, real) = stored_bytes(&daemon);
    assert!(on_microvm() || apparent < real * 5 / 4, "{apparent} and {real}");
}

#[tokio::test]
async fn copies_share_their_data_and_the_quota_counts_each_retained_layer_once() {
    // A microVM's copy has a copy of the disk.
    if on_microvm() {
        return;
    }
    let daemon = Daemon::with_config(&format!("{SMALL}limits.snapshot_size = '56M'"));
    let run = daemon.run().await;
    run.sh("mkdir a; yes | head -c 40M >a/large; cp -al a b").await;
    run.snapshot("base").await.unwrap();

    // With 40 MiB of its own, the copy has no room for the data of the file that it moves and unlinks.
    let copy = daemon.client().create(copy_of("base")).await.unwrap();
    copy.sh("yes | head -c 40M >own; rm -r a; chmod 600 b/large; mv b/large moved; rm own").await;
    assert!(copy.snapshot("child").await.unwrap().size_bytes < MIB);
    assert!(stored_bytes(&daemon).0 < 44 << 20);
    remove_snapshot(&daemon, "base");
    assert_refused(run.snapshot("again").await, Code::ResourceExhausted, "QUOTA_EXCEEDED");

    let caps = Some(Caps { disk_bytes: Some(128 * MIB), ..Default::default() });
    let larger = daemon.client().create(CreateRunRequest { caps, ..copy_of("child") }).await.unwrap();
    assert_eq!(larger.sh("echo end >>moved; cp moved twice; tail -n 2 twice").await, "y\nend");
    assert_eq!(copy.sh("echo end >>moved; wc -c <moved").await, (40 * MIB + 4).to_string());
    remove_snapshot(&daemon, "child");
    // The copies still keep the layers on the disk.
    assert_refused(run.snapshot("again").await, Code::ResourceExhausted, "QUOTA_EXCEEDED");
    for run in [copy, larger] {
        run.destroy().await.unwrap();
    }
    let is_layer = |path: &std::path::PathBuf| path.to_string_lossy().contains("/layer-");
    eventually("the layers are freed", async || !daemon.descriptor_targets().iter().any(is_layer)).await;
    run.snapshot("again").await.unwrap();
}

#[tokio::test]
async fn a_snapshot_keeps_the_data_of_a_file_that_it_moved_out_of_the_image_host() {
    if on_microvm() {
        return;
    }
    let mut daemon = Daemon::with_config(SMALL);
    let copy = fork(&daemon, daemon.run().await).await;
    let before = copy.sh_as("root", "mv /etc/ld.so.cache moved; cksum moved").await;
    copy.snapshot("saved").await.unwrap();
    // This stands for a change of the host's packages. The next daemon keeps the folder, because a Run uses
    // it.
    daemon.kill();
    fs::remove_file(daemon.path("state/images/current-host/etc/ld.so.cache")).unwrap();
    daemon.restart();
    assert_eq!(daemon.client().create(copy_of("saved")).await.unwrap().sh("cksum moved").await, before);
}

#[tokio::test]
async fn an_image_of_a_copy_has_the_data_of_the_files_that_it_and_its_parent_only_moved() {
    // Only a jail's copy moves a file without its data.
    if on_microvm() {
        return;
    }
    let daemon = Daemon::with_config(SMALL);
    let layout = "layout(image(shell(), layer(file('a', b'one\\n'), file('b', b'two\\n'))))";
    ImageWorkspace::create().import(&daemon, "own", layout);
    let parent = fork(&daemon, daemon.client().create(request_for_image("own")).await.unwrap()).await;
    parent.sh_as("0", "mv /a /first").await;
    let copy = fork(&daemon, parent).await;
    copy.sh_as("0", "mv /b /second").await;
    assert_success(daemon.cli(&["image", "commit", &copy.id, "moved"]).output().unwrap());
    let run = daemon.client().create(request_for_image("moved")).await.unwrap();
    assert_eq!(run.sh("test ! -e /a -a ! -e /b && cat /first /second").await, "one\ntwo");
}

#[tokio::test]
async fn a_run_with_only_empty_files_can_be_saved() {
    let daemon = Daemon::with_config(SMALL);
    let run = daemon.run().await;
    run.sh("touch $(seq 1000)").await;
    assert_eq!(fork(&daemon, run).await.sh("ls | wc -l").await, "1000");
}

#[tokio::test]
async fn a_jail_can_descend_from_64_snapshots() {
    if on_microvm() {
        return;
    }
    let daemon = Daemon::with_config(SMALL);
    let mut run = daemon.run().await;
    for generation in 0..64 {
        run.write(&format!("from-{generation}"), "x").await.unwrap();
        run = fork(&daemon, run).await;
    }
    let status = assert_refused(run.snapshot("too-deep").await, Code::InvalidArgument, "INVALID_FIELD");
    assert!(status.message().contains("64 snapshots"), "{status}");
    assert_eq!(run.sh("cat from-* | wc -c").await, "64");
}
