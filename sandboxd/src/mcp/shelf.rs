//! What is kept of each server between sessions.
//!
//! ```text
//! mcp/NAME/pin.json  installation.json  files-ID/
//! ```
//!
//! These are files and not rows of the store, because private daemons share them. A daemon holds a shared lock on
//! each `files-ID` that it is using or filling, and the lock on `NAME` while it looks for one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Launch;
use super::package::Package;
use super::pin::Pin;
use crate::host::state_dir::{make_private_dir, make_trusted_dir};
use crate::model::{Error, Reason, Result, clip, random_id};

const PIN: &str = "pin.json";
const INSTALLATION: &str = "installation.json";
const FILES: &str = "files-";
const FORMAT: u32 = 1;

pub struct Shelf(PathBuf);

/// Differs whenever the pin does. It is `None` where there is none.
pub type PinStamp = Option<(u64, i64, i64)>;

pub struct Installation {
    pub dir: PathBuf,
    /// Its path in a Run.
    pub program: String,
    _lock: File,
}

#[derive(Serialize, Deserialize)]
struct InstallationRecord {
    source: Vec<String>,
    image: String,
    folder: String,
    program: String,
}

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

impl Shelf {
    /// Removes what an interrupted installation left.
    pub fn open(state_dir: &Path) -> anyhow::Result<Self> {
        make_trusted_dir(state_dir, "the state directory")?;
        let root = state_dir.canonicalize()?.join("mcp");
        for server in fs::read_dir(&root).into_iter().flatten().flatten() {
            prune(&server.path());
        }
        Ok(Self(root))
    }

    pub fn pin_stamp(&self, server: &str) -> Result<PinStamp> {
        match self.0.join(server).join(PIN).metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            found => Ok(Some(
                found.map(|file| (file.ino(), file.ctime(), file.ctime_nsec())).context("find the pin")?,
            )),
        }
    }

    pub async fn pin(&self, server: &str) -> Result<Option<Pin>> {
        self.with(server, |dir| read(&dir.join(PIN))).await
    }

    pub async fn put_pin(&self, server: &str, pin: Pin) -> Result<()> {
        self.with(server, |dir| write(dir, PIN, pin)).await
    }

    /// One that was made for another package or image does not count.
    pub async fn installation(&self, launch: &Launch, package: &Package) -> Result<Option<Installation>> {
        let wanted = (package.source.clone(), launch.spec.image.clone());
        let find = move |dir: &Path| {
            let Ok(_turn) = take_turn(dir) else { return Ok(None) };
            let record = read::<InstallationRecord>(&dir.join(INSTALLATION))?;
            let Some(record) =
                record.filter(|record| (&record.source, &record.image) == (&wanted.0, &wanted.1))
            else {
                return Ok(None);
            };
            let dir = dir.join(record.folder);
            Ok(Some(Installation { _lock: hold(&dir)?, dir, program: record.program }))
        };
        self.with(&launch.name, find).await
    }

    /// The earlier one stays in force unless `fill` succeeds.
    pub async fn put_installation(
        &self,
        launch: &Launch,
        package: &Package,
        program: String,
        fill: impl FnOnce(&Path) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let (source, image, folder) =
            (package.source.clone(), launch.spec.image.clone(), format!("{FILES}{}", random_id()));
        let put = move |dir: &Path| {
            make_private_dir(dir)?;
            let (turn, files) = (take_turn(dir)?, dir.join(&folder));
            fs::create_dir(&files)?;
            let held = hold(&files)?;
            drop(turn);
            let refused = |error: io::Error| {
                Error::new(
                    Reason::InstallFailed,
                    format!("the files cannot be kept: {}", clip(&error.to_string(), 400)),
                )
            };
            let outcome = fill(&files).map_err(|error| refused(error).into()).and_then(|()| {
                rustix::fs::syncfs(&held)?;
                let _turn = take_turn(dir)?;
                write(dir, INSTALLATION, InstallationRecord { source, image, folder, program })
            });
            drop(held);
            prune(dir);
            outcome
        };
        self.with(&launch.name, put).await
    }

    async fn with<T: Send + 'static>(
        &self,
        server: &str,
        work: impl FnOnce(&Path) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let dir = self.0.join(server);
        Ok(tokio::task::spawn_blocking(move || work(&dir)).await.map_err(anyhow::Error::from)??)
    }
}

fn take_turn(dir: &Path) -> io::Result<File> {
    File::open(dir).and_then(|dir| dir.lock().map(|()| dir))
}

fn hold(files: &Path) -> anyhow::Result<File> {
    let held = File::open(files).and_then(|dir| dir.lock_shared().map(|()| dir));
    held.with_context(|| format!("open {}; install the server again", files.display()))
}

/// Removes the files that are neither current nor in use.
fn prune(dir: &Path) {
    let (Ok(_turn), Ok(record)) = (take_turn(dir), read::<InstallationRecord>(&dir.join(INSTALLATION)))
    else {
        return;
    };
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(FILES)
            && record.as_ref().is_none_or(|record| record.folder != name)
            && File::open(entry.path()).is_ok_and(|files| files.try_lock().is_ok())
            && let Err(error) = fs::remove_dir_all(entry.path())
        {
            tracing::warn!("cannot remove {}: {error}", entry.path().display());
        }
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Option<T>> {
    let parse = |bytes: io::Result<Vec<u8>>| {
        let bytes = bytes?;
        let Format { format } = serde_json::from_slice(&bytes)?;
        ensure!(format <= FORMAT, "its format is {format}, and this sandboxd reads up to {FORMAT}");
        Ok(serde_json::from_slice(&bytes)?)
    };
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => {
            parse(bytes).map(Some).with_context(|| format!("read {}; mend or remove it", path.display()))
        }
    }
}

/// In one step.
fn write(dir: &Path, name: &str, content: impl Serialize) -> anyhow::Result<()> {
    make_private_dir(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(&serde_json::to_vec(&Stored { format: FORMAT, content })?)?;
    file.as_file().sync_all()?;
    file.persist(dir.join(name))?;
    Ok(File::open(dir)?.sync_all()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails if a change to the types would strand what users have stored.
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
