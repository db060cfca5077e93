//! Reads one server's settings from a client's config, whichever client has spelt them. References such as
//! `${NAME}` are not expanded here.

use std::path::Path;

use serde_json::Value;

use super::mcp_remote;
use sandboxd_model::Environment;

/// The keys that say how to start or reach a server. They do not apply to `sandboxd mcp run`.
#[rustfmt::skip]
pub const CONNECTION_KEYS: &[&str] = &[
    "command", "args", "cwd", "env", "environment", "env_vars", "url", "httpUrl", "serverUrl", "headers",
    "http_headers", "env_http_headers", "bearer_token", "bearer_token_env_var", "oauth", "oauth_resource",
    "auth", "authProviderType", "scopes", "envFile",
];

#[derive(Clone)]
pub enum Settings {
    Stdio(StdioServer),
    Remote(RemoteServer),
}

#[derive(Clone)]
pub struct StdioServer {
    pub command: Vec<String>,
    pub env: Environment,
    pub cwd: Option<String>,
}

#[derive(Clone, Default)]
pub struct RemoteServer {
    pub url: String,
    pub headers: Environment,
    pub oauth: OAuthSettings,
}

#[derive(Clone, Default)]
pub struct OAuthSettings {
    pub client_id: Option<String>,
    pub client_secret: Option<String>,
    pub client_metadata_url: Option<String>,
    pub issuer: Option<String>,
    pub token_url: Option<String>,
    pub scopes: Vec<String>,
}

impl Settings {
    pub fn read(entry: &Value) -> Result<Self, String> {
        if let Some(url) = first_text(entry, &["httpUrl", "url", "serverUrl"]).filter(|url| !url.is_empty()) {
            return remote_server(entry, url).map(Self::Remote);
        }
        let server = stdio_server(entry)?;
        Ok(mcp_remote::parse(&server)?.map_or(Self::Stdio(server), Self::Remote))
    }
}

impl OAuthSettings {
    pub fn read(table: &Value) -> Self {
        let scopes = ["scopes", "scope"].iter().flat_map(|key| words(&table[key]).unwrap_or_default());
        let scopes = scopes.collect::<Vec<_>>().join(" ");
        Self {
            client_id: first_text(table, &["client_id", "clientId", "CLIENT_ID"]),
            client_secret: first_text(table, &["client_secret", "clientSecret", "CLIENT_SECRET"]),
            client_metadata_url: first_text(table, &["client_metadata_url", "clientMetadataUrl"]),
            issuer: first_text(table, &["issuer"]),
            token_url: first_text(table, &["tokenUrl"]),
            scopes: scopes.split_whitespace().map(Into::into).collect(),
        }
    }
}

/// Returns the variables that Codex passes on from its own environment. Each is a name or a table.
pub fn forwarded_variables(entry: &Value) -> Vec<String> {
    let variables = entry["env_vars"].as_array().into_iter().flatten();
    variables.filter_map(|variable| scalar(variable).or(scalar(&variable["name"]))).collect()
}

fn remote_server(entry: &Value, url: String) -> Result<RemoteServer, String> {
    if let Some(kind @ ("sse" | "ws")) = entry["type"].as_str().or(entry["transportType"].as_str()) {
        return Err(format!("its type is \"{kind}\"; give the URL at which it speaks Streamable HTTP"));
    }
    let is_oauth = |method: &String| ["oauth", "dynamic_discovery"].contains(&&method[..]);
    if first_text(entry, &["headersHelper", "http_headers_helper"]).is_some()
        || first_text(entry, &["authProviderType", "auth"]).is_some_and(|method| !is_oauth(&method))
    {
        return Err("only its client can make its credentials; give it a header or OAuth instead".into());
    }
    let mut headers = text_map(entry, "headers")?;
    headers.extend(text_map(entry, "http_headers")?);
    let from_variables = text_map(entry, "env_http_headers")?.into_iter();
    headers.extend(from_variables.map(|(header, variable)| (header, format!("${{{variable}}}"))));
    let token = scalar(&entry["bearer_token_env_var"]).map(|variable| format!("${{{variable}}}"));
    if let Some(token) = token.or(scalar(&entry["bearer_token"])) {
        headers.retain(|name, _| !name.eq_ignore_ascii_case("authorization"));
        headers.insert("Authorization".into(), format!("Bearer {token}"));
    }
    // Cursor names the table "auth", and Codex lists the scopes beside it.
    let mut oauth = OAuthSettings::read(entry.get("oauth").unwrap_or(&entry["auth"]));
    oauth.scopes.extend(words(&entry["scopes"]).unwrap_or_default());
    Ok(RemoteServer { url, headers, oauth })
}

fn stdio_server(entry: &Value) -> Result<StdioServer, String> {
    if entry.get("envFile").is_some() {
        return Err("it has an envFile; move those variables into its env".into());
    } else if entry["command"].is_null() && entry.get("settings").is_some() {
        return Err("a Zed extension starts it; list it with its own command instead".into());
    }
    // Older settings of Zed have the program, its arguments and its variables in a table of their own.
    let (entry, program) = match &entry["command"] {
        nested @ Value::Object(_) => (nested, &nested["path"]),
        program => (entry, program),
    };
    let command = words(program).filter(|words| !words.is_empty()).ok_or("it has no command")?;
    let mut command = [command, words(&entry["args"]).ok_or("its args are not a list of strings")?].concat();
    // Cursor allows a whole command line in "command", so split it into words.
    if program.is_string() && command[0].contains(' ') && !Path::new(&command[0]).exists() {
        if command[0].contains(['"', '\'', '\\', '|', '&', ';', '<', '>', '=']) {
            return Err("its command needs a shell; put each argument in its args".into());
        }
        let line = command.remove(0);
        command.splice(..0, line.split_whitespace().map(Into::into));
    }
    let forwarded = forwarded_variables(entry).into_iter().map(|name| (name.clone(), format!("${{{name}}}")));
    let env = forwarded.chain(text_map(entry, "environment")?).chain(text_map(entry, "env")?).collect();
    Ok(StdioServer { command, env, cwd: scalar(&entry["cwd"]) })
}

/// Reads a table of strings, which may be absent.
fn text_map(entry: &Value, key: &str) -> Result<Environment, String> {
    if entry[key].is_null() {
        return Ok(Environment::new());
    }
    let table = entry[key].as_object().ok_or(format!("its {key} is not an object"))?;
    let pairs = table.iter().filter(|(_, value)| !value.is_null());
    let pairs = pairs.map(|(name, value)| Some((name.clone(), scalar(value)?))).collect::<Option<_>>();
    pairs.ok_or(format!("its {key} has a value that is not a string"))
}

fn first_text(table: &Value, keys: &[&str]) -> Option<String> {
    keys.iter().find_map(|key| scalar(&table[key]))
}

fn words(value: &Value) -> Option<Vec<String>> {
    match value {
        Value::Null => Some(Vec::new()),
        Value::Array(words) => words.iter().map(scalar).collect(),
        other => Some(vec![scalar(other)?]),
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}
