//! Puts secrets in the place of their placeholders, in the headers of a request that may carry them.

use std::collections::BTreeSet;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use http::header::{ACCEPT_ENCODING, CONNECTION, HOST, SEC_WEBSOCKET_EXTENSIONS, TE, UPGRADE};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method};

use percent_encoding::percent_decode_str;

use crate::egress::Refusal;
use crate::model::{DenialReason, Host, Secret, SecretValue, clip};

/// In one request. A value may be far longer than its placeholder.
const MAX_SWAPS: usize = 16;
/// Some servers take the method or the path from one of these.
const OVERRIDES: [&str; 5] =
    ["x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url"];
/// Servers store or reflect headers whose names hold these, and take no credential from them.
const NEVER_SWAPPED: [&str; 8] =
    ["accept", "cache-control", "content-", "-meta", "origin", "range", "referer", "user-agent"];
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub struct Swapped {
    /// Of the secrets that the request now carries.
    pub names: BTreeSet<String>,
    /// The Basic credentials that were made, which a server could echo as they are.
    pub encoded: Vec<String>,
}

/// `secrets` are those that are bound to `host`, which the server has proved to be.
pub fn prepare(
    head: &mut Parts,
    host: &Host,
    secrets: &[(Secret, Option<SecretValue>)],
) -> Result<Swapped, Refusal> {
    check_host(head, host)?;
    ask_for_plain_response(head);
    let is_overridden = is_overridden(head);
    let (method, path) = (head.method.as_str(), head.uri.path());

    let (mut swaps, mut names, mut encoded) = (0, BTreeSet::new(), Vec::new());
    let may_carry =
        |name: &HeaderName| name != HOST && !NEVER_SWAPPED.iter().any(|part| name.as_str().contains(part));
    for (_, header) in head.headers.iter_mut().filter(|(name, _)| may_carry(name)) {
        let Ok(original) = str::from_utf8(header.as_bytes()) else { continue };
        let basic = decode_basic(original);
        let (mut text, swaps_before) = (basic.as_deref().unwrap_or(original).to_owned(), swaps);
        for (Secret { name, placeholder, scope, .. }, value) in secrets {
            let count = text.matches(placeholder).count();
            swaps += count;
            let refusal = match value {
                _ if count == 0 => continue,
                _ if swaps > MAX_SWAPS => format!("a request can have {MAX_SWAPS} placeholders"),
                _ if !scope.permits(method, path) || (is_overridden && scope.is_narrowed()) => {
                    format!("the secret {name} is not for {} {}", clip(method, 20), clip(path, 100))
                }
                None => format!("the daemon has no value for the secret {name}"),
                Some(value) => {
                    text = text.replace(placeholder, value.expose());
                    names.insert(name.clone());
                    continue;
                }
            };
            return Err(Refusal::new(DenialReason::SecretRefused, refusal));
        }
        if swaps > swaps_before {
            if basic.is_some() {
                let token = BASE64.encode(&text);
                text = format!("Basic {token}");
                encoded.push(token);
            }
            *header = text
                .try_into()
                .map_err(|_| Refusal::new(DenialReason::Malformed, "a header is malformed"))?;
            header.set_sensitive(true);
        }
    }
    Ok(Swapped { names, encoded })
}

fn is_overridden(head: &Parts) -> bool {
    let mut keys =
        head.uri.query().unwrap_or_default().split(['&', ';']).filter_map(|pair| pair.split('=').next());
    head.headers.keys().any(|name| OVERRIDES.contains(&&name.as_str().replace('_', "-")[..]))
        || keys.any(|key| percent_decode_str(key).eq(*b"_method"))
}

/// One server may answer for many hosts, and would give the secret to whichever the request names.
fn check_host(head: &Parts, host: &Host) -> Result<(), Refusal> {
    let in_headers = head.headers.get_all(HOST).into_iter().map(|value| value.to_str().unwrap_or_default());
    let named: Vec<_> = in_headers.chain(head.uri.authority().map(|authority| authority.as_str())).collect();
    let is_own = |text: &&str| Host::from_authority(text).is_some_and(|named| named.is_same_as(host));
    match !named.is_empty() && named.iter().all(is_own) && head.method != Method::CONNECT {
        true => Ok(()),
        false => Err(Refusal::new(
            DenialReason::NameMismatch,
            "it has a secret, so a request to it must name it as its only Host",
        )),
    }
}

/// The mask can read neither compressed bytes nor another protocol's.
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

fn decode_basic(header: &str) -> Option<String> {
    let (_, token) = header.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(BASE64.decode(token.trim()).ok()?).ok()
}
