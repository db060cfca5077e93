//! Reads one repository of a registry, by the OCI distribution protocol.
//!
//! A password goes only to the registry and to the token service that it names, and a token only to the registry.

use std::cell::RefCell;
use std::io::{self, Read};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::stream;
use http::StatusCode;
use http::header::{ACCEPT, AUTHORIZATION, LOCATION, RANGE, WWW_AUTHENTICATE};
use reqwest::{Client, Response, Url};
use serde_json::Value;

use super::challenge::Challenge;
use super::job::{Job, Pipe};
use super::oci::{Manifest, Place, Source, read_document};
use super::transport::{check_detour, client, is_loopback};
use super::unreadable;
use crate::config::{Config, EgressConfig};
use crate::model::{DOCKER_HUB, Digest, Error, Login, Reason, Reference, Result, clip};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const MAX_REDIRECTS: usize = 5;
/// Of one blob.
const MAX_FAULTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);

pub struct Registry {
    job: Job,
    name: Reference,
    client: Client,
    egress: EgressConfig,
    /// Ends in `/v2/REPOSITORY/`.
    base: Url,
    login: Option<Login>,
    authorization: RefCell<Option<String>>,
}

impl Registry {
    /// Without a `login`, it uses the operator's.
    pub fn new(job: Job, name: Reference, login: Option<Login>, config: &Config) -> Result<Self> {
        let settings = config.registries.get(&name.registry).cloned().unwrap_or_default();
        let operators = settings.login.clone().map(|(username, source)| {
            let password = source.read().map_err(|problem| Error::new(Reason::SecretUnavailable, problem))?;
            Ok::<_, Error>(Login { username, password })
        });
        let is_plain =
            settings.plain_http.unwrap_or(is_loopback(&name.registry) && settings.authorities.is_empty());
        let scheme = if is_plain { "http" } else { "https" };
        let host = if name.registry == DOCKER_HUB { "registry-1.docker.io" } else { &name.registry };
        let base = format!("{scheme}://{host}/v2/{}/", name.repository).parse();
        Ok(Self {
            job,
            client: client(settings, config.egress.clone())?,
            egress: config.egress.clone(),
            base: base.map_err(|error| Error::invalid("image", error))?,
            login: login.map(Ok).or(operators).transpose()?,
            authorization: RefCell::default(),
            name,
        })
    }

    /// What the reference leads to, with its digest.
    pub fn top(&self) -> Result<(Manifest, Digest)> {
        let wanted = self.name.digest.map(Digest::oci).or(self.name.tag.clone()).unwrap_or_default();
        read_document("its manifest", self.get(&format!("manifests/{wanted}"), 0)?, self.name.digest)
    }

    fn get(&self, path: &str, offset: u64) -> Result<Pipe<'_>> {
        let url = self.base.join(path).map_err(anyhow::Error::from)?;
        let mut response = self.follow(url.clone(), self.authorization.borrow().as_deref(), offset)?;
        // Also when a token has expired between two layers.
        if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == url.origin() {
            let headers = response.headers().get_all(WWW_AUTHENTICATE);
            let challenge = headers.iter().find_map(|header| Challenge::parse(header.to_str().ok()?));
            if let Some(authorization) =
                challenge.map(|challenge| self.answer(challenge)).transpose()?.flatten()
            {
                response = self.follow(url, Some(&authorization), offset)?;
                self.authorization.replace(Some(authorization));
            }
        }
        let repeated = if response.status() == StatusCode::PARTIAL_CONTENT { 0 } else { offset };
        let mut body = self.body(response)?;
        io::copy(&mut body.by_ref().take(repeated), &mut io::sink()).map_err(unreadable)?;
        Ok(body)
    }

    fn answer(&self, challenge: Challenge) -> Result<Option<String>> {
        let basic = self.login.as_ref().map(|Login { username, password }| {
            format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{}", password.expose())))
        });
        let Challenge::Bearer { realm, service } = challenge else { return Ok(basic) };
        let mut url: Url =
            realm.parse().map_err(|_| self.unavailable("its token service has no valid URL"))?;
        url.query_pairs_mut()
            .extend_pairs(service.map(|service| ("service", service)))
            .append_pair("scope", &format!("repository:{}:pull", self.name.repository));
        let (answer, _) =
            read_document::<Value>("a token", self.body(self.follow(url, basic.as_deref(), 0)?)?, None)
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

    fn follow(&self, mut url: Url, authorization: Option<&str>, offset: u64) -> Result<Response> {
        let origin = url.origin();
        for _ in 0..=MAX_REDIRECTS {
            self.job
                .wait(check_detour(&self.base, &url, &self.egress))?
                .map_err(|problem| self.unavailable(problem))?;
            let mut request = self.client.get(url.clone()).header(ACCEPT, MANIFEST_TYPES);
            if offset > 0 {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            if let Some(authorization) = authorization.filter(|_| url.origin() == origin) {
                request = request.header(AUTHORIZATION, authorization);
            }
            let response =
                self.job.wait(async { request.send().await })?.map_err(|error| self.broken(error))?;
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            match location.and_then(|location| url.join(location.to_str().ok()?).ok()) {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        Err(self.unavailable("it redirects too often"))
    }

    /// Of an answer that is not a success only the status is told, because it may be from any server.
    fn body(&self, response: Response) -> Result<Pipe<'_>> {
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
                let mend = match self.login {
                    Some(_) => "check the name and the password".into(),
                    None => format!(
                        "check the name, or give a login in [registries.\"{}\"] or to `image pull`",
                        name.registry
                    ),
                };
                return Err(Error::new(
                    Reason::RegistryDenied,
                    format!("its registry refuses {name}; {mend}"),
                ));
            }
            status => return Err(self.unavailable(format!("it answered {status}"))),
        }
        let next = async |mut response: Response| match response.chunk().await {
            Ok(piece) => Ok(piece.map(|piece| (piece, response))),
            Err(error) => Err(self.broken(error)),
        };
        Ok(self.job.pipe(stream::try_unfold(response, next)))
    }

    /// The URL is left out, because one that is signed is a credential.
    fn broken(&self, error: reqwest::Error) -> Error {
        self.unavailable(clip(&anyhow::Error::from(error.without_url()).root_cause().to_string(), 300))
    }

    fn unavailable(&self, problem: impl std::fmt::Display) -> Error {
        let message = format!("cannot pull from {}: {problem}", self.base.origin().ascii_serialization());
        Error::new(Reason::RegistryUnavailable, message).retry_after(Duration::from_secs(5))
    }
}

impl Source for Registry {
    fn open(&self, place: &Place) -> Result<Box<dyn Read + '_>> {
        let path = match place {
            Place::Manifest(digest) => format!("manifests/{}", digest.oci()),
            Place::Blob(digest) => format!("blobs/{}", digest.oci()),
            Place::File(_) => return Err(Error::new(Reason::Internal, "a registry has no files")),
        };
        Ok(Box::new(Download { registry: self, path, body: None, offset: 0, faults: 0 }))
    }
}

/// A blob, which is asked for again from where it broke off.
struct Download<'a> {
    registry: &'a Registry,
    path: String,
    body: Option<Pipe<'a>>,
    offset: u64,
    faults: u32,
}

impl Download<'_> {
    fn try_read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut body = self.body.take().map_or_else(|| self.registry.get(&self.path, self.offset), Ok)?;
        let count = body.read(buffer).map_err(unreadable)?;
        (self.body, self.offset) = (Some(body), self.offset + count as u64);
        Ok(count)
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.try_read(buffer) {
                Err(error) if error.reason == Reason::RegistryUnavailable && self.faults < MAX_FAULTS => {
                    let pause = FIRST_PAUSE * 2u32.pow(self.faults);
                    self.registry
                        .job
                        .wait(async { tokio::time::sleep(pause).await })
                        .map_err(io::Error::other)?;
                    self.faults += 1;
                }
                outcome => return outcome.map_err(io::Error::other),
            }
        }
    }
}
