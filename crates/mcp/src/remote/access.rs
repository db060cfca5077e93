//! What the helpers of one session or one login may use: their connections, the entry's secrets, and the
//! caller's stored login. All of it is charged to one account, as if the helpers were a Run.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use url::Url;

use super::errors::login_command;
use super::login_store::LoginStore;
use super::tokens::Refreshes;
use crate::launch::Launch;
use crate::sandbox::explain_denial;
use crate::services::Services;
use sandboxd_config::{HeaderPart, RemoteServer};
use sandboxd_egress::{EgressEvent, Mask, Tunnel, Tunnels};
use sandboxd_mcp_remote::protocol::{EndpointSettings, Failure, TrustedRoot};
use sandboxd_model::address::is_loopback;
use sandboxd_model::{Error, Host, Reason, Result, SecretValue, clip, lock};
use sandboxd_run::HelperGroup;

/// How many credentials are masked. A token that has been replaced this often no longer works.
const MAX_MASKED: usize = 32;
/// The most characters of a text from the far side that an error quotes.
const MAX_QUOTED_CHARS: usize = 500;

pub struct Access {
    pub group: HelperGroup,
    pub launch: Launch,
    pub server: RemoteServer,
    pub logins: LoginStore,
    pub tunnels: Arc<Tunnels>,
    /// The refreshes, which must finish even if the session ends.
    pub refreshes: Refreshes,
    /// The users whose loopback ports a login has reached without TLS, by port. It is `None` in a session.
    pub port_owners: Option<Mutex<BTreeMap<u16, u32>>>,
    pub services: Arc<Services>,
    masking: Mutex<Masking>,
}

/// The credentials that have been given to a helper, and that the far side may therefore echo.
#[derive(Default)]
struct Masking {
    values: VecDeque<SecretValue>,
    mask: Option<Mask>,
}

/// Returns the settings of the launch's server, or an error if it is a stdio server.
pub fn remote_server(launch: &Launch) -> Result<&RemoteServer> {
    let problem = || Error::invalid("server", format!("{} has no `url`, so it has no login", launch.name));
    launch.entry.remote.as_ref().ok_or_else(problem)
}

impl Access {
    /// Opens a group for the helpers, if the host and the tenant's quota have room for it.
    pub async fn open(services: &Arc<Services>, launch: &Launch, is_login: bool) -> Result<Arc<Self>> {
        let server = remote_server(launch)?.clone();
        let group = services.runs.open_helper_group(&launch.caller.name, &launch.spec).await?;
        let (destination, rules) = ((server.host.clone(), server.port), launch.spec.granted.egress.clone());
        Ok(Arc::new(Self {
            tunnels: services.egress.tunnels(&group.id, destination, rules, group.account.clone()),
            logins: LoginStore::new(&services.store, launch, &server),
            launch: launch.clone(),
            services: services.clone(),
            masking: Mutex::default(),
            port_owners: is_login.then(Mutex::default),
            group,
            server,
            refreshes: Refreshes::default(),
        }))
    }

    pub async fn close(&self) {
        self.refreshes.close().await;
        self.group.close().await;
    }

    pub fn endpoint_settings(&self) -> EndpointSettings {
        let config = self.services.config.get();
        let has_path_rule =
            |name: &&str| config.secrets.get(*name).is_none_or(|secret| !secret.scope.paths.is_empty());
        let follows_redirects = !self.server.header_secrets().iter().any(has_path_rule);
        EndpointSettings { url: self.server.url.to_string(), follows_redirects }
    }

    pub async fn connect(&self, host: Host, port: u16, has_tls: bool) -> Result<Tunnel, Failure> {
        let denied = |denial| Failure::NotRun(format!("sandboxd {}", explain_denial(&denial)));
        let tunnel = self.tunnels.open(host.clone(), port, has_tls).await.map_err(denied)?;
        // The daemon makes every connection to a loopback address, such as 127.0.0.2, to localhost.
        let is_local = host.is_localhost() || matches!(host, Host::Address(address) if is_loopback(address));
        // Any local user can listen on a free port, so a secret goes only to the user that it is meant for.
        let (config, mut names) = (self.services.config.get(), self.server.header_secrets());
        names.extend(self.server.oauth.client_secret.as_deref());
        for name in names {
            if let Some(secret) = config.secrets.get(name)
                && is_local
                && secret.is_bound_to(&host, port)
            {
                tunnel.check_owner(name, secret.server_uid).await.map_err(denied)?;
            }
        }
        if is_local && !has_tls {
            self.check_port_owner(&tunnel, port).await?;
        }
        Ok(tunnel)
    }

    /// Keeps a login's tokens from another user who has taken a loopback port since. A login itself only
    /// records the port's owner.
    async fn check_port_owner(&self, tunnel: &Tunnel, port: u16) -> Result<(), Failure> {
        if let Some(owners) = &self.port_owners {
            let owner = tunnel.owner().await;
            lock(owners).extend(owner.map(|uid| (port, uid)));
            return Ok(());
        }
        let login = self.logins.read().await.map_err(|error| Failure::NotRun(error.message))?;
        match login.grant.and_then(|grant| grant.port_owners.get(&port).copied()) {
            Some(uid) if !tunnel.owner().await.is_some_and(|owner| [0, uid].contains(&owner)) => {
                Err(Failure::NotRun(format!(
                    "port {port} belongs to another user than it did at the login; if so intended, run `{}`",
                    login_command(&self.launch)
                )))
            }
            _ => Ok(()),
        }
    }

    pub async fn trusted_roots(&self) -> Vec<TrustedRoot> {
        let egress = self.services.egress.clone();
        let encode = move || {
            let text = |bytes: &[u8]| BASE64_STANDARD.encode(bytes);
            let store = egress.trusted_roots();
            Vec::from_iter(store.roots.iter().map(|root| {
                let constraints = root.name_constraints.as_deref().map(text);
                TrustedRoot(text(&root.subject), text(&root.subject_public_key_info), constraints)
            }))
        };
        tokio::task::spawn_blocking(encode).await.unwrap_or_default()
    }

    /// Returns the entry's headers for one request, with the current values of their secrets.
    pub async fn headers(&self) -> Result<Vec<(String, String)>> {
        let mut headers = Vec::new();
        for header in &self.server.headers {
            let mut value = String::new();
            for part in &header.parts {
                match part {
                    HeaderPart::Text(text) => value += text,
                    HeaderPart::Secret(name) => {
                        value += self.use_secret(name, &self.server.url).await?.expose()
                    }
                }
            }
            headers.push((header.name.clone(), value));
        }
        Ok(headers)
    }

    /// Returns the secret of the entry's `client_id`, if it has one. The issuer must be one of the secret's
    /// hosts too, or else another issuer could borrow the token endpoint.
    pub async fn client_secret(&self, issuer: &str, token_endpoint: &str) -> Result<Option<String>> {
        let Some(name) = &self.server.oauth.client_secret else { return Ok(None) };
        let parse = |url| Url::parse(url).map_err(anyhow::Error::from);
        let (issuer, config) = (parse(issuer)?, self.services.config.get());
        let host = issuer.host_str().and_then(Host::from_authority).zip(issuer.port_or_known_default());
        if !config
            .secrets
            .get(name)
            .zip(host)
            .is_some_and(|(secret, (host, port))| secret.is_bound_to(&host, port))
        {
            return Err(not_bound(name, &issuer));
        }
        Ok(Some(self.use_secret(name, &parse(token_endpoint)?).await?.expose().into()))
    }

    /// Reads a secret for a POST to `url`, under the current config, and audits its use.
    async fn use_secret(&self, name: &str, url: &Url) -> Result<SecretValue> {
        let config = self.services.config.get();
        let secret = config.secrets.get(name).filter(|secret| secret.may_be_sent_to("POST", url));
        let source = secret.ok_or_else(|| not_bound(name, url))?.source.clone();
        let read = tokio::task::spawn_blocking(move || source.read()?.check_for_broker());
        let value = read.await.map_err(anyhow::Error::from)?.map_err(|problem| {
            Error::new(
                Reason::SecretUnavailable,
                format!("{name} is unavailable: {problem}; tell the operator"),
            )
        })?;
        self.group.account.authorize(EgressEvent::Secret { name, destination: destination(url) }).await?;
        self.start_masking(value.expose());
        Ok(value)
    }

    /// Masks `credential` from now on, unless it is so simple that ordinary text may contain it.
    pub fn start_masking(&self, credential: &str) {
        let Masking { values, mask } = &mut *lock(&self.masking);
        if values.iter().all(|known| known.expose() != credential)
            && let Ok(value) = SecretValue::new(credential).and_then(SecretValue::check_for_broker)
        {
            values.push_front(value);
            values.truncate(MAX_MASKED);
            *mask = Some(Mask::new(values.iter().map(|value| ("", value)), &[], Box::new(|_| ())));
        }
    }

    /// Overwrites each credential in a text from the far side with `*`.
    pub fn mask(&self, text: Vec<u8>) -> Vec<u8> {
        lock(&self.masking).mask.as_mut().map(|mask| mask.hide(&text)).unwrap_or(text)
    }

    /// Prepares a text from the far side for an error message.
    pub fn quote(&self, text: &str) -> String {
        clip(&String::from_utf8_lossy(&self.mask(text.into())), MAX_QUOTED_CHARS)
    }
}

fn destination(url: &Url) -> String {
    format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default())
}

fn not_bound(secret: &str, url: &Url) -> Error {
    let problem = format!(
        "the secret {secret} may not be sent to {}; if it is meant for that host, the operator must add \
         the host to its `hosts`",
        clip(&destination(url), 300)
    );
    Error::new(Reason::SecretUnavailable, problem)
}
