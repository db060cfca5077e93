//! Shell completion: the scripts that `sandboxd completions` prints, and the answers to their requests.
//!
//! On each Tab, a script runs this program with [`VARIABLE`] set and the typed words as its arguments.
//! `candidates` gets Runs, images and snapshots from the daemon, and `bash` has the script for Bash.

mod bash;
mod candidates;

use anyhow::{Context, Result};
use clap::{Arg, Command, CommandFactory};
use clap_complete::env::{Elvish, Fish, Powershell, Shells, Zsh};
use clap_complete::{ArgValueCandidates, ArgValueCompleter, CompleteEnv, Shell};

use super::args::Cli;
use super::stdio;

const VARIABLE: &str = "SANDBOXD_COMPLETE";
const SHELLS: Shells = Shells(&[&bash::Bash, &Elvish, &Fish, &Powershell, &Zsh]);

/// Zsh runs a script from its `fpath` during the first Tab. Without this line, that Tab would only register
/// the function.
const ZSH_FIRST_USE: &str = "[[ $funcstack[1] != _sandboxd ]] || _clap_dynamic_completer_sandboxd \"$@\"\n";

/// If a completion script has started this process, prints the candidates and exits.
pub fn answer_if_asked() {
    let definition = || {
        // A command has no arguments until it is built.
        let mut root = Cli::command();
        root.build();
        with_candidates(root, "")
    };
    CompleteEnv::with_factory(definition).var(VARIABLE).shells(SHELLS).complete();
}

pub fn print_script(shell: Shell) -> Result<()> {
    let shells = SHELLS;
    let completer = shells.completer(&shell.to_string()).context("that shell is not supported")?;
    let mut script = Vec::new();
    completer.write_registration(VARIABLE, "sandboxd", "sandboxd", "sandboxd", &mut script)?;
    if shell == Shell::Zsh {
        script.extend(ZSH_FIRST_USE.bytes());
    }
    Ok(stdio::write_stdout(&script)?)
}

/// Adds candidates to the arguments of `command` and of its subcommands. `parent` is its parent's name.
fn with_candidates(command: Command, parent: &str) -> Command {
    let name = command.get_name().to_owned();
    let add = |argument: Arg| {
        let list = match (parent, &name[..], argument.get_id().as_str()) {
            (_, "cp", "source" | "destination") => {
                return argument.add(ArgValueCompleter::new(candidates::paths));
            }
            (_, _, "run" | "runs") => candidates::runs,
            (_, _, "image") => candidates::images_and_host,
            ("image", "inspect" | "rm" | "export", "name" | "names") | (_, "pull", "name") => {
                candidates::images
            }
            (_, _, "snapshot") | ("snapshot", "rm", "names") => candidates::snapshots,
            _ => return argument,
        };
        argument.add(ArgValueCandidates::new(list))
    };
    // clap offers only one visible name for each command, which may be an alias. It offers a hidden alias
    // when nothing else matches. The names are leaked because clap takes only static ones.
    let aliases: Vec<&'static str> =
        command.get_all_aliases().map(|alias| &*alias.to_owned().leak()).collect();
    let command = command.alias(None::<&'static str>).aliases(aliases);
    command.mut_args(add).mut_subcommands(|subcommand| with_candidates(subcommand, &name))
}
