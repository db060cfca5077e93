//! An API key: the caller and the profile that it stands for, the tokens that derive from it, and the
//! sandboxes that belong to it.
//!
//! Several keys may be one caller of the daemon, so the daemon does not keep them apart. Every lookup of a
//! sandbox goes through [`Key::owns`].

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, ensure};
use ring::hmac;
use sandboxd_model::lock;
use sandboxd_proto::v1::{GetHostRequest, ListProfilesRequest, ListRunsRequest, Profile, Run};
use subtle::ConstantTimeEq;

use crate::client::Client;
use crate::connections::Slots;
use crate::error::{Error, Result};
use crate::key_file::KeyEntry;
use crate::messages::Budget;
use crate::pages::{self, PAGE_SIZE};
use crate::sandbox::{Sandbox, is_live, live_run};
use crate::settings::{KEY_LABEL, PortSettings, Settings};
use crate::templates;

/// The start of every key and every token.
pub const KEY_PREFIX: &str = "e2b_";
/// A token is a MAC under the key, so whoever has a token could find a short key by trial.
const MIN_KEY_DIGITS: usize = 32;
const MAX_CACHED_SANDBOXES: usize = 4096;

pub struct Key {
    /// The name that marks the key's Runs, snapshots and images.
    pub name: String,
    pub profile: String,
    /// The name by which the daemon knows the key's caller.
    pub caller: String,
    pub is_admin: bool,
    pub(crate) client: Client,
    pub(crate) slots: Slots,
    pub(crate) templates: templates::State,
    budget: Budget,
    secret: String,
    signer: hmac::Key,
    /// What never changes about the sandboxes that were used lately. It saves an RPC in each request.
    cache: Mutex<HashMap<String, (Sandbox, PortSettings)>>,
}

/// What a sandbox's token gives access to.
#[derive(Clone, Copy)]
pub enum TokenKind {
    /// The token gives access to the sandbox's commands, files and ports.
    Access,
    /// The token gives access to the ports of the sandbox's own programs, and to its code contexts.
    Traffic,
}

impl Key {
    /// Checks that the daemon accepts the key's caller and has its profile.
    pub async fn connect(entry: KeyEntry, client: Client) -> anyhow::Result<Self> {
        let digits = entry.key.strip_prefix(KEY_PREFIX).unwrap_or_default();
        ensure!(
            digits.len() >= MIN_KEY_DIGITS && digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "a key is {KEY_PREFIX} and at least {MIN_KEY_DIGITS} hex digits; make one with \
             `echo e2b_$(openssl rand -hex 20)`"
        );
        let host = client.host().get_host(GetHostRequest {}).await;
        let host = host.map_err(Error::from).context("ask the daemon who the caller is")?.into_inner();
        let signer = hmac::Key::new(hmac::HMAC_SHA256, entry.key.as_bytes());
        let key = Self {
            name: entry.name.unwrap_or_else(|| hex(&hmac::sign(&signer, b"name").as_ref()[..8])),
            profile: entry.profile.unwrap_or_else(|| "default".into()),
            caller: host.caller,
            is_admin: host.caller_is_admin,
            client,
            slots: Slots::default(),
            templates: templates::State::default(),
            budget: Budget::default(),
            secret: entry.key,
            signer,
            cache: Mutex::default(),
        };
        key.read_profile().await?;
        Ok(key)
    }

    pub async fn read_profile(&self) -> Result<Profile> {
        let profiles = pages::read_all(|page_token| async move {
            let request = ListProfilesRequest { page_size: PAGE_SIZE, page_token };
            let page = self.client.host().list_profiles(request).await?.into_inner();
            Ok((page.profiles, page.next_page_token))
        });
        let profile = profiles.await?.into_iter().find(|profile| profile.name == self.profile);
        profile
            .ok_or_else(|| Error::forbidden(format!("{} may use no profile {}", self.caller, self.profile)))
    }

    pub(crate) fn has_secret(&self, secret: &str) -> bool {
        is_same(&self.secret, secret)
    }

    pub(crate) fn sign(&self, text: &str) -> String {
        hex(hmac::sign(&self.signer, text.as_bytes()).as_ref())
    }

    /// Returns a sandbox's token. It contains the sandbox's id, because some requests have no other.
    pub(crate) fn token(&self, kind: TokenKind, id: &str) -> String {
        let kind = match kind {
            TokenKind::Access => "access",
            TokenKind::Traffic => "traffic",
        };
        let claim = format!("{KEY_PREFIX}{kind}_{id}");
        format!("{claim}_{}", self.sign(&claim))
    }

    /// An admin sees the Runs of other callers, who can set any label, so the owner must match too.
    fn owns(&self, run: &Run) -> bool {
        run.owner == self.caller && run.labels.get(KEY_LABEL) == Some(&self.name)
    }

    /// Returns one of the key's running or paused sandboxes.
    pub(crate) async fn run(&self, id: &str) -> Result<Run> {
        Some(live_run(&self.client, id).await?).filter(|run| self.owns(run)).ok_or_else(Error::no_sandbox)
    }

    /// Returns all of the key's running and paused sandboxes.
    pub(crate) async fn runs(&self) -> Result<Vec<Run>> {
        let runs = pages::read_all(|page_token| async move {
            let labels = [(KEY_LABEL.into(), self.name.clone())].into();
            let request = ListRunsRequest { page_size: PAGE_SIZE, page_token, labels, show_ended: false };
            let page = self.client.runs().list_runs(request).await?.into_inner();
            Ok((page.runs, page.next_page_token))
        });
        Ok(runs.await?.into_iter().filter(|run| self.owns(run) && is_live(run)).collect())
    }

    /// Returns the handle of one of the key's sandboxes, which may have ended since it was cached.
    pub(crate) async fn sandbox(&self, id: &str) -> Result<(Sandbox, PortSettings)> {
        match self.cached(id) {
            Some(found) => Ok(found),
            None => Ok(self.remember(&self.run(id).await?)),
        }
    }

    pub(crate) fn cached(&self, id: &str) -> Option<(Sandbox, PortSettings)> {
        lock(&self.cache).get(id).cloned()
    }

    pub(crate) fn cached_ids(&self) -> Vec<String> {
        lock(&self.cache).keys().cloned().collect()
    }

    pub(crate) fn retain_cached(&self, keep: impl Fn(&str) -> bool) {
        lock(&self.cache).retain(|id, _| keep(id));
    }

    pub(crate) fn remember(&self, run: &Run) -> (Sandbox, PortSettings) {
        let root_allowed = run.enforcement.as_ref().is_some_and(|enforcement| enforcement.root_allowed);
        let sandbox = Sandbox {
            id: run.id.clone(),
            client: self.client.clone(),
            budget: self.budget.clone(),
            root_allowed,
        };
        let entry = (sandbox, Settings::of(run).ports);
        let mut cache = lock(&self.cache);
        if cache.len() >= MAX_CACHED_SANDBOXES {
            cache.clear();
        }
        cache.insert(run.id.clone(), entry.clone());
        entry
    }
}

/// Returns the id of the sandbox that a token claims to be for.
pub fn sandbox_id_in(token: &str) -> Option<&str> {
    token.split('_').nth(2)
}

/// Returns the key for which `derive` gives `secret`.
pub fn find_key<'a>(
    keys: &'a [Arc<Key>],
    secret: &str,
    derive: impl Fn(&Key) -> String,
) -> Option<&'a Arc<Key>> {
    keys.iter().find(|key| is_same(&derive(key), secret))
}

/// Compares two secrets in a time that depends only on their lengths.
pub fn is_same(expected: &str, given: &str) -> bool {
    expected.as_bytes().ct_eq(given.as_bytes()).into()
}

pub fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|it| char::from_digit(it.into(), 16))
        .collect()
}
