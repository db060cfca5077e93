//! The config files of MCP clients, which say much the same in three ways.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde_json::{Map, Value, json};

use crate::model::Environment;

/// Where the servers are: in VS Code's settings, Claude's and Cursor's file, VS Code's own, and OpenCode's.
const SECTIONS: [&str; 4] = ["/mcp/servers", "/mcpServers", "/servers", "/mcp"];

pub struct ClientConfig {
    document: Value,
    section: &'static str,
}

/// As the file has it, with its `${...}` still in.
pub struct StdioServer {
    pub command: Vec<String>,
    pub env: Environment,
    pub cwd: Option<String>,
}

impl ClientConfig {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&fs::read_to_string(path)?)
    }

    fn parse(text: &str) -> Result<Self> {
        let document: Value =
            jsonc_parser::parse_to_serde_value(text.trim_start_matches('\u{feff}'), &Default::default())
                .map_err(|error| anyhow!("it is not JSON: {error}"))?;
        // OpenCode may have a server that is called "servers".
        let has_servers = |section: &&str| {
            document
                .pointer(section)
                .and_then(Value::as_object)
                .is_some_and(|found| !found.is_empty() && !found.contains_key("type"))
        };
        let section = SECTIONS.into_iter().find(has_servers);
        Ok(Self {
            section: section.context("it has no servers under \"mcpServers\", \"servers\" or \"mcp\"")?,
            document,
        })
    }

    /// Each by its name, or why it cannot be converted.
    pub fn servers(&self) -> Vec<(String, Result<StdioServer, String>)> {
        let section = self.document.pointer(self.section).and_then(Value::as_object);
        section.into_iter().flatten().map(|(name, entry)| (name.clone(), stdio_server(entry))).collect()
    }

    /// Has the entry `key` start sandboxd's server `name`. Its other settings stay.
    pub fn redirect(&mut self, key: &str, name: &str, env: &Environment) -> Result<()> {
        // By its path, because a desktop program's PATH is seldom the shell's.
        let program = std::env::current_exe()?.to_string_lossy().into_owned();
        let entry =
            self.document.pointer_mut(self.section).and_then(|section| section.get_mut(key)?.as_object_mut());
        let entry = entry.context("the entry has gone")?;
        entry.retain(|key, _| !["args", "cwd", "env", "environment"].contains(&&key[..]));
        let env_key = if entry["command"].is_array() {
            entry["command"] = json!([program, "mcp", "run", name]);
            "environment"
        } else {
            entry["command"] = program.into();
            entry.insert("args".into(), json!(["mcp", "run", name]));
            "env"
        };
        entry.extend((!env.is_empty()).then(|| (env_key.into(), json!(env))));
        Ok(())
    }

    /// The section with the servers, and nothing else of the file.
    pub fn to_paste(&self) -> String {
        let section = self.document.pointer(self.section).cloned().unwrap_or_default();
        let keys = self.section.rsplit('/').filter(|key| !key.is_empty());
        format!("{:#}", keys.fold(section, |inner, key| json!({key: inner})))
    }

    /// On the servers that the file has elsewhere.
    pub fn remarks(&self) -> impl Iterator<Item = String> {
        let projects = self.document.get("projects").and_then(Value::as_object).into_iter().flatten();
        let with_servers = projects
            .filter(|(_, project)| project["mcpServers"].as_object().is_some_and(|all| !all.is_empty()));
        with_servers.map(|(path, _)| {
            format!("the servers of the project {path}: not converted; import them from a file of their own")
        })
    }
}

fn stdio_server(entry: &Value) -> Result<StdioServer, String> {
    if ["url", "serverUrl"].iter().any(|key| entry.get(key).is_some()) {
        return Err("it is a remote server, which runs nothing here".into());
    } else if entry.get("envFile").is_some() {
        return Err("it has an envFile; move those variables into its env".into());
    }
    let words = |value: &Value| match value {
        Value::Null => Some(Vec::new()),
        Value::Array(words) => words.iter().map(scalar).collect(),
        other => Some(vec![scalar(other)?]),
    };
    let command = words(&entry["command"]).filter(|words| !words.is_empty()).ok_or("it has no command")?;
    let mut command = [command, words(&entry["args"]).ok_or("its args are not a list of strings")?].concat();
    // Cursor takes a whole command line there.
    if entry["command"].is_string() && command[0].contains(' ') && !Path::new(&command[0]).exists() {
        if command[0].contains(['"', '\'', '\\', '|', '&', ';', '<', '>', '=']) {
            return Err("its command needs a shell; put each argument in its args".into());
        }
        let line = command.remove(0);
        command.splice(..0, line.split_whitespace().map(Into::into));
    }
    let none = Map::new();
    let env = entry.get("env").or(entry.get("environment")).filter(|env| !env.is_null());
    let env = env
        .map_or(Some(&none), Value::as_object)
        .ok_or("its env is not an object")?
        .iter()
        .filter(|(_, value)| !value.is_null());
    let env = env.map(|(name, value)| Some((name.clone(), scalar(value)?))).collect::<Option<_>>();
    Ok(StdioServer {
        command,
        env: env.ok_or("its env has a value that is not a string")?,
        cwd: scalar(&entry["cwd"]),
    })
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_clients_way_of_saying_it_gives_the_same_server() {
        for text in [
            r#"{"mcpServers": {"a": {"command": "npx", "args": ["-y", "b"], "env": {"PORT": "1"}}}}"#,
            "\u{feff}{\"mcpServers\": {\"a\": {\"command\": \"npx -y b\", \"env\": {\"PORT\": 1, \"X\": null}}}}\r\n",
            r#"{/* VS Code */ "servers": {"a": {"type": "stdio", "command": "npx", "args": ["-y", "b",], "env": {"PORT": 1},},}}"#,
            r#"{"mcp": {"servers": {"a": {"command": "npx", "args": ["-y", "b"], "env": {"PORT": "1"}}}}}"#,
            r#"{"mcp": {"a": {"type": "local", "command": ["npx", "-y", "b"], "environment": {"PORT": "1"}}}}"#,
        ] {
            let (name, server) = ClientConfig::parse(text).unwrap().servers().remove(0);
            let server = server.unwrap();
            assert_eq!((&name[..], server.command.join("|")), ("a", "npx|-y|b".into()), "{text}");
            assert_eq!(server.env, [("PORT".into(), "1".into())].into());
        }
    }
}
