//! Finds the Run or MCP session that an audit query gives by name or by a prefix of its id. It searches the
//! audit records that the caller may see, because the store forgets a Run once it is destroyed.

use std::collections::{BTreeMap, BTreeSet};

use crate::run_lookup::MIN_RANDOM_PREFIX;
use sandboxd_model::{Action, AuditEntry, Error, Reason, Result, clip, variant_name};

/// The most ids that an error lists.
const MAX_LISTED: usize = 5;

/// Collects the ids that `text` could stand for.
pub struct RunSearch<'a> {
    text: &'a str,
    /// Each owner's newest Run with that name.
    named: BTreeMap<String, String>,
    /// The ids with that prefix, up to one more than an error lists.
    prefixed: BTreeSet<String>,
}

impl<'a> RunSearch<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, named: BTreeMap::new(), prefixed: BTreeSet::new() }
    }

    /// Takes the next record into account. The records must come oldest first.
    pub fn add(&mut self, entry: AuditEntry) {
        // A refused request may give the id of a Run that never existed.
        if entry.outcome == "refused" {
            return;
        }
        if entry.detail.get("name").is_some_and(|name| name == self.text)
            && entry.outcome == "succeeded"
            && entry.action == variant_name(Action::CreateRun)
        {
            self.named.insert(entry.caller, entry.run.clone());
        }
        for id in [entry.run, entry.session] {
            let random_part = id.rsplit('-').next().filter(|_| self.text.len() >= MIN_RANDOM_PREFIX);
            let is_match =
                id.starts_with(self.text) || random_part.is_some_and(|part| part.starts_with(self.text));
            if is_match && self.prefixed.len() <= MAX_LISTED {
                self.prefixed.insert(id);
            }
        }
    }

    /// Returns the full id. The name of one of `caller`'s own Runs comes first, then the name of another
    /// owner's Run, and then a prefix.
    pub fn finish(mut self, caller: &str) -> Result<String> {
        if let Some(own) = self.named.remove(caller) {
            return Ok(own);
        }
        let ids = match self.named.is_empty() {
            true => Vec::from_iter(self.prefixed),
            false => Vec::from_iter(self.named.into_values()),
        };
        let text = clip(self.text, 80);
        match &ids[..] {
            [id] => Ok(id.clone()),
            [] => {
                let problem = format!("there is no Run \"{text}\" in the audit records that you can see");
                Err(Error::for_field(Reason::RunNotFound, "run_id", problem))
            }
            _ => {
                let listed = ids[..ids.len().min(MAX_LISTED)].join(", ");
                let rest = if ids.len() > MAX_LISTED { " and more" } else { "" };
                Err(Error::for_field(
                    Reason::RunAmbiguous,
                    "run_id",
                    format!("\"{text}\" matches several Runs; give an id: {listed}{rest}"),
                ))
            }
        }
    }
}
