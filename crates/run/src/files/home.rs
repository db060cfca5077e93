//! Replaces a leading `~` in a path with the home folder of a user in the Run.
//!
//! The daemon does this before it evaluates the policy, so the policy, the audit log and the agent all get
//! the same absolute path. It needs only an ordinary read from the agent, so it works with an agent of any
//! version.

use std::sync::Arc;

use super::FileTarget;
use crate::lifecycle::Run;
use sandboxd_model::{Error, Reason, Result, clip, parse_absolute_path};

/// The part of `/etc/passwd` that is read. The agent has the same limit.
const MAX_PASSWD_BYTES: usize = 1 << 20;
/// The `HOME` that the agent gives to a uid that is not in `/etc/passwd`.
const UNLISTED_USER_HOME: &str = "/tmp";

impl Run {
    /// Returns `path` with a leading `~` or `~/` replaced by the `HOME` with which a command of `user` starts.
    /// Any other path is returned unchanged. `field` names the path in an error.
    pub async fn expand_home(self: &Arc<Self>, field: &str, path: String, user: &str) -> Result<String> {
        let Some(rest) = path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'))
        else {
            return Ok(path);
        };
        let user = self.identity(user.into()).user;
        let home = match self.spec.defaults.env.get("HOME") {
            Some(home) => home.clone(),
            None => find_home(&self.read_passwd(&user).await?, &user).into(),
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
        let target = FileTarget { run: self.clone(), path: "/etc/passwd".into(), user: user.into() };
        let mut download = target.read(0, Some(MAX_PASSWD_BYTES as u64)).await?;
        let mut passwd = Vec::new();
        // The length is checked here too, because the agent is not trusted to keep to the limit.
        while passwd.len() <= MAX_PASSWD_BYTES {
            match download.next().await {
                Ok(Some(data)) => passwd.extend_from_slice(&data),
                Ok(None) | Err(Error { reason: Reason::FileNotFound, .. }) => break,
                Err(error) => {
                    let message = format!("cannot find the home that `~` stands for: {}", error.message);
                    return Err(Error { message, ..error });
                }
            }
        }
        Ok(String::from_utf8_lossy(&passwd).into())
    }
}

/// Returns the home of `user`, which is `NAME`, `UID`, `NAME:GROUP` or `UID:GID`. It picks the same record of
/// `passwd` as `guest-agent/src/users.rs` does.
fn find_home<'a>(passwd: &'a str, user: &str) -> &'a str {
    let parse_id = |text: &str| text.parse::<u16>().ok();
    let wanted = user.split_once(':').map_or(user, |(name, _group)| name);
    let listed = passwd.lines().find_map(|line| {
        let [name, _, uid, gid, _, home] = line.split(':').take(6).collect::<Vec<_>>()[..] else {
            return None;
        };
        let (uid, _) = (parse_id(uid)?, parse_id(gid)?);
        parse_id(wanted).map_or(name == wanted, |wanted| wanted == uid).then_some(home)
    });
    listed.unwrap_or(UNLISTED_USER_HOME)
}
