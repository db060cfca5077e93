//! Keeps a tenant's own images and build steps within its `limits.image_size`.
//!
//! A tenant uses the layers of its names and steps, except those that a shared image has too.

use std::cmp::Reverse;
use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::Library;
use super::sweep::{Inventory, Tally};
use super::trees::Tree;
use sandboxd_model::units::{KIB, format_size};
use sandboxd_model::{Error, Reason, lock};

/// What each name and step counts for at least, so that a tenant cannot have any number of them.
const ENTRY_BYTES: u64 = 64 * KIB;

impl Library {
    /// Evicts the least recently used steps of `tenant` until its images and steps, together with `tree`,
    /// take at most `max` bytes. Fails if that is not possible.
    pub fn make_room_for_tenant(&self, tenant: &str, tree: &Tree, max: u64) -> Result<()> {
        let entry_bytes = ENTRY_BYTES.max(serde_json::to_vec(tree)?.len() as u64);
        if let Some(usage) = lock(&self.usage_by_tenant).get_mut(tenant) {
            usage.add(self, &tree.layers);
            usage.bytes += entry_bytes;
            if usage.bytes <= max {
                return Ok(());
            }
        }
        let measure = |inventory: &mut Inventory| {
            let shared = inventory.links.iter().filter(|link| link.tenant.is_none());
            let layers = shared.flat_map(|link| inventory.layers(link.tree)).copied().collect();
            let mut usage = Tally { layers, bytes: entry_bytes };
            usage.add(self, &tree.layers);
            self.fit_tenant(inventory, tenant, usage, max)
        };
        let (usage, _) = self.sweep(measure)?;
        lock(&self.usage_by_tenant).insert(tenant.into(), usage);
        Ok(())
    }

    /// Adds the tenant's names and as many of its steps as fit to `usage`, and removes its other steps.
    fn fit_tenant(
        &self,
        inventory: &mut Inventory,
        tenant: &str,
        mut usage: Tally,
        max: u64,
    ) -> Result<Tally> {
        let add = |usage: &mut Tally, id| {
            usage.add(self, inventory.layers(id));
            usage.bytes += ENTRY_BYTES.max(inventory.trees.get(&id).map_or(0, |tree| tree.record_bytes));
        };
        let steps = inventory.steps.iter().filter(|(_, step)| step.belongs_to(tenant));
        let (busy, mut idle): (Vec<_>, Vec<_>) = steps.partition(|(_, step)| inventory.is_in_use(step.tree));
        let links = inventory.links.iter().filter(|link| link.tenant.as_deref() == Some(tenant));
        links
            .map(|link| link.tree)
            .chain(busy.iter().map(|(_, step)| step.tree))
            .for_each(|id| add(&mut usage, id));
        ensure!(usage.bytes <= max, over_limit(max));

        idle.sort_by_key(|(_, step)| Reverse(inventory.trees[&step.tree].last_use));
        let too_old = idle.iter().skip_while(|(_, step)| {
            add(&mut usage, step.tree);
            usage.bytes <= max
        });
        // The first step that does not fit stays in `usage`, which is only an upper bound.
        let too_old: HashSet<_> = too_old.map(|(key, _)| **key).collect();
        if !too_old.is_empty() {
            let steps = inventory.remove_steps(|key, _| too_old.contains(key))?;
            tracing::info!(tenant, steps, "evicted, to stay within the tenant's limit");
        }
        Ok(usage)
    }
}

fn over_limit(max: u64) -> Error {
    let problem = format!(
        "the tenant's images would exceed its image_size limit, which is {}; remove some",
        format_size(max)
    );
    Error::new(Reason::QuotaExceeded, problem).with("limit", "image_size")
}
