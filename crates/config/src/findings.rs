//! The errors and warnings about a config file. They are collected in a [`Report`] while the file is read,
//! and `load` then decides which of them make a command fail.

use std::cell::RefCell;
use std::fmt;

use serde_json::Value;

/// How serious a [`Finding`] is.
#[derive(Clone, Copy, PartialEq)]
pub enum Severity {
    /// The config cannot be used.
    Error,
    /// The config needs a file that the current user may not read, and that root probably can. The config
    /// can be checked and shown without that file, but a daemon cannot use it.
    Unreadable,
    /// A setting certainly cannot work, but the rest of the config can. `config check` fails, and the daemon
    /// only warns, so that a deleted file or user does not stop it from starting.
    Mistake,
    Warning,
}

/// A problem at one place in the config file.
#[derive(PartialEq)]
pub struct Finding {
    /// The byte offset in the file.
    pub offset: usize,
    /// The full key, if there is one, and what is wrong with it.
    pub message: String,
    pub severity: Severity,
}

/// What was learned from reading one file.
#[derive(Default)]
pub struct Report {
    pub findings: RefCell<Vec<Finding>>,
    /// The effective values, in the structure of the config file.
    pub settings: RefCell<Value>,
}

impl Report {
    /// Adds a finding unless it is already there, so that a bad key is reported once however many tables
    /// inherit it.
    pub fn add(&self, offset: usize, severity: Severity, message: String) {
        let (finding, mut findings) = (Finding { offset, message, severity }, self.findings.borrow_mut());
        if !findings.contains(&finding) {
            findings.push(finding);
        }
    }
}

/// All the errors of a config file, in the order of the file. Each is one line.
#[derive(Debug)]
pub struct ConfigErrors(pub Vec<String>);

impl fmt::Display for ConfigErrors {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0.join("\n"))
    }
}

impl std::error::Error for ConfigErrors {}

/// Returns the number of the line that contains the byte at `offset`. The first line is number 1.
pub fn line_at(file: &[u8], offset: usize) -> usize {
    1 + file.iter().take(offset).filter(|byte| **byte == b'\n').count()
}
