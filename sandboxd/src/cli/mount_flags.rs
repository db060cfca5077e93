//! Parses the values of `--mount` and of `-v`, which takes Docker's syntax.

use std::path::{Component, PathBuf};

use sandboxd_proto::v1;

use sandboxd_model::Mount;

/// Docker's options for SELinux labels, for caching on a Mac, and for the propagation that every mount of a
/// Run has anyway. They are accepted and change nothing.
const IGNORED_OPTIONS: [&str; 7] = ["z", "Z", "cached", "delegated", "consistent", "private", "rprivate"];

/// A value of `-v`.
#[derive(Clone)]
pub struct Volume {
    pub mount: v1::Mount,
    /// What to tell the user about the mount, once the whole command line has been accepted.
    pub note: Option<String>,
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

/// Parses `SRC:DST[:OPTIONS]`. Docker makes such a mount writable by default, so the result has a note if the
/// mount is read-only without having been marked `ro`.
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
        return Err(format!("sandboxd has no named volumes; write ./{source} to mount a host folder"));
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
    Ok(Volume { mount, note })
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
