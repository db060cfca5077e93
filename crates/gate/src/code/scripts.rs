//! Builds the commands that run the Python programs in `python/`. The sources travel in environment
//! variables, so nothing is installed in the Run, and the command line stays short enough for an approver.

use sandboxd_model::{Command, Environment};

/// Loads the modules that its first argument names, and passes the other arguments to the last module. The
/// working directory is left out of the module path, so that a user's `json.py` is not imported.
const LOADER: &str = r#"import os, sys
sys.path = [folder for folder in sys.path if folder]
for name in sys.argv[1].split(","):
    module = sys.modules[name] = type(sys)(name)
    exec(compile(os.environ.pop("SANDBOXD_SOURCE_" + name), name, "exec"), vars(module))
module.main(*sys.argv[2:])"#;

/// The exit status with which the programs report that there is no such context.
pub const NOT_FOUND_STATUS: i32 = 3;

type Module = (&'static str, &'static str);

const CONTEXTS: Module = ("contexts", include_str!("python/contexts.py"));
const CLIENT: [Module; 2] = [CONTEXTS, ("client", include_str!("python/client.py"))];
const SUPERVISOR: [Module; 5] = [
    CONTEXTS,
    ("kernel", include_str!("python/kernel.py")),
    ("events", include_str!("python/events.py")),
    ("variables", include_str!("python/variables.py")),
    ("supervisor", include_str!("python/supervisor.py")),
];

/// Returns a command of `client.py`. `env` holds the variables for the code that it runs.
pub fn client(arguments: &[&str], env: Environment) -> Command {
    // The client needs only the standard library, and starts sooner without the search for packages.
    let mut command = python(&["-I", "-S"], &CLIENT, arguments);
    command.env.extend(env.into_iter().map(|(name, value)| (format!("SANDBOXD_CODE_ENV_{name}"), value)));
    command
}

/// Returns the command that starts a context's kernel. Without a `language`, the context must exist.
pub fn supervisor(context_id: &str, language: Option<&str>) -> Command {
    let arguments = Vec::from_iter(["start", context_id].into_iter().chain(language));
    let mut command = python(&[], &SUPERVISOR, &arguments);
    command.env.extend([source_variable(&("ipython_setup", include_str!("python/ipython_setup.py")))]);
    // Otherwise importing ipykernel prints a warning, which hides the reason why a kernel did not start.
    command.env.insert("PYDEVD_DISABLE_FILE_VALIDATION".into(), "1".into());
    Command { kill_background: true, ..command }
}

fn python(flags: &[&str], modules: &[Module], arguments: &[&str]) -> Command {
    let names = Vec::from_iter(modules.iter().map(|(name, _)| *name)).join(",");
    let argv = [&["python3"], flags, &["-c", LOADER, &names], arguments].concat();
    Command {
        argv: argv.into_iter().map(Into::into).collect(),
        env: modules.iter().map(source_variable).collect(),
        ..Command::default()
    }
}

fn source_variable((name, source): &Module) -> (String, String) {
    (format!("SANDBOXD_SOURCE_{name}"), (*source).into())
}
