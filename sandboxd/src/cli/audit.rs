//! `sandboxd audit`: prints the daemon's audit log, and verifies its hash chain.
//!
//! `audit verify PATH` reads the files directly and needs no daemon. The doc comments on the clap variants
//! and fields are the `--help` text.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Result;
use clap::{Args, Subcommand};
use sandboxd_proto::v1;

use super::client::Client;
use super::print_line;
use sandboxd_audit::{self as audit, Anchors, Record};
use sandboxd_model::units::parse_duration;
use sandboxd_model::{Digest, Escaped};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct AuditArgs {
    #[command(subcommand)]
    command: Option<AuditCommand>,
    /// Keep printing records as they are written
    #[arg(short, long)]
    follow: bool,
    /// Print the records as JSON Lines, byte for byte as they were hashed
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    filter: FilterFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Filters")]
struct FilterFlags {
    /// Show only the records of this tenant
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Show only the records of this caller: a login name, a uid such as uid:1000, or a remote caller such as
    /// acme/alice
    #[arg(long, value_name = "NAME")]
    caller: Option<String>,
    /// Show only the records of this Run or MCP session, even if it is gone. Give its id, a prefix of its id
    /// or the Run's name
    #[arg(long, value_name = "RUN")]
    run: Option<String>,
    /// Show only the records with this action, such as exec or call_tool
    #[arg(long, value_name = "NAME")]
    action: Option<String>,
    /// Show only the records with this outcome, such as refused
    #[arg(long, value_name = "NAME")]
    outcome: Option<String>,
    /// Show only the records with this step name, which callers set with SANDBOXD_STEP
    #[arg(long, value_name = "NAME")]
    step: Option<String>,
    /// Show only the records with this trace id
    #[arg(long, value_name = "ID")]
    trace: Option<String>,
    /// Show only the records from this time on. Give a duration before now, such as 10m, or a time in UTC,
    /// such as 2030-01-31T08:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Show only the records whose sequence number is higher than this
    #[arg(long, value_name = "SEQ")]
    after_seq: Option<i64>,
}

#[derive(Subcommand)]
enum AuditCommand {
    /// Check that no record was changed, removed or moved, and print the latest hash
    Verify {
        /// An audit log's folder, or a file with all of its records. With a path, no daemon is needed
        /// [default: the daemon's log]
        path: Option<PathBuf>,
        /// A record's hash that you saved earlier. The check fails unless the log contains that record
        #[arg(long, value_name = "HASH", value_parser = parse_hash)]
        head: Option<Digest>,
        /// If older records were archived, the hash of the last archived record
        #[arg(long, value_name = "HASH", value_parser = parse_hash)]
        after: Option<Digest>,
    },
}

pub async fn dispatch(AuditArgs { command, follow, json, filter }: AuditArgs) -> Result<()> {
    if let Some(AuditCommand::Verify { path, head, after }) = command {
        return verify(path, Anchors { head, after }).await;
    }
    let FilterFlags { tenant, caller, run, action, outcome, step, trace, since, after_seq } = filter;
    let [tenant, caller, run_id, action, outcome, step, trace_id] =
        [tenant, caller, run, action, outcome, step, trace].map(Option::unwrap_or_default);
    let (since_time, after_seq) = (since.map(Into::into), after_seq.unwrap_or(0));
    let request = v1::ReadAuditRequest {
        tenant,
        caller,
        run_id,
        action,
        outcome,
        step,
        trace_id,
        since_time,
        after_seq,
        follow,
    };
    let mut batches = Client::connect().await?.audit().read_audit(request).await?.into_inner();
    while let Some(batch) = batches.message().await? {
        for line in batch.records_json {
            if json {
                print_line(line)?
            } else {
                print_line(Escaped(&format_record(serde_json::from_str(&line)?, &batch.logins)))?
            }
        }
    }
    Ok(())
}

async fn verify(path: Option<PathBuf>, anchors: Anchors) -> Result<()> {
    let (records, head) = if let Some(path) = path {
        audit::verify(&path, anchors, None).map(|verified| (verified.records, verified.head.to_string()))?
    } else {
        let [head, after] =
            [anchors.head, anchors.after].map(|hash| hash.map(String::from).unwrap_or_default());
        let verified = Client::connect()
            .await?
            .audit()
            .verify_audit(v1::VerifyAuditRequest { head, after })
            .await?
            .into_inner();
        (verified.records as u64, verified.head)
    };
    Ok(print_line(format_args!("The chain of {records} records holds. Its head is {head}"))?)
}

/// Formats a record as one line. `logins` maps callers to their login names.
///
/// Values that a caller could have chosen are quoted, so that they cannot be mistaken for other fields.
fn format_record(Record { seq, time, entry, .. }: Record, logins: &BTreeMap<String, String>) -> String {
    let caller = logins.get(&entry.caller).cloned().unwrap_or(entry.caller);
    let caller = if caller.contains(' ') { format!("{caller:?}") } else { caller };
    let mut parts = vec![
        seq.to_string(),
        time,
        if caller.is_empty() { "-".into() } else { caller },
        entry.action,
        entry.outcome,
    ];
    let fields = [
        ("target", entry.target),
        ("run", entry.run),
        ("session", entry.session),
        ("id", entry.id),
        ("step", entry.step),
    ];
    parts.extend(
        fields
            .into_iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(name, text)| format!("{name}={text:?}")),
    );
    parts.extend(entry.detail.into_iter().map(|(name, value)| format!("{name}={value}")));
    parts.join(" ")
}

fn parse_time(text: &str) -> Result<SystemTime, String> {
    let ago = parse_duration(text).ok().and_then(|ago| SystemTime::now().checked_sub(ago));
    let absolute = || {
        [text, &format!("{text}T00:00:00Z")]
            .into_iter()
            .find_map(|text| humantime::parse_rfc3339_weak(text).ok())
    };
    ago.or_else(absolute).ok_or("write one such as 10m, 2030-01-31 or 2030-01-31T08:00:00Z".into())
}

fn parse_hash(text: &str) -> Result<Digest, &'static str> {
    text.trim().to_ascii_lowercase().try_into()
}
