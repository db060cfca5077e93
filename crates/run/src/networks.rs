//! Keeps track of which Runs are on each private network, gives them their addresses, and answers for their
//! names. The crate `sandboxd-net` carries the packets.
//!
//! A network exists only as long as it has a member. Each Run's record has its addresses, so a new daemon
//! rebuilds the networks by letting each adopted Run join again.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandboxd_egress::MemberNames;
use sandboxd_host::netns;
use sandboxd_model::{BackendKind, Error, HostName, Reason, Result, RunId, RunSpec, lock};
use sandboxd_net::{MemberKind, Router, Subnet};

use super::weak_map::WeakMap;

/// The networks of all owners, by owner and name.
#[derive(Default)]
pub struct Networks(Mutex<WeakMap<(String, String), Network>>);

struct Network {
    subnet: Subnet,
    /// It is made when the first member is connected.
    router: Mutex<Option<Router>>,
    members: Mutex<Members>,
}

#[derive(Default)]
struct Members {
    names: BTreeMap<Ipv4Addr, Vec<HostName>>,
    /// The address that was given out last. The search for a free one starts after it, so that a program which
    /// remembers the address of an ended Run is unlikely to reach another.
    latest: Option<Ipv4Addr>,
}

/// One Run's address on each of its networks. Dropping it takes the Run off them.
#[derive(Default)]
pub struct Memberships(Vec<(Arc<Network>, Ipv4Addr)>);

impl Networks {
    /// Puts a Run on the networks that `spec` names, and writes its addresses into `spec`. An adopted Run
    /// keeps the addresses that it has.
    pub fn join(&self, owner: &str, id: &RunId, spec: &mut RunSpec) -> Result<Memberships> {
        let own_names = [id.as_str(), &spec.name, &spec.system.hostname].map(HostName::from_ascii);
        let mut memberships = Memberships::default();
        for wanted in &mut spec.networks {
            let network = self.get_or_create(owner, &wanted.name, wanted.address.map(Subnet::of))?;
            let names = own_names.iter().flatten().chain(&wanted.aliases).cloned().collect();
            let address = network.add_member(wanted.address, names).ok_or_else(|| {
                let (name, max) = (&wanted.name, network.subnet.member_addresses().count());
                network_full(format!("the network {name} has {max} members, which is the limit"))
            })?;
            wanted.address = Some(address);
            memberships.0.push((network, address));
        }
        Ok(memberships)
    }

    fn get_or_create(&self, owner: &str, name: &str, subnet: Option<Subnet>) -> Result<Arc<Network>> {
        let (mut networks, key) = (lock(&self.0), (owner.to_owned(), name.to_owned()));
        if let Some(network) = networks.get(&key) {
            return Ok(network);
        }
        let owned = networks.iter().filter(|((other, _), _)| other == owner);
        let taken = Vec::from_iter(owned.map(|(_, network)| network.subnet));
        let subnet = subnet.or_else(|| Subnet::all().find(|subnet| !taken.contains(subnet)));
        let subnet = subnet
            .ok_or_else(|| network_full(format!("you have {} networks, which is the limit", taken.len())))?;
        Ok(networks.insert(key, Network { subnet, router: Mutex::default(), members: Mutex::default() }))
    }
}

impl Network {
    /// Adds a member at `address`, or else at a free address. Returns `None` if the network is full.
    fn add_member(&self, address: Option<Ipv4Addr>, names: Vec<HostName>) -> Option<Ipv4Addr> {
        let mut members = lock(&self.members);
        let mut free = self.subnet.member_addresses().filter(|address| !members.names.contains_key(address));
        let next = free.clone().find(|address| Some(*address) > members.latest).or_else(|| free.next());
        let address = address.or(next)?;
        members.names.insert(address, names);
        members.latest = Some(address);
        Some(address)
    }
}

impl Memberships {
    /// Links a sandbox to the routers of its networks. `process` is a pidfd in its network namespace.
    pub async fn connect(self: &Arc<Self>, process: OwnedFd, backend: BackendKind) -> anyhow::Result<()> {
        let kind = if backend == BackendKind::Jail { MemberKind::Jail } else { MemberKind::Vmm };
        let memberships = self.clone();
        let connect = move || {
            for (index, (network, address)) in memberships.0.iter().enumerate() {
                let mut router = lock(&network.router);
                let router = match &mut *router {
                    Some(router) => router,
                    empty => empty.insert(netns::within_new(|| Router::new(network.subnet))?),
                };
                netns::within(&process, || router.connect(kind, index, *address))?;
            }
            Ok(())
        };
        tokio::task::spawn_blocking(connect).await?
    }
}

impl MemberNames for Memberships {
    fn has_networks(&self) -> bool {
        !self.0.is_empty()
    }

    fn address_of(&self, name: &HostName) -> Option<Ipv4Addr> {
        self.0.iter().find_map(|(network, _)| {
            let members = lock(&network.members);
            members.names.iter().find(|(_, names)| names.contains(name)).map(|(address, _)| *address)
        })
    }
}

impl Drop for Memberships {
    fn drop(&mut self) {
        for (network, address) in &self.0 {
            lock(&network.members).names.remove(address);
        }
    }
}

fn network_full(problem: String) -> Error {
    Error::for_field(Reason::NetworkFull, "networks", format!("{problem}; try again when a Run has ended"))
        .retry_after(Duration::from_secs(1))
}
