//! The folders and hosts that the user grants to a server, with a flag or in answer to an offer. A client's
//! config cannot grant write access or hosts by itself, because it may have come from anyone's repository.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use super::ImportArgs;
use super::entry::Draft;
use super::naming::{base_name, strings};
use super::paths::{ImportingUser, canonical_or_same, contains_socket, mount_spec};
use super::secret::split_list;
use crate::cli::mcp::ask;
use crate::cli::mcp::config_file::ConfigFile;
use sandboxd_mcp::StockServer;
use sandboxd_model::{Mount, Rule, strip_home_prefix};

/// The grants that the flags name, each with the base name of its server.
pub struct Grants(Vec<(String, Grant)>);

#[derive(Clone)]
pub enum Grant {
    /// `mount` is the folder as a read-only mount at the path by which the user has named it.
    Folder {
        mount: Mount,
        is_writable: bool,
    },
    Host(String),
}

impl Grants {
    pub fn from_flags(args: &ImportArgs, user: &ImportingUser) -> Result<Self> {
        let (project, mut grants) = (user.project_of(&args.file), Vec::new());
        for (flag, folders, is_writable) in [("--read", &args.read, false), ("--write", &args.write, true)] {
            for (server, path) in folders {
                let grant = Grant::named_folder(path, is_writable, user, project.as_deref());
                let grant = grant.map_err(|problem| anyhow!("{flag}: {problem}"))?;
                grants.push((base_name(server), grant));
            }
        }
        for (server, hosts) in &args.allow {
            let hosts = Grant::hosts(hosts).map_err(|problem| anyhow!("--allow: {problem}"))?;
            grants.extend(hosts.into_iter().map(|grant| (base_name(server), grant)));
        }
        Ok(Self(grants))
    }

    pub fn servers(&self) -> impl Iterator<Item = &String> {
        self.0.iter().map(|(server, _)| server)
    }

    pub fn for_server(&self, name: &str) -> Vec<Grant> {
        self.0.iter().filter(|(server, _)| server == name).map(|(_, grant)| grant.clone()).collect()
    }

    pub fn may_write(&self, name: &str, path: &Path) -> bool {
        self.for_server(name).iter().any(|grant| grant.covers(path) && grant.is_writable())
    }
}

impl Grant {
    /// Grants a path that the user has typed. The `project` of the client's config may be anyone's, so a
    /// symlink in it may not lead the grant out of it.
    fn named_folder(
        path: &str,
        is_writable: bool,
        user: &ImportingUser,
        project: Option<&Path>,
    ) -> Result<Self, String> {
        // A shell does not expand the `~` in `SERVER=~/notes`.
        let path =
            strip_home_prefix(path).map_or(path.into(), |rest| format!("{}{rest}", user.home.display()));
        let is_in_project = |path: &Path| {
            project.is_some_and(|project| path.canonicalize().is_ok_and(|real| real.starts_with(project)))
        };
        let absolute = std::path::absolute(&path).map_err(|error| format!("{path}: {error}"))?;
        for link in absolute.ancestors().map(|it| PathBuf::from_iter(it.components())) {
            if link.is_symlink() && link.parent().is_some_and(is_in_project) && !is_in_project(&link) {
                let (link, real) = (link.display(), canonical_or_same(link.clone()));
                return Err(format!("{link} is a symlink to {}; name that if you mean it", real.display()));
            }
        }
        Self::folder(&path, is_writable, user)
    }

    fn folder(path: &str, is_writable: bool, user: &ImportingUser) -> Result<Self, String> {
        let real = Path::new(path).canonicalize().map_err(|error| format!("{path}: {error}"))?;
        if !user.is_specific(&real) || real.starts_with("/run") || contains_socket(&real) {
            return Err(format!("{path} is too wide, or contains host sockets; name a folder inside it"));
        }
        let named = Some(PathBuf::from(path)).filter(|_| path.starts_with('/') && !path.contains("/.."));
        Ok(Self::Folder { mount: mount_spec(&named.unwrap_or(real))?.parse()?, is_writable })
    }

    fn hosts(list: &str) -> Result<Vec<Self>, String> {
        split_list(list).into_iter().map(|host| host.parse::<Rule>().map(|_| Self::Host(host))).collect()
    }

    /// Returns whether the user has named `path`, or a folder that contains it.
    pub fn covers(&self, path: &Path) -> bool {
        matches!(self, Self::Folder { mount, .. } if path.starts_with(&mount.source))
    }

    /// Returns whether this grant's mount shows all that the mount `spec` shows, at the same path.
    pub fn contains_mount(&self, spec: &str) -> bool {
        let (Self::Folder { mount: outer, .. }, Ok(inner)) = (self, spec.parse::<Mount>()) else {
            return false;
        };
        let place = inner.source.strip_prefix(&outer.source).map(|rest| outer.target.join(rest));
        inner.source != outer.source && place == Ok(inner.target)
    }

    fn is_writable(&self) -> bool {
        matches!(self, Self::Folder { is_writable: true, .. })
    }
}

/// Offers a new server what it probably needs and `grants` lacks. Without a terminal, this only adds notes
/// that name the flags.
pub fn offer(
    base: &str,
    draft: &mut Draft,
    user: &ImportingUser,
    project: Option<&Path>,
    grants: &mut Vec<Grant>,
) -> Result<(), String> {
    let mut answer = |question: String, hint: String| match io::stdin().is_terminal() {
        true => ask(&format!("{base}: {question}")).map_err(|error| error.to_string()),
        false => {
            draft.notes.push(hint);
            Ok(String::new())
        }
    };
    let verb = if draft.stock == Some(StockServer::Git) { "write and commit" } else { "write" };
    for path in &draft.data_paths {
        if !grants.iter().any(|grant| grant.covers(path)) {
            let path = path.to_string_lossy();
            let hint = format!("to let it {verb} in {path}, add --write {base}={path}");
            if is_yes(&answer(format!("let it {verb} in {path}? [y/N]"), hint)?) {
                grants.push(Grant::folder(&path, true, user)?);
            }
        }
    }
    match draft.stock {
        Some(StockServer::Fetch) if !grants.iter().any(|grant| matches!(grant, Grant::Host(_))) => {
            let question = "which hosts may it fetch from? Name them, say `*` for all public hosts, or none:";
            let hint = format!("it can fetch nothing until you add --allow {base}=HOST, or '{base}=*'");
            let hosts = answer(question.into(), hint)?;
            if hosts != "none" {
                grants.extend(Grant::hosts(&hosts)?);
            }
        }
        Some(StockServer::Filesystem | StockServer::Git)
            if draft.data_paths.is_empty() && grants.iter().all(|grant| matches!(grant, Grant::Host(_))) =>
        {
            let hint = format!("it has no folder to work in until you add --read or --write {base}=FOLDER");
            let path = answer(format!("in which folder may it read and {verb}? Name one, or none:"), hint)?;
            if !["", "none"].contains(&&path[..]) {
                grants.push(Grant::named_folder(&path, true, user, project)?);
            }
        }
        _ => {}
    }
    Ok(())
}

pub fn is_yes(answer: &str) -> bool {
    answer.starts_with(['y', 'Y'])
}

/// Adds the grants to the entry `name`. Nothing that the entry already has is taken away.
pub fn apply(
    name: &str,
    grants: &[Grant],
    user: &ImportingUser,
    file: &mut ConfigFile,
    is_git: bool,
) -> Result<(), String> {
    let Some(entry) = file.entry(name).filter(|_| !grants.is_empty()) else { return Ok(()) };
    if entry.contains_key("url") {
        return Err("it is remote, so it can be granted no folder or host".into());
    } else if entry.contains_key("profile") {
        return Err(format!(
            "[mcp.{name}] names a profile, whose grants its own would replace; edit it by hand"
        ));
    }
    let [old_mounts, old_hosts] =
        ["mounts", "allow"].map(|key| Vec::from_iter(strings(&entry, key).map(String::from)));
    let (mut mounts, mut hosts) = (old_mounts.clone(), old_hosts.clone());
    for grant in grants {
        match grant {
            Grant::Host(host) if !hosts.contains(host) => hosts.push(host.clone()),
            Grant::Host(_) => {}
            Grant::Folder { mount, is_writable } => {
                // All the tools with which the git server changes anything write in `.git`.
                let granted =
                    Mount { writable: *is_writable, allow_commits: *is_writable && is_git, ..mount.clone() };
                add_mount(&mut mounts, granted)?;
            }
        }
    }
    if mounts != old_mounts {
        if !entry.contains_key("callers") {
            file.set_list(name, "callers", std::slice::from_ref(&user.caller))?;
        }
        file.set_list(name, "mounts", &mounts)?;
    }
    if hosts != old_hosts { file.set_list(name, "allow", &hosts) } else { Ok(()) }
}

fn add_mount(specs: &mut Vec<String>, mut granted: Mount) -> Result<(), String> {
    let mut is_mounted = false;
    for spec in specs.iter_mut() {
        let mut mount: Mount = spec.parse()?;
        is_mounted |= mount.source == granted.source;
        // A read-only mount inside the folder would hide a part of it.
        if mount.source.starts_with(&granted.source) && granted.writable {
            mount.allow_commits |= granted.allow_commits;
            *spec = format_mount(&Mount { writable: true, ..mount });
        } else if let Ok(rest) = granted.source.strip_prefix(&mount.source) {
            is_mounted |= !granted.writable;
            granted.target = mount.target.join(rest);
        }
    }
    specs.extend((!is_mounted).then(|| format_mount(&granted)));
    Ok(())
}

fn format_mount(mount: &Mount) -> String {
    let target =
        if mount.target == mount.source { String::new() } else { format!(":{}", mount.target.display()) };
    let mode = match (mount.writable, mount.allow_commits) {
        (false, _) => "",
        (true, false) => ":rw",
        (true, true) => ":rw,commit",
    };
    format!("{}{target}{mode}", mount.source.display())
}
