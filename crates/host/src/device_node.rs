//! Opens device nodes for `loop_mount`, and creates those that are missing.
//!
//! On a host, the kernel adds a node to /dev for each new device. A privileged container's /dev is a tmpfs
//! with a copy of the nodes that existed when the container started, so it lacks every later loop device.

use std::fs::{self, File};
use std::io;

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;

/// Opens `/dev/NAME` for reading and writing. If the node is missing, it is first created for root alone,
/// with the major and minor numbers that `numbers` returns.
pub fn open(name: &str, kind: FileType, numbers: impl FnOnce() -> Result<(u32, u32)>) -> Result<File> {
    let path = format!("/dev/{name}");
    let open = || File::options().read(true).write(true).open(&path);
    let opened = match open() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let (major, minor) = numbers()?;
            match mknodat(CWD, &path, kind, Mode::RUSR | Mode::WUSR, makedev(major, minor)) {
                // Another process may have created the node in the meantime.
                Ok(()) | Err(Errno::EXIST) => open(),
                Err(error) => return Err(error).with_context(|| format!("create the missing node {path}")),
            }
        }
        opened => opened,
    };
    opened.with_context(|| format!("open {path}"))
}

/// Returns the major and minor numbers of the block device `name`.
pub fn block_numbers(name: &str) -> Result<(u32, u32)> {
    let path = format!("/sys/block/{name}/dev");
    let text = fs::read_to_string(&path).with_context(|| format!("read {path}"))?;
    let (major, minor) = text.trim_end().split_once(':').with_context(|| format!("{path} reads {text:?}"))?;
    Ok((major.parse()?, minor.parse()?))
}
