//! What the gateway serves at one URL. OAuth calls this a protected resource.

use sandboxd_model::is_safe_name;

const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    /// The server of the `[mcp.NAME]` table with this name.
    Entry(String),
    /// The tools of `sandboxd mcp serve`.
    Sandbox,
}

impl Resource {
    /// Each resource has exactly one path, so that it has exactly one audience.
    pub fn from_path(path: &str) -> Option<Self> {
        match path.strip_prefix("/mcp/") {
            Some(name) => is_safe_name(name, MAX_NAME_BYTES).then(|| Self::Entry(name.into())),
            None => (path == "/sandbox").then_some(Self::Sandbox),
        }
    }

    pub fn path(&self) -> String {
        match self {
            Self::Entry(name) => format!("/mcp/{name}"),
            Self::Sandbox => "/sandbox".into(),
        }
    }

    /// Returns the scope that allows every request. Each narrower scope adds a colon and more to it.
    pub fn full_scope(&self) -> String {
        match self {
            Self::Entry(name) => format!("mcp:{name}"),
            Self::Sandbox => "sandbox".into(),
        }
    }
}
