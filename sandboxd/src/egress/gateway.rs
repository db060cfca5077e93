//! One Run's way out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::broker::Vault;
use super::denials::{DenialLog, DenialWatch};
use super::handshake::Handshakes;
use super::meter::Meter;
use super::names::Names;
use super::{Egress, Refusal, Witness, connection, lookup};
use crate::host::sockets::Sockets;
use crate::model::{
    Denial, DenialReason, EgressRules, EgressUsage, Host, HostName, Result, Rule, RunId, RunSpec, SecretValue,
};

/// A crash of the daemon forgets what a Run has transferred in this time.
const SAVE_PAUSE: Duration = Duration::from_secs(1);

/// A program may have exited before all that it wrote was passed on.
const DRAIN: Duration = Duration::from_secs(1);

pub struct Gateway {
    pub(super) id: RunId,
    pub(super) shared: Arc<Egress>,
    pub(super) rules: watch::Sender<EgressRules>,
    pub(super) names: Names,
    pub(super) meter: Meter,
    pub(super) vault: Vault,
    pub(super) witness: Arc<dyn Witness>,
    denials: DenialLog,
    closed: CancellationToken,
}

impl Gateway {
    pub fn new(
        shared: &Arc<Egress>,
        id: &RunId,
        spec: &RunSpec,
        values: BTreeMap<String, SecretValue>,
        witness: Arc<dyn Witness>,
    ) -> Self {
        Self {
            id: id.clone(),
            shared: shared.clone(),
            rules: watch::Sender::new(spec.granted.egress.clone()),
            names: Names::default(),
            meter: Meter::new(&spec.granted.egress, witness.clone()),
            vault: Vault::new(id, &spec.secrets, shared.config.clone(), values),
            witness,
            denials: DenialLog::new(id),
            closed: CancellationToken::new(),
        }
    }

    /// For a copy of a Run, whose processes may remember the addresses that these names had.
    pub fn knowing(self, names: Vec<HostName>) -> Self {
        Self { names: Names::known(names), ..self }
    }

    pub fn known_names(&self) -> Vec<HostName> {
        self.names.in_order()
    }

    /// As an earlier daemon left it.
    pub async fn adopt(
        shared: &Arc<Egress>,
        id: &RunId,
        spec: &RunSpec,
        witness: Arc<dyn Witness>,
    ) -> anyhow::Result<Self> {
        let mut gateway = Self::new(shared, id, spec, Vault::recall(id, &spec.secrets), witness);
        gateway.names = Names::known(shared.store.egress_names(id).await?);
        gateway.meter.resume_at(shared.store.egress_bytes(id).await?);
        Ok(gateway)
    }

    pub fn serve(self: &Arc<Self>, Sockets { dns, listeners, syns }: Sockets) {
        self.spawn(lookup::serve_datagrams(self.clone(), dns));
        let (handshakes, gateway) = (Handshakes::new(syns), self.clone());
        listeners.into_iter().for_each(|listener| self.spawn(handshakes.clone().accept_clients(listener)));
        self.spawn(handshakes.receive_syns(move |handshake| connection::begin(&gateway, handshake)));
        self.spawn(self.clone().keep_count_saved());
    }

    /// Ends every connection, and lets go of the namespace and of the caller's secrets.
    pub async fn close(&self) {
        let _ = tokio::time::timeout(DRAIN, self.meter.all_closed()).await;
        self.closed.cancel();
        self.vault.close();
    }

    /// Connections that they no longer permit carry nothing more.
    pub fn set_rules(&self, rules: EgressRules) {
        self.rules.send_replace(rules);
    }

    pub fn set_secret(&self, name: &str, value: SecretValue) -> Result<()> {
        self.vault.replace(name, value).inspect(|()| self.keep_secrets())
    }

    /// Has the caller's secrets outlive this process. Only for a Run that is on record, so that none is orphaned.
    pub fn keep_secrets(&self) {
        if !self.shared.tethered {
            self.vault.keep();
        }
    }

    /// Collects denials from now on, for as long as it is held.
    pub fn watch_denials(&self) -> DenialWatch {
        self.denials.watch()
    }

    pub fn usage(&self) -> EgressUsage {
        let (connections, transferred) = (self.meter.connections(), self.meter.transferred());
        EgressUsage { connections, transferred, denials: self.denials.latest() }
    }

    /// Must come before the Run can notice, so that the result of its call has it.
    pub(super) fn deny(
        &self,
        host: &Host,
        port: Option<u16>,
        Refusal { reason, why, unlisted_name, .. }: Refusal,
    ) {
        let lacks_rule = reason == DenialReason::NotAllowed || unlisted_name.is_some();
        let host = unlisted_name.unwrap_or(host.clone());
        let missing_rule = Rule::for_destination(&host, port).filter(|_| lacks_rule);
        let denial = Denial { host, port, reason, why, missing_rule, count: 1 };
        self.denials.record(&denial);
        self.witness.denied(&denial);
    }

    pub(super) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(work));
    }

    async fn keep_count_saved(self: Arc<Self>) {
        loop {
            self.meter.changed().await;
            if let Err(error) = self.shared.store.set_egress_bytes(&self.id, self.meter.transferred()).await {
                tracing::warn!(run = %self.id, "cannot store what it has transferred: {error:#}");
            }
            tokio::time::sleep(SAVE_PAUSE).await;
        }
    }
}
