//! Tells a client that its server was restarted and has lost its state. Otherwise the new instance would
//! answer as if nothing had happened. `request` records which instance holds state, and `session` refuses the
//! first request that would go to a later one.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::methods;
use super::server::ServerInstance;
use sandboxd_model::{Error, Reason, Result, lock};
use sandboxd_parsers::jsonrpc::{CALL_TOOL, Message};

/// Remembers which instance holds, or held, state that the client relies on.
#[derive(Default)]
pub struct StateTracker(Mutex<LossRecords>);

/// A loss is reported separately to tool calls and to other requests. A client sends the other requests on
/// its own initiative, so the model would never see an error that only they got.
#[derive(Default)]
struct LossRecords {
    for_tool_calls: LossRecord,
    for_other_requests: LossRecord,
}

#[derive(Default)]
struct LossRecord {
    /// The instance that holds state, until its loss has been reported.
    server: Option<StateHolder>,
    /// The last instance whose state was lost, and when the client was first told.
    last_loss: Option<(StateHolder, Instant)>,
}

/// An instance in which the client has left state.
#[derive(Clone)]
enum StateHolder {
    Instance(Arc<ServerInstance>),
    /// An instance that did not survive a restart of the daemon. `why` starts with "the server".
    Gone {
        generation: u64,
        why: &'static str,
    },
}

impl StateHolder {
    fn generation(&self) -> u64 {
        match self {
            Self::Instance(server) => server.generation,
            Self::Gone { generation, .. } => *generation,
        }
    }

    async fn why_it_ended(&self) -> String {
        match self {
            Self::Instance(server) => server.ended().await.why,
            Self::Gone { why, .. } => (*why).into(),
        }
    }
}

impl LossRecord {
    /// Returns the ended instance whose state `request` relies on, if any. A client may send several requests
    /// at once, so every request that arrived before the first refusal is taken to rely on that state too.
    fn lost_instance(&mut self, request: &Message, current: &ServerInstance) -> Option<StateHolder> {
        if let Some(lost) = self.server.take_if(|server| server.generation() < current.generation) {
            self.last_loss = Some((lost, Instant::now()));
        }
        self.last_loss
            .as_ref()
            .filter(|(_, reported_at)| request.arrived <= *reported_at)
            .map(|(lost, _)| lost.clone())
    }
}

impl StateTracker {
    /// Records that `server` has answered a request that may have left state in it.
    pub fn record(&self, server: &Arc<ServerInstance>) {
        self.record_holder(StateHolder::Instance(server.clone()));
    }

    fn record_holder(&self, holder: StateHolder) {
        let mut records = lock(&self.0);
        records.for_tool_calls.server.get_or_insert_with(|| holder.clone());
        records.for_other_requests.server.get_or_insert(holder);
    }

    /// Returns the generation of the instance whose state the next tool call relies on, if any.
    pub fn stateful_generation(&self) -> Option<u64> {
        lock(&self.0).for_tool_calls.server.as_ref().map(StateHolder::generation)
    }

    /// Restores what [`Self::stateful_generation`] returned in an earlier daemon. `survivor` is the instance
    /// that this daemon has taken over, and `why` explains the end of any other.
    pub fn restore(
        &self,
        generation: Option<u64>,
        survivor: Option<&Arc<ServerInstance>>,
        why: &'static str,
    ) {
        let Some(generation) = generation else { return };
        match survivor.filter(|server| server.generation == generation) {
            Some(server) => self.record(server),
            None => self.record_holder(StateHolder::Gone { generation, why }),
        }
    }

    /// Whether the next tool call has to be refused if the server ends now.
    pub fn has_state(&self) -> bool {
        lock(&self.0).for_tool_calls.server.is_some()
    }

    /// Refuses a request that would go to `server` while the client relies on an earlier instance's state.
    pub async fn check(&self, server: &ServerInstance, request: &Message) -> Result<()> {
        if methods::is_never_refused(&request.method) {
            return Ok(());
        }
        let lost = {
            let mut records = lock(&self.0);
            let for_others = records.for_other_requests.lost_instance(request, server);
            if request.method == CALL_TOOL {
                records.for_tool_calls.lost_instance(request, server)
            } else {
                for_others
            }
        };
        let Some(lost) = lost else { return Ok(()) };
        let problem = format!(
            "The server was restarted, and has lost what earlier calls left in its memory and its temporary \
             files. This request was not sent. Set up again what you need, and repeat it. What happened: {}",
            lost.why_it_ended().await
        );
        Err(Error::new(Reason::StateLost, problem))
    }
}
