//! Stores each server's pin and installed package between sessions, under the state directory:
//!
//! ```text
//! mcp/NAME/pin.json
//! mcp/NAME/installation.json    names the current `files-ID` folder
//! mcp/NAME/files-ID/            the files of one installation
//! mcp/NAME/logins/              the callers' tokens for a remote server
//! mcp/NAME/data/                the callers' data folders
//! mcp/NAME/removed-data-ID/     the `data` of a removed entry, which no server gets
//! ```
//!
//! These are files and not rows in the database, because private daemons share them. A daemon holds a shared
//! lock on each `files-ID` folder that it is using or filling, so that no other daemon removes the folder. It
//! holds an exclusive lock on `NAME` while it looks up, creates or removes such a folder.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::launch::Launch;
use super::package::Package;
use super::pin::Pin;
use sandboxd_host::state_dir::{make_private_dir, make_trusted_dir};
use sandboxd_model::{Error, Reason, Result, clip, random_id};

pub const LOGINS_DIR: &str = "logins";
pub const DATA_DIR: &str = "data";
pub const PIN_FILE: &str = "pin.json";
pub const INSTALLATION_FILE: &str = "installation.json";
const FILES_PREFIX: &str = "files-";
const FORMAT_VERSION: u32 = 1;

/// The `mcp` folder of the state directory.
pub struct ServerStore(PathBuf);

/// The inode number and the change time of a pin's file, which differ whenever the pin does. It is `None` if
/// the server has no pin.
pub type PinStamp = Option<(u64, i64, i64)>;

/// An installed package. Its files are not removed while this value exists.
pub struct Installation {
    /// The host folder that holds the files.
    pub dir: PathBuf,
    /// The path of the server's program inside a Run.
    pub program: String,
    /// The shared lock on `dir`.
    pub lock: File,
}

/// The contents of `installation.json`.
#[derive(Serialize, Deserialize)]
struct InstallationRecord {
    source: Vec<String>,
    image: String,
    folder: String,
    program: String,
}

/// The format version of a stored file, which is read before the rest.
#[derive(Deserialize)]
struct Format {
    format: u32,
}

#[derive(Serialize)]
struct Stored<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

impl ServerStore {
    /// Opens the store, and removes any files that an interrupted installation left behind.
    pub fn open(state_dir: &Path) -> anyhow::Result<Self> {
        make_trusted_dir(state_dir, "the state directory")?;
        let root = state_dir.canonicalize()?.join("mcp");
        for server in fs::read_dir(&root).into_iter().flatten().flatten() {
            prune(&server.path());
        }
        Ok(Self(root))
    }

    /// Returns the path of the server's folder, which may not exist yet.
    pub fn server_dir(&self, server: &str) -> PathBuf {
        self.0.join(server)
    }

    pub fn pin_stamp(&self, server: &str) -> Result<PinStamp> {
        match self.0.join(server).join(PIN_FILE).metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            found => Ok(Some(
                found.map(|file| (file.ino(), file.ctime(), file.ctime_nsec())).context("find the pin")?,
            )),
        }
    }

    pub async fn pin(&self, server: &str) -> Result<Option<Pin>> {
        self.in_server_dir(server, |dir| read(&dir.join(PIN_FILE))).await
    }

    pub async fn save_pin(&self, server: &str, pin: Pin) -> Result<()> {
        self.in_server_dir(server, |dir| write(dir, PIN_FILE, pin)).await
    }

    /// Returns the server's installation, unless it was made for another package or image.
    pub async fn installation(&self, launch: &Launch, package: &Package) -> Result<Option<Installation>> {
        let (source, image) = (package.source.clone(), launch.spec.image.clone());
        self.in_server_dir(&launch.name, move |dir| find_installation(dir, &source, &image)).await
    }

    /// Makes a new installation, whose files `fill` writes into the folder that it is given. The previous
    /// installation stays in use unless `fill` succeeds.
    pub async fn save_installation(
        &self,
        launch: &Launch,
        package: &Package,
        program: String,
        fill: impl FnOnce(&Path) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let (source, image, folder) =
            (package.source.clone(), launch.spec.image.clone(), format!("{FILES_PREFIX}{}", random_id()));
        let save = move |dir: &Path| {
            make_private_dir(dir)?;
            let (dir_lock, files) = (lock_exclusive(dir)?, dir.join(&folder));
            fs::create_dir(&files)?;
            let files_lock = lock_shared_dir(&files)?;
            drop(dir_lock);
            let refused = |error: io::Error| {
                Error::new(
                    Reason::InstallFailed,
                    format!("the files cannot be kept: {}", clip(&error.to_string(), 400)),
                )
            };
            let outcome = fill(&files).map_err(|error| refused(error).into()).and_then(|()| {
                rustix::fs::syncfs(&files_lock)?;
                let _dir_lock = lock_exclusive(dir)?;
                write(dir, INSTALLATION_FILE, InstallationRecord { source, image, folder, program })
            });
            drop(files_lock);
            prune(dir);
            outcome
        };
        self.in_server_dir(&launch.name, save).await
    }

    /// Runs `work` on a blocking thread, with the path of the server's folder.
    pub async fn in_server_dir<T: Send + 'static>(
        &self,
        server: &str,
        work: impl FnOnce(&Path) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let dir = self.server_dir(server);
        Ok(tokio::task::spawn_blocking(move || work(&dir)).await.map_err(anyhow::Error::from)??)
    }
}

/// Returns the installation in the server's folder `dir`, if it was made for this package and image.
fn find_installation(dir: &Path, source: &[String], image: &str) -> anyhow::Result<Option<Installation>> {
    // Only a missing folder means "not installed". A server that is not installed fetches its package when it
    // starts, and that must not happen just because the folder cannot be read.
    let _dir_lock = match lock_exclusive(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        locked => locked.with_context(|| format!("lock {}", dir.display()))?,
    };
    let record = read::<InstallationRecord>(&dir.join(INSTALLATION_FILE))?;
    let Some(record) = record.filter(|record| record.source == source && record.image == image) else {
        return Ok(None);
    };
    let dir = dir.join(record.folder);
    Ok(Some(Installation { lock: lock_shared_dir(&dir)?, dir, program: record.program }))
}

pub fn lock_exclusive(dir: &Path) -> io::Result<File> {
    File::open(dir).and_then(|dir| dir.lock().map(|()| dir))
}

pub fn lock_shared_dir(files: &Path) -> anyhow::Result<File> {
    let files_lock = File::open(files).and_then(|dir| dir.lock_shared().map(|()| dir));
    files_lock.with_context(|| format!("open {}; install the server again", files.display()))
}

/// Removes the `files-ID` folders in `dir` that are neither current nor in use.
pub fn prune(dir: &Path) {
    let (Ok(_dir_lock), Ok(record)) =
        (lock_exclusive(dir), read::<InstallationRecord>(&dir.join(INSTALLATION_FILE)))
    else {
        return;
    };
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(FILES_PREFIX)
            && record.as_ref().is_none_or(|record| record.folder != name)
            && File::open(entry.path()).is_ok_and(|files| files.try_lock().is_ok())
            && let Err(error) = fs::remove_dir_all(entry.path())
        {
            tracing::warn!("cannot remove {}: {error}", entry.path().display());
        }
    }
}

pub fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Option<T>> {
    let parse = |bytes: io::Result<Vec<u8>>| {
        let bytes = bytes?;
        let Format { format } = serde_json::from_slice(&bytes)?;
        ensure!(
            format <= FORMAT_VERSION,
            "its format is {format}, and this sandboxd reads up to {FORMAT_VERSION}"
        );
        Ok(serde_json::from_slice(&bytes)?)
    };
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => parse(bytes).map(Some).with_context(|| format!("read {}; fix or remove it", path.display())),
    }
}

/// Returns the contents of a file that [`read`] accepts.
pub fn encode(content: impl Serialize) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&Stored { format: FORMAT_VERSION, content })
}

/// Writes a JSON file atomically and durably.
pub fn write(dir: &Path, name: &str, content: impl Serialize) -> anyhow::Result<()> {
    make_private_dir(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(&encode(content)?)?;
    file.as_file().sync_all()?;
    file.persist(dir.join(name))?;
    Ok(File::open(dir)?.sync_all()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_folder_means_not_installed_and_one_that_cannot_be_opened_is_an_error() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("server");
        assert!(find_installation(&dir, &[], "host").unwrap().is_none());
        // Not even root can open a symlink to itself.
        std::os::unix::fs::symlink(&dir, &dir).unwrap();
        assert!(find_installation(&dir, &[], "host").is_err());
    }

    /// Fails if a change to the types would make the files that users have stored unreadable.
    #[test]
    fn files_of_format_1_still_open_and_newer_ones_are_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let pin = r#"{"format":1,"tools":{"a":[{"name":"a"}]},
            "launch":{"command":["x"],"image":"host","variables":["A"],"allow":["a.test"],"host_ports":[1]}}"#;
        fs::write(&file, pin).unwrap();
        assert!(read::<Pin>(file.path()).unwrap().is_some());
        fs::write(&file, pin.replace(":1,", ":2,")).unwrap();
        assert!(format!("{:#}", read::<Pin>(file.path()).err().unwrap()).contains("its format is 2"));
        fs::write(
            &file,
            r#"{"format":1,"source":["npx","a"],"image":"host","folder":"files-a","program":"/a"}"#,
        )
        .unwrap();
        assert_eq!(read::<InstallationRecord>(file.path()).unwrap().unwrap().program, "/a");
    }
}
