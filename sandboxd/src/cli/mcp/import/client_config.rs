//! Reads the config files of MCP clients, and rewrites their entries in memory to start `sandboxd mcp run`.
//! The clients store much the same information in slightly different layouts. `settings` reads one entry.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value, json};

use super::paths::read_text;
use super::settings::{CONNECTION_KEYS, Settings, forwarded_variables};
use sandboxd_model::Environment;

const OPENCODE_SECTION: &str = "mcp";
/// The key paths under which servers are listed. In order, they are for the settings of VS Code and
/// OpenCode 2, the files of Claude, Cursor and Gemini CLI, VS Code's MCP file, Zed's settings, and the files
/// of Codex and OpenCode 1.
const SECTIONS: [&[&str]; 6] = [
    &["mcp", "servers"],
    &["mcpServers"],
    &["servers"],
    &["context_servers"],
    &["mcp_servers"],
    &[OPENCODE_SECTION],
];
/// Claude Code lists further servers under this key, grouped by project folder.
const PROJECTS: &str = "projects";

/// A client's parsed config file.
pub struct ClientConfig {
    document: Value,
    is_toml: bool,
    /// The key path of each section of `document` that lists servers.
    sections: Vec<Vec<String>>,
}

/// One server that a client's config file lists.
pub struct ListedServer {
    /// The server's name in that file.
    pub key: String,
    /// The key path of the section that lists the server.
    section: Vec<String>,
    /// The folder of the project under which the file lists the server, if any.
    pub project: Option<PathBuf>,
    pub is_disabled: bool,
    /// The server's settings, or the reason why it cannot be converted.
    pub settings: Result<Settings, String>,
}

impl ClientConfig {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path)?)
    }

    fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let is_toml = !text.trim_start().starts_with(['{', '/']);
        let document: Value = if is_toml {
            // The whole error would quote a line, which may have a token.
            toml::from_str(text).map_err(|error| {
                let line = text[..error.span().unwrap_or_default().start].matches('\n').count() + 1;
                anyhow!("it is neither a JSON object nor TOML: line {line}: {}", error.message())
            })?
        } else {
            jsonc_parser::parse_to_serde_value(text, &Default::default())
                .map_err(|error| anyhow!("it is not JSON: {error}"))?
        };
        let owned = |keys: &[&str]| keys.iter().map(|key| key.to_string()).collect::<Vec<_>>();
        let projects = document[PROJECTS].as_object().into_iter().flat_map(Map::keys);
        let project_sections = projects.map(|folder| owned(&[PROJECTS, folder, "mcpServers"]));
        let sections = SECTIONS.map(owned).into_iter().chain(project_sections);
        let sections: Vec<_> = sections.filter(|section| has_servers(&document, section)).collect();
        ensure!(
            !sections.is_empty(),
            "it has no servers under mcpServers, servers, context_servers, mcp_servers or mcp"
        );
        Ok(Self { document, is_toml, sections })
    }

    pub fn servers(&self) -> Vec<ListedServer> {
        let mut servers = Vec::new();
        for section in &self.sections {
            for (key, entry) in section_table(&self.document, section).into_iter().flatten() {
                servers.push(ListedServer {
                    key: key.clone(),
                    section: section.clone(),
                    project: (section[0] == PROJECTS).then(|| PathBuf::from(&section[1])),
                    is_disabled: entry["enabled"] == false || entry["disabled"] == true,
                    settings: Settings::read(entry),
                });
            }
        }
        servers
    }

    /// Changes the server's entry to run `sandboxd mcp run NAME` with the variables `env`. The settings that
    /// do not say how to reach the server are kept.
    pub fn redirect(&mut self, listed: &ListedServer, name: &str, env: &Environment) -> Result<()> {
        // Use the full path, because a desktop application rarely has the same PATH as the user's shell.
        let program = std::env::current_exe()?.to_string_lossy().into_owned();
        let entry = &mut section_mut(&mut self.document, &listed.section)[&listed.key];
        let (forwarded, has_nested_command) = (forwarded_variables(entry), entry["command"].is_object());
        let has_opencode_type = entry["type"] == "local" || entry["type"] == "remote";
        let is_opencode = listed.section == [OPENCODE_SECTION]
            || (listed.section[0] == OPENCODE_SECTION && has_opencode_type);
        let (forwarded, env): (Environment, Environment) =
            env.clone().into_iter().partition(|(name, _)| forwarded.contains(name));

        let mut launch = if is_opencode {
            json!({"command": [program, "mcp", "run", name]})
        } else {
            let key = if has_nested_command { "path" } else { "command" };
            json!({key: program, "args": ["mcp", "run", name]})
        };
        if !env.is_empty() {
            launch[if is_opencode { "environment" } else { "env" }] = json!(env);
        }
        if !forwarded.is_empty() {
            launch["env_vars"] = json!(Vec::from_iter(forwarded.keys()));
        }
        if has_nested_command {
            launch = json!({"command": launch});
        }
        for key in
            ["type", "transportType"].into_iter().filter(|key| entry[key].is_string()).collect::<Vec<_>>()
        {
            entry[key] = json!(if is_opencode { "local" } else { "stdio" });
        }
        let entry = entry.as_object_mut().context("the entry has gone")?;
        entry.retain(|key, _| !CONNECTION_KEYS.contains(&&key[..]));
        entry.extend(launch.as_object().cloned().unwrap_or_default());
        Ok(())
    }

    /// Returns only the sections that list servers, in the file's format, for the user to paste into it.
    pub fn servers_text(&self) -> Result<String> {
        let mut excerpt = Value::Null;
        for section in &self.sections {
            *section_mut(&mut excerpt, section) = json!(section_table(&self.document, section));
        }
        Ok(if self.is_toml { toml::to_string(&excerpt)?.trim_end().into() } else { format!("{excerpt:#}") })
    }
}

fn has_servers(document: &Value, section: &[String]) -> bool {
    let is_server = |entry: &Value| ["type", "url"].iter().any(|key| entry[key].is_string());
    let Some(table) = section_table(document, section) else { return false };
    match section {
        // VS Code and Gemini CLI keep other settings under "mcp".
        [key] if key == OPENCODE_SECTION => {
            table.values().any(|entry| is_server(entry) || entry["command"].is_array())
        }
        // An OpenCode server may be named "servers".
        _ => !table.is_empty() && !table.get("type").is_some_and(Value::is_string),
    }
}

fn section_table<'a>(document: &'a Value, section: &[String]) -> Option<&'a Map<String, Value>> {
    section.iter().try_fold(document, |inner, key| inner.get(key))?.as_object()
}

fn section_mut<'a>(document: &'a mut Value, section: &[String]) -> &'a mut Value {
    section.iter().fold(document, |inner, key| &mut inner[key])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_client_format_parses_to_the_same_server() {
        for text in [
            r#"{"mcpServers": {"a": {"command": "npx", "args": ["-y", "b"], "env": {"PORT": "1"}}}}"#,
            "\u{feff}{\"mcpServers\": {\"a\": {\"command\": \"npx -y b\", \"env\": {\"PORT\": 1, \"X\": null}}}}\r\n",
            r#"{/* VS Code */ "servers": {"a": {"type": "stdio", "command": "npx", "args": ["-y", "b",], "env": {"PORT": 1},},}}"#,
            r#"{"projects": {"/a/b": {}, "/a/c": {"mcpServers": {"a": {"command": "npx -y b", "env": {"PORT": 1}}}}}}"#,
            r#"{"mcp": {"servers": {"a": {"command": "npx", "args": ["-y", "b"], "env": {"PORT": "1"}}}}}"#,
            r#"{"mcp": {"a": {"type": "local", "command": ["npx", "-y", "b"], "environment": {"PORT": "1"}}}}"#,
            r#"{"mcp": {"allowed": ["a"]}, "mcpServers": {"a": {"command": "npx -y b", "env": {"PORT": 1}}}}"#,
            r#"{"context_servers": {"a": {"command": {"path": "npx", "args": ["-y", "b"], "env": {"PORT": "1"}}}}}"#,
            "[mcp_servers.a]\r\ncommand = 'npx'\r\nargs = ['-y', 'b']\r\n[mcp_servers.a.env]\r\nPORT = '1'\r\n",
        ] {
            let mut servers = ClientConfig::parse(text).unwrap().servers();
            let ListedServer { key, settings, .. } = servers.remove(0);
            let Ok(Settings::Stdio(server)) = settings else { panic!("{text}") };
            assert_eq!(
                (&key[..], server.command.join("|"), servers.len()),
                ("a", "npx|-y|b".into(), 0),
                "{text}"
            );
            assert_eq!(server.env, [("PORT".into(), "1".into())].into());
        }
    }
}
