//! Finds the Run or MCP session that an audit query gives by name or by a prefix of its id. It searches the
//! audit records that the caller may see, because the store forgets a Run once it is destroyed.

use std::collections::{BTreeMap, BTreeSet};

use crate::run_lookup::{MAX_LISTED, run_ambiguous};
use sandboxd_model::{Action, AuditEntry, Error, IdPrefix, Reason, Result, clip, variant_name};

/// Collects the ids that `text` could stand for.
pub struct RunSearch<'a> {
    text: &'a str,
    prefix: Option<IdPrefix<'a>>,
    caller: &'a str,
    /// Each owner's newest Run with that name.
    named: BTreeMap<String, String>,
    /// The ids with that prefix, up to one more than an error lists.
    prefixed: BTreeSet<String>,
}

impl<'a> RunSearch<'a> {
    pub fn new(text: &'a str, caller: &'a str, node: &str) -> Self {
        Self {
            text,
            prefix: IdPrefix::parse(text, node),
            caller,
            named: BTreeMap::new(),
            prefixed: BTreeSet::new(),
        }
    }

    /// Takes the next record into account. The records must come oldest first.
    pub fn add(&mut self, entry: AuditEntry) {
        // A refused request may give the id of a Run that never existed.
        if entry.outcome == "refused" {
            return;
        }
        let is_callers = entry.caller == self.caller;
        let is_creation = entry.action == variant_name(Action::CreateRun);
        if entry.detail.get("name").is_some_and(|name| name == self.text)
            && entry.outcome == "succeeded"
            && is_creation
        {
            self.named.insert(entry.caller, entry.run.clone());
        }
        let Some(prefix) = self.prefix else { return };
        // An admin can act in anyone's Run, so only the record of a Run's creation shows who owns it.
        for (id, is_own) in [(entry.run, is_callers && is_creation), (entry.session, is_callers)] {
            if prefix.matches(&id) && (is_own || !prefix.is_short()) && self.prefixed.len() <= MAX_LISTED {
                self.prefixed.insert(id);
            }
        }
    }

    /// Returns the full id. The name of one of the caller's own Runs comes first, then the name of another
    /// owner's Run, and then a prefix.
    pub fn finish(mut self) -> Result<String> {
        if let Some(own) = self.named.remove(self.caller) {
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
            _ => Err(run_ambiguous(self.text, &ids)),
        }
    }
}
