//! Stores the pulled and imported images. They are kept as files, and not in the store, because private
//! daemons share them.
//!
//! A tree is the unpacked content of one image, and a link ([`ImageLink`]) gives a tree a name.
//!
//! ```text
//! names/HASH         one link: a name, and the tree that it refers to
//! trees/ID/disk      a tree's ext4 file
//! trees/ID/record    the tree's config; each Run or snapshot that uses the tree has a hard link to this file
//! work/NAME/         something that is being built or deleted; it is garbage unless it is locked
//! ```
//!
//! A tree is added or removed by a single rename. Reading or holding an image takes a shared lock on the
//! whole library, and changing the library takes an exclusive lock.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use sandboxd_host::ignore_missing;
use sandboxd_host::state_dir::{IMAGE_HOLD, lock_folder, make_private_dir};
use sandboxd_model::{Digest, Error, Image, ImageConfig, ImageLink, Reason, Reference, random_id};

const FORMAT: u32 = 1;
const NAMES: &str = "names";
const TREES: &str = "trees";
const WORK: &str = "work";
const DISK: &str = "disk";
const RECORD: &str = "record";

/// The `library/` folder of the state directory.
pub struct Library {
    dir: PathBuf,
}

/// A locked folder under `work/`, which starts out empty. It is removed when this value is dropped.
pub struct WorkDir {
    pub path: PathBuf,
    _lock: File,
}

/// The JSON of a link or a record, with the version of its format.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

impl Library {
    pub fn new(state_dir: &Path) -> Self {
        Self { dir: state_dir.join("library") }
    }

    pub fn path(&self) -> &Path {
        &self.dir
    }

    pub fn find(&self, name: &Reference) -> Result<Option<Image>> {
        let _guard = self.lock(File::lock_shared)?;
        let mut link = read(&self.name_path(name))?;
        if link.is_none() && name.digest.is_some() {
            link = self.links()?.into_iter().find(|link| matches_reference(link, name));
        }
        link.map(|link| self.load_image(link)).transpose()
    }

    /// Returns all the images, sorted by name.
    pub fn list(&self) -> Result<Vec<Image>> {
        let _guard = self.lock(File::lock_shared)?;
        let load_image = |path: PathBuf| read(&path)?.map(|link| self.load_image(link)).transpose();
        let readable = |path| {
            load_image(path).inspect_err(|error| tracing::warn!("an image is not listed: {error:#}")).ok()?
        };
        let mut images: Vec<_> = self.name_paths()?.filter_map(readable).collect();
        images.sort_by_cached_key(|image| image.link.name.to_string());
        Ok(images)
    }

    pub fn total_bytes(&self) -> Result<u64> {
        Ok(self.entries(TREES)?.iter().map(|tree| disk_bytes(tree)).sum())
    }

    pub fn open_disk(&self, link: &ImageLink) -> Result<File> {
        File::open(self.tree_path(link.tree).join(DISK)).map_err(|error| explain_missing_tree(error, link))
    }

    /// Marks the image as used by the Run in `run_dir`, which keeps its tree from being deleted.
    pub fn hold(&self, link: &ImageLink, run_dir: &Path) -> Result<()> {
        let _guard = self.lock(File::lock_shared)?;
        fs::hard_link(self.tree_path(link.tree).join(RECORD), run_dir.join(IMAGE_HOLD))
            .map_err(|error| explain_missing_tree(error, link))
    }

    /// Takes the work folder for `purpose`. Returns `None` while another job, in any process, holds that
    /// folder. If a dead daemon left files in it, this also returns `None`, and the caller must try again.
    pub fn try_claim(&self, purpose: Digest) -> Result<Option<WorkDir>> {
        let path = self.dir.join(WORK).join(purpose.to_string());
        make_private_dir(&path)?;
        let Some(lock) = lock_folder(&path, File::try_lock)? else { return Ok(None) };
        let work = WorkDir { path, _lock: lock };
        // If a dead daemon left files in the folder, dropping `work` removes it, and the next attempt creates
        // it again.
        Ok(fs::read_dir(&work.path)?.next().is_none().then_some(work))
    }

    /// Stores a link to a tree that already exists. Returns `None` if the tree does not exist.
    pub fn link(&self, link: &ImageLink) -> Result<Option<Image>> {
        let _guard = self.lock(File::lock)?;
        self.tree_path(link.tree).exists().then(|| self.write_link(link)).transpose()
    }

    /// Moves the tree that was built in `work` into the library, and stores `link` to it.
    pub fn publish(&self, work: &WorkDir, config: &ImageConfig, link: &ImageLink) -> Result<Image> {
        write(&work.tree(), RECORD, config)?;
        let _guard = self.lock(File::lock)?;
        fs::rename(work.tree(), self.tree_path(link.tree))?;
        File::open(self.dir.join(TREES))?.sync_all()?;
        self.write_link(link)
    }

    /// Removes a name. A reference by digest removes every name in its repository that has that digest. The
    /// trees stay until [`Self::collect_garbage`] runs.
    pub fn remove(&self, name: &Reference) -> Result<()> {
        let _guard = self.lock(File::lock)?;
        if read::<ImageLink>(&self.name_path(name)).is_err() {
            // The link's file is damaged, and removing it here is the only way to repair that.
            return Ok(fs::remove_file(self.name_path(name))?);
        }
        let links: Vec<_> = self.links()?.into_iter().filter(|link| matches_reference(link, name)).collect();
        ensure!(!links.is_empty(), not_found(name));
        if let Some(runs) =
            links.iter().map(|link| user_count(&self.tree_path(link.tree))).find(|runs| *runs > 0)
        {
            let problem = format!(
                "{name} is in use by {runs} of the Runs, warm sandboxes and snapshots; remove them first"
            );
            return Err(Error::for_field(Reason::ImageInUse, "name", problem).into());
        }
        self.remove_links(&links)
    }

    /// Removes the names that no Run uses and that `is_wanted` does not keep, and returns them.
    pub fn prune(&self, is_wanted: impl Fn(&ImageLink) -> bool) -> Result<Vec<ImageLink>> {
        let _guard = self.lock(File::lock)?;
        let mut links = self.links()?;
        links.retain(|link| !is_wanted(link) && user_count(&self.tree_path(link.tree)) == 0);
        self.remove_links(&links).map(|()| links)
    }

    /// Deletes abandoned work folders, and the trees that have no name and no user. Returns the size of those
    /// trees.
    pub fn collect_garbage(&self) -> Result<u64> {
        let mut freed = 0;
        if !self.entries(TREES)?.is_empty() {
            let _guard = self.lock(File::lock)?;
            let named: HashSet<_> = self.links()?.iter().map(|link| self.tree_path(link.tree)).collect();
            for tree in
                self.entries(TREES)?.iter().filter(|tree| !named.contains(*tree) && user_count(tree) == 0)
            {
                freed += disk_bytes(tree);
                fs::rename(tree, self.dir.join(WORK).join(random_id()))?;
            }
        }
        for path in self.entries(WORK)? {
            if let Some(_lock) = lock_folder(&path, File::try_lock)? {
                ignore_missing(fs::remove_dir_all(path))?;
            }
        }
        Ok(freed)
    }

    fn lock(&self, lock: fn(&File) -> io::Result<()>) -> Result<File> {
        [NAMES, TREES, WORK].iter().try_for_each(|folder| make_private_dir(&self.dir.join(folder)))?;
        let dir = File::open(&self.dir)?;
        Ok(lock(&dir).map(|()| dir)?)
    }

    fn entries(&self, folder: &str) -> io::Result<Vec<PathBuf>> {
        match fs::read_dir(self.dir.join(folder)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries?.map(|entry| Ok(entry?.path())).collect(),
        }
    }

    fn links(&self) -> Result<Vec<ImageLink>> {
        self.name_paths()?.filter_map(|path| read(&path).transpose()).collect()
    }

    fn name_paths(&self) -> io::Result<impl Iterator<Item = PathBuf>> {
        Ok(self.entries(NAMES)?.into_iter().filter(|path| path.extension().is_none()))
    }

    fn write_link(&self, link: &ImageLink) -> Result<Image> {
        write(&self.dir.join(NAMES), &file_name(&link.name), link)?;
        self.load_image(link.clone())
    }

    fn remove_links(&self, links: &[ImageLink]) -> Result<()> {
        links.iter().try_for_each(|link| fs::remove_file(self.name_path(&link.name)))?;
        // Sync the folder, or a power cut could bring back a name whose tree has been deleted.
        Ok(File::open(self.dir.join(NAMES))?.sync_all()?)
    }

    /// Returns the image that `link` refers to, with its config, its size and its number of users.
    pub fn load_image(&self, link: ImageLink) -> Result<Image> {
        let tree = self.tree_path(link.tree);
        let config = read(&tree.join(RECORD))?;
        let config = config.with_context(|| format!("the files of {} are missing; remove it", link.name))?;
        Ok(Image { link, config, bytes: disk_bytes(&tree), users: user_count(&tree) })
    }

    fn name_path(&self, name: &Reference) -> PathBuf {
        self.dir.join(NAMES).join(file_name(name))
    }

    fn tree_path(&self, id: Digest) -> PathBuf {
        self.dir.join(TREES).join(id.to_string())
    }
}

impl WorkDir {
    /// Returns the path at which to build the disk of the new tree, and creates its folder.
    pub fn disk(&self) -> Result<PathBuf> {
        make_private_dir(&self.tree()).map(|()| self.tree().join(DISK))
    }

    fn tree(&self) -> PathBuf {
        self.path.join("tree")
    }
}

impl Drop for WorkDir {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.path) {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

pub fn not_found(name: &Reference) -> Error {
    Error::new(Reason::ImageNotFound, format!("there is no image {name}; `sandboxd image ls` lists them"))
}

/// Whether `name` refers to `link`: by its digest if it has one, and otherwise by its tag.
fn matches_reference(link: &ImageLink, name: &Reference) -> bool {
    link.name.has_same_repository(name)
        && name.digest.map_or(link.name.tag == name.tag, |own| own == link.digest)
}

fn file_name(name: &Reference) -> String {
    Digest::sha256(name.canonical().to_string()).to_string()
}

/// Returns how many Runs, pooled sandboxes and snapshots use a tree, from the number of hard links to its
/// record.
fn user_count(tree: &Path) -> u64 {
    tree.join(RECORD).metadata().map_or(0, |record| record.nlink() - 1)
}

fn disk_bytes(tree: &Path) -> u64 {
    tree.join(DISK).metadata().map_or(0, |disk| disk.blocks() * 512)
}

/// Converts an error from opening a tree. A missing file means that the image was removed after it was looked
/// up.
fn explain_missing_tree(error: io::Error, link: &ImageLink) -> anyhow::Error {
    let problem = format!("{} was removed or replaced meanwhile; try again", link.name);
    match error.kind() {
        io::ErrorKind::NotFound => Error::for_field(Reason::ImageNotFound, "image", problem).into(),
        _ => error.into(),
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let parse = |bytes: Vec<u8>| {
        let Versioned { format, content } = serde_json::from_slice::<Versioned<serde_json::Value>>(&bytes)?;
        ensure!(
            format == FORMAT,
            "it has format {format}, and this sandboxd knows only {FORMAT}; upgrade it"
        );
        Ok(Some(serde_json::from_value(content)?))
    };
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => {
            bytes.map_err(Into::into).and_then(parse).with_context(|| format!("read {}", path.display()))
        }
    }
}

/// Writes `content` as versioned JSON to the file `name` in `dir`, atomically and durably.
fn write(dir: &Path, name: &str, content: &impl Serialize) -> Result<()> {
    let unfinished = dir.join("next.new");
    let mut file = File::create(&unfinished)?;
    file.write_all(&serde_json::to_vec(&Versioned { format: FORMAT, content })?)?;
    file.sync_all()?;
    fs::rename(unfinished, dir.join(name))?;
    Ok(File::open(dir)?.sync_all()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails if a change to the types or the file names would make users' stored images unreadable.
    #[test]
    fn a_library_of_format_1_still_opens() {
        let state = tempfile::tempdir().unwrap();
        let library = Library::new(state.path());
        let paths = [
            "names/aeb2deb472c4271c8c1694b969042a4f97fe7d0fc52690ea4bb42e3ad4442313",
            "trees/30ff2fe5a75aa542b189e6095cb9174bcea14b7c72003096636c30f984b4bf1c/record",
        ];
        for (path, content) in
            paths.map(|path| library.dir.join(path)).iter().zip(include_str!("format_1_sample.jsonl").lines())
        {
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
        }
        let image = library.find(&"example.com/tools:1".parse().unwrap()).unwrap().unwrap();
        assert_eq!((&image.config.defaults.workdir[..], &image.config.cmd[0][..]), ("/app", "sh"));
    }
}
