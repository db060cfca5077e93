//! Sends requests to one server that has a repository, which is its registry or a mirror. `registry` chooses
//! among the servers, and retries.
//!
//! Each server has its own login. A password is sent only to that server and to the token service that this
//! server itself names, and a token only to that server. `transport` checks where it may redirect the daemon.

use std::io::{self, Read};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::stream;
use http::header::{ACCEPT, AUTHORIZATION, LOCATION, RANGE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use reqwest::{Client, Response, Url};
use serde_json::Value;

use super::job::{Job, StreamReader};
use super::transport::{check_redirect, client, is_loopback};
use sandboxd_config::{Config, EgressConfig, Mirror};
use sandboxd_model::{DOCKER_HUB, Error, Reason, Reference, RegistryLogin, Result, clip, lock};
use sandboxd_parsers::image::challenge::Challenge;
use sandboxd_parsers::image::oci::read_document;
use sandboxd_parsers::image::read_error;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const MAX_REDIRECTS: usize = 5;
/// The delay that an error suggests to the daemon's caller, unless the server has asked for another.
const CALLER_RETRY_DELAY: Duration = Duration::from_secs(5);

/// A client for one repository on one server. Its methods block.
pub struct Endpoint {
    job: Job,
    /// The image, as the caller named it.
    name: Reference,
    /// The repository's path on this server.
    repository: String,
    pub is_mirror: bool,
    client: Client,
    egress: EgressConfig,
    /// The repository's URL, which ends in `/v2/REPOSITORY/`.
    base: Url,
    login: Option<RegistryLogin>,
    /// The value of the `Authorization` header, once a challenge has been answered.
    authorization: Mutex<Option<String>>,
}

/// A failed request.
pub struct Failure {
    pub error: Error,
    pub retry: Retry,
}

/// Whether repeating a request may help.
#[derive(Clone, Copy)]
pub enum Retry {
    Never,
    /// No connection could be made. That is worth repeating only if the server has answered before.
    IfEverReached,
    /// The server is busy, or the connection broke. The server may have asked for a delay.
    After(Duration),
}

/// Converts an error that does not come from a response's status. The server is unavailable then only if the
/// body broke off.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let has_broken_off = error.reason == Reason::RegistryUnavailable;
        Self { retry: if has_broken_off { Retry::After(Duration::ZERO) } else { Retry::Never }, error }
    }
}

impl Endpoint {
    /// Returns a client for `mirror`, or else for the registry of `name`. If `login` is `None`, it uses the
    /// login that the operator has configured for that server, if any.
    pub fn new(
        job: Job,
        name: Reference,
        mirror: Option<&Mirror>,
        login: Option<RegistryLogin>,
        config: &Config,
    ) -> Result<Self> {
        let (host, prefix) = mirror.map_or((&name.registry, ""), |mirror| (&mirror.host, &mirror.prefix[..]));
        let settings = config.registries.get(host).cloned().unwrap_or_default();
        let operator_login = settings.login.clone().map(|(username, source)| {
            let password = source.read().map_err(|problem| Error::new(Reason::SecretUnavailable, problem))?;
            Ok::<_, Error>(RegistryLogin { username, password })
        });
        let is_plain_http =
            settings.plain_http.unwrap_or(is_loopback(host) && settings.ca_certificates.is_empty());
        let scheme = if is_plain_http { "http" } else { "https" };
        let host = if host == DOCKER_HUB { "registry-1.docker.io" } else { host };
        let repository = format!("{prefix}{}", name.repository);
        let base = format!("{scheme}://{host}/v2/{repository}/").parse();
        Ok(Self {
            job,
            repository,
            is_mirror: mirror.is_some(),
            client: client(settings, config.egress.clone())?,
            egress: config.egress.clone(),
            base: base.map_err(|error| Error::invalid("image", error))?,
            login: login.map(Ok).or(operator_login).transpose()?,
            authorization: Mutex::default(),
            name,
        })
    }

    /// Returns the body at `path` from byte `offset` on.
    pub fn get(&self, path: &str, offset: u64) -> Result<StreamReader<'_>, Failure> {
        let mut headers = HeaderMap::new();
        if path.starts_with("manifests/") {
            headers.insert(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES));
        }
        if offset > 0 {
            headers.extend(HeaderValue::try_from(format!("bytes={offset}-")).map(|range| (RANGE, range)));
        }
        let response = self.request(Method::GET, path, &headers)?;
        // A server that ignores the range sends the whole body, so skip the bytes that were already received.
        let already_received = if response.status() == StatusCode::PARTIAL_CONTENT { 0 } else { offset };
        let mut body = self.body(response);
        io::copy(&mut body.by_ref().take(already_received), &mut io::sink()).map_err(read_error)?;
        Ok(body)
    }

    /// Returns the successful response for `path`, and logs in if the server asks for that.
    pub fn request(&self, method: Method, path: &str, headers: &HeaderMap) -> Result<Response, Failure> {
        let mut url = self.base.join(path).map_err(|error| Error::invalid("image", error))?;
        if self.is_mirror {
            // This tells a mirror of several registries which one is meant, as containerd does.
            url.query_pairs_mut().append_pair("ns", &self.name.registry);
        }
        let known = lock(&self.authorization).clone();
        let mut response = self.send(&method, &url, headers, known.as_deref())?;
        // This happens on the first request, and again if the token expires between two layers. A server to
        // which the daemon was redirected must not choose who gets the password.
        if response.status() == StatusCode::UNAUTHORIZED && response.url().origin() == url.origin() {
            let challenges = response.headers().get_all(WWW_AUTHENTICATE);
            let challenge = challenges.iter().find_map(|header| Challenge::parse(header.to_str().ok()?));
            if let Some(authorization) =
                challenge.map(|challenge| self.answer_challenge(challenge)).transpose()?.flatten()
            {
                response = self.send(&method, &url, headers, Some(&authorization))?;
                *lock(&self.authorization) = Some(authorization);
            }
        }
        self.check_status(&url, response)
    }

    /// Returns the `Authorization` header that answers `challenge`, fetching a token if one is needed.
    fn answer_challenge(&self, challenge: Challenge) -> Result<Option<String>, Failure> {
        let basic = self.login.as_ref().map(|RegistryLogin { username, password }| {
            format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{}", password.expose())))
        });
        let Challenge::Bearer { realm, service } = challenge else { return Ok(basic) };
        let mut url: Url = realm.parse().map_err(|_| self.failure("its token service has no valid URL"))?;
        url.query_pairs_mut()
            .extend_pairs(service.map(|service| ("service", service)))
            .append_pair("scope", &format!("repository:{}:pull", self.repository));
        let response = self.send(&Method::GET, &url, &HeaderMap::new(), basic.as_deref())?;
        let answer =
            match read_document::<Value>("a token", self.body(self.check_status(&url, response)?), None) {
                Err(error) if error.reason == Reason::BadImage => {
                    return Err(self.failure("its token is malformed"));
                }
                answer => answer?.0,
            };
        let token = answer["token"].as_str().or(answer["access_token"].as_str());
        Ok(token.map(|token| format!("Bearer {token}")))
    }

    /// Sends a request and follows redirects. `authorization` is sent only to the origin of the first URL.
    fn send(
        &self,
        method: &Method,
        first: &Url,
        headers: &HeaderMap,
        authorization: Option<&str>,
    ) -> Result<Response, Failure> {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let checked = self.job.wait(check_redirect(&self.base, &url, &self.egress))?;
            checked.map_err(|problem| self.failure(problem))?;
            let mut request = self.client.request(method.clone(), url.clone()).headers(headers.clone());
            if let Some(authorization) = authorization.filter(|_| url.origin() == first.origin()) {
                request = request.header(AUTHORIZATION, authorization);
            }
            let sent = self.job.wait(async { request.send().await })?;
            let response = sent.map_err(|error| self.transport_failure(error))?;
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            match location.and_then(|location| url.join(location.to_str().ok()?).ok()) {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        Err(self.failure("it redirects too often"))
    }

    /// Fails unless the request for `url` has succeeded. Only the status is reported and never the body,
    /// because a redirect may have led to any server.
    fn check_status(&self, url: &Url, response: Response) -> Result<Response, Failure> {
        let (name, status) = (&self.name, response.status());
        Err(match status.as_u16() {
            200..300 => return Ok(response),
            404 => {
                let problem = format!("its registry has no {name}, or lacks a part of it");
                Error::new(Reason::ImageNotFound, problem).into()
            }
            401 | 403 => {
                let advice = match self.login {
                    _ if response.url().origin() != url.origin() => {
                        "it sent the daemon to another server, which gets no login".into()
                    }
                    Some(_) => "check the name and the password".into(),
                    None => format!(
                        "check the name, or give a login in [registries.\"{}\"] or to `image pull`",
                        name.registry
                    ),
                };
                Error::new(Reason::RegistryDenied, format!("its registry refuses {name}; {advice}")).into()
            }
            408 | 429 | 500 | 502.. => {
                let header = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
                let delay =
                    header.and_then(|text| parse_retry_after(text, SystemTime::now())).unwrap_or_default();
                let error = self.failure(format!("it answered {status}")).error;
                Failure {
                    error: error.retry_after(delay.max(CALLER_RETRY_DELAY)),
                    retry: Retry::After(delay),
                }
            }
            _ => self.failure(format!("it answered {status}")),
        })
    }

    fn body(&self, response: Response) -> StreamReader<'_> {
        let next = move |mut response: Response| async move {
            match response.chunk().await {
                Ok(chunk) => Ok(chunk.map(|chunk| (chunk, response))),
                Err(error) => Err(self.transport_failure(error).error),
            }
        };
        self.job.reader(stream::try_unfold(response, next))
    }

    /// Converts a transport error. The URL is left out, because a signed URL is a credential.
    fn transport_failure(&self, error: reqwest::Error) -> Failure {
        let is_cut_off = !error.is_connect() && !error.is_timeout() && !error.is_builder();
        let retry = if is_cut_off { Retry::After(Duration::ZERO) } else { Retry::IfEverReached };
        let problem = clip(&anyhow::Error::from(error.without_url()).root_cause().to_string(), 300);
        Failure { retry, ..self.failure(problem) }
    }

    fn failure(&self, problem: impl std::fmt::Display) -> Failure {
        let message = format!("cannot pull from {}: {problem}", self.origin());
        let error = Error::new(Reason::RegistryUnavailable, message).retry_after(CALLER_RETRY_DELAY);
        Failure { error, retry: Retry::Never }
    }

    pub fn origin(&self) -> String {
        self.base.origin().ascii_serialization()
    }
}

/// Parses a `Retry-After` header, which is a number of seconds or a date.
fn parse_retry_after(text: &str, now: SystemTime) -> Option<Duration> {
    match text.trim().parse::<u64>() {
        Ok(seconds) => Some(Duration::from_secs(seconds.min(u32::MAX.into()))),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(now).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delay_is_a_number_of_seconds_or_a_date() {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(60);
        for (text, seconds) in [
            ("7", Some(7)),
            ("18446744073709551615", Some(u32::MAX.into())),
            ("Thu, 01 Jan 1970 00:01:30 GMT", Some(30)),
            ("Thu, 01 Jan 1970 00:00:30 GMT", None),
            ("-1", None),
            ("soon", None),
        ] {
            assert_eq!(parse_retry_after(text, now), seconds.map(Duration::from_secs), "{text}");
        }
    }
}
