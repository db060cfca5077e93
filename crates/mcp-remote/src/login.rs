//! Logs in to a server with OAuth's authorization code flow. rmcp does the discovery, the registration, PKCE
//! and the exchange of the code. The daemon decides whether the authorization server is acceptable.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use http::{HeaderMap, Method};
use rmcp::transport::auth::{
    AuthError, AuthorizationManager, AuthorizationMetadata, AuthorizationMetadataSource, OAuthClientConfig,
};
use serde_json::Value;
use tokio::time::timeout;
use url::{Position, Url};

use super::client::Client;
use super::endpoint::Endpoint;
use super::exchange::request_text;
use super::protocol::{LoginJob, LoginTerms, OAuthClient, Question, Tokens};
use super::refresh::to_tokens;
use sandboxd_parsers::jsonrpc::PING;

const CLIENT_NAME: &str = "sandboxd";
/// The scope that asks for a refresh token.
const OFFLINE_ACCESS: &str = "offline_access";
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn run(client: Client, job: LoginJob) -> Result<(OAuthClient, Tokens), String> {
    log_in(client, job).await.map_err(|error| format!("{error:#}"))
}

async fn log_in(client: Client, job: LoginJob) -> Result<(OAuthClient, Tokens)> {
    let (daemon, endpoint) = (client.daemon.clone(), Endpoint::new(client, &job.endpoint)?);
    let (mut manager, metadata) = discover(&endpoint, &job).await?;
    let issuer = metadata.issuer.clone().context("the authorization server's metadata has no issuer")?;
    let token_endpoint = metadata.token_endpoint.clone();
    let question = Question::AcceptIssuer { issuer: issuer.clone(), token_endpoint: token_endpoint.clone() };
    let LoginTerms { client_secret, extra_scopes } = daemon.ask(question).await?;

    let mut scopes = match job.base_scopes.clone() {
        Some(scopes) => scopes,
        None => manager.select_initial_scopes(&[]).await,
    };
    scopes.extend(extra_scopes);
    if !scopes.is_empty() && metadata.scopes_supported.iter().flatten().any(|scope| scope == OFFLINE_ACCESS) {
        scopes.push(OFFLINE_ACCESS.into());
    }
    scopes.sort();
    scopes.dedup();
    let scope_names = Vec::from_iter(scopes.iter().map(String::as_str));

    let config = match choose_client_id(&job, &metadata)? {
        Some(id) => {
            let mut config = OAuthClientConfig::new(id, &job.redirect_uri);
            config.client_secret = client_secret;
            manager.configure_client(config.clone()).map(|()| config)?
        }
        None => manager.register_client(CLIENT_NAME, &job.redirect_uri, &scope_names).await?,
    };
    let url = manager.get_authorization_url(&scope_names).await?;
    let mut sent = query_of(&url)?;
    let redirect: String = daemon.ask(Question::Authorize { url, scopes }).await?;
    let received = query_of(&redirect).context("the address from the browser is not a URL")?;
    let (code, state) = check_redirect(&sent, &received, &issuer, &metadata)?;
    let tokens =
        manager.exchange_code_for_token_with_issuer(code, state, received.get("iss").map(String::as_str));
    let tokens = to_tokens(&tokens.await?);

    let methods = metadata.additional_fields.get("token_endpoint_auth_methods_supported");
    let has_method =
        |name: &str| methods.and_then(Value::as_array).is_some_and(|all| all.contains(&name.into()));
    let client = OAuthClient {
        token_endpoint,
        resource: sent.remove("resource").unwrap_or_default(),
        id: config.client_id,
        secret: config.client_secret,
        posts_secret: has_method("client_secret_post") && !has_method("client_secret_basic"),
    };
    Ok((client, tokens))
}

/// Finds the server's authorization server, and returns a manager that is set up for it.
async fn discover(
    endpoint: &Endpoint,
    job: &LoginJob,
) -> Result<(AuthorizationManager, AuthorizationMetadata)> {
    let challenge = match &job.challenge {
        Some(challenge) => Some(challenge.clone()),
        None => probe(endpoint).await?,
    };
    // The query is left out because it may hold a key, and this URL may become the `resource` parameter.
    let (url, client) = (&endpoint.url[..Position::AfterPath], Arc::new(endpoint.client.clone()));
    let mut manager = AuthorizationManager::new_with_oauth_http_client(url, client).await?;
    if let Some(issuer) = &job.issuer {
        manager.set_expected_issuer(issuer)?;
    }
    let found = match manager.resolve_metadata_from_challenge(challenge.as_deref()).await {
        Err(error @ AuthError::AuthorizationServersUnavailable { .. }) => {
            bail!("{error}; one in an internal network must have a host name, and not only an address")
        }
        found => found?,
    };
    ensure!(
        found.source != AuthorizationMetadataSource::LegacyEndpointFallback,
        "the server publishes no OAuth metadata, so it needs no login, or takes a key in `headers`"
    );
    // Without PKCE, whoever sees the code could use it. Some servers have PKCE and do not say so, which the
    // operator can vouch for by naming the issuer.
    ensure!(
        found.metadata.code_challenge_methods_supported.is_some() || job.issuer.is_some(),
        "the authorization server does not say that it supports PKCE; if it does, set oauth.issuer"
    );
    manager.set_metadata(found.metadata.clone());
    Ok((manager, found.metadata))
}

/// Sends a request without a token, and returns the challenge with which the server refuses it.
async fn probe(endpoint: &Endpoint) -> Result<Option<String>> {
    let (headers, ping) = (HeaderMap::new(), request_text(PING, "{}").into());
    let sent = timeout(PROBE_TIMEOUT, endpoint.send(Method::POST, &headers, &ping)).await;
    let (response, _) = sent.context("the server did not answer")??;
    Ok(endpoint.challenge(&response).and_then(|challenge| challenge.header))
}

/// Returns the client's id, or `None` if the client must register itself.
fn choose_client_id<'a>(job: &'a LoginJob, metadata: &AuthorizationMetadata) -> Result<Option<&'a String>> {
    let takes_documents = has_feature(metadata, "client_id_metadata_document_supported");
    let id = job.client_id.as_ref().or(job.client_metadata_url.as_ref().filter(|_| takes_documents));
    if id.is_none() && metadata.registration_endpoint.is_none() {
        let other_way = if takes_documents { ", or set oauth.client_metadata_url" } else { "" };
        bail!(
            "the authorization server lets no client register itself; register one with it, and set the \
             entry's oauth.client_id{other_way}"
        );
    }
    Ok(id)
}

/// Returns the code and the state in the browser's redirect. An error in the redirect is shown only after it
/// is known to come from the right issuer.
fn check_redirect<'a>(
    sent: &HashMap<String, String>,
    received: &'a HashMap<String, String>,
    issuer: &str,
    metadata: &AuthorizationMetadata,
) -> Result<(&'a str, &'a str)> {
    let state = received.get("state").filter(|state| sent.get("state") == Some(*state));
    let state = state.context("the address from the browser does not belong to this login")?;
    match received.get("iss") {
        Some(other) => {
            ensure!(other == issuer, "the browser's answer has another issuer (`iss`) than {issuer}")
        }
        None => ensure!(
            !has_feature(metadata, "authorization_response_iss_parameter_supported"),
            "the browser's answer lacks the issuer (`iss`) that {issuer} always sends"
        ),
    }
    if let Some(error) = received.get("error") {
        let description = received.get("error_description").map_or(String::new(), |text| format!(": {text}"));
        bail!("the authorization server answered {error}{description}");
    }
    Ok((received.get("code").context("the browser's answer has no code")?, state))
}

fn has_feature(metadata: &AuthorizationMetadata, name: &str) -> bool {
    metadata.additional_fields.get(name) == Some(&Value::Bool(true))
}

fn query_of(url: &str) -> Result<HashMap<String, String>> {
    Ok(Url::parse(url)?.query_pairs().into_owned().collect())
}
