//! Implements `AuditService`, which reads and verifies the audit log, by calling the gate.

use futures_util::{StreamExt, TryStreamExt, stream};
use sandboxd_proto::v1::audit_service_server::AuditService;
use sandboxd_proto::v1::*;
use tonic::{Request, Response};

use super::middleware::rpc_actions;
use super::status::RpcError;
use super::{Api, Reply, Stream, from_wire, to_wire};
use sandboxd_audit::Anchors;
use sandboxd_gate::{AuditStream, login_name};
use sandboxd_model::{AUDIT_ACTIONS, AUDIT_OUTCOMES, AuditEntry, Digest, Error, Result, clip, closest_name};

fn hash(field: &str, text: String) -> Result<Option<Digest>> {
    (!text.is_empty()).then(|| text.try_into().map_err(|problem| Error::invalid(field, problem))).transpose()
}

/// Fails unless the filter `field` is empty or one of the `known` values. A mistyped filter would match no
/// record, which looks as if nothing had happened. `choices` describes the known values.
fn check_filter(field: &str, value: &str, known: &[&str], choices: &str) -> Result<()> {
    if value.is_empty() || known.contains(&value) {
        return Ok(());
    }
    let closest = closest_name(value, known.iter().copied()).unwrap_or_default();
    let problem =
        format!("there is no {field} \"{}\"; the closest is \"{closest}\". Use {choices}", clip(value, 40));
    Err(Error::invalid(field, problem))
}

/// Fails if the filter has an outcome, an action or a trace id that no record can have.
fn check_filters(AuditEntry { outcome, action, trace, .. }: &AuditEntry) -> Result<()> {
    check_filter("outcome", outcome, AUDIT_OUTCOMES, &format!("one of {}", AUDIT_OUTCOMES.join(", ")))?;
    let rpcs = Vec::from_iter(rpc_actions());
    let actions = Vec::from_iter(rpcs.iter().map(String::as_str).chain(AUDIT_ACTIONS.iter().copied()));
    let choices = format!("the name of an RPC, such as destroy_run, or one of {}", AUDIT_ACTIONS.join(", "));
    check_filter("action", action, &actions, &choices)?;
    let is_trace_id =
        trace.len() == 32 && trace.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    if !trace.is_empty() && !is_trace_id {
        let advice = "give the 32 lowercase hex digits that are the second part of a traceparent";
        return Err(Error::invalid(
            "trace_id",
            format!("\"{}\" is not a trace id; {advice}", clip(trace, 80)),
        ));
    }
    Ok(())
}

/// Builds a response from audit records, and adds the login names of the local callers that they mention.
fn batch(records_json: Vec<String>) -> ReadAuditResponse {
    #[derive(serde::Deserialize)]
    struct Record {
        caller: String,
    }
    let callers =
        records_json.iter().filter_map(|line| Some(serde_json::from_str::<Record>(line).ok()?.caller));
    let logins = callers.map(|caller| (login_name(&caller), caller)).filter(|(login, _)| !login.is_empty());
    ReadAuditResponse { logins: logins.map(|(login, caller)| (caller, login)).collect(), records_json }
}

#[tonic::async_trait]
impl AuditService for Api {
    type ReadAuditStream = Stream<ReadAuditResponse>;

    async fn read_audit(&self, request: Request<ReadAuditRequest>) -> Reply<Self::ReadAuditStream> {
        self.handle(request, |context, request| async move {
            let ReadAuditRequest {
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
            } = request;
            let filter = AuditEntry {
                tenant,
                caller,
                run: run_id,
                action,
                outcome,
                step,
                trace: trace_id,
                ..AuditEntry::default()
            };
            check_filters(&filter)?;
            let since = since_time
                .map(TryInto::try_into)
                .transpose()
                .map_err(|_| Error::invalid("since_time", "it is out of range"))?;
            let records = self
                .gate
                .read_audit(&context, filter, since, from_wire::offset("after_seq", after_seq)?, follow)
                .await?;
            let next = async |mut records: AuditStream| {
                Ok::<_, RpcError>(records.next().await?.map(|records_json| (batch(records_json), records)))
            };
            Ok(Response::new(stream::try_unfold(records, next).err_into().boxed()))
        })
        .await
    }

    async fn verify_audit(&self, request: Request<VerifyAuditRequest>) -> Reply<VerifyAuditResponse> {
        self.handle(request, |context, request| async move {
            let anchors = Anchors { head: hash("head", request.head)?, after: hash("after", request.after)? };
            let verified = self.gate.verify_audit(&context, anchors).await?;
            Ok(Response::new(VerifyAuditResponse {
                records: to_wire::int(verified.records),
                head: verified.head.to_string(),
            }))
        })
        .await
    }
}
