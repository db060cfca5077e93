//! The signals that ask the CLI to stop.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// How long a request gets to finish after a signal, so that what it made can be removed.
const WIND_DOWN: Duration = Duration::from_secs(3);

/// While one lives, these signals are noted and do not end the process.
pub struct Interrupts {
    signals: Vec<(i32, Signal)>,
    last: Option<i32>,
}

impl Interrupts {
    pub fn catch() -> io::Result<Self> {
        let numbers =
            [libc::SIGINT, libc::SIGTERM].into_iter().chain((!is_under_nohup()).then_some(libc::SIGHUP));
        let signals = numbers.map(|number| Ok((number, signal(SignalKind::from_raw(number))?)));
        Ok(Self { signals: signals.collect::<io::Result<_>>()?, last: None })
    }

    pub fn last(&self) -> Option<i32> {
        self.last
    }

    pub async fn next(&mut self) -> i32 {
        let (_, index, _) =
            select_all(self.signals.iter_mut().map(|(_, signal)| Box::pin(signal.recv()))).await;
        *self.last.insert(self.signals[index].0)
    }

    /// Waits for a request, but only briefly once a signal has come.
    pub async fn bound<T>(&mut self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let mut request = std::pin::pin!(request);
        if self.last.is_none() {
            tokio::select! {
                biased;
                _ = self.next() => {}
                outcome = &mut request => return outcome,
            }
        }
        tokio::time::timeout(WIND_DOWN, request).await.ok().context("stopped waiting for the daemon")?
    }
}

fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & 1 << (libc::SIGHUP - 1) != 0)
}
