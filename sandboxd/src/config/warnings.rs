//! What is valid in a config, but likely to be regretted.

use super::{Config, Profile};

impl Config {
    pub fn warnings(&self) -> Vec<String> {
        self.profiles.iter().filter_map(|(name, profile)| exfiltration(name, profile)).collect()
    }
}

/// Whatever a Run reads may tell it what to do, and then it needs only private data and a way out.
fn exfiltration(name: &str, Profile { max, max_secrets, .. }: &Profile) -> Option<String> {
    let broad = max.egress.allow.iter().find(|rule| rule.is_broad())?;
    let mount = max.mounts.first().map(|mount| format!("the mount {:?}", mount.source));
    let private = mount.or(max_secrets.first().map(|secret| format!("the secret {secret}")))?;
    Some(format!(
        "profile {name} combines private data ({private}) with broad egress (\"{broad}\"), so a Run could send \
         what it reads to anyone; allow hosts by name, or split the profile"
    ))
}
