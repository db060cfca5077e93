//! The file helper's `stat` and `list` operations, which describe a file and list a folder.

use std::collections::BinaryHeap;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use sandboxd_proto::agent::DirectoryPage;
use sandboxd_proto::agent::file_operation::List;
use sandboxd_proto::frame::MAX_REPLY_BYTES;
use sandboxd_proto::v1::{FileInfo, FileType};

pub fn stat(path: &Path, follow_symlink: bool) -> io::Result<FileInfo> {
    let metadata = if follow_symlink { path.metadata() } else { path.symlink_metadata() }?;
    let (kind, target) = match metadata.file_type() {
        kind if kind.is_file() => (FileType::Regular, None),
        kind if kind.is_dir() => (FileType::Directory, None),
        kind if kind.is_symlink() => (FileType::Symlink, fs::read_link(path).ok()),
        _ => (FileType::Other, None),
    };
    Ok(FileInfo {
        name: path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into(),
        r#type: kind.into(),
        size_bytes: metadata.len() as i64,
        mode: (metadata.mode() & 0o7777) as i32,
        uid: metadata.uid().into(),
        gid: metadata.gid().into(),
        modify_time: metadata.modified().ok().map(Into::into),
        symlink_target: target.unwrap_or_default().to_string_lossy().into(),
    })
}

/// Returns one page of a folder's entries, sorted by name and starting after `list.after`.
pub fn list(path: &Path, list: &List) -> io::Result<DirectoryPage> {
    // To bound memory, the heap keeps only the names of this page, plus one that shows whether another page
    // follows.
    let page_size = list.page_size as usize;
    let mut names = BinaryHeap::new();
    for entry in fs::read_dir(path)? {
        let name = entry?.file_name().into_vec();
        if name[..] > list.after[..] {
            names.push(name);
            if names.len() > page_size + 1 {
                names.pop();
            }
        }
    }

    let names = names.into_sorted_vec();
    let mut page = DirectoryPage::default();
    let mut text_bytes = 0;
    for (index, name) in names.iter().enumerate() {
        if index > 0 && (index == page_size || text_bytes > MAX_REPLY_BYTES / 2) {
            page.resume_after = names[index - 1].clone().into();
            break;
        }
        match stat(&path.join(OsStr::from_bytes(name)), false) {
            Ok(info) => {
                text_bytes += info.name.len() + info.symlink_target.len();
                page.entries.push(info);
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(page)
}
