//! Fills in the files of which a layer has only the metadata.
//!
//! With `metacopy=on`, overlayfs does not copy a file's data for a rename, a link or a change of attributes.
//! Such a file needs its lower layer, and can be read only through an overlay with that option.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::Result;
use rustix::fs::{FileType, Statx};

use super::attributes::is_metacopy;
use super::walk::{Entry, Step, file_type, open_folder, open_regular, stat_of, walk};

/// Says which files that have only metadata get their data when a folder is sealed.
#[derive(Clone, Copy)]
pub struct Fill<'a> {
    /// A merged view whose highest layer is that folder.
    pub view: BorrowedFd<'a>,
    /// Chooses a file by its status in the view.
    pub is_wanted: &'a dyn Fn(&Statx) -> bool,
}

/// Follows a walk of the folder through the view of a [`Fill`], if there is one.
pub struct Filler<'a>(Option<(Fill<'a>, OwnedFd)>);

impl<'a> Filler<'a> {
    pub fn new(fill: Option<Fill<'a>>) -> Result<Self> {
        Ok(Self(fill.map(|fill| open_folder(fill.view, ".").map(|root| (fill, root))).transpose()?))
    }

    pub fn follow(&mut self, step: &Step) -> Result<()> {
        match (&mut self.0, step) {
            (Some((_, folder)), Step::Enter(name)) => *folder = open_folder(&*folder, *name)?,
            (Some((_, folder)), Step::Leave { is_root: false, .. }) => *folder = open_folder(&*folder, "..")?,
            _ => {}
        }
        Ok(())
    }

    /// Opens the file in the view, if `entry` is to be filled in.
    pub fn open_data(&self, entry: &Entry) -> Result<Option<File>> {
        let Some((fill, folder)) = &self.0 else { return Ok(None) };
        if !lacks_data(entry)? {
            return Ok(None);
        }
        let file = open_regular(folder.as_fd(), entry.name)?;
        Ok((fill.is_wanted)(&stat_of(&file)?).then_some(file))
    }
}

/// Returns whether a mounted layer has any file whose data is in a lower layer.
pub fn has_metacopy(layer: BorrowedFd) -> Result<bool> {
    let mut found = false;
    walk(layer, |step| {
        if let Step::File(entry) = step {
            found = found || lacks_data(entry)?;
        }
        Ok(())
    })?;
    Ok(found)
}

fn lacks_data(entry: &Entry) -> Result<bool> {
    Ok(file_type(&entry.stat) == FileType::RegularFile
        && is_metacopy(open_regular(entry.folder, entry.name)?.as_fd())?)
}
