//! Stores shell sessions: the working directory and the exported variables that one call passes on to the
//! next call with the same session name.
//!
//! No shell stays alive between calls, so that each call can have its own cgroup, timeout and result.
//! Instead, `recorder` makes a `sh -c` script report its state as it exits, and `command` applies that state
//! to the next call.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

pub const MAX_SESSIONS: usize = 256;

pub type Environment = BTreeMap<Vec<u8>, Vec<u8>>;

/// The session's name and the user's uid. The uid is included so that one user's exported variables cannot
/// affect another user's calls.
pub type SessionKey = (String, u32);

/// The saved state of a session. A field is `None` if no script has reported it.
#[derive(Clone, Default, Debug, PartialEq)]
pub struct State {
    pub directory: Option<Vec<u8>>,
    pub env: Option<Environment>,
    /// Set if a script has run since this state was saved, but did not report its own. The session's next
    /// call then fails to start, with an error that says so.
    pub is_outdated: bool,
}

/// What a script reported about its final state.
#[derive(Debug, PartialEq)]
pub enum Report {
    /// The shell exited before the script's first command, as it does on a syntax error.
    NothingRan,
    /// The script ran, and its final state is not known.
    Missing,
    Complete(State),
}

#[derive(Default)]
pub struct Sessions(RefCell<HashMap<SessionKey, State>>);

impl Sessions {
    /// Returns a session's state, creating the session if it is new. Returns `None` if it is new and the Run
    /// already has [`MAX_SESSIONS`]. This clears the stored `is_outdated` flag, so that only one call fails.
    pub fn open(&self, key: &SessionKey) -> Option<State> {
        let mut sessions = self.0.borrow_mut();
        (sessions.len() < MAX_SESSIONS || sessions.contains_key(key)).then(|| {
            let state = sessions.entry(key.clone()).or_default();
            State { is_outdated: std::mem::take(&mut state.is_outdated), ..state.clone() }
        })
    }

    pub fn save(&self, key: SessionKey, report: Report) {
        let mut sessions = self.0.borrow_mut();
        let state = sessions.entry(key).or_default();
        match report {
            Report::NothingRan => {}
            Report::Missing => state.is_outdated = true,
            Report::Complete(reported) => *state = reported,
        }
    }

    pub fn forget_directory(&self, key: SessionKey) {
        self.0.borrow_mut().entry(key).and_modify(|state| state.directory = None);
    }
}
