//! Catches the signals that ask the CLI to stop (SIGINT, SIGTERM and SIGHUP), so that a command can cancel
//! its call or destroy its Run before it exits.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// How long a request may continue after a signal, so that the CLI learns what it created and can remove it.
const GRACE_PERIOD: Duration = Duration::from_secs(3);

/// Records the stop signals, which do not end the process once they are being caught.
pub struct Interrupts {
    /// Each signal's number, and the stream that receives it.
    signals: Vec<(i32, Signal)>,
    last_signal: Option<i32>,
}

impl Interrupts {
    /// Starts catching the signals. SIGHUP is left alone if the process was started with it ignored, as by
    /// `nohup`.
    pub fn catch() -> io::Result<Self> {
        let numbers =
            [libc::SIGINT, libc::SIGTERM].into_iter().chain((!is_under_nohup()).then_some(libc::SIGHUP));
        let signals = numbers.map(|number| Ok((number, signal(SignalKind::from_raw(number))?)));
        Ok(Self { signals: signals.collect::<io::Result<_>>()?, last_signal: None })
    }

    /// Returns the number of the most recently received signal, if any.
    pub fn last_signal(&self) -> Option<i32> {
        self.last_signal
    }

    /// Waits for the next signal, and returns its number.
    pub async fn next(&mut self) -> i32 {
        let (_, index, _) =
            select_all(self.signals.iter_mut().map(|(_, signal)| Box::pin(signal.recv()))).await;
        *self.last_signal.insert(self.signals[index].0)
    }

    /// Awaits `request`. Once a signal has been received, the request gets only `GRACE_PERIOD` to finish.
    pub async fn wait_for<T>(&mut self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let mut request = std::pin::pin!(request);
        if self.last_signal.is_none() {
            tokio::select! {
                biased;
                _ = self.next() => {}
                outcome = &mut request => return outcome,
            }
        }
        tokio::time::timeout(GRACE_PERIOD, request).await.ok().context("stopped waiting for the daemon")?
    }
}

fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & 1 << (libc::SIGHUP - 1) != 0)
}
