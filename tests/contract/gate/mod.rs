//! Tests of the gate, which every request passes through.
//!
//! - Idempotency keys: `keys`, `stdin_keys`, `kept_output`, `crashes`, `tools` and `run_command`.
//! - Identity: `remote` and `tenants`.
//! - Policy and limits: `policy`, `approvals`, `limits` and `reload`.
//! - Records and the disk that holds them: `audit`, `lost_records`, `full_disk` and `disk_space`.
//!
//! This file has the users and the helpers that those modules share.

mod approvals;
mod audit;
mod crashes;
mod disk_space;
mod full_disk;
mod kept_output;
mod keys;
mod limits;
mod lost_records;
mod policy;
mod reload;
mod remote;
mod run_command;
mod stdin_keys;
mod tenants;
mod tools;

use std::fs;

use sandboxd_tests::mcp::McpKit;
use sandboxd_tests::*;
use serde_json::Value;
use tonic::{Code, Status};

use crate::mcp::{cli, status_and_output};

const ALICE: u32 = 1001;
const BOB: u32 = 1002;
const CAROL: u32 = 1003;
/// The config that puts Alice and Bob in the tenant `acme`, and leaves Carol in a tenant of her own. Bob and
/// Carol may decide approvals and read the audit log.
const USERS: &str = "users.1001.tenant = 'acme'\nusers.1002 = { tenant = 'acme', scopes = ['approve', 'audit'] }\n\
                     users.1003.scopes = ['approve', 'audit']\n";
const EXAMPLE_POLICY: &str = include_str!("../../../deploy/policy.cedar");
const ALLOW_ALL: &str = "permit(principal, action, resource);\n";

/// Installs `payments.py` and returns its config table, `[mcp.payments]`, with `keys` added.
fn payments_config(kit: &McpKit, keys: &str) -> String {
    let program = kit.path("payments.py");
    fs::write(&program, include_str!("payments.py")).unwrap();
    let classes = "count = 'read_only', crash = 'read_only', fragile_read = 'read_only', fragile_put = 'idempotent_write'";
    kit.config_entry(
        "payments",
        "",
        &format!("command = ['python3', '-B', {program:?}]\ncallers = ['*']\nside_effects = {{ {classes} }}\n{keys}"),
    )
}

/// Writes a policy file with these rules, and returns the config line that selects it.
fn policy_config(kit: &McpKit, rules: &str) -> String {
    fs::write(kit.path("policy.cedar"), rules).unwrap();
    format!("policy.file = {:?}\n", kit.path("policy.cedar"))
}

fn request_with_key(key: &str) -> CallToolRequest {
    CallToolRequest { idempotency_key: key.into(), ..Default::default() }
}

/// Asserts that a request was refused because it needs an approval, and returns the id of that approval.
#[track_caller]
fn assert_needs_approval<T>(outcome: Result<T, Status>) -> String {
    error_detail(&assert_refused(outcome, Code::FailedPrecondition, "APPROVAL_REQUIRED"), "approval_id")
}

async fn decide(client: &Client, id: &str, state: ApprovalState) -> Result<Approval, Status> {
    let request = DecideApprovalRequest {
        approval_id: id.into(),
        state: state.into(),
        comment: "seen".into(),
        ..Default::default()
    };
    Ok(client.approvals().decide_approval(request).await?.into_inner().approval.unwrap())
}

/// Returns the `outcome` field of each audit record.
fn outcomes(records: &[Value]) -> Vec<&str> {
    records.iter().map(|record| record["outcome"].as_str().unwrap()).collect()
}

/// Asserts that the hash chain of the audit log is intact.
#[track_caller]
fn assert_audit_chain_intact(daemon: &Daemon) {
    let (status, text) = cli(daemon, &["audit", "verify"]);
    assert!(status == 0 && text.contains("holds"), "{text}");
}
