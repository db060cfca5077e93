//! Works out which hosts the Run that installs a package may reach, if `[mcp_install]` has no `allow` list,
//! and which host ports it needs. The gate calls it when it builds that Run's spec.

use std::collections::BTreeSet;

use reqwest::Url;

use super::package::{Launcher, Package};
use sandboxd_model::{Environment, Host, Rule};

const NPM_REGISTRY: &str = "https://registry.npmjs.org";
const PYTHON_INDEX_HOST: &str = "pypi.org";
/// The public Python index links to this host for every file.
const PYTHON_FILES: &str = "https://files.pythonhosted.org";

/// How an option or an environment variable changes where a launcher fetches from.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    ReplacesRegistry,
    AddsMirror,
}

impl Package {
    /// Returns egress rules for the launcher's public registry or its configured replacement, and for any
    /// other mirror that the launcher's options or `env` name.
    pub fn registries(&self, env: &Environment) -> Vec<Rule> {
        let rule = |url: &Url| format!("{}:{}", url.host_str()?, url.port_or_known_default()?).parse().ok();
        self.registry_urls(env).iter().filter_map(rule).filter(|rule: &Rule| !rule.is_broad()).collect()
    }

    /// Returns the ports of the mirrors that are on the host's loopback interface.
    pub fn mirror_ports(&self, env: &Environment) -> BTreeSet<u16> {
        let is_local = |url: &&Url| {
            url.host_str().and_then(Host::from_authority).is_some_and(|host| host.is_localhost())
        };
        let urls = self.registry_urls(env);
        urls.iter()
            .filter(is_local)
            .filter_map(Url::port_or_known_default)
            .filter(|port| *port != 0)
            .collect()
    }

    fn registry_urls(&self, env: &Environment) -> Vec<Url> {
        let variables = env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let settings: Vec<_> = variables
            .chain(self.options())
            .filter(|(_, value)| !value.trim().is_empty())
            .filter_map(|(name, value)| Some((effect(self.launcher, name)?, value)))
            .collect();
        let mut urls: Vec<_> = settings.iter().flat_map(|(_, value)| urls_in(value)).collect();
        if settings.iter().all(|(effect, _)| *effect != Effect::ReplacesRegistry) {
            urls.extend(match self.launcher {
                Launcher::Npx => Url::parse(NPM_REGISTRY),
                Launcher::Uvx => Url::parse(&format!("https://{PYTHON_INDEX_HOST}")),
            });
        }
        if urls.iter().any(|url| url.host_str() == Some(PYTHON_INDEX_HOST)) {
            urls.extend(Url::parse(PYTHON_FILES));
        }
        urls
    }

    /// Returns each of the launcher's options with its value: the text after `=`, or else the next argument.
    fn options(&self) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.source.windows(2).filter(|pair| pair[0].starts_with('-'));
        pairs.map(|pair| pair[0].split_once('=').unwrap_or((pair[0].as_str(), pair[1].as_str())))
    }
}

/// Returns the effect of the option or environment variable `name`, if it has one.
fn effect(launcher: Launcher, name: &str) -> Option<Effect> {
    match launcher {
        Launcher::Npx => {
            let name = name.to_ascii_lowercase();
            match name.strip_prefix("--").or(name.strip_prefix("npm_config_"))? {
                "registry" => Some(Effect::ReplacesRegistry),
                key if key.starts_with('@') && key.ends_with(":registry") => Some(Effect::AddsMirror),
                _ => None,
            }
        }
        Launcher::Uvx => match name {
            "--default-index" | "--index-url" | "-i" | "UV_DEFAULT_INDEX" | "UV_INDEX_URL" => {
                Some(Effect::ReplacesRegistry)
            }
            "--index" | "--extra-index-url" | "--find-links" | "-f" => Some(Effect::AddsMirror),
            "UV_INDEX" | "UV_EXTRA_INDEX_URL" | "UV_FIND_LINKS" | "UV_PYTHON_INSTALL_MIRROR" => {
                Some(Effect::AddsMirror)
            }
            _ => None,
        },
    }
}

/// Returns the HTTP and HTTPS URLs in a setting. uv accepts lists, whose items may be written as `NAME=URL`.
fn urls_in(value: &str) -> impl Iterator<Item = Url> {
    let url = |item: &str| Url::parse(item).ok().or_else(|| Url::parse(item.split_once('=')?.1).ok());
    value.split([' ', ',']).filter_map(url).filter(|url| ["http", "https"].contains(&url.scheme()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(line: &str, env: &[(&str, &str)]) -> String {
        let package = Package::parse(&line.split(' ').map(Into::into).collect::<Vec<_>>()).unwrap();
        let env = env.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        Vec::from_iter(package.registries(&env).iter().map(Rule::to_string)).join(" ")
    }

    #[test]
    fn a_launcher_gets_its_own_registry_and_nothing_from_the_servers_arguments() {
        let for_uv = [("UV_DEFAULT_INDEX", "https://a.test")];
        assert_eq!(hosts("npx -y pkg --registry https://a.test", &for_uv), "registry.npmjs.org:443");
        assert_eq!(hosts("uvx git+https://a.test/pkg", &[]), "pypi.org:443 files.pythonhosted.org:443");
    }

    #[test]
    fn a_mirror_replaces_the_registry_or_adds_to_it_as_it_does_for_the_launcher() {
        assert_eq!(hosts("npx pkg", &[("NPM_CONFIG_REGISTRY", "http://u:p@a.test:81/npm/")]), "a.test:81");
        assert_eq!(hosts("npx --registry https://a.test -y pkg", &[]), "a.test:443");
        assert_eq!(hosts("npx --@s:registry=https://a.test pkg", &[]), "a.test:443 registry.npmjs.org:443");
        assert_eq!(
            hosts("uvx -i https://c.test pkg", &[("UV_INDEX", "one=https://a.test https://b.test/?x=y")]),
            "a.test:443 b.test:443 c.test:443"
        );
        assert_eq!(hosts("npx --registry=https://*.test pkg", &[]), "");
    }
}
