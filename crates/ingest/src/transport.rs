//! Builds the HTTP client for `endpoint`, and limits the addresses to which a registry may send the daemon.

use std::net::IpAddr;
use std::time::Duration;

use http::HeaderValue;
use reqwest::{Client, Proxy, Url};
use rustls::{ClientConfig, RootCertStore};

use sandboxd_config::{CRYPTO_PROVIDER, EgressConfig, RegistryConfig};
use sandboxd_model::Host;
use sandboxd_model::address::{is_public, unwrap_ipv4};

/// How long a registry may send nothing before the request fails.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Checks a URL that the registry has named, in a redirect or as its token service. The operator has approved
/// only the registry's own host, so any other host must use TLS and have a public or granted address.
pub async fn check_redirect(registry: &Url, to: &Url, egress: &EgressConfig) -> Result<(), &'static str> {
    let is_own_host = to.host() == registry.host();
    if to.scheme() != "https" && !(is_own_host && to.scheme() == registry.scheme()) {
        return Err("it sent the daemon to an address without TLS");
    } else if is_own_host {
        return Ok(());
    }
    // A name that does not resolve here passes. The request then fails, or the upstream proxy decides on it.
    let found = tokio::net::lookup_host(format!("{}:0", to.host_str().unwrap_or_default())).await;
    let is_granted = |address: IpAddr| {
        is_public(address) || egress.internal_networks.iter().any(|range| range.contains(&address))
    };
    match found.into_iter().flatten().all(|address| is_granted(unwrap_ipv4(address.ip()))) {
        true => Ok(()),
        false => Err(
            "it sent the daemon to an address that is not public, and that egress.internal_networks does not grant",
        ),
    }
}

pub fn is_loopback(authority: &str) -> bool {
    match Host::from_authority(authority) {
        Some(Host::Name(name)) => name.as_str() == "localhost",
        Some(Host::Address(address)) => address.is_loopback(),
        None => false,
    }
}

/// Builds a client that uses the configured CAs and upstream proxy, and follows no redirect by itself.
pub fn client(settings: RegistryConfig, egress: EgressConfig) -> anyhow::Result<Client> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.add_parsable_certificates(settings.ca_certificates);
    let tls =
        ClientConfig::builder_with_provider(CRYPTO_PROVIDER.clone()).with_safe_default_protocol_versions()?;
    let mut builder = Client::builder()
        .tls_backend_preconfigured(tls.with_root_certificates(roots).with_no_client_auth())
        .user_agent(concat!("sandboxd/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(READ_TIMEOUT / 2)
        .read_timeout(READ_TIMEOUT)
        .no_proxy();
    if let Some(upstream) = egress.proxy {
        let address: Url = format!("http://{}", upstream.address).parse()?;
        let mut proxy = Proxy::custom(move |url| {
            let is_exempt = |host| egress.no_proxy.iter().any(|rule| rule.matches_host(&host));
            let is_direct = url
                .host_str()
                .is_some_and(|host| is_loopback(host) || Host::from_authority(host).is_some_and(is_exempt));
            (!is_direct).then(|| address.clone())
        });
        if let Some(credentials) = upstream.basic_credentials {
            proxy = proxy.custom_http_auth(HeaderValue::try_from(format!("Basic {}", credentials.expose()))?);
        }
        builder = builder.proxy(proxy);
    }
    Ok(builder.build()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use sandboxd_config::Config;

    #[tokio::test]
    async fn a_registry_can_send_the_daemon_to_its_own_host_or_by_tls_to_a_granted_address() {
        let egress = Config::parse(b"egress.internal_networks = ['10.1.0.0/16']").unwrap().egress;
        for (registry, to, is_allowed) in [
            ("http://127.0.0.1:5000", "http://127.0.0.1:5001", true),
            ("https://10.0.0.1", "https://10.0.0.1:5001", true),
            ("https://10.0.0.1", "https://10.1.0.1", true),
            ("https://10.0.0.1", "http://10.0.0.1", false),
            ("http://127.0.0.1:5000", "http://10.1.0.1", false),
            ("https://10.0.0.1", "https://169.254.169.254", false),
            ("https://10.0.0.1", "https://[::ffff:127.0.0.1]", false),
        ] {
            let checked = check_redirect(&registry.parse().unwrap(), &to.parse().unwrap(), &egress).await;
            assert_eq!(checked.is_ok(), is_allowed, "{to}");
        }
    }
}
