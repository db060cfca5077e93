//! Sends HTTP requests to the server's MCP endpoint, with the credentials that the daemon supplies for each.
//!
//! The credentials and the tools' arguments are meant for this server alone, so a redirect is followed only
//! within the endpoint's origin.

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, LOCATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use rmcp::transport::auth::WWWAuthenticateParams;
use url::{Position, Url};

use super::client::Client;
use super::protocol::{Challenge, Credentials, EndpointSettings, Failure, Question};

const MAX_REDIRECTS: usize = 5;
const INVALID_URL: &str = "a URL that is not valid";
const MAX_CHALLENGE_BYTES: usize = 8 << 10;

pub struct Endpoint {
    pub client: Client,
    pub url: Url,
    follows_redirects: bool,
}

impl Endpoint {
    pub fn new(client: Client, settings: &EndpointSettings) -> Result<Self, url::ParseError> {
        Ok(Self { client, url: settings.url.parse()?, follows_redirects: settings.follows_redirects })
    }

    /// Posts a JSON-RPC message. If the server refuses its token, the daemon may renew that for a second
    /// attempt.
    pub async fn post(&self, headers: &HeaderMap, body: &Bytes) -> Result<Response<Incoming>, Failure> {
        for _ in 0..2 {
            let (response, access_token) = self.send(Method::POST, headers, body).await?;
            let Some(challenge) = self.challenge(&response) else { return Ok(response) };
            self.client
                .daemon
                .ask::<()>(Question::Challenged(Challenge { access_token, ..challenge }))
                .await?;
        }
        Err(Failure::LoginRequired)
    }

    /// Sends one request. Returns the response, and the token that the request had.
    pub async fn send(
        &self,
        method: Method,
        headers: &HeaderMap,
        body: &Bytes,
    ) -> Result<(Response<Incoming>, Option<String>), Failure> {
        let credentials: Credentials = self.client.daemon.ask(Question::Credentials).await?;
        let mut headers = headers.clone();
        add_headers(&mut headers, &method, &credentials)?;
        let mut url = self.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::new(body.clone());
            (*request.method_mut(), *request.headers_mut()) = (method.clone(), headers.clone());
            *request.uri_mut() =
                url.as_str().parse().map_err(|_| Failure::NotRun(bad_redirect(INVALID_URL)))?;
            let response = self.client.send(request).await?;
            if !response.status().is_redirection() {
                return Ok((response, credentials.access_token));
            }
            url = self.redirect_target(&url, &response)?;
        }
        Err(Failure::NotRun(format!("the server redirected the request more than {MAX_REDIRECTS} times")))
    }

    /// Returns the response's demand for a token or for more scopes, if it is one.
    pub fn challenge(&self, response: &Response<Incoming>) -> Option<Challenge> {
        let headers =
            response.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let mut headers = headers.filter(|header| header.len() <= MAX_CHALLENGE_BYTES);
        let header = headers.find(|header| header.to_ascii_lowercase().contains("bearer"));
        let parameters = WWWAuthenticateParams::parse(header.unwrap_or_default(), &self.url);
        let missing_scopes = match response.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN if parameters.is_insufficient_scope() => {
                Some(parameters.scope.unwrap_or_default().split_whitespace().map(Into::into).collect())
            }
            StatusCode::UNAUTHORIZED => None,
            _ => return None,
        };
        Some(Challenge { header: header.map(Into::into), missing_scopes, access_token: None })
    }

    fn redirect_target(&self, from: &Url, response: &Response<Incoming>) -> Result<Url, Failure> {
        let location =
            response.headers().get(LOCATION).and_then(|value| from.join(value.to_str().ok()?).ok());
        let failure = |target: &str| match response.status() {
            // These two may lead to the result of a request that has been carried out.
            StatusCode::FOUND | StatusCode::SEE_OTHER => Failure::Lost(bad_redirect(target)),
            _ => Failure::NotRun(bad_redirect(target)),
        };
        let target = location.ok_or_else(|| failure(INVALID_URL))?;
        // The other redirects turn a POST into a GET.
        let keeps_method = [StatusCode::TEMPORARY_REDIRECT, StatusCode::PERMANENT_REDIRECT];
        let has_same_origin = target[..Position::AfterPort] == self.url[..Position::AfterPort];
        match self.follows_redirects && has_same_origin && keeps_method.contains(&response.status()) {
            true => Ok(target),
            false => Err(failure(&target[..Position::AfterPath])),
        }
    }
}

fn add_headers(headers: &mut HeaderMap, method: &Method, credentials: &Credentials) -> Result<(), Failure> {
    let invalid = || Failure::NotRun("a credential has characters that no header can carry".into());
    let token =
        credentials.access_token.iter().map(|token| (AUTHORIZATION.to_string(), format!("Bearer {token}")));
    for (name, value) in credentials.headers.iter().cloned().chain(token) {
        let name = HeaderName::try_from(name).map_err(|_| invalid())?;
        headers.insert(name, value.try_into().map_err(|_| invalid())?);
    }
    let accepted =
        if method == Method::GET { "text/event-stream" } else { "application/json, text/event-stream" };
    headers.insert(ACCEPT, HeaderValue::from_static(accepted));
    if method == Method::POST {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    Ok(())
}

fn bad_redirect(target: &str) -> String {
    format!(
        "sandboxd did not follow the server's redirect; if the server has moved, the operator must change \
         the entry's `url`. The redirect leads to {target}"
    )
}
