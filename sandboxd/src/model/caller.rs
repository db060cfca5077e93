//! Who is asking.

use std::collections::BTreeSet;

use super::clip;

/// To list and decide the approvals of one's tenant.
pub const APPROVE_SCOPE: &str = "approve";
/// To read the audit records of one's tenant.
pub const AUDIT_SCOPE: &str = "audit";

const MAX_USER_BYTES: usize = 190;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Caller {
    /// `uid:1000`, or for a remote caller `TENANT/USER`.
    pub name: String,
    pub tenant: String,
    pub user: String,
    pub scopes: BTreeSet<String>,
    pub is_admin: bool,
}

/// Whose approvals or records a caller may see.
#[derive(Clone, Debug)]
pub enum Sight {
    All,
    Tenant(String),
    Own(String),
}

impl Caller {
    pub fn may_see(&self, owner: &str) -> bool {
        self.is_admin || self.name == owner
    }

    /// `scope` is the one that widens it to the tenant.
    pub fn sight(&self, scope: &str) -> Sight {
        match (self.is_admin, self.scopes.contains(scope)) {
            (true, _) => Sight::All,
            (false, true) => Sight::Tenant(self.tenant.clone()),
            (false, false) => Sight::Own(self.name.clone()),
        }
    }
}

impl Sight {
    pub fn covers(&self, tenant: &str, caller: &str) -> bool {
        match self {
            Self::All => true,
            Self::Tenant(own) => own == tenant,
            Self::Own(own) => own == caller,
        }
    }
}

/// With no `/` or `:`, so that no remote caller has the name of another, or of a local one.
pub fn check_tenant_name(name: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    match (1..=64).contains(&name.len()) && name.chars().all(allowed) {
        true => Ok(name.into()),
        false => {
            Err(format!("\"{}\" cannot be a tenant; use 1 to 64 letters, digits and `-_.`", clip(name, 80)))
        }
    }
}

pub fn remote_name(tenant: &str, user: &str) -> Result<String, String> {
    match (1..=MAX_USER_BYTES).contains(&user.len()) && !user.contains(char::is_control) {
        true => Ok(format!("{}/{user}", check_tenant_name(tenant)?)),
        false => Err(format!("a user's name is 1 to {MAX_USER_BYTES} bytes, with no control character")),
    }
}
