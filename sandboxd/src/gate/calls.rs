//! The operations on commands.

use std::sync::Arc;

use super::call_rules::{self, CallRequest};
use super::deed::{Deed, command_arguments};
use super::keys::{Claim, Terms, Turn, carry_on, reused};
use super::runs::refuse_if_sealed;
use super::{Gate, Paging, Visit};
use crate::model::{
    Action, CallMode, CallRecord, Error, Excerpt, KeyRecord, Page, Papers, Reason, Result, Work, clip,
    name_of,
};
use crate::run::Call;

pub enum Started {
    New(Arc<Call>),
    /// It may still be running.
    Repeat(Arc<Call>),
    DryRun(Box<CallRecord>),
}

impl Gate {
    pub async fn start_call(
        self: &Arc<Self>,
        visit: &Visit,
        run_id: String,
        request: CallRequest,
        mode: CallMode,
        terms: Terms,
    ) -> Result<Started> {
        visit.describe(|entry| {
            (entry.action, entry.target) =
                (name_of(Action::Exec), clip(request.command.argv.first().map_or("", |program| program), 200))
        });
        let turn = match self.claim(visit, &terms, &[], || ()).await? {
            Claim::Fresh(turn) => turn,
            Claim::Repeat(turn, kept) => match self.first_call(&turn, *kept).await? {
                Some(call) => {
                    visit.describe(|entry| entry.run = run_id);
                    self.record_replay(visit, &call.id());
                    return Ok(Started::Repeat(call));
                }
                None => Some(turn),
            },
        };
        let (gate, visit) = (self.clone(), visit.clone());
        carry_on(turn.is_some(), async move {
            let run = gate.live(&visit, &run_id).await?;
            let spec = call_rules::approve(request, mode, &visit, &run.spec)?;
            let deed = Deed {
                fingerprint: terms.fingerprint,
                dry_run: terms.dry_run,
                ..Deed::in_run(Action::Exec, &run)
            };
            let cleared = gate.authorize(&visit, deed, || command_arguments(&spec, &run.spec).to_string())?;
            run.count_budgeted_cpu();
            let pass = gate.admit(&visit, cleared).await?;
            if terms.dry_run {
                return Ok(Started::DryRun(Call::outline(&run.id, &spec).into()));
            }
            match Call::start(
                &run,
                spec,
                Papers { entry: pass.entry(), key: turn.as_ref().map(|turn| turn.key.clone()) },
            )
            .await
            {
                Ok(call) => {
                    pass.hand_over();
                    Ok(Started::New(call))
                }
                Err(error) => Err(pass.not_started(error).await),
            }
        })
        .await
    }

    /// The call that a key stands for. Gives nothing if that turns out never to have started.
    async fn first_call(&self, turn: &Turn, kept: KeyRecord) -> Result<Option<Arc<Call>>> {
        let Work::Call { record, .. } = &kept.work else { return Err(reused()) };
        if record.result.is_some() {
            return self.replay_call(kept).map(Some);
        } else if let Some(call) =
            self.runs.get(&record.run_id).and_then(|run| run.unsettled_call(&record.id))
        {
            return Ok(call.has_begun().await.then_some(call));
        }
        // It has been settled since the key was read.
        self.store.key(turn.key.id).await?.map(|kept| self.replay_call(kept)).transpose()
    }

    fn replay_call(&self, KeyRecord { work, output: [stdout, stderr], .. }: KeyRecord) -> Result<Arc<Call>> {
        let Work::Call { record, cuts } = work else { return Err(reused()) };
        let Some(result) = &record.result else { return Ok(Call::unrecorded(*record)) };
        let output = [(0, stdout), (1, stderr)].map(|(stream, data)| Excerpt {
            data,
            total: result.usage.output_bytes[stream],
            cut: cuts[stream],
        });
        Ok(Call::replay(self.runs.get(&record.run_id), *record, output))
    }

    /// Nothing keeps a caller from stopping what it has started.
    pub async fn cancel_call(&self, visit: &Visit, run_id: &str, call_id: &str) -> Result<CallRecord> {
        let call = self.call(visit, run_id, call_id).await?;
        self.remarks.add(visit.entry("requested").with("of", call.id()));
        call.cancel().await
    }

    pub async fn call(&self, visit: &Visit, run_id: &str, call_id: &str) -> Result<Arc<Call>> {
        let (id, run) = self.find(visit, run_id).await?.into_parts();
        run.as_deref().map(refuse_if_sealed).transpose()?;
        visit.mark_admitted();
        // In this order, because a call leaves the Run only after its result is in the store.
        if let Some(call) = run.as_ref().and_then(|run| run.unsettled_call(call_id)) {
            return Ok(call);
        }
        match self.store.call(&id, call_id).await? {
            Some(record) if record.result.is_some() => Ok(Call::from_record(run, record)),
            _ => Err(Error::about(
                Reason::CallNotFound,
                "call_id",
                format!("Run {id} has no call \"{}\"", clip(call_id, 80)),
            )),
        }
    }

    pub async fn list_calls(&self, visit: &Visit, run_id: &str, paging: Paging) -> Result<Page<CallRecord>> {
        let (id, run) = self.find(visit, run_id).await?.into_parts();
        // Taken first: a result that a client has seen is in one of these, or else in the store by now.
        let unsettled = run.map(|run| run.unsettled_calls()).unwrap_or_default();
        let mut page = self.store.list_calls(&id, paging.position()?, paging.size()?).await?;
        for record in page.items.iter_mut().filter(|record| record.result.is_none()) {
            record.result = unsettled.get(&record.id).and_then(|call| call.record().result);
        }
        Ok(page)
    }
}
