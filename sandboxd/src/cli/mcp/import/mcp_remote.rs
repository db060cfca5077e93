//! Parses the command line of `mcp-remote`, a program with which clients that speak only stdio reach a remote
//! server. sandboxd reaches that server itself, so the program is not needed.

use super::entry::program_name;
use super::settings::{OAuthSettings, RemoteServer, StdioServer};

const PACKAGE_RUNNERS: [&str; 5] = ["bunx", "npm", "npx", "pnpm", "yarn"];
/// These flags affect only `mcp-remote` itself.
const IGNORED_SWITCHES: [&str; 5] = ["--", "--allow-http", "--debug", "--enable-proxy", "--silent"];
const IGNORED_OPTIONS: [&str; 2] = ["--auth-timeout", "--host"];

/// Returns the remote server, or `None` if the command does not run `mcp-remote`.
pub fn parse(StdioServer { command, env, .. }: &StdioServer) -> Result<Option<RemoteServer>, String> {
    let is_package = |word: &String| word.split('@').next() == Some("mcp-remote");
    let position = match program_name(command) {
        "mcp-remote" => Some(0),
        runner if PACKAGE_RUNNERS.contains(&runner) => command.iter().rposition(is_package),
        _ => None,
    };
    let Some(position) = position else { return Ok(None) };

    let (mut server, mut words) =
        (RemoteServer::default(), command[position + 1..].iter().map(String::as_str));
    while let Some(word) = words.next() {
        let mut value = || words.next().ok_or(format!("its {word} has no value"));
        let mut oauth = || {
            let table =
                serde_json::from_str(value()?).map_err(|_| format!("its {word} is not inline JSON"))?;
            Ok::<_, String>(OAuthSettings::read(&table))
        };
        match word {
            "--static-oauth-client-metadata" => server.oauth.scopes = oauth()?.scopes,
            "--static-oauth-client-info" => {
                OAuthSettings {
                    client_id: server.oauth.client_id,
                    client_secret: server.oauth.client_secret,
                    ..
                } = oauth()?;
            }
            "--header" => {
                let (name, text) =
                    value()?.split_once(':').ok_or("it has a --header that is not NAME:VALUE")?;
                // mcp-remote fills these references in from its own environment.
                let fill_in = |text: String, (name, value): (&String, &String)| {
                    text.replace(&format!("${{{name}}}"), value)
                };
                server.headers.insert(name.trim().into(), env.iter().fold(text.trim().into(), fill_in));
            }
            "--transport" => {
                if value()? == "sse-only" {
                    return Err(
                        "its transport is SSE; give the URL at which it speaks Streamable HTTP".into()
                    );
                }
            }
            _ if IGNORED_SWITCHES.contains(&word) => {}
            _ if IGNORED_OPTIONS.contains(&word) => _ = value()?,
            _ if word.starts_with('-') => {
                let flag = word.split(['=', ' ']).next().unwrap_or_default();
                return Err(format!("an entry has no equivalent of mcp-remote's {flag}"));
            }
            _ if server.url.is_empty() => server.url = word.into(),
            // This is the port on which mcp-remote would receive a login.
            _ if word.parse::<u16>().is_ok() => {}
            _ => return Err("it gives mcp-remote more than one URL".into()),
        }
    }
    Ok(Some(server))
}
