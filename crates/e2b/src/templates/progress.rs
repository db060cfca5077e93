//! Reports a build in terms of the template's steps, because its author has never seen the Dockerfile.

use std::sync::Mutex;

use sandboxd_model::lock;
use sandboxd_proto::v1::build_image_response::Event;

use super::build_log::Log;
use crate::advice;
use crate::error::Error;

pub struct Progress<'a> {
    log: &'a Mutex<Log>,
    /// The step that each line of the Dockerfile belongs to.
    steps: Vec<String>,
    /// The text of each step that the template's author wrote.
    descriptions: Vec<String>,
    /// The latest instruction, as the daemon has shortened it.
    instruction: String,
}

impl<'a> Progress<'a> {
    pub fn new(log: &'a Mutex<Log>, steps: Vec<String>, descriptions: Vec<String>) -> Self {
        Self { log, steps, descriptions, instruction: String::new() }
    }

    pub fn record(&mut self, event: Event) {
        let mut log = lock(self.log);
        match event {
            Event::Step(started) => {
                let step = self.step_at(started.line as usize);
                if let Some(step) = step.filter(|step| log.step.as_ref() != Some(step)) {
                    log.add("info", self.describe(step));
                    log.step = Some(step.clone());
                }
                self.instruction = started.instruction;
            }
            Event::Output(output) => log.add_output(&output),
            Event::Warning(warning) => log.add("warn", advice::reword(&warning)),
            Event::Image(_) => {}
        }
    }

    /// Replaces the line and the instruction at the start of the daemon's message with the step.
    pub fn explain(&self, error: Error) -> Error {
        let parts = error.message.strip_prefix("line ").and_then(|it| it.split_once(" of the Dockerfile: "));
        let parts = parts.and_then(|(line, rest)| Some((self.step_at(line.parse().ok()?)?, rest)));
        let Some((step, rest)) = parts else { return error };
        lock(self.log).step = Some(step.clone());
        let cause = rest.strip_prefix(&format!("{}: ", self.instruction)).unwrap_or(rest);
        Error::invalid(format!("{}: {cause}", self.describe(step)))
    }

    fn step_at(&self, line: usize) -> Option<&String> {
        self.steps.get(line.checked_sub(1)?)
    }

    fn describe(&self, step: &str) -> String {
        match step.parse::<usize>().ok().and_then(|number| self.descriptions.get(number - 1)) {
            Some(description) => format!("step {step} ({description})"),
            None => format!("step {step}"),
        }
    }
}
