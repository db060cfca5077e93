//! The file helper's `stat`, `list` and `list_names` operations, which describe a file and list a folder.
//! None of them holds more than a page of names, however large the folder is.

use std::collections::{BinaryHeap, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, io, mem};

use sandboxd_archive::escape_path;
use sandboxd_proto::agent::DirectoryPage;
use sandboxd_proto::agent::file_operation::List;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::frame::{self, CHUNK_BYTES, MAX_REPLY_BYTES};
use sandboxd_proto::v1::{FileInfo, FileType};

use super::attributes;
use super::connection::DaemonConnection;
use crate::users;

// A helper performs only one operation, so these names cannot become stale.
static USERS: LazyLock<HashMap<u32, String>> = LazyLock::new(|| users::names_by_id("/etc/passwd"));
static GROUPS: LazyLock<HashMap<u32, String>> = LazyLock::new(|| users::names_by_id("/etc/group"));

pub fn stat(path: &Path, follow_symlink: bool) -> io::Result<FileInfo> {
    let metadata = if follow_symlink { path.metadata() } else { path.symlink_metadata() }?;
    // The second `stat` follows symlinks, so the recursion ends even if the target has just become one.
    let final_target = metadata.is_symlink().then(|| stat(&path.canonicalize().ok()?, true).ok()).flatten();
    let (kind, target) = match metadata.file_type() {
        kind if kind.is_file() => (FileType::Regular, None),
        kind if kind.is_dir() => (FileType::Directory, None),
        kind if kind.is_symlink() => (FileType::Symlink, fs::read_link(path).ok()),
        _ => (FileType::Other, None),
    };
    Ok(FileInfo {
        name: escape_path(path.file_name().unwrap_or(path.as_os_str())),
        r#type: kind.into(),
        size_bytes: metadata.len() as i64,
        mode: (metadata.mode() & 0o7777) as i32,
        uid: metadata.uid().into(),
        gid: metadata.gid().into(),
        modify_time: metadata.modified().ok().map(Into::into),
        symlink_target: escape_path(target.unwrap_or_default()),
        user: USERS.get(&metadata.uid()).cloned().unwrap_or_default(),
        group: GROUPS.get(&metadata.gid()).cloned().unwrap_or_default(),
        path: escape_path(PathBuf::from_iter(path.components())),
        target: final_target.map(Box::new),
        attributes: if metadata.is_symlink() { Default::default() } else { attributes::read(path) },
    })
}

/// Returns one page of a folder's entries, sorted by name and starting after `list.after`.
pub fn list(path: &Path, list: &List) -> io::Result<DirectoryPage> {
    // The folder is opened even if the names are given, which checks that the user may still list it.
    let (folder, page_size) = (fs::read_dir(path)?, list.page_size as usize);
    let names = match list.names.is_empty() {
        // One more name shows whether another page follows.
        true => first_names(folder, &list.after, page_size + 1)?,
        false => list.names.iter().map(|name| name.to_vec()).collect(),
    };
    let mut page = DirectoryPage::default();
    let mut page_bytes = 0;
    for (index, name) in names.iter().enumerate() {
        if index > 0 && (index == page_size || page_bytes > MAX_REPLY_BYTES / 2) {
            page.resume_after = names[index - 1].clone().into();
            break;
        }
        match stat(&path.join(OsStr::from_bytes(name)), false) {
            Ok(info) => {
                page_bytes += frame::encode(&info).len();
                page.entries.push(info);
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(page)
}

/// Returns the first `count` names that sort after `after`, in order.
fn first_names(folder: fs::ReadDir, after: &[u8], count: usize) -> io::Result<Vec<Vec<u8>>> {
    let mut names = BinaryHeap::new();
    for entry in folder {
        let name = entry?.file_name().into_vec();
        if name[..] > *after {
            names.push(name);
            if names.len() > count {
                names.pop();
            }
        }
    }
    Ok(names.into_sorted_vec())
}

/// Sends all of a folder's names that sort after `after`, for the daemon to sort.
pub fn send_names(path: &Path, after: &[u8], to: &mut DaemonConnection) -> io::Result<()> {
    let mut chunk = Vec::new();
    for entry in fs::read_dir(path)? {
        let name = entry?.file_name().into_vec();
        if name[..] > *after {
            if chunk.len() + name.len() >= CHUNK_BYTES {
                to.reply(Kind::Data(mem::take(&mut chunk).into()))?;
            }
            chunk.extend(name);
            chunk.push(0);
        }
    }
    to.reply(Kind::Data(chunk.into()))
}
