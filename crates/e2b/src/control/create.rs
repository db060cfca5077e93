//! Creates a sandbox from a template or a snapshot.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use http::{HeaderMap, StatusCode};
use sandboxd_proto::v1::{Backend, CallDefaults, Caps, CreateRunRequest, DestroyRunRequest, Run};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::info::with_tokens;
use super::network::NetworkOptions;
use super::request::{JsonBody, OtherFields, RequestContext, ttl};
use crate::error::{Error, Result};
use crate::key::Key;
use crate::sandbox::is_live;
use crate::settings::{PortSettings, Settings};
use crate::templates::{self, start};

/// E2B's default lifetime of a sandbox.
pub const DEFAULT_TIMEOUT_SECONDS: u32 = 300;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Map<String, Value>>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    /// A sandbox always needs its token, and the SDKs use one whenever the response has it.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    /// The SDK starts the MCP gateway with a command, and reports it if the template has none.
    #[serde(rename = "mcp")]
    _mcp: Option<IgnoredAny>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

/// Everything that is needed to bring a sandbox up.
#[derive(Clone, Default)]
pub struct Launch {
    pub request: CreateRunRequest,
    /// The commands of the template. Those of a snapshot are looked up once its copy exists.
    pub commands: start::Commands,
}

pub async fn create(
    context: RequestContext,
    headers: HeaderMap,
    JsonBody(body): JsonBody<NewSandbox>,
) -> Result<(StatusCode, Json<Value>)> {
    let key = &context.key;
    body.other.refuse()?;
    let auto_pause = body.auto_pause == Some(true);
    if auto_pause && body.auto_pause_memory == Some(false) {
        return Err(Error::unsupported("a pause that drops the sandbox's memory"));
    }
    let network = NetworkOptions::parse(body.network.unwrap_or_default(), &headers)?;
    let auto_resume = body.auto_resume.is_some_and(|setting| setting.enabled);
    let ports = PortSettings { auto_resume, ..network.port_settings()? };
    let egress = network.egress.plan(key, body.allow_internet_access).await?;

    let (template, mut launch) = templates::resolve(key, &body.template).await?;
    let request = &mut launch.request;
    request.labels =
        Settings { template, metadata: body.metadata.unwrap_or_default(), ports }.to_labels(&key.name)?;
    request.ttl = Some(ttl(body.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS)));
    request.pause_at_deadline = auto_pause;
    request.defaults.get_or_insert_with(CallDefaults::default).env = body.env_vars.unwrap_or_default();
    let (asked, template_caps) = (caps(body.cpu_count, body.memory_mb), request.caps.unwrap_or_default());
    request.caps = Some(Caps {
        cpus: asked.cpus.or(template_caps.cpus),
        memory_bytes: asked.memory_bytes.or(template_caps.memory_bytes),
        ..template_caps
    });
    if let Some(value) = headers.get("idempotency-key") {
        // Keys that are one caller share the daemon's idempotency keys.
        request.idempotency_key =
            key.sign(&format!("idempotency {}", String::from_utf8_lossy(value.as_bytes())));
    }
    request.egress = Some(egress.added);
    request.omit_profile_egress = egress.is_exclusive;
    let run = launch.start(key).await?;
    Ok((StatusCode::CREATED, Json(with_tokens(&context, &run))))
}

pub fn caps(cpu_count: Option<u32>, memory_mb: Option<u32>) -> Caps {
    let memory_bytes = memory_mb.map(|mebibytes| i64::from(mebibytes) << 20);
    Caps { cpus: cpu_count.map(Into::into), memory_bytes, ..Default::default() }
}

impl Launch {
    /// Creates the Run, and returns once it is ready. If that fails, no Run is left.
    pub async fn start(self, key: &Arc<Key>) -> Result<Run> {
        // The work is a task of its own, so that a client that disconnects cannot leave it half done.
        tokio::spawn(self.create_and_prepare(key.clone())).await.map_err(std::io::Error::from)?
    }

    async fn create_and_prepare(mut self, key: Arc<Key>) -> Result<Run> {
        self.request.profile = key.profile.clone();
        let response = key.client.runs().create_run(self.request.clone()).await;
        let response = response.map_err(Error::after_pull)?.into_inner();
        let ended = || Error::new(StatusCode::CONFLICT, "the sandbox of this idempotency key has ended");
        let run = response.run.filter(is_live).ok_or_else(ended)?;
        if !response.replayed
            && let Err(error) = self.prepare(&key, &run).await
        {
            _ = key.client.runs().destroy_run(DestroyRunRequest { run_id: run.id }).await;
            return Err(error);
        }
        key.remember(&run);
        Ok(run)
    }

    async fn prepare(self, key: &Key, run: &Run) -> Result<()> {
        let commands = match (run.snapshot.is_empty(), run.backend()) {
            (true, _) => self.commands,
            // The snapshot has the start command's process.
            (false, Backend::Microvm) => return Ok(()),
            (false, _) => start::Commands::of_run(key, run).await?,
        };
        commands.run(key, &run.id, self.request.ttl.unwrap_or_default()).await
    }
}
