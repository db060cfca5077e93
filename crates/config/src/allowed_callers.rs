//! The `callers` key, which says who may use a profile or an MCP entry. The gate checks it before it creates
//! a Run or starts a server.

use std::collections::BTreeSet;
use std::fs;
use std::str::FromStr;

use nix::unistd::{Gid, Group};

use super::callers::{self, CallerDirectory};
use super::findings::Severity;
use super::table::Table;
use super::{Config, Profile, values};
use sandboxd_model::{Caller, check_tenant_name};

/// The group of the socket that the systemd unit creates.
const PACKAGE_GROUP: &str = "sandboxd";

/// One item of a `callers` list.
#[derive(Clone, Debug)]
pub enum CallerRule {
    /// `*`: any caller.
    Everyone,
    /// `tenant:NAME`: any caller in that tenant.
    Tenant(String),
    /// One caller, in the form that the API uses: `uid:N` or `TENANT/USER`.
    Name(String),
}

impl FromStr for CallerRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_prefix("tenant:") {
            Some(tenant) => check_tenant_name(tenant).map(Self::Tenant),
            None if text == "*" => Ok(Self::Everyone),
            None if text.contains('*') => {
                Err("`*` must stand alone, and means every caller; write tenant:NAME for a whole tenant"
                    .into())
            }
            None => callers::name(text).map(Self::Name),
        }
    }
}

impl CallerRule {
    fn matches(&self, caller: &Caller) -> bool {
        match self {
            Self::Everyone => true,
            Self::Tenant(tenant) => caller.tenant == *tenant,
            Self::Name(name) => caller.name == *name,
        }
    }
}

/// Reads the key `callers`, and reports each tenant in it that can have no members.
pub fn read(table: &Table, directory: &CallerDirectory) -> Option<Vec<CallerRule>> {
    for element in table.elements("callers") {
        if let Some(CallerRule::Tenant(tenant)) = element.parse(&str::parse)
            && let Some((Severity::Mistake, problem)) = directory.check_tenant(&tenant)
        {
            element.report(Severity::Mistake, &problem);
        }
    }
    table.optional_list("callers", &str::parse)
}

impl Profile {
    /// Whether a Run can get any of the operator's secrets or host folders through this profile.
    pub fn has_secrets_or_mounts(&self) -> bool {
        // An MCP entry's launcher mounts are in `defaults` but not in `max`, so both must be checked.
        !(self.max_secrets.is_empty() && self.max.mounts.is_empty() && self.defaults.mounts.is_empty())
    }
}

impl Config {
    /// Whether the caller may use and list a profile, or the MCP entry that it belongs to.
    pub fn may_use(&self, profile: &Profile, caller: &Caller) -> bool {
        caller.is_admin
            || match &profile.callers {
                Some(rules) => rules.iter().any(|rule| rule.matches(caller)),
                None => !profile.has_secrets_or_mounts() || self.only_user.as_ref() == Some(&caller.name),
            }
    }

    /// Like [`Self::may_use`], but explains a refusal. `table` is the config table that defines the profile,
    /// such as `mcp.notes`.
    pub fn check_caller(&self, table: &str, profile: &Profile, caller: &Caller) -> Result<(), String> {
        if self.may_use(profile, caller) {
            return Ok(());
        }
        let name = &caller.name;
        Err(match profile.callers {
            Some(_) => format!("{name} is not among the `callers` of [{table}]; ask the operator to add you"),
            None => format!(
                "[{table}] has secrets or mounts and does not say who may use it; the operator can add \
                 callers = [{name:?}] there, and run `sandboxd config reload`"
            ),
        })
    }

    /// Returns a warning for each table that only admins can use because it has no `callers`.
    pub(super) fn missing_callers_warnings(&self) -> impl Iterator<Item = String> {
        let profiles = self.profiles.iter().map(|(name, profile)| (format!("profiles.{name}"), profile));
        let entries = self.mcp.iter().map(|(name, entry)| (format!("mcp.{name}"), &entry.profile));
        let is_admin_only = |(_, profile): &(String, &Profile)| {
            profile.callers.is_none() && profile.has_secrets_or_mounts() && self.only_user.is_none()
        };
        profiles.chain(entries).filter(is_admin_only).map(|(table, _)| {
            format!(
                "[{table}] has secrets or mounts and no `callers`, so only admins can use it; list who else \
                 may, or write callers = [] if nobody may"
            )
        })
    }
}

/// If the socket's group has exactly one member besides root, returns that user's caller name (`uid:N`).
pub fn only_user(socket_gid: Option<u32>) -> Option<String> {
    let group = match socket_gid {
        Some(gid) => Group::from_gid(Gid::from_raw(gid)),
        None => Group::from_name(PACKAGE_GROUP),
    };
    let (group, passwd) = (group.ok()??, fs::read_to_string("/etc/passwd").ok()?);
    let listed_members = group.mem.iter().map(|name| values::uid(name).ok());
    let mut uids = listed_members.collect::<Option<BTreeSet<_>>>()?;
    uids.extend(primary_members(&passwd, group.gid.as_raw()));
    uids.remove(&0);
    uids.first().filter(|_| uids.len() == 1).map(|uid| format!("uid:{uid}"))
}

/// Returns the uids of the users whose primary group is `gid`. The group database does not list them.
fn primary_members(passwd: &str, gid: u32) -> impl Iterator<Item = u32> {
    passwd.lines().filter_map(move |line| {
        let mut ids = line.split(':').skip(2).map(|id| id.parse::<u32>().ok());
        let (uid, primary_gid) = (ids.next()??, ids.next()??);
        (primary_gid == gid).then_some(uid)
    })
}
