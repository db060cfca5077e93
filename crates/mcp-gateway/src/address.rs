//! The gateway's own URL, and the checks of `Host` and `Origin` that keep web pages out.
//!
//! In DNS rebinding, a page's own host name starts to resolve to the gateway's address. The browser then
//! sends that name in `Host`, so the gateway answers only to its own names.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use http::header::{HOST, ORIGIN};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use url::{Host, Url};

use crate::refusal::Refusal;
use crate::resource::Resource;

pub const METADATA_PATH: &str = "/.well-known/oauth-protected-resource";

pub struct Address {
    /// The scheme, host and port at which clients reach the gateway.
    origin: String,
    /// The values that `Host` may have, in lower case.
    hosts: Vec<String>,
    /// The other origins whose pages may use the gateway.
    allowed_origins: Vec<String>,
}

impl Address {
    /// `url` is where clients reach the gateway, if that is not the address on which it listens.
    pub fn new(listen: SocketAddr, has_tls: bool, url: Option<Url>, allowed_origins: &[Url]) -> Result<Self> {
        ensure!(
            url.is_some() || !listen.ip().is_unspecified(),
            "clients cannot connect to {listen}; pass the URL that they use as --url"
        );
        let scheme = if has_tls { "https" } else { "http" };
        let url = url.map_or_else(|| Url::parse(&format!("{scheme}://{listen}")), Ok)?;
        ensure!(is_protected(&url), "{url} would send tokens over the network unencrypted; use https");

        let host = url.host_str().unwrap_or_default();
        let mut hosts = vec![format!("{host}:{}", url.port_or_known_default().unwrap_or_default())];
        hosts.extend(url.port().is_none().then(|| host.to_owned()));
        // A reverse proxy may send the address that it connects to. No web page can have these names.
        if listen.ip().is_loopback() {
            hosts.extend([listen.to_string(), format!("localhost:{}", listen.port())]);
        }
        let serialize = |url: &Url| url.origin().ascii_serialization();
        Ok(Self {
            origin: serialize(&url),
            hosts,
            allowed_origins: allowed_origins.iter().map(serialize).collect(),
        })
    }

    /// Returns the resource's URL, which is the audience of its tokens.
    pub fn url_of(&self, resource: &Resource) -> String {
        format!("{}{}", self.origin, resource.path())
    }

    pub(crate) fn metadata_url_of(&self, resource: &Resource) -> String {
        format!("{}{METADATA_PATH}{}", self.origin, resource.path())
    }

    /// Refuses a request for another host or from another origin. Returns the origin, if a page sent it.
    pub(crate) fn check(&self, request: &Parts) -> Result<Option<HeaderValue>, Refusal> {
        let is_own = |host: &[u8]| self.hosts.iter().any(|own| own.as_bytes().eq_ignore_ascii_case(host));
        let hosts = request.headers.get_all(HOST).iter().map(HeaderValue::as_bytes);
        let mut hosts = hosts.chain(request.uri.authority().map(|authority| authority.as_str().as_bytes()));
        if !request.headers.contains_key(HOST) || !hosts.all(is_own) {
            let message = "the Host header does not name this gateway; the gateway's --url sets its name";
            return Err(Refusal::new(StatusCode::FORBIDDEN, message));
        }
        let is_allowed = |origin: &HeaderValue| {
            *origin == self.origin || self.allowed_origins.iter().any(|allowed| origin == allowed)
        };
        if !request.headers.get_all(ORIGIN).iter().all(is_allowed) {
            let message =
                "pages from this origin may not use the gateway; its --allow-origin lists those that may";
            return Err(Refusal::new(StatusCode::FORBIDDEN, message));
        }
        Ok(request.headers.get(ORIGIN).cloned())
    }
}

/// Parses a URL that has only a scheme, a host and a port.
pub fn parse_origin(text: &str) -> Result<Url, String> {
    let is_origin = |url: &Url| {
        ["http", "https"].contains(&url.scheme())
            && url.as_str() == format!("{}/", url.origin().ascii_serialization())
            && !text.contains('*')
    };
    let url = Url::parse(text).ok().filter(is_origin);
    url.ok_or("give a URL with no path and no wildcard, such as https://mcp.example.com".into())
}

/// Returns whether the traffic to `url` is either encrypted or stays on this machine.
pub fn is_protected(url: &Url) -> bool {
    let is_loopback = match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    };
    url.scheme() == "https" || (url.scheme() == "http" && is_loopback)
}
