//! Parses the values of `--mount`, and of `-v` and `--tmpfs`, which take Docker's syntax.

use std::path::{Component, PathBuf};

use sandboxd_proto::v1;

use sandboxd_model::Mount;
use sandboxd_model::units::parse_size;

/// Docker's options for SELinux labels, for caching on a Mac, and for the propagation that every mount of a
/// Run has anyway. They are accepted and change nothing.
const IGNORED_OPTIONS: [&str; 7] = ["z", "Z", "cached", "delegated", "consistent", "private", "rprivate"];

/// A value of `-v`.
#[derive(Clone)]
pub enum Volume {
    Host { mount: v1::Mount, note: Option<String> },
    Named(v1::Volume),
}

impl Volume {
    /// Returns what to tell the user about the mount, once the whole command line has been accepted.
    pub fn note(&self) -> Option<String> {
        match self {
            Self::Host { note, .. } => note.clone(),
            Self::Named(v1::Volume { name, .. }) => Some(format!(
                "the volume {name} is deleted when the last Run that uses it ends, unlike in Docker; to keep \
                 files, mount a host folder such as ./{name}"
            )),
        }
    }
}

/// Parses `SRC[:DST][:ro|rw|rw,commit]`.
pub fn parse_mount(text: &str) -> Result<v1::Mount, String> {
    if let Some(equivalent) = translate_docker_mount(text) {
        return Err(format!("that is Docker's syntax; write --mount {equivalent}"));
    }
    let (source, target, writable, allow_commits) = Mount::split(text)?;
    Ok(v1::Mount { source: absolute(source)?, target: target.into(), writable, allow_commits })
}

/// Returns `SRC:DST:MODE` if `text` is Docker's `type=bind,source=SRC,target=DST[,readonly]`.
fn translate_docker_mount(text: &str) -> Option<String> {
    let fields: Vec<_> =
        text.split(',').map(|field| field.split_once('=').unwrap_or((field, "true"))).collect();
    let find = |keys: &[&str]| fields.iter().find(|(key, _)| keys.contains(key)).map(|(_, value)| *value);
    let (source, target) = (find(&["source", "src"])?, find(&["target", "destination", "dst"])?);
    let mode = if matches!(find(&["readonly", "ro"]), None | Some("false" | "0")) { "rw" } else { "ro" };
    fields.contains(&("type", "bind")).then(|| format!("{source}:{target}:{mode}"))
}

/// Parses `SRC:DST[:OPTIONS]`. Docker makes a host folder writable by default, so the result has a note if
/// one is read-only without having been marked `ro`.
pub fn parse_volume(text: &str) -> Result<Volume, String> {
    let (source, target, options) = match text.split(':').collect::<Vec<_>>()[..] {
        [source, target] if target.starts_with('/') => (source, target, Vec::new()),
        [source, target, options] if target.starts_with('/') => {
            (source, target, options.split(',').collect())
        }
        [_] => return Err("sandboxd has no anonymous volumes; write SRC:DST to mount a host folder".into()),
        _ => return Err("write SRC:DST or SRC:DST:rw, where DST is an absolute path in the Run".into()),
    };
    if source.is_empty() {
        return Err("the host path before the colon is missing".into());
    } else if !source.starts_with('.') && !source.contains('/') {
        return parse_named_volume(source, target, &options).map(Volume::Named);
    }
    let is_known =
        |option: &str| ["ro", "rw", "commit"].contains(&option) || IGNORED_OPTIONS.contains(&option);
    if let Some(unknown) = options.iter().find(|option| !is_known(option)) {
        return Err(format!("the option {unknown:?} is not supported; write ro, rw or rw,commit"));
    }
    let [read_only, writable, allow_commits] = ["ro", "rw", "commit"].map(|mode| options.contains(&mode));
    if (read_only && writable) || (allow_commits && !writable) {
        return Err("write only one of ro, rw and rw,commit".into());
    }
    let note = (!read_only && !writable).then(|| {
        format!(
            "{target} is read-only, unlike in Docker; write -v {source}:{target}:rw to let the Run change it, \
             or :ro to hide this note"
        )
    });
    let mount = v1::Mount { source: absolute(source)?, target: target.into(), writable, allow_commits };
    Ok(Volume::Host { mount, note })
}

/// Parses the parts of `NAME:DST[:OPTIONS]`. A volume holds nothing of the host's, so it is writable by
/// default.
fn parse_named_volume(name: &str, target: &str, options: &[&str]) -> Result<v1::Volume, String> {
    let read_only = options.contains(&"ro");
    let mut volume = v1::Volume { name: name.into(), target: target.into(), read_only, size_bytes: None };
    for &option in options {
        match option.split_once('=') {
            Some(("size", size)) => volume.size_bytes = Some(parse_size(size)? as i64),
            None if option == "rw" && read_only => return Err("write only one of ro and rw".into()),
            None if ["ro", "rw"].contains(&option) || IGNORED_OPTIONS.contains(&option) => {}
            _ => return Err(format!("the option {option:?} is not supported; write ro, rw or size=SIZE")),
        }
    }
    Ok(volume)
}

/// Parses `DST[:OPTIONS]`. The options that describe every tmpfs of a Run are accepted and change nothing.
pub fn parse_tmpfs(text: &str) -> Result<v1::Tmpfs, String> {
    let (target, options) = text.split_once(':').unwrap_or((text, ""));
    let mut tmpfs = v1::Tmpfs { target: target.into(), ..Default::default() };
    for option in options.split_terminator(',') {
        match option.split_once('=') {
            Some(("size", size)) => tmpfs.size_bytes = Some(parse_size(size)? as i64),
            Some(("mode", mode)) => {
                let parsed = i32::from_str_radix(mode, 8);
                tmpfs.mode = Some(parsed.map_err(|_| format!("{mode:?} is not an octal mode such as 1777"))?)
            }
            None if ["rw", "exec", "nosuid", "nodev"].contains(&option) => {}
            _ => return Err(format!("the option {option:?} is not supported; write size=SIZE or mode=MODE")),
        }
    }
    Ok(tmpfs)
}

/// Makes a source absolute, because the daemon does not know this process's working directory.
fn absolute(source: &str) -> Result<String, String> {
    let mut absolute = PathBuf::new();
    // Resolve `..` lexically and do not canonicalize, because the daemon decides whether to follow a symlink.
    for part in std::path::absolute(source).map_err(|error| format!("{source:?}: {error}"))?.components() {
        match part {
            Component::ParentDir => _ = absolute.pop(),
            part => absolute.push(part),
        }
    }
    Ok(absolute.to_string_lossy().into())
}
