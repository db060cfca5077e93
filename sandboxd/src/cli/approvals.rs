//! `sandboxd approvals`: lists, watches, approves and denies the requests that the policy holds for approval.
//!
//! The doc comments on the clap variants and fields are the `--help` text.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, Subcommand};
use hyper_util::rt::TokioIo;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::termios::{LocalModes, OptionalActions, SpecialCodeIndex, tcgetattr, tcsetattr};
use sandboxd_proto::v1::approval_service_client::ApprovalServiceClient;
use sandboxd_proto::v1::{self, ApprovalState};
use serde_json::json;
use tokio::net::UnixStream;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};

use super::client::Client;
use super::environment::{self, HeaderInterceptor};
use super::interrupts::Interrupts;
use super::requests::all_pages;
use super::{json, print_line, table};
use sandboxd_config::DEFAULT_SOCKET;
use sandboxd_model::{Escaped, clip};

/// How many characters of a request's JSON a table shows.
const MAX_REQUEST_CHARS: usize = 60;

#[derive(Subcommand)]
pub enum ApprovalsCommand {
    /// List pending approvals
    Ls {
        /// Also list approvals that have been decided, used or have expired
        #[arg(short, long)]
        all: bool,
        /// Print only the approval ids
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
        /// Print one JSON object per line
        #[arg(long)]
        json: bool,
    },
    /// Print one approval, including its full request
    Show {
        /// The approval's id
        id: String,
        /// Print the approval as one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print pending approvals, then keep printing as any is created, decided or used
    Watch {
        /// Print one JSON object per line
        #[arg(long)]
        json: bool,
    },
    /// Approve a request, which allows it to be made once
    ///
    /// To approve your own request you need the scope `approve_own`. The command then shows the request, and
    /// asks for your login password on the terminal.
    Approve(Decision),
    /// Deny a request, which is then refused until the approval expires
    Deny(Decision),
}

#[derive(Args)]
pub struct Decision {
    /// The approval's id
    id: String,
    /// A comment for the requester
    #[arg(short = 'm', long, value_name = "TEXT")]
    comment: Option<String>,
}

pub async fn dispatch(client: &Client, command: Option<ApprovalsCommand>) -> Result<()> {
    match command.unwrap_or(ApprovalsCommand::Ls { all: false, quiet: false, json: false }) {
        ApprovalsCommand::Ls { all, quiet, json } => {
            let approvals = list(client, all).await?;
            match (quiet, json) {
                (true, _) => approvals.iter().try_for_each(|approval| print_line(&approval.id))?,
                (_, true) => approvals.iter().try_for_each(|approval| print_line(to_json(approval)))?,
                _ => table::print(
                    ["APPROVAL", "STATE", "REQUESTER", "ACTION", "TARGET", "REASON", "REQUEST"],
                    approvals.iter().map(table_row),
                )?,
            }
        }
        ApprovalsCommand::Show { id, json } => {
            let response =
                client.approvals().get_approval(v1::GetApprovalRequest { approval_id: id }).await?;
            let approval = response.into_inner().approval.unwrap_or_default();
            if json { print_line(to_json(&approval))? } else { show(&approval)? }
        }
        ApprovalsCommand::Watch { json } => {
            let mut changes =
                client.approvals().watch_approvals(v1::WatchApprovalsRequest {}).await?.into_inner();
            while let Some(approval) = changes.message().await?.and_then(|change| change.approval) {
                if json {
                    print_line(to_json(&approval))?
                } else {
                    print_line(Escaped(&table_row(&approval).join("  ")))?
                }
            }
            bail!("the daemon has ended the watch");
        }
        ApprovalsCommand::Approve(decision) => decide(client, decision, ApprovalState::Approved).await?,
        ApprovalsCommand::Deny(decision) => decide(client, decision, ApprovalState::Denied).await?,
    }
    Ok(())
}

async fn list(client: &Client, show_all: bool) -> Result<Vec<v1::Approval>> {
    all_pages(async |page_token| {
        let request = v1::ListApprovalsRequest { page_size: 0, page_token, show_all };
        let page = client.approvals().list_approvals(request).await?.into_inner();
        Ok((page.approvals, page.next_page_token))
    })
    .await
}

async fn decide(client: &Client, Decision { id, comment }: Decision, state: ApprovalState) -> Result<()> {
    let request = v1::DecideApprovalRequest {
        approval_id: id,
        state: state.into(),
        comment: comment.unwrap_or_default(),
        ..Default::default()
    };
    let get = v1::GetApprovalRequest { approval_id: request.approval_id.clone() };
    if state == ApprovalState::Approved
        && client.approvals().get_approval(get).await?.get_ref().needs_password
    {
        return approve_own(request).await;
    }
    show(&client.approvals().decide_approval(request).await?.into_inner().approval.unwrap_or_default())
}

/// Shows the caller's own request on the terminal, and approves it with the password that is typed there.
async fn approve_own(request: v1::DecideApprovalRequest) -> Result<()> {
    let mut daemon = connect_to_root().await?;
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

/// Returns a client whose every connection goes to a Unix socket that root serves. Any program can set
/// `SANDBOXD_ADDRESS` to a socket of its own, and must not receive a password there.
async fn connect_to_root() -> Result<ApprovalServiceClient<InterceptedService<Channel, HeaderInterceptor>>> {
    let address = environment::variable("SANDBOXD_ADDRESS").unwrap_or(DEFAULT_SOCKET.into());
    ensure!(
        !address.starts_with("https://"),
        "{address} asks for your password, which is never sent remotely"
    );
    let path =
        address.strip_prefix("unix://").or(address.strip_prefix("unix:")).unwrap_or(&address).to_owned();
    let connector = tower::service_fn(move |_| {
        let path = path.clone();
        async move {
            let stream = UnixStream::connect(&path).await?;
            let uid = stream.peer_cred()?.uid();
            ensure!(
                uid == 0,
                "{path} is served by uid {uid} and not by root, so it must not get your password"
            );
            Ok(TokioIo::new(stream))
        }
    });
    let connected = Endpoint::from_static("http://localhost").connect_with_connector(connector).await;
    let channel = connected.map_err(|error| anyhow!("{}", anyhow::Error::from(error).root_cause()))?;
    Ok(ApprovalServiceClient::with_interceptor(channel, HeaderInterceptor { is_remote: false }))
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

fn state_name(approval: &v1::Approval) -> String {
    json::enum_name(approval.state().as_str_name(), "APPROVAL_STATE_")
}

fn table_row(approval: &v1::Approval) -> [String; 7] {
    let v1::Approval { id, requester, action, target, reason, request_json, .. } = approval.clone();
    let truncated = request_json
        .char_indices()
        .nth(MAX_REQUEST_CHARS)
        .map(|(end, _)| format!("{}…", &request_json[..end]));
    let requester = table::caller_name(&requester, &approval.requester_login);
    [id, state_name(approval), requester, action, target, reason, truncated.unwrap_or(request_json)]
}

/// Converts an approval to JSON. The request is included as a string and is not parsed, so that none of its
/// numbers is rounded.
fn to_json(approval: &v1::Approval) -> serde_json::Value {
    json!({
        "id": approval.id,
        "state": state_name(approval),
        "requester": approval.requester,
        "requester_login": approval.requester_login,
        "tenant": approval.tenant,
        "action": approval.action,
        "target": approval.target,
        "run_id": approval.run_id,
        "reason": approval.reason,
        "create_time": json::time(approval.create_time),
        "expire_time": json::time(approval.expire_time),
        "decider": approval.decider,
        "decider_login": approval.decider_login,
        "comment": approval.comment,
        "request_json": approval.request_json,
    })
}

/// Formats an approval with one line for each field that is not empty.
fn describe(approval: &v1::Approval) -> String {
    let fields = to_json(approval);
    let lines = fields.as_object().into_iter().flatten().filter_map(|(name, value)| {
        value.as_str().filter(|text| !text.is_empty()).map(|text| format!("{name:12}  {}", Escaped(text)))
    });
    Vec::from_iter(lines).join("\n")
}

fn show(approval: &v1::Approval) -> Result<()> {
    Ok(print_line(describe(approval))?)
}
