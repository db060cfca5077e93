//! `sandboxd approvals`: lists, watches, approves and denies the requests that the policy holds for approval.
//!
//! The doc comments on the clap variants and fields are the `--help` text.

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use sandboxd_proto::v1::{self, ApprovalState};
use serde_json::json;

use super::client::Client;
use super::requests::all_pages;
use super::{json, print_line, table};
use sandboxd_model::Escaped;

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
    },
    /// Print pending approvals, then keep printing as any is created, decided or used
    Watch {
        /// Print one JSON object per line
        #[arg(long)]
        json: bool,
    },
    /// Approve a request, which allows it to be made once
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
        ApprovalsCommand::Show { id } => {
            let response =
                client.approvals().get_approval(v1::GetApprovalRequest { approval_id: id }).await?;
            show(&response.into_inner().approval.unwrap_or_default())?;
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
    };
    show(&client.approvals().decide_approval(request).await?.into_inner().approval.unwrap_or_default())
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

fn show(approval: &v1::Approval) -> Result<()> {
    for (name, value) in to_json(approval).as_object().into_iter().flatten() {
        if let Some(text) = value.as_str().filter(|text| !text.is_empty()) {
            print_line(format_args!("{name:12}  {}", Escaped(text)))?;
        }
    }
    Ok(())
}
