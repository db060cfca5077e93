//! Rewrites a `uv run` command, which downloads packages and writes to its project each time that it starts.
//! A Run can do neither. The new command uses the project's virtual environment if there is one, and is
//! otherwise a `uvx` command with the same dependencies, which `mcp install` can download.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::expander::Expander;
use super::paths::read_text;
use super::uv_lock::locked_requirements;

/// These flags say only when and how uv updates an environment, or how much it prints.
#[rustfmt::skip]
const IGNORED_SWITCHES: &[&str] = &[
    "--", "-q", "-s", "-v", "--all-extras", "--frozen", "--locked", "--native-tls", "--no-dev",
    "--no-progress", "--no-sync", "--offline", "--quiet", "--script", "--verbose",
];

/// The settings that say where packages come from. `uvx` would not see them, and would install whatever has
/// the same name on the public index.
const SOURCE_SETTINGS: [&str; 5] = ["sources", "index", "index-url", "extra-index-url", "find-links"];

/// A command that replaces `uv run`.
pub struct Rewritten {
    pub command: Vec<String>,
    pub cwd: Option<String>,
    /// The project whose code the command runs.
    pub project: Option<PathBuf>,
    /// The `PYTHONPATH` through which Python finds a project that is not installed.
    pub python_path: Option<String>,
    pub note: Option<String>,
}

#[derive(Default)]
struct UvRun {
    directory: Option<String>,
    project: Option<String>,
    ignores_project: bool,
    python: Option<String>,
    with: Vec<String>,
    extras: Vec<String>,
    /// The script or the program, and its arguments.
    command: Vec<String>,
}

/// Rewrites a command whose program is `uv`. `cwd` is the folder in which the client would start it.
pub fn rewrite(command: &[String], cwd: Option<String>, expander: &Expander) -> Result<Rewritten, String> {
    let uvx = format!("{}x", command[0]);
    if let [_, tool, run, rest @ ..] = command
        && [tool, run] == ["tool", "run"]
    {
        return Ok(Rewritten {
            command: [&[uvx], rest].concat(),
            cwd,
            project: None,
            python_path: None,
            note: None,
        });
    }
    let UvRun { directory, project, ignores_project, python, with, extras, mut command } =
        parse(&command[1..])?;
    let cwd = directory.map(|folder| expander.resolve_folder(&folder, cwd.as_deref())).transpose()?.or(cwd);
    if command[0].ends_with(".py") {
        command.insert(0, "python".into());
    }
    expander.make_paths_absolute(&mut command, cwd.as_deref())?;

    // uv ignores the project of a script that lists its own dependencies.
    let inline = command.get(1).filter(|_| command[0] == "python").map(|script| inline_metadata(script));
    let inline = inline.transpose()?.flatten();
    let start = expander.resolve_folder(project.as_deref().unwrap_or("."), cwd.as_deref()).ok();
    let folders = start.iter().flat_map(|start| Path::new(start).ancestors());
    let project = folders
        .filter(|_| inline.is_none() && !ignores_project)
        .find(|folder| folder.join("pyproject.toml").is_file() || folder.join(".venv/pyvenv.cfg").is_file());
    let project = project.map(Path::to_owned);
    // A client starts a project's server in the project's folder.
    let cwd = cwd.or(expander.resolve_folder(".", None).ok().filter(|_| project.is_some()));
    let installed = project.as_ref().map(|project| project.join(".venv/bin").join(&command[0]));
    if let Some(program) =
        installed.filter(|program| with.is_empty() && !command[0].contains('/') && program.is_file())
    {
        command[0] = program.to_string_lossy().into();
        let note = Some("it runs in its project's .venv, which only `uv sync` on this host updates".into());
        return Ok(Rewritten { command, cwd, project, python_path: None, note });
    }

    let pyproject = project.as_deref().map(|project| read_toml(project, "pyproject.toml")).transpose()?;
    let metadata = inline.or(pyproject).unwrap_or_default();
    let settings = project.as_deref().map(|project| read_toml(project, "uv.toml")).transpose()?;
    let is_set = |key: &&str| {
        lookup(&metadata, &["tool", "uv", key]).is_some() || settings.iter().any(|it| it.contains_key(*key))
    };
    if SOURCE_SETTINGS.iter().any(is_set) {
        return Err(
            "it has dependencies with sources of their own; run `uv sync` in its project first".into()
        );
    }
    let metadata = metadata.get("project").and_then(Value::as_table).unwrap_or(&metadata);
    if let Some((module, function)) =
        lookup(metadata, &["scripts", &command[0]]).and_then(Value::as_str).and_then(|it| it.split_once(':'))
    {
        let code = format!("import sys, {module}; sys.exit({module}.{function}())");
        command.splice(..1, ["python".into(), "-c".into(), code]);
    }
    let optional = extras.iter().map(|extra| lookup(metadata, &["optional-dependencies", extra]));
    let lists = [metadata.get("dependencies")].into_iter().chain(optional).flatten();
    let listed = lists.filter_map(Value::as_array).flatten().filter_map(Value::as_str).map(String::from);
    let lock = project.as_ref().and_then(|project| read_regular_file(&project.join("uv.lock")));
    let locked = lock.as_ref().map(|lock| locked_requirements(lock, &extras)).transpose()?;
    let requirements: Vec<_> = listed.chain(with).chain(locked.into_iter().flatten()).collect();
    let python = python.or(metadata.get("requires-python").and_then(Value::as_str).map(Into::into));

    // uvx needs one package to name its environment after. One with a marker may not be installed at all.
    let Some(main) = requirements.iter().find(|requirement| !requirement.contains(';')) else {
        if command[0] == "python" {
            command[0] = "python3".into();
        }
        return Ok(Rewritten {
            command,
            cwd,
            python_path: project.as_deref().map(python_path),
            project,
            note: None,
        });
    };
    let options = requirements.iter().filter(|other| *other != main).map(|other| format!("--with={other}"));
    let options = options.chain(python.map(|python| format!("--python={python}")));
    let versions = if lock.is_some() { "versions that its uv.lock has now" } else { "newest versions" };
    let note = format!("uvx installs its dependencies, in the {versions}");
    Ok(Rewritten {
        command: [uvx, format!("--from={main}")].into_iter().chain(options).chain(command).collect(),
        cwd,
        python_path: project.as_deref().map(python_path),
        project,
        note: Some(note),
    })
}

/// Parses the words that follow `uv`. Its flags can come before or after `run`.
fn parse(words: &[String]) -> Result<UvRun, String> {
    let (mut run, mut has_subcommand, mut words) =
        (UvRun::default(), false, words.iter().map(String::as_str));
    while run.command.is_empty() {
        let word = words.next().ok_or("it gives uv nothing to run")?;
        let (flag, attached) = word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
        let mut value =
            || attached.or_else(|| words.next()).map(String::from).ok_or(format!("its {flag} has no value"));
        match flag {
            "--directory" => run.directory = Some(value()?),
            "--project" => run.project = Some(value()?),
            "-p" | "--python" => run.python = Some(value()?),
            "-w" | "--with" => run.with.push(value()?),
            "--extra" => run.extras.push(value()?),
            "--no-project" => run.ignores_project = true,
            "-m" | "--module" => run.command = vec!["python".into(), "-m".into(), value()?],
            _ if IGNORED_SWITCHES.contains(&flag) => {}
            _ if flag.starts_with('-') => return Err(format!("a Run has no equivalent of uv's {flag}")),
            "run" if !has_subcommand => has_subcommand = true,
            _ if has_subcommand => run.command.push(word.into()),
            _ => return Err("it does something with uv other than `run`".into()),
        }
    }
    run.command.extend(words.map(Into::into));
    Ok(run)
}

/// Reads the `# /// script` block of a script, as PEP 723 defines it.
fn inline_metadata(script: &str) -> Result<Option<Table>, String> {
    let text = read_regular_file(Path::new(script)).unwrap_or_default();
    let mut lines = text.trim_start_matches('\u{feff}').lines().skip_while(|line| *line != "# /// script");
    if lines.next().is_none() {
        return Ok(None);
    }
    let block = lines.take_while(|line| *line != "# ///").map_while(|line| line.strip_prefix('#'));
    let table = block.collect::<Vec<_>>().join("\n").parse::<Table>();
    table.map(Some).map_err(|error| format!("the metadata in {script} is not TOML: {}", error.message()))
}

/// Reads one of a project's files. A missing file counts as empty.
fn read_toml(project: &Path, name: &str) -> Result<Table, String> {
    let path = project.join(name);
    let table = read_regular_file(&path).unwrap_or_default().parse::<Table>();
    table.map_err(|error| format!("{} is not TOML: {}", path.display(), error.message()))
}

fn read_regular_file(path: &Path) -> Option<String> {
    path.is_file().then(|| read_text(path).ok()).flatten()
}

fn lookup<'a>(table: &'a Table, keys: &[&str]) -> Option<&'a Value> {
    keys[1..].iter().try_fold(table.get(keys[0])?, |value, key| value.get(key))
}

fn python_path(project: &Path) -> String {
    let source = Some(project.join("src")).filter(|folder| folder.is_dir());
    source.as_deref().unwrap_or(project).to_string_lossy().into()
}
