//! The `[egress]` table: the host-wide settings for outbound connections, which Runs and image pulls use.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use percent_encoding::percent_decode_str;

use super::item::HIDDEN;
use super::secrets::check_hidden_from_jails;
use super::table::Table;
use sandboxd_model::{Host, Rule, SecretValue, clip, parse_range};

#[derive(Clone, Debug)]
pub struct EgressConfig {
    /// The non-public address ranges that an allowed host name may resolve to.
    pub internal_networks: Vec<IpNet>,
    pub proxy: Option<Proxy>,
    /// The destinations that are reached directly, and not through `proxy`.
    pub no_proxy: Vec<Rule>,
    /// A PEM file with more CA certificates to trust.
    pub ca_file: Option<PathBuf>,
}

/// An upstream HTTP proxy.
#[derive(Clone, Debug)]
pub struct Proxy {
    /// The proxy's address, as `HOST:PORT`.
    pub address: String,
    /// `USER:PASSWORD` in base64, for HTTP Basic authentication.
    pub basic_credentials: Option<SecretValue>,
}

/// Reads the table. `config_file` is the file that it is in, which must be private if it has a password.
pub fn read(root: &Table, config_file: Option<&Path>) -> EgressConfig {
    let table = root.table("egress", &["internal_networks", "proxy", "no_proxy", "ca_file"]);
    let internal_networks = table.list("internal_networks", &|text| {
        let range =
            parse_range(text.trim()).and_then(|range| range.ok_or("write one such as 10.0.0.0/8".into()));
        range.map_err(|advice| format!("\"{}\" is not a range; {advice}", clip(text, 100)))
    });
    let proxy = table.get("proxy", &|url| {
        // The error does not quote the URL, because the URL may contain a password.
        let proxy =
            parse_proxy(url.trim()).ok_or("write http://HOST:PORT or http://USER:PASSWORD@HOST:PORT")?;
        if let Some(file) = config_file.filter(|_| proxy.basic_credentials.is_some()) {
            check_hidden_from_jails(file).map_err(|problem| format!("it has a password, and {problem}"))?;
        }
        Ok(proxy)
    });
    if let Some(Proxy { address, basic_credentials: Some(_) }) = &proxy {
        table.record("proxy", format!("http://{HIDDEN}@{address}").into());
    }
    EgressConfig {
        internal_networks,
        proxy,
        no_proxy: table.list("no_proxy", &str::parse),
        ca_file: table.file_contents("ca_file").map(|(path, _)| path),
    }
}

fn parse_proxy(url: &str) -> Option<Proxy> {
    let rest = url
        .split_once("://")
        .map_or(Some(url), |(scheme, rest)| scheme.eq_ignore_ascii_case("http").then_some(rest))?;
    let rest = rest.strip_suffix('/').unwrap_or(rest);
    let (credentials, authority) =
        rest.rsplit_once('@').map_or((None, rest), |(start, end)| (Some(start), end));
    let port = match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
        Some((_, port)) => port.parse().ok().filter(|port| *port > 0)?,
        None => 80,
    };
    let encode =
        |text| SecretValue::new(&BASE64_STANDARD.encode(percent_decode_str(text).collect::<Vec<_>>()));
    let basic_credentials = credentials.map(encode).transpose().ok()?;
    Some(Proxy { address: Host::from_authority(authority)?.with_port(port), basic_credentials })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxys_password_is_decoded_and_never_shown() {
        let proxy = parse_proxy("HTTP://me:p%40ss@Proxy.example.com:3128/").unwrap();
        assert_eq!(
            format!("{proxy:?}"),
            r#"Proxy { address: "proxy.example.com:3128", basic_credentials: Some((secret)) }"#
        );
        assert_eq!(proxy.basic_credentials.unwrap().expose(), BASE64_STANDARD.encode("me:p@ss"));
        for url in
            ["", "socks5://example.com:1080", "https://example.com", "example.com:0", "example.com/path"]
        {
            assert!(parse_proxy(url).is_none(), "{url}");
        }
    }
}
