//! A client that reads one repository of a registry through the OCI distribution protocol, for pulls.
//!
//! A password is sent only to the registry and to the token service that the registry names. A token is sent
//! only to the registry. `transport` builds the HTTP client and checks where the registry may redirect it.

use std::cell::RefCell;
use std::io::{self, Read};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::stream;
use http::StatusCode;
use http::header::{ACCEPT, AUTHORIZATION, LOCATION, RANGE, WWW_AUTHENTICATE};
use reqwest::{Client, Response, Url};
use serde_json::Value;

use super::job::{Job, StreamReader};
use super::transport::{check_redirect, client, is_loopback};
use sandboxd_config::{Config, EgressConfig};
use sandboxd_model::{DOCKER_HUB, Digest, Error, Reason, Reference, RegistryLogin, Result, clip};
use sandboxd_parsers::image::challenge::Challenge;
use sandboxd_parsers::image::oci::{Location, Manifest, Source, read_document};
use sandboxd_parsers::image::read_error;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const MAX_REDIRECTS: usize = 5;
/// The most times that the download of one blob is retried.
const MAX_RETRIES: u32 = 5;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);

/// A client for the repository of one image reference. Its methods block.
pub struct Registry {
    job: Job,
    name: Reference,
    client: Client,
    egress: EgressConfig,
    /// The repository's URL, which ends in `/v2/REPOSITORY/`.
    base: Url,
    login: Option<RegistryLogin>,
    /// The value of the `Authorization` header, once a challenge has been answered.
    authorization: RefCell<Option<String>>,
}

impl Registry {
    /// If `login` is `None`, the client uses the login that the operator has configured for the registry, if
    /// any.
    pub fn new(job: Job, name: Reference, login: Option<RegistryLogin>, config: &Config) -> Result<Self> {
        let settings = config.registries.get(&name.registry).cloned().unwrap_or_default();
        let operator_login = settings.login.clone().map(|(username, source)| {
            let password = source.read().map_err(|problem| Error::new(Reason::SecretUnavailable, problem))?;
            Ok::<_, Error>(RegistryLogin { username, password })
        });
        let is_plain_http =
            settings.plain_http.unwrap_or(is_loopback(&name.registry) && settings.ca_certificates.is_empty());
        let scheme = if is_plain_http { "http" } else { "https" };
        let host = if name.registry == DOCKER_HUB { "registry-1.docker.io" } else { &name.registry };
        let base = format!("{scheme}://{host}/v2/{}/", name.repository).parse();
        Ok(Self {
            job,
            client: client(settings, config.egress.clone())?,
            egress: config.egress.clone(),
            base: base.map_err(|error| Error::invalid("image", error))?,
            login: login.map(Ok).or(operator_login).transpose()?,
            authorization: RefCell::default(),
            name,
        })
    }

    /// Fetches the manifest or index that the image reference names, and returns it with its digest.
    pub fn fetch_root_manifest(&self) -> Result<(Manifest, Digest)> {
        let wanted =
            self.name.digest.map(Digest::to_oci_string).or(self.name.tag.clone()).unwrap_or_default();
        read_document("its manifest", self.get(&format!("manifests/{wanted}"), 0)?, self.name.digest)
    }

    /// Returns the body at `path` from byte `offset` on, and logs in if the registry asks for that.
    fn get(&self, path: &str, offset: u64) -> Result<StreamReader<'_>> {
        let url = self.base.join(path).map_err(anyhow::Error::from)?;
        let mut response = self.send(url.clone(), self.authorization.borrow().as_deref(), offset)?;
        // This happens on the first request, and again if the token expires between two layers.
        if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == url.origin() {
            let headers = response.headers().get_all(WWW_AUTHENTICATE);
            let challenge = headers.iter().find_map(|header| Challenge::parse(header.to_str().ok()?));
            if let Some(authorization) =
                challenge.map(|challenge| self.answer_challenge(challenge)).transpose()?.flatten()
            {
                response = self.send(url, Some(&authorization), offset)?;
                self.authorization.replace(Some(authorization));
            }
        }
        // A server that ignores the range sends the whole body, so skip the bytes that were already received.
        let already_received = if response.status() == StatusCode::PARTIAL_CONTENT { 0 } else { offset };
        let mut body = self.body(response)?;
        io::copy(&mut body.by_ref().take(already_received), &mut io::sink()).map_err(read_error)?;
        Ok(body)
    }

    /// Returns the `Authorization` header that answers `challenge`, fetching a token if one is needed.
    fn answer_challenge(&self, challenge: Challenge) -> Result<Option<String>> {
        let basic = self.login.as_ref().map(|RegistryLogin { username, password }| {
            format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{}", password.expose())))
        });
        let Challenge::Bearer { realm, service } = challenge else { return Ok(basic) };
        let mut url: Url =
            realm.parse().map_err(|_| self.unavailable("its token service has no valid URL"))?;
        url.query_pairs_mut()
            .extend_pairs(service.map(|service| ("service", service)))
            .append_pair("scope", &format!("repository:{}:pull", self.name.repository));
        let (answer, _) =
            read_document::<Value>("a token", self.body(self.send(url, basic.as_deref(), 0)?)?, None)
                .map_err(|error| {
                    if error.reason == Reason::BadImage {
                        self.unavailable("its token is malformed")
                    } else {
                        error
                    }
                })?;
        Ok(answer["token"]
            .as_str()
            .or(answer["access_token"].as_str())
            .map(|token| format!("Bearer {token}")))
    }

    /// Sends a GET request and follows redirects. `authorization` is sent only to the origin of the first
    /// URL.
    fn send(&self, mut url: Url, authorization: Option<&str>, offset: u64) -> Result<Response> {
        let origin = url.origin();
        for _ in 0..=MAX_REDIRECTS {
            self.job
                .wait(check_redirect(&self.base, &url, &self.egress))?
                .map_err(|problem| self.unavailable(problem))?;
            let mut request = self.client.get(url.clone()).header(ACCEPT, MANIFEST_TYPES);
            if offset > 0 {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            if let Some(authorization) = authorization.filter(|_| url.origin() == origin) {
                request = request.header(AUTHORIZATION, authorization);
            }
            let response = self
                .job
                .wait(async { request.send().await })?
                .map_err(|error| self.transport_error(error))?;
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            match location.and_then(|location| url.join(location.to_str().ok()?).ok()) {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        Err(self.unavailable("it redirects too often"))
    }

    /// Returns the body of a successful response. For a failure, only the status is reported and never the
    /// body, because a redirect may have led to any server.
    fn body(&self, response: Response) -> Result<StreamReader<'_>> {
        let name = &self.name;
        match response.status() {
            status if status.is_success() => {}
            StatusCode::NOT_FOUND => {
                return Err(Error::new(
                    Reason::ImageNotFound,
                    format!("its registry has no {name}, or lacks a part of it"),
                ));
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                let advice = match self.login {
                    Some(_) => "check the name and the password".into(),
                    None => format!(
                        "check the name, or give a login in [registries.\"{}\"] or to `image pull`",
                        name.registry
                    ),
                };
                return Err(Error::new(
                    Reason::RegistryDenied,
                    format!("its registry refuses {name}; {advice}"),
                ));
            }
            status => return Err(self.unavailable(format!("it answered {status}"))),
        }
        let next = async |mut response: Response| match response.chunk().await {
            Ok(chunk) => Ok(chunk.map(|chunk| (chunk, response))),
            Err(error) => Err(self.transport_error(error)),
        };
        Ok(self.job.reader(stream::try_unfold(response, next)))
    }

    /// Converts a transport error. The URL is left out, because a signed URL is a credential.
    fn transport_error(&self, error: reqwest::Error) -> Error {
        self.unavailable(clip(&anyhow::Error::from(error.without_url()).root_cause().to_string(), 300))
    }

    fn unavailable(&self, problem: impl std::fmt::Display) -> Error {
        let message = format!("cannot pull from {}: {problem}", self.base.origin().ascii_serialization());
        Error::new(Reason::RegistryUnavailable, message).retry_after(Duration::from_secs(5))
    }
}

impl Source for Registry {
    fn open(&self, location: &Location) -> Result<Box<dyn Read + '_>> {
        let path = match location {
            Location::Manifest(digest) => format!("manifests/{}", digest.to_oci_string()),
            Location::Blob(digest) => format!("blobs/{}", digest.to_oci_string()),
            Location::File(_) => return Err(Error::new(Reason::Internal, "a registry has no files")),
        };
        Ok(Box::new(Download { registry: self, path, body: None, offset: 0, retries: 0 }))
    }
}

/// A reader of one blob, which resumes from where it stopped if the connection breaks.
struct Download<'a> {
    registry: &'a Registry,
    path: String,
    body: Option<StreamReader<'a>>,
    offset: u64,
    retries: u32,
}

impl Download<'_> {
    fn try_read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut body = self.body.take().map_or_else(|| self.registry.get(&self.path, self.offset), Ok)?;
        let count = body.read(buffer).map_err(read_error)?;
        (self.body, self.offset) = (Some(body), self.offset + count as u64);
        Ok(count)
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.try_read(buffer) {
                Err(error) if error.reason == Reason::RegistryUnavailable && self.retries < MAX_RETRIES => {
                    let pause = FIRST_RETRY_DELAY * 2u32.pow(self.retries);
                    self.registry
                        .job
                        .wait(async { tokio::time::sleep(pause).await })
                        .map_err(io::Error::other)?;
                    self.retries += 1;
                }
                outcome => return outcome.map_err(io::Error::other),
            }
        }
    }
}
