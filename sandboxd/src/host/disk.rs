//! A Run's disk: one sparse ext4 file, of exactly its cap.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Mode, OFlags, SeekFrom};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};

use super::sys;

const BLOCK_BYTES: usize = 4096;
const MAX_TEMPLATES: usize = 16;

/// The blocks of an empty filesystem that are not zero, as (offset, bytes).
type Template = Vec<(u64, Vec<u8>)>;

/// Makes empty disks. It runs `mke2fs` once for each size, and copies the result from then on.
#[derive(Default)]
pub struct Formatter {
    templates: Mutex<VecDeque<(u64, Arc<Template>)>>,
}

impl Formatter {
    pub fn create(&self, path: &Path, size: u64) -> Result<File> {
        let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
        file.set_len(size)?;
        let templates = || self.templates.lock().unwrap_or_else(PoisonError::into_inner);
        let known =
            templates().iter().find(|(known, _)| *known == size).map(|(_, template)| template.clone());
        if let Some(template) = known {
            template.iter().try_for_each(|(offset, bytes)| file.write_all_at(bytes, *offset))?;
        } else {
            format(path)?;
            let template = Arc::new(read_template(&file)?);
            let mut templates = templates();
            templates.push_front((size, template));
            templates.truncate(MAX_TEMPLATES);
        }
        Ok(file)
    }
}

/// The sbin folders are often missing from a service's PATH.
pub fn find_mke2fs() -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = ["/usr/sbin", "/sbin"].map(PathBuf::from).into_iter().chain(std::env::split_paths(&path));
    folders
        .map(|folder| folder.join("mke2fs"))
        .find(|program| program.is_file())
        .context("mke2fs is missing; install e2fsprogs")
}

fn format(path: &Path) -> Result<()> {
    let output = Command::new(find_mke2fs()?)
        .env_clear()
        // The host's settings could turn on any feature.
        .env("MKE2FS_CONFIG", "/dev/null")
        .args(["-q", "-F", "-b", "4096", "-I", "256", "-m", "0"])
        // Twice the usual number of inodes, for the likes of node_modules.
        .args(["-i", "8192"])
        // No journal and no spare superblocks: a disk never has to survive a crash.
        .args(["-O", "none,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,sparse_super2,large_file"])
        .args(["-O", "huge_file,uninit_bg,dir_nlink,extra_isize"])
        .args(["-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0"])
        .arg(path)
        .stdin(Stdio::null())
        .output()
        .context("run mke2fs")?;
    ensure!(output.status.success(), "mke2fs failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

fn read_template(file: &File) -> io::Result<Template> {
    let mut template = Template::new();
    let mut position = 0;
    loop {
        let start = match rustix::fs::seek(file, SeekFrom::Data(position)) {
            Err(rustix::io::Errno::NXIO) => return Ok(template),
            start => start?,
        };
        position = rustix::fs::seek(file, SeekFrom::Hole(start))?;
        for offset in (start..position).step_by(BLOCK_BYTES) {
            let mut block = [0; BLOCK_BYTES];
            let length = file.read_at(&mut block, offset)?;
            match template.last_mut() {
                _ if block == [0; BLOCK_BYTES] => {}
                Some((first, bytes)) if *first + bytes.len() as u64 == offset => {
                    bytes.extend(&block[..length])
                }
                _ => template.push((offset, block[..length].to_vec())),
            }
        }
    }
}

/// A disk's filesystem, mounted nowhere yet. Once nothing uses it, its loop device frees itself.
pub struct MountedDisk {
    pub mount: OwnedFd,
}

impl MountedDisk {
    pub fn new(file: &File) -> Result<Self> {
        let (_device, device_path) = attach_loop(file)?;
        let context = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "source", &device_path)?;
        // Zeroing inode tables would fill the sparse file, and a barrier would flush the host's disk.
        for flag in ["noinit_itable", "nobarrier", "no_prefetch_block_bitmaps"] {
            mount::fsconfig_set_flag(&context, flag)?;
        }
        mount::fsconfig_create(&context).with_context(|| format!("mount {device_path}"))?;
        Ok(Self { mount: mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())? })
    }

    /// Drops what has not been written yet. Unmounting would write it all, only for the file to be deleted.
    pub fn discard_writes(&self) {
        let root = rustix::fs::openat(&self.mount, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        if let Err(error) = root.map_err(io::Error::from).and_then(|root| sys::shut_down_ext4(&root)) {
            tracing::debug!(%error, "a disk will be written out before it is deleted");
        }
    }
}

fn attach_loop(file: &File) -> Result<(File, String)> {
    /// Finding a free device and taking it are two steps. Our own threads, at least, need not race.
    static TURN: Mutex<()> = Mutex::new(());
    let open = |path: &str| {
        File::options().read(true).write(true).open(path).with_context(|| format!("open {path}"))
    };
    let control = open("/dev/loop-control")?;
    let _turn = TURN.lock();
    for _ in 0..1000 {
        let path = format!("/dev/loop{}", sys::free_loop_number(&control).context("find a loop device")?);
        let configure = |device: File| Ok((sys::configure_loop(&device, file, BLOCK_BYTES as u32)?, device));
        match open(&path).and_then(configure) {
            Ok((true, device)) => return Ok((device, path)),
            // The host would cache the disk a second time, outside the Run's memory cap.
            Ok((false, _)) => {
                bail!("the state directory's filesystem has no direct I/O; use ext4, XFS or Btrfs")
            }
            // Another process took it, and may be freeing it already.
            Err(error)
                if error
                    .downcast_ref()
                    .and_then(io::Error::raw_os_error)
                    .is_some_and(|e| [libc::EBUSY, libc::ENXIO].contains(&e)) => {}
            Err(error) => return Err(error.context("attach a loop device")),
        }
    }
    bail!("other processes keep taking every free loop device")
}
