//! Supplies the credentials for a session's requests, renews the access token, and decides what a server's
//! refusal of a token means.
//!
//! An issuer may accept each refresh token only once, and may revoke the whole login if it sees one again. So
//! a refresh holds the login's lock, cannot be canceled, and is on the disk before its access token is used.
//! A daemon that stops waits for it. If its result never arrives, the token is sent again only when the login
//! would be useless otherwise.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{RwLock, RwLockReadGuard};
use tokio::time::timeout;

use super::access::Access;
use super::errors::login_command;
use super::helper::Helper;
use super::login_store::{Grant, Login};
use sandboxd_config::parse_scope;
use sandboxd_mcp_remote::protocol::{
    Challenge, Credentials, Failure, Job, Question, RefreshError, RefreshJob, Tokens,
};
use sandboxd_model::{Error, Reason, Result};

pub const MAX_SCOPES: usize = 256;
/// This only matters if the helper is stuck, because its own timeout is shorter.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(45);

/// The refreshes under way in one session or one daemon. The flag says whether that is ending.
#[derive(Default)]
pub struct Refreshes(RwLock<bool>);

impl Refreshes {
    /// Counts a refresh for as long as the returned guard exists.
    async fn begin(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let problem = "the login was not renewed, because the session or the daemon is ending";
        let guard = Some(self.0.read().await).filter(|is_closed| !**is_closed);
        guard.ok_or_else(|| Error::new(Reason::ServerFailed, problem))
    }

    /// Waits for the refreshes under way, and refuses later ones.
    pub async fn close(&self) {
        *self.0.write().await = true;
    }
}

/// Returns the valid scopes in a list from the far side.
pub fn valid_scopes(scopes: &[String]) -> BTreeSet<String> {
    scopes.iter().filter_map(|scope| parse_scope(scope).ok()).take(MAX_SCOPES).collect()
}

impl Access {
    /// Returns the credentials for one request.
    pub async fn credentials(self: &Arc<Self>) -> Result<Credentials> {
        let mut login = self.logins.read().await?;
        if login.due_for_refresh().is_some() && !self.sets_authorization() {
            login = tokio::spawn(self.clone().refresh()).await.map_err(anyhow::Error::from)??;
        }
        // A token that the server has refused is still sent. Without it, the server might answer as it does
        // to an anonymous user, and the model would take that answer for the caller's.
        let access_token = login.grant.map(|grant| grant.access_token).filter(|_| !self.sets_authorization());
        access_token.iter().for_each(|token| self.start_masking(token));
        Ok(Credentials { headers: self.headers().await?, access_token })
    }

    /// Whether the entry's `headers` take the place of a login.
    pub fn sets_authorization(&self) -> bool {
        self.server.headers.iter().any(|header| header.name == "authorization")
    }

    /// Records what the server has asked for. Succeeds if the request is worth sending again.
    pub async fn handle_challenge(&self, challenge: Challenge) -> Result<(), Failure> {
        let has_key = !self.server.header_secrets().is_empty();
        if self.sets_authorization() || (has_key && challenge.header.is_none()) {
            let why = "the server did not accept the secret in the entry's `headers`; tell the operator";
            return Err(Failure::NotRun(why.into()));
        }
        let verdict = self.logins.update(|login| record_challenge(login, challenge)).await;
        verdict.map_err(|error| Failure::NotRun(error.message))?
    }

    /// Renews the access token unless another session has just done so, and returns the login.
    async fn refresh(self: Arc<Self>) -> Result<Login> {
        let Some(lock) = self.logins.lock_if_stored().await? else { return Ok(Login::default()) };
        let mut login = self.logins.read().await?;
        let Some((grant, refresh_token)) = login.due_for_refresh() else { return Ok(login) };
        let _guards = (self.refreshes.begin().await?, self.services.oauth_exchanges.refreshes.begin().await?);
        let mut grant = Grant { may_be_spent: true, ..grant.clone() };
        // If the disk is full, this also fails before the refresh token is spent.
        lock.write(Login { grant: Some(grant.clone()), ..login.clone() }).await?;
        match self.exchange(&grant, refresh_token).await? {
            Ok(tokens) => {
                if let Some(scopes) = &tokens.scopes {
                    grant.granted_scopes = valid_scopes(scopes);
                }
                grant.set_tokens(tokens);
                login.is_refused = false;
            }
            Err(RefreshError { why, is_final: true }) => {
                tracing::info!(server = self.launch.name, "a login has ended: {}", self.quote(&why));
                (grant.refresh_token, login.is_refused) = (None, true);
            }
            Err(_) if !login.is_refused && !grant.has_expired() => return Ok(login),
            Err(RefreshError { why, .. }) => {
                let (command, why) = (login_command(&self.launch), self.quote(&why));
                let problem =
                    format!("the login could not be renewed (if this lasts, run `{command}`): {why}");
                return Err(Error::new(Reason::ServerFailed, problem));
            }
        }
        login.grant = Some(grant);
        lock.write(login.clone()).await?;
        Ok(login)
    }

    async fn exchange(
        self: &Arc<Self>,
        grant: &Grant,
        refresh_token: &str,
    ) -> Result<Result<Tokens, RefreshError>> {
        let mut client = grant.client.clone();
        client.secret = self.client_secret(&grant.issuer, &client.token_endpoint).await?.or(client.secret);
        client
            .secret
            .as_deref()
            .into_iter()
            .chain([refresh_token])
            .for_each(|secret| self.start_masking(secret));
        let job = Job::Refresh(RefreshJob { client, refresh_token: refresh_token.into() });
        let (_helper, mut questions, _data) = Helper::start(self, job).await?;
        Ok(match timeout(REFRESH_TIMEOUT, questions.recv()).await {
            Ok(Some((Question::Refreshed(result), _))) => result,
            _ => Err(RefreshError { why: "the process that renews it has failed".into(), is_final: false }),
        })
    }
}

fn record_challenge(login: &mut Login, challenge: Challenge) -> Result<(), Failure> {
    if login.grant.as_ref().map(|grant| &grant.access_token) != challenge.access_token.as_ref() {
        // A login, a logout or a refresh has happened since the request was sent.
        return Ok(());
    }
    let scopes = challenge.missing_scopes.as_deref().map(valid_scopes);
    match (&login.grant, scopes) {
        // Asking again and again for the same scopes would only teach the user to approve without reading.
        (Some(grant), Some(scopes)) if !scopes.is_empty() && scopes.is_subset(&grant.granted_scopes) => {
            let why =
                "the server says that the login lacks scopes which it has, so another login would not help";
            Err(Failure::NotRun(why.into()))
        }
        (grant, scopes) => {
            let can_refresh = grant.as_ref().is_some_and(|grant| grant.refresh_token.is_some());
            let new_scopes = scopes.iter().flatten().cloned();
            login
                .missing_scopes
                .extend(new_scopes.take(MAX_SCOPES.saturating_sub(login.missing_scopes.len())));
            login.challenge = challenge.header.or(login.challenge.take());
            if let Some(scopes) = scopes.filter(|_| grant.is_some()) {
                return Err(Failure::ScopeRequired(Vec::from_iter(scopes)));
            }
            login.is_refused = true;
            if can_refresh { Ok(()) } else { Err(Failure::LoginRequired) }
        }
    }
}
