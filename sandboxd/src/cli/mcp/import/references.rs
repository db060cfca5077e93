//! Fills in what a client would have: `~`, `${workspaceFolder}` and relative paths.

use std::path::{Path, PathBuf};

use super::paths::{Person, is_script};
use crate::mcp::Package;

pub struct References {
    home: String,
    /// A person's own config file applies to every project, so it has none.
    workspace: Option<PathBuf>,
}

impl References {
    pub fn new(person: &Person, file: &Path, project: Option<PathBuf>) -> Self {
        let file = file.canonicalize().unwrap_or_default();
        let is_clients = |folder: &&Path| folder.ends_with(".vscode") || folder.ends_with(".cursor");
        let around = file.ancestors().skip(1).find(|folder| !is_clients(folder));
        let around = around.filter(|folder| *folder != person.home && !person.hides(folder));
        Self { home: person.home.to_string_lossy().into(), workspace: project.or(around.map(Into::into)) }
    }

    /// Gives nothing if it has a reference that only the client can fill in.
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

    /// A client starts a server in its `cwd`, or else in the project.
    pub fn make_paths_absolute(&self, command: &mut [String], cwd: Option<&str>) -> Result<(), String> {
        // A package's name may end as a script's does.
        let names_package = Package::of(command).is_ok();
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
                // A program may be a link into a virtual environment, and must be run as that.
                let path = if index == 0 { path.components().collect() } else { real };
                *word = path.to_string_lossy().into();
            }
        }
        Ok(())
    }
}

pub fn has_reference(text: &str) -> bool {
    ["${", "{env:", "{file:"].iter().any(|start| text.contains(start))
}
