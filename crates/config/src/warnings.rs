//! Finds settings that are valid but are probably mistakes or security risks. They do not stop a config from
//! loading.

use super::{Config, McpEntry, Profile};

/// Prefixes of the environment variables that tell a loader, an interpreter or a launcher what code to run.
const CODE_VARIABLE_PREFIXES: [&str; 10] = [
    "BASH_ENV",
    "JAVA_TOOL_OPTIONS",
    "LD_",
    "NODE_OPTIONS",
    "NODE_PATH",
    "NPM_CONFIG_",
    "PATH",
    "PERL5",
    "PYTHON",
    "UV_",
];

impl Config {
    pub fn warnings(&self) -> Vec<String> {
        let profiles = self.profiles.iter().flat_map(|(name, profile)| {
            [exfiltration_warning(&format!("profile {name}"), profile), build_warning(name, profile)]
        });
        let servers = self.mcp.iter().flat_map(|(name, entry)| {
            [
                exfiltration_warning(&format!("server {name}"), &entry.profile),
                code_injection_warning(name, entry),
                self.unused_marks_warning(name, entry),
            ]
        });
        let rules = self.policy.iter().flat_map(|policy| &policy.warnings);
        self.findings
            .iter()
            .cloned()
            .chain(profiles.chain(servers).flatten())
            .chain(self.missing_callers_warnings())
            .chain(self.unknown_entity_warnings())
            .chain(rules.map(|warning| format!("the policy, {warning}")))
            .collect()
    }

    /// Warns if an entry has marks that protect nothing, because only the policy acts on them.
    fn unused_marks_warning(&self, name: &str, entry: &McpEntry) -> Option<String> {
        let is_read = self.policy.as_ref().is_some_and(|policy| policy.reads_marks);
        (entry.filters.has_marks() && !is_read).then(|| {
            format!(
                "server {name} has marks, but no rule of the policy reads them; add the rule \"third-mark\" \
                 from the example policy"
            )
        })
    }

    /// Warns about each profile, server and tool that the policy names and the config lacks. A `forbid` with
    /// a misspelt name forbids nothing.
    fn unknown_entity_warnings(&self) -> impl Iterator<Item = String> {
        let entities = self.policy.iter().flat_map(|policy| &policy.entities);
        let is_absent = |(kind, name): &&(String, String)| match &kind[..] {
            "Profile" => !self.profiles.contains_key(name),
            "Server" => !self.mcp.contains_key(name),
            "Tool" => name
                .split_once('/')
                .is_none_or(|(server, tool)| self.mcp.get(server).is_none_or(|entry| !entry.exposes(tool))),
            _ => false,
        };
        entities.filter(is_absent).map(|(kind, name)| {
            format!(
                "the policy names {kind}::{name:?}, which the config does not have, so nothing matches it"
            )
        })
    }
}

/// Warns if a profile has both private data and broad egress. Any text that an AI agent reads may contain
/// instructions, and those two are all that an attacker then needs in order to steal the data.
fn exfiltration_warning(name: &str, Profile { max, max_secrets, .. }: &Profile) -> Option<String> {
    let broad = max.egress.allow.iter().find(|rule| rule.is_broad())?;
    let mount = max.mounts.first().map(|mount| format!("the mount {:?}", mount.source));
    let private = mount.or(max_secrets.first().map(|secret| format!("the secret {secret}")))?;
    Some(format!(
        "{name} combines private data ({private}) with broad egress (\"{broad}\"), so a Run could send \
         what it reads to anyone; allow hosts by name, or split it"
    ))
}

/// Warns if a profile grants builds that it then refuses.
fn build_warning(name: &str, profile: &Profile) -> Option<String> {
    (profile.allow_build && !profile.allow_root).then(|| {
        format!(
            "profile {name} has `allow_build`, but nobody can build with it, because that needs `allow_root`"
        )
    })
}

/// Warns if a caller may set an environment variable that changes what code the server runs.
fn code_injection_warning(name: &str, entry: &McpEntry) -> Option<String> {
    let selects_code = |variable: &&String| {
        CODE_VARIABLE_PREFIXES.iter().any(|prefix| variable.to_uppercase().starts_with(prefix))
    };
    let variable = entry.pass_env.iter().find(selects_code)?;
    Some(format!(
        "server {name} lets a caller set {variable}, which can change what code runs; set it in `env`"
    ))
}
