//! The state machine of a call. A Run lists a [`CallTracker`] for each of its calls, and every
//! [`Call`](crate::Call) for that command shares the tracker. Only the call's own task, in `Call::launch` and
//! `Call::follow`, changes the state.
//!
//! ```text
//! Unconfirmed   the call is listed in Run::calls; an adopted call also begins here
//!    │  └─ it is refused, or the agent never received it ─┐
//!    │ the agent acknowledges it, or says that it knows it │
//!    ▼                                                     │
//! Acknowledged                                             │
//!    │ the agent reports the ending, or the Run ends       │
//!    ▼                                                     │
//! Ended ◀──────────────────────────────────────────────────┘
//!    │ the audit log and the store are brought up to date
//!    ▼
//! Settled       the call is removed from Run::calls
//! ```
//!
//! A call also skips `Acknowledged` if its Run ends first, or if the agent may have forgotten it. A call that
//! has an idempotency key skips `Ended` unless it was refused, so that nobody sees a result which a crash
//! could still lose.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use tokio::sync::watch;

use sandboxd_model::{CallRecord, CallResult, Excerpt};

pub enum CallState {
    /// It is not certain yet whether the agent has received the call.
    Unconfirmed,
    /// The agent has received the call. Its command may still fail to start.
    Acknowledged,
    /// Callers can see the result, but the store is not up to date yet.
    Ended(CallResult),
    /// The state is final. `reached_agent` is false only if the call was refused or certainly never arrived,
    /// and then its idempotency key is free again.
    Settled { result: CallResult, reached_agent: bool },
}

impl CallState {
    fn result(&self) -> Option<&CallResult> {
        match self {
            Self::Unconfirmed | Self::Acknowledged => None,
            Self::Ended(result) | Self::Settled { result, .. } => Some(result),
        }
    }

    /// Returns whether the agent may have received the call, or `None` if a repeated request must still wait.
    /// A call with a key is `Ended` only if it was refused, and its key is not free until it is `Settled`.
    fn reached_agent(&self) -> Option<bool> {
        match self {
            Self::Unconfirmed | Self::Ended(_) => None,
            Self::Acknowledged => Some(true),
            Self::Settled { reached_agent, .. } => Some(*reached_agent),
        }
    }
}

/// What the daemon knows about one call.
pub struct CallTracker {
    /// The call's record without its result, which is in `state`.
    record: CallRecord,
    state: watch::Sender<CallState>,
    /// It is set once the agent has reported the pid. The record of an adopted call may have one already.
    pub pid: OnceLock<i32>,
    pub cancel_requested: watch::Sender<bool>,
    /// Whether the caller's stream was ended because its token became invalid. The call is then canceled
    /// unless the caller attaches again in time.
    pub awaits_caller: AtomicBool,
    /// Excerpts of stdout and stderr, which are fetched when the call ends. Each has at most the key's
    /// `max_output` bytes or, without a key, `HASHED_OUTPUT` bytes. The agent may have more.
    pub cached_excerpts: OnceLock<[Excerpt; 2]>,
}

impl CallTracker {
    /// Creates a tracker, which is `Settled` if the record has a result and `Unconfirmed` otherwise.
    pub fn new(mut record: CallRecord) -> Self {
        let settled = |result| CallState::Settled { result, reached_agent: true };
        Self {
            state: watch::Sender::new(record.result.take().map_or(CallState::Unconfirmed, settled)),
            record,
            pid: OnceLock::new(),
            cancel_requested: watch::Sender::new(false),
            awaits_caller: AtomicBool::new(false),
            cached_excerpts: OnceLock::new(),
        }
    }

    pub fn id(&self) -> &str {
        &self.record.id
    }

    pub fn record(&self) -> CallRecord {
        let pid = self.pid.get().copied().or(self.record.pid);
        CallRecord { result: self.state.borrow().result().cloned(), pid, ..self.record.clone() }
    }

    pub fn has_result(&self) -> bool {
        self.state.borrow().result().is_some()
    }

    pub fn set_state(&self, state: CallState) {
        self.state.send_replace(state);
    }

    /// Waits until the call has a result, and returns its record.
    pub async fn ended(&self) -> CallRecord {
        let _ = self.state.subscribe().wait_for(|state| state.result().is_some()).await;
        self.record()
    }

    /// Waits until the call is acknowledged or settled. Returns false only if the call was refused or
    /// certainly never arrived. A call whose fate is unknown counts as received.
    pub async fn reached_agent(&self) -> bool {
        let mut state = self.state.subscribe();
        let certain = state.wait_for(|state| state.reached_agent().is_some()).await;
        certain.is_ok_and(|state| state.reached_agent() == Some(true))
    }
}

#[cfg(test)]
pub mod tests {
    use std::time::{Duration, SystemTime};

    use futures_util::FutureExt;

    use super::*;
    use crate::call_result;
    use sandboxd_model::{CallAdmission, RunId};

    pub fn unconfirmed_call() -> CallTracker {
        CallTracker::new(CallRecord {
            id: "call".into(),
            run_id: RunId::generate("test"),
            argv: vec!["true".into()],
            start_time: SystemTime::now(),
            timeout: None,
            kill_grace: Duration::ZERO,
            terminal: false,
            allow_setuid: false,
            pid: None,
            labels: Default::default(),
            result: None,
            admission: CallAdmission::default(),
        })
    }

    /// Returns whether `ended` is ready, and the answer of `reached_agent` if that is ready.
    fn observe(call: &CallTracker) -> (bool, Option<bool>) {
        (call.ended().now_or_never().is_some(), call.reached_agent().now_or_never())
    }

    #[test]
    fn a_repeat_can_attach_to_a_running_call_and_to_a_stored_one() {
        let call = unconfirmed_call();
        assert_eq!(observe(&call), (false, None));
        call.set_state(CallState::Acknowledged);
        assert_eq!(observe(&call), (false, Some(true)));
        let result = call_result::lost("a test", &call.record());
        call.set_state(CallState::Settled { result, reached_agent: true });
        assert_eq!(observe(&call), (true, Some(true)));
        assert_eq!(observe(&CallTracker::new(call.record())), (true, Some(true)));
    }

    #[test]
    fn a_repeat_of_a_refused_call_waits_until_its_key_is_free() {
        let (call, result) = (unconfirmed_call(), call_result::never_started());
        call.set_state(CallState::Ended(result.clone()));
        assert_eq!(observe(&call), (true, None));
        call.set_state(CallState::Settled { result, reached_agent: false });
        assert_eq!(observe(&call), (true, Some(false)));
    }
}
