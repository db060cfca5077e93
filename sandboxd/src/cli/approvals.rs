//! `sandboxd approvals`: lists, watches, approves and denies the requests that the policy holds for approval.
//!
//! The doc comments on the clap variants and fields are the `--help` text.

mod format;
mod self_approval;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use sandboxd_proto::v1::{self, ApprovalState};

use self::format::{describe, table_row, to_json};
use super::client::Client;
use super::requests::all_pages;
use super::{print_line, table};
use sandboxd_model::Escaped;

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
        return self_approval::approve(request).await;
    }
    show(&client.approvals().decide_approval(request).await?.into_inner().approval.unwrap_or_default())
}

fn show(approval: &v1::Approval) -> Result<()> {
    Ok(print_line(describe(approval))?)
}
