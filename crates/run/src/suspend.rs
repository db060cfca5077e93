//! Suspends a paused microVM whenever the daemon does not need its agent. Pausing freezes only the workload
//! inside the guest. The guest is not trusted to stay frozen, so the host also freezes the whole VMM. For a
//! jail, suspending does nothing.

use std::sync::{Arc, Mutex};

use sandboxd_backend::Sandbox;
use sandboxd_model::{RunRecord, lock};

/// Keeps a sandbox suspended while its Run is paused and no [`AwakeGuard`] exists.
pub struct Suspender {
    sandbox: Arc<dyn Sandbox>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_paused: bool,
    awake_guards: usize,
    /// Whether the sandbox is suspended. This can be unknown at first, because an earlier daemon may have
    /// left the sandbox in either state.
    is_suspended: Option<bool>,
}

/// The agent keeps running for as long as this guard exists.
pub struct AwakeGuard(Arc<Suspender>);

impl Suspender {
    pub fn new(sandbox: Arc<dyn Sandbox>, record: &RunRecord) -> Arc<Self> {
        let is_suspended = (!record.is_paused && !record.is_frozen_by_daemon).then_some(false);
        Arc::new(Self { sandbox, state: State { is_suspended, ..Default::default() }.into() })
    }

    pub fn keep_awake(self: &Arc<Self>) -> AwakeGuard {
        self.change(|state| state.awake_guards += 1);
        AwakeGuard(self.clone())
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.change(|state| state.is_paused = is_paused);
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        let should_suspend = state.is_paused && state.awake_guards == 0;
        if state.is_suspended != Some(should_suspend) {
            // This fails only if the sandbox no longer exists.
            state.is_suspended = self.sandbox.set_vmm_frozen(should_suspend).ok().map(|()| should_suspend);
        }
    }
}

impl Drop for AwakeGuard {
    fn drop(&mut self) {
        self.0.change(|state| state.awake_guards -= 1);
    }
}
