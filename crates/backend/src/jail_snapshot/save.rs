//! Seals the changes of a live jail as a layer, for a snapshot or for an image.
//!
//! The workload is frozen, but the filesystem is not, because it would stay frozen if the daemon died. The
//! agent may still be writing an upload. The files are copied one by one, so the layer is a sound filesystem
//! in any case, and the copy is repeated if a file moves or vanishes under it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::Statx;
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

use super::stack::{inherited_name, inherited_paths, write_sizes};
use crate::image::HOST_LINK;
use sandboxd_host::loop_mount::with_reserved_blocks;
use sandboxd_host::state_dir::DISK;
use sandboxd_host::{clone_mount, on_own_thread};
use sandboxd_layers::{
    EditLayer, Fill, LayerMounts, SealOptions, UPPER, copy_up_hard_links, has_metacopy, is_out_of_space,
    merged_view, open_folder, seal_with, was_changing,
};
use sandboxd_model::{Error, Reason};

/// The most layers in a snapshot. With an image's 256, the options of a jail's overlay still fit in a page.
const MAX_DEPTH: usize = 64;
const MAX_ATTEMPTS: usize = 3;

/// What [`Sandbox::seal_changes`](crate::Sandbox::seal_changes) needs.
pub struct SealRequest {
    /// The existing folder that gets the layers.
    pub dir: PathBuf,
    /// A mount of each layer of the Run's image, lowest first.
    pub base: Vec<OwnedFd>,
    /// Is called with the size of each new layer before it is written, and may refuse it.
    pub check_size: Box<dyn Fn(u64) -> Result<()> + Send>,
    /// Is called with the root folder of the highest layer, before that becomes read-only.
    pub edit: Box<EditLayer<'static>>,
}

/// A jail whose workload is frozen.
pub struct FrozenJail<'a> {
    pub run_dir: &'a Path,
    /// A mount of the Run's disk that is not id-mapped.
    pub disk: OwnedFd,
    pub agent_pidfd: BorrowedFd<'a>,
}

impl FrozenJail<'_> {
    /// Writes the layers of a snapshot into `dir`.
    pub fn save(&self, dir: &Path) -> Result<()> {
        let inherited = inherited_paths(self.run_dir)?;
        let too_deep = format!(
            "it descends from {MAX_DEPTH} snapshots, which is the limit; commit it as an image instead"
        );
        ensure!(inherited.len() < MAX_DEPTH, Error::invalid("run_id", too_deep));
        for (index, path) in inherited.iter().enumerate() {
            fs::hard_link(path, dir.join(inherited_name(index)))?;
        }
        // A copy gets the image `host` as it is then, so the snapshot must not depend on this version's data.
        let mut of_host = HashSet::new();
        if !inherited.is_empty() && self.run_dir.join(HOST_LINK).exists() {
            list_files(&self.run_dir.join(HOST_LINK), &mut of_host)?;
        }
        let is_of_host = |file: &Statx| of_host.contains(&(file.stx_ino as u32, file.stx_size));
        let needs_data = (!of_host.is_empty()).then_some(&is_of_host as &dyn Fn(&Statx) -> bool);
        self.seal_upper(&dir.join(DISK), needs_data, SealOptions::default())?;
        Ok(write_sizes(dir)?)
    }

    /// Returns the paths of layers that add up to the Run's changes to its image. Each has all of its data,
    /// because only the copies of snapshots are mounted with `metacopy=on`.
    pub fn seal_for_image(&self, request: SealRequest, mounts: &LayerMounts) -> Result<Vec<PathBuf>> {
        let SealRequest { dir, base: mut stack, check_size, edit } = request;
        let options = SealOptions { check_size: Some(&*check_size), ..SealOptions::default() };
        let (mut paths, always) = (Vec::new(), |_: &Statx| true);
        for inherited in inherited_paths(self.run_dir)? {
            let (path, layer) =
                (dir.join(inherited_name(paths.len())), mounts.mount(File::open(&inherited)?)?);
            stack.push(layer.try_clone()?);
            if has_metacopy(layer.as_fd())? {
                let view = merged_view(&stack)?;
                let fill = Some(Fill { view: view.as_fd(), is_wanted: &always });
                seal_with(layer.as_fd(), &path, SealOptions { fill, ..options })?;
            } else {
                fs::hard_link(inherited, &path)?;
            }
            paths.push(path);
        }
        let needs_data = (!paths.is_empty()).then_some(&always as &dyn Fn(&Statx) -> bool);
        let path = dir.join(inherited_name(paths.len()));
        self.seal_upper(&path, needs_data, SealOptions { edit: Some(&*edit), ..options })?;
        paths.push(path);
        Ok(paths)
    }

    /// Seals the upper folder. `needs_data` chooses the files that must not depend on a lower layer.
    fn seal_upper(
        &self,
        path: &Path,
        needs_data: Option<&dyn Fn(&Statx) -> bool>,
        options: SealOptions,
    ) -> Result<()> {
        let (root, upper) = (self.clone_root()?, open_folder(&self.disk, UPPER)?);
        let fill = needs_data.map(|is_wanted| Fill { view: root.as_fd(), is_wanted });
        for _ in 0..MAX_ATTEMPTS {
            let seal = || seal_with(upper.as_fd(), path, SealOptions { fill, ..options });
            match self.copy_up_hard_links(root.as_fd()).and_then(|()| seal()) {
                Err(error) if was_changing(&error) => tracing::debug!("sealing a jail again: {error:#}"),
                outcome => return outcome.map(drop),
            }
        }
        Err(Error::new(Reason::RunBusy, "its files keep changing; try again").into())
    }

    /// Completes the upper folder. That takes a few blocks, even if the Run has filled its disk.
    fn copy_up_hard_links(&self, root: BorrowedFd) -> Result<()> {
        let copy_up = || copy_up_hard_links(self.disk.as_fd(), root);
        let outcome = match copy_up() {
            Err(error) if is_out_of_space(&error) => with_reserved_blocks(&self.disk, copy_up),
            outcome => outcome,
        };
        let too_full = "its disk is too full to record its hard links; free some space";
        ensure!(!outcome.as_ref().is_err_and(is_out_of_space), Error::invalid("run_id", too_full));
        outcome
    }

    /// Returns a mount of the jail's overlay, without anything that is mounted beneath it.
    fn clone_root(&self) -> Result<OwnedFd> {
        let agent = self.agent_pidfd;
        let clone = move || {
            unshare(CloneFlags::CLONE_FS)?;
            move_into_thread_name_spaces(agent, ThreadNameSpaceType::MOUNT)?;
            Ok(clone_mount(File::open("/")?)?)
        };
        on_own_thread(clone).context("open its root filesystem")
    }
}

/// Adds the size and the inode number of each regular file beneath `folder`, which the daemon made. Only the
/// number's low half is kept, which is the same in an overlay.
fn list_files(folder: &Path, files: &mut HashSet<(u32, u64)>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let metadata = entry.metadata()?;
        if metadata.is_dir() {
            list_files(&entry.path(), files)?;
        } else if metadata.is_file() {
            files.insert((metadata.ino() as u32, metadata.len()));
        }
    }
    Ok(())
}
