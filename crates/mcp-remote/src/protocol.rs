//! What passes between the daemon and a helper. Every message is one line of JSON.
//!
//! A helper has three sockets. On the control socket it first says whether it is confined, and then asks
//! [`Question`]s. Its stdin carries the descriptors that the daemon passes to it. The data socket carries a
//! session's JSON-RPC messages in both directions, and the helper's [`Event`]s.
//!
//! The daemon trusts a helper no more than the server that it talks to. No type that can hold a credential
//! implements `Debug`.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use sandboxd_parsers::jsonrpc::Id;

/// The first byte of a line that is an [`Event`]. A JSON-RPC message starts with `{`.
pub const EVENT_MARK: char = '!';

pub fn to_line(message: &impl Serialize) -> String {
    serde_json::to_string(message).unwrap_or_default() + "\n"
}

/// A message from the daemon on the control socket.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The first message.
    Start(Box<Job>),
    /// The reply to the question with this number. If `has_socket` is set, a descriptor has been passed.
    Reply { number: u64, reply: Result<Value, Failure>, has_socket: bool },
    /// Ends the session with the server, and then the helper.
    Stop,
}

#[derive(Serialize, Deserialize)]
pub enum Job {
    Relay { endpoint: EndpointSettings, session: RemoteSession },
    Login(LoginJob),
    Refresh(RefreshJob),
}

#[derive(Serialize, Deserialize)]
pub struct EndpointSettings {
    pub url: String,
    /// Whether a redirect to another path of the same origin may be followed.
    pub follows_redirects: bool,
}

/// What `initialize` has agreed on. Both fields are absent in the stateless revision.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RemoteSession {
    /// The server's `Mcp-Session-Id`, if it gave one.
    pub id: Option<String>,
    pub revision: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct LoginJob {
    pub endpoint: EndpointSettings,
    /// The last `WWW-Authenticate` header that the server sent in a session.
    pub challenge: Option<String>,
    pub redirect_uri: String,
    pub client_id: Option<String>,
    pub client_metadata_url: Option<String>,
    pub issuer: Option<String>,
    /// The scopes to start from, instead of those that the server suggests.
    pub base_scopes: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
pub struct RefreshJob {
    pub client: OAuthClient,
    pub refresh_token: String,
}

/// How sandboxd gets tokens from one authorization server.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct OAuthClient {
    pub token_endpoint: String,
    /// The value of the `resource` parameter.
    pub resource: String,
    pub id: String,
    pub secret: Option<String>,
    /// Whether the secret is sent in the request's body, and not with Basic authentication.
    pub posts_secret: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Tokens {
    pub access_token: String,
    pub refresh_token: Option<String>,
    pub lifetime_seconds: Option<u64>,
    /// The granted scopes, if the authorization server has listed them.
    pub scopes: Option<Vec<String>>,
}

/// A message from a helper on the control socket. It is sent as a pair of a number and the question.
#[derive(Serialize, Deserialize)]
pub enum Question {
    /// The reply comes with a socket. `host` is written as in a URL.
    Connect {
        host: String,
        port: u16,
        has_tls: bool,
    },
    /// The reply is a list of [`TrustedRoot`].
    TrustedRoots,
    /// The reply is the [`Credentials`] for one request to the server.
    Credentials,
    /// The server has refused a request's credentials. The reply is a failure, unless a retry may succeed.
    Challenged(Challenge),
    /// A login has found this authorization server. The reply is [`LoginTerms`], if the login may use it.
    AcceptIssuer {
        issuer: String,
        token_endpoint: String,
    },
    /// A person must visit this page. The reply is the URL to which it has sent the browser.
    Authorize {
        url: String,
        scopes: Vec<String>,
    },
    LoggedIn(Result<(OAuthClient, Tokens), String>),
    Refreshed(Result<Tokens, RefreshError>),
}

/// The subject, the public key and the name constraints of a root certificate, each in Base64.
#[derive(Serialize, Deserialize)]
pub struct TrustedRoot(pub String, pub String, pub Option<String>);

#[derive(Serialize, Deserialize)]
pub struct Credentials {
    /// The entry's `headers`.
    pub headers: Vec<(String, String)>,
    pub access_token: Option<String>,
}

/// A 401 response, or a 403 response with the error `insufficient_scope`.
#[derive(Serialize, Deserialize)]
pub struct Challenge {
    /// The response's `WWW-Authenticate` header for the Bearer scheme.
    pub header: Option<String>,
    /// The scopes that the server asks for. It is `None` for a 401 response.
    pub missing_scopes: Option<Vec<String>>,
    /// The token that the request had.
    pub access_token: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct LoginTerms {
    /// The secret of the entry's `client_id`.
    pub client_secret: Option<String>,
    /// The scopes to request besides the base scopes.
    pub extra_scopes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct RefreshError {
    pub why: String,
    /// Whether the authorization server has rejected the refresh token or the client for good.
    pub is_final: bool,
}

/// A line on the data socket that is not a JSON-RPC message.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The request with this id gets no answer from the server.
    Failed(Id, Failure),
    Initialized(RemoteSession),
    Log(String),
    /// The last line of a helper that has not crashed.
    Ended {
        was_session_lost: bool,
    },
}

/// Why a request has no answer. In every case but `Lost`, the server has not carried it out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Failure {
    LoginRequired,
    /// The server wants these scopes. The list is empty if it has not said which.
    ScopeRequired(Vec<String>),
    /// The server no longer knows the session.
    SessionLost,
    /// The request could not be sent, or the server has refused it.
    NotRun(String),
    /// The request's outcome is unknown.
    Lost(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::LoginRequired => "the server needs a login",
            Self::ScopeRequired(_) => "the server needs more scopes",
            Self::SessionLost => "the server has ended the session",
            Self::NotRun(why) | Self::Lost(why) => why,
        })
    }
}

impl std::error::Error for Failure {}
