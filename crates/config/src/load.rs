//! Loads a config file for the daemon, for `config check` or for `config show`. All three find the same
//! problems, and differ only in which of them are fatal.

use std::path::{Component, Path};
use std::{fs, io};

use anyhow::{Context, Result};
use serde_json::Value;
use toml::de::DeTable;

use super::findings::{ConfigErrors, Report, Severity, line_at};
use super::item::HIDDEN;
use super::{Config, DEFAULT_FILE, file, mcp_remote};
use sandboxd_model::Escaped;

/// A daemon must not run without a file that the config names, such as the policy.
const FATAL_FOR_DAEMON: &[Severity] = &[Severity::Error, Severity::Unreadable];

/// What `config check` and `config show` print about a valid config.
pub struct Inspection {
    pub profiles: Vec<String>,
    pub warnings: Vec<String>,
    settings: Value,
}

impl Config {
    /// Reads `path`, or else the default file if there is one. An invalid file gives [`ConfigErrors`].
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let (file, bytes) = read(path)?;
        let (config, _) = parse(&bytes, Some(file), FATAL_FOR_DAEMON)?;
        // Resolve `..`. Otherwise a path such as ../sandboxd.toml would seem to be inside the current folder,
        // which a Run may mount.
        let has_parent_component = file.components().any(|part| part == Component::ParentDir);
        let file = if has_parent_component { file.canonicalize()? } else { std::path::absolute(file)? };
        Ok(Self { file: Some(file), ..config })
    }

    /// Parses the contents of a config file. The errors are joined into one line, and each starts with the
    /// number of the line at fault.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        parse(bytes, None, FATAL_FOR_DAEMON).map(|(config, _)| config).map_err(|errors| errors.0.join(". "))
    }
}

impl Inspection {
    /// Reads a file as [`Config::load`] does, except that it skips the files that only root may read. With
    /// `is_strict`, it also fails on a mistake that the daemon only warns about.
    pub fn load(path: Option<&Path>, is_strict: bool) -> Result<Self> {
        let (file, bytes) = read(path)?;
        let fatal: &[_] = if is_strict { &[Severity::Error, Severity::Mistake] } else { &[Severity::Error] };
        let (config, settings) = parse(&bytes, Some(file), fatal)?;
        Ok(Self { warnings: config.warnings(), profiles: config.profiles.into_keys().collect(), settings })
    }

    /// Returns the effective values, in the structure of the config file. They never include the proxy's
    /// password or the contents of a file. Nothing tells whether an environment variable or an argument of a
    /// command is a secret, so all of those are hidden unless `reveals` is set.
    pub fn into_settings(mut self, reveals: bool) -> Value {
        if let Some(Value::Object(entries)) = self.settings.get_mut("mcp") {
            entries.values_mut().for_each(|entry| mcp_remote::prepare_for_show(entry, reveals));
        }
        if !reveals {
            for section in ["profiles", "mcp"] {
                let tables = self.settings.get_mut(section).and_then(Value::as_object_mut);
                tables.into_iter().flat_map(|tables| tables.values_mut()).for_each(hide_values);
            }
            hide_values(&mut self.settings["mcp_install"]);
        }
        self.settings
    }
}

/// Hides the values in a table's `env`, and the arguments of its `command`.
fn hide_values(table: &mut Value) {
    if let Some(Value::Object(variables)) = table.get_mut("env") {
        variables.values_mut().for_each(|value| *value = HIDDEN.into());
    }
    if let Some(Value::Array(command)) = table.get_mut("command") {
        command.iter_mut().skip(1).for_each(|argument| *argument = HIDDEN.into());
    }
}

fn read(path: Option<&Path>) -> Result<(&Path, Vec<u8>)> {
    let file = path.unwrap_or(DEFAULT_FILE.as_ref());
    match fs::read(file) {
        Err(error) if path.is_none() && error.kind() == io::ErrorKind::NotFound => Ok((file, Vec::new())),
        read => Ok((file, read.with_context(|| format!("read {}", file.display()))?)),
    }
}

/// Returns the config and its effective values. Fails if a finding's severity is among `fatal`, and then
/// lists the mistakes too, so that every command gives the same list.
fn parse(bytes: &[u8], path: Option<&Path>, fatal: &[Severity]) -> Result<(Config, Value), ConfigErrors> {
    let prefix = path.map(|path| format!("{}, ", path.display())).unwrap_or_default();
    let locate = |offset: usize, message: &str| {
        Escaped(&format!("{prefix}line {}: {message}", line_at(bytes, offset))).to_string()
    };
    let stop = |offset: usize, message: &str| ConfigErrors(vec![locate(offset, message)]);
    let text = str::from_utf8(bytes)
        .map_err(|error| stop(error.valid_up_to(), "not UTF-8; save the file as UTF-8"))?;
    // Replace a byte order mark with three spaces, so that byte offsets still match the file.
    let text = text.strip_prefix('\u{feff}').map_or(text.into(), |rest| format!("   {rest}"));
    let document = DeTable::parse(&text)
        .map_err(|error| stop(error.span().map_or(0, |span| span.start), error.message().trim()))?;

    let report = Report::default();
    let config = file::read(&report, document.get_ref(), path);
    let mut findings = report.findings.take();
    findings.sort_by_key(|finding| finding.offset);
    let has_failed = findings.iter().any(|finding| fatal.contains(&finding.severity));
    if has_failed {
        findings.retain(|finding| fatal.contains(&finding.severity) || finding.severity == Severity::Mistake);
    }
    let lines = findings.iter().map(|finding| locate(finding.offset, &finding.message)).collect();
    match has_failed {
        true => Err(ConfigErrors(lines)),
        false => Ok((Config { findings: lines, ..config }, report.settings.take())),
    }
}

#[cfg(test)]
#[path = "load_tests.rs"]
mod tests;
