//! Describes and lists sandboxes.

use std::time::SystemTime;

use axum::Json;
use axum::extract::Path;
use axum::response::Response;
use percent_encoding::percent_decode_str;
use prost_types::Timestamp;
use sandboxd_model::unix_seconds;
use sandboxd_proto::v1::{Run, RunState};
use serde::Deserialize;
use serde_json::{Value, json};

use super::network::ALL_TRAFFIC;
use super::request::{Paging, Params, RequestContext, format_time, time_order};
use crate::error::{Error, Result};
use crate::key::{Key, TokenKind};
use crate::metrics::measure;
use crate::sandbox::ENVD_VERSION;
use crate::settings::Settings;

/// A range that ended this recently still gets the current sample. A client's "now" is past when it arrives.
const METRICS_SLACK_SECONDS: i64 = 5;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Filter {
    /// A query string of its own, whose names and values were percent-encoded beforehand.
    metadata: Option<String>,
    /// States that are separated by commas.
    state: Option<String>,
    started_after: Option<String>,
    template: Option<String>,
}

#[derive(Deserialize)]
pub struct TimeRange {
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn describe(context: RequestContext, Path(id): Path<String>) -> Result<Json<Value>> {
    Ok(Json(with_tokens(&context, &context.key.run(&id).await?)))
}

pub async fn list(
    context: RequestContext,
    Params(filter): Params<Filter>,
    Params(page): Params<Paging>,
) -> Result<Response> {
    let runs = matching_runs(&context.key, filter).await?;
    Ok(page.respond(runs.iter().map(|run| (run.create_time, run.id.clone(), to_json(run)))))
}

/// The first version of the listing, which has neither pages nor paused sandboxes.
pub async fn list_running(
    context: RequestContext,
    Params(filter): Params<Filter>,
) -> Result<Json<Vec<Value>>> {
    let runs = matching_runs(&context.key, Filter { state: Some("running".into()), ..filter }).await?;
    Ok(Json(runs.iter().map(to_json).collect()))
}

async fn matching_runs(key: &Key, filter: Filter) -> Result<Vec<Run>> {
    let decode_once = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let decode = |text: &str| decode_once(&decode_once(&text.replace('+', " ")));
    let mut metadata = Vec::new();
    for pair in filter.metadata.iter().flat_map(|text| text.split('&')).filter(|pair| !pair.is_empty()) {
        let (name, value) =
            pair.split_once('=').ok_or_else(|| Error::invalid("metadata must be NAME=VALUE"))?;
        metadata.push((decode(name), decode(value)));
    }
    let states =
        Vec::from_iter(filter.state.iter().flat_map(|text| text.split(',')).filter(|it| !it.is_empty()));
    if states.iter().any(|state| !["running", "paused"].contains(state)) {
        return Err(Error::invalid("state must be running or paused"));
    }
    let started_after = filter.started_after.map(|text| text.parse::<Timestamp>()).transpose();
    let started_after = started_after.map_err(|_| Error::invalid("startedAfter must be an RFC 3339 time"))?;

    let mut runs = key.runs().await?;
    runs.retain(|run| {
        let settings = Settings::of(run);
        metadata.iter().all(|(name, value)| settings.metadata.get(name) == Some(value))
            && (states.is_empty() || states.contains(&state(run)))
            && time_order(run.create_time) >= time_order(started_after)
            && filter.template.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(&settings.template))
    });
    Ok(runs)
}

/// Returns one sample of the present, because the daemon keeps no history.
pub async fn metrics(
    RequestContext { key, .. }: RequestContext,
    Path(id): Path<String>,
    Params(range): Params<TimeRange>,
) -> Result<Json<Value>> {
    let run = key.run(&id).await?;
    let now = unix_seconds(SystemTime::now());
    let has_now = range.start.is_none_or(|start| start <= now + METRICS_SLACK_SECONDS)
        && range.end.is_none_or(|end| end >= now - METRICS_SLACK_SECONDS);
    if !has_now || run.state() == RunState::Paused {
        return Ok(Json(json!([])));
    }
    let sample = measure(&key.client, &id).await?;
    Ok(Json(json!([{
        "timestamp": format_time(Some(Timestamp { seconds: now, nanos: 0 })),
        "timestampUnix": now,
        "cpuCount": sample.cpu_count,
        "cpuUsedPct": sample.cpu_used_percent,
        "memUsed": sample.memory_used,
        "memTotal": sample.memory_total,
        // The SDKs require this field. The daemon counts the page cache as used memory.
        "memCache": 0,
        "diskUsed": sample.disk_used,
        "diskTotal": sample.disk_total,
    }])))
}

/// Describes a sandbox, with what a client needs to use it.
pub fn with_tokens(context: &RequestContext, run: &Run) -> Value {
    let mut sandbox = to_json(run);
    sandbox["domain"] = context.domain.clone().into();
    sandbox["envdAccessToken"] = context.key.token(TokenKind::Access, &run.id).into();
    sandbox["trafficAccessToken"] = context.key.token(TokenKind::Traffic, &run.id).into();
    sandbox
}

fn to_json(run: &Run) -> Value {
    let Settings { template, metadata, ports } = Settings::of(run);
    let caps = run.caps.unwrap_or_default();
    let allowed = run.egress.as_ref().map(|egress| egress.allow.clone()).unwrap_or_default();
    let has_internet = allowed.iter().any(|rule| rule == "*" || rule.starts_with("*:"));
    let mut network = json!({
        "allowOut": allowed,
        "denyOut": Vec::from_iter((!has_internet).then_some(ALL_TRAFFIC)),
        "allowPublicTraffic": ports.public,
    });
    if let Some(host) = ports.host {
        network["maskRequestHost"] = host.into();
    }
    json!({
        "sandboxID": run.id,
        "templateID": template,
        "alias": template,
        "clientID": run.id.rsplit_once('-').unwrap_or_default().0,
        "envdVersion": ENVD_VERSION,
        "state": state(run),
        "startedAt": format_time(run.create_time),
        "endAt": format_time(run.expire_time),
        "expiresAt": run.remaining_ttl.map(|_| format_time(run.expire_time)),
        "pausedRetentionSeconds": null,
        "cpuCount": caps.cpus().ceil() as u32,
        "memoryMB": caps.memory_bytes() >> 20,
        "diskSizeMB": caps.disk_bytes() >> 20,
        "metadata": metadata,
        "allowInternetAccess": has_internet,
        "network": network,
        "lifecycle": {
            "onTimeout": if run.pause_at_deadline { "pause" } else { "kill" },
            "autoResume": ports.auto_resume,
        },
        "volumeMounts": [],
    })
}

fn state(run: &Run) -> &'static str {
    if run.state() == RunState::Paused { "paused" } else { "running" }
}
