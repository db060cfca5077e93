//! The identity of a caller, and which records that caller may see. The gate builds a [`Caller`] from the
//! credentials of each request.

use std::collections::BTreeSet;

use super::clip;

/// The scope that lets a caller list and decide the approvals of its tenant.
pub const APPROVE_SCOPE: &str = "approve";
/// The scope that lets a local caller deny its own requests, and approve them with its login password.
pub const APPROVE_OWN_SCOPE: &str = "approve_own";
/// The scope that lets a caller read the audit records of its tenant.
pub const AUDIT_SCOPE: &str = "audit";

const MAX_USER_BYTES: usize = 190;

/// An identified user of the API.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Caller {
    /// `uid:1000` for a local caller, or `TENANT/USER` for a remote caller.
    pub name: String,
    pub tenant: String,
    pub user: String,
    pub scopes: BTreeSet<String>,
    pub is_admin: bool,
}

/// Whose approvals or records a caller may see.
#[derive(Clone, Debug)]
pub enum Visibility {
    All,
    /// Those of the tenant with this name.
    Tenant(String),
    /// Only those of the caller with this name.
    Own(String),
}

impl Caller {
    /// Returns whether the caller may see a resource that belongs to the caller named `owner`.
    pub fn may_see(&self, owner: &str) -> bool {
        self.is_admin || self.name == owner
    }

    /// Returns whose records the caller may see. An admin sees all records, a caller that has `scope` sees
    /// the records of its tenant, and any other caller sees only its own.
    pub fn visibility(&self, scope: &str) -> Visibility {
        match (self.is_admin, self.scopes.contains(scope)) {
            (true, _) => Visibility::All,
            (false, true) => Visibility::Tenant(self.tenant.clone()),
            (false, false) => Visibility::Own(self.name.clone()),
        }
    }
}

impl Visibility {
    /// Returns whether a record of `caller` in `tenant` is visible.
    pub fn covers(&self, tenant: &str, caller: &str) -> bool {
        match self {
            Self::All => true,
            Self::Tenant(own) => own == tenant,
            Self::Own(own) => own == caller,
        }
    }
}

/// Validates a tenant's name. The name cannot contain `/` or `:`, so a remote caller's name can never equal
/// the name of another remote caller or of a local caller.
pub fn check_tenant_name(name: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    match (1..=64).contains(&name.len()) && name.chars().all(allowed) {
        true => Ok(name.into()),
        false => {
            Err(format!("\"{}\" cannot be a tenant; use 1 to 64 letters, digits and `-_.`", clip(name, 80)))
        }
    }
}

/// Validates both parts of a remote caller's name, and returns `TENANT/USER`.
pub fn remote_caller_name(tenant: &str, user: &str) -> Result<String, String> {
    match (1..=MAX_USER_BYTES).contains(&user.len()) && !user.contains(char::is_control) {
        true => Ok(format!("{}/{user}", check_tenant_name(tenant)?)),
        false => Err(format!("a user's name is 1 to {MAX_USER_BYTES} bytes, with no control character")),
    }
}
