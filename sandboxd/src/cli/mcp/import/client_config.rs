//! Reads the config files of MCP clients (Claude, Cursor, VS Code and OpenCode), and rewrites their entries
//! in memory to start `sandboxd mcp run`. The clients store much the same information in slightly different
//! layouts.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value, json};

use sandboxd_model::Environment;

/// The key paths under which servers are listed. In order, they are for VS Code's settings, the files of
/// Claude and Cursor, VS Code's MCP file, and OpenCode's file.
const SECTIONS: [&[&str]; 4] = [&["mcp", "servers"], &["mcpServers"], &["servers"], &["mcp"]];
/// Claude Code lists further servers under this key, grouped by project folder.
const PROJECTS: &str = "projects";

/// A client's parsed config file.
pub struct ClientConfig {
    document: Value,
    /// The key path of each section of `document` that lists servers.
    sections: Vec<Vec<String>>,
}

/// One server that a client's config file lists.
pub struct ListedServer {
    /// The server's name in that file.
    pub key: String,
    /// The key path of the section that lists the server.
    section: Vec<String>,
    /// The server's settings, or the reason why it cannot be converted.
    pub server: Result<StdioServer, String>,
}

/// A stdio server's settings as the client's file has them, with `${...}` references not yet expanded.
#[derive(Clone)]
pub struct StdioServer {
    pub command: Vec<String>,
    pub env: Environment,
    pub cwd: Option<String>,
    /// The folder of the project under which the file lists the server, if any.
    pub project: Option<PathBuf>,
}

impl ClientConfig {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&fs::read_to_string(path)?)
    }

    fn parse(text: &str) -> Result<Self> {
        let document: Value =
            jsonc_parser::parse_to_serde_value(text.trim_start_matches('\u{feff}'), &Default::default())
                .map_err(|error| anyhow!("it is not JSON: {error}"))?;
        // A table with a "type" key is a server and not a section, because an OpenCode server may be named
        // "servers".
        let has_servers = |section: &Vec<String>| {
            section_table(&document, section)
                .is_some_and(|found| !found.is_empty() && !found.contains_key("type"))
        };
        let owned = |keys: &[&str]| keys.iter().map(|key| key.to_string()).collect();
        let projects = document[PROJECTS].as_object().into_iter().flat_map(Map::keys);
        let project_sections =
            projects.map(|folder| owned(&[PROJECTS, folder, "mcpServers"])).filter(has_servers);
        let sections: Vec<_> =
            SECTIONS.map(owned).into_iter().find(has_servers).into_iter().chain(project_sections).collect();
        ensure!(!sections.is_empty(), "it has no servers under \"mcpServers\", \"servers\" or \"mcp\"");
        Ok(Self { document, sections })
    }

    pub fn servers(&self) -> Vec<ListedServer> {
        let mut servers = Vec::new();
        for section in &self.sections {
            let project = (section[0] == PROJECTS).then(|| PathBuf::from(&section[1]));
            for (key, entry) in section_table(&self.document, section).into_iter().flatten() {
                let server = stdio_server(entry, project.clone());
                servers.push(ListedServer { key: key.clone(), section: section.clone(), server });
            }
        }
        servers
    }

    /// Changes the server's entry to run `sandboxd mcp run NAME` with the variables `env`. Settings other
    /// than the command, the working directory and the environment are kept.
    pub fn redirect(&mut self, listed: &ListedServer, name: &str, env: &Environment) -> Result<()> {
        // Use the full path, because a desktop application rarely has the same PATH as the user's shell.
        let program = std::env::current_exe()?.to_string_lossy().into_owned();
        let entry = section_mut(&mut self.document, &listed.section)[&listed.key].as_object_mut();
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

    /// Returns JSON with only the sections that list servers, for the user to paste into the client's file.
    pub fn servers_json(&self) -> String {
        let mut excerpt = Value::Null;
        for section in &self.sections {
            *section_mut(&mut excerpt, section) = json!(section_table(&self.document, section));
        }
        format!("{excerpt:#}")
    }
}

fn section_table<'a>(document: &'a Value, section: &[String]) -> Option<&'a Map<String, Value>> {
    section.iter().try_fold(document, |inner, key| inner.get(key))?.as_object()
}

fn section_mut<'a>(document: &'a mut Value, section: &[String]) -> &'a mut Value {
    section.iter().fold(document, |inner, key| &mut inner[key])
}

fn stdio_server(entry: &Value, project: Option<PathBuf>) -> Result<StdioServer, String> {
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
    // Cursor allows a whole command line in "command", so split it into words.
    if entry["command"].is_string() && command[0].contains(' ') && !Path::new(&command[0]).exists() {
        if command[0].contains(['"', '\'', '\\', '|', '&', ';', '<', '>', '=']) {
            return Err("its command needs a shell; put each argument in its args".into());
        }
        let line = command.remove(0);
        command.splice(..0, line.split_whitespace().map(Into::into));
    }
    let empty = Map::new();
    let env = entry.get("env").or(entry.get("environment")).filter(|env| !env.is_null());
    let env = env
        .map_or(Some(&empty), Value::as_object)
        .ok_or("its env is not an object")?
        .iter()
        .filter(|(_, value)| !value.is_null());
    let env = env.map(|(name, value)| Some((name.clone(), scalar(value)?))).collect::<Option<_>>();
    Ok(StdioServer {
        command,
        env: env.ok_or("its env has a value that is not a string")?,
        cwd: scalar(&entry["cwd"]),
        project,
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
    fn every_client_format_parses_to_the_same_server() {
        for text in [
            r#"{"mcpServers": {"a": {"command": "npx", "args": ["-y", "b"], "env": {"PORT": "1"}}}}"#,
            "\u{feff}{\"mcpServers\": {\"a\": {\"command\": \"npx -y b\", \"env\": {\"PORT\": 1, \"X\": null}}}}\r\n",
            r#"{/* VS Code */ "servers": {"a": {"type": "stdio", "command": "npx", "args": ["-y", "b",], "env": {"PORT": 1},},}}"#,
            r#"{"projects": {"/a/b": {}, "/a/c": {"mcpServers": {"a": {"command": "npx -y b", "env": {"PORT": 1}}}}}}"#,
            r#"{"mcp": {"servers": {"a": {"command": "npx", "args": ["-y", "b"], "env": {"PORT": "1"}}}}}"#,
            r#"{"mcp": {"a": {"type": "local", "command": ["npx", "-y", "b"], "environment": {"PORT": "1"}}}}"#,
        ] {
            let ListedServer { key, server, .. } = ClientConfig::parse(text).unwrap().servers().remove(0);
            let server = server.unwrap();
            assert_eq!((&key[..], server.command.join("|")), ("a", "npx|-y|b".into()), "{text}");
            assert_eq!(server.env, [("PORT".into(), "1".into())].into());
        }
    }
}
