//! Recognizes the reference servers that need something besides their package in order to work in a Run.
//! `sandbox` sets the variables that they need, and `sandboxd mcp import` sets up the rest.

use super::package::Package;

/// One of the MCP project's reference servers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StockServer {
    Fetch,
    Filesystem,
    Git,
    Memory,
}

impl StockServer {
    /// Finds the server whose package, program, module or image `command` names.
    pub fn detect(command: &[String]) -> Option<Self> {
        let words = match (Package::parse(command), command) {
            (Ok(package), _) => package.source,
            (_, [_, option, module, ..]) if option == "-m" => vec![module.replace('_', "-")],
            // The second word is the script that an interpreter runs.
            _ => command.iter().take(2).cloned().collect(),
        };
        words.iter().find_map(|word| Self::named_by(word))
    }

    fn named_by(word: &str) -> Option<Self> {
        let parts: Vec<_> = word.split(['/', '@', '=', '<', '>', '~', '[', ':']).collect();
        let scoped = parts.windows(2).rev().find_map(|pair| match pair {
            ["modelcontextprotocol", package] => package.strip_prefix("server-"),
            ["mcp", image] if !word.starts_with('/') => Some(*image),
            _ => None,
        });
        // In a path, only the program counts, because a project's folder can have any name.
        let program = if word.starts_with('/') { parts.last() } else { parts.first() };
        match scoped.or(program?.strip_prefix("mcp-server-"))? {
            "fetch" => Some(Self::Fetch),
            "filesystem" => Some(Self::Filesystem),
            "git" => Some(Self::Git),
            "memory" => Some(Self::Memory),
            _ => None,
        }
    }

    /// Returns the variables that the server gets unless its entry sets them.
    pub fn default_variables(self) -> &'static [(&'static str, &'static str)] {
        match self {
            // If Node works, the server's HTML library runs `npm install` in its own read-only folder, and
            // every page fails. Node exits on this unknown option, so the library uses its Python parser.
            Self::Fetch => &[("NODE_OPTIONS", "--node-is-turned-off")],
            _ => &[],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::StockServer::*;
    use super::*;

    #[test]
    fn a_server_is_recognized_however_it_is_started_but_not_by_its_arguments() {
        for (line, expected) in [
            ("npx -y @modelcontextprotocol/server-memory@1.2", Some(Memory)),
            ("node /a/node_modules/@modelcontextprotocol/server-filesystem/dist/index.js", Some(Filesystem)),
            ("uvx --from mcp-server-git==1 mcp-server-git", Some(Git)),
            ("/a/bin/python -m mcp_server_fetch", Some(Fetch)),
            ("/a/bin/mcp-server-fetch --x", Some(Fetch)),
            ("mcp/memory:latest", Some(Memory)),
            ("npx -y other mcp-server-git", None),
            ("node /a/mcp/memory/index.js", None),
            ("node /a/mcp-server-memory/index.js", None),
        ] {
            let command: Vec<_> = line.split(' ').map(Into::into).collect();
            assert_eq!(StockServer::detect(&command), expected, "{line}");
        }
    }
}
