//! Checks a local user's login password with `unix_chkpwd`, the helper program of Linux-PAM's `pam_unix`.
//!
//! The helper knows every hash format of the host, so the daemon neither links to PAM nor reads a hash. It
//! reads the password from its stdin, and its exit status is one of PAM's return codes.

use std::io::{self, Write};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::process::Command;

/// The length of the longest password that the helper reads, which is PAM's `PAM_MAX_RESP_SIZE`.
pub const MAX_BYTES: usize = 512;

const HELPER: &str = "/sbin/unix_chkpwd";
const TIMEOUT: Duration = Duration::from_secs(30);

const PAM_SUCCESS: i32 = 0;
const PAM_AUTH_ERR: i32 = 7;
const PAM_AUTHINFO_UNAVAIL: i32 = 9;
const PAM_NEW_AUTHTOK_REQD: i32 = 12;
const PAM_ACCT_EXPIRED: i32 = 13;
const PAM_AUTHTOK_ERR: i32 = 20;
const PAM_AUTHTOK_EXPIRED: i32 = 27;

pub enum Verdict {
    Correct,
    /// The password does not match. No password matches an account whose password is empty or locked.
    Wrong,
    /// The password matches, but it has expired or the account has.
    Expired,
}

/// Checks the password of the user `login`. It must contain no NUL, and have at most [`MAX_BYTES`] bytes.
pub async fn check(login: &str, password: &[u8]) -> Result<Verdict> {
    // With `nonull`, the helper refuses an account whose password is empty.
    match run_helper(login, "nonull", &[password, b"\0"].concat()).await? {
        PAM_SUCCESS => {}
        PAM_AUTH_ERR => return Ok(Verdict::Wrong),
        code => return Err(helper_error(login, code)),
    }
    match run_helper(login, "chkexpiry", b"").await? {
        // `PAM_AUTHTOK_ERR` only means that the password is too new to be changed again.
        PAM_SUCCESS | PAM_AUTHTOK_ERR => Ok(Verdict::Correct),
        PAM_NEW_AUTHTOK_REQD | PAM_ACCT_EXPIRED | PAM_AUTHTOK_EXPIRED => Ok(Verdict::Expired),
        code => Err(helper_error(login, code)),
    }
}

fn helper_error(login: &str, code: i32) -> anyhow::Error {
    match code {
        PAM_AUTHINFO_UNAVAIL => anyhow!("{login} has no entry in this host's shadow file"),
        _ => anyhow!("{HELPER} exited with status {code}"),
    }
}

/// Runs the helper with `input` on its stdin, and returns its exit status.
async fn run_helper(login: &str, mode: &str, input: &[u8]) -> Result<i32> {
    // The input is smaller than a pipe's buffer, so this write does not block.
    let (stdin, mut writer) = io::pipe()?;
    writer.write_all(input)?;
    drop(writer);
    let mut command = Command::new(HELPER);
    command.args([login, mode]).env_clear().current_dir("/").kill_on_drop(true);
    let exit = command.stdin(stdin).stdout(Stdio::null()).stderr(Stdio::null()).status();
    let status = tokio::time::timeout(TIMEOUT, exit)
        .await
        .map_err(|_| anyhow!("{HELPER} did not answer in {} s", TIMEOUT.as_secs()))?
        .with_context(|| format!("run {HELPER}, which is part of Linux-PAM"))?;
    status.code().with_context(|| format!("{HELPER} ended with {status}"))
}
