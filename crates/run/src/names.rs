//! Keeps the names of an owner's live Runs unique. A Run leases its name before its sandbox is built, and
//! keeps the lease until it leaves the table of live Runs. The store maps names to Runs, including ended ones.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use sandboxd_model::{Error, Reason, Result, RunId, lock};

/// An owner, and the name of one of that owner's Runs.
type OwnedName = (String, String);

/// The Run that holds each name.
#[derive(Clone, Default)]
pub struct Names(Arc<Mutex<HashMap<OwnedName, RunId>>>);

/// The exclusive use of a name, which ends when this is dropped.
pub struct NameLease {
    names: Names,
    name: OwnedName,
}

impl Names {
    pub fn holder(&self, owner: &str, name: &str) -> Option<RunId> {
        lock(&self.0).get(&(owner.into(), name.into())).cloned()
    }

    /// Leases `name` to the Run `id`, and fails if another Run holds it. An empty name needs no lease.
    pub fn lease(&self, owner: &str, name: &str, id: &RunId) -> Result<Option<NameLease>> {
        if name.is_empty() {
            return Ok(None);
        }
        let owned_name = (owner.to_owned(), name.to_owned());
        match lock(&self.0).entry(owned_name.clone()) {
            Entry::Occupied(holder) => return Err(name_taken(name, holder.get())),
            Entry::Vacant(free) => free.insert(id.clone()),
        };
        Ok(Some(NameLease { names: self.clone(), name: owned_name }))
    }
}

impl Drop for NameLease {
    fn drop(&mut self) {
        lock(&self.names.0).remove(&self.name);
    }
}

pub fn name_taken(name: &str, holder: &RunId) -> Error {
    let problem =
        format!("your Run {holder} is already named \"{name}\"; destroy it, or choose another name");
    Error::for_field(Reason::RunNameTaken, "name", problem).with("run_id", holder.as_str())
}

/// Returns the error for a name whose Run has ended, but whose sandbox has not been destroyed yet.
pub fn name_not_released(name: &str, holder: &RunId) -> Error {
    let problem = format!(
        "your Run {holder}, named \"{name}\", is still being removed; try again later, or choose another name"
    );
    Error::for_field(Reason::RunNameTaken, "name", problem).with("run_id", holder.as_str())
}
