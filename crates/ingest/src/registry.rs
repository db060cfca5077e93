//! A client that reads one repository through the OCI distribution protocol, for pulls.
//!
//! Each request goes to the registry's mirrors in turn, and then to the registry. Each of those is an
//! `endpoint`. If all of them fail and waiting may help, the request is repeated.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use http::{HeaderMap, Method};

use super::endpoint::{Endpoint, Failure, Retry};
use super::job::{Job, StreamReader};
use sandboxd_config::Config;
use sandboxd_model::{Digest, Error, Reason, Reference, RegistryLogin, Result};
use sandboxd_parsers::image::oci::{Location, Manifest, Source, read_document};
use sandboxd_parsers::image::read_error;

/// The most times that the request for one manifest or blob is repeated.
const MAX_RETRIES: u32 = 5;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);

/// A client for the repository of one image reference. Its methods block, and several threads may call them.
pub struct Registry {
    job: Job,
    name: Reference,
    /// The mirrors, and then the registry itself.
    servers: Vec<Server>,
    deadline: Instant,
}

struct Server {
    endpoint: Endpoint,
    /// How often the server has been unavailable. Those with fewer outages are asked first.
    outages: AtomicU32,
    has_answered: AtomicBool,
}

impl Registry {
    /// If `login` is `None`, the client uses the login that the operator has configured for the registry, if
    /// any. A mirror gets only the login in its own table.
    pub fn new(job: Job, name: Reference, login: Option<RegistryLogin>, config: &Config) -> Result<Self> {
        let mirrors =
            config.registries.get(&name.registry).into_iter().flat_map(|settings| &settings.mirrors);
        let servers =
            mirrors.map(|mirror| (Some(mirror), None)).chain([(None, login)]).map(|(mirror, login)| {
                let endpoint = Endpoint::new(job.clone(), name.clone(), mirror, login, config)?;
                Ok(Server { endpoint, outages: AtomicU32::default(), has_answered: AtomicBool::default() })
            });
        let servers = servers.collect::<Result<_>>()?;
        Ok(Self { deadline: Instant::now() + job.limits.timeout, job, name, servers })
    }

    /// Fetches the manifest or index that the image reference names, and returns it with its digest.
    pub fn fetch_root_manifest(&self) -> Result<(Manifest, Digest)> {
        let wanted =
            self.name.digest.map(Digest::to_oci_string).or(self.name.tag.clone()).unwrap_or_default();
        self.ask(&mut 0, |server| {
            let body = server.endpoint.get(&format!("manifests/{wanted}"), 0)?;
            Ok(read_document("its manifest", body, self.name.digest)?)
        })
    }

    /// Whether the repository would serve this blob to this login. Any refusal counts as no.
    pub fn has_blob(&self, digest: Digest) -> Result<bool> {
        let path = format!("blobs/{}", digest.to_oci_string());
        let answer =
            self.ask(&mut 0, |server| server.endpoint.request(Method::HEAD, &path, &HeaderMap::new()));
        self.job.check_not_canceled().map(|()| answer.is_ok())
    }

    /// Returns the first success of `request` on any server, or else the registry's own error. `retries`
    /// counts the pauses, each of which follows a failure of all the servers.
    fn ask<'a, T>(
        &'a self,
        retries: &mut u32,
        request: impl Fn(&'a Server) -> Result<T, Failure>,
    ) -> Result<T> {
        loop {
            let mut servers = Vec::from_iter(&self.servers);
            servers.sort_by_cached_key(|server| server.outages.load(Relaxed));
            let (mut own_error, mut delay) = (None, None);
            for server in servers {
                let Failure { error, retry } = match request(server) {
                    Ok(answer) => {
                        server.has_answered.store(true, Relaxed);
                        return Ok(answer);
                    }
                    Err(failure) => failure,
                };
                self.job.check_not_canceled()?;
                server.outages.fetch_add(u32::from(error.reason == Reason::RegistryUnavailable), Relaxed);
                delay = delay.max(match retry {
                    Retry::Never => None,
                    Retry::IfEverReached => server.has_answered.load(Relaxed).then_some(Duration::ZERO),
                    Retry::After(delay) => {
                        Some(delay).filter(|delay| Instant::now() + *delay < self.deadline)
                    }
                });
                if server.endpoint.is_mirror {
                    tracing::info!(mirror = server.endpoint.origin(), "a mirror has failed: {error}");
                } else {
                    own_error = Some(error);
                }
            }
            self.pause(retries, delay, own_error.expect("the registry is among the servers"))?;
        }
    }

    /// Waits for at least `delay` before a retry. Returns `error` if there is no delay or no retry left.
    fn pause(&self, retries: &mut u32, delay: Option<Duration>, error: Error) -> Result<()> {
        let Some(delay) = delay.filter(|_| *retries < MAX_RETRIES) else { return Err(error) };
        let delay = delay.max(FIRST_RETRY_DELAY * 2u32.pow(*retries));
        *retries += 1;
        tracing::info!(image = %self.name, ?delay, "retrying: {error}");
        self.job.wait(async { tokio::time::sleep(delay).await })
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
    body: Option<(&'a Server, StreamReader<'a>)>,
    offset: u64,
    retries: u32,
}

impl<'a> Download<'a> {
    fn read_or_resume(&mut self, buffer: &mut [u8]) -> Result<usize> {
        loop {
            let get =
                |server: &'a Server| server.endpoint.get(&self.path, self.offset).map(|body| (server, body));
            let (server, mut body) = match self.body.take() {
                Some(open) => open,
                None => self.registry.ask(&mut self.retries, get)?,
            };
            match body.read(buffer).map_err(read_error) {
                Ok(count) => {
                    (self.body, self.offset) = (Some((server, body)), self.offset + count as u64);
                    return Ok(count);
                }
                Err(error) => {
                    server.outages.fetch_add(1, Relaxed);
                    let delay = (error.reason == Reason::RegistryUnavailable).then_some(Duration::ZERO);
                    self.registry.pause(&mut self.retries, delay, error)?;
                }
            }
        }
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_or_resume(buffer).map_err(io::Error::other)
    }
}
