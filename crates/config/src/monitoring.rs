//! The `[monitoring]` table: where the daemon serves metrics, and where it sends traces.

use std::net::{IpAddr, SocketAddr};

use http::Uri;

use super::pem::parse_certificates;
use super::table::Table;
use super::values::address;

#[derive(Debug, PartialEq)]
pub struct Monitoring {
    /// The address on which the daemon serves metrics for Prometheus.
    pub metrics: Option<SocketAddr>,
    pub traces: Option<Box<Collector>>,
}

/// An OpenTelemetry collector that receives traces over OTLP/gRPC.
#[derive(Debug, PartialEq)]
pub struct Collector {
    pub url: Uri,
    /// The CA certificates, in PEM, that are trusted for the collector instead of the host's.
    pub ca_certificates: Option<Vec<u8>>,
}

pub fn read(root: &Table) -> Monitoring {
    let table = root.table("monitoring", &["metrics", "traces", "traces_ca_file", "traces_plain_http"]);
    let url = table
        .valid_flag_or("traces_plain_http", false)
        .and_then(|allows_plain_http| table.get("traces", &|text| collector_url(text, allows_plain_http)));
    let lacks_tls =
        url.as_ref().map_or(table.is_certainly_absent("traces"), |url| url.scheme_str() != Some("https"));
    let ca_file = match table.item("traces_ca_file") {
        Some(item) if lacks_tls => {
            item.error("it has no effect unless `traces` is an https:// URL");
            None
        }
        _ => table.file("traces_ca_file", &|pem| parse_certificates(pem).map(|_| pem.to_vec())),
    };
    Monitoring {
        metrics: table.get("metrics", &address),
        traces: url.map(|url| Box::new(Collector { url, ca_certificates: ca_file.map(|(_, pem)| pem) })),
    }
}

fn collector_url(text: &str, allows_plain_http: bool) -> Result<Uri, String> {
    let is_bare = |url: &Uri| url.path() == "/" && url.query().is_none() && !text.contains('@');
    match text.parse::<Uri>().ok().filter(is_bare) {
        Some(url) if url.scheme_str() == Some("https") => Ok(url),
        Some(url) if url.scheme_str() == Some("http") && url.port().is_some() => {
            match allows_plain_http || url.host().is_some_and(is_loopback) {
                true => Ok(url),
                false => {
                    Err("http:// would send traces to another host in clear text; use https://, or set \
                              `traces_plain_http = true` if you trust the network"
                        .into())
                }
            }
        }
        _ => Err("write the URL of an OTLP/gRPC collector, such as \"https://otel.example.com:4317\" or \
                  \"http://localhost:4317\""
            .into()),
    }
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|address| address.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clear_text_goes_only_to_the_loopback_unless_it_is_asked_for() {
        for url in
            ["http://localhost:4317", "http://127.0.0.2:1/", "http://[::1]:4317", "https://example.com"]
        {
            assert!(collector_url(url, false).is_ok(), "{url}");
        }
        for host in ["example.com", "192.0.2.1", "localhost.example.com", "127.0.0.1.example.com", "0.0.0.0"]
        {
            let url = format!("HTTP://{host}:4317");
            assert!(collector_url(&url, false).unwrap_err().contains("clear text"), "{url}");
            assert!(collector_url(&url, true).is_ok(), "{url}");
        }
        for url in
            ["http://localhost:1@example.com:4317", "example.com:4317", "https://example.com/v1/traces"]
        {
            assert!(collector_url(url, true).is_err(), "{url}");
        }
    }
}
