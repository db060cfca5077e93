//! Logs a caller in to a remote server, and out again. A helper does the OAuth flow. This module decides
//! which authorization server it may use and which page a person is shown, and stores the tokens.
//!
//! ```text
//! discovery ─▶ is the issuer acceptable? ─▶ registration ─▶ a person approves ─▶ tokens ─▶ the disk
//! ```

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::timeout;
use url::Url;

use super::access::{Access, remote_server};
use super::errors::login_command;
use super::helper::{Helper, Questions, Replier};
use super::login_store::{Grant, Login, LoginState, LoginStore};
use super::tokens::{MAX_SCOPES, Refreshes, valid_scopes};
use crate::Servers;
use crate::launch::Launch;
use sandboxd_config::parse_scope;
use sandboxd_mcp_remote::protocol::{Credentials, Job, LoginJob, LoginTerms, Question};
use sandboxd_model::units::format_duration;
use sandboxd_model::{Error, Host, Reason, Result, lock};

/// How long a whole login may take, including the person's part.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const MAX_PENDING_LOGINS: usize = 32;
const MAX_ISSUER_BYTES: usize = 256;
const MAX_URL_BYTES: usize = 16 << 10;

pub struct LoginRequest {
    /// The loopback URL at which the caller receives the browser's redirect.
    pub redirect_uri: String,
    /// The scopes to request in addition to the usual ones.
    pub scopes: Vec<String>,
    /// The issuer that the caller accepts in place of the one of its earlier login.
    pub accept_issuer: String,
}

/// What a login asks a person to approve, or what it has been granted.
#[derive(Clone)]
pub struct LoginStep {
    /// The page on which a person approves the login. It is empty once the login is complete.
    pub authorization_url: String,
    pub issuer: String,
    pub scopes: BTreeSet<String>,
    /// The scopes that the caller's earlier login lacks.
    pub new_scopes: BTreeSet<String>,
}

/// A daemon's logins and refreshes that have not finished.
#[derive(Default)]
pub struct OAuthExchanges {
    /// Counts each caller's logins, since each of them has a process.
    by_caller: Mutex<HashMap<String, Arc<()>>>,
    pub(super) refreshes: Refreshes,
}

impl OAuthExchanges {
    /// Counts a login for as long as the returned value exists.
    fn admit(&self, caller: &str) -> Result<Arc<()>> {
        let mut callers = lock(&self.by_caller);
        callers.retain(|_, counter| Arc::strong_count(counter) > 1);
        let counter = callers.entry(caller.into()).or_default();
        if Arc::strong_count(counter) > MAX_PENDING_LOGINS {
            let problem = format!("a caller can have {MAX_PENDING_LOGINS} logins in progress; finish some");
            return Err(Error::new(Reason::QuotaExceeded, problem));
        }
        Ok(counter.clone())
    }
}

impl LoginRequest {
    pub fn check(&self, launch: &Launch) -> Result<()> {
        if remote_server(launch)?.headers.iter().any(|header| header.name == "authorization") {
            let problem =
                format!("the entry of {} sets Authorization in `headers`, so it has no login", launch.name);
            return Err(Error::invalid("server", problem));
        }
        let is_loopback = |url: Url| {
            let host = url.host_str().and_then(Host::from_authority);
            url.scheme() == "http" && url.fragment().is_none() && host.is_some_and(|host| host.is_localhost())
        };
        if self.redirect_uri.len() > MAX_ISSUER_BYTES
            || !Url::parse(&self.redirect_uri).is_ok_and(is_loopback)
        {
            return Err(Error::invalid("redirect_uri", "give a URL such as http://127.0.0.1:8976/callback"));
        } else if self.scopes.len() > MAX_SCOPES {
            return Err(Error::invalid("scopes", format!("there can be {MAX_SCOPES}")));
        }
        self.scopes
            .iter()
            .try_for_each(|scope| parse_scope(scope).map(drop).map_err(|why| Error::invalid("scopes", why)))
    }
}

impl Servers {
    /// Logs the launch's caller in. It sends `steps` the page for a person, and then awaits `redirect`, which
    /// is the URL to which that page has sent the browser. The login is abandoned if `steps` is closed.
    pub async fn log_in(
        &self,
        launch: &Launch,
        request: &LoginRequest,
        steps: &mpsc::Sender<LoginStep>,
        redirect: impl Future<Output = Result<String>>,
    ) -> Result<LoginStep> {
        let _pending = self.services.oauth_exchanges.admit(&launch.caller.name)?;
        let access = Access::open(&self.services, launch, true).await?;
        let too_slow = |_| failed(format!("nobody approved it within {}", format_duration(LOGIN_TIMEOUT)));
        let login = timeout(LOGIN_TIMEOUT, log_in(&access, request, steps, redirect));
        let result = tokio::select! {
            result = login => result.map_err(too_slow),
            () = steps.closed() => Err(failed("its caller has left".into())),
        };
        access.close().await;
        result?
    }

    /// Deletes the caller's tokens. Returns whether it had any.
    pub async fn log_out(&self, launch: &Launch) -> Result<bool> {
        LoginStore::new(&self.services.store, launch, remote_server(launch)?).remove().await
    }

    /// Waits until the refreshes under way are on the disk, and allows no more. A daemon that exits without
    /// this may lose a refresh token that its issuer has already replaced.
    pub async fn finish_refreshes(&self) {
        self.services.oauth_exchanges.refreshes.close().await;
    }

    pub async fn login_state(&self, launch: &Launch) -> Result<LoginState> {
        let Some(server) = &launch.entry.remote else { return Ok(LoginState::NotAsked) };
        Ok(LoginStore::new(&self.services.store, launch, server).read().await?.state())
    }
}

async fn log_in(
    access: &Arc<Access>,
    request: &LoginRequest,
    steps: &mpsc::Sender<LoginStep>,
    redirect: impl Future<Output = Result<String>>,
) -> Result<LoginStep> {
    let (earlier, oauth) = (access.logins.read().await?, &access.server.oauth);
    let job = LoginJob {
        endpoint: access.endpoint_settings(),
        challenge: earlier.challenge.clone(),
        redirect_uri: request.redirect_uri.clone(),
        client_id: oauth.client_id.clone(),
        client_metadata_url: oauth.client_metadata_url.clone(),
        issuer: oauth.issuer.clone(),
        base_scopes: oauth.scopes.clone(),
    };
    let (_helper, mut questions, _data) = Helper::start(access, Job::Login(job)).await?;

    let (Question::AcceptIssuer { issuer, token_endpoint }, replier) = next(access, &mut questions).await?
    else {
        return Err(helper_failed());
    };
    let kept = check_issuer(access, &earlier, &issuer, &request.accept_issuer)?;
    check_url(access, &token_endpoint)?;
    let kept_scopes =
        kept.iter().flat_map(|grant| grant.requested_scopes.iter().chain(&grant.granted_scopes));
    let extra_scopes = kept_scopes.chain(&earlier.missing_scopes).chain(&request.scopes).cloned().collect();
    let client_secret = access.client_secret(&issuer, &token_endpoint).await?;
    replier.send(Ok(LoginTerms { client_secret, extra_scopes }));

    let (Question::Authorize { url, scopes }, replier) = next(access, &mut questions).await? else {
        return Err(helper_failed());
    };
    // A person must be shown every scope that the page asks for.
    let requested_scopes = valid_scopes(&scopes);
    if requested_scopes.len() != scopes.len() {
        return Err(failed(format!(
            "the server asks for more than {MAX_SCOPES} scopes, or for one that is not valid"
        )));
    }
    let mut step = LoginStep {
        authorization_url: check_url(access, &url)?.into(),
        issuer: issuer.clone(),
        new_scopes: kept.map_or(requested_scopes.clone(), |grant| &requested_scopes - &grant.granted_scopes),
        scopes: requested_scopes.clone(),
    };
    let _ = steps.send(step.clone()).await;
    let redirect = redirect.await?;
    if redirect.len() > MAX_URL_BYTES {
        return Err(Error::invalid("redirect_url", format!("it can have {MAX_URL_BYTES} bytes")));
    }
    replier.send(Ok(redirect));

    let (Question::LoggedIn(Ok((mut client, tokens))), _) = next(access, &mut questions).await? else {
        return Err(helper_failed());
    };
    client.token_endpoint = token_endpoint;
    client.secret.take_if(|_| oauth.client_secret.is_some());
    let granted_scopes = tokens.scopes.as_deref().map_or(requested_scopes.clone(), valid_scopes);
    (step.authorization_url, step.scopes) = (String::new(), granted_scopes.clone());
    step.new_scopes.retain(|scope| granted_scopes.contains(scope));
    let port_owners = access.port_owners.as_ref().map(|owners| lock(owners).clone()).unwrap_or_default();
    let mut grant = Grant {
        issuer,
        client,
        requested_scopes,
        granted_scopes,
        port_owners,
        access_token: String::new(),
        refresh_token: None,
        may_be_spent: false,
        validity: None,
    };
    grant.set_tokens(tokens);
    access.logins.update(|login| *login = Login { grant: Some(grant), ..Login::default() }).await?;
    Ok(step)
}

/// Returns the helper's next step of the login.
async fn next(access: &Access, questions: &mut Questions) -> Result<(Question, Replier)> {
    loop {
        match questions.recv().await.ok_or_else(helper_failed)? {
            (Question::Credentials, replier) => {
                replier.send(Ok(Credentials { headers: access.headers().await?, access_token: None }))
            }
            (Question::LoggedIn(Err(why)), _) => return Err(failed(access.quote(&why))),
            step => return Ok(step),
        }
    }
}

/// Decides whether the login may use `issuer`. Returns the earlier grant if it came from the same issuer.
fn check_issuer<'a>(
    access: &Access,
    earlier: &'a Login,
    issuer: &str,
    accepted: &str,
) -> Result<Option<&'a Grant>> {
    // The issuer is shown as part of a command, so it must mean nothing to a shell.
    let is_plain = issuer.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:/%+=,[]".contains(&byte));
    if !is_plain || issuer.len() > MAX_ISSUER_BYTES {
        return Err(failed(
            "the authorization server's issuer is too long, or has unusual characters".into(),
        ));
    }
    check_url(access, issuer)?;
    let Some(grant) = earlier.grant.as_ref().filter(|grant| grant.issuer != issuer) else {
        return Ok(earlier.grant.as_ref());
    };
    let change = format!("the server now names the authorization server {issuer}, and not {}", grant.issuer);
    if access.server.oauth.client_id.is_some() {
        Err(failed(format!(
            "{change}. The entry's oauth.client_id belongs to the earlier one; if the change is right, \
             the operator must set oauth.issuer and a client id from the new one"
        )))
    } else if accepted != issuer {
        let command =
            login_command(&access.launch).replacen("login", &format!("login --accept-issuer='{issuer}'"), 1);
        Err(failed(format!("{change}. If you expect this change, run `{command}`"))
            .with("new_issuer", issuer))
    } else {
        Ok(None)
    }
}

/// Checks a URL of the authorization server. A server with TLS may not name one without.
fn check_url(access: &Access, text: &str) -> Result<Url> {
    let schemes = ["https", access.server.url.scheme()];
    let is_acceptable = |url: &Url| schemes.contains(&url.scheme()) && !url.authority().contains('@');
    let url = Url::parse(text).ok().filter(|url| is_acceptable(url) && url.as_str().len() <= MAX_URL_BYTES);
    url.ok_or_else(|| {
        failed("the authorization server has named an address that is not a plain https URL".into())
    })
}

fn failed(why: String) -> Error {
    Error::new(Reason::LoginFailed, format!("the login failed: {why}"))
}

fn helper_failed() -> Error {
    failed("the process that talks to the server crashed or ran out of memory".into())
}
