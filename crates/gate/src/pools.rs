//! Tells `run` which warm pools to keep. For each profile with `warm` set, the pool holds the sandbox that a
//! request would get if it named only that profile. `maintenance` runs the loop.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Gate;
use super::run_rules::{self, RunRequest};
use sandboxd_config::{Config, Profile};
use sandboxd_model::{Caller, ImageLease, Result, RunSpec};
use sandboxd_run::PoolPlan;

/// How often the plans are recomputed, and so how soon the pools reflect a reload, a drain, or an image name
/// that refers to a different image.
const INTERVAL: Duration = Duration::from_secs(1);

impl Gate {
    /// Periodically recomputes the plans of the pools. Never returns.
    pub(super) async fn update_pool_plans(&self) {
        let mut reported = BTreeSet::new();
        loop {
            let (config, mut plans, mut problems) = (self.config.get(), Vec::new(), BTreeSet::new());
            // The pools' images must not be evicted before their sandboxes are built.
            let mut image_leases = Vec::new();
            for (name, profile) in config.profiles.iter().filter(|(_, profile)| profile.warm > 0) {
                match self.default_spec(name, profile, &config).await {
                    Ok((spec, lease)) => {
                        plans.push(PoolPlan { spec, size: profile.warm });
                        image_leases.push(lease);
                    }
                    Err(error) => _ = problems.insert((name.clone(), error.to_string())),
                }
            }
            for (profile, problem) in problems.difference(&reported) {
                tracing::warn!(profile, "the profile has no pool for now: {problem}");
            }
            reported = problems;
            self.runs.set_pools(if self.drain.check().is_ok() { plans } else { Vec::new() });
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn default_spec(
        &self,
        name: &str,
        profile: &Profile,
        config: &Config,
    ) -> Result<(RunSpec, ImageLease)> {
        // Whether a caller may use the profile is checked when it asks for a Run.
        let (request, caller) = (RunRequest::default(), Caller::default());
        let mut spec =
            run_rules::validate_with_profile(request, &caller, (name.into(), profile), config, self.host)?;
        self.resolve_stored_image(&mut spec).await.map(|lease| (spec, lease))
    }
}
