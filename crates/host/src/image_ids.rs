//! Finds the ids that a jail needs beyond those that every Run has, such as OpenShift's 1000660000.
//!
//! The host has too few ids to give every jail all of them. So an image's tree lists the high ids that own
//! its files, and the jail backend maps those and the ids of the image's users and groups one by one.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::OFlags;
use rustix::io::Errno;
use sandboxd_proto::ids::{COMMON_IDS, parse_id};
use sandboxd_proto::passwd;

use super::uids::MAX_EXTRA_IDS;
use super::{open_in_root, proc_fd_path};

/// The most ids that can be recorded for an image. The rest of [`MAX_EXTRA_IDS`] is left for the Run's user.
pub const MAX_RECORDED_IDS: usize = 128;
/// The file in the folder of a Run or a snapshot that lists its extra ids, if it has any.
pub const IDS_FILE: &str = "ids";
/// The attribute of its root folder in which release 0.1.0 recorded an image's ids.
const ATTRIBUTE: &str = "trusted.sandboxd.ids";

/// The high ids of one image.
#[derive(Default)]
pub struct HighIds {
    /// The ids that own its files.
    recorded: BTreeSet<u32>,
    /// The lines of its `/etc/passwd` that have a high id.
    users: String,
    /// The first high ids in its `/etc/passwd` and `/etc/group`.
    listed: Vec<u32>,
}

impl HighIds {
    /// Reads the users and groups of the image whose files are in `root`.
    pub fn read(root: &OwnedFd, recorded: BTreeSet<u32>) -> io::Result<Self> {
        let (users, groups) = (read(root, "etc/passwd")?, read(root, "etc/group")?);
        let ids_of =
            |line: &str, count| Vec::from_iter(line.split(':').skip(2).take(count).filter_map(parse_id));
        let users = users.lines().filter(|line| ids_of(line, 2).iter().any(|id| *id >= COMMON_IDS));
        let of_users = users.clone().flat_map(|line| ids_of(line, 2));
        let listed = first_high_ids(of_users.chain(groups.lines().flat_map(|line| ids_of(line, 1))));
        Ok(Self { recorded, users: Vec::from_iter(users).join("\n"), listed })
    }
}

/// Returns the ids that are recorded in `layer` itself, which has some only if release 0.1.0 made it.
pub fn recorded(layer: &OwnedFd) -> io::Result<BTreeSet<u32>> {
    let mut attribute = [0; 2048];
    let length = match rustix::fs::getxattr(proc_fd_path(layer), ATTRIBUTE, &mut attribute[..]) {
        Err(Errno::NODATA | Errno::OPNOTSUPP) => 0,
        length => length?,
    };
    Ok(parse_list(&String::from_utf8_lossy(&attribute[..length])).collect())
}

/// Returns the extra ids of a jail whose default user is `user`, and saves them in `run_dir` for snapshots.
///
/// Those that matter most come first, and the list ends at [`MAX_EXTRA_IDS`]. It includes the ids of the
/// `snapshot`, because they may own files on its disk.
pub fn choose(image: &HighIds, user: &str, snapshot: Option<&Path>, run_dir: &Path) -> io::Result<Vec<u32>> {
    let record = passwd::find(&image.users, user.split(':').next().unwrap_or(user));
    let of_user = parse_list(user).chain(record.iter().flat_map(|record| [record.uid, record.gid]));
    let saved = match snapshot.map(|dir| fs::read_to_string(dir.join(IDS_FILE))).transpose() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        saved => saved?.unwrap_or_default(),
    };
    let of_files = image.recorded.iter().copied().chain(parse_list(&saved));
    let ids = first_high_ids(of_user.chain(of_files).chain(image.listed.iter().copied()));
    if !ids.is_empty() {
        fs::write(run_dir.join(IDS_FILE), join(&ids))?;
    }
    Ok(ids)
}

/// Returns the ids in a list whose items are separated by colons, such as the user `1000:100`.
pub fn parse_list(list: &str) -> impl Iterator<Item = u32> {
    list.split(':').filter_map(parse_id)
}

fn first_high_ids(ids: impl Iterator<Item = u32>) -> Vec<u32> {
    let mut seen = BTreeSet::new();
    ids.filter(|id| *id >= COMMON_IDS && seen.insert(*id)).take(MAX_EXTRA_IDS).collect()
}

fn join<'a>(ids: impl IntoIterator<Item = &'a u32>) -> String {
    Vec::from_iter(ids.into_iter().map(u32::to_string)).join(":")
}

/// Reads a user database, which counts as empty unless it is a regular file. The image is untrusted, so
/// symlinks are resolved within it, and nothing else is opened for reading.
fn read(root: &OwnedFd, path: &str) -> io::Result<String> {
    let handle = match open_in_root(root.as_fd(), path.as_ref(), OFlags::PATH) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG | Errno::XDEV) => {
            return Ok(String::new());
        }
        handle => File::from(handle?),
    };
    let mut bytes = Vec::new();
    if handle.metadata()?.is_file() {
        File::open(proc_fd_path(&handle))?.take(passwd::MAX_BYTES as u64).read_to_end(&mut bytes)?;
    }
    Ok(passwd::decode(&bytes))
}
