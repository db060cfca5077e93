//! Gives the stock `server-memory` a data folder, and finds the file in which it has kept the user's data so
//! far. By default that file is in the server's own package, which is read-only in a Run.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use serde_json::Value;

use super::convert::Converter;
use super::entry::Draft;
use super::naming::is_in_family;
use super::paths::{ImportingUser, canonical_or_same, read_text};
use sandboxd_config::{Config, McpEntry};
use sandboxd_mcp::{DataFolder, DataOwner};
use sandboxd_model::{BackendKind, Digest};

const VARIABLE: &str = "MEMORY_FILE_PATH";
const DATA_DIR: &str = "/data";
/// The server's folder, to which a relative path and the default file are relative.
const PACKAGE_FOLDER: &str = "node_modules/@modelcontextprotocol/server-memory/dist";
const DEFAULT_FILES: [&str; 2] = ["memory.jsonl", "memory.json"];

/// A file of the unsandboxed server, which is copied to the user's data folder.
pub struct OldMemory {
    source: PathBuf,
    /// The name of the copy in the data folder.
    file_name: String,
    contents: String,
}

impl OldMemory {
    /// Copies the file to the user's data folder for the entry `name`, unless that has a copy already.
    /// Returns a note for the user.
    pub fn copy_to_data_folder(
        &self,
        name: &str,
        user: &ImportingUser,
        config: &Config,
        state_dir: &Path,
    ) -> Result<String> {
        let source = self.source.display();
        let copy = || {
            let settings = config.mcp.get(name).and_then(|entry| entry.data_dir.as_ref());
            let owner = DataOwner { caller: format!("uid:{}", user.uid), subject: String::new() };
            let folder = DataFolder::new(state_dir, name, owner)?;
            folder.create_if_missing(settings.context("the entry has no data_dir")?, || Ok(()))?;
            folder.add_file(&self.file_name, self.contents.as_bytes())
        };
        match copy() {
            Ok(()) => Ok(format!("copied {source} to your data folder; the server no longer uses that file")),
            Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::AlreadyExists) => {
                Ok(format!("your data folder has its data already, so {source} is not copied"))
            }
            Err(error) => Err(error.context(format!("{source} could not be copied to your data folder"))),
        }
    }
}

impl Converter<'_> {
    /// Points the server at a data folder, unless the user lets it write to the folder of its present file.
    pub(super) fn set_up_memory(&self, name: &str, draft: &mut Draft) -> Result<(), String> {
        if draft.client_env.contains_key(VARIABLE) {
            return Err(format!("only its client can fill in {VARIABLE}; name the variable with --from-env"));
        }
        let own_file = draft.entry.env.get(VARIABLE).filter(|path| !path.is_empty()).cloned();
        if own_file.as_ref().is_some_and(|file| self.may_keep_using(name, file)) {
            return Ok(());
        }
        if self.default_backend != BackendKind::Jail {
            return Err("it needs a data folder, which the default profile's microVM cannot have; write an \
                        entry for it by hand, with `backend = \"jail\"` and `data_dir`"
                .into());
        }
        // Entries that had different files must stay different, or one would be taken for the other.
        let suffix = own_file.as_ref().map(|path| format!("-{}", &Digest::sha256(path).to_string()[..8]));
        let file_name = format!("memory{}.jsonl", suffix.unwrap_or_default());
        draft.entry.env.insert(VARIABLE.into(), format!("{DATA_DIR}/{file_name}"));
        draft.entry.data_dir = Some(DATA_DIR.into());

        let names = own_file.as_deref().map_or(DEFAULT_FILES.to_vec(), |file| vec![file]);
        let folders = self.package_folders(&draft.entry.command);
        // An absolute name replaces the folder to which it is joined.
        let candidates = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
        let absolute = names.iter().map(PathBuf::from).filter(|path| path.is_absolute());
        let mut files: Vec<_> = candidates.chain(absolute).filter(|path| path.is_file()).collect();
        files.sort_by_key(|file| (file.metadata().and_then(|file| file.modified()).ok(), file.clone()));
        files.dedup();
        let Some(source) = files.pop() else {
            draft
                .notes
                .push("it keeps its data in a data folder; no earlier data was found to copy there".into());
            return Ok(());
        };
        // The client's config can name any file, so only one that really is this server's is copied.
        let contents = self.user.owns(&canonical_or_same(source.clone())).then(|| read_text(&source).ok());
        let contents = contents.flatten().filter(|contents| is_knowledge_graph(contents)).ok_or(format!(
            "{} is not a memory file of yours, so it cannot be copied; to let the server keep using it, give \
             --write {name}=FOLDER",
            source.display()
        ))?;
        draft.notes.extend(files.iter().map(|file| format!("the older {} is not copied", file.display())));
        draft.old_memory = Some(OldMemory { source, file_name, contents });
        Ok(())
    }

    /// Returns whether a flag, or the entry from an earlier import, lets the server write beside `file`.
    fn may_keep_using(&self, name: &str, file: &String) -> bool {
        let Some(folder) = Path::new(file).parent().filter(|folder| folder.is_absolute()) else {
            return false;
        };
        let folder = canonical_or_same(folder.into());
        let writes_there = |McpEntry { profile, .. }: &McpEntry| {
            profile.call_defaults.env.get(VARIABLE) == Some(file)
                && profile.defaults.mounts.iter().any(|it| it.writable && folder.starts_with(&it.source))
        };
        let mut earlier = self.config.mcp.iter().filter(|(other, _)| is_in_family(other, name));
        self.grants.may_write(name, &folder)
            || (!self.args.replaces(name) && earlier.any(|(_, entry)| writes_there(entry)))
    }

    /// Returns the folders from which the server may have run: those of its command, or of npx's cache.
    fn package_folders(&self, command: &[String]) -> Vec<PathBuf> {
        let programs = command.iter().take(2).filter_map(|word| Path::new(word).canonicalize().ok());
        let own = programs.filter_map(|program| Some(program.parent()?.to_owned()));
        let own: Vec<_> = own.filter(|folder| folder.ends_with(PACKAGE_FOLDER)).collect();
        let cached = fs::read_dir(self.user.home.join(".npm/_npx")).into_iter().flatten().flatten();
        if own.is_empty() { cached.map(|entry| entry.path().join(PACKAGE_FOLDER)).collect() } else { own }
    }
}

fn is_knowledge_graph(contents: &str) -> bool {
    let is_record = |line: &str| {
        let record: Value = serde_json::from_str(line).unwrap_or_default();
        record["type"] == "entity" || record["type"] == "relation"
    };
    contents.lines().all(|line| line.trim().is_empty() || is_record(line))
}
