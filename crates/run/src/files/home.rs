//! Replaces a leading `~` in a path with the home folder of a user in the Run.
//!
//! The daemon does this before it evaluates the policy, so the policy, the audit log and the agent all get
//! the same absolute path. It needs only an ordinary read from the agent, so it works with an agent of any
//! version.

use std::sync::Arc;
use std::time::Duration;

use sandboxd_proto::passwd;
use tokio::time::timeout;

use super::FileTarget;
use crate::agent::agent_timed_out;
use crate::lifecycle::Run;
use sandboxd_model::{Error, Reason, Result, clip, parse_absolute_path, strip_home_prefix};

/// How long the whole read of `/etc/passwd` may take. An agent could otherwise send empty frames forever.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

impl Run {
    /// Returns `path` with a leading `~` or `~/` replaced by the `HOME` with which a command of `user` starts.
    /// Any other path is returned unchanged. `field` names the path in an error.
    pub async fn expand_home(self: &Arc<Self>, field: &str, path: String, user: &str) -> Result<String> {
        let Some(rest) = strip_home_prefix(&path) else {
            return Ok(path);
        };
        let user = self.identity(user.into()).user;
        let home = match self.spec.defaults.env.get("HOME") {
            Some(home) => home.clone(),
            None => {
                let text =
                    timeout(READ_TIMEOUT, self.read_passwd(&user)).await.map_err(|_| agent_timed_out())??;
                let name = user.split_once(':').map_or(&user[..], |(name, _group)| name);
                passwd::find(&text, name).map_or(passwd::UNLISTED_USER_HOME, |record| record.home).to_owned()
            }
        };
        // The error does not quote the home, because the policy has not let the caller read anything yet.
        let home = parse_absolute_path(&home).map_err(|_| {
            let problem = format!(
                "\"{}\" starts with `~`, but the home of the user {user:?} is not an absolute path \
                 without `..`; give the whole path",
                clip(&path, 200)
            );
            Error::for_field(Reason::BadPath, field, problem)
        })?;
        // A doubled slash is avoided here, because a rule on "/etc/*" would not match "//etc/hosts".
        let expanded = if rest.is_empty() { home } else { home.join(rest.trim_start_matches('/')) };
        Ok(expanded.to_string_lossy().into())
    }

    /// Reads the Run's `/etc/passwd` as `user`. The agent refuses the read if it does not know that user.
    async fn read_passwd(self: &Arc<Self>, user: &str) -> Result<String> {
        let target = FileTarget { user: user.into(), ..FileTarget::new(self.clone(), "/etc/passwd") };
        let mut download = target.read(0, Some(passwd::MAX_BYTES as u64)).await?;
        let mut bytes = Vec::new();
        // The length is checked here too, because the agent is not trusted to keep to the limit.
        while bytes.len() <= passwd::MAX_BYTES {
            match download.next().await {
                Ok(Some(data)) => bytes.extend_from_slice(&data),
                Ok(None) | Err(Error { reason: Reason::FileNotFound, .. }) => break,
                Err(error) => {
                    let message = format!("cannot find the home that `~` stands for: {}", error.message);
                    return Err(Error { message, ..error });
                }
            }
        }
        Ok(passwd::decode(&bytes))
    }
}
