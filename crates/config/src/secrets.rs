//! The `[secrets.NAME]` tables. A table says where a secret's value is and where it may be sent, and never
//! holds the value. The credential broker and `mcp` read the value through [`SecretSource`].

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::findings::Severity;
use super::referenced_files::{needs_root, not_checked};
use super::table::Table;
use sandboxd_model::{self as model, MAX_SECRET_BYTES, SecretScope, SecretValue, parse_absolute_path};

/// The settings of one `[secrets.NAME]` table.
#[derive(Clone, Debug)]
pub struct SecretConfig {
    pub source: SecretSource,
    /// The requests that the secret may be sent in.
    pub scope: SecretScope,
    /// The name of the secret's environment variable in a Run.
    pub variable: String,
    /// Whether an MCP server gets the real value instead of a placeholder. An exposed secret has no scope.
    pub is_exposed: bool,
    /// The user besides root whose server on the host's loopback may receive the secret.
    pub server_uid: u32,
}

/// Where the value of a secret is read from.
#[derive(Clone, Debug)]
pub enum SecretSource {
    File(PathBuf),
    /// A systemd credential, by the name that `LoadCredential=` gives it.
    Credential(String),
}

impl SecretSource {
    pub fn path(&self) -> Result<PathBuf, String> {
        match (self, std::env::var_os("CREDENTIALS_DIRECTORY")) {
            (Self::File(path), _) => Ok(path.clone()),
            (Self::Credential(name), Some(dir)) => Ok(PathBuf::from(dir).join(name)),
            (Self::Credential(name), None) => {
                Err(format!("systemd gave the daemon no credentials; its unit needs LoadCredential={name}"))
            }
        }
    }

    pub fn read(&self) -> Result<SecretValue, String> {
        let (path, mut text) = (self.path()?, String::new());
        check_hidden_from_jails(&path)?;
        // Without O_NONBLOCK, a named pipe at this path would block the daemon.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path);
        let read = file.and_then(|file| file.take(2 * MAX_SECRET_BYTES as u64).read_to_string(&mut text));
        read.map_err(|error| error.to_string())
            .and_then(|_| SecretValue::new(&text))
            .map_err(|problem| format!("{}: {problem}", path.display()))
    }
}

/// Fails if `path` is a world-readable file under /usr. The `host` image includes the host's /usr, so a jail
/// could read such a file without any mount.
pub fn check_hidden_from_jails(path: &Path) -> Result<(), String> {
    let is_open_to_all = path.metadata().is_ok_and(|file| file.mode() & libc::S_IROTH != 0);
    if is_open_to_all && path.canonicalize().is_ok_and(|real| real.starts_with("/usr")) {
        return Err(format!(
            "every jail can read {}, as part of /usr; move it, or `chmod 600` it",
            path.display()
        ));
    }
    Ok(())
}

/// Reads the `[secrets.NAME]` tables, and returns the secrets that have a name and a source.
pub fn read(root: &Table) -> BTreeMap<String, SecretConfig> {
    let keys =
        ["file", "credential", "variable", "expose", "hosts", "methods", "paths", "headers", "server_user"];
    root.map("secrets").tables(&keys).iter().filter_map(secret).collect()
}

fn secret(table: &Table) -> Option<(String, SecretConfig)> {
    // If `expose` is misspelt or is not a boolean, it is unknown which rules apply.
    let expose = table.valid_flag_or("expose", false);
    let (is_exposed, is_brokered) = (expose == Some(true), expose == Some(false));
    let has_items = |key| table.list_len(key).is_some_and(|len| len > 0);
    let is_empty = |key| table.list_len(key) == Some(0);
    if (table.has("file") && table.has("credential"))
        || (table.is_certainly_absent("file") && table.is_certainly_absent("credential"))
    {
        table.error("it needs either `file` or `credential`");
    }
    if is_exposed {
        if has_items("hosts") || has_items("headers") || table.has("methods") || table.has("paths") {
            table.error(
                "it is exposed, so `hosts`, `headers`, `methods` and `paths` could not restrict it; \
                 drop them",
            );
        }
    } else if is_brokered && (table.is_certainly_absent("hosts") || is_empty("hosts")) {
        table.error("it needs `hosts`, the servers that it may be sent to");
    }
    for item in ["methods", "paths"].into_iter().filter_map(|key| table.item(key)) {
        if !is_exposed && is_empty(item.name) {
            item.error("it is empty; list some, or leave the key out for any");
        }
    }

    let credential = table.get("credential", &|text| match text.is_empty()
        || text.starts_with('.')
        || text.contains(['/', '\0'])
    {
        true => Err("give the name that the unit's LoadCredential= has, and no path".into()),
        false => Ok(SecretSource::Credential(text.into())),
    });
    let source = file_source(table, "file", is_brokered).or(credential);
    let scope = SecretScope {
        hosts: table.list("hosts", &model::parse_secret_host),
        methods: table.optional_list("methods", &model::parse_method).unwrap_or_default(),
        paths: table.optional_list("paths", &model::parse_path_pattern).unwrap_or_default(),
        headers: table.list("headers", &model::parse_secret_header),
    };
    let variable = table.get("variable", &model::parse_secret_name);
    let server_uid = table.get("server_user", &super::values::uid).unwrap_or(0);
    let name = table.parse_name(&model::parse_secret_name)?;
    let variable = variable.unwrap_or(name.clone());
    table.record("variable", variable.as_str().into());
    Some((name, SecretConfig { source: source?, scope, variable, is_exposed, server_uid }))
}

/// Reads `key`, which names the file of a secret, and checks that the file holds a usable value. A problem
/// with the file does not stop the daemon, which reads the file again whenever it needs the value.
pub fn file_source(table: &Table, key: &str, is_brokered: bool) -> Option<SecretSource> {
    let (path, item) = (table.get(key, &parse_absolute_path)?, table.item(key)?);
    let source = SecretSource::File(path.clone());
    // Reading a named pipe or a device could use up the value.
    if path.metadata().is_ok_and(|file| !file.is_file() && !file.is_dir()) {
        return Some(source);
    }
    if File::open(&path).is_err_and(|error| needs_root(&error)) {
        item.report(Severity::Warning, &not_checked(&path));
    } else if let Err(problem) =
        source.read().and_then(|value| if is_brokered { value.check_for_broker() } else { Ok(value) })
    {
        item.report(Severity::Mistake, &problem);
    }
    Some(source)
}
