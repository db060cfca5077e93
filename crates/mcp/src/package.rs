//! Parses an `npx` or `uvx` command line into the package to fetch and the server's own arguments. `install`
//! and `sandbox` use it.
//!
//! Neither launcher can start from a read-only cache. So the installation makes the launcher report which
//! program it would run, and each later start runs that program directly.

use std::path::Path;

/// The folder in a Run that holds the package's files, both during the fetch and when the server runs.
pub const INSTALL_DIR: &str = "/opt/mcp";
/// The fetch writes the path of the server's program here.
pub const PROGRAM_FILE: &str = "/tmp/program";

/// The path and the text of a script that npx is given as its shell. When npx asks the script to run the
/// server's program, the script writes the program's path to [`PROGRAM_FILE`] instead. The package's install
/// scripts use the same shell, so any other command is passed on to `sh`.
pub const NPX_SHELL: (&str, &str) = (
    "/tmp/locate",
    "#!/bin/sh\n[ \"$npm_lifecycle_event\" = npx ] || exec sh \"$@\"\neval \"command -v $2\" >/tmp/program\n",
);
/// Python code that uvx runs in place of the server, to write the program's path to [`PROGRAM_FILE`].
const UVX_LOCATE_SCRIPT: &str =
    "import shutil, sys; open('/tmp/program', 'w').write(shutil.which(sys.argv[1]) or '')";

/// The options of npx that take no value. Every other option takes one, unless it starts with `--no`.
const NPX_SWITCHES: &str = "-d -f -q -s -y --force --ignore-scripts --legacy-peer-deps --offline --prefer-offline --prefer-online --quiet \
     --silent --verbose --yes";
/// The options of npx that affect how the server is run. They cannot be honored, because an installed server
/// is started without npx.
const NPX_UNSUPPORTED: &str = "-c --call --node-options --script-shell --shell";
/// The options of uvx that take a value. No other option takes one.
const UVX_WITH_VALUE: &str = "-b -c -C -f -i -p -P -w --allow-insecure-host --build-constraints --color --config-file --config-setting \
     --config-settings-package --constraints --default-index --exclude-newer --exclude-newer-package \
     --extra-index-url --find-links --fork-strategy --from --index --index-strategy --index-url --keyring-provider \
     --link-mode --no-binary-package --no-build-isolation-package --no-build-package --no-sources-package \
     --overrides --prerelease --prerelease-package --python --python-platform --python-preference --refresh-package \
     --reinstall-package --resolution --torch-backend --upgrade-package --with --with-requirements";
const UVX_UNSUPPORTED: &str = "-n --cache-dir --directory --env-file --no-cache --project --with-editable";

/// A program that downloads a package and runs it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launcher {
    Npx,
    Uvx,
}

/// A parsed `npx` or `uvx` command line.
#[derive(Debug)]
pub struct Package {
    pub launcher: Launcher,
    /// The command line up to and including the name of the package or program to run.
    pub source: Vec<String>,
    /// The rest of the command line, which is passed to the server.
    pub arguments: Vec<String>,
}

impl Package {
    pub fn parse(command: &[String]) -> Result<Self, String> {
        let (launcher, unsupported) =
            match command.first().and_then(|program| Path::new(program).file_name()?.to_str()) {
                Some("npx") => (Launcher::Npx, NPX_UNSUPPORTED),
                Some("uvx") => (Launcher::Uvx, UVX_UNSUPPORTED),
                _ => return Err("only a command that starts with npx or uvx can be installed".into()),
            };
        let is_in = |list: &str, option: &str| list.split_whitespace().any(|known| known == option);
        let mut index = 1;
        while let Some(option) = command.get(index).filter(|argument| argument.starts_with('-')) {
            let (name, has_value) =
                option.split_once('=').map_or((&option[..], false), |(name, _)| (name, true));
            if is_in(unsupported, name) {
                return Err(format!("a command with {name} cannot be installed; take that out"));
            }
            let takes_value = match launcher {
                Launcher::Npx => !is_in(NPX_SWITCHES, name) && !name.starts_with("--no") && name != "--",
                Launcher::Uvx => is_in(UVX_WITH_VALUE, name),
            };
            index += 1 + usize::from(takes_value && !has_value);
        }
        let (source, arguments) =
            command.split_at_checked(index + 1).ok_or("the command names no package")?;
        Ok(Self { launcher, source: source.into(), arguments: arguments.into() })
    }

    /// Returns a command that fetches the package into [`INSTALL_DIR`] without running the server.
    pub fn fetch_command(&self) -> Vec<String> {
        let source: Vec<_> = self.source.iter().map(String::as_str).collect();
        let (program, options, name) = (source[0], &source[1..source.len() - 1], source[source.len() - 1]);
        let (mut argv, shell) = (vec![program], format!("--script-shell={}", NPX_SHELL.0));
        match self.launcher {
            Launcher::Npx => argv.extend(["--yes", &shell].iter().chain(options).chain([&name])),
            Launcher::Uvx => {
                argv.extend(options.iter().filter(|option| **option != "--"));
                let mut executable = name;
                if !options.iter().any(|option| option.split('=').next() == Some("--from")) {
                    argv.extend(["--from", name]);
                    executable = name.split(|c| "@[=<>~! ".contains(c)).next().unwrap_or(name);
                }
                argv.extend(["python", "-c", UVX_LOCATE_SCRIPT, executable]);
            }
        }
        argv.into_iter().map(Into::into).collect()
    }

    /// Returns the environment variables for [`Self::fetch_command`].
    pub fn fetch_variables(&self) -> &'static [(&'static str, &'static str)] {
        match self.launcher {
            Launcher::Npx => &[
                ("NODE_EXTRA_CA_CERTS", "/etc/ssl/certs/ca-certificates.crt"),
                ("npm_config_cache", INSTALL_DIR),
                ("npm_config_fetch_retries", "0"),
                ("npm_config_logs_max", "0"),
                ("npm_config_update_notifier", "false"),
            ],
            Launcher::Uvx => &[
                ("SSL_CERT_FILE", "/etc/ssl/certs/ca-certificates.crt"),
                ("UV_CACHE_DIR", "/opt/mcp/cache"),
                // The files are read-only when the server runs, so Python could not cache its bytecode then.
                ("UV_COMPILE_BYTECODE", "1"),
                ("UV_PYTHON_INSTALL_DIR", "/opt/mcp/python"),
            ],
        }
    }

    /// Returns the environment variables for starting a server that is not installed. They turn retries off,
    /// so that a denied host fails the start at once and not after a minute.
    pub fn variables_without_installation(&self) -> &'static [(&'static str, &'static str)] {
        match self.launcher {
            Launcher::Npx => &[("npm_config_fetch_retries", "0")],
            Launcher::Uvx => &[("UV_HTTP_RETRIES", "0")],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<Package, String> {
        Package::parse(&line.split(' ').map(Into::into).collect::<Vec<_>>())
    }

    #[test]
    fn the_servers_arguments_are_separated_from_the_launchers() {
        for (line, own) in [
            ("npx -y @a/b@latest --port 1 -c x", "--port 1 -c x"),
            ("/opt/node/bin/npx --registry https://example.com -p a --package=b cmd x", "x"),
            ("npx --yes -- a", ""),
            ("uvx -q --with a --python=3.12 b --from c", "--from c"),
        ] {
            assert_eq!(read(line).unwrap().arguments.join(" "), own, "{line}");
        }
    }

    #[test]
    fn uvx_is_asked_for_the_program_that_it_would_run() {
        for (line, from, program) in [
            ("uvx a-b@1.0 x", "a-b@1.0", "a-b"),
            ("uvx a[x]==2", "a[x]==2", "a"),
            ("uvx --from p q", "p", "q"),
        ] {
            assert_eq!(
                read(line).unwrap().fetch_command(),
                ["uvx", "--from", from, "python", "-c", UVX_LOCATE_SCRIPT, program]
            );
        }
    }

    #[test]
    fn a_command_that_cannot_be_installed_is_refused() {
        for line in ["npx -y -c anything", "npx -y", "uvx --env-file=x a", "node server.js", "uvx --from"] {
            assert!(read(line).is_err(), "{line}");
        }
    }
}
