//! Caller names, and the `[users.NAME]` tables. Those tables give a local user a tenant and scopes, which a
//! remote caller gets from its token.

use std::collections::{BTreeMap, BTreeSet};

use nix::unistd::User;

use super::Config;
use super::findings::Severity;
use super::table::Table;
use super::values;
use sandboxd_model::{
    APPROVE_OWN_SCOPE, APPROVE_SCOPE, AUDIT_SCOPE, check_tenant_name, clip, closest_name, remote_caller_name,
};

const USER_KEYS: &[&str] = &["tenant", "scopes"];

/// The settings of one `[users.NAME]` table.
#[derive(Clone, Debug, Default)]
pub struct LocalUser {
    /// The user's tenant. If it is `None`, the user is the only member of the tenant `uid:N`.
    pub tenant: Option<String>,
    pub scopes: BTreeSet<String>,
}

/// Reads the `[users.NAME]` tables. Returns them by uid, and the directory of callers that they imply.
pub fn users(root: &Table) -> (BTreeMap<u32, LocalUser>, CallerDirectory) {
    let (tables, mut users) = (root.map("users"), BTreeMap::new());
    let mut is_incomplete = tables.is_malformed;
    for table in tables.tables(USER_KEYS) {
        let user = LocalUser {
            tenant: table.get("tenant", &check_tenant_name),
            scopes: table.list("scopes", &values::text).into_iter().collect(),
        };
        let uid = table.parse_name(&|name| match values::uid(name)? {
            uid if users.contains_key(&uid) => Err(format!("uid {uid} is listed twice; drop one")),
            uid => Ok(uid),
        });
        is_incomplete |= !table.is_certainly_absent("tenant") && (uid.is_none() || user.tenant.is_none());
        users.extend(uid.map(|uid| (uid, user)));
    }
    let directory = CallerDirectory {
        is_incomplete,
        ..CallerDirectory::new(&users, !root.is_certainly_absent("remote"))
    };
    (users, directory)
}

/// Reports each scope in `[users]` that is neither built in nor among `policy_scopes`, and so has no effect.
pub fn check_scopes(root: &Table, policy_scopes: &BTreeSet<String>) {
    let known = Vec::from_iter(policy_scopes.iter().map(String::as_str).chain([
        APPROVE_SCOPE,
        APPROVE_OWN_SCOPE,
        AUDIT_SCOPE,
    ]));
    let users = root.map("users");
    for element in users.items.iter().flat_map(|user| users.table(user.name, USER_KEYS).elements("scopes")) {
        if let Some(scope) = element.parse(&values::text).filter(|scope| !known.contains(&&scope[..])) {
            let nearest = closest_name(&scope, known.iter().copied()).unwrap_or_default();
            let problem = format!(
                "unknown scope \"{}\": it is not built in, and no policy rule tests for it; did you mean \
                 `{nearest}`?",
                clip(&scope, 80)
            );
            element.report(Severity::Mistake, &problem);
        }
    }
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
    /// Whether an error in `[users]` has left the tenant of some user unknown.
    is_incomplete: bool,
}

impl CallerDirectory {
    pub fn new(users: &BTreeMap<u32, LocalUser>, has_remote: bool) -> Self {
        let tenants =
            users.iter().filter_map(|(uid, user)| Some((format!("uid:{uid}"), user.tenant.clone()?)));
        Self { tenants: tenants.collect(), has_remote, is_incomplete: false }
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

    /// Returns a mistake if a tenant can have no members, or a warning if it is unlikely to have those that
    /// the operator meant. `tenant` must come from [`Self::resolve_tenant`].
    pub fn check_tenant(&self, tenant: &str) -> Option<(Severity, String)> {
        if tenant.starts_with("uid:") {
            let assigned = self.tenants.get(tenant)?;
            let problem =
                format!("nobody is in the tenant {tenant}, because [users] puts that user in {assigned}");
            Some((Severity::Mistake, problem))
        } else if self.is_incomplete || self.has_local_members(tenant) {
            None
        } else if self.has_remote {
            // A certificate or a token can name any tenant, so the config need not mention it elsewhere.
            name_for_login(tenant)?;
            let advice = format!("for the local user, write \"uid:{tenant}\"");
            Some((Severity::Warning, format!("only remote callers can be in the tenant {tenant}; {advice}")))
        } else {
            let problem = format!(
                "nobody is in the tenant {tenant}: [users] does not name it, and there is no [remote]"
            );
            Some((Severity::Mistake, problem))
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
