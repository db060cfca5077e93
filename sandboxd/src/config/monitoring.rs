//! The `[monitoring]` table.

use std::net::SocketAddr;

use serde::Deserialize;

use super::values::{Problem, Raw, address, optional};

#[derive(Debug, PartialEq)]
pub struct Monitoring {
    /// Where Prometheus scrapes.
    pub metrics: Option<SocketAddr>,
    /// The URL of an OTLP receiver.
    pub traces: Option<String>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [monitoring] table")]
pub struct MonitoringTable {
    metrics: Option<Raw>,
    traces: Option<Raw>,
}

impl MonitoringTable {
    pub fn read(&self) -> Result<Monitoring, Problem> {
        let url = |text: &str| match text.parse::<http::Uri>() {
            Ok(url) if url.scheme_str() == Some("http") && url.port().is_some() && url.path() == "/" => {
                Ok(text.to_owned())
            }
            _ => {
                Err("write the URL of an OTLP/gRPC collector with no TLS, such as \"http://localhost:4317\""
                    .to_owned())
            }
        };
        Ok(Monitoring {
            metrics: optional(&self.metrics, "metrics", address)?,
            traces: optional(&self.traces, "traces", url)?,
        })
    }
}
