//! `admins`, and the `[users.NAME]` tables, which give local users what a token gives a remote one.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use toml::Spanned;

use super::values::{self, Problem, Raw, each, optional};
use crate::model::{check_tenant_name, remote_name};

#[derive(Clone, Debug, Default)]
pub struct LocalUser {
    /// Without it, the user is a tenant alone.
    pub tenant: Option<String>,
    pub scopes: BTreeSet<String>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [users.NAME] table")]
pub struct UserTable {
    tenant: Option<Raw>,
    scopes: Vec<Raw>,
}

pub fn users(tables: &BTreeMap<Spanned<String>, UserTable>) -> Result<BTreeMap<u32, LocalUser>, Problem> {
    let mut users = BTreeMap::new();
    for (name, table) in tables {
        let uid = values::uid(name.get_ref()).map_err(|problem| Problem::at(name, "users", problem))?;
        let user = LocalUser {
            tenant: optional(&table.tenant, "tenant", check_tenant_name)?,
            scopes: each(&table.scopes, "scopes", values::text)?.into_iter().collect(),
        };
        if users.insert(uid, user).is_some() {
            return Err(Problem::at(name, "users", format!("uid {uid} is listed twice; drop one")));
        }
    }
    Ok(users)
}

/// From a local user's name or uid, or `TENANT/USER`.
pub fn name(text: &str) -> Result<String, String> {
    match text.split_once('/') {
        Some((tenant, user)) => remote_name(tenant, user),
        None => values::uid(text).map(|uid| format!("uid:{uid}")),
    }
}

/// That of a local user who is a tenant alone is `uid:N`.
pub fn tenant(key: &Spanned<String>) -> Result<String, Problem> {
    let text = key.get_ref();
    let checked = if text.starts_with("uid:") { name(text) } else { check_tenant_name(text) };
    checked.map_err(|problem| Problem::at(key, "tenants", problem))
}
