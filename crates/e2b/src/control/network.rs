//! Translates E2B's network options. E2B allows whatever is not denied, and a Run has only an allowlist.

use axum::extract::Path;
use http::{HeaderMap, HeaderValue, StatusCode};
use sandboxd_model::clip;
use sandboxd_proto::v1::{Egress, UpdateEgressRequest};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::request::{JsonBody, OtherFields, RequestContext};
use crate::error::{Error, Result};
use crate::key::Key;
use crate::settings::PortSettings;

/// E2B's name for all destinations.
pub const ALL_TRAFFIC: &str = "0.0.0.0/0";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkOptions {
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    mask_request_host: Option<String>,
    #[serde(flatten)]
    pub egress: EgressOptions,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EgressOptions {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    #[serde(flatten)]
    other: OtherFields,
}

pub struct EgressPlan {
    pub added: Egress,
    /// Whether the rules of the profile are left out.
    pub is_exclusive: bool,
}

impl NetworkOptions {
    pub fn parse(fields: Map<String, Value>, headers: &HeaderMap) -> Result<Self> {
        // A program that asks only for less network must not get public ports.
        let is_ambiguous = fields.len() > 1 && adds_public_traffic(headers);
        let options: Self = serde_json::from_value(fields.into()).map_err(|error| {
            Error::invalid(format!("bad network options: {}", clip(&error.to_string(), 300)))
        })?;
        Ok(if is_ambiguous { Self { allow_public_traffic: None, ..options } } else { options })
    }

    pub fn port_settings(&self) -> Result<PortSettings> {
        if self.expose_localhost_ports == Some(false) {
            return Err(Error::unsupported("hiding the ports that listen only on localhost"));
        }
        let host = self.mask_request_host.clone().filter(|host| !host.is_empty());
        if host.as_ref().is_some_and(|host| HeaderValue::from_str(host).is_err()) {
            return Err(Error::invalid("maskRequestHost cannot be sent as a Host header"));
        }
        Ok(PortSettings { public: self.allow_public_traffic == Some(true), host, auto_resume: false })
    }
}

/// Whether the request is from a Python SDK that adds `allowPublicTraffic: true` to any network options.
fn adds_public_traffic(headers: &HeaderMap) -> bool {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let version = header("package_version").split('.').map_while(|number| number.parse::<u32>().ok());
    header("lang") == "python" && version.lt([2, 64])
}

impl EgressOptions {
    pub async fn plan(self, key: &Key, allow_internet_access: Option<bool>) -> Result<EgressPlan> {
        self.other.refuse()?;
        let denied = self.deny_out.unwrap_or_default();
        let is_exclusive = allow_internet_access.or(self.allow_internet_access) == Some(false)
            || denied.iter().any(|rule| rule == ALL_TRAFFIC);
        // In E2B, `allowOut` overrides `denyOut`. So only a rule of the profile can conflict with a denial.
        if !is_exclusive && !denied.is_empty() && !profile_egress(key).await?.allow.is_empty() {
            return Err(Error::unsupported(format!(
                "denying a part of what the profile allows; deny {ALL_TRAFFIC}, and list the hosts to allow"
            )));
        }
        let translate = |rule: String| if rule == ALL_TRAFFIC { "*".into() } else { rule };
        let allow = self.allow_out.into_iter().flatten().map(translate).collect();
        Ok(EgressPlan { added: Egress { allow, ..Default::default() }, is_exclusive })
    }
}

pub async fn update(
    RequestContext { key, .. }: RequestContext,
    Path(id): Path<String>,
    JsonBody(options): JsonBody<NetworkOptions>,
) -> Result<StatusCode> {
    let ((_, current), asked) = (key.sandbox(&id).await?, options.port_settings()?);
    if options.allow_public_traffic.is_some() && asked.public != current.public
        || options.mask_request_host.is_some() && asked.host != current.host
    {
        return Err(Error::unsupported(
            "changing allowPublicTraffic or maskRequestHost after a sandbox's creation",
        ));
    }
    let plan = options.egress.plan(&key, None).await?;
    let mut egress = if plan.is_exclusive { Egress::default() } else { profile_egress(&key).await? };
    egress.allow.extend(plan.added.allow);
    let request = UpdateEgressRequest {
        run_id: id,
        remove_all: true,
        add_rules: egress.allow,
        add_host_ports: egress.host_ports,
        ..Default::default()
    };
    key.client.runs().update_egress(request).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn profile_egress(key: &Key) -> Result<Egress> {
    Ok(key.read_profile().await?.defaults.and_then(|defaults| defaults.egress).unwrap_or_default())
}
