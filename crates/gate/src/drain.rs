//! Draining, in which the host refuses new Runs while the existing Runs continue. The handlers that create
//! Runs and start MCP servers check it. A marker file in the state directory preserves it across a restart.
//!
//! ```text
//! serving ─drain─▶ notice period (reported as draining, still accepts Runs) ─▶ refusing new Runs
//!    ▲                                  │                                              │
//!    └─────────────── undo ─────────────┴──────────────────────────────────────────────┘
//! ```

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::sync::{RwLock, watch};

use super::{Gate, RequestContext, require_admin};
use sandboxd_host::ignore_missing;
use sandboxd_model::limits::Bounds;
use sandboxd_model::units::format_duration;
use sandboxd_model::{Error, Reason, Result, lock};

const RETRY_HINT: Duration = Duration::from_secs(5);
const NOTICE_BOUNDS: Bounds<Duration> =
    Bounds { min: Duration::ZERO, max: Duration::from_secs(60), show: format_duration };

/// Whether the host is draining.
pub struct Drain {
    marker: Mutex<PathBuf>,
    /// The time from which new Runs are refused, or `None` if the host is not draining.
    refuses_from: watch::Sender<Option<Instant>>,
    /// Each Run that is being built holds this for reading, so a drain can wait for them by write-locking it.
    building: RwLock<()>,
}

impl Drain {
    pub fn open(state_dir: &Path) -> anyhow::Result<Self> {
        let marker = state_dir.join("draining");
        let refuses_from = marker.try_exists()?.then(Instant::now);
        if refuses_from.is_some() {
            tracing::warn!("draining; `sandboxd drain --undo` takes new Runs again");
        }
        Ok(Self {
            marker: marker.into(),
            refuses_from: watch::Sender::new(refuses_from),
            building: RwLock::default(),
        })
    }

    /// Fails if the host refuses new Runs.
    pub fn check(&self) -> Result<()> {
        let problem = "this host is draining, and takes no new Run; try another, or later";
        match self.refuses_from.borrow().is_some_and(|time| time <= Instant::now()) {
            true => Err(Error::new(Reason::Draining, problem).retry_after(RETRY_HINT)),
            false => Ok(()),
        }
    }

    /// Runs `build`, which builds a Run, unless the host refuses new Runs. The check at the start of the
    /// request may be out of date, because pulling an image can take a long time.
    pub async fn unless_draining<T>(&self, build: impl Future<Output = Result<T>>) -> Result<T> {
        self.check()?;
        let _building = self.building.read().await;
        self.check()?;
        build.await
    }

    /// Starts draining and refuses new Runs from the time `wanted`, or stops draining if `wanted` is `None`.
    /// This blocks on the disk, but does not delay [`Drain::check`] meanwhile.
    fn set(&self, wanted: Option<Instant>) -> anyhow::Result<()> {
        let marker = lock(&self.marker);
        match wanted {
            Some(_) => File::create(&*marker).map(drop),
            None => ignore_missing(fs::remove_file(&*marker)),
        }
        .with_context(|| format!("change {}", marker.display()))?;
        // The earlier time is kept, so that a second drain request cannot make the host accept Runs again.
        self.refuses_from
            .send_modify(|from| *from = wanted.map(|time| from.map_or(time, |from| from.min(time))));
        Ok(())
    }
}

impl Gate {
    /// Starts or stops draining. When it starts draining, it returns only after `notice` has passed and no
    /// Run is still being built. From then on, an empty list of Runs means that the host is empty.
    pub async fn set_draining(
        &self,
        context: &RequestContext,
        is_draining: bool,
        notice: Duration,
    ) -> Result<()> {
        require_admin(context, "this changes the daemon for every caller")?;
        NOTICE_BOUNDS.check(notice).map_err(|problem| Error::invalid("notice", problem))?;
        context.stop_auditing_refusals();
        tokio::task::block_in_place(|| self.drain.set(is_draining.then(|| Instant::now() + notice)))?;
        self.audit.enqueue_and_flush(context.audit_entry("succeeded").with("draining", is_draining)).await;
        tracing::info!(
            caller = context.name,
            "{}",
            if is_draining { "draining" } else { "no longer draining" }
        );
        if is_draining {
            tokio::time::sleep(notice).await;
            drop(self.drain.building.write().await);
            self.runs.empty_pools().await;
        }
        Ok(())
    }

    pub fn is_draining(&self) -> bool {
        self.drain.refuses_from.borrow().is_some()
    }

    pub fn watch_draining(&self) -> watch::Receiver<Option<Instant>> {
        self.drain.refuses_from.subscribe()
    }
}
