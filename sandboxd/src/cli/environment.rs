//! The settings that come from environment variables: TLS for a remote daemon and the headers of each
//! request, which `client` applies to its connection, and the user who ran sudo.

use std::{env, fs};

use anyhow::{Context, Result, bail};
use sandboxd_proto::STEP_HEADER;
use tonic::service::Interceptor;
use tonic::transport::{Certificate, ClientTlsConfig, Identity};
use tonic::{Request, Status};

/// Returns the value of an environment variable, or `None` if it is unset or empty.
pub fn variable(name: &str) -> Option<String> {
    env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into())
}

/// Returns the uid of the user who ran sudo, if this process was started through sudo.
pub fn sudo_uid() -> Option<u32> {
    variable("SUDO_UID")?.parse().ok()
}

/// Reads the file whose path is in the environment variable `name`, if that variable is set.
fn read_file_named_by(name: &str) -> Result<Option<Vec<u8>>> {
    variable(name)
        .map(|path| fs::read(&path).with_context(|| format!("read {path}, from {name}")))
        .transpose()
}

pub fn tls() -> Result<ClientTlsConfig> {
    let tls = match read_file_named_by("SANDBOXD_CA_FILE")? {
        Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    match (read_file_named_by("SANDBOXD_CERT_FILE")?, read_file_named_by("SANDBOXD_KEY_FILE")?) {
        (Some(certificate), Some(key)) => Ok(tls.identity(Identity::from_pem(certificate, key))),
        (None, None) => Ok(tls),
        _ => bail!("set both SANDBOXD_CERT_FILE and SANDBOXD_KEY_FILE, or neither"),
    }
}

/// Adds the token, the audit step and the trace context to each request.
#[derive(Clone)]
pub struct HeaderInterceptor {
    /// Whether the connection uses TLS. The token is sent only in that case.
    pub is_remote: bool,
}

impl HeaderInterceptor {
    fn add_to(&self, request: &mut Request<()>) -> Result<()> {
        let from_file = || {
            Ok::<_, anyhow::Error>(
                read_file_named_by("SANDBOXD_TOKEN_FILE")?
                    .map(|bytes| String::from_utf8_lossy(&bytes).into_owned()),
            )
        };
        let token = if self.is_remote { from_file()?.or(variable("SANDBOXD_TOKEN")) } else { None };
        for (header, source, value) in [
            ("authorization", "the token", token.map(|token| format!("Bearer {}", token.trim()))),
            (STEP_HEADER, "SANDBOXD_STEP", variable("SANDBOXD_STEP")),
            (
                "traceparent",
                "TRACEPARENT",
                variable("TRACEPARENT").filter(|text| text.bytes().all(|byte| byte.is_ascii_graphic())),
            ),
        ] {
            if let Some(value) = value {
                request.metadata_mut().insert(
                    header,
                    value.parse().with_context(|| format!("{source} cannot be sent in a header"))?,
                );
            }
        }
        Ok(())
    }
}

impl Interceptor for HeaderInterceptor {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        self.add_to(&mut request)
            .map(|()| request)
            .map_err(|error| Status::invalid_argument(format!("{error:#}")))
    }
}
