//! One call. A task of its own follows it to its ending, whatever becomes of the caller.

use std::collections::HashMap;
use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation;
use sandboxd_proto::{agent, v1};
use tokio::sync::{OwnedSemaphorePermit, oneshot, watch};
use tokio::time::sleep;

use super::agent::{Connection, PATIENCE, unexpected};
use super::ending;
use super::live::Run;
use crate::egress::DenialWatch;
use crate::model::{
    CallMode, CallRecord, CallResult, CallSpec, EndCause, Ending, Error, Reason, Result, TerminalSize,
    random_id,
};

/// How long after the grace an agent has to confirm a kill, before the whole Run is destroyed.
const KILL_CONFIRMATION: Duration = Duration::from_secs(15);
const RECORDED_ARGV_BYTES: usize = 4096;

pub struct Call {
    /// Absent once the Run has ended.
    pub(super) run: Option<Arc<Run>>,
    record: watch::Sender<CallRecord>,
    cancel_requested: watch::Sender<bool>,
}

/// Cancels a call that has not ended when its caller goes away.
pub struct CancelOnDrop(Arc<Call>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel_requested.send_replace(true);
    }
}

impl Call {
    /// For a record from the store. Its output is there for as long as `run` is.
    pub fn from_record(run: Option<Arc<Run>>, record: CallRecord) -> Arc<Self> {
        Arc::new(Self {
            run,
            record: watch::Sender::new(record),
            cancel_requested: watch::Sender::new(false),
        })
    }

    /// Returns once the agent knows of the call. A caller that leaves before that cancels it, because it
    /// has not learnt the call's id.
    pub async fn start(run: &Arc<Run>, spec: CallSpec) -> Result<Arc<Self>> {
        // Before the call's time begins.
        let turn = run.starts.clone().acquire_owned().await.map_err(anyhow::Error::from)?;
        let record = CallRecord {
            id: random_id(),
            run_id: run.id.clone(),
            argv: beginning_of(&spec.command.argv),
            start_time: SystemTime::now(),
            timeout: spec.timeout,
            kill_grace: spec.kill_grace,
            terminal: spec.command.terminal.is_some(),
            result: None,
        };
        let call = Self::register(run, record);
        let (accepted, acceptance) = oneshot::channel();
        tokio::spawn(call.clone().launch(run.clone(), spec, turn, accepted));
        acceptance.await.map_err(anyhow::Error::from)?.map(|()| call)
    }

    /// Follows a call that an earlier daemon started.
    pub(super) fn adopt(run: &Arc<Run>, record: CallRecord) {
        tokio::spawn(Self::register(run, record).follow(run.clone(), None, run.gateway.watch_denials()));
    }

    fn register(run: &Arc<Run>, record: CallRecord) -> Arc<Self> {
        let id = record.id.clone();
        let call = Self::from_record(Some(run.clone()), record);
        run.calls.send_modify(|calls| drop(calls.insert(id, call.clone())));
        call
    }

    fn unregister(&self, run: &Run) {
        run.calls.send_modify(|calls| drop(calls.remove(&self.id())));
    }

    pub fn id(&self) -> String {
        self.record.borrow().id.clone()
    }

    pub fn record(&self) -> CallRecord {
        self.record.borrow().clone()
    }

    pub async fn ended(&self) -> CallRecord {
        let _ = self.record.subscribe().wait_for(|record| record.result.is_some()).await;
        self.record()
    }

    pub fn cancel_on_drop(self: &Arc<Self>) -> CancelOnDrop {
        CancelOnDrop(self.clone())
    }

    /// Returns once the process tree is gone, with what a call that had ended already left in the background.
    pub async fn cancel(&self) -> Result<CallRecord> {
        self.cancel_requested.send_replace(true);
        let record = self.ended().await;
        if let (Some(run), Some(result)) = (&self.run, &record.result)
            && result.usage.background_processes > 0
        {
            run.ask(Operation::Cancel(agent::CallRef { call_id: self.id() })).await?;
        }
        Ok(record)
    }

    /// Waits for as long as the call leaves its stdin unread. Returns the offset afterwards.
    pub async fn write_stdin(&self, data: Bytes, offset: Option<u64>, close: bool) -> Result<u64> {
        let run = self.running()?;
        let write = agent::WriteStdin { call_id: self.id(), data, offset, close };
        let mut connection = run.request(Operation::WriteStdin(write)).await?;
        match self.receive_while_running(&mut connection).await.map_err(|error| run.explain(error))? {
            Kind::StdinOffset(offset) => Ok(offset),
            _ => Err(unexpected()),
        }
    }

    pub async fn signal(&self, signal: i32) -> Result<()> {
        self.running()?.ask(Operation::Signal(agent::Signal { call_id: self.id(), signal })).await.map(drop)
    }

    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        let resize = agent::Resize { call_id: self.id(), size: Some(wire_size(size)) };
        self.running()?.ask(Operation::Resize(resize)).await.map(drop)
    }

    /// For a reply that waits on the call itself, so that the agent is late only once the call has ended.
    pub(super) async fn receive_while_running(&self, connection: &mut Connection) -> Result<Kind> {
        tokio::select! {
            biased;
            reply = connection.receive() => reply,
            () = async { self.ended().await; sleep(PATIENCE).await } => Err(super::agent::silent()),
        }
    }

    pub(super) fn running(&self) -> Result<&Run> {
        let run = self.run.as_deref().filter(|_| self.record.borrow().result.is_none());
        run.ok_or_else(|| Error::new(Reason::CallEnded, "the call has ended"))
    }

    async fn launch(
        self: Arc<Self>,
        run: Arc<Run>,
        spec: CallSpec,
        turn: OwnedSemaphorePermit,
        accepted: oneshot::Sender<Result<()>>,
    ) {
        let denials = run.gateway.watch_denials();
        // After `register`: a Run that ends from here on waits for this call to be settled.
        let sent = async {
            run.ensure_running()?;
            run.room.iter().try_for_each(|room| room.admit_call(run.calls.borrow().len()))?;
            // On record before it starts, so that a crash cannot leave a call that nobody knows of.
            run.store.insert_call(&self.record()).await?;
            run.request(Operation::Start(start_request(&run, self.id(), spec))).await
        };
        let acknowledged = match sent.await {
            Ok(mut connection) => match connection.receive_within(PATIENCE).await {
                // It could not start, and the caller is to see that in its record.
                Ok(Kind::Ended(_)) => {
                    self.follow(run, None, denials).await;
                    let _ = accepted.send(Ok(()));
                    return;
                }
                Ok(_) => Ok(Some(connection)),
                // It may have started all the same. Following it finds out.
                Err(error) if error.reason == Reason::RunUnresponsive => Ok(None),
                Err(error) => Err(error),
            },
            // Likewise. If the agent stays out of reach, the call is lost with its Run.
            Err(error) if error.reason == Reason::RunUnresponsive => Ok(None),
            Err(error) => Err(error),
        };
        drop(turn);
        match acknowledged {
            Ok(connection) => {
                if accepted.send(Ok(())).is_err() {
                    self.cancel_requested.send_replace(true);
                }
                self.follow(run, connection, denials).await;
            }
            Err(error) => {
                // Someone may have found it in a listing, and be waiting for it.
                self.record
                    .send_modify(|record| record.result = Some(ending::lost("it was refused", record)));
                let _ = run.store.delete_call(&self.id()).await;
                self.unregister(&run);
                let _ = accepted.send(Err(error));
            }
        }
    }

    async fn follow(self: Arc<Self>, run: Arc<Run>, connection: Option<Connection>, denials: DenialWatch) {
        let record = self.record();
        let result = tokio::select! {
            biased;
            result = self.hear_ending(&run, &record, connection) => result,
            cause = run.death() => ending::with_run(&cause, &record),
            result = self.watch_kill(&run, &record) => result,
        };
        // The caller need not wait for the store: after a crash, the agent would tell the ending again.
        self.record.send_modify(|record| record.result = Some(ending::with_denials(result, denials.seen())));
        if let Err(error) = run.store.end_call(&self.record()).await {
            tracing::error!(run = %run.id, call = record.id, "cannot store a result: {error:#}");
        }
        self.unregister(&run);
    }

    async fn hear_ending(
        &self,
        run: &Run,
        record: &CallRecord,
        mut connection: Option<Connection>,
    ) -> CallResult {
        let ended = loop {
            let wait = Operation::Wait(agent::CallRef { call_id: record.id.clone() });
            let reply = match connection.take() {
                Some(mut connection) => connection.receive().await,
                None => async { run.request(wait).await?.receive().await }.await,
            };
            match reply {
                Ok(Kind::Ended(ended)) => break ended,
                Err(error) if error.reason == Reason::CallNotFound => {
                    return ending::lost("the Run has no memory of it", record);
                }
                // Most likely the Run is ending, which ends this loop too.
                _ => sleep(Duration::from_millis(200)).await,
            }
        };
        let result = ending::from_agent(&ended, record, &run.spec.granted.caps);
        // The agent's word is not enough for "dead means dead".
        if matches!(result.ending, Ending::TimedOut | Ending::Canceled)
            && !ended.killed_cgroup.is_none_or(|cgroup| run.sandbox.call_is_gone(cgroup))
        {
            return abandon(run, "its agent reported a kill that had not happened").await;
        }
        result
    }

    /// Passes on a cancel, and gives up on the Run if a kill that is due is not confirmed.
    async fn watch_kill(&self, run: &Run, record: &CallRecord) -> CallResult {
        let elapsed = record.start_time.elapsed().unwrap_or_default();
        let timed_out =
            sleep(record.timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(elapsed)));
        let mut cancel_requested = self.cancel_requested.subscribe();
        tokio::select! {
            () = timed_out => {}
            () = async { drop(cancel_requested.wait_for(|requested| *requested).await) } => {}
        }
        let pass_on_cancel = async {
            drop(cancel_requested.wait_for(|requested| *requested).await);
            while run.ask(Operation::Cancel(agent::CallRef { call_id: record.id.clone() })).await.is_err() {
                sleep(Duration::from_millis(200)).await;
            }
            pending().await
        };
        let _: Result<(), _> =
            tokio::time::timeout(record.kill_grace + KILL_CONFIRMATION, pass_on_cancel).await;
        abandon(run, "its agent did not confirm a kill in time").await
    }
}

impl Run {
    /// Finds a call whose result may not be in the store yet.
    pub fn unsettled_call(&self, id: &str) -> Option<Arc<Call>> {
        self.calls.borrow().get(id).cloned()
    }

    pub fn unsettled_calls(&self) -> HashMap<String, Arc<Call>> {
        self.calls.borrow().clone()
    }
}

/// Never returns: the call ends with the Run.
async fn abandon(run: &Run, reason: &str) -> CallResult {
    run.end(EndCause::Lost(reason.into()));
    pending().await
}

fn beginning_of(argv: &[String]) -> Vec<String> {
    let mut room = RECORDED_ARGV_BYTES;
    let clip = |argument: &String| {
        let kept = (room > 0).then(|| &argument[..argument.floor_char_boundary(room)])?;
        room = room.saturating_sub(argument.len() + 1);
        Some(kept.to_owned())
    };
    argv.iter().map_while(clip).collect()
}

fn wire_size(size: TerminalSize) -> v1::TerminalSize {
    v1::TerminalSize { rows: size.rows.into(), columns: size.columns.into() }
}

fn start_request(run: &Run, call_id: String, spec: CallSpec) -> agent::Start {
    let command = spec.command;
    agent::Start {
        call_id,
        argv: command.argv,
        identity: Some(run.identity(command.user)),
        run_env: run.spec.defaults.env.clone(),
        env: command.env,
        workdir: command.workdir,
        session: command.session,
        timeout_millis: spec.timeout.map(|timeout| timeout.as_millis() as u64),
        kill_grace_millis: spec.kill_grace.as_millis() as u64,
        stdin: command.stdin,
        open_stdin: command.open_stdin,
        merge_stderr: command.merge_stderr,
        terminal: command.terminal.map(wire_size),
        kill_background: command.kill_background,
        kept_output_bytes: spec.output,
        hold_output: spec.mode == CallMode::Streaming,
        await_exec: spec.mode == CallMode::Detached,
    }
}
