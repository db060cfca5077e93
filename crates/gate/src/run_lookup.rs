//! Turns the `run_id` of a request into a Run's id. A caller may write the full id, the name of one of its own
//! Runs, or a prefix of the id, and they are tried in that order. `runs` then finds the Run with that id.
//!
//! Only the Runs that the caller may see are considered, so no answer depends on the Runs of other callers.

use super::{Credentials, Gate, RequestContext};
use sandboxd_model::{
    Error, IdPrefix, MAX_RUN_NAME_BYTES, MIN_RANDOM_CHARS, Reason, Result, RunId, clip, is_safe_name,
};
use sandboxd_store::RunSummary;

/// The most Runs that an error lists.
pub const MAX_LISTED: usize = 5;

impl Gate {
    /// Returns the id that `text` stands for. A full id is returned unchecked, so its Run may not exist or may
    /// belong to someone else.
    pub(super) async fn resolve_run_id(&self, context: &RequestContext, text: &str) -> Result<RunId> {
        if let Some(id) = RunId::parse(text) {
            return Ok(id);
        } else if text.is_empty() {
            return Err(Error::invalid("run_id", "it is missing; give a Run's id or name"));
        } else if self.needs_full_ids(context) {
            let problem = format!(
                "\"{}\" is not a full id, and a fleet finds a Run only by that; `sandboxd ls` lists the ids",
                clip(text, 80)
            );
            return Err(Error::invalid("run_id", problem));
        } else if !is_safe_name(text, MAX_RUN_NAME_BYTES) {
            return Err(run_not_found(text));
        }
        if let Some(own) = self.store.runs_named(text, Some(&context.name), 1).await?.pop() {
            return Ok(own.id);
        }
        // An admin who writes the name of someone else's Run does not mean it as a prefix.
        if context.is_admin {
            let others = self.store.runs_named(text, None, MAX_LISTED + 1).await?;
            if !others.is_empty() {
                let problem = format!(
                    "there is no Run \"{text}\" among your own; give the id of another owner's Run: {}",
                    list(&describe(&others, context))
                );
                return Err(Error::for_field(Reason::RunNotFound, "run_id", problem));
            }
        }
        let prefix = IdPrefix::parse(text, &self.config.get().node).ok_or_else(|| run_not_found(text))?;
        let owner = (!context.is_admin || prefix.is_short()).then_some(&context.name[..]);
        match &self.store.runs_with_id_prefix(prefix, owner, MAX_LISTED + 1).await?[..] {
            [] => Err(run_not_found(text)),
            [only] => Ok(only.id.clone()),
            several => Err(run_ambiguous(text, &describe(several, context))),
        }
    }

    /// Fails unless the caller may give `name` to a new Run now. An empty name is always accepted.
    pub(super) async fn check_name_is_available(&self, context: &RequestContext, name: &str) -> Result<()> {
        if name.is_empty() {
            return Ok(());
        } else if self.needs_full_ids(context) {
            let problem = format!(
                "a fleet finds a Run only by its id, so it cannot name one \"{name}\"; use a label instead"
            );
            return Err(Error::invalid("name", problem));
        }
        self.runs.check_name_is_free(&context.name, name).await
    }

    /// Whether the request may have come through a fleet's proxy. The proxy sends a request that has no full
    /// id to an arbitrary node, on which a name or a prefix could match a different Run than the caller meant.
    fn needs_full_ids(&self, context: &RequestContext) -> bool {
        self.state_id.is_in_fleet() && matches!(context.credentials(), Credentials::Remote { .. })
    }
}

pub(super) fn run_not_found(text: &str) -> Error {
    let mut problem = format!("there is no Run \"{}\"; `sandboxd ls` lists the Runs", clip(text, 80));
    if text.len() < MIN_RANDOM_CHARS && text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        problem += &format!("; a prefix of an id's random part needs at least {MIN_RANDOM_CHARS} characters");
    }
    Error::for_field(Reason::RunNotFound, "run_id", problem)
}

/// Returns the error for a `text` that matches all of `runs`. Each item starts with a Run's id.
pub(super) fn run_ambiguous(text: &str, runs: &[String]) -> Error {
    let problem =
        format!("\"{}\" matches several Runs; give one of these ids: {}", clip(text, 80), list(runs));
    Error::for_field(Reason::RunAmbiguous, "run_id", problem)
}

/// Lists the first [`MAX_LISTED`] of `runs`, and says so if there are more.
fn list(runs: &[String]) -> String {
    let listed = runs[..runs.len().min(MAX_LISTED)].join(", ");
    if runs.len() > MAX_LISTED { format!("{listed} and more") } else { listed }
}

/// Returns each Run's id, with what helps the caller to tell the Runs apart.
fn describe(runs: &[RunSummary], context: &RequestContext) -> Vec<String> {
    let describe_one = |run: &RunSummary| {
        let owner = (run.owner != context.name).then(|| format!("owned by {}", clip(&run.owner, 40)));
        let notes = [run.name.clone(), owner, run.end_time.map(|_| "ended".into())];
        match notes.into_iter().flatten().collect::<Vec<_>>().join(", ") {
            notes if notes.is_empty() => run.id.to_string(),
            notes => format!("{} ({notes})", run.id),
        }
    };
    runs.iter().map(describe_one).collect()
}
