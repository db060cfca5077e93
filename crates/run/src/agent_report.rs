//! Learns from the agent how a call ended, even if connections break or the daemon has restarted. `follow` turns
//! the [`Report`] into the call's result.

use std::time::Duration;

use async_trait::async_trait;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::{REMEMBERED_CALLS, agent};
use tokio::time::sleep;

use super::agent::Connection;
use super::call_state::{CallState, CallTracker};
use sandboxd_model::{Reason, Result};

/// The pause before a failed request to the agent is sent again.
pub const RETRY_DELAY: Duration = Duration::from_millis(200);

#[derive(Debug, PartialEq)]
pub enum Report {
    Ended(Box<agent::Ended>),
    /// The agent does not know the call, but the call may have run.
    Forgotten,
    /// The agent certainly never received the call.
    NeverStarted,
}

/// The questions that the daemon can ask about a call. `Run` implements this, and the tests script it.
#[async_trait]
pub trait CallQueries: Sync {
    /// Fails with `CallNotFound` if the agent does not know the call. The agent then never starts that call.
    async fn confirm(&self, call_id: &str) -> Result<()>;

    /// Waits on a new connection for the agent to report the call's ending.
    async fn wait(&self, call_id: &str) -> Result<Kind>;

    /// Returns how many of the Run's calls have ended since this call was stored, or `None` if that is unknown.
    async fn calls_ended_since(&self, call_id: &str) -> Option<usize>;
}

/// Waits for the call's ending, and marks the call as `Acknowledged` once the agent certainly has it.
/// `connection` is the connection on which the agent acknowledged the call, if it has done so.
///
/// Failures are retried without limit. They most likely mean that the Run is ending, and then `follow` drops
/// this future.
pub async fn wait_for_report(
    queries: &impl CallQueries,
    call: &CallTracker,
    mut connection: Option<Connection>,
) -> Report {
    while connection.is_none() {
        match queries.confirm(call.id()).await {
            Ok(()) => break,
            Err(error) if error.reason == Reason::CallNotFound => {
                // The agent remembers only its latest calls, so its answer proves nothing about an older call.
                return match queries.calls_ended_since(call.id()).await {
                    Some(count) if count < REMEMBERED_CALLS => Report::NeverStarted,
                    _ => Report::Forgotten,
                };
            }
            Err(_) => sleep(RETRY_DELAY).await,
        }
    }
    call.set_state(CallState::Acknowledged);
    tracing::debug!("the agent has the call");

    loop {
        let reply = match connection.take() {
            Some(mut connection) => connection.receive().await,
            None => queries.wait(call.id()).await,
        };
        match reply {
            Ok(Kind::Ended(ended)) => return Report::Ended(Box::new(ended)),
            Err(error) if error.reason == Reason::CallNotFound => return Report::Forgotten,
            _ => sleep(RETRY_DELAY).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::sync::Mutex;

    use futures_util::FutureExt;
    use sandboxd_proto::frame;
    use tokio::net::UnixStream;

    use super::*;
    use crate::call_state::tests::unconfirmed_call;
    use sandboxd_model::{Error, lock};

    const DONE: Kind = Kind::Done(agent::Empty {});

    /// An agent that gives these replies in order, whatever it is asked.
    struct Script {
        replies: Mutex<VecDeque<Result<Kind, Reason>>>,
        calls_ended: Option<usize>,
    }

    #[async_trait]
    impl CallQueries for Script {
        async fn confirm(&self, call_id: &str) -> Result<()> {
            self.wait(call_id).await.map(drop)
        }

        async fn wait(&self, _: &str) -> Result<Kind> {
            let reply = lock(&self.replies).pop_front().expect("the agent was asked too often");
            reply.map_err(|reason| Error::new(reason, "scripted"))
        }

        async fn calls_ended_since(&self, _: &str) -> Option<usize> {
            self.calls_ended
        }
    }

    /// Follows a call through the script. Returns the report, and whether the call became `Acknowledged`.
    async fn follow(
        replies: Vec<Result<Kind, Reason>>,
        calls_ended: Option<usize>,
        connection: Option<Connection>,
    ) -> (Report, bool) {
        let (script, call) =
            (Script { replies: Mutex::new(replies.into()), calls_ended }, unconfirmed_call());
        let report = wait_for_report(&script, &call, connection).await;
        assert!(lock(&script.replies).is_empty(), "some replies were not asked for");
        (report, call.reached_agent().now_or_never() == Some(true))
    }

    fn exit() -> agent::Ended {
        agent::Ended { exit_code: Some(3), ..Default::default() }
    }

    #[tokio::test]
    async fn the_ending_arrives_on_the_first_connection_or_on_a_new_one_if_that_breaks() {
        let ended = (Report::Ended(Box::new(exit())), true);
        let (stream, mut agent_side) = UnixStream::pair().unwrap();
        frame::write(&mut agent_side, &agent::Reply { kind: Some(Kind::Ended(exit())) }).await.unwrap();
        assert_eq!(follow(vec![], None, Some(Connection { stream, permit: None })).await, ended);

        let (stream, agent_side) = UnixStream::pair().unwrap();
        drop(agent_side);
        let broken = Some(Connection { stream, permit: None });
        assert_eq!(follow(vec![Ok(Kind::Ended(exit()))], None, broken).await, ended);
    }

    #[tokio::test]
    async fn no_other_failure_is_taken_for_an_answer() {
        let replies = vec![Err(Reason::Internal), Ok(DONE), Err(Reason::RunBusy), Ok(Kind::Ended(exit()))];
        assert_eq!(follow(replies, Some(0), None).await, (Report::Ended(Box::new(exit())), true));
    }

    #[tokio::test]
    async fn an_unknown_call_never_started_only_if_the_agent_cannot_have_forgotten_it() {
        for (calls_ended, report) in [
            (Some(REMEMBERED_CALLS - 1), Report::NeverStarted),
            (Some(REMEMBERED_CALLS), Report::Forgotten),
            (None, Report::Forgotten),
        ] {
            assert_eq!(follow(vec![Err(Reason::CallNotFound)], calls_ended, None).await, (report, false));
        }
        let confirmed = vec![Ok(DONE), Err(Reason::CallNotFound)];
        assert_eq!(follow(confirmed, Some(0), None).await, (Report::Forgotten, true));
    }
}
