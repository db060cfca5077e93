//! Stores each caller's login to a remote server, in the server's folder of the state directory:
//!
//! ```text
//! mcp/NAME/logins/CALLER/USER/SETTINGS.json
//! ```
//!
//! Each name in capitals is a hash. `USER` covers the caller and its subject. `SETTINGS` covers the entry's
//! URL, issuer and client id, so an entry that has been pointed elsewhere finds no tokens.
//!
//! These are files because private daemons share them. They are read for every request, so a login and a
//! logout take effect at once. A daemon changes a file only while it holds the lock on the `USER` folder.
//!
//! A change is first written to `SETTINGS.new`, which is synced and then renamed. If a daemon dies before the
//! rename, the next holder of the lock finishes it, because that file may have the only valid refresh token.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::launch::Launch;
use crate::server_store::{LOGINS_DIR, ServerStore, encode, read};
use sandboxd_config::RemoteServer;
use sandboxd_host::state_dir::{lock_folder, make_private_dir};
use sandboxd_mcp_remote::protocol::{OAuthClient, Tokens};
use sandboxd_model::{Digest, Error, Reason, Result, unix_seconds};

/// The most subjects of one caller that can have a login to one server, or have been asked for one.
const MAX_SUBJECTS: usize = 10_000;
const LOCK_TIMEOUT: Duration = Duration::from_secs(90);
/// A lock is polled for, so that no thread is held up while another daemon waits for a slow issuer.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(25);
/// A token is renewed this many seconds before it expires, or after half of its lifetime if that is later.
const RENEWAL_MARGIN_SECONDS: i64 = 60;

/// Whether a caller has logged in to a remote server.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LoginState {
    /// The server has not asked this caller to log in.
    #[default]
    NotAsked,
    Required,
    LoggedIn,
    NeedsScopes,
}

/// The contents of a login's file.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub grant: Option<Grant>,
    /// Whether the server has refused the access token, or a request without one.
    pub is_refused: bool,
    /// The `WWW-Authenticate` header with which the server last refused a request.
    pub challenge: Option<String>,
    /// The scopes that the server has asked for since the last login.
    pub missing_scopes: BTreeSet<String>,
}

/// The tokens from one authorization server, with what is needed to renew them.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub issuer: String,
    /// This has a secret only if the client registered itself. The entry's own secret is not copied here.
    pub client: OAuthClient,
    pub requested_scopes: BTreeSet<String>,
    pub granted_scopes: BTreeSet<String>,
    pub access_token: String,
    pub refresh_token: Option<String>,
    /// Whether the refresh token has been sent without a result, so that the issuer may have replaced it.
    pub may_be_spent: bool,
    /// When the access token was received and when it expires, in seconds since 1970.
    pub validity: Option<(i64, i64)>,
    /// The users who had the loopback ports that the login reached without TLS, by port.
    pub port_owners: BTreeMap<u16, u32>,
}

impl Login {
    pub fn state(&self) -> LoginState {
        match &self.grant {
            _ if self.is_refused => LoginState::Required,
            None => LoginState::NotAsked,
            Some(grant) if grant.has_expired() && grant.refresh_token.is_none() => LoginState::Required,
            Some(_) if self.missing_scopes.is_empty() => LoginState::LoggedIn,
            Some(_) => LoginState::NeedsScopes,
        }
    }

    /// Returns the grant and its refresh token, if the access token should be renewed now.
    pub fn due_for_refresh(&self) -> Option<(&Grant, &str)> {
        let grant = self.grant.as_ref()?;
        // An issuer that sees a spent token may revoke the access token too, so that one is used up first.
        let margin = if grant.may_be_spent { 0 } else { RENEWAL_MARGIN_SECONDS };
        let is_due = grant.validity.is_some_and(|(start, end)| now() >= end - margin.min((end - start) / 2));
        Some((grant, grant.refresh_token.as_deref().filter(|_| is_due || self.is_refused)?))
    }
}

impl Grant {
    pub fn has_expired(&self) -> bool {
        self.validity.is_some_and(|(_, end)| now() >= end)
    }

    /// Takes new tokens. An issuer that does not rotate refresh tokens sends none, and the old one stays
    /// valid.
    pub fn set_tokens(&mut self, tokens: Tokens) {
        // Some issuers give a lifetime of zero to a token that never expires.
        let lifetime = tokens.lifetime_seconds.filter(|seconds| *seconds > 0);
        let start = now();
        self.validity = lifetime.map(|seconds| (start, start.saturating_add_unsigned(seconds)));
        (self.access_token, self.may_be_spent) = (tokens.access_token, false);
        self.refresh_token =
            tokens.refresh_token.filter(|token| !token.is_empty()).or(self.refresh_token.take());
    }
}

fn now() -> i64 {
    unix_seconds(SystemTime::now())
}

/// The place of one caller's and subject's login to one server.
#[derive(Clone)]
pub struct LoginStore {
    dir: PathBuf,
    file_name: String,
}

/// The lock on a login. It is released when this value and all that it has started are gone.
pub struct LoginLock {
    store: LoginStore,
    folder: File,
}

impl LoginStore {
    pub fn new(store: &ServerStore, launch: &Launch, server: &RemoteServer) -> Self {
        let caller = Digest::sha256(&launch.caller.name).to_string();
        let settings = json!([server.url.as_str(), server.oauth.issuer, server.oauth.client_id]);
        Self {
            dir: store.server_dir(&launch.name).join(LOGINS_DIR).join(caller).join(launch.user_key()),
            file_name: format!("{}.json", Digest::sha256(settings.to_string())),
        }
    }

    pub async fn read(&self) -> Result<Login> {
        let path = self.path();
        blocking(move || Ok(read(&path)?.unwrap_or_default())).await
    }

    fn path(&self) -> PathBuf {
        self.dir.join(&self.file_name)
    }

    fn new_path(&self) -> PathBuf {
        self.path().with_extension("new")
    }

    /// Waits for the lock. Returns `None` if nothing is stored for the caller and subject.
    pub async fn lock_if_stored(&self) -> Result<Option<LoginLock>> {
        let poll = async {
            while self.dir.try_exists().context("find the login")? {
                if let Some(folder) = lock_folder(&self.dir, File::try_lock).context("lock the login")? {
                    let lock = LoginLock { store: self.clone(), folder };
                    return blocking(move || lock.finish_interrupted_write().map(|()| Some(lock))).await;
                }
                sleep(LOCK_POLL_INTERVAL).await;
            }
            Ok(None)
        };
        let busy =
            |_| Error::new(Reason::ServerBusy, "another session is still renewing the login; try again");
        timeout(LOCK_TIMEOUT, poll).await.map_err(busy)?
    }

    /// Changes the login, and creates it if necessary. Returns what `change` returns.
    pub async fn update<T>(&self, change: impl FnOnce(&mut Login) -> T) -> Result<T> {
        let lock = loop {
            match self.lock_if_stored().await? {
                Some(lock) => break lock,
                None => {
                    blocking({
                        let dir = self.dir.clone();
                        move || create(&dir)
                    })
                    .await?
                }
            }
        };
        let old = self.read().await?;
        let mut new = old.clone();
        let result = change(&mut new);
        if new != old {
            lock.write(new).await?;
        }
        Ok(result)
    }

    /// Deletes the caller's and subject's logins, under any settings. Returns whether there were tokens.
    pub async fn remove(&self) -> Result<bool> {
        let Some(lock) = self.lock_if_stored().await? else { return Ok(false) };
        // A file that cannot be read must still be removable.
        let had_tokens = self.read().await.is_ok_and(|login| login.grant.is_some());
        blocking(move || {
            let LoginLock { store: Self { dir, .. }, folder: _lock } = lock;
            fs::remove_dir_all(&dir).context("remove the login")?;
            File::open(dir.parent().unwrap_or(&dir))?.sync_all()?;
            Ok(had_tokens)
        })
        .await
    }
}

impl LoginLock {
    /// Replaces the login's file atomically, and returns once it is on the disk.
    pub async fn write(&self, login: Login) -> Result<()> {
        // The copy of the descriptor keeps the lock until the write is over, even if this future is dropped.
        let (store, folder) = (self.store.clone(), self.folder.try_clone().context("lock the login")?);
        let lock = Self { store, folder };
        let write = move || {
            ensure!(lock.folder.metadata()?.nlink() > 0, "the server's logins have been removed");
            let mut options = File::options();
            options.write(true).create(true).truncate(true).mode(0o600);
            options.open(lock.store.new_path())?.write_all(&encode(login)?)?;
            lock.commit()
        };
        blocking(move || write().context("store the login")).await
    }

    /// Commits a new file that is whole. One that was cut short is ignored, and the next write replaces it.
    fn finish_interrupted_write(&self) -> anyhow::Result<()> {
        match read::<Login>(&self.store.new_path()) {
            Ok(Some(_)) => self.commit().context("store the login"),
            _ => Ok(()),
        }
    }

    fn commit(&self) -> anyhow::Result<()> {
        File::open(self.store.new_path())?.sync_all()?;
        fs::rename(self.store.new_path(), self.store.path())?;
        Ok(File::open(&self.store.dir)?.sync_all()?)
    }
}

fn create(dir: &Path) -> anyhow::Result<()> {
    if fs::read_dir(dir.parent().unwrap_or(dir)).map_or(0, Iterator::count) >= MAX_SUBJECTS {
        let problem =
            format!("a caller can have logins for {MAX_SUBJECTS} subjects of a server; log some out");
        return Err(Error::new(Reason::QuotaExceeded, problem).into());
    }
    make_private_dir(dir)?;
    // These are the folders up to the state directory, each of which may have a new entry.
    dir.ancestors().skip(1).take(5).try_for_each(|parent| Ok(File::open(parent)?.sync_all()?))
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> anyhow::Result<T> + Send + 'static) -> Result<T> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::from)??)
}
