//! Metrics and traces for an operator's monitoring tools.
//!
//! `counters` accumulates events since the daemon started, `gauges` reports the current state at each
//! Prometheus scrape, and `traces` exports OpenTelemetry spans. None of them includes a command's arguments,
//! its result or any other text from a Run.

pub mod counters;
pub mod gauges;
pub mod traces;
