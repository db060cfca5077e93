//! Tests of the file service: reading, writing, listing and removing files, and transferring folders.

mod archives;
mod home;
mod listing;
mod metadata;
mod rename;
mod watch;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandboxd_tests::*;
use tonic::{Code, Status};

async fn stat(run: &TestRun, path: &str, follow_symlink: bool) -> Result<FileInfo, Status> {
    Ok(run
        .client
        .files()
        .stat_file(StatFileRequest { location: run.location(path), follow_symlink })
        .await?
        .into_inner()
        .info
        .unwrap())
}

async fn remove(run: &TestRun, path: &str, recursive: bool) -> Result<(), Status> {
    run.client
        .files()
        .remove_file(RemoveFileRequest { location: run.location(path), recursive })
        .await
        .map(drop)
}

async fn upload_archive(
    run: &TestRun,
    path: &str,
    archive: Vec<u8>,
) -> Result<UploadArchiveResponse, Status> {
    use upload_archive_request::Part;
    let parts =
        [Part::Start(run.location(path).unwrap()), Part::Data(archive.into()), Part::Finish(Finish {})];
    run.client
        .files()
        .upload_archive(stream::iter(parts).map(|part| UploadArchiveRequest { part: Some(part) }))
        .await
        .map(tonic::Response::into_inner)
}

async fn download_archive(run: &TestRun, path: &str) -> Result<Vec<u8>, Status> {
    let chunks =
        run.client.files().download_archive(DownloadArchiveRequest { location: run.location(path) }).await?;
    chunks.into_inner().map_ok(|chunk| chunk.data.to_vec()).try_concat().await
}

#[tokio::test]
async fn a_200_mib_file_goes_in_and_out_of_a_small_run_with_default_limits() {
    let _lock = lock_for_heavy_load().await;
    let daemon = Daemon::start();
    let run = daemon.run_with(Caps { memory_bytes: Some(64 * MIB), ..Default::default() }).await;
    let block: Vec<u8> = (0..251).collect();
    let content = Bytes::from(block.repeat((200 << 20) / block.len() + 1));
    let before = daemon.peak_memory_bytes();
    assert_eq!(run.write("big", content.clone()).await.unwrap().size_bytes, content.len() as i64);
    assert!(run.read("/workspace/big").await.unwrap() == content);
    assert!(daemon.peak_memory_bytes() - before < 48 * MIB);
}

#[tokio::test]
async fn a_part_of_a_file_and_an_empty_file_can_be_read() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.write("digits", "0123456789").await.unwrap();
    let request = ReadFileRequest { location: run.location("digits"), offset: 3, limit_bytes: Some(4) };
    let mut chunks = run.client.files().read_file(request).await.unwrap().into_inner();
    assert_eq!(chunks.message().await.unwrap().unwrap().data, "3456");
    run.write("digits", "").await.unwrap();
    assert_eq!(run.read("digits").await.unwrap(), b"");
}

#[tokio::test]
async fn what_a_write_creates_belongs_to_the_user() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.write("a/b/c", "x").await.unwrap();
    assert_eq!(run.sh("stat -c '%U %a' a a/b a/b/c").await, "sandbox 755\nsandbox 755\nsandbox 644");
    let as_root = run.location("/etc/new").map(|location| Location { user: "root".into(), ..location });
    assert_eq!(run.write_parts(as_root, "x".into(), true).await.unwrap().uid, 0);
}

#[tokio::test]
async fn a_write_follows_symlinks_and_keeps_mode_owner_and_hard_links() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh("echo old-and-long | tee script first >/dev/null; chmod 750 script; ln -s script link; ln first second; ln -s new dangling").await;
    run.sh_as(
        "root",
        "echo old-and-long >roots; chmod 666 roots; install -m 666 roots /opt/in-closed-folder",
    )
    .await;
    for path in ["link", "first", "dangling", "roots", "/opt/in-closed-folder"] {
        run.write(path, "new ").await.unwrap();
    }
    assert_eq!(run.sh("cat script second new roots /opt/in-closed-folder").await, "new new new new new");
    assert_eq!(run.sh("stat -c '%U %a' script roots; readlink link").await, "sandbox 750\nroot 666\nscript");
}

#[tokio::test]
async fn an_interrupted_upload_leaves_the_old_file_whole() {
    use write_file_request::{Part, Start};
    let daemon = Daemon::start();
    let run = daemon.run_with(Caps { disk_bytes: Some(16 * MIB), ..Default::default() }).await;
    run.write("file", "old").await.unwrap();
    let only_the_old_file = async || run.sh("ls -A; cat file").await == "file\nold";

    assert_refused(
        run.write_parts(run.location("file"), "new".into(), false).await,
        Code::Aborted,
        "UPLOAD_INCOMPLETE",
    );
    eventually("the unfinished upload is gone", only_the_old_file).await;
    assert_refused(run.write("file", vec![1; 32 << 20]).await, Code::ResourceExhausted, "DISK_FULL");
    eventually("the oversized upload is gone", only_the_old_file).await;

    let parts = [
        Part::Start(Start { location: run.location("file"), ..Default::default() }),
        Part::Data("new".into()),
    ];
    let endless =
        stream::iter(parts).map(|part| WriteFileRequest { part: Some(part) }).chain(stream::pending());
    let (sender, stop) = tokio::sync::oneshot::channel::<()>();
    let mut files = daemon.client().files();
    let upload = tokio::spawn(async move { files.write_file(endless.take_until(stop)).await });
    eventually("the upload has begun", async || !only_the_old_file().await).await;
    assert_eq!(run.read("file").await.unwrap(), b"old");
    upload.abort();
    drop(sender);
    eventually("the abandoned upload is gone", only_the_old_file).await;
}

#[tokio::test]
async fn each_failure_has_its_own_reason() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh("mkdir -p full/x; touch file locked; chmod 444 locked; mkfifo pipe; ln -s loop loop").await;
    run.sh_as("root", "install -m 600 file secret").await;
    let precondition = Code::FailedPrecondition;

    let missing = assert_refused(run.read("missing").await, Code::NotFound, "FILE_NOT_FOUND");
    assert!(missing.message().contains("/workspace/missing"), "{missing}");
    assert_refused(remove(&run, "missing", true).await, Code::NotFound, "FILE_NOT_FOUND");
    assert_refused(run.read("secret").await, Code::PermissionDenied, "FILE_PERMISSION_DENIED");
    for path in ["locked", "/etc/passwd", "/etc/new", "/usr/new"] {
        assert_refused(run.write(path, "x").await, Code::PermissionDenied, "FILE_PERMISSION_DENIED");
    }
    assert_refused(run.read("full").await, precondition, "IS_A_DIRECTORY");
    assert_refused(run.write("full", "x").await, precondition, "IS_A_DIRECTORY");
    assert_refused(run.write("file/x", "x").await, precondition, "NOT_A_DIRECTORY");
    assert_refused(download_archive(&run, "file").await, precondition, "NOT_A_DIRECTORY");
    assert_refused(remove(&run, "full", false).await, precondition, "DIRECTORY_NOT_EMPTY");
    for path in ["pipe", "/dev/zero"] {
        assert_refused(run.read(path).await, precondition, "NOT_A_REGULAR_FILE");
        assert_refused(run.write(path, "x").await, precondition, "NOT_A_REGULAR_FILE");
    }
    assert_refused(run.read("loop").await, Code::InvalidArgument, "BAD_PATH");
    let stranger = run.location("file").map(|location| Location { user: "stranger".into(), ..location });
    assert_refused(run.write_parts(stranger, "x".into(), true).await, Code::InvalidArgument, "UNKNOWN_USER");
}

#[tokio::test]
async fn a_symlink_reaches_neither_a_host_file_nor_the_agents_files() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let canary = daemon.path("canary");
    run.sh(&format!(
        "ln -s {0} absolute; ln -s ../../..{0} relative; ln -s /proc/1/root{0} magic",
        canary.display()
    ))
    .await;
    for path in ["absolute", "relative", "magic", "/proc/1/environ", "/proc/self/exe", "/proc/self/fd/9"] {
        assert!(run.read(path).await.is_err(), "{path}");
    }
    run.write("absolute", "changed").await.unwrap();
    assert_eq!(std::fs::read_to_string(canary).unwrap(), Daemon::CANARY);
}

#[tokio::test]
async fn folders_are_made_described_and_removed() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let make = async |path| {
        run.client
            .files()
            .make_directory(MakeDirectoryRequest { location: run.location(path), mode: Some(0o770) })
            .await
    };
    for _ in 0..2 {
        let info = make("a/b").await.unwrap().into_inner().info.unwrap();
        assert_eq!(
            (info.r#type(), info.mode, info.uid, &info.name[..]),
            (FileType::Directory, 0o770, 1000, "b")
        );
    }
    run.sh("ln -s a link; touch a/b/file").await;
    assert_refused(make("a/b/file").await, Code::AlreadyExists, "FILE_EXISTS");
    assert_eq!(stat(&run, "link", false).await.unwrap().symlink_target, "a");
    assert_eq!(stat(&run, "link", true).await.unwrap().r#type(), FileType::Directory);

    remove(&run, "link", true).await.unwrap();
    assert_eq!(stat(&run, "a/b/file", false).await.unwrap().r#type(), FileType::Regular);
    remove(&run, "a", true).await.unwrap();
    assert_eq!(run.sh("ls -A").await, "");
}

#[tokio::test]
async fn a_folder_is_listed_by_name_a_page_at_a_time() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh(r#"seq -w 248 | xargs touch; touch "$(printf 'x\377')" "$(printf 'x\376')""#).await;
    let mut request =
        ListDirectoryRequest { location: run.location("."), page_size: 83, ..Default::default() };
    let (mut names, mut pages) = (Vec::new(), 0);
    while pages == 0 || !request.page_token.is_empty() {
        let page = run.client.files().list_directory(request.clone()).await.unwrap().into_inner();
        names.extend(page.entries.into_iter().map(|entry| entry.name));
        (request.page_token, pages) = (page.next_page_token, pages + 1);
    }
    let expected =
        (1..=248).map(|number| format!("{number:03}")).chain(["x\u{fffd}fe".into(), "x\u{fffd}ff".into()]);
    assert_eq!((names, pages), (expected.collect(), 4));
}

#[tokio::test]
async fn a_folder_survives_the_trip_out_and_in_again_and_belongs_to_the_user() {
    let daemon = Daemon::start();
    let (source, copy) = (daemon.run().await, daemon.run().await);
    let long = "n".repeat(200);
    let build = format!(
        "mkdir -p t/empty t/{long}/ro; cd t; seq 9 >{long}/ro/f; chmod 555 {long}/ro {long}/ro/f; ln -s {long}/ro/f link"
    );
    source.sh_as("root", &format!("{build}; touch -d @1000 old")).await;
    upload_archive(&copy, "new/place", download_archive(&source, "t").await.unwrap()).await.unwrap();

    let describe = "find . -mindepth 1 -printf '%p %y %m %l\n' | sort; cat link; stat -c %Y old";
    assert_eq!(
        copy.sh(&format!("cd new/place; {describe}")).await,
        source.sh(&format!("cd t; {describe}")).await
    );
    assert_eq!(copy.sh("find new ! -user sandbox").await, "");
}

#[tokio::test]
async fn a_bad_archive_is_refused_and_damages_no_file() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh("mkdir t; seq 100000 >t/f; tar -cf cut.tar -C t f; truncate -s 9000 cut.tar; tar -cPf climbs.tar t/../t/f; echo old >t/f").await;
    for archive in
        [run.read("cut.tar").await.unwrap(), run.read("climbs.tar").await.unwrap(), vec![b'x'; 2000]]
    {
        assert_refused(upload_archive(&run, "t", archive).await, Code::InvalidArgument, "BAD_ARCHIVE");
    }
    assert_eq!(run.sh("ls -A t; cat t/f").await, "f\nold");
}

#[tokio::test]
async fn a_stalled_download_that_is_killed_does_not_stall_the_run() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    run.sh("truncate -s 500M big").await;
    let request = ReadFileRequest { location: run.location("big"), ..Default::default() };
    let unread = daemon.client().files().read_file(request).await.unwrap().into_inner();
    run.sh("sleep 1; kill -9 -1").await;
    assert_eq!(run.sh("echo next").await, "next");
    assert!(unread.try_for_each(async |_| Ok(())).await.is_err());
}
