//! Sets up the listener, and passes its requests to `routing`.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use axum::extract::Request;
use axum::response::Response;
use hyper::body::Incoming;
pub use sandboxd_http_server::TlsFiles;
use sandboxd_http_server::{Connection, Handler, Listener};

use crate::endpoint::Endpoint;
use crate::host::Domain;
use crate::key::Key;
use crate::routing;

pub struct Server {
    listener: Listener,
    domain: Domain,
    has_own_domain: bool,
}

impl Server {
    pub fn bind(address: SocketAddr, domain: Option<&str>, tls: Option<TlsFiles>) -> Result<Self> {
        let (has_own_domain, domain) = (domain.is_some(), Domain::parse(domain.unwrap_or("localhost"))?);
        Ok(Self { listener: Listener::bind(address, tls)?, domain, has_own_domain })
    }

    /// Returns the environment variables, other than the key, that point E2B's SDKs at this server.
    pub fn client_variables(&self) -> Result<Vec<(&'static str, String)>> {
        let address = self.listener.address()?;
        if self.has_own_domain && self.listener.has_tls() {
            let port = Some(address.port()).filter(|port| *port != 443);
            return Ok(vec![("E2B_DOMAIN", self.domain.with_port(port))]);
        }
        let url = format!("{}://{address}", if self.listener.has_tls() { "https" } else { "http" });
        Ok(vec![("E2B_API_URL", url.clone()), ("E2B_SANDBOX_URL", url)])
    }

    /// Serves requests until the process ends.
    pub async fn serve(self, keys: Vec<Key>) {
        let endpoint = Arc::new(Endpoint::new(keys, self.domain, self.listener.has_tls()));
        self.listener.serve(endpoint).await;
    }
}

impl Handler for Endpoint {
    async fn respond(&self, connection: &Arc<Connection>, request: Request<Incoming>) -> Response {
        routing::respond(self, connection, request).await
    }
}
