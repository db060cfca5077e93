//! Completion for Bash.
//!
//! Bash splits words at `:` and `=` before it completes them, so clap's own script cannot complete
//! `debian:13` or `--image=debian`. This script splits the line at spaces only.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;

use clap::Command;
use clap_complete::engine::complete;
use clap_complete::env::EnvCompleter;

const SCRIPT: &str = r#"_sandboxd() {
    local line=${COMP_LINE:0:COMP_POINT} words kept joined
    read -a words <<<"$line"
    [[ $line == *[^\\]' ' ]] && words+=('')
    mapfile -t COMPREPLY < <(VARIABLE=bash sandboxd -- "${words[@]}" 2>/dev/null)
    # Bash replaces only $2, which is the part of the last word after any colon or equals sign.
    kept=${line%"$2"}
    COMPREPLY=("${COMPREPLY[@]#"${kept##* }"}")
    if [[ ${COMPREPLY[0]-} == *[/:] ]]; then compopt -o nospace; fi
    # This option quotes special characters. It is not always on, because it also adds a slash to a Run's
    # name if a folder has the same name.
    printf -v joined %s "${COMPREPLY[@]}"
    if [[ $joined == *[^[:alnum:]_.:-]* ]]; then compopt -o filenames; fi
}
complete -o bashdefault -F _sandboxd sandboxd
"#;

pub struct Bash;

impl EnvCompleter for Bash {
    fn name(&self) -> &'static str {
        "bash"
    }

    fn is(&self, name: &str) -> bool {
        name == "bash"
    }

    fn write_registration(
        &self,
        variable: &str,
        _: &str,
        _: &str,
        _: &str,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        out.write_all(SCRIPT.replace("VARIABLE", variable).as_bytes())
    }

    /// Writes the candidates for the last word, one on each line. Flags are offered only if nothing else is,
    /// so that Tab completes the name of the only Run at once.
    fn write_complete(
        &self,
        command: &mut Command,
        words: Vec<OsString>,
        current_dir: Option<&Path>,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let last = words.len() - 1;
        let candidates = complete(command, words, last, current_dir)?;
        let values = candidates.iter().map(|candidate| candidate.get_value().to_string_lossy());
        let (flags, others): (Vec<_>, Vec<_>) = values.partition(|value| value.starts_with('-'));
        if others.is_empty() { flags } else { others }.iter().try_for_each(|value| writeln!(out, "{value}"))
    }
}
