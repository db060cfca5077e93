//! The keys of an `[mcp.NAME]` table that give a server a data folder, which lasts between sessions.
//!
//! A server that was taken over must be clean again after a restart. So the folder may not be a place from
//! which programs load code or settings. The config is checked for that here. `mcp` repeats the check at each
//! start, when the image's settings and the caller's variables are known too.

use std::path::{Component, Path, PathBuf};

use super::Profile;
use super::table::Table;
use super::values::{number, size};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::units::{MIB, format_size};
use sandboxd_model::{BackendKind, check_mount_target, clip, parse_absolute_path};

const SIZE: Bounds<u64> = Bounds { min: 16 * MIB, max: limits::DISK.max, show: format_size };
const COUNT: Bounds<u64> = Bounds { min: 1, max: 1 << 20, show: |count| count.to_string() };

/// The folders that hold programs, their settings, home directories or the default working directory.
const RESERVED_FOLDERS: &str = "/bin /boot /etc /home /lib /lib32 /lib64 /libx32 /nix /opt \
    /root /run /sbin /tmp /usr /var/run /var/tmp /workspace";
/// The names of the folders that runtimes search, wherever they are. Hidden folders count as such too.
const SEARCHED_NAMES: [&str; 4] = ["node_modules", "site-packages", "dist-packages", "__pycache__"];

/// The variables that name code, or settings that can name code. A `*` stands for any text.
const CODE_VARIABLES: &str = "HOME ENV BASH_ENV ZDOTDIR SHELL TMPDIR LD_* XDG_CONFIG_* XDG_DATA_DIRS \
    XDG_CACHE_HOME XDG_DATA_HOME NODE_OPTIONS NODE_COMPILE_CACHE NPM_CONFIG_* BUN_* DENO_DIR PYTHON* \
    VIRTUAL_ENV CONDA_PREFIX UV_* PIP_* PERL* RUBY* GEM_* BUNDLE_* JAVA_HOME *JAVA_OPTIONS \
    JAVA_TOOL_OPTIONS JAVA_OPTS DOTNET_* PHPRC PHP_INI_SCAN_DIR LUA_* GIT_CONFIG* GIT_DIR GIT_SSH* \
    GIT_TEMPLATE_DIR OPENSSL_* CARGO_HOME RUSTUP_HOME";
/// The search paths. Servers use other variables that end in `PATH` for their data, as in `MEMORY_FILE_PATH`.
const SEARCH_PATHS: &str = "PATH CLASSPATH CPATH GOPATH LOCPATH NODE_PATH GCONV_PATH GIT_EXEC_PATH \
    *PLUGIN_PATH *MODULEPATH PLAYWRIGHT_BROWSERS_PATH";

/// The programs that run a script or a package which their arguments name. A version may follow the name.
const INTERPRETERS: &str = "ash bash bun bunx dash deno dotnet env java lua node nodejs npx perl php pypy \
    python ruby sh ts-node tsx uv uvx zsh";
const CODE_EXTENSIONS: &str = "cjs dll jar js lua mjs node php pl py pyc pyz rb sh so ts wasm whl";

/// The settings of an entry's data folder.
#[derive(Clone, Debug)]
pub struct DataDirConfig {
    /// Where the folder appears in the Run.
    pub path: PathBuf,
    /// The size in bytes of each caller's folder.
    pub size: u64,
    /// The most folders that one caller may have. It has one for each subject.
    pub max_count: u64,
}

/// Reads `data_dir`, `data_size` and `max_data_dirs`. `profile` and `command` are the entry's.
pub fn read(table: &Table, profile: &Profile, command: &[String]) -> Option<DataDirConfig> {
    if table.is_certainly_absent("data_dir") {
        for item in ["data_size", "max_data_dirs"].into_iter().filter_map(|key| table.item(key)) {
            item.error("it needs `data_dir`; add that, or drop this key");
        }
        return None;
    }
    let config = DataDirConfig {
        path: table.get("data_dir", &parse_path)?,
        size: table.quantity_or("data_size", size, &SIZE, 64 * MIB).next_multiple_of(MIB),
        max_count: table.quantity_or("max_data_dirs", number, &COUNT, 100),
    };
    let defaults = &profile.call_defaults;
    let overlaps = |target: &&PathBuf| target.starts_with(&config.path) || config.path.starts_with(target);
    let checked = if profile.backend == BackendKind::Microvm {
        Err("a microVM cannot have a data folder; drop this key, or set `backend = \"jail\"`".into())
    } else if let Some(target) = profile.defaults.mounts.iter().map(|mount| &mount.target).find(overlaps) {
        Err(format!("it overlaps the mount at {target:?}; choose another path"))
    } else {
        config.check_holds_no_code(command, &defaults.workdir, &defaults.env)
    };
    if let (Err(problem), Some(item)) = (checked, table.item("data_dir")) {
        item.error(&problem);
    }
    Some(config)
}

fn parse_path(text: &str) -> Result<PathBuf, String> {
    let path = parse_absolute_path(text)?;
    check_mount_target(&path)?;
    let overlaps = |folder: &&str| path.starts_with(folder) || Path::new(folder).starts_with(&path);
    let is_searched = |name: &&str| name.starts_with('.') || SEARCHED_NAMES.contains(name);
    let searched_name = path.iter().filter_map(|name| name.to_str()).find(is_searched);
    if let Some(folder) = RESERVED_FOLDERS.split_whitespace().find(overlaps).or(searched_name) {
        return Err(format!("programs load code or settings from {folder}; choose a path such as /data"));
    } else if !text.chars().all(is_path_character) {
        return Err("use only letters, digits and `/-_.`, as in /data".into());
    }
    Ok(path)
}

impl DataDirConfig {
    /// Fails if a server with this command, working directory and environment would load code or settings
    /// from the data folder. An empty `workdir` means the default one.
    pub fn check_holds_no_code<'a>(
        &self,
        command: &[String],
        workdir: &str,
        env: impl IntoIterator<Item = (&'a String, &'a String)>,
    ) -> Result<(), String> {
        let workdir = Path::new(if workdir.is_empty() { "/workspace" } else { workdir });
        let is_inside = |path: &str| resolve(workdir, path).starts_with(&self.path);
        // Programs look in subfolders of a home or a search path, so such a path may not contain the folder
        // either. The root is exempt, because many images have it as their home or working directory.
        let overlaps = |path: &str| {
            let resolved = resolve(workdir, path);
            is_inside(path) || (resolved.parent().is_some() && self.path.starts_with(resolved))
        };
        let refuse = |what: &str| {
            let (what, path) = (clip(what, 100), &self.path);
            Err(format!("{what} leads to the data folder {path:?}, which may hold no code; keep them apart"))
        };
        if overlaps(".") {
            return refuse("the working directory");
        }
        for (name, value) in env.into_iter().filter(|(name, _)| names_code(name)) {
            if paths_in(value).any(overlaps) {
                return refuse(&format!("the variable {name}"));
            }
        }
        match code_arguments(command).find(|argument| paths_in(argument).any(is_inside)) {
            Some(argument) => refuse(&format!("the command's \"{argument}\"")),
            None => Ok(()),
        }
    }
}

fn names_code(variable: &str) -> bool {
    let variable = variable.to_ascii_uppercase();
    let matches = |pattern: &str| match pattern.split_once('*') {
        Some((start, end)) => variable.starts_with(start) && variable.ends_with(end),
        None => variable == pattern,
    };
    CODE_VARIABLES.split_whitespace().chain(SEARCH_PATHS.split_whitespace()).any(matches)
}

/// Returns the parts of a command that may name code. They are the program, an interpreter's options and
/// script, and any path with the extension of a program.
fn code_arguments(command: &[String]) -> impl Iterator<Item = &str> {
    let is_interpreter = |word: &str| {
        let name = word.rsplit('/').next().unwrap_or(word);
        let name = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        INTERPRETERS.split(' ').any(|known| known == name)
    };
    let has_code_extension = |path: &str| {
        path.rsplit_once('.').is_some_and(|(_, end)| CODE_EXTENSIONS.split(' ').any(|known| known == end))
    };
    // These options take no value, or the script is their value.
    let ends_options = |word: &str| ["-y", "--yes", "-m", "-u", "-c", "-e", "-jar", "--"].contains(&word);
    let (mut expects_code, mut may_be_value) = (true, false);
    command.iter().map(String::as_str).filter(move |word| {
        let is_code = expects_code;
        let is_option = word.starts_with('-');
        let is_subcommand = ["run", "exec", "tool"].contains(word);
        let is_script =
            !(is_option || may_be_value || is_subcommand || is_interpreter(word) || word.contains('='));
        expects_code &= !(is_script || (!is_option && has_code_extension(word)));
        may_be_value = is_option && !word.contains('=') && !ends_options(word);
        is_code || paths_in(word).any(has_code_extension)
    })
}

fn is_path_character(character: char) -> bool {
    character.is_alphanumeric() || "/-_.".contains(character)
}

/// Returns everything in a value that could be a path, such as the items of a list or the values of options.
fn paths_in(value: &str) -> impl Iterator<Item = &str> {
    // A path may follow a short option directly, as in `-I/data`.
    let without_option = |word| match str::strip_prefix(word, '-') {
        Some(option) => option.find('/').map_or("", |start| &option[start..]),
        None => word,
    };
    value.split(|c| !is_path_character(c)).map(without_option).filter(|path| !path.is_empty())
}

/// Makes `path` absolute and removes its `..` parts, without looking at any filesystem.
fn resolve(workdir: &Path, path: &str) -> PathBuf {
    let mut resolved = PathBuf::new();
    for part in workdir.join(path).components() {
        match part {
            Component::ParentDir => _ = resolved.pop(),
            part => resolved.push(part),
        }
    }
    resolved
}
