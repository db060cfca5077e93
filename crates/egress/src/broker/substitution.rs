//! Prepares a request's headers for `exchange.rs`. It checks that the request may carry the secrets, and then
//! replaces their placeholders using `credential.rs`.

use std::collections::{BTreeMap, BTreeSet};

use http::header::{ACCEPT_ENCODING, CONNECTION, HOST, SEC_WEBSOCKET_EXTENSIONS, TE, UPGRADE};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method};
use percent_encoding::percent_decode_str;

use super::credential::{self, MAX_COMPANION_BYTES};
use super::patterns::BasicCredentials;
use crate::Refusal;
use sandboxd_model::{DenialReason, Host, Secret, SecretValue, clip};

/// The limit on substitutions in one request. It is needed because a value may be far longer than its
/// placeholder.
const MAX_SUBSTITUTIONS: usize = 16;
/// Headers from which some servers take the method or the path, instead of from the request line.
const OVERRIDE_HEADERS: [&str; 5] =
    ["x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url"];

/// Describes what [`prepare`] put into a request.
#[derive(Default)]
pub struct Substitutions {
    /// The names of the secrets that the request carries.
    pub names: BTreeSet<String>,
    pub basic: Vec<BasicCredentials>,
    /// The secrets whose placeholders appear only in headers that may not carry them, each with one such
    /// header. The placeholder is sent unchanged, which is harmless, but the user must learn why it had no
    /// effect.
    pub misplaced: BTreeMap<String, HeaderName>,
}

/// Checks the request and puts the secrets into it. `host` is the server's verified name, and `secrets` lists
/// the secrets that are bound to it.
pub fn prepare(
    head: &mut Parts,
    host: &Host,
    secrets: &[(Secret, Option<SecretValue>)],
) -> Result<Substitutions, Refusal> {
    check_host(head, host)?;
    ask_for_plain_response(head);

    let (mut substitutions, mut count) = (Substitutions::default(), 0);
    for header in head.headers.keys().cloned().collect::<Vec<_>>() {
        let mut to_insert = Vec::new();
        for (secret, value) in secrets {
            if !head
                .headers
                .get_all(&header)
                .iter()
                .any(|text| credential::contains_placeholder(text.as_bytes(), secret))
            {
                continue;
            } else if secret.scope.has_header(header.as_str()) {
                to_insert.push((secret, usable_value(head, secret, value.as_ref())?));
            } else {
                substitutions.misplaced.insert(secret.name.clone(), header.clone());
            }
        }
        count += to_insert.len();
        if count > MAX_SUBSTITUTIONS {
            return Err(refusal(format!("a request can have {MAX_SUBSTITUTIONS} placeholders")));
        } else if !to_insert.is_empty() {
            substitutions.basic.extend(substitute_header(head, &header, &to_insert)?);
            substitutions.names.extend(to_insert.iter().map(|(secret, _)| secret.name.clone()));
        }
    }
    substitutions.misplaced.retain(|name, _| !substitutions.names.contains(name));
    Ok(substitutions)
}

fn refusal(why: String) -> Refusal {
    Refusal::new(DenialReason::SecretRefused, why)
}

/// Returns a secret's value, if it has one and its scope permits the request's method and path.
fn usable_value<'a>(
    head: &Parts,
    Secret { name, scope, .. }: &Secret,
    value: Option<&'a SecretValue>,
) -> Result<&'a str, Refusal> {
    let (method, path) = (head.method.as_str(), head.uri.path());
    if !scope.permits(method, path) || (scope.restricts_requests() && is_overridden(head)) {
        return Err(refusal(format!(
            "the secret {name} is not for {} {}",
            clip(method, 20),
            clip(path, 100)
        )));
    }
    let missing =
        || refusal(format!("the daemon has no value for the secret {name}, or none that it can broker"));
    value.map(SecretValue::expose).ok_or_else(missing)
}

/// Replaces the placeholders in one header. `secrets` lists the secrets whose placeholders are in it, and
/// must not be empty.
fn substitute_header(
    head: &mut Parts,
    header: &HeaderName,
    secrets: &[(&Secret, &str)],
) -> Result<Option<BasicCredentials>, Refusal> {
    let name = &secrets[0].0.name;
    // Servers join repeated headers, and some treat `_` as `-`, so a second header could pad the secret.
    let normalized = |header: &HeaderName| header.as_str().replace(['_', '.'], "-");
    if head.headers.iter().filter(|(other, _)| normalized(other) == normalized(header)).count() > 1 {
        return Err(refusal(format!("the header {header} carries the secret {name}, so send it only once")));
    }
    let text = head.headers[header].to_str().unwrap_or_default();
    let (text, basic) = credential::substitute(header.as_str(), text, secrets).ok_or_else(|| {
        refusal(format!(
            "the secret {name} must be the whole credential in the header {header}: alone, after a scheme such as \
             Bearer, or as the user or password of Basic with at most {MAX_COMPANION_BYTES} bytes for the other; \
             for another form, add a template such as \"{header}: PREFIX {{}}\" to the secret's headers"
        ))
    })?;
    let mut value = HeaderValue::try_from(text)
        .map_err(|_| Refusal::new(DenialReason::Malformed, "a header is malformed"))?;
    value.set_sensitive(true);
    head.headers.insert(header, value);
    Ok(basic)
}

/// Returns whether a header or a query parameter could override the request's method or path.
fn is_overridden(head: &Parts) -> bool {
    let mut keys =
        head.uri.query().unwrap_or_default().split(['&', ';']).filter_map(|pair| pair.split('=').next());
    head.headers.keys().any(|name| OVERRIDE_HEADERS.contains(&&name.as_str().replace('_', "-")[..]))
        || keys.any(|key| percent_decode_str(key).eq(*b"_method"))
}

/// Refuses a request that names any host other than `host`. One server may serve many hosts, and would pass
/// the secret to whichever the request names.
fn check_host(head: &Parts, host: &Host) -> Result<(), Refusal> {
    let in_headers = head.headers.get_all(HOST).into_iter().map(|value| value.to_str().unwrap_or_default());
    let named: Vec<_> = in_headers.chain(head.uri.authority().map(|authority| authority.as_str())).collect();
    let is_same = |named: Host| named.is_same_as(host) || (named.is_localhost() && host.is_localhost());
    let is_same_host = |text: &&str| Host::from_authority(text).is_some_and(is_same);
    match !named.is_empty() && named.iter().all(is_same_host) && head.method != Method::CONNECT {
        true => Ok(()),
        false => Err(Refusal::new(
            DenialReason::NameMismatch,
            "it has a secret, so a request to it must name it as its only Host",
        )),
    }
}

/// Asks for a response that the mask can read: not compressed, and in no protocol except HTTP or WebSocket.
fn ask_for_plain_response(head: &mut Parts) {
    let headers = &mut head.headers;
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    headers.remove("grpc-accept-encoding");
    headers.remove(SEC_WEBSOCKET_EXTENSIONS);
    for (name, only) in [(TE, "trailers"), (UPGRADE, "websocket")] {
        if headers.get_all(&name).iter().any(|value| !value.as_bytes().eq_ignore_ascii_case(only.as_bytes()))
        {
            headers.remove(name);
            headers.remove(CONNECTION);
        }
    }
}
