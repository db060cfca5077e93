//! Generates the CLI reference, `docs/cli.md`, from the clap definitions, and checks that the file is
//! current. It also checks that error messages name only flags that exist.
//!
//! The page is built from each command's and flag's own text, and not from clap's rendered help, which is
//! wrapped to the terminal's width.

use std::{env, fs};

use clap::{Arg, Command, CommandFactory};

use super::args::Cli;
use super::errors::FLAG_FOR_FIELD;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/cli.md");
const UPDATE_COMMAND: &str = "SANDBOXD_UPDATE_DOCS=1 cargo test -p sandboxd reference";

const INTRO: &str = "\
# CLI reference

This page lists every command and flag of `sandboxd`. `sandboxd COMMAND --help` prints the same text for one
command. If you are new to sandboxd, start with the [tutorial](tutorial.md).
";

/// Returns the definition of the command line, with each command's full name and inherited flags filled in.
fn definition() -> Command {
    let mut root = Cli::command();
    root.build();
    root
}

/// Returns the documented commands under `parent`, each followed by its own subcommands.
fn descendants(parent: &Command) -> Vec<&Command> {
    let children =
        parent.get_subcommands().filter(|child| !child.is_hide_set() && child.get_name() != "help");
    children.flat_map(|child| [child].into_iter().chain(descendants(child))).collect()
}

fn full_name(command: &Command) -> &str {
    command.get_bin_name().unwrap_or(command.get_name())
}

/// Escapes the characters that Markdown would interpret, except inside code spans.
fn escape(text: &str) -> String {
    let escape_part = |(index, part): (usize, &str)| match index % 2 {
        0 => part.replace('*', r"\*").replace('<', r"\<"),
        _ => part.to_owned(),
    };
    text.split('`').enumerate().map(escape_part).collect::<Vec<_>>().join("`")
}

fn table_row(name: &str, description: &str) -> String {
    let [name, description] = [name, description].map(|cell| cell.replace('|', r"\|").replace('\n', " "));
    format!("| {name} | {description} |\n")
}

fn code_block(text: &str) -> String {
    format!("```text\n{}\n```\n", text.trim_end())
}

fn render_page() -> String {
    let root = definition();
    let commands = descendants(&root);
    let mut index = String::from("| Command | What it does |\n|---|---|\n");
    for command in &commands {
        let name = full_name(command);
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        index += &table_row(&format!("[`{name}`](#{})", name.replace(' ', "-")), &escape(&about));
    }
    let mut blocks = vec![
        format!("<!-- This page is generated. To update it, run: {UPDATE_COMMAND} -->\n"),
        INTRO.to_owned(),
    ];
    blocks.extend(root.get_after_help().map(|text| code_block(&text.to_string())));
    blocks.push(index);
    blocks.extend(commands.into_iter().flat_map(render_command));
    blocks.join("\n")
}

/// Returns the Markdown blocks of one command's section.
fn render_command(command: &Command) -> Vec<String> {
    let usage = command.clone().render_usage().to_string();
    let usage: Vec<_> = usage.trim_start_matches("Usage:").lines().map(str::trim).collect();
    let mut blocks = vec![format!("## {}\n", full_name(command)), code_block(&usage.join("\n"))];
    let paragraphs = [command.get_long_about().or(command.get_about()), command.get_after_help()];
    blocks.extend(paragraphs.into_iter().flatten().map(|text| format!("{}\n", sentence(&text.to_string()))));
    blocks.extend(
        command.get_visible_aliases().map(|alias| format!("You can also type this command as `{alias}`.\n")),
    );

    let is_documented = |argument: &&Arg| !argument.is_hide_set() && argument.get_id().as_str() != "help";
    let mut arguments: Vec<_> = command.get_arguments().filter(is_documented).collect();
    // As in `--help`, positional arguments come first, and then the flags that have no heading.
    arguments.sort_by_key(|argument| (!argument.is_positional(), argument.get_help_heading().is_some()));
    for group in arguments.chunk_by(|one, other| heading(one) == heading(other)) {
        let rows: String = group.iter().copied().map(render_argument).collect();
        blocks.push(format!("| {} | Description |\n|---|---|\n{rows}", heading(group[0])));
    }
    blocks
}

fn heading(argument: &Arg) -> &str {
    argument.get_help_heading().unwrap_or(if argument.is_positional() { "Argument" } else { "Flag" })
}

/// Escapes a help text, and restores the full stop that clap leaves off its end.
fn sentence(text: &str) -> String {
    let text = escape(text.trim_end());
    if text.ends_with(['.', ']']) { text } else { format!("{text}.") }
}

fn render_argument(argument: &Arg) -> String {
    let short = argument.get_short().filter(|_| argument.get_long().is_some());
    let name = format!("{}`{argument}`", short.map(|short| format!("`-{short}`, ")).unwrap_or_default());
    let help = argument.get_long_help().or(argument.get_help());
    let help = help.unwrap_or_else(|| panic!("{argument} needs a doc comment"));
    let mut parts = vec![sentence(&help.to_string())];
    let aliases = argument.get_visible_aliases().unwrap_or_default();
    parts.extend(aliases.iter().map(|alias| format!("You can also type `--{alias}`.")));
    if argument.get_action().takes_values() {
        let describe = |value: &clap::builder::PossibleValue| match value.get_help() {
            Some(help) => format!("`{}` ({})", value.get_name(), escape(&help.to_string())),
            None => format!("`{}`", value.get_name()),
        };
        let values: Vec<_> = argument.get_possible_values().iter().map(describe).collect();
        parts.extend((!values.is_empty()).then(|| format!("Values: {}.", values.join(", "))));
        let defaults = argument.get_default_values().iter();
        parts.extend(defaults.map(|value| format!("[default: {}]", value.to_string_lossy())));
    }
    table_row(&name, &parts.join(" "))
}

#[test]
fn the_reference_matches_the_command_line() {
    let page = render_page();
    if env::var_os("SANDBOXD_UPDATE_DOCS").is_some_and(|value| value == "1") {
        fs::write(PATH, &page).unwrap();
    }
    let is_current = fs::read_to_string(PATH).is_ok_and(|committed| committed == page);
    assert!(is_current, "docs/cli.md is out of date; run `{UPDATE_COMMAND}`");
}

#[test]
fn every_flag_that_an_error_can_name_exists() {
    let root = definition();
    let arguments = descendants(&root).into_iter().flat_map(Command::get_arguments);
    let flags: Vec<_> = arguments.filter_map(Arg::get_long).collect();
    for flag in FLAG_FOR_FIELD.iter().filter_map(|(_, name)| name.strip_prefix("--")) {
        assert!(flags.contains(&flag), "no command has --{flag}");
    }
}
