//! Limits the daemon's time for scanning what a server sends unasked: its notifications, its requests and its
//! log. Answers need no such limit, because there is only one for each request of the client.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use sandboxd_model::lock;

/// In the long run, one session's scans take at most one part in this many of the time.
const TIME_DIVISOR: u32 = 10;
/// How much scanning a session can do at once before the limit applies.
const BURST: Duration = Duration::from_secs(1);

pub struct ScanLimit {
    /// The time at which the scans so far will be within the limit, without the burst.
    paid_until: Mutex<Instant>,
}

impl Default for ScanLimit {
    fn default() -> Self {
        Self { paid_until: Instant::now().into() }
    }
}

impl ScanLimit {
    /// Runs `scan`, and counts its time against the limit.
    pub fn measure<T>(&self, scan: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = scan();
        self.add(start, start.elapsed());
        result
    }

    /// Waits until more of the server's output may be read.
    pub async fn wait(&self) {
        let pause = self.pause_at(Instant::now());
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
    }

    fn add(&self, start: Instant, duration: Duration) {
        let mut paid_until = lock(&self.paid_until);
        *paid_until = start.max(*paid_until) + duration * TIME_DIVISOR;
    }

    fn pause_at(&self, now: Instant) -> Duration {
        lock(&self.paid_until).saturating_duration_since(now).saturating_sub(BURST * TIME_DIVISOR)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_one_burst_and_then_a_tenth_of_the_time_however_long_it_was_idle() {
        let (limit, scan) = (ScanLimit::default(), Duration::from_millis(10));
        let start = Instant::now() + Duration::from_secs(3600);
        let mut now = start;
        for count in 1..=1100 {
            limit.add(now, scan);
            now += scan;
            let pause = limit.pause_at(now);
            assert!(count > 100 || pause.is_zero());
            now += pause;
        }
        assert_eq!(now - start, Duration::from_secs(100));
    }
}
