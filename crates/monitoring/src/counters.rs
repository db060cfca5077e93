//! Prometheus counters and histograms of what has happened since the daemon started.
//!
//! The API, the gate and the warm pools update the global [`COUNTERS`], and `gauges` includes them in each
//! scrape. Every label has a bounded set of values, so a caller cannot create unlimited time series.

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;
use std::sync::{LazyLock, Mutex};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use sandboxd_model::{Reason, lock, variant_name};

/// The number of tenants that get a label value of their own.
const MAX_TENANTS: usize = 1000;
/// The label value shared by all tenants beyond `MAX_TENANTS`. It is not a valid tenant name.
const OTHER_TENANTS: &str = "(other)";

pub static COUNTERS: LazyLock<Counters> = LazyLock::new(Counters::new);

/// A family of metrics of type `M` that has exactly one label. `C` constructs a new metric.
type OneLabelFamily<M, C = fn() -> M> = Family<[(&'static str, String); 1], M, C>;

/// All of the daemon's counters. [`Counters::register`] gives the exported name and meaning of each.
pub struct Counters {
    requests: OneLabelFamily<Histogram>,
    refusals: OneLabelFamily<Counter>,
    commands: OneLabelFamily<Counter>,
    tool_calls: OneLabelFamily<Counter>,
    ended_runs: OneLabelFamily<Counter>,
    denials: OneLabelFamily<Counter>,
    pool_requests: Family<[(&'static str, String); 2], Counter>,
    pub connections: Counter,
    calls: OneLabelFamily<Counter>,
    cpu: OneLabelFamily<Counter<f64, AtomicU64>>,
    egress: OneLabelFamily<Counter>,
    /// The tenants that have a label value of their own.
    tenants: Mutex<HashSet<String>>,
}

/// Handles to one tenant's counters, so that a hot path does not have to look them up by label.
pub struct TenantCounters {
    pub calls: Counter,
    pub cpu_seconds: Counter<f64, AtomicU64>,
    pub egress_bytes: Counter,
}

/// Returns the counter with the given label value, and creates it at zero if it does not exist.
fn counter(family: &OneLabelFamily<Counter>, label: &'static str, value: &str) -> Counter {
    family.get_or_create(&[(label, value.into())]).clone()
}

impl Counters {
    fn new() -> Self {
        let counters = Self {
            requests: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.5, 13))),
            refusals: Family::default(),
            commands: Family::default(),
            tool_calls: Family::default(),
            ended_runs: Family::default(),
            denials: Family::default(),
            pool_requests: Family::default(),
            connections: Counter::default(),
            calls: Family::default(),
            cpu: Family::default(),
            egress: Family::default(),
            tenants: Mutex::default(),
        };
        // Create the series that alerts watch at zero. An alert on an increase would miss the first event of
        // a series that first appears with the value 1.
        counter(&counters.ended_runs, "cause", "lost");
        for reason in [
            Reason::Internal,
            Reason::HostFull,
            Reason::AuditUnavailable,
            Reason::StateDiskFull,
            Reason::BackendUnavailable,
        ] {
            counter(&counters.refusals, "reason", &variant_name(reason));
        }
        counters
    }

    /// Records a request's duration. `method` must be a real RPC's name, to keep the label's values bounded.
    pub fn record_request(&self, method: &str, seconds: f64) {
        self.requests.get_or_create(&[("method", method.into())]).observe(seconds);
    }

    pub fn record_refusal(&self, reason: &str) {
        counter(&self.refusals, "reason", reason).inc();
    }

    pub fn record_command(&self, ending: &str) {
        counter(&self.commands, "ending", ending).inc();
    }

    pub fn record_tool_call(&self, ending: &str) {
        counter(&self.tool_calls, "ending", ending).inc();
    }

    pub fn record_ended_run(&self, cause: &str) {
        counter(&self.ended_runs, "cause", cause).inc();
    }

    pub fn record_denial(&self, reason: &str) {
        counter(&self.denials, "reason", reason).inc();
    }

    /// Records whether a new Run got a pooled sandbox. `profile` must name a profile that has a pool, to keep
    /// the label's values bounded.
    pub fn record_pool_request(&self, profile: &str, outcome: &str) {
        self.pool_requests.get_or_create(&[("profile", profile.into()), ("outcome", outcome.into())]).inc();
    }

    pub fn for_tenant(&self, tenant: &str) -> TenantCounters {
        let label = self.tenant_label(tenant);
        TenantCounters {
            calls: counter(&self.calls, "tenant", label),
            cpu_seconds: self.cpu.get_or_create(&[("tenant", label.into())]).clone(),
            egress_bytes: counter(&self.egress, "tenant", label),
        }
    }

    /// Returns the label value for a tenant: its name for the first `MAX_TENANTS` tenants, and
    /// `OTHER_TENANTS` for the rest. The limit is needed because callers' tokens can name any number of
    /// tenants.
    ///
    /// Tenant names contain no character that would need escaping in a label.
    pub fn tenant_label<'a>(&self, tenant: &'a str) -> &'a str {
        let mut known = lock(&self.tenants);
        let has_own_label =
            known.contains(tenant) || (known.len() < MAX_TENANTS && known.insert(tenant.into()));
        if has_own_label { tenant } else { OTHER_TENANTS }
    }

    pub fn register(&self, registry: &mut Registry) {
        let help = "From a request's arrival to the start of its answer, which for Exec is the command's end";
        registry.register("request_duration_seconds", help, self.requests.clone());
        registry.register("refusals", "Requests that were answered with an error", self.refusals.clone());
        registry.register("commands", "Commands that have ended", self.commands.clone());
        registry.register("tool_calls", "MCP tool calls that have ended", self.tool_calls.clone());
        registry.register("runs_ended", "Runs that have ended", self.ended_runs.clone());
        registry.register(
            "egress_connections",
            "Connections that Runs were permitted",
            self.connections.clone(),
        );
        registry.register(
            "egress_denials",
            "Lookups, connections and requests that did not get through",
            self.denials.clone(),
        );
        registry.register(
            "pool_requests",
            "New Runs of a profile that has a pool",
            self.pool_requests.clone(),
        );
        registry.register("tenant_calls", "Commands and tool calls that have ended", self.calls.clone());
        registry.register("tenant_cpu_seconds", "CPU time of a tenant's Runs", self.cpu.clone());
        registry.register("tenant_egress_bytes", "Bytes to and from a tenant's Runs", self.egress.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenants_past_the_limit_share_a_label_and_the_others_keep_theirs() {
        let counters = Counters::new();
        for name in (0..MAX_TENANTS).map(|number| number.to_string()) {
            assert_eq!(counters.tenant_label(&name), name);
        }
        assert_eq!(["one more", "0"].map(|name| counters.tenant_label(name)), [OTHER_TENANTS, "0"]);
    }
}
