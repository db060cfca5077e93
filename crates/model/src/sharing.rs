//! The types that describe what Runs of one owner share: private networks and volumes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{HostName, Mount, RunSpec, SecretScope};

/// A Run's place on a private network.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NetworkMembership {
    pub name: String,
    pub aliases: Vec<HostName>,
    /// It is absent until the Run has joined the network.
    pub address: Option<Ipv4Addr>,
}

/// A volume, and where it appears in one Run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeMount {
    pub name: String,
    pub target: PathBuf,
    pub read_only: bool,
    /// The volume's size in bytes. A request may leave it out, and then gets the size of the existing volume,
    /// or else the Run's disk cap.
    pub size: Option<u64>,
    /// The name of the volume's folder in the state directory. It is empty until the Run has the volume.
    pub id: String,
}

/// What a group of Runs can reach outside. Runs that share a network or a volume can relay for each other, so
/// the policy is shown what they have together.
#[derive(Debug, Default, PartialEq)]
pub struct CombinedAccess {
    pub allow: BTreeSet<String>,
    pub host_ports: BTreeSet<u16>,
    pub secrets: BTreeSet<String>,
    /// Where the secrets that the caller supplied may be sent, by name.
    pub own_secrets: BTreeMap<String, SecretScope>,
    pub mounts: Vec<Mount>,
}

impl CombinedAccess {
    pub fn of<'a>(runs: impl IntoIterator<Item = &'a RunSpec>) -> Self {
        let (mut access, mut mounts) = (Self::default(), BTreeMap::new());
        for spec in runs {
            access.allow.extend(spec.granted.egress.allow.iter().map(ToString::to_string));
            access.host_ports.extend(&spec.granted.egress.host_ports);
            for mount in &spec.granted.mounts {
                mounts.insert((&mount.source, &mount.target, mount.writable, mount.allow_commits), mount);
            }
            for secret in &spec.secrets {
                access.secrets.insert(secret.name.clone());
                if secret.is_caller_supplied {
                    let scope = access.own_secrets.entry(secret.name.clone());
                    widen(scope.or_insert_with(|| secret.scope.clone()), &secret.scope);
                }
            }
        }
        Self { mounts: mounts.into_values().cloned().collect(), ..access }
    }
}

/// Makes `scope` cover every request that `other` covers.
fn widen(scope: &mut SecretScope, other: &SecretScope) {
    add_missing(&mut scope.hosts, &other.hosts);
    add_missing(&mut scope.headers, &other.headers);
    // An empty list of methods or of paths allows all of them.
    for (list, other) in [(&mut scope.methods, &other.methods), (&mut scope.paths, &other.paths)] {
        if list.is_empty() || other.is_empty() { list.clear() } else { add_missing(list, other) }
    }
}

fn add_missing<T: Clone + ToString>(list: &mut Vec<T>, items: &[T]) {
    let known = BTreeSet::from_iter(list.iter().map(T::to_string));
    list.extend(items.iter().filter(|item| !known.contains(&item.to_string())).cloned());
}

impl RunSpec {
    /// Returns the Run's address on each of its networks.
    pub fn network_addresses(&self) -> Vec<Ipv4Addr> {
        self.networks.iter().filter_map(|network| network.address).collect()
    }

    /// Returns whether the Run has a network or a volume, through which it may reach other Runs.
    pub fn has_shared_resources(&self) -> bool {
        !self.networks.is_empty() || !self.volumes.is_empty()
    }

    /// Returns whether two Runs of one owner have a network or a volume in common.
    pub fn shares_with(&self, other: &Self) -> bool {
        self.networks.iter().any(|ours| other.networks.iter().any(|theirs| ours.name == theirs.name))
            || self.volumes.iter().any(|ours| other.volumes.iter().any(|theirs| ours.name == theirs.name))
    }

    pub fn volume_size(&self, volume: &VolumeMount) -> u64 {
        volume.size.unwrap_or(self.granted.caps.disk)
    }
}
