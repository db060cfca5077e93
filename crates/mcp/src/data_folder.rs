//! A server's data folders, which last between sessions. Each caller and subject has its own:
//!
//! ```text
//! mcp/NAME/data/USER_KEY/owner.json    the caller and the subject
//! mcp/NAME/data/USER_KEY/disk          the files, in a filesystem whose size is the cap
//! ```
//!
//! `sandbox` calls [`prepare`] before it starts a server, and the jail backend then mounts the disk. The CLI
//! uses [`DataFolder`] directly, which is safe while servers are running.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::data_files::{FileCopy, Skipped};
use super::launch::Launch;
use super::server_store::{DATA_DIR, lock_exclusive};
use super::shared_state::SharedState;
use sandboxd_config::DataDirConfig;
use sandboxd_host::data_disk::DataDisk;
use sandboxd_host::state_dir::{DISK, make_private_dir, make_trusted_dir};
use sandboxd_model::{BackendKind, Environment, Error, Mount, Reason, Result, RunSpec};

const OWNER_FILE: &str = "owner.json";

#[derive(Clone, Deserialize, Serialize)]
pub struct DataOwner {
    pub caller: String,
    /// The user for whom the caller acts, or empty.
    pub subject: String,
}

/// One owner's data folder for one server. It may not exist yet.
pub struct DataFolder {
    pub owner: DataOwner,
    /// The folder with the data folders of all of the server's owners.
    root: PathBuf,
    dir: PathBuf,
}

/// Gives `spec` the data folder of the session's caller, if the entry has one, and creates it on first use.
/// `argv` and `env` are those of the server's process.
pub(super) async fn prepare(
    shared: &SharedState,
    spec: &mut RunSpec,
    argv: &[String],
    env: &Environment,
) -> Result<()> {
    let SharedState { services, launch, log, .. } = shared;
    let Some(config) = launch.entry.data_dir.clone() else { return Ok(()) };
    let refuse = |problem: &str| {
        Error::new(Reason::ServerNotAllowed, format!("server {} cannot start: {problem}", launch.name))
    };
    if spec.backend != BackendKind::Jail {
        return Err(refuse("a microVM cannot have a data folder"));
    }
    let variables = spec.defaults.env.iter().chain(env);
    config
        .check_holds_no_code(argv, &spec.defaults.workdir, variables)
        .map_err(|problem| refuse(&problem))?;

    let owner = DataOwner { caller: launch.caller.name.clone(), subject: launch.subject.clone() };
    let folder = DataFolder::in_server_dir(&services.store.server_dir(&launch.name), owner);
    let mount = Mount { writable: true, ..Mount::daemon_owned(folder.dir.clone(), config.path.clone()) };
    let (runs, owner) = (services.runs.clone(), log.owner.clone());
    let create_and_resize = move || {
        let reserve = || runs.reserve_disk_space(&owner, config.size);
        folder.create_if_missing(&config, reserve)?;
        // A server can still use a folder that has its old size.
        Result::<_>::Ok(folder.resize(config.size, reserve).err())
    };
    if let Some(problem) =
        tokio::task::spawn_blocking(create_and_resize).await.map_err(anyhow::Error::from)??
    {
        log.note(format_args!("the data folder keeps its old size for now: {problem:#}"));
    }
    if let Some(server) = &mut spec.server {
        server.data_folder = Some(mount);
    }
    Ok(())
}

impl DataFolder {
    pub fn new(state_dir: &Path, server: &str, owner: DataOwner) -> anyhow::Result<Self> {
        make_trusted_dir(state_dir, "the state directory")?;
        Ok(Self::in_server_dir(&state_dir.join("mcp").join(server), owner))
    }

    fn in_server_dir(server_dir: &Path, owner: DataOwner) -> Self {
        let root = server_dir.join(DATA_DIR);
        Self { dir: root.join(Launch::key_of(&owner.caller, &owner.subject)), root, owner }
    }

    /// Returns the data folders that `server` has.
    pub fn list(state_dir: &Path, server: &str) -> anyhow::Result<Vec<Self>> {
        Self::list_in(&state_dir.join("mcp").join(server).join(DATA_DIR))
    }

    fn list_in(root: &Path) -> anyhow::Result<Vec<Self>> {
        let read = |dir: PathBuf| {
            let owner = serde_json::from_slice(&fs::read(dir.join(OWNER_FILE)).ok()?).ok()?;
            dir.join(DISK).exists().then(|| Self { owner, root: root.into(), dir })
        };
        match fs::read_dir(root) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
            entries => {
                let entries = entries.with_context(|| format!("list {}", root.display()))?;
                Ok(entries.flatten().filter_map(|entry| read(entry.path())).collect())
            }
        }
    }

    pub fn disk_path(&self) -> PathBuf {
        self.dir.join(DISK)
    }

    /// Creates the folder unless it exists. What `reserve` returns is held until its space has been
    /// allocated.
    pub fn create_if_missing<T>(
        &self,
        config: &DataDirConfig,
        reserve: impl Fn() -> Result<T>,
    ) -> Result<()> {
        let create = || {
            make_private_dir(&self.root)?;
            let locked_root = lock_exclusive(&self.root)?;
            if self.disk_path().try_exists()? {
                return Ok(());
            }
            let others = Self::list_in(&self.root)?.into_iter();
            if others.filter(|other| other.owner.caller == self.owner.caller).count() as u64
                >= config.max_count
            {
                let problem = format!(
                    "the caller has {} data folders already; ask the operator to raise max_data_dirs",
                    config.max_count
                );
                return Err(Error::new(Reason::QuotaExceeded, problem).with("limit", "max_data_dirs").into());
            }
            let _reservation = reserve()?;
            make_private_dir(&self.dir)?;
            let mut owner_file = File::create(self.dir.join(OWNER_FILE))?;
            owner_file.write_all(&serde_json::to_vec(&self.owner)?)?;
            owner_file.sync_all()?;
            DataDisk::lock(&self.dir)?.create(config.size)?;
            // The folders above may be new too. They are `mcp/NAME`, `mcp` and the state directory.
            locked_root.sync_all()?;
            self.root.ancestors().skip(1).take(3).try_for_each(|dir| File::open(dir)?.sync_all())?;
            anyhow::Ok(())
        };
        Ok(create()?)
    }

    fn resize<T>(&self, size: u64, reserve: impl Fn() -> Result<T>) -> anyhow::Result<()> {
        let disk = DataDisk::lock(&self.dir)?;
        if disk.size()? != Some(size) {
            let _reservation = reserve()?;
            anyhow::ensure!(disk.resize(size)?, "another session is using it");
        }
        Ok(())
    }

    /// Copies the host's file `source`, or the contents of the folder `source`, into the data folder. It
    /// fails at the first file that is there already, unless `replace` is set.
    pub fn put(&self, source: &Path, replace: bool) -> anyhow::Result<Skipped> {
        let (root, mut copy) = (self.mount()?, FileCopy::new(u64::MAX, replace));
        let opened = File::open(source).with_context(|| format!("open {}", source.display()))?;
        match source.file_name().filter(|_| !source.is_dir()) {
            Some(name) => copy.write_file(opened, &root, name.as_ref())?,
            None => copy.copy_folder(&opened.into(), &root, Path::new(""))?,
        }
        Ok(copy.skipped)
    }

    /// Adds a file with these contents. It fails if the data folder has a file of that name.
    pub fn add_file(&self, name: &str, contents: &[u8]) -> anyhow::Result<()> {
        FileCopy::new(u64::MAX, false).write_file(contents, &self.mount()?, name.as_ref())
    }

    /// Copies the data folder's files to `destination`, which must not exist.
    pub fn get(&self, destination: &Path) -> anyhow::Result<Skipped> {
        let root = self.mount()?;
        // Sparse files and hard links can stand for far more than the disk holds. Real files always fit in
        // this.
        let mut copy = FileCopy::new(2 * self.disk_path().metadata()?.len(), false);
        rustix::fs::mkdir(destination, rustix::fs::Mode::RWXU)
            .with_context(|| format!("make {}", destination.display()))?;
        copy.copy_folder(&root, &File::open(destination)?.into(), Path::new(""))?;
        Ok(copy.skipped)
    }

    fn mount(&self) -> anyhow::Result<OwnedFd> {
        anyhow::ensure!(
            self.disk_path().try_exists()?,
            "{} has no data folder for this server",
            self.owner.caller
        );
        DataDisk::lock(&self.dir)?.mount()
    }
}
