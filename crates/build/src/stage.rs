//! The state of one stage while it is planned, and what each instruction does to that state.

use crate::plan_run::{self, DEFAULT_PATH};
use crate::steps::{Change, Sources};
use crate::variables::{Globals, Lookups, Scope};
use crate::{plan_copy, values};
use sandboxd_model::{Environment, ImageConfig};
use sandboxd_parsers::dockerfile::Kind;

/// The limit on the parts of a config that are copied into each Run's record or into a call.
const MAX_PROCESS_BYTES: usize = 128 << 10;
const MAX_CONFIG_BYTES: usize = 1 << 20;

#[derive(Clone, Default)]
pub struct StageState {
    pub config: ImageConfig,
    /// The most layers that the stage's tree can have.
    pub layers: usize,
    /// The values of ARG instructions that no later ENV has replaced. They hide those of an earlier ENV.
    args: Environment,
    /// Whether the config lacks the settings of a base image that has not been resolved yet.
    is_incomplete: bool,
    /// Whether this stage has had a CMD, which ENTRYPOINT then keeps.
    has_own_cmd: bool,
    lookups: Lookups,
}

impl StageState {
    pub fn new(config: ImageConfig, layers: usize) -> Self {
        Self { config, layers, ..Self::default() }
    }

    pub fn of_unknown_image() -> Self {
        Self { is_incomplete: true, ..Self::default() }
    }

    /// Starts a stage from this state, and returns the ONBUILD triggers that must come first.
    pub fn start(&mut self) -> Vec<String> {
        self.has_own_cmd = false;
        self.config.defaults.env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        std::mem::take(&mut self.config.on_build)
    }

    /// Applies an instruction, and returns its changes to the files.
    pub fn apply(
        &mut self,
        kind: &Kind,
        sources: &Sources,
        globals: &Globals,
    ) -> Result<Vec<Change>, String> {
        self.lookups.any_used.set(false);
        let result = self.interpret(kind, sources, globals);
        self.check_config(globals)?;
        let is_guess = self.is_incomplete && self.lookups.any_used.get() && self.lookups.any_missing.get();
        match result {
            // The stage is planned again when its base is known.
            Err(_) if is_guess && !globals.budget.is_spent() => Ok(Vec::new()),
            result => result,
        }
    }

    fn interpret(
        &mut self,
        kind: &Kind,
        sources: &Sources,
        globals: &Globals,
    ) -> Result<Vec<Change>, String> {
        let config = &mut self.config;
        let scope = Scope { globals, env: &config.defaults.env, args: &self.args, lookups: &self.lookups };
        match kind {
            Kind::Run(run) => return plan_run::plan(run, sources, &scope, config),
            Kind::Copy(transfer) => {
                return plan_copy::plan(transfer, sources, &scope, &config.defaults.workdir);
            }
            Kind::Workdir(path) => {
                let path = values::absolute_path(&config.defaults.workdir, &scope.word(path)?)?;
                config.defaults.workdir = path.clone();
                if path != "/" {
                    let user = config.defaults.user.clone();
                    return Ok(vec![Change::MakeFolders { paths: vec![path], user }]);
                }
            }
            Kind::Arg(declarations) => {
                for (name, default) in declarations {
                    let scope = Scope {
                        globals,
                        env: &config.defaults.env,
                        args: &self.args,
                        lookups: &self.lookups,
                    };
                    if let Some(value) = scope.arg_value(name, default.as_deref())? {
                        self.args.insert(name.clone(), value);
                    }
                }
            }
            Kind::Env(pairs) => {
                let pairs = scope.pairs(pairs)?;
                for (name, value) in pairs {
                    self.args.remove(&name);
                    config.defaults.env.insert(name, value);
                }
            }
            Kind::Label(pairs) => config.labels.extend(scope.pairs(pairs)?),
            Kind::Cmd(command) => (config.cmd, self.has_own_cmd) = (plan_run::argv(config, command), true),
            Kind::Entrypoint(command) => {
                config.entrypoint = plan_run::argv(config, command);
                if !self.has_own_cmd {
                    config.cmd.clear();
                }
            }
            Kind::User(user) => config.defaults.user = scope.word(user)?,
            Kind::Expose(words) => {
                for text in scope.words(words)?.iter().flat_map(|word| word.split_whitespace()) {
                    let ports = values::ports(text)?;
                    globals.budget.spend(size(&ports))?;
                    config.exposed_ports.extend(ports);
                }
            }
            Kind::Volume(paths) => match scope.words(paths)? {
                paths if paths.iter().any(String::is_empty) => return Err("a path is empty".into()),
                paths => config.volumes.extend(paths),
            },
            Kind::StopSignal(signal) => {
                config.stop_signal = scope.word(signal)?;
                values::check_signal(&config.stop_signal)?;
            }
            Kind::Shell(shell) => config.shell = shell.clone(),
            Kind::Healthcheck(check) => config.healthcheck = Some(check.clone()),
            Kind::Maintainer(name) => config.author = name.clone(),
            Kind::OnBuild(trigger) => config.on_build.push(trigger.clone()),
            Kind::From(_) => {}
        }
        Ok(Vec::new())
    }

    fn check_config(&self, globals: &Globals) -> Result<(), String> {
        let ImageConfig { defaults, labels, .. } = &self.config;
        let variables = defaults.env.iter().chain(&self.args).flat_map(|(name, value)| [name, value]);
        let commands = [&self.config.entrypoint, &self.config.cmd, &self.config.shell].into_iter().flatten();
        let process: Vec<_> = variables.chain(commands).chain([&defaults.user, &defaults.workdir]).collect();
        let process_bytes = size(process.iter().copied());
        let total = process_bytes
            + size(labels.keys().chain(labels.values()).chain([&self.config.author]))
            + size(self.config.exposed_ports.iter().chain(&self.config.volumes).chain(&self.config.on_build))
            + size(self.config.healthcheck.iter().flat_map(|check| &check.test));
        if process_bytes > MAX_PROCESS_BYTES {
            Err("the variables and commands of the image are over 128KiB".into())
        } else if total > MAX_CONFIG_BYTES {
            Err("the config of the image is over 1MiB".into())
        } else if process.iter().copied().chain(&self.config.volumes).any(|text| text.contains('\0')) {
            Err("an argument has a NUL in it".into())
        } else {
            // This check is itself work that a Dockerfile can repeat a thousand times.
            globals.budget.spend(total / 16)
        }
    }
}

/// Returns the size of some strings, with an allowance for the pointer and the NUL that each needs.
fn size<'a>(texts: impl IntoIterator<Item = &'a String>) -> usize {
    texts.into_iter().map(|text| text.len() + 9).sum()
}
