//! The steps that every deed takes: the policy, an approval if that asks for one, the limits, and the audit log.

use std::sync::Arc;

use serde_json::Value;

use super::accounts::FirstWrite;
use super::deed::Deed;
use super::policy::{self, Facts, Question};
use super::{Gate, Visit};
use crate::model::{Action, Approval, Digest, Entry, Error, Result, SideEffect, name_of};

/// A deed that the policy does not deny.
pub struct Cleared {
    deed: Deed,
    /// With the arguments that it is about, as JSON.
    question: Option<(Question, String)>,
    first_write: Option<FirstWrite>,
}

/// A deed that may start. Dropped before its ending is told, it records that the caller left.
pub struct Pass {
    gate: Arc<Gate>,
    /// The record of its start, if its ending is to have one.
    entry: Option<Entry>,
    /// To be given back if it does not start after all.
    charged: Option<Deed>,
    approval: Option<Approval>,
    first_write: Option<FirstWrite>,
}

impl Gate {
    /// For a deed whose request is all in `arguments`.
    pub(super) async fn let_through(
        self: &Arc<Self>,
        visit: &Visit,
        deed: Deed,
        arguments: Value,
    ) -> Result<Pass> {
        let arguments = arguments.to_string();
        let deed = Deed { fingerprint: Digest::of(&arguments), ..deed };
        self.admit(visit, self.authorize(visit, deed, || arguments)?).await
    }

    /// `arguments` gives JSON, and is called only if there is a policy.
    pub(super) fn authorize(
        &self,
        visit: &Visit,
        deed: Deed,
        arguments: impl FnOnce() -> String,
    ) -> Result<Cleared> {
        visit.describe(|entry| {
            (entry.action, entry.arguments) = (name_of(deed.action), Some(deed.fingerprint))
        });
        self.confirm(visit)?;
        let Some(policy) = self.config.get().policy.clone() else {
            return Ok(Cleared { deed, question: None, first_write: None });
        };
        let is_watched =
            policy.reads_repeats && deed.action.is_call() && deed.side_effect != SideEffect::ReadOnly;
        let first_write =
            is_watched.then(|| self.accounts.first_write(&deed.place, deed.fingerprint)).flatten();
        let (arguments, is_repeat) = (arguments(), is_watched && first_write.is_none());
        let decide = || {
            policy::decide(&policy, &Facts { caller: visit, deed: &deed, arguments: &arguments, is_repeat })
        };
        let question = super::weigh(arguments.len(), decide)?.map(|question| (question, arguments));
        Ok(Cleared { deed, question, first_write })
    }

    /// A dry run takes and uses up nothing.
    pub(super) async fn admit(self: &Arc<Self>, visit: &Visit, cleared: Cleared) -> Result<Pass> {
        self.admit_with(visit, cleared, async {}).await
    }

    /// `prepare` comes after all that could refuse the caller, and before the record.
    pub(super) async fn admit_with(
        self: &Arc<Self>,
        visit: &Visit,
        Cleared { deed, question, first_write }: Cleared,
        prepare: impl Future<Output = ()>,
    ) -> Result<Pass> {
        let permission = match question {
            Some((question, arguments)) => {
                Some(self.find_permission(visit, &deed, question, arguments).await?)
            }
            None => None,
        };
        self.accounts.charge(&deed).await?;
        let mut pass = Pass::new(self);
        if deed.dry_run {
            self.audit.check_room()?;
            self.remarks.add(visit.entry("dry_run"));
            return Ok(pass);
        }

        (pass.charged, pass.first_write) = (Some(deed.clone()), first_write);
        let start = async {
            if let Some(permission) = permission {
                let approval = pass.approval.insert(self.use_permission(permission).await?);
                visit.describe(|entry| {
                    _ = entry.detail.insert("approval_id".into(), approval.id.clone().into())
                });
            }
            if pass.first_write.is_some() {
                self.store.put_write(&deed.place, deed.fingerprint).await?;
            }
            prepare.await;
            match deed.action {
                Action::ReadFile => visit.mark_admitted(),
                _ => pass.record_start(visit).await?,
            }
            Ok(())
        };
        match start.await {
            Ok(()) => Ok(pass),
            Err(error) => Err(pass.not_started(error).await),
        }
    }

    /// For what only an admin can do, and no policy decides.
    pub(super) async fn record_start(self: &Arc<Self>, visit: &Visit) -> Result<Pass> {
        let mut pass = Pass::new(self);
        pass.record_start(visit).await.map(|()| pass)
    }
}

impl Pass {
    fn new(gate: &Arc<Gate>) -> Self {
        Self { gate: gate.clone(), entry: None, charged: None, approval: None, first_write: None }
    }

    async fn record_start(&mut self, visit: &Visit) -> Result<()> {
        let entry = visit.entry("started");
        self.gate.audit.require(entry.clone()).await?;
        self.entry = Some(entry);
        visit.mark_admitted();
        Ok(())
    }

    pub(super) fn entry(&self) -> Option<Entry> {
        self.entry.clone()
    }

    /// For a deed whose ending is recorded elsewhere.
    pub(super) fn hand_over(mut self) {
        self.entry = None;
    }

    pub(super) fn end(mut self, describe: impl FnOnce(Entry) -> Entry) {
        if let Some(entry) = self.entry.take() {
            self.gate.audit.note(describe(entry));
        }
    }

    pub fn conclude<T>(self, result: Result<T>) -> Result<T> {
        self.end(|entry| match &result {
            Ok(_) => entry.with_outcome("succeeded"),
            Err(error) => entry.with_outcome("failed").with_error(error),
        });
        result
    }

    /// For a deed of which nothing has happened. Gives back its call and its approval.
    pub(super) async fn not_started(mut self, error: Error) -> Error {
        self.first_write = None;
        self.charged.iter().for_each(|deed| self.gate.accounts.refund(deed));
        if let Some(approval) = self.approval.take() {
            self.gate.restore_approval(approval).await;
        }
        self.end(|entry| entry.with_outcome("failed").with_error(&error));
        error
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.first_write.take().into_iter().for_each(FirstWrite::keep);
        self.entry.take().into_iter().for_each(|entry| self.gate.audit.note(entry.with_outcome("abandoned")));
    }
}
