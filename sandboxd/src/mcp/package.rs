//! Reads an `npx` or `uvx` command line: what it would fetch, and what it would pass to that.
//!
//! Neither launcher can start from a cache that is read-only. So an installation has the launcher say which
//! program it would run, and a launch runs that.

use std::path::Path;

/// Where a Run has the files, both while they are fetched and afterwards.
pub const INSTALL_DIR: &str = "/opt/mcp";
/// The fetch writes the path of the server's program here.
pub const PROGRAM_FILE: &str = "/tmp/program";

/// npx gives its shell the name of the program. A package's install scripts get that shell too.
pub const NPX_SHELL: (&str, &str) = (
    "/tmp/locate",
    "#!/bin/sh\n[ \"$npm_lifecycle_event\" = npx ] || exec sh \"$@\"\neval \"command -v $2\" >/tmp/program\n",
);
const UVX_LOCATE: &str =
    "import shutil, sys; open('/tmp/program', 'w').write(shutil.which(sys.argv[1]) or '')";

/// Any other option of npx's takes a value, but for those that start with `--no`.
const NPX_SWITCHES: &str = "-d -f -q -s -y --force --ignore-scripts --legacy-peer-deps --offline --prefer-offline --prefer-online --quiet \
     --silent --verbose --yes";
/// These would act on the launch, which npx has no part in.
const NPX_UNSUPPORTED: &str = "-c --call --node-options --script-shell --shell";
/// Any other option of uvx's is a switch.
const UVX_WITH_VALUE: &str = "-b -c -C -f -i -p -P -w --allow-insecure-host --build-constraints --color --config-file --config-setting \
     --config-settings-package --constraints --default-index --exclude-newer --exclude-newer-package \
     --extra-index-url --find-links --fork-strategy --from --index --index-strategy --index-url --keyring-provider \
     --link-mode --no-binary-package --no-build-isolation-package --no-build-package --no-sources-package \
     --overrides --prerelease --prerelease-package --python --python-platform --python-preference --refresh-package \
     --reinstall-package --resolution --torch-backend --upgrade-package --with --with-requirements";
const UVX_UNSUPPORTED: &str = "-n --cache-dir --directory --env-file --no-cache --project --with-editable";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launcher {
    Npx,
    Uvx,
}

#[derive(Debug)]
pub struct Package {
    pub launcher: Launcher,
    /// The command line up to and with the name of what is run.
    pub source: Vec<String>,
    /// The rest, which is the server's own.
    pub arguments: Vec<String>,
}

impl Package {
    pub fn of(command: &[String]) -> Result<Self, String> {
        let (launcher, unsupported) =
            match command.first().and_then(|program| Path::new(program).file_name()?.to_str()) {
                Some("npx") => (Launcher::Npx, NPX_UNSUPPORTED),
                Some("uvx") => (Launcher::Uvx, UVX_UNSUPPORTED),
                _ => return Err("only a command that starts with npx or uvx can be installed".into()),
            };
        let is_in = |list: &str, option: &str| list.split_whitespace().any(|known| known == option);
        let mut at = 1;
        while let Some(option) = command.get(at).filter(|argument| argument.starts_with('-')) {
            let (name, has_value) =
                option.split_once('=').map_or((&option[..], false), |(name, _)| (name, true));
            if is_in(unsupported, name) {
                return Err(format!("a command with {name} cannot be installed; take that out"));
            }
            let takes_value = match launcher {
                Launcher::Npx => !is_in(NPX_SWITCHES, name) && !name.starts_with("--no") && name != "--",
                Launcher::Uvx => is_in(UVX_WITH_VALUE, name),
            };
            at += 1 + usize::from(takes_value && !has_value);
        }
        let (source, arguments) = command.split_at_checked(at + 1).ok_or("the command names no package")?;
        Ok(Self { launcher, source: source.into(), arguments: arguments.into() })
    }

    /// Fetches the package into [`INSTALL_DIR`], without running it.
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
                argv.extend(["python", "-c", UVX_LOCATE, executable]);
            }
        }
        argv.into_iter().map(Into::into).collect()
    }

    /// For the fetch.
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
                // Python could not do it later.
                ("UV_COMPILE_BYTECODE", "1"),
                ("UV_PYTHON_INSTALL_DIR", "/opt/mcp/python"),
            ],
        }
    }

    /// For a launch with no installation: a denied host should end it at once, and not after a minute of retries.
    pub fn variables(&self) -> &'static [(&'static str, &'static str)] {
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
        Package::of(&line.split(' ').map(Into::into).collect::<Vec<_>>())
    }

    #[test]
    fn the_servers_own_arguments_are_told_from_the_launchers() {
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
                ["uvx", "--from", from, "python", "-c", UVX_LOCATE, program]
            );
        }
    }

    #[test]
    fn what_an_installation_could_not_honour_is_refused() {
        for line in ["npx -y -c anything", "npx -y", "uvx --env-file=x a", "node server.js", "uvx --from"] {
            assert!(read(line).is_err(), "{line}");
        }
    }
}
