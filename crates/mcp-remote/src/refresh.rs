//! Exchanges a refresh token for new tokens. It repeats no discovery, so the token goes only to the endpoint
//! that issued it, whatever the server has named since.

use oauth2::basic::BasicClient;
use oauth2::basic::BasicErrorResponseType::{InvalidClient, InvalidGrant, UnauthorizedClient};
use oauth2::{AuthType, ClientId, ClientSecret, RefreshToken, RequestTokenError, TokenResponse, TokenUrl};

use super::client::{Client, root_cause};
use super::protocol::{OAuthClient, RefreshError, RefreshJob, Tokens};

pub async fn run(
    http: Client,
    RefreshJob { client, refresh_token }: RefreshJob,
) -> Result<Tokens, RefreshError> {
    let OAuthClient { token_endpoint, resource, id, secret, posts_secret } = client;
    let endpoint = TokenUrl::new(token_endpoint);
    let endpoint = endpoint.map_err(|error| RefreshError { why: error.to_string(), is_final: true })?;
    let mut client = BasicClient::new(ClientId::new(id))
        .set_token_uri(endpoint)
        .set_auth_type(if posts_secret { AuthType::RequestBody } else { AuthType::BasicAuth });
    if let Some(secret) = secret {
        client = client.set_client_secret(ClientSecret::new(secret));
    }
    let (token, fetch) = (RefreshToken::new(refresh_token), |request| http.fetch(request));
    match client
        .exchange_refresh_token(&token)
        .add_extra_param("resource", resource)
        .request_async(&fetch)
        .await
    {
        Ok(response) => Ok(to_tokens(&response)),
        Err(RequestTokenError::ServerResponse(refusal)) => Err(RefreshError {
            why: format!("the authorization server answered {refusal}"),
            is_final: matches!(refusal.error(), InvalidGrant | InvalidClient | UnauthorizedClient),
        }),
        // The parser's error is left out, because it may quote a token.
        Err(RequestTokenError::Parse(..)) => Err(RefreshError {
            why: "the authorization server's answer is not valid".into(),
            is_final: false,
        }),
        Err(error) => Err(RefreshError { why: root_cause(&error), is_final: false }),
    }
}

pub fn to_tokens(response: &impl TokenResponse) -> Tokens {
    Tokens {
        access_token: response.access_token().secret().clone(),
        refresh_token: response.refresh_token().map(|token| token.secret().clone()),
        lifetime_seconds: response.expires_in().map(|lifetime| lifetime.as_secs()),
        scopes: response.scopes().map(|scopes| scopes.iter().map(|scope| scope.to_string()).collect()),
    }
}
