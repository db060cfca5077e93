//! Implements the RPCs of `McpService` that log a caller in to a remote server, and out again.

use futures_util::{StreamExt, stream};
use sandboxd_proto::v1::login_mcp_server_request::Part;
use sandboxd_proto::v1::*;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Streaming};

use super::first_message::first_message;
use super::status::to_status;
use super::{Api, Reply, Stream};
use sandboxd_mcp::{LoginRequest, LoginState, LoginStep};
use sandboxd_model::Error;

pub fn login_state(state: LoginState) -> McpLoginState {
    match state {
        LoginState::NotAsked => McpLoginState::Unspecified,
        LoginState::Required => McpLoginState::Required,
        LoginState::LoggedIn => McpLoginState::LoggedIn,
        LoginState::NeedsScopes => McpLoginState::NeedsScopes,
    }
}

fn response(
    LoginStep { authorization_url, issuer, scopes, new_scopes }: LoginStep,
) -> LoginMcpServerResponse {
    let (scopes, new_scopes) = (Vec::from_iter(scopes), Vec::from_iter(new_scopes));
    LoginMcpServerResponse { authorization_url, issuer, scopes, new_scopes }
}

fn out_of_order() -> Error {
    Error::invalid("part", "send `start` once and first, then `redirect_url`")
}

impl Api {
    pub(super) async fn log_in(
        &self,
        request: Request<Streaming<LoginMcpServerRequest>>,
    ) -> Reply<Stream<LoginMcpServerResponse>> {
        self.handle(request, |context, mut requests| async move {
            let Some(Part::Start(start)) = first_message(&mut requests).await?.and_then(|first| first.part)
            else {
                return Err(out_of_order().into());
            };
            let McpLoginStart { server, subject, redirect_uri, scopes, accept_issuer } = start;
            let redirect = async move {
                match requests.message().await {
                    Ok(Some(LoginMcpServerRequest { part: Some(Part::RedirectUrl(url)) })) => Ok(url),
                    _ => Err(out_of_order()),
                }
            };
            let (request, (sender, steps)) =
                (LoginRequest { redirect_uri, scopes, accept_issuer }, mpsc::channel(1));
            // The login has a task of its own, so that its end is audited even if the caller leaves.
            let login =
                tokio::spawn(self.gate.log_in(&context, (server, subject), request, sender, redirect).await?);
            let last = stream::once(login)
                .map(|outcome| outcome.unwrap_or_else(|panic| Err(anyhow::Error::from(panic).into())));
            let steps = ReceiverStream::new(steps).map(Ok).chain(last);
            Ok(Response::new(steps.map(|step| step.map(response).map_err(to_status)).boxed()))
        })
        .await
    }

    pub(super) async fn log_out(
        &self,
        request: Request<LogoutMcpServerRequest>,
    ) -> Reply<LogoutMcpServerResponse> {
        self.handle(request, |context, LogoutMcpServerRequest { server, subject }| async move {
            let was_logged_in = self.gate.log_out(&context, server, subject).await?;
            Ok(Response::new(LogoutMcpServerResponse { was_logged_in }))
        })
        .await
    }
}
