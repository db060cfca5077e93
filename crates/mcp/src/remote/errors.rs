//! Words the failure of a request to a remote server. The model reads these messages, and so does a person
//! who looks in a client's log to see why it could not connect.

use super::access::Access;
use super::tokens::valid_scopes;
use crate::launch::Launch;
use crate::server::WaitResult;
use sandboxd_mcp_remote::protocol::Failure;
use sandboxd_model::{Error, Reason, clip};

const LOST_SESSION_KEY: &str = "remote_session_lost";

/// Whether `error` says that a remote server no longer knows its session.
pub fn is_lost_session(error: &Error) -> bool {
    error.metadata.iter().any(|(key, _)| *key == LOST_SESSION_KEY)
}

/// Returns the command with which a person logs the launch's caller and subject in.
pub fn login_command(Launch { name, subject, .. }: &Launch) -> String {
    let name = if name.starts_with('-') { format!("-- {name}") } else { name.clone() };
    match subject.is_empty() {
        true => format!("sandboxd mcp login {name}"),
        false => format!("sandboxd mcp login --subject='{}' {name}", subject.replace('\'', r"'\''")),
    }
}

impl Access {
    /// Returns how the wait for a failed request ends.
    pub fn explain(&self, failure: Failure) -> WaitResult {
        let (name, command) = (&self.launch.name, login_command(&self.launch));
        let error = match failure {
            Failure::Lost(why) => return WaitResult::Lost(self.quote(&why)),
            Failure::NotRun(why) => {
                let problem = format!("server {name} did not carry out the request: {}", self.quote(&why));
                Error::new(Reason::ServerFailed, problem)
            }
            Failure::SessionLost => {
                let problem =
                    format!("server {name} has ended the session, and did not carry out the request");
                Error::new(Reason::StateLost, problem).with(LOST_SESSION_KEY, "true")
            }
            Failure::LoginRequired => {
                let problem = format!(
                    "Server {name} is waiting for a login, and did not carry out the request. Ask the user \
                     to run `{command}` in a terminal, and then repeat the request. If the client could not \
                     connect to the server, reconnect it after the login."
                );
                Error::new(Reason::LoginRequired, problem).with("login_command", command)
            }
            Failure::ScopeRequired(scopes) => {
                let scopes = clip(&self.quote(&Vec::from_iter(valid_scopes(&scopes)).join(" ")), 300);
                let (needed, advice) = match scopes.is_empty() {
                    true => ("more scopes, which it has not named".into(), " with `--scope SCOPE` for each"),
                    false => (format!("the scopes \"{scopes}\""), ""),
                };
                let problem = format!(
                    "Server {name} is waiting for a person to approve {needed}, and did not carry out the \
                     request. Ask the user to run `{command}`{advice} in a terminal, and then repeat \
                     the request."
                );
                Error::new(Reason::ScopeRequired, problem)
                    .with("login_command", command)
                    .with("scopes", scopes)
            }
        };
        WaitResult::NotRun(error)
    }
}
