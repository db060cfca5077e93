//! Looks up the owner that `--chown` or USER names, in the image that is being built.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::path::Path;

use rustix::fs::{self, FileType, Mode, OFlags};

use super::paths;
use crate::folder::error_at;
use sandboxd_model::{Error, Reason, Result, clip};
use sandboxd_proto::ids::parse_id;
use sandboxd_proto::passwd;

/// Returns the uid and the gid for `USER` or `USER:GROUP`. Without a group, a name gets its primary group,
/// and a number is the gid too.
pub fn look_up(root: BorrowedFd, owner: &str) -> Result<[u32; 2]> {
    let (user, group) = owner.split_once(':').unwrap_or((owner, ""));
    let [uid, gid] = match known_id(user) {
        Some(id) => [id, id],
        None => {
            find(root, "/etc/passwd", user, |text| passwd::find(text, user).map(|user| [user.uid, user.gid]))?
        }
    };
    let in_line = |line: &str| parse_id(line.strip_prefix(group)?.strip_prefix(':')?.split(':').nth(1)?);
    match known_id(group) {
        Some(gid) => Ok([uid, gid]),
        None if group.is_empty() => Ok([uid, gid]),
        None => Ok([uid, find(root, "/etc/group", group, |text| text.lines().find_map(in_line))?]),
    }
}

/// Returns the id for a number or for `root`, which an image with no user database has too.
fn known_id(name: &str) -> Option<u32> {
    if name == "root" { Some(0) } else { parse_id(name) }
}

fn find<T>(root: BorrowedFd, path: &str, name: &str, search: impl FnOnce(&str) -> Option<T>) -> Result<T> {
    let text = read(root, Path::new(path)).map_err(|error| error_at(path.as_bytes(), error))?;
    search(&text).ok_or_else(|| {
        let problem =
            format!("\"{}\" is not in the image's {path}; add it first, or use a number", clip(name, 80));
        Error::new(Reason::UnknownUser, problem)
    })
}

/// Reads a user database. It counts as empty unless it is a regular file.
fn read(root: BorrowedFd, path: &Path) -> io::Result<String> {
    let (path, mut bytes) = (paths::resolve(root, path)?, Vec::new());
    if paths::kind_at(root, &path)? == Some(FileType::RegularFile) {
        let file = File::from(fs::openat(root, &path, OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?);
        file.take(passwd::MAX_BYTES as u64).read_to_end(&mut bytes)?;
    }
    Ok(passwd::decode(&bytes))
}
