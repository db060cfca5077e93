//! The file helper's `watch` operation, which reports the changes in a folder with inotify. If it cannot
//! report every change, it ends with a failure.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::mem::{self, MaybeUninit};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::{Errno, retry_on_intr};
use sandboxd_archive::escape_path;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::frame::CHUNK_BYTES;
use sandboxd_proto::v1::{FileEvent, FileEventType, WatchDirectoryResponse};

use super::connection::DaemonConnection;
use super::write::is_staging_name;

/// `MASK_ADD` is set because the kernel can lose events while it replaces the mask of an existing watch.
const WATCH_FLAGS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::EXCL_UNLINK)
    .union(WatchFlags::ONLYDIR)
    .union(WatchFlags::MASK_ADD);

/// How often the helper checks that the path still leads to the watched folder. The kernel does not report
/// that a parent was moved, and reports a removal only once no process uses the folder.
const PATH_CHECK_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// What is reported for the entries that a folder already has when its watch begins.
#[derive(Clone, Copy, PartialEq)]
enum Contents {
    Unreported,
    Created,
    /// The folder is new, so each file that has data has also been written.
    CreatedAndWritten,
}

struct Watcher<'a> {
    inotify: &'a OwnedFd,
    connection: &'a mut DaemonConnection,
    root: &'a Path,
    recursive: bool,
    /// The path of each watched folder, relative to `root`, by watch descriptor.
    folders: HashMap<i32, PathBuf>,
    unsent: Vec<FileEvent>,
    unsent_bytes: usize,
    /// The cookie of the latest rename of an upload's temporary file.
    upload_cookie: Option<u32>,
}

/// Sends the changes in `root` until that folder is gone or the daemon disconnects.
pub fn watch(root: &Path, recursive: bool, connection: &mut DaemonConnection) -> io::Result<()> {
    let inotify = &inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(explain_limit)?;
    let root_watch = inotify::add_watch(inotify, root, WATCH_FLAGS).map_err(explain_limit)?;
    let mut watcher = Watcher {
        inotify,
        connection,
        root,
        recursive,
        folders: HashMap::from([(root_watch, PathBuf::new())]),
        unsent: Vec::new(),
        unsent_bytes: 0,
        upload_cookie: None,
    };
    if recursive {
        watcher.watch_subfolders(PathBuf::new(), Contents::Unreported)?;
    }
    watcher.connection.reply(Kind::FileEvents(WatchDirectoryResponse::default()))?;

    let mut buffer = vec![MaybeUninit::uninit(); 64 << 10];
    let mut events = inotify::Reader::new(inotify, &mut buffer);
    while watcher.wait_while_connected()? {
        // The check comes before the read, so that the last changes in a removed folder are still sent.
        let mut is_gone = match inotify::add_watch(inotify, root, WATCH_FLAGS) {
            Ok(watch) => watch != root_watch,
            Err(Errno::NOENT | Errno::NOTDIR) => true,
            Err(errno) => return Err(explain_limit(errno)),
        };
        loop {
            match events.next() {
                Ok(event) if event.wd() == root_watch && event.events().contains(ReadFlags::MOVE_SELF) => {
                    is_gone = true;
                    break;
                }
                Ok(event) => watcher.handle(&event)?,
                Err(Errno::AGAIN) => break,
                Err(errno) => return Err(errno.into()),
            }
            if events.is_buffer_empty() {
                watcher.flush()?;
            }
        }
        watcher.flush()?;
        if is_gone || !watcher.folders.contains_key(&root_watch) {
            break;
        }
    }
    Ok(())
}

impl Watcher<'_> {
    /// Waits for an event or for the next check of the path. Returns false if the daemon has disconnected.
    fn wait_while_connected(&self) -> io::Result<bool> {
        let mut waits =
            [PollFd::new(&*self.connection, PollFlags::IN), PollFd::new(self.inotify, PollFlags::IN)];
        retry_on_intr(|| poll(&mut waits, Some(&PATH_CHECK_INTERVAL)))?;
        Ok(waits[0].revents().is_empty())
    }

    fn handle(&mut self, event: &inotify::Event) -> io::Result<()> {
        let has = |flag| event.events().contains(flag);
        if has(ReadFlags::QUEUE_OVERFLOW) {
            self.flush()?;
            return Err(over_limit(
                "changes were lost, because they came faster than they were read; list the folder and \
                 watch it again",
            ));
        } else if has(ReadFlags::IGNORED) {
            self.folders.remove(&event.wd());
        }
        // An event without a name is about a folder itself, and its parent's watch reports that too.
        let (Some(folder), Some(name)) = (self.folders.get(&event.wd()), event.file_name()) else {
            return Ok(());
        };
        let name = OsStr::from_bytes(name.to_bytes());
        let path = folder.join(name);
        if is_staging_name(name) && !has(ReadFlags::ISDIR) {
            if has(ReadFlags::MOVED_FROM) {
                self.upload_cookie = Some(event.cookie());
            }
            return Ok(());
        }

        let kind = match () {
            () if has(ReadFlags::CREATE) || has(ReadFlags::MOVED_TO) => FileEventType::Created,
            () if has(ReadFlags::MODIFY) => FileEventType::Written,
            () if has(ReadFlags::DELETE) => FileEventType::Removed,
            () if has(ReadFlags::MOVED_FROM) => FileEventType::Renamed,
            () => FileEventType::AttributesChanged,
        };
        self.report(kind, &path)?;
        if has(ReadFlags::MOVED_TO) && self.upload_cookie == Some(event.cookie()) {
            // These happened to the file while it had its temporary name.
            self.report(FileEventType::Written, &path)?;
            self.report(FileEventType::AttributesChanged, &path)?;
        }
        if !self.recursive || !has(ReadFlags::ISDIR) {
            return Ok(());
        }
        match kind {
            FileEventType::Renamed => self.stop_watching(&path),
            // A new mode may have made the folder readable.
            FileEventType::Created | FileEventType::AttributesChanged if self.watch_folder(&path)? => {
                let is_new = has(ReadFlags::CREATE);
                self.watch_subfolders(
                    path,
                    if is_new { Contents::CreatedAndWritten } else { Contents::Created },
                )?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Watches one folder beneath the root. Returns whether the watch is new.
    fn watch_folder(&mut self, folder: &Path) -> io::Result<bool> {
        let flags = WATCH_FLAGS | WatchFlags::DONT_FOLLOW;
        let watch = inotify::add_watch(self.inotify, self.root.join(folder), flags).map_err(explain_limit);
        let Some(watch) = if_accessible(watch)? else { return Ok(false) };
        Ok(self.folders.insert(watch, folder.into()).is_none_or(|known| known != folder))
    }

    /// Watches every folder beneath `top`. Each is listed after its watch has begun, so an entry that is
    /// created meanwhile may be reported twice, but is never missed.
    fn watch_subfolders(&mut self, top: PathBuf, contents: Contents) -> io::Result<()> {
        let mut unlisted = vec![top];
        while let Some(folder) = unlisted.pop() {
            for entry in if_accessible(self.root.join(&folder).read_dir())?.into_iter().flatten() {
                let Some(entry) = if_accessible(entry)? else { break };
                let (path, kind) = (folder.join(entry.file_name()), if_accessible(entry.file_type())?);
                let is_folder = kind.is_some_and(|kind| kind.is_dir());
                if contents != Contents::Unreported && (is_folder || !is_staging_name(&entry.file_name())) {
                    self.report(FileEventType::Created, &path)?;
                    if contents == Contents::CreatedAndWritten
                        && entry.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0)
                    {
                        self.report(FileEventType::Written, &path)?;
                    }
                }
                if is_folder && self.watch_folder(&path)? {
                    unlisted.push(path);
                }
            }
        }
        Ok(())
    }

    fn stop_watching(&mut self, top: &Path) {
        for (watch, _) in self.folders.extract_if(|_, folder| folder.starts_with(top)) {
            // This fails only if the folder has been removed, which has ended the watch already.
            let _ = inotify::remove_watch(self.inotify, watch);
        }
    }

    fn report(&mut self, kind: FileEventType, path: &Path) -> io::Result<()> {
        let path = escape_path(path);
        self.unsent_bytes += path.len();
        self.unsent.push(FileEvent { r#type: kind.into(), path });
        if self.unsent_bytes + self.unsent.len() * size_of::<FileEvent>() > CHUNK_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.unsent.is_empty() {
            return Ok(());
        }
        self.unsent_bytes = 0;
        self.connection
            .reply(Kind::FileEvents(WatchDirectoryResponse { events: mem::take(&mut self.unsent) }))
    }
}

/// Returns `None` if the entry has gone, which a later event reports, or if the user may not read it.
fn if_accessible<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    use ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    match outcome {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Words the two errors with which inotify reports its limits, whose usual texts would mislead.
fn explain_limit(errno: Errno) -> io::Error {
    match errno {
        Errno::NOSPC => over_limit(
            "the user is at the kernel's limit of watched folders (fs.inotify.max_user_watches); watch a \
             smaller tree",
        ),
        Errno::MFILE => over_limit(
            "the user is at the kernel's limit of watchers (fs.inotify.max_user_instances); end another \
             watch",
        ),
        _ => errno.into(),
    }
}

/// Returns an error that the daemon reports as `RUN_BUSY`.
fn over_limit(message: &str) -> io::Error {
    io::Error::new(ErrorKind::WouldBlock, message)
}
