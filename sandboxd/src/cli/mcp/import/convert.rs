//! Converts one server from a client's config into a [`Draft`] of an `[mcp.NAME]` entry. This asks the user
//! nothing and changes nothing, except that it pulls a container's image.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use sandboxd_proto::BASE_PATH;

use super::ImportArgs;
use super::container::Container;
use super::entry::{Draft, program_name};
use super::expander::Expander;
use super::grants::Grants;
use super::paths::{ImportingUser, canonical_or_same, is_script, mount_spec};
use super::secret::{Credential, Place};
use super::settings::{Settings, StdioServer};
use super::uv;
use crate::cli::credentials;
use crate::cli::images::pinned_name;
use sandboxd_config::Config;
use sandboxd_mcp::{Package, StockServer};
use sandboxd_model::{BackendKind, Environment, HOST_IMAGE};

/// Programs that can download a package each time they start, and that `mcp install` does not support.
const OTHER_PACKAGE_RUNNERS: [&str; 6] = ["bunx", "deno", "npm", "pipx", "pnpm", "yarn"];

/// The settings that apply to the conversion of every server in one import.
pub struct Converter<'a> {
    pub args: &'a ImportArgs,
    pub user: &'a ImportingUser,
    pub grants: &'a Grants,
    /// The config as it was before this import.
    pub config: &'a Config,
    pub config_path: &'a Path,
    pub state_dir: &'a Path,
    pub is_config_world_readable: bool,
    /// The image that an entry gets if it names none.
    pub default_image: String,
    pub default_backend: BackendKind,
}

impl Converter<'_> {
    /// Converts the server `name`, which the client's file lists for `project`.
    pub fn convert(&self, name: &str, settings: Settings, project: Option<PathBuf>) -> Result<Draft, String> {
        let given = self.args.from_env.iter().cloned().collect();
        let expander = Expander::new(self.user, &self.args.file, project, &given);
        let server = match settings {
            Settings::Remote(server) => return self.convert_remote(server, &expander),
            Settings::Stdio(server) => server,
        };
        if ["docker", "podman"].contains(&program_name(&server.command)) {
            return self.convert_container(name, server, &expander);
        }
        let mut draft = self.convert_program(name, server, &expander)?;
        match (Package::parse(&draft.entry.command), program_name(&draft.entry.command)) {
            (Err(reason), "npx" | "uvx") => return Err(reason),
            (_, program) if OTHER_PACKAGE_RUNNERS.contains(&program) => {
                draft.notes.push("if it fetches packages as it starts, add their hosts to `allow`".into());
            }
            _ => {}
        }
        Ok(draft)
    }

    /// Converts a server whose command is a program on this host.
    fn convert_program(
        &self,
        name: &str,
        mut server: StdioServer,
        expander: &Expander,
    ) -> Result<Draft, String> {
        let mut draft = Draft::default();
        let cwd = server.cwd.map(|cwd| expander.expand_or_explain(&cwd, "its cwd")).transpose()?;
        let mut cwd = cwd.map(|cwd| expander.resolve_folder(&cwd, None)).transpose()?;
        let (mut command, mut project) = (expand_arguments(&server.command, expander)?, None);
        match program_name(&command) {
            "" => return Err("it has no command".into()),
            "uv" => {
                let rewritten = uv::rewrite(&command, cwd, expander)?;
                (command, cwd, project) = (rewritten.command, rewritten.cwd, rewritten.project);
                draft.entry.env.extend(rewritten.python_path.map(|path| ("PYTHONPATH".into(), path)));
                draft.notes.extend(rewritten.note);
            }
            _ => {}
        }
        expander.make_paths_absolute(&mut command, cwd.as_deref())?;
        let launcher = self.user.find_launcher(&command[0])?;
        if let Some(program) = launcher.program {
            command[0] = program.to_string_lossy().into();
        }
        draft.stock = StockServer::detect(&command);
        (draft.entry.command, draft.entry.launcher_mounts) = (command.clone(), launcher.mounts);
        // PATH and HOME name folders of the host, which do not apply inside the Run.
        server.env.retain(|variable, _| variable != "PATH" && variable != "HOME");
        self.classify_variables(server.env, expander, &mut draft);
        if draft.stock == Some(StockServer::Memory) {
            self.set_up_memory(name, &mut draft)?;
        }

        let program = launcher.folder.as_ref().map(|folder| folder.join(program_name(&command)));
        if let Some(program) = program.filter(|program| self.user.is_in_node_modules(program)) {
            self.mount_dependencies(&program, &mut draft)?;
        }
        for folder in project.iter().map(PathBuf::as_path).chain(cwd.iter().map(Path::new)) {
            self.mount(folder, &mut draft)?;
        }
        let arguments =
            command[1..].iter().map(|word| word.split_once('=').map_or(&word[..], |(_, value)| value));
        let variables: Vec<_> = draft.entry.env.values().cloned().collect();
        for path in arguments.chain(variables.iter().map(String::as_str)) {
            self.mount_named_path(Path::new(path), &mut draft)?;
        }
        if draft.stock == Some(StockServer::Git) {
            self.add_git_identity(&mut draft);
        }
        draft.entry.workdir = cwd;
        draft.entry.env.extend(
            launcher.folder.map(|folder| ("PATH".into(), format!("{}:{BASE_PATH}", folder.display()))),
        );
        if self.default_image != HOST_IMAGE {
            let image = &self.default_image;
            draft
                .notes
                .push(format!("it gets the default profile's image, {image}, which must have its runtime"));
        }
        Ok(draft)
    }

    /// Converts a server that is started with `docker run` or `podman run`. The entry pins the image's
    /// current digest, because the entry's command is derived from that version of the image.
    fn convert_container(
        &self,
        name: &str,
        server: StdioServer,
        expander: &Expander,
    ) -> Result<Draft, String> {
        let (mut draft, mut container) =
            (Draft::default(), Container::parse(&server.command[1..], &server.env)?);
        container.arguments = expand_arguments(&container.arguments, expander)?;
        for (source, target) in &container.mounts {
            let source = expander.expand_or_explain(source, "a mount's source")?;
            let is_shared = self.user.path_to_mount(Path::new(&source))?.is_some();
            let real = Path::new(&source).canonicalize().ok().filter(|_| is_shared);
            let real = real.ok_or(format!("it mounts {source}, which is no file or folder of yours"))?;
            draft.entry.mounts.insert(format!("{}:{target}", mount_spec(&real)?));
            draft.notes.extend(self.warn_about_credentials_in(&real));
            draft.data_paths.insert(real);
        }
        self.classify_variables(container.env.clone(), expander, &mut draft);
        draft.stock = StockServer::detect(std::slice::from_ref(&container.image));
        // A container with a mount keeps its data there.
        if draft.stock == Some(StockServer::Memory) && container.mounts.is_empty() {
            self.set_up_memory(name, &mut draft)?;
        }
        let image = container.get_or_pull_image(self.config_path)?;
        let image_sets_user = image.defaults.as_ref().is_some_and(|defaults| !defaults.user.is_empty());
        let entry = &mut draft.entry;
        entry.command = Some(container.command(&image))
            .filter(|words| !words.is_empty())
            .ok_or("its image runs nothing")?;
        entry.image = Some(pinned_name(&image));
        // As in Docker, the server runs as root unless the command line or the image sets a user.
        entry.user = container.user.or((!image_sets_user).then(|| "0".into()));
        entry.workdir = container.workdir;
        Ok(draft)
    }

    /// Sorts variables into credentials, those that only the client can expand, and the entry's own.
    fn classify_variables(&self, all: Environment, expander: &Expander, draft: &mut Draft) {
        for (variable, original) in all {
            let (marked, value) = (expander.with_braces(&original), expander.expand(&original));
            let is_credential = |text: &String| credentials::is_credential(&variable, text);
            if !self.args.is_plain(&variable) && [&marked].into_iter().chain(&value).any(is_credential) {
                draft.credentials.push(Credential { place: Place::Variable(variable), value, original });
            } else if let Some(value) = value {
                draft.entry.env.insert(variable, value);
            } else {
                draft.client_env.insert(variable, original);
            }
        }
    }

    /// Mounts what the server needs for a path in its arguments or variables.
    pub(super) fn mount_named_path(&self, path: &Path, draft: &mut Draft) -> Result<(), String> {
        if !path.is_absolute() || draft.entry.data_dir.as_ref().is_some_and(|dir| path.starts_with(dir)) {
            return Ok(());
        }
        let is_package = self.user.is_in_node_modules(path);
        if is_package || (is_script(path) && path.extension().is_some_and(|extension| extension != "py")) {
            self.mount_dependencies(path, draft)?;
        }
        if !is_package
            && let Some(source) = self.mount(path, draft)?
            && !is_script(path)
            && draft.entry.env.get("PYTHONPATH").is_none_or(|code| Path::new(code) != path)
        {
            draft.data_paths.insert(source);
        }
        Ok(())
    }

    fn mount_dependencies(&self, script: &Path, draft: &mut Draft) -> Result<(), String> {
        let real = canonical_or_same(script.into());
        for folder in [script, &real].into_iter().flat_map(|script| self.user.dependency_folders(script)) {
            draft.entry.mounts.insert(mount_spec(&folder)?);
        }
        Ok(())
    }

    /// Mounts `path`, or the project of a script. Returns the mount's source.
    fn mount(&self, path: &Path, draft: &mut Draft) -> Result<Option<PathBuf>, String> {
        let mounted = self.user.path_to_mount(path).unwrap_or_else(|note| {
            draft.notes.push(note);
            None
        });
        let Some(mounted) = mounted else { return Ok(None) };
        if draft.entry.mounts.insert(mount_spec(&mounted)?) {
            draft.notes.extend(self.warn_about_credentials_in(&mounted));
        }
        Ok(Some(canonical_or_same(mounted)))
    }

    /// Gives the git server the user's name and address, because a Run has no `~/.gitconfig`.
    fn add_git_identity(&self, draft: &mut Draft) {
        let repository = draft.data_paths.first().filter(|path| path.is_dir()).unwrap_or(&self.user.home);
        for (key, field) in [("user.name", "NAME"), ("user.email", "EMAIL")] {
            let mut git = Command::new("git");
            git.args(["config", "--get", key]).current_dir(repository).uid(self.user.uid).gid(self.user.gid);
            let output = git.env_clear().env("HOME", &self.user.home).env("PATH", BASE_PATH).output();
            let Some(output) = output.ok().filter(|output| output.status.success()) else { continue };
            for role in ["AUTHOR", "COMMITTER"] {
                let value = String::from_utf8_lossy(&output.stdout).trim().into();
                draft.entry.env.entry(format!("GIT_{role}_{field}")).or_insert(value);
            }
        }
    }

    /// Returns a warning if a mounted folder contains a `.env` file or the client's config file.
    fn warn_about_credentials_in(&self, folder: &Path) -> Option<String> {
        let folder = folder.canonicalize().ok()?;
        let mut files = [folder.join(".env"), self.args.file.canonicalize().ok()?].into_iter();
        let file = files.find(|file| file.starts_with(&folder) && file.exists())?;
        Some(format!("it can read {}; keep no token there", file.display()))
    }
}

/// Expands the references in a command's arguments. Fails if only the client can expand one, or if an
/// argument seems to contain a credential.
fn expand_arguments(arguments: &[String], expander: &Expander) -> Result<Vec<String>, String> {
    let expand_word = |word: &String| expander.expand_or_explain(word, "one of its arguments");
    let words = arguments.iter().map(expand_word).collect::<Result<Vec<_>, _>>()?;
    match credentials::find_in_arguments(&words) {
        Some(index) => Err(format!(
            "its argument {index} seems to hold a credential, which every caller could see; pass it in env"
        )),
        None => Ok(words),
    }
}
