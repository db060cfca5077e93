//! Adds one server of a client's config to sandboxd's config file, or finds the entry that it already has.

use std::path::Path;

use super::client_config::ListedServer;
use super::convert::Converter;
use super::entry::{Draft, program_name};
use super::first_start::Imported;
use super::grants::{self, Grant};
use super::memory::OldMemory;
use super::naming::{self, Naming, base_name, is_for, strings};
use super::paths::{canonical_or_same, is_in_host_image};
use super::secret::{Place, make_secrets};
use super::settings::{Settings, StdioServer};
use crate::cli::mcp::config_file::ConfigFile;
use sandboxd_mcp::StockServer;
use sandboxd_model::Environment;

pub struct Added {
    pub imported: Imported,
    /// The variables that the client must still pass. This is `None` if the client runs sandboxd already.
    pub client_env: Option<Environment>,
    pub old_memory: Option<OldMemory>,
    pub notes: Vec<String>,
}

impl Converter<'_> {
    /// Returns `None` for a server that is in a sandbox, but has no entry in this config. After an error,
    /// `file` may have a part of the edit, and must be discarded.
    pub fn add(
        &self,
        listed: &ListedServer,
        file: &mut ConfigFile,
        earlier: &[Added],
    ) -> Result<Option<Added>, String> {
        let (base, settings) = (base_name(&listed.key), listed.settings.clone()?);
        let mut grants = self.grants.for_server(&base);
        let (name, mut draft, is_redirected) = match &settings {
            Settings::Stdio(server) if program_name(&server.command) == "sandboxd" => {
                if !is_real_sandboxd(server) {
                    return Err("it runs a program named sandboxd that may not be this one".into());
                }
                // The client's config chooses the entry, and must not pass the user's grants to others.
                let is_open =
                    |entry: toml::Table| !entry.contains_key("callers") || is_for(self.user, &entry);
                match entry_run_by(&server.command, file) {
                    Some((name, draft)) if file.entry(&name).is_some_and(is_open) => (name, draft, true),
                    _ if grants.is_empty() => return Ok(None),
                    _ => return Err("it runs no entry of yours, so it can be granted nothing".into()),
                }
            }
            _ => {
                let mut draft = self.convert(&base, settings, listed.project.clone())?;
                // A file can list a name several times, and only the first of those replaces the entry.
                let replaces =
                    self.args.replaces(&base) && earlier.iter().all(|added| added.imported.name != base);
                (self.find_or_append(&base, &mut draft, &mut grants, file, replaces)?, draft, false)
            }
        };
        // These variables stay in the client's config, so `sandboxd mcp run` has them outside the sandbox.
        let affects_sandboxd = |name: &&String| loads_code(name) || name.starts_with("SANDBOXD_");
        if let Some(variable) = draft.client_env.keys().find(affects_sandboxd) {
            return Err(format!(
                "its client would set {variable} for sandboxd itself; write its value out, or use --from-env"
            ));
        }
        grants::apply(&name, &grants, self.user, file, draft.stock == Some(StockServer::Git))?;
        draft.notes.extend(describe_access(&file.entry(&name).unwrap_or_default()));
        Ok(Some(Added {
            imported: Imported {
                name,
                grants,
                is_disabled: listed.is_disabled,
                sends_users_values: draft.sends_users_values,
            },
            client_env: (!is_redirected).then_some(draft.client_env),
            old_memory: draft.old_memory,
            notes: draft.notes,
        }))
    }

    /// Returns the name of the draft's entry.
    fn find_or_append(
        &self,
        base: &str,
        draft: &mut Draft,
        grants: &mut Vec<Grant>,
        file: &mut ConfigFile,
        replaces: bool,
    ) -> Result<String, String> {
        let naming = if replaces {
            draft.notes.extend(file.remove_entry(base)?);
            Naming::New { name: base.into(), note: None }
        } else {
            naming::choose(base, draft, self.user, file, self.state_dir)?
        };
        let (name, note) = match naming {
            Naming::New { name, note } => (name, note),
            Naming::Existing(name) => {
                // An earlier import may have been told that a variable which looks secret is not.
                let entry = file.entry(&name).unwrap_or_default();
                for credential in std::mem::take(&mut draft.credentials) {
                    if let Place::Variable(variable) = credential.place
                        && strings(&entry, "pass_env").any(|passed| passed == variable)
                    {
                        draft.client_env.insert(variable, credential.original);
                    }
                }
                draft.notes = vec![format!("it is in {} already", self.config_path.display())];
                return Ok(name);
            }
        };
        draft.notes.splice(..0, [format!("added to {}", self.config_path.display())].into_iter().chain(note));
        let known_variables = draft.entry.env.clone();
        let secrets = make_secrets(self.args, self.user.uid, &name, draft, file)?;
        for (variable, value) in draft.entry.env.clone() {
            if draft.entry.image.is_none() && !known_variables.contains_key(&variable) {
                self.mount_named_path(Path::new(&value), draft)?;
            }
        }
        grants::offer(base, draft, self.user, self.user.project_of(&self.args.file).as_deref(), grants)?;
        // A file that is a mount of its own could not be replaced, as servers do when they save one.
        if draft.entry.image.is_none() {
            draft.entry.mounts.retain(|mount| !grants.iter().any(|grant| grant.contains_mount(mount)));
        }

        // Limit the server to the importing user. The exception is root, whose imports are usually meant for
        // all users of the machine, unless the server has mounts or secrets, or its URL may hold a key.
        let entry = &mut draft.entry;
        let is_private = !(entry.mounts.is_empty() && entry.launcher_mounts.is_empty() && secrets.is_empty());
        if is_private || entry.url.is_some() || self.user.uid != 0 {
            entry.callers.push(self.user.caller.clone());
        }
        let tables = entry.render(&name, &secrets, &draft.client_env);
        let values =
            secrets.into_iter().map(|secret| (secret.file, secret.credential.value.unwrap_or_default()));
        file.append(&tables, values.collect())?;
        Ok(name)
    }
}

/// A repository could give the name `sandboxd` to a program of its own, or to a symlink to an interpreter.
fn is_real_sandboxd(StdioServer { command, env, .. }: &StdioServer) -> bool {
    let program = canonical_or_same(command[0].clone().into());
    let is_installed = is_in_host_image(&program) && program.ends_with("sandboxd");
    let is_real = match command[0].contains('/') {
        true => is_installed || std::env::current_exe().is_ok_and(|own| own == program),
        false => !env.contains_key("PATH"),
    };
    is_real && !env.keys().any(|variable| loads_code(variable))
}

/// Returns whether the variable can make any program load a library.
fn loads_code(variable: &str) -> bool {
    variable.starts_with("LD_") || variable == "GCONV_PATH"
}

/// Finds the entry that a command such as `sandboxd mcp run NAME` starts.
fn entry_run_by(command: &[String], file: &ConfigFile) -> Option<(String, Draft)> {
    let [_, mcp, run, name, ..] = command else { return None };
    let entry = file.entry(name).filter(|_| [mcp, run] == ["mcp", "run"])?;
    let stock = StockServer::detect(&Vec::from_iter(strings(&entry, "command").map(String::from)));
    Some((
        name.clone(),
        Draft { stock, notes: vec!["it is in a sandbox already".into()], ..Draft::default() },
    ))
}

fn describe_access(entry: &toml::Table) -> Vec<String> {
    let list = |key| Vec::from_iter(strings(entry, key));
    let (writable, read_only): (Vec<_>, Vec<_>) =
        list("mounts").into_iter().partition(|mount| mount.contains(":rw"));
    let lines = [
        ("it and its installation can read", list("launcher_mounts"), ""),
        ("it can read", read_only, ""),
        ("it can write", writable, ""),
        ("it can reach", list("allow"), ""),
        ("only admins and", list("callers"), " may use it; add others to its `callers`"),
    ];
    let lines = lines.into_iter().filter(|(_, items, _)| !items.is_empty());
    lines.map(|(start, items, end)| format!("{start} {}{end}", items.join(", "))).collect()
}
