//! Decides whether a Run is consuming a filesystem's reserve: the bytes or inodes that must stay free. The
//! watchdog in the parent module supplies the measurements.
//!
//! Other processes write to the same filesystem, and the kernel does not account for usage by mount. So a
//! loss of free space is charged to the Run only up to the amount for which there is evidence:
//!
//! - Once free space is below the reserve, a loss is charged up to the growth of the files that the Run
//!   wrote.
//! - Once free space is below half of the reserve, a loss is also charged up to what the Run could have
//!   written during its CPU time in the kernel. This covers what fanotify cannot observe, such as writes
//!   through a memory mapping and new folders.

use std::time::{Duration, Instant};

use sandboxd_proto::mount_reserve_floor;

/// The period over which a loss and its evidence are compared. They cannot be measured at the same instant.
const WINDOW: Duration = Duration::from_millis(100);

/// The reserve of one resource, either bytes or inodes, on one filesystem.
pub struct Reserve {
    size: u64,
    /// The free amount at the last measurement.
    free: u64,
    /// The most that the Run can consume for each second of CPU time in the kernel.
    max_rate: f64,
    window_start: Instant,
    by_growth: Charge,
    by_kernel_time: Charge,
}

/// How much of the free space below one threshold the Run is held to have consumed.
#[derive(Default)]
struct Charge {
    /// The charge from all earlier windows.
    earlier_windows: i64,
    /// The loss of free space in the current window. It is negative if space was freed.
    loss: i64,
    /// The most that the Run can have consumed in the current window.
    evidence: i64,
}

impl Reserve {
    /// Creates a reserve of `wanted`, reduced to a quarter of `free` if that is less, so that a small or
    /// nearly full filesystem can still be used. The reserve also has a minimum, because otherwise each new
    /// Run could take most of what the previous one had to leave free.
    pub fn new(wanted: u64, free: u64, total: u64, max_rate: f64) -> Self {
        Self {
            size: wanted.min(free / 4).max(mount_reserve_floor(wanted, total)).max(2),
            free,
            max_rate,
            window_start: Instant::now(),
            by_growth: Charge::default(),
            by_kernel_time: Charge::default(),
        }
    }

    /// Records a new measurement of `free`, with the Run's file growth and kernel time since the previous
    /// one. Returns whether the Run must be ended.
    pub fn update(&mut self, free: u64, growth: u64, kernel_time: Duration, now: Instant) -> bool {
        let before = std::mem::replace(&mut self.free, free);
        let loss_below = |level: u64| before.min(level) as i64 - free.min(level) as i64;
        self.by_growth.add(loss_below(self.size), growth);
        self.by_kernel_time
            .add(loss_below(self.size / 2), (kernel_time.as_secs_f64() * self.max_rate) as u64);
        let charged = self.by_growth.total().max(self.by_kernel_time.total());
        if now.duration_since(self.window_start) >= WINDOW {
            self.window_start = now;
            for charge in [&mut self.by_growth, &mut self.by_kernel_time] {
                *charge = Charge { earlier_windows: charge.total(), ..Charge::default() };
            }
        }
        // A sixteenth of the reserve is tolerated, so that a Run can still make small writes to a filesystem
        // that others have filled.
        charged > (self.size / 16) as i64
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns a time within which the Run, on one CPU, can consume at most a quarter of what is free.
    pub fn safe_interval(&self) -> Duration {
        Duration::from_secs_f64(self.free as f64 / 4.0 / self.max_rate)
    }
}

impl Charge {
    fn add(&mut self, loss: i64, evidence: u64) {
        self.loss += loss;
        self.evidence = self.evidence.saturating_add_unsigned(evidence);
    }

    fn total(&self) -> i64 {
        (self.earlier_windows + self.loss.min(self.evidence)).max(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step is (free, growth, milliseconds in the kernel), and falls in its own window. The reserve is
    /// 1,600.
    fn ends_the_run(steps: &[(u64, u64, u64)]) -> bool {
        let mut reserve = Reserve::new(1600, 10_000, 20_000, 1e6);
        let start = Instant::now();
        steps.iter().zip(1..).any(|(&(free, growth, millis), number)| {
            reserve.update(free, growth, Duration::from_millis(millis), start + WINDOW * number)
        })
    }

    #[test]
    fn a_run_may_use_all_but_the_reserve() {
        assert!(!ends_the_run(&[(1500, 8500, 100)]));
        assert!(ends_the_run(&[(1499, 8501, 100)]));
    }

    #[test]
    fn small_writes_add_up_unless_the_space_is_freed_again() {
        assert!(ends_the_run(&[(1540, 9000, 0), (1480, 60, 0)]));
        assert!(!ends_the_run(&[(1540, 9000, 0), (1600, 0, 0), (1540, 60, 0)]));
    }

    #[test]
    fn what_others_write_is_not_charged() {
        assert!(!ends_the_run(&[(900, 10, 100), (0, 0, 0), (0, 10, 100)]));
    }

    #[test]
    fn writes_that_cannot_be_observed_are_charged_in_the_last_half() {
        assert!(!ends_the_run(&[(800, 0, 100)]));
        assert!(ends_the_run(&[(699, 0, 100)]));
    }
}
