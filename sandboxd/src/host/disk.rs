//! A Run's disk: one sparse ext4 file, of exactly its cap.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use rustix::fs::SeekFrom;

use super::find_program;

pub const BLOCK_BYTES: usize = 4096;
/// For twice the usual number of inodes, which the likes of node_modules need.
pub const BYTES_PER_INODE: u64 = 8192;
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
        let file = create_sparse(path, size)?;
        let templates = || self.templates.lock().unwrap_or_else(PoisonError::into_inner);
        let known =
            templates().iter().find(|(known, _)| *known == size).map(|(_, template)| template.clone());
        if let Some(template) = known {
            write_template(&template, &file)?;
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

/// Copies the first `length` bytes, with holes for all zeros. It goes by bytes, so it does not matter who wrote them.
///
/// It shares no blocks even where the filesystem could, because each disk's blocks are counted as space that it has used.
pub fn copy(source: &File, path: &Path, length: u64) -> io::Result<File> {
    let file = create_sparse(path, length)?;
    each_extent(source, length, |offset, bytes| file.write_all_at(bytes, offset)).map(|()| file)
}

fn create_sparse(path: &Path, size: u64) -> io::Result<File> {
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
    file.set_len(size).map(|()| file)
}

fn write_template(template: &Template, file: &File) -> io::Result<()> {
    template.iter().try_for_each(|(offset, bytes)| file.write_all_at(bytes, *offset))
}

pub fn find_mke2fs() -> Result<PathBuf> {
    let usual =
        ["/usr/sbin/mke2fs", "/sbin/mke2fs"].map(PathBuf::from).into_iter().find(|path| path.is_file());
    usual.or_else(|| find_program("mke2fs")).context("mke2fs is missing; install e2fsprogs")
}

fn format(path: &Path) -> Result<()> {
    let output = Command::new(find_mke2fs()?)
        .env_clear()
        // The host's settings could turn on any feature.
        .env("MKE2FS_CONFIG", "/dev/null")
        .args(["-q", "-F", "-b", "4096", "-I", "256", "-m", "0"])
        .args(["-i", &BYTES_PER_INODE.to_string()])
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
    let keep = |offset, bytes: &[u8]| {
        template.push((offset, bytes.into()));
        Ok(())
    };
    each_extent(file, u64::MAX, keep).map(|()| template)
}

/// Gives `take` all before `end` but the blocks that are zero, in order.
fn each_extent(file: &File, end: u64, mut take: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
    let (mut position, mut buffer) = (0, vec![0; 64 * BLOCK_BYTES]);
    loop {
        position = match rustix::fs::seek(file, SeekFrom::Data(position)) {
            Err(rustix::io::Errno::NXIO) => return Ok(()),
            start => start?,
        };
        let hole = rustix::fs::seek(file, SeekFrom::Hole(position))?.min(end);
        if hole <= position {
            return Ok(());
        }
        while position < hole {
            let piece = &mut buffer[..(hole - position).min(64 * BLOCK_BYTES as u64) as usize];
            file.read_exact_at(piece, position)?;
            let is_zero = Vec::from_iter(
                piece.chunks(BLOCK_BYTES).map(|block| *block == [0; BLOCK_BYTES][..block.len()]),
            );
            let mut rest = &piece[..];
            for blocks in is_zero.chunk_by(PartialEq::eq) {
                let bytes;
                (bytes, rest) = rest.split_at(rest.len().min(blocks.len() * BLOCK_BYTES));
                if !blocks[0] {
                    take(position, bytes)?;
                }
                position += bytes.len() as u64;
            }
        }
    }
}
