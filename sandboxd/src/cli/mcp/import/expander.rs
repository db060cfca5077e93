//! Expands what an MCP client would expand in a server's settings: `~`, references such as
//! `${workspaceFolder}`, and relative paths. `convert` uses this because sandboxd's config needs literal
//! values.

use std::path::{Path, PathBuf};

use super::paths::{ImportingUser, is_script};
use crate::cli::credentials::has_reference;
use sandboxd_mcp::Package;

/// Expands the references in the settings of one server.
pub struct Expander {
    home: String,
    /// The project's folder. It is `None` for a user's global config file, which applies to every project.
    workspace: Option<PathBuf>,
}

impl Expander {
    /// Creates an expander for a server in the client's config `file`. The workspace is `project` if that is
    /// given, and otherwise the project folder that contains the file.
    pub fn new(user: &ImportingUser, file: &Path, project: Option<PathBuf>) -> Self {
        let file = file.canonicalize().unwrap_or_default();
        let is_client_folder = |folder: &&Path| folder.ends_with(".vscode") || folder.ends_with(".cursor");
        let enclosing = file.ancestors().skip(1).find(|folder| !is_client_folder(folder));
        let enclosing = enclosing.filter(|folder| *folder != user.home && !user.is_hidden(folder));
        Self { home: user.home.to_string_lossy().into(), workspace: project.or(enclosing.map(Into::into)) }
    }

    /// Expands `text`. Returns `None` if it has a reference that only the client can expand.
    pub fn expand(&self, text: &str) -> Option<String> {
        let text = text.strip_prefix("~/").map_or(text.into(), |rest| format!("{}/{rest}", self.home));
        let mut text = ["${userHome}", "${HOME}", "${env:HOME}", "{env:HOME}"]
            .iter()
            .fold(text, |text, name| text.replace(name, &self.home));
        if let Some(workspace) = &self.workspace {
            text = text.replace("${workspaceFolder}", &workspace.to_string_lossy());
        }
        Some(text).filter(|text| !has_reference(text))
    }

    /// Makes the relative paths in `command` absolute. They are relative to the folder in which the client
    /// would start the server, which is `cwd` if that is set, and otherwise the workspace.
    pub fn make_paths_absolute(&self, command: &mut [String], cwd: Option<&str>) -> Result<(), String> {
        // A package's name can end in `.js` or `.py`, and must not be mistaken for a script.
        let names_package = Package::parse(command).is_ok();
        let base = cwd.map(Path::new).or(self.workspace.as_deref());
        for (index, word) in command.iter_mut().enumerate().filter(|(_, word)| !word.starts_with('/')) {
            let Some(path) = base.map(|base| base.join(&*word)) else {
                let path = Path::new(word);
                let is_file = is_script(path) && !names_package && !word.contains([':', '=']);
                if is_file || path.starts_with(".") || path.starts_with("..") {
                    return Err(format!("only its client knows where {word} is; give the whole path"));
                }
                continue;
            };
            let is_path = word.contains('/') || (index > 0 && word.contains('.'));
            if let Some(real) = path.canonicalize().ok().filter(|_| is_path) {
                // Do not resolve symlinks in the program's path. A virtual environment's Python is a symlink,
                // and uses the environment only if it is started through that symlink.
                let path = if index == 0 { path.components().collect() } else { real };
                *word = path.to_string_lossy().into();
            }
        }
        Ok(())
    }
}
