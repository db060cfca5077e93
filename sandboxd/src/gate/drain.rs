//! Whether this host takes new Runs. A file in the state directory carries that through a restart.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::sync::{RwLock, watch};

use super::{Gate, Visit, require_admin};
use crate::host::ignore_missing;
use crate::model::limits::Bounds;
use crate::model::units::format_duration;
use crate::model::{Error, Reason, Result, lock};

const RETRY_HINT: Duration = Duration::from_secs(5);
const NOTICE: Bounds<Duration> =
    Bounds { min: Duration::ZERO, max: Duration::from_secs(60), show: format_duration };

pub struct Drain {
    marker: Mutex<PathBuf>,
    /// While it is on: from when new Runs are refused.
    refuses_from: watch::Sender<Option<Instant>>,
    /// Shared by the Runs that are being built.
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

    pub fn check(&self) -> Result<()> {
        let problem = "this host is draining, and takes no new Run; try another, or later";
        match self.refuses_from.borrow().is_some_and(|time| time <= Instant::now()) {
            true => Err(Error::new(Reason::Draining, problem).retry_after(RETRY_HINT)),
            false => Ok(()),
        }
    }

    /// For the building of a Run. It checks again, because a pull may have taken long.
    pub async fn unless_on<T>(&self, build: impl Future<Output = Result<T>>) -> Result<T> {
        self.check()?;
        let _building = self.building.read().await;
        self.check()?;
        build.await
    }

    /// It blocks, but holds up no reader meanwhile.
    fn set(&self, wanted: Option<Instant>) -> anyhow::Result<()> {
        let marker = lock(&self.marker);
        match wanted {
            Some(_) => File::create(&*marker).map(drop),
            None => ignore_missing(fs::remove_file(&*marker)),
        }
        .with_context(|| format!("change {}", marker.display()))?;
        // A second notice must not let Runs in again.
        self.refuses_from
            .send_modify(|from| *from = wanted.map(|time| from.map_or(time, |from| from.min(time))));
        Ok(())
    }
}

impl Gate {
    /// Returns once no Run is half-built, so that an empty listing from then on means an empty host.
    pub async fn set_draining(&self, visit: &Visit, is_on: bool, notice: Duration) -> Result<()> {
        require_admin(visit, "this changes the daemon for every caller")?;
        NOTICE.check(notice).map_err(|problem| Error::invalid("notice", problem))?;
        visit.mark_admitted();
        tokio::task::block_in_place(|| self.drain.set(is_on.then(|| Instant::now() + notice)))?;
        self.audit.report(visit.entry("succeeded").with("draining", is_on)).await;
        tracing::info!(caller = visit.name, "{}", if is_on { "draining" } else { "no longer draining" });
        if is_on {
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
