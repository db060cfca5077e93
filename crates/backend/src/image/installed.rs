//! Finds and opens the installed images, which are the ext4 files in `image_dir`.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::{Images, Tree, WorkDir};
use sandboxd_host::{disk, installed};
use sandboxd_model::{BASE_IMAGE, Digest, Error, HOST_IMAGE};

const EXTENSION: &str = "ext4";

impl Images {
    /// Whether `name` is a built-in or installed image. Such a name never refers to an image in the library.
    pub fn is_installed(&self, name: &str) -> bool {
        [HOST_IMAGE, BASE_IMAGE].contains(&name) || self.installed_path(name).symlink_metadata().is_ok()
    }

    /// Returns the names of the installed images, in no particular order.
    pub fn installed_names(&self) -> Vec<String> {
        let paths = fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let files = paths.filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
        files.filter_map(|path| Some(path.file_stem()?.to_str()?.into())).collect()
    }

    /// Returns an installed image as a tree, whose one layer `work` keeps. The layer is a copy of the file,
    /// because the operator may replace that at any time.
    pub fn keep_installed(&self, work: &WorkDir, name: &str) -> Result<Tree> {
        let problem = "`host` is made of this host's own programs, so no image can be based on it";
        ensure!(name != HOST_IMAGE, Error::invalid("image", problem));
        let file = self.open_installed(name)?;
        let found = file.metadata()?;
        let version = (found.dev(), found.ino(), found.len(), found.ctime(), found.ctime_nsec());
        let key = Digest::sha256_parts(&[b"installed", name.as_bytes(), format!("{version:?}").as_bytes()]);
        if !self.library.keep_layer(work, key)? {
            let path = work.new_path();
            self.library
                .with_disk_room(found.blocks() * 512, || Ok(disk::copy(&file, &path, found.len())?))?;
            self.library.add_layer(work, key, &path)?;
        }
        Ok(Tree { layers: vec![key], ..Tree::default() })
    }

    pub(super) fn open_installed(&self, name: &str) -> Result<File> {
        let path = self.installed_path(name);
        let problem = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && name == BASE_IMAGE => {
                format!("there is no image {name:?} in {}; `make microvm` installs it", self.dir.display())
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                format!("there is no image {name:?} in {}", self.dir.display())
            }
            opened => match opened.context("cannot be opened").and_then(installed::check) {
                Ok(file) => return Ok(file),
                Err(error) => format!("{} {error:#}", path.display()),
            },
        };
        Err(Error::invalid("image", problem).into())
    }

    fn installed_path(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.{EXTENSION}"))
    }
}
