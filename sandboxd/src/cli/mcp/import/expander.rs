//! Expands what an MCP client would expand in a server's settings: `~`, references such as
//! `${workspaceFolder}`, and relative paths. `convert` uses this because sandboxd's config needs literal
//! values.

use std::path::{Path, PathBuf};

use super::paths::{ImportingUser, is_script};
use crate::cli::credentials::has_reference;
use sandboxd_mcp::Package;
use sandboxd_model::Environment;

/// Expands the references in the settings of one server.
pub struct Expander {
    /// The values of the variables that may be filled in: `HOME`, and those that the user has named.
    variables: Environment,
    /// The project's folder. It is `None` for a user's global config file, which applies to every project.
    workspace: Option<PathBuf>,
    /// Whether the file is Gemini CLI's, in which `$NAME` is a reference wherever it stands.
    is_gemini: bool,
}

impl Expander {
    /// Creates an expander for a server in the client's config `file`. The workspace is `project` if that is
    /// given, and otherwise the project folder that contains the file.
    pub fn new(user: &ImportingUser, file: &Path, project: Option<PathBuf>, given: &Environment) -> Self {
        let has_gemini_name = file.file_name().is_some_and(|name| name.to_string_lossy().contains("gemini"));
        // The file may be a symlink to a user's collection of dotfiles.
        let mut paths = [std::path::absolute(file), file.canonicalize()].into_iter().flatten();
        let mut variables = given.clone();
        variables.insert("HOME".into(), user.home.to_string_lossy().into());
        Self {
            variables,
            workspace: project.or_else(|| user.project_of(file)),
            is_gemini: has_gemini_name || paths.any(|path| path.with_file_name("").ends_with(".gemini")),
        }
    }

    /// Rewrites each `$NAME` that is a reference as `${NAME}`.
    ///
    /// In another client's file, a `$` is more often a part of a password or of a shell script. There it
    /// counts only before a name in capitals, at the start of a value.
    pub fn with_braces(&self, text: &str) -> String {
        let mut parts = text.split('$');
        let mut marked = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let end = part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            let (name, rest) = part.split_at(end.unwrap_or(part.len()));
            let is_name = name.starts_with(|c: char| !c.is_ascii_digit());
            let is_in_capitals = !name.contains(|c: char| c.is_ascii_lowercase());
            let is_option = marked.starts_with('-') && marked.ends_with('=');
            let starts_value = (["", "Bearer "].contains(&&marked[..]) || is_option) && !rest.contains(' ');
            let is_reference =
                if self.is_gemini { is_in_capitals || starts_value } else { is_in_capitals && starts_value };
            marked +=
                &if is_name && is_reference { format!("${{{name}}}{rest}") } else { format!("${part}") };
        }
        marked
    }

    /// Expands `text`. Returns `None` if it has a reference that only the client can expand.
    pub fn expand(&self, text: &str) -> Option<String> {
        let mut text = self.with_braces(text).replace("${userHome}", "${HOME}");
        if text == "~" || text.starts_with("~/") {
            text.replace_range(..1, "${HOME}");
        }
        for (name, value) in &self.variables {
            for start in ["${env:", "{env:", "${input:", "${"] {
                text = text.replace(&format!("{start}{name}}}"), value);
            }
        }
        if let Some(workspace) = &self.workspace {
            text = text.replace("${workspaceFolder}", &workspace.to_string_lossy());
        }
        Some(text).filter(|text| !has_reference(text))
    }

    /// Expands a text that the entry cannot do without. `what` names it in the error.
    pub fn expand_or_explain(&self, text: &str, what: &str) -> Result<String, String> {
        let advice = "write that out, or name the variable with --from-env";
        self.expand(text).ok_or(format!("only its client can fill in {what}; {advice}"))
    }

    /// Returns the absolute path of `folder`, which is relative to `cwd` if that is set, and otherwise to the
    /// workspace.
    pub fn resolve_folder(&self, folder: &str, cwd: Option<&str>) -> Result<String, String> {
        if folder.starts_with('/') {
            return Ok(folder.into());
        }
        let base = cwd.map(Path::new).or(self.workspace.as_deref());
        let base = base.ok_or(format!("only its client knows where {folder} is; give the whole path"))?;
        let real = base.join(folder).canonicalize().map_err(|error| format!("{folder}: {error}"))?;
        Ok(real.to_string_lossy().into())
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
                // The same goes for a package in `node_modules`, which may be a symlink out of that folder.
                let keeps_links = index == 0 || (word.contains("node_modules") && !word.contains(".."));
                let path = if keeps_links { path.components().collect() } else { real };
                *word = path.to_string_lossy().into();
            }
        }
        Ok(())
    }
}
