//! Reads and writes the extended attributes that the API exposes, which are those in the namespace `user`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;

use bytes::Bytes;
use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr, listxattr_query};
use rustix::io::Errno;

pub type Attributes = BTreeMap<String, Bytes>;

/// The most bytes of names and values that are reported for one file.
const MAX_BYTES: usize = 4 << 10;

/// Returns those of a file's attributes that the user may read and that fit in [`MAX_BYTES`].
pub fn read(path: &Path) -> Attributes {
    let (mut attributes, mut room) = (Attributes::new(), MAX_BYTES);
    for name in names(path) {
        let mut value = [0; MAX_BYTES];
        if let Ok(length) = getxattr(path, &name, &mut value[..])
            && name.len() + length <= room
        {
            room -= name.len() + length;
            attributes.insert(name, Bytes::copy_from_slice(&value[..length]));
        }
    }
    attributes
}

/// Gives `file`, which is at `path`, exactly these attributes. If there are none, it keeps those that it has.
pub fn replace(file: &File, path: &Path, attributes: &Attributes) -> io::Result<()> {
    if attributes.is_empty() {
        return Ok(());
    }
    let removed = names(path).iter().try_for_each(|name| fremovexattr(file, name));
    let set = |(name, value): (&String, &Bytes)| fsetxattr(file, name, value, XattrFlags::empty());
    removed.and_then(|()| attributes.iter().try_for_each(set)).map_err(|errno| match errno {
        Errno::NOTSUP => {
            io::Error::new(io::ErrorKind::InvalidInput, "its filesystem has no extended attributes")
        }
        Errno::NOSPC => {
            io::Error::new(io::ErrorKind::StorageFull, "there is no room for its extended attributes")
        }
        _ => errno.into(),
    })
}

fn names(path: &Path) -> Vec<String> {
    // Most files have no attributes, so the length is asked for first.
    let mut list = vec![0; listxattr_query(path).unwrap_or(0)];
    let length = if list.is_empty() { 0 } else { listxattr(path, &mut list[..]).unwrap_or(0) };
    let names = list[..length].split(|byte| *byte == 0).filter_map(|name| str::from_utf8(name).ok());
    names.filter(|name| name.starts_with("user.")).map(Into::into).collect()
}
