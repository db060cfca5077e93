//! The variables that a Dockerfile sees: the caller's build arguments, the predefined ones, and those of a
//! stage.

use std::cell::Cell;

use sandboxd_model::{Environment, clip};
use sandboxd_parsers::dockerfile::{Budget, Expander};
use sandboxd_parsers::image::config::ARCHITECTURE;

/// The build arguments that RUN steps get without an ARG instruction.
const PROXY_ARGS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

/// What all the stages of a build share.
pub struct Globals<'a> {
    pub escape: char,
    pub build_args: &'a Environment,
    /// The predefined arguments, and those before the first FROM.
    pub args: Environment,
    pub budget: Budget,
}

/// The variables at one instruction.
pub struct Scope<'a> {
    pub globals: &'a Globals<'a>,
    pub env: &'a Environment,
    pub args: &'a Environment,
    pub lookups: &'a Lookups,
}

/// What expansion has looked up. While a stage's base image is not known, a variable that is not set may turn
/// out to be in the image's environment, so an error that involves variables is not certain.
#[derive(Clone, Default)]
pub struct Lookups {
    /// Whether the current instruction has used a variable.
    pub any_used: Cell<bool>,
    /// Whether any instruction so far has used a variable that is not set.
    pub any_missing: Cell<bool>,
}

impl<'a> Globals<'a> {
    pub fn new(escape: char, build_args: &'a Environment, target: &str) -> Self {
        let platform = format!("linux/{ARCHITECTURE}");
        let values = [
            ("PLATFORM", &platform[..]),
            ("OS", "linux"),
            ("OSVERSION", ""),
            ("ARCH", ARCHITECTURE),
            ("VARIANT", ""),
        ];
        let mut args = Environment::from([("TARGETSTAGE".into(), target.into())]);
        for prefix in ["BUILD", "TARGET"] {
            args.extend(values.map(|(name, value)| (format!("{prefix}{name}"), value.into())));
        }
        for (name, value) in &mut args {
            if let Some(given) = build_args.get(name) {
                value.clone_from(given);
            }
        }
        Self { escape, build_args, args, budget: Budget::default() }
    }

    /// Applies an ARG that comes before the first FROM.
    pub fn declare(&mut self, name: &str, default: Option<&str>) -> Result<(), String> {
        if let Some(value) = self.outside_stages(|scope| scope.arg_value(name, default))? {
            self.args.insert(name.into(), value);
        }
        Ok(())
    }

    /// Calls `expand` with the variables that FROM sees.
    pub fn outside_stages<T>(&self, expand: impl FnOnce(Scope) -> T) -> T {
        expand(Scope {
            globals: self,
            env: &Environment::new(),
            args: &self.args,
            lookups: &Lookups::default(),
        })
    }
}

impl Scope<'_> {
    pub fn word(&self, text: &str) -> Result<String, String> {
        Expander::new(self.globals.escape, &|name| self.get(name), &self.globals.budget).word(text)
    }

    pub fn words(&self, texts: &[String]) -> Result<Vec<String>, String> {
        texts.iter().map(|text| self.word(text)).collect()
    }

    /// Expands a flag's value. An empty value is the same as none.
    pub fn flag(&self, text: &Option<String>) -> Result<Option<String>, String> {
        Ok(text.as_deref().map(|text| self.word(text)).transpose()?.filter(|value| !value.is_empty()))
    }

    pub fn here_document(&self, text: &str) -> Result<String, String> {
        Expander::new(self.globals.escape, &|name| self.get(name), &self.globals.budget).here_document(text)
    }

    /// Expands the arguments of ENV or LABEL. None of them sees the others.
    pub fn pairs(&self, pairs: &[(String, String)]) -> Result<Vec<(String, String)>, String> {
        let expand = |(name, value): &(String, String)| match self.word(name)? {
            name if name.is_empty() || name.contains('=') => {
                Err(format!("\"{}\" is not a name", clip(&name, 100)))
            }
            name => Ok((name, self.word(value)?)),
        };
        pairs.iter().map(expand).collect()
    }

    /// Returns the value that `ARG name=default` gives, if any.
    pub fn arg_value(&self, name: &str, default: Option<&str>) -> Result<Option<String>, String> {
        let value = match (self.globals.build_args.get(name), default) {
            (Some(given), _) => Some(given.clone()),
            (None, Some(default)) => Some(self.word(default)?),
            (None, None) => self.globals.args.get(name).cloned(),
        };
        self.globals.budget.spend(value.as_ref().map_or(0, String::len)).map(|()| value)
    }

    /// Returns the environment of a RUN step.
    pub fn run_environment(&self) -> Environment {
        let mut all = Environment::new();
        for (name, value) in self.globals.build_args.iter().filter(|(name, _)| is_proxy_arg(name)) {
            all.extend([name.to_uppercase(), name.to_lowercase()].map(|name| (name, value.clone())));
        }
        all.extend(self.env.clone().into_iter().chain(self.args.clone()));
        all
    }

    fn get(&self, name: &str) -> Option<String> {
        let value = self.args.get(name).or(self.env.get(name));
        self.lookups.any_used.set(true);
        self.lookups.any_missing.update(|before| before || value.is_none());
        value.cloned()
    }
}

pub fn is_proxy_arg(name: &str) -> bool {
    PROXY_ARGS.iter().any(|known| known.eq_ignore_ascii_case(name))
}
