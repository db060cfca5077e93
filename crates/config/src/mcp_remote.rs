//! The keys of an `[mcp.NAME]` table that describe a remote server: `url`, `headers` and `oauth`. `mcp` reads
//! the table's other keys.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};

use http::{HeaderName, HeaderValue};
use serde_json::Value;
use url::{Position, Url};

use super::item::HIDDEN;
use super::profile::Definitions;
use super::table::Table;
use super::{Profile, SecretConfig};
use sandboxd_model::address::is_public;
use sandboxd_model::{Host, SecretScope, clip, parse_secret_name};

pub const KEYS: [&str; 3] = ["url", "headers", "oauth"];

/// The keys that describe a server's process or its Run, which a remote server does not have.
#[rustfmt::skip]
const LOCAL_KEYS: &[&str] = &[
    "command", "launcher_mounts", "pass_env", "require_env", "read_only_root", "backend", "image",
    "allow_root", "allow_32_bit", "user", "workdir", "env", "disk", "pids", "mounts", "output",
    "data_dir", "data_size", "max_data_dirs",
];
/// The headers that HTTP or MCP needs for itself, besides those whose names start with `mcp-`.
#[rustfmt::skip]
const RESERVED_HEADERS: &[&str] = &[
    "accept", "accept-encoding", "connection", "content-length", "content-type", "host", "last-event-id",
    "te", "trailer", "transfer-encoding", "upgrade",
];
/// The methods of MCP's Streamable HTTP transport.
const METHODS: [&str; 3] = ["POST", "GET", "DELETE"];

/// A server that is reached over Streamable HTTP.
#[derive(Clone, Debug, PartialEq)]
pub struct RemoteServer {
    /// The server's endpoint. Its query may hold a key, so show [`Self::display_url`] instead.
    pub url: Url,
    pub host: Host,
    pub port: u16,
    pub headers: Vec<RemoteHeader>,
    pub oauth: OAuthClient,
}

/// A header that is sent with every request to the server.
#[derive(Clone, Debug, PartialEq)]
pub struct RemoteHeader {
    /// The header's name, in lower case.
    pub name: String,
    /// The header's value is these parts, joined.
    pub parts: Vec<HeaderPart>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum HeaderPart {
    Text(String),
    /// The value of the secret with this name.
    Secret(String),
}

/// How sandboxd identifies itself to the server's authorization server. Without any of these settings, it
/// registers itself.
#[derive(Clone, Debug, PartialEq)]
pub struct OAuthClient {
    pub client_id: Option<String>,
    /// The name of the secret that goes with `client_id`.
    pub client_secret: Option<String>,
    pub client_metadata_url: Option<String>,
    /// The only authorization server that may be used.
    pub issuer: Option<String>,
    /// The scopes that a first login requests, instead of those that the server suggests.
    pub scopes: Option<Vec<String>>,
}

impl RemoteServer {
    /// Returns the URL without its query.
    pub fn display_url(&self) -> &str {
        &self.url[..Position::AfterPath]
    }

    /// Returns the names of the secrets that the headers carry.
    pub fn header_secrets(&self) -> BTreeSet<&str> {
        let parts = self.headers.iter().flat_map(|header| &header.parts);
        parts
            .filter_map(|part| if let HeaderPart::Secret(name) = part { Some(&name[..]) } else { None })
            .collect()
    }
}

impl SecretConfig {
    /// Returns whether the secret may be sent to this destination.
    pub fn is_bound_to(&self, host: &Host, port: u16) -> bool {
        // The daemon treats all the names of the loopback alike, and a secret's rules match its addresses.
        let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()].map(Host::Address);
        match host.is_localhost() {
            true => loopback.iter().any(|address| self.scope.is_bound_to(address, port)),
            false => self.scope.is_bound_to(host, port),
        }
    }

    /// Returns whether the secret may be sent in a request to `url`.
    pub fn may_be_sent_to(&self, method: &str, url: &Url) -> bool {
        destination(url).is_some_and(|(host, port)| self.is_bound_to(&host, port))
            && self.scope.permits(method, url.path())
    }
}

/// Reads the keys of a remote server. Returns `None` if the entry has no valid `url`.
pub fn read(table: &Table, profile: &Profile, definitions: &Definitions) -> Option<RemoteServer> {
    if table.is_certainly_absent("url") {
        for item in KEYS.iter().filter_map(|key| table.item(key)) {
            item.error("only a remote server has this key; drop it, or give `url` in place of `command`");
        }
    }
    if !table.has("url") {
        return None;
    }
    refuse_local_keys(table);
    let url = table.get("url", &parse_url)?;
    let (host, port) = destination(&url)?;
    let secrets = Secrets { profile, definitions };
    let (headers, oauth) = (headers(table, &url, &secrets), oauth(table, &secrets));
    if headers.iter().any(|header| header.name == "authorization")
        && let Some(item) = table.item("oauth")
    {
        item.error("`headers` sets Authorization, so a login's token could not be sent; drop one");
    }
    Some(RemoteServer { url, host, port, headers, oauth })
}

/// Prepares the effective values of an entry for `config show`, if the entry is remote. The keys that it may
/// not have are dropped. The URL's query and the headers may hold keys, so they are hidden unless `reveals`
/// is set.
pub fn prepare_for_show(entry: &mut Value, reveals: bool) {
    let Some(entry) = entry.as_object_mut().filter(|entry| entry.contains_key("url")) else { return };
    entry.retain(|key, _| !LOCAL_KEYS.contains(&key.as_str()));
    if reveals {
        return;
    }
    if let Some((start, _)) = entry["url"].as_str().and_then(|url| url.split_once('?')) {
        entry["url"] = format!("{start}?{HIDDEN}").into();
    }
    if let Some(Value::Object(headers)) = entry.get_mut("headers") {
        headers.values_mut().for_each(|value| *value = HIDDEN.into());
    }
}

fn refuse_local_keys(table: &Table) {
    // A key that the entry inherits from a profile is ignored.
    let own = |key: &&str| table.item(key).filter(|item| item.key.starts_with("mcp."));
    for item in LOCAL_KEYS.iter().filter_map(own) {
        item.error(
            "a server with `url` runs elsewhere, so this key has no effect on it; drop one of the two",
        );
    }
    if let Some(item) = table.item("on_timeout").filter(|item| item.value.as_str() == Some("kill")) {
        item.error(
            "sandboxd cannot kill a remote server, and can only ask it to cancel a call; drop this key",
        );
    }
}

fn destination(url: &Url) -> Option<(Host, u16)> {
    url.host_str().and_then(Host::from_authority).zip(url.port_or_known_default())
}

/// Parses an `http` or `https` URL. No error quotes it, because it may contain a key.
fn parse_url(text: &str) -> Result<Url, String> {
    let example = "write one such as https://mcp.example.com/mcp";
    let url = Url::parse(text).map_err(|error| format!("it is not a URL ({error}); {example}"))?;
    let Some((host, _)) = destination(&url).filter(|_| ["http", "https"].contains(&url.scheme())) else {
        return Err(format!("it is not an http or https URL with a host; {example}"));
    };
    if !url.username().is_empty() || url.password().is_some() || text.contains("${") {
        Err("it can hold no password and no ${NAME}; send a secret in `headers` instead".into())
    } else if url.fragment().is_some() {
        Err("it has a fragment, which no server would get; drop the `#` and what follows".into())
    } else if url.scheme() == "http" && matches!(host, Host::Address(address) if is_public(address)) {
        Err("plain http is allowed only on the loopback and in internal networks; use https".into())
    } else {
        Ok(url)
    }
}

/// The secrets that an entry may refer to.
struct Secrets<'a> {
    profile: &'a Profile,
    definitions: &'a Definitions<'a>,
}

impl Secrets<'_> {
    /// Checks that the entry may use the secret. Returns `None` if the secret's own table has an error.
    fn find(&self, name: &str) -> Result<Option<&SecretConfig>, String> {
        match self.definitions.secrets.get(name) {
            _ if !self.profile.secrets.iter().any(|listed| listed == name) => Err(format!(
                "{name} is not in the entry's `secrets`; define [secrets.{name}], and list it there"
            )),
            Some(secret) if secret.is_exposed => {
                Err(format!("{name} is exposed, which only a local server needs; give it `hosts` instead"))
            }
            secret => Ok(secret),
        }
    }
}

fn headers(table: &Table, url: &Url, secrets: &Secrets) -> Vec<RemoteHeader> {
    let (map, mut headers) = (table.map("headers"), Vec::<RemoteHeader>::new());
    for item in &map.items {
        let Some(header) = map.get(item.name, &|value| header(item.name, value, url, secrets)) else {
            continue;
        };
        if headers.iter().any(|other| other.name == header.name) {
            item.error("it is given twice, since the case of a header's name does not matter; drop one");
        }
        headers.push(header);
    }
    headers
}

fn header(name: &str, value: &str, url: &Url, secrets: &Secrets) -> Result<RemoteHeader, String> {
    let name = HeaderName::try_from(name).map_err(|_| "this cannot be the name of a header")?.to_string();
    if RESERVED_HEADERS.contains(&&name[..]) || name.starts_with("mcp-") {
        return Err("sandboxd sets this header itself; drop it".into());
    }
    HeaderValue::try_from(value).map_err(|_| "it has a line break or a control character; remove that")?;
    let (parts, mut has_secret) = (parse_template(value)?, false);
    for part in &parts {
        let HeaderPart::Secret(secret_name) = part else { continue };
        has_secret = true;
        let Some(secret) = secrets.find(secret_name)? else { continue };
        if !METHODS.iter().all(|method| secret.may_be_sent_to(method, url)) {
            return Err(format!(
                "{secret_name} may not be sent to {}; its `hosts` and `paths` must cover the URL, and its \
                 `methods` must include POST, GET and DELETE",
                &url[..Position::AfterPath]
            ));
        } else if !secret.scope.has_header(&name) {
            return Err(format!(
                "{secret_name} may not be sent in this header; add \"{name}\" to its `headers`"
            ));
        }
    }
    if !has_secret && SecretScope::default().has_header(&name) {
        return Err("it holds a credential; put that in a secret, and write ${NAME} in its place".into());
    }
    Ok(RemoteHeader { name, parts })
}

/// Splits a text at each `${NAME}`.
fn parse_template(mut text: &str) -> Result<Vec<HeaderPart>, String> {
    let mut parts = Vec::new();
    while let Some((before, rest)) = text.split_once("${") {
        let (name, after) = rest.split_once('}').ok_or("it has a `${` without a `}`; write ${NAME}")?;
        parts.extend([HeaderPart::Text(before.into()), HeaderPart::Secret(parse_secret_name(name)?)]);
        text = after;
    }
    parts.push(HeaderPart::Text(text.into()));
    Ok(parts)
}

fn oauth(table: &Table, secrets: &Secrets) -> OAuthClient {
    let table =
        table.table("oauth", &["client_id", "client_secret", "client_metadata_url", "issuer", "scopes"]);
    if let Some(item) = table.item("client_secret").filter(|_| table.is_certainly_absent("client_id")) {
        item.error("it needs `client_id`; add that");
    }
    OAuthClient {
        client_id: table.get("client_id", &|id| match id.is_empty() || id.contains(char::is_control) {
            true => Err("give the id that the authorization server has issued".into()),
            false => Ok(id.into()),
        }),
        client_secret: table.get("client_secret", &|text| {
            // The error does not quote the text, which may be the secret itself.
            let name = secrets.profile.secrets.iter().find(|name| *name == text);
            let name = name.ok_or("give the name of a secret that is in the entry's `secrets`")?;
            secrets.find(name).map(|_| name.clone())
        }),
        client_metadata_url: table.get("client_metadata_url", &|text| match parse_url(text)? {
            url if url.scheme() == "https" && url.path() != "/" => Ok(text.into()),
            _ => Err("give an https URL with a path, such as https://example.com/client.json".into()),
        }),
        // Issuers are compared as text, so the URL is kept as it is written.
        issuer: table.get("issuer", &|text| parse_url(text).map(|_| text.into())),
        scopes: table.optional_list("scopes", &parse_scope),
    }
}

/// Validates one OAuth scope, as RFC 6749 defines it.
pub fn parse_scope(text: &str) -> Result<String, String> {
    let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b"\"\\".contains(&byte);
    match (1..=256).contains(&text.len()) && text.bytes().all(is_allowed) {
        true => Ok(text.into()),
        false => {
            Err(format!("\"{}\" is not a scope; give each scope on its own, with no spaces", clip(text, 60)))
        }
    }
}
