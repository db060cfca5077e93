//! Caller names, and the `[users.NAME]` tables. Those tables give a local user a tenant and scopes, which a
//! remote caller gets from its token.

use std::collections::{BTreeMap, BTreeSet};

use nix::unistd::User;
use serde::Deserialize;
use toml::Spanned;

use super::Config;
use super::values::{self, ConfigError, RawValue, read_list, read_optional};
use sandboxd_model::{check_tenant_name, remote_caller_name};

/// The settings of one `[users.NAME]` table.
#[derive(Clone, Debug, Default)]
pub struct LocalUser {
    /// The user's tenant. If it is `None`, the user is the only member of the tenant `uid:N`.
    pub tenant: Option<String>,
    pub scopes: BTreeSet<String>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [users.NAME] table")]
pub struct UserTable {
    tenant: Option<RawValue>,
    scopes: Vec<RawValue>,
}

/// Validates the `[users.NAME]` tables, and returns them by uid.
pub fn users(tables: &BTreeMap<Spanned<String>, UserTable>) -> Result<BTreeMap<u32, LocalUser>, ConfigError> {
    let mut users = BTreeMap::new();
    for (name, table) in tables {
        let uid = values::uid(name.get_ref()).map_err(|problem| ConfigError::at(name, "users", problem))?;
        let user = LocalUser {
            tenant: read_optional(&table.tenant, "tenant", check_tenant_name)?,
            scopes: read_list(&table.scopes, "scopes", values::text)?.into_iter().collect(),
        };
        if users.insert(uid, user).is_some() {
            return Err(ConfigError::at(name, "users", format!("uid {uid} is listed twice; drop one")));
        }
    }
    Ok(users)
}

/// Converts a login name, a uid or `TENANT/USER` to the caller name that the API uses.
pub fn name(text: &str) -> Result<String, String> {
    match text.split_once('/') {
        Some((tenant, user)) => remote_caller_name(tenant, user),
        None => values::uid(text.strip_prefix("uid:").unwrap_or(text)).map(|uid| format!("uid:{uid}")),
    }
}

/// Returns the caller name (`uid:N`) of the local user who has this login name.
pub fn name_for_login(login: &str) -> Option<String> {
    User::from_name(login).ok().flatten().map(|user| format!("uid:{}", user.uid))
}

/// What the config says about possible callers. It is used to resolve the tenant and user names that the
/// operator writes, and to warn about names that are probably mistakes.
#[derive(Default)]
pub struct CallerDirectory {
    /// The tenants that `[users]` assigns, by caller name.
    tenants: BTreeMap<String, String>,
    /// Whether the config has a `[remote]` table, so that there can be remote callers.
    pub has_remote: bool,
}

impl CallerDirectory {
    pub fn new(users: &BTreeMap<u32, LocalUser>, has_remote: bool) -> Self {
        let tenants =
            users.iter().filter_map(|(uid, user)| Some((format!("uid:{uid}"), user.tenant.clone()?)));
        Self { tenants: tenants.collect(), has_remote }
    }

    /// Converts a tenant name, as the operator wrote it, to the name that the daemon uses.
    ///
    /// A local user with no assigned tenant is in the tenant `uid:N`, which may be written `uid:LOGIN`. A
    /// bare login name means the same, unless another tenant could have that name.
    pub fn resolve_tenant(&self, text: &str) -> Result<String, String> {
        if text.starts_with("uid:") {
            return name(text);
        }
        match check_tenant_name(text) {
            Ok(tenant) if self.has_remote || self.has_local_members(&tenant) => Ok(tenant),
            checked => name_for_login(text).map_or(checked, Ok),
        }
    }

    /// Returns a warning if a tenant is unlikely to have the members that the operator meant. `tenant` must
    /// come from [`Self::resolve_tenant`].
    pub fn tenant_warning(&self, tenant: &str) -> Option<String> {
        if tenant.starts_with("uid:") {
            let assigned = self.tenants.get(tenant)?;
            Some(format!("nobody is in the tenant {tenant}, because [users] puts that user in {assigned}"))
        } else if self.has_local_members(tenant) {
            None
        } else if self.has_remote {
            let advice = format!("for the local user, write \"uid:{tenant}\"");
            name_for_login(tenant)
                .map(|_| format!("only remote callers can be in the tenant {tenant}; {advice}"))
        } else {
            Some(format!(
                "nobody is in the tenant {tenant}: it is no login name, and [users] does not name it"
            ))
        }
    }

    /// Whether `[users]` assigns any user to `tenant`.
    fn has_local_members(&self, tenant: &str) -> bool {
        self.tenants.values().any(|listed| listed == tenant)
    }
}

impl Config {
    pub fn caller_directory(&self) -> CallerDirectory {
        CallerDirectory::new(&self.users, self.remote.is_some())
    }

    /// Whether `[users]` assigns the local `caller` to `tenant`.
    pub fn is_in_tenant(&self, caller: &str, tenant: &str) -> bool {
        self.caller_directory().tenants.get(caller).is_some_and(|assigned| assigned == tenant)
    }
}
