//! Collects timing samples, and prints the rows of the benchmark's report.

use std::fmt;
use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Times(Vec<Duration>);

impl Times {
    pub fn push(&mut self, time: Duration) {
        self.0.push(time);
    }

    pub async fn time<T>(&mut self, work: impl Future<Output = T>) -> T {
        let started_at = Instant::now();
        let outcome = work.await;
        self.push(started_at.elapsed());
        outcome
    }

    /// Returns the median in milliseconds.
    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    /// Returns the 99th percentile in milliseconds. With fewer than 100 samples, that is the slowest sample.
    pub fn p99(&self) -> f64 {
        self.percentile(99)
    }

    fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort();
        sorted[(sorted.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3
    }
}

impl fmt::Display for Times {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "median {:8.2} ms, p99 {:8.2} ms, of {}", self.median(), self.p99(), self.0.len())
    }
}

pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

pub fn show(subject: &str, figure: impl fmt::Display) {
    println!("  {subject:52}{figure}");
}

/// Prints a value with its target, and whether the target was met.
pub fn show_target(what: &str, value: f64, target: Target) {
    let (direction, bound, is_met) = match target {
        Target::AtMost(bound) => ("most", bound, value <= bound),
        Target::AtLeast(bound) => ("least", bound, value >= bound),
    };
    println!(
        "= {what:52}{value:6.2}   target at {direction} {bound:.2}: {}",
        if is_met { "met" } else { "MISSED" }
    );
}

/// Runs a group of measurements, unless the command line selects other groups.
pub async fn group(name: &str, measure: impl Future<Output = ()>) {
    if !std::env::args().skip(1).filter(|word| !word.starts_with('-')).all(|word| name.contains(&word)) {
        return;
    }
    println!("{name}");
    let (stolen_before, all_before) = cpu_ticks();
    measure.await;
    let (stolen, all) = cpu_ticks();
    println!("  CPU steal meanwhile: {:.1}%\n", 100.0 * (stolen - stolen_before) / (all - all_before));
}

/// Returns the machine's stolen CPU ticks, which a hypervisor gave to other guests, and its total ticks.
fn cpu_ticks() -> (f64, f64) {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    let ticks: Vec<f64> =
        stat.split_whitespace().skip(1).take(8).map(|count| count.parse().unwrap()).collect();
    (ticks[7], ticks.iter().sum())
}
