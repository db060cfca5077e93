//! Approves one of the caller's own requests, for which the daemon needs the caller's login password.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};

use anyhow::{Context, Result, ensure};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::termios::{LocalModes, OptionalActions, SpecialCodeIndex, tcgetattr, tcsetattr};
use sandboxd_model::{Escaped, clip};
use sandboxd_proto::v1;

use super::format::describe;
use crate::cli::client::Client;
use crate::cli::interrupts::Interrupts;
use crate::cli::{print_line, table};

/// Shows the caller's own request on the terminal, and approves it with the password that is typed there.
pub async fn approve(request: v1::DecideApprovalRequest) -> Result<()> {
    let mut daemon = Client::connect_to_root().await?.approvals();
    // The request is read again, so that what the user sees comes from the daemon that gets the password.
    let get = v1::GetApprovalRequest { approval_id: request.approval_id.clone() };
    let approval = daemon.get_approval(get).await?.into_inner().approval.unwrap_or_default();
    let mut terminal = File::options().read(true).write(true).open("/dev/tty").context(
        "approving your own request needs your password, so run this command in a terminal; open /dev/tty",
    )?;
    // This keeps the user's other processes from attaching to this one and reading its memory.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    writeln!(terminal, "{}\n", describe(&approval))?;
    // The prompt repeats the action, because a long request can scroll it off the screen.
    let v1::Approval { action, target, requester, requester_login, .. } = &approval;
    let user = table::caller_name(requester, requester_login);
    let prompt = format!("To approve {action} \"{}\", type the password of {user}: ", clip(target, 60));

    let mut interrupts = Interrupts::catch()?;
    let password = read_password(&mut terminal, &prompt, &mut interrupts).await?;
    let request = v1::DecideApprovalRequest { password: password.into(), ..request };
    interrupts.wait_for(async { Ok(daemon.decide_approval(request).await?) }).await?;
    Ok(print_line(format_args!("Approved {}. The request can now be made once.", Escaped(&approval.id)))?)
}

/// Reads one line from the terminal without echoing it. The terminal's settings are restored even if a signal
/// interrupts the prompt.
async fn read_password(terminal: &mut File, prompt: &str, interrupts: &mut Interrupts) -> Result<Vec<u8>> {
    let original = tcgetattr(&*terminal)?;
    let mut hidden = original.clone();
    hidden.local_modes.remove(LocalModes::ECHO | LocalModes::ECHONL);
    // The suspend and quit keys are turned off, because they would leave the echo in the wrong state.
    for key in [SpecialCodeIndex::VSUSP, SpecialCodeIndex::VQUIT] {
        hidden.special_codes[key] = libc::_POSIX_VDISABLE;
    }
    let (mut prompted, prompt) = (terminal.try_clone()?, Escaped(prompt).to_string());
    // `Flush` discards whatever was typed before the request was shown.
    tcsetattr(&*terminal, OptionalActions::Flush, &hidden)?;
    let read_line = tokio::task::spawn_blocking(move || {
        let mut line = Vec::new();
        prompted.write_all(prompt.as_bytes())?;
        BufReader::new(prompted).read_until(b'\n', &mut line).map(|_| line)
    });
    let line = tokio::select! {
        line = read_line => line,
        _ = interrupts.next() => Ok(Ok(Vec::new())),
    };
    tcsetattr(&*terminal, OptionalActions::Flush, &original)?;
    writeln!(terminal)?;
    let mut password = line??;
    ensure!(
        password.pop() == Some(b'\n') && !password.is_empty(),
        "no password was typed, so nothing was approved"
    );
    Ok(password)
}
