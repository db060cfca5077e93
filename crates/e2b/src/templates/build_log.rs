//! The status and the log of a key's recent builds, which the SDKs poll.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use http::StatusCode;
use sandboxd_model::lock;
use serde::Serialize;
use serde_json::{Value, json};

use super::dockerfile::BASE_STEP;
use crate::control::request::format_time;
use crate::error::{Error, Result};

const MAX_REMEMBERED: usize = 128;
const MAX_RUNNING: usize = 32;
/// The limit on a log's output. Each entry counts as its text and [`ENTRY_OVERHEAD`].
const MAX_LOG_BYTES: usize = 2 << 20;
const ENTRY_OVERHEAD: usize = 128;
const MAX_LINE_BYTES: usize = 4096;
const ENTRIES_PER_RESPONSE: usize = 1000;

/// A key's builds, oldest first.
#[derive(Default)]
pub struct Builds(Mutex<VecDeque<Arc<Build>>>);

pub struct Build {
    pub id: String,
    pub name: String,
    pub tags: Vec<String>,
    pub cpu_count: Option<u32>,
    pub memory_mb: Option<u32>,
    pub log: Mutex<Log>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Waiting,
    Building,
    Ready,
    Error,
}

#[derive(Default)]
pub struct Log {
    pub status: Status,
    /// The step that is being built, or that has failed.
    pub step: Option<String>,
    entries: Vec<Entry>,
    bytes: usize,
    unfinished_line: Vec<u8>,
    failure: Option<String>,
}

#[derive(Serialize)]
struct Entry {
    timestamp: String,
    level: &'static str,
    message: String,
}

impl Builds {
    pub fn add(&self, build: Build) {
        let mut builds = lock(&self.0);
        if builds.len() >= MAX_REMEMBERED
            && let Some(oldest) = builds.iter().position(|build| !build.is_running())
        {
            builds.remove(oldest);
        }
        builds.push_back(build.into());
    }

    pub fn get(&self, id: &str) -> Option<Arc<Build>> {
        lock(&self.0).iter().find(|build| build.id == id).cloned()
    }

    /// Marks a waiting build as running.
    pub fn begin(&self, build: &Build) -> Result<()> {
        let builds = lock(&self.0);
        if builds.iter().filter(|build| build.is_running()).count() >= MAX_RUNNING {
            let problem = format!("a key can run {MAX_RUNNING} builds at once");
            return Err(Error::new(StatusCode::TOO_MANY_REQUESTS, problem));
        }
        let mut log = lock(&build.log);
        if log.status != Status::Waiting {
            return Err(Error::new(StatusCode::CONFLICT, "the build has already been started"));
        }
        log.status = Status::Building;
        Ok(())
    }
}

impl Build {
    pub fn is_running(&self) -> bool {
        lock(&self.log).status == Status::Building
    }
}

impl Log {
    pub fn add(&mut self, level: &'static str, message: String) {
        self.end_line();
        let message = without_controls(&message);
        let was_full = self.bytes > MAX_LOG_BYTES;
        self.bytes += message.len() + ENTRY_OVERHEAD;
        let (level, message) = match self.bytes > MAX_LOG_BYTES {
            false => (level, message),
            true if !was_full => ("warn", "The log is full, so the rest is left out.".into()),
            true => return,
        };
        self.entries.push(Entry { timestamp: format_time(Some(SystemTime::now().into())), level, message });
    }

    /// Adds a piece of a step's output, with one entry for each line.
    pub fn add_output(&mut self, output: &[u8]) {
        for byte in output {
            if b"\r\n".contains(byte) || self.unfinished_line.len() >= MAX_LINE_BYTES {
                self.end_line();
            }
            if !b"\r\n".contains(byte) {
                self.unfinished_line.push(*byte);
            }
        }
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.unfinished_line);
        if !line.is_empty() {
            self.add("info", String::from_utf8_lossy(&line).into());
        }
    }

    pub fn end(&mut self, outcome: Result<()>) {
        self.end_line();
        self.status = if outcome.is_ok() { Status::Ready } else { Status::Error };
        self.failure = outcome.err().map(|error| without_controls(&error.message));
    }

    /// Describes the build, with the log's entries from `offset` on.
    pub fn to_json(&self, name: &str, id: &str, offset: usize) -> Value {
        let entries = Vec::from_iter(self.entries.iter().skip(offset).take(ENTRIES_PER_RESPONSE));
        let logs = Vec::from_iter(entries.iter().map(|entry| &entry.message));
        let mut status = json!({
            "templateID": name,
            "buildID": id,
            "status": self.status,
            "logs": logs,
            "logEntries": entries,
        });
        if let Some(message) = &self.failure {
            status["reason"] = json!({"message": message, "step": self.step.as_deref().unwrap_or(BASE_STEP)});
        }
        status
    }
}

/// Replaces the control characters other than line breaks and tabs. The SDKs print logs and errors to a
/// terminal, which a program in a sandbox must not control.
pub fn without_controls(text: &str) -> String {
    text.replace("\r\n", "\n").replace(|c: char| c.is_control() && !['\n', '\t'].contains(&c), "\u{fffd}")
}
