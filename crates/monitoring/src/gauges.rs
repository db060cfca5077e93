//! Prometheus gauges of the daemon's current state, and the text of a scrape's response.
//!
//! For each scrape, the `run` layer fills in a new [`Gauges`], which is then rendered with the counters.

use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use super::counters::COUNTERS;
use sandboxd_model::{BackendKind, variant_name};

type Labels = Vec<(&'static str, String)>;

/// The gauge values for one scrape. [`Gauges::render`] gives the exported name and meaning of each.
#[derive(Default)]
pub struct Gauges {
    runs: Family<Labels, Gauge>,
    memory: Family<Labels, Gauge>,
    pool_ready: Family<Labels, Gauge>,
    pool_size: Family<Labels, Gauge>,
    capacity: Family<Labels, Gauge<f64, AtomicU64>>,
    pub state_disk_free_bytes: Gauge,
    pub draining: Gauge,
}

impl Gauges {
    /// Counts one live Run, and adds its memory to its tenant's total.
    pub fn add_run(&self, tenant: &str, backend: BackendKind, memory_bytes: u64) {
        let tenant = ("tenant", COUNTERS.tenant_label(tenant).to_owned());
        self.runs.get_or_create(&vec![tenant.clone(), ("backend", variant_name(backend))]).inc();
        self.memory.get_or_create(&vec![tenant]).inc_by(memory_bytes as i64);
    }

    /// Records how many pooled sandboxes of a profile are `ready`, and the pool's configured `size`.
    pub fn add_pool(&self, profile: &str, ready: usize, size: usize) {
        let labels = vec![("profile", profile.to_owned())];
        self.pool_ready.get_or_create(&labels).set(ready as i64);
        self.pool_size.get_or_create(&labels).set(size as i64);
    }

    pub fn set_capacity_used(&self, resource: &str, ratio: f64) {
        self.capacity.get_or_create(&vec![("resource", resource.into())]).set(ratio);
    }

    /// Renders these gauges and the global counters in the OpenMetrics text format.
    pub fn render(self) -> Result<String, std::fmt::Error> {
        let mut registry = Registry::with_prefix("sandboxd");
        registry.register(
            "build",
            "The daemon's version",
            Info::new([("version", env!("CARGO_PKG_VERSION"))]),
        );
        registry.register("draining", "Whether new Runs are refused", self.draining);
        registry.register("runs", "Live Runs", self.runs);
        registry.register("tenant_memory_bytes", "The host's memory that a tenant's Runs take", self.memory);
        registry.register("pool_ready", "Sandboxes that wait in a profile's pool", self.pool_ready);
        registry.register("pool_size", "How many the profile asks for", self.pool_size);
        registry.register("capacity_used_ratio", "How much of [capacity] is promised to Runs", self.capacity);
        registry.register(
            "state_disk_free_bytes",
            "Free space on the state directory's disk",
            self.state_disk_free_bytes,
        );
        COUNTERS.register(&mut registry);
        let mut text = String::new();
        encode(&mut text, &registry).map(|()| text)
    }
}
