//! Checks for the two kinds of file that the git filter must judge by their content: `.git` files and
//! configs.

use std::collections::BTreeMap;

use sandboxd_host::git::config;

/// The boolean settings in `[core]` that only describe the repository, and so are safe to keep.
const CORE_FLAGS: [&str; 6] =
    ["filemode", "bare", "logallrefupdates", "ignorecase", "symlinks", "precomposeunicode"];

/// Returns whether a `.git` file points into `.git/modules` of a repository in a parent folder. Such a file
/// is safe, because the git directory that it points to is filtered too.
pub fn is_submodule_pointer(content: &[u8]) -> bool {
    let text = String::from_utf8_lossy(content.strip_suffix(b"\n").unwrap_or(content));
    let is_name = |name: &str| !["", ".", ".."].contains(&name) && !name.contains(['\\', '\0', '\r', '\n']);
    text.strip_prefix("gitdir: ../")
        .and_then(|path| path.trim_start_matches("../").strip_prefix(".git/modules/"))
        .is_some_and(|module| module.split('/').all(is_name))
}

/// Reduces a git config to the settings that describe the repository's format. Returns the new config, and
/// whether it is complete, meaning that no setting was removed.
pub fn strip_config(content: &[u8]) -> (String, bool) {
    let (mut core, mut extensions) = (BTreeMap::new(), BTreeMap::new());
    let (settings, mut is_complete) = config::parse(content);
    for setting in settings {
        let (key, value) = (&setting.key[..], String::from_utf8_lossy(&setting.value).to_ascii_lowercase());
        let kept = match (&setting.section[..], &setting.subsection, key, &value[..]) {
            ("core", None, "repositoryformatversion", _) => continue,
            ("core", None, _, "true" | "false") if CORE_FLAGS.contains(&key) => &mut core,
            ("extensions", None, "objectformat", "sha1" | "sha256")
            | ("extensions", None, "refstorage", "files" | "reftable") => &mut extensions,
            _ => {
                is_complete = false;
                continue;
            }
        };
        kept.insert(key.to_owned(), format!("\t{key} = {value}\n"));
    }
    let version = u8::from(!extensions.is_empty());
    let mut config = format!("[core]\n\trepositoryformatversion = {version}\n");
    config.extend(core.into_values());
    if !extensions.is_empty() {
        config.push_str("[extensions]\n");
        config.extend(extensions.into_values());
    }
    (config, is_complete)
}
