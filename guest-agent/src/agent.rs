//! The [`Agent`]: what calls and file operations need in order to start a process in the Run, and the Run's
//! deadline. `server` creates it, and passes it to `calls` and `files`.

use std::cell::Cell;
use std::io;
use std::time::Duration;

use sandboxd_proto::agent::{Failure, FailureCode, Settings};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::failure::failure;
use crate::process::{CallCgroup, Spawner};
use crate::quotas::Quotas;
use crate::setid::LandlockedCalls;
use crate::users::{self, User};

/// The state that all of the agent's tasks share.
pub struct Agent {
    pub spawner: Spawner,
    pub quotas: Quotas,
    pub landlocked_calls: LandlockedCalls,
    allow_root: Cell<bool>,
    deadline: watch::Sender<Instant>,
}

impl Agent {
    /// `start_time` is the instant from which the Run's TTL is counted.
    pub fn new(spawner: Spawner, settings: &Settings, start_time: std::time::Instant) -> Self {
        Self {
            spawner,
            quotas: Quotas::default(),
            landlocked_calls: LandlockedCalls::default(),
            allow_root: Cell::new(settings.allow_root),
            deadline: watch::Sender::new((start_time + Duration::from_millis(settings.ttl_millis)).into()),
        }
    }

    /// Applies the settings of the Run that a microVM's guest has just been assigned to.
    pub fn apply_settings(&self, settings: &Settings) {
        self.allow_root.set(settings.allow_root);
        self.deadline.send_replace(Instant::now() + Duration::from_millis(settings.ttl_millis));
    }

    /// Returns an empty cgroup for a call or a file helper. If the cgroup was used before, its earlier
    /// processes are gone, so this also clears what was recorded about them.
    pub fn acquire_cgroup(&self, call_id: &str) -> io::Result<CallCgroup> {
        self.spawner.cgroups.acquire(call_id).inspect(|cgroup| {
            self.quotas.release(cgroup.number);
            self.landlocked_calls.release(cgroup.number);
        })
    }

    /// Looks up the user that a request names, and refuses root if the Run's profile forbids it.
    pub fn resolve_user(&self, wanted: &str) -> Result<User, Failure> {
        let user = users::look_up(wanted).map_err(|message| failure(FailureCode::UnknownUser, message))?;
        if user.uid == 0 && !self.allow_root.get() {
            let message = "the Run's profile forbids root with `allow_root = false`";
            return Err(failure(FailureCode::RootForbidden, message));
        }
        Ok(user)
    }

    pub fn allows_root(&self) -> bool {
        self.allow_root.get()
    }

    pub fn has_expired(&self) -> bool {
        *self.deadline.borrow() <= Instant::now()
    }

    /// Completes at the Run's deadline, even if the deadline is moved while this waits.
    pub async fn expired(&self) {
        let mut deadline = self.deadline.subscribe();
        loop {
            let current = *deadline.borrow_and_update();
            tokio::select! {
                biased;
                _ = deadline.changed() => {}
                () = sleep_until(current) => return,
            }
        }
    }

    pub fn set_ttl(&self, ttl: Duration) -> Result<(), Failure> {
        if self.has_expired() {
            return Err(failure(FailureCode::RunExpired, "the Run has passed its deadline"));
        }
        self.deadline.send_replace(Instant::now() + ttl);
        Ok(())
    }
}
