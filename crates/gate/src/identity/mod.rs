//! Turns a request's credentials into a [`Caller`]. This is the gate's first step, which `request_context`
//! calls.
//!
//! A local caller is identified by its uid. A remote caller is identified by a JWT (`token`) or by a client
//! certificate (`certificate`). `logins` finds the login name of a uid for display.

mod certificate;
mod logins;
mod token;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::pki_types::CertificateDer;

pub use self::logins::login_name;
use sandboxd_config::Config;
use sandboxd_host::uids;
use sandboxd_model::{Caller, Error, Reason, Result, remote_caller_name};

/// What a request presents to prove who its caller is.
#[derive(Clone)]
pub enum Credentials {
    /// The uid that the kernel reports for the peer of the Unix socket.
    Local(Option<u32>),
    /// A TLS client, which has proved that it has the private key of the first certificate, if it sent any. A
    /// token takes precedence over the certificates.
    Remote { certificates: Arc<[CertificateDer<'static>]>, token: Option<String> },
}

/// The identity that a certificate or a token states.
struct Claims {
    tenant: String,
    user: String,
    scopes: Vec<String>,
}

/// Verifies the credentials and returns their caller.
pub fn identify(credentials: &Credentials, config: &Config) -> Result<Caller> {
    let caller = match credentials {
        Credentials::Local(uid) => local(*uid, config),
        Credentials::Remote { certificates, token } => remote(certificates, token.as_deref(), config),
    };
    let caller = caller.map_err(|problem| Error::new(Reason::UnknownCaller, problem))?;
    Ok(with_admin_right(caller, config))
}

/// Returns the caller with the rights that `config` gives it. A reload may have changed who is an admin, and
/// which tenant and scopes a local user has.
pub fn with_current_rights(caller: &Caller, config: &Config) -> Caller {
    let uid = caller.name.strip_prefix("uid:").and_then(|uid| uid.parse().ok());
    with_admin_right(uid.map_or_else(|| caller.clone(), |uid| local_user(uid, config)), config)
}

fn with_admin_right(caller: Caller, config: &Config) -> Caller {
    Caller { is_admin: caller.name == "uid:0" || config.admins.contains(&caller.name), ..caller }
}

/// Returns the first time after `after` at which [`identify`] may begin to refuse the credentials, even if
/// the config does not change.
pub fn next_expiry(credentials: &Credentials, config: &Config, after: SystemTime) -> Option<SystemTime> {
    let times = match credentials {
        Credentials::Local(_) => Vec::new(),
        Credentials::Remote { token: Some(token), .. } => Vec::from_iter(sandboxd_jwt::expiry(token)),
        Credentials::Remote { certificates, token: None } => {
            let lists = config.remote.iter().flat_map(|remote| remote.revocation_expiries.iter().copied());
            certificates.iter().filter_map(certificate::expiry).chain(lists).collect()
        }
    };
    // Some credentials stay valid throughout the second in which they expire, so the next second counts too.
    let with_next_second = |time: SystemTime| [Some(time), time.checked_add(Duration::from_secs(1))];
    times.into_iter().flat_map(with_next_second).flatten().filter(|time| *time > after).min()
}

fn local(uid: Option<u32>, config: &Config) -> Result<Caller, String> {
    let uid = uid.ok_or("the connection has no peer credentials")?;
    // A Run could reach the socket through a mount, on a kernel whose Landlock cannot stop it.
    if uids::belongs_to_a_run(uid) {
        return Err("a Run cannot be a caller".into());
    }
    Ok(local_user(uid, config))
}

fn local_user(uid: u32, config: &Config) -> Caller {
    let (name, user) = (format!("uid:{uid}"), config.users.get(&uid).cloned().unwrap_or_default());
    Caller {
        tenant: user.tenant.unwrap_or(name.clone()),
        user: name.clone(),
        name,
        scopes: user.scopes,
        is_admin: false,
    }
}

fn remote(certificates: &[CertificateDer], token: Option<&str>, config: &Config) -> Result<Caller, String> {
    let remote = config.remote.as_ref().ok_or("this daemon takes no remote callers")?;
    let Claims { tenant, user, scopes } = match (token, certificates.split_first()) {
        (Some(token), _) => {
            let issuer = remote.tokens.as_ref().ok_or("this daemon takes no tokens")?;
            token::verify(token, issuer).map_err(|why| format!("the token was refused: {why}"))?
        }
        (None, Some((leaf, intermediates))) => {
            let verifier =
                remote.client_verifier.as_deref().ok_or("this daemon takes no client certificates")?;
            certificate::verify(leaf, intermediates, verifier)
                .map_err(|why| format!("the certificate was refused: {why}"))?
        }
        (None, None) => {
            return Err("send a token as `authorization: Bearer TOKEN`, or show a client certificate".into());
        }
    };
    let name = remote_caller_name(&tenant, &user)?;
    Ok(Caller {
        // A remote user named `uid:N` gets its full name, so that a policy rule about `principal.user` cannot
        // mistake it for a local user.
        user: if user.starts_with("uid:") { name.clone() } else { user },
        name,
        tenant,
        scopes: scopes.into_iter().collect(),
        is_admin: false,
    })
}
