//! What has happened since the daemon started. No caller can make a label take more than a bounded set of values.

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;
use std::sync::{LazyLock, Mutex};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::model::{Reason, lock, name_of};

const MAX_TENANTS: usize = 1000;
/// No tenant can have this name.
const OTHER_TENANTS: &str = "(other)";

pub static COUNTS: LazyLock<Counts> = LazyLock::new(Counts::new);

type ByOne<M, C = fn() -> M> = Family<[(&'static str, String); 1], M, C>;

pub struct Counts {
    requests: ByOne<Histogram>,
    refusals: ByOne<Counter>,
    commands: ByOne<Counter>,
    tool_calls: ByOne<Counter>,
    ended_runs: ByOne<Counter>,
    denials: ByOne<Counter>,
    pool_requests: Family<[(&'static str, String); 2], Counter>,
    pub connections: Counter,
    calls: ByOne<Counter>,
    cpu: ByOne<Counter<f64, AtomicU64>>,
    egress: ByOne<Counter>,
    tenants: Mutex<HashSet<String>>,
}

/// One tenant's, so that a hot path need not look them up.
pub struct Usage {
    pub calls: Counter,
    pub cpu_seconds: Counter<f64, AtomicU64>,
    pub egress_bytes: Counter,
}

fn counter(family: &ByOne<Counter>, label: &'static str, value: &str) -> Counter {
    family.get_or_create(&[(label, value.into())]).clone()
}

impl Counts {
    fn new() -> Self {
        let counts = Self {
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
        // An alert on an increase would miss the first of a series that did not begin at zero.
        counter(&counts.ended_runs, "cause", "lost");
        for reason in [
            Reason::Internal,
            Reason::HostFull,
            Reason::AuditUnavailable,
            Reason::StateDiskFull,
            Reason::BackendUnavailable,
        ] {
            counter(&counts.refusals, "reason", &name_of(reason));
        }
        counts
    }

    /// `method` must be one that exists.
    pub fn request(&self, method: &str, seconds: f64) {
        self.requests.get_or_create(&[("method", method.into())]).observe(seconds);
    }

    pub fn refusal(&self, reason: &str) {
        counter(&self.refusals, "reason", reason).inc();
    }

    pub fn command(&self, ending: &str) {
        counter(&self.commands, "ending", ending).inc();
    }

    pub fn tool_call(&self, ending: &str) {
        counter(&self.tool_calls, "ending", ending).inc();
    }

    pub fn ended_run(&self, cause: &str) {
        counter(&self.ended_runs, "cause", cause).inc();
    }

    pub fn denial(&self, reason: &str) {
        counter(&self.denials, "reason", reason).inc();
    }

    /// `profile` must be one that has a pool.
    pub fn pool_request(&self, profile: &str, outcome: &str) {
        self.pool_requests.get_or_create(&[("profile", profile.into()), ("outcome", outcome.into())]).inc();
    }

    pub fn usage_of(&self, tenant: &str) -> Usage {
        let label = self.label_for(tenant);
        Usage {
            calls: counter(&self.calls, "tenant", label),
            cpu_seconds: self.cpu.get_or_create(&[("tenant", label.into())]).clone(),
            egress_bytes: counter(&self.egress, "tenant", label),
        }
    }

    /// Tokens can name any number of tenants. No tenant's name has a character that a label would have to escape.
    pub fn label_for<'a>(&self, tenant: &'a str) -> &'a str {
        let mut known = lock(&self.tenants);
        let has_own = known.contains(tenant) || (known.len() < MAX_TENANTS && known.insert(tenant.into()));
        if has_own { tenant } else { OTHER_TENANTS }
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
        let counts = Counts::new();
        for name in (0..MAX_TENANTS).map(|number| number.to_string()) {
            assert_eq!(counts.label_for(&name), name);
        }
        assert_eq!(["one more", "0"].map(|name| counts.label_for(name)), [OTHER_TENANTS, "0"]);
    }
}
