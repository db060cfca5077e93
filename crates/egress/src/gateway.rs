//! The [`Gateway`], which holds one Run's egress state. The `run` crate creates one for each Run, and closes
//! it when the Run ends. `serve` starts the tasks that share this state.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::denials::{DenialLog, DenialWatch};
use super::meter::Meter;
use super::name_table::NameTable;
use super::pins::Constraints;
use super::query_pairs::QueryPairs;
use super::vault::{SecretPorts, Vault};
use super::{Egress, EgressAuditor, MemberNames, Refusal};
use sandboxd_model::{
    Denial, DenialReason, EgressRules, EgressUsage, Host, NamePin, Result, Rule, RunId, RunSpec, SecretValue,
};

/// How long open connections get to finish when the Run ends. A program may exit before everything that it
/// wrote has been forwarded.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Enforces one Run's egress rules, and carries the traffic that they permit.
pub struct Gateway {
    pub(super) id: RunId,
    pub(super) shared: Arc<Egress>,
    pub(super) rules: watch::Sender<EgressRules>,
    pub(super) names: NameTable,
    pub(super) members: Option<Weak<dyn MemberNames>>,
    pub(super) query_pairs: QueryPairs,
    /// Whether the Run's network has IPv6. It is set when the gateway gets its sockets.
    pub(super) has_ipv6: AtomicBool,
    pub(super) meter: Meter,
    pub(super) vault: Vault,
    pub(super) auditor: Arc<dyn EgressAuditor>,
    denials: DenialLog,
    closed: CancellationToken,
}

impl Gateway {
    pub fn new(
        shared: &Arc<Egress>,
        id: &RunId,
        spec: &RunSpec,
        values: BTreeMap<String, SecretValue>,
        auditor: Arc<dyn EgressAuditor>,
    ) -> Self {
        Self {
            id: id.clone(),
            shared: shared.clone(),
            rules: watch::Sender::new(spec.granted.egress.clone()),
            names: NameTable::default(),
            members: None,
            query_pairs: QueryPairs::default(),
            has_ipv6: AtomicBool::new(false),
            meter: Meter::new(&spec.granted.egress, auditor.clone()),
            vault: Vault::new(id, &spec.secrets, shared.config.clone(), values),
            auditor,
            denials: DenialLog::new(id),
            closed: CancellationToken::new(),
        }
    }

    /// Gives `names` the addresses that they had before. A Run that is restored from a snapshot needs this,
    /// because its processes may have cached those addresses.
    pub fn with_known_names(self, names: Vec<NamePin>) -> Self {
        Self { names: NameTable::from_pins(names), ..self }
    }

    /// Lets the Run look up the members of its networks, for as long as the caller keeps `members`.
    pub fn with_members(self, members: Arc<dyn MemberNames>) -> Self {
        Self { members: members.has_networks().then(|| Arc::downgrade(&members)), ..self }
    }

    pub fn known_names(&self) -> Vec<NamePin> {
        self.names.in_order()
    }

    /// Rebuilds the gateway of a Run that an earlier daemon created, from the store and the kernel keyring.
    pub async fn adopt(
        shared: &Arc<Egress>,
        id: &RunId,
        spec: &RunSpec,
        auditor: Arc<dyn EgressAuditor>,
    ) -> anyhow::Result<Self> {
        let mut gateway = Self::new(shared, id, spec, Vault::load_persisted(id, &spec.secrets), auditor);
        gateway.names = NameTable::from_pins(shared.store.egress_names(id).await?);
        gateway.meter.restore_transferred(shared.store.egress_bytes(id).await?);
        Ok(gateway)
    }

    /// Ends every connection, releases the network namespace, and erases the caller-supplied secrets.
    pub async fn close(&self) {
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, self.meter.wait_until_all_closed()).await;
        self.closed.cancel();
        self.vault.close();
    }

    /// Replaces the rules, and closes any open connection that the new rules do not permit.
    pub fn set_rules(&self, rules: EgressRules) {
        self.rules.send_replace(rules);
    }

    pub fn set_secret(&self, name: &str, value: SecretValue) -> Result<()> {
        self.vault.replace(name, value).inspect(|()| self.persist_secrets())
    }

    /// Stores the caller-supplied secrets in the kernel keyring, so that they survive a daemon restart. Call
    /// it only after the Run's record is stored, or a crash would leave keys that nothing removes.
    pub fn persist_secrets(&self) {
        if !self.shared.is_private_daemon {
            self.vault.persist();
        }
    }

    /// Returns a watch that collects each later denial until it is dropped.
    pub fn watch_denials(&self) -> DenialWatch {
        self.denials.watch()
    }

    pub fn denials_since(&self, start: Instant) -> Vec<Denial> {
        self.denials.since(start)
    }

    pub fn usage(&self) -> EgressUsage {
        let (connections, transferred) = (self.meter.connections(), self.meter.transferred());
        EgressUsage { connections, transferred, denials: self.denials.latest() }
    }

    /// Records a denial. Call it before the Run can see the failure, so that the call's result includes it.
    pub(super) fn deny(&self, host: &Host, port: Option<u16>, refusal: Refusal) {
        let denial = refusal.into_denial(host, port);
        self.denials.record(&denial);
        self.auditor.record_denial(&denial);
    }

    /// Spawns a task that is canceled when the gateway closes.
    pub(super) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(work));
    }
}

impl Refusal {
    pub(super) fn into_denial(self, host: &Host, port: Option<u16>) -> Denial {
        let Self { reason, why, unlisted_name, .. } = self;
        let lacks_rule = reason == DenialReason::NotAllowed || unlisted_name.is_some();
        let host = unlisted_name.unwrap_or(host.clone());
        let missing_rule = Rule::for_destination(&host, port).filter(|_| lacks_rule);
        Denial { host, port, reason, why, missing_rule, count: 1 }
    }
}

impl Constraints for Gateway {
    fn has_ipv6(&self) -> bool {
        self.has_ipv6.load(Ordering::Relaxed)
    }

    fn secret_ports(&self, host: &Host) -> SecretPorts {
        self.vault.secret_ports(host)
    }

    fn has_rule_for(&self, address: IpAddr) -> bool {
        let host = Host::Address(address);
        self.rules.borrow().allow.iter().any(|rule| !rule.is_broad() && rule.matches_host(&host))
    }
}
