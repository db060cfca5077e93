//! The addresses that stand for names in one Run. None is ever given to a second name, so a connection's address
//! tells its name.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sandboxd_net::FIRST_NAME;
use tokio::sync::Semaphore;

use super::outside::Route;
use super::{Gateway, Refusal};
use crate::model::{DenialReason, Host, HostName, lock};

const MAX_NAMES: usize = 10_000;
/// Each holds a thread for as long as the host's resolver takes.
const MAX_LOOKUPS: usize = 8;
/// How long connections go where the Run's last lookup of their name found.
const FRESH: Duration = Duration::from_secs(10);
const MAX_ROUTES: usize = 64;

pub struct Names {
    table: Mutex<Table>,
    /// Held while a name is added, so that the store and the table agree.
    turn: tokio::sync::Mutex<()>,
    lookups: Arc<Semaphore>,
}

#[derive(Default)]
struct Table {
    in_order: Vec<HostName>,
    places: HashMap<HostName, usize>,
    routes: HashMap<HostName, (Instant, Route)>,
}

impl Default for Names {
    fn default() -> Self {
        Self::known(Vec::new())
    }
}

impl Names {
    pub fn known(in_order: Vec<HostName>) -> Self {
        let table =
            Table { places: in_order.iter().cloned().zip(0..).collect(), in_order, ..Table::default() };
        Self {
            table: Mutex::new(table),
            turn: Default::default(),
            lookups: Semaphore::new(MAX_LOOKUPS).into(),
        }
    }

    pub fn in_order(&self) -> Vec<HostName> {
        lock(&self.table).in_order.clone()
    }

    pub fn name_at(&self, address: Ipv4Addr) -> Option<HostName> {
        let place = address.to_bits().checked_sub(FIRST_NAME.to_bits())?;
        lock(&self.table).in_order.get(place as usize).cloned()
    }

    fn address_of(&self, name: &HostName) -> Option<Ipv4Addr> {
        lock(&self.table).places.get(name).map(|place| address_at(*place))
    }
}

fn address_at(place: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(FIRST_NAME.to_bits() + place as u32)
}

impl Gateway {
    /// It is stored before the Run learns it, so it holds through a restart.
    pub(super) async fn address_for(&self, name: &HostName) -> Result<Ipv4Addr, Refusal> {
        let _turn = self.names.turn.lock().await;
        if let Some(address) = self.names.address_of(name) {
            return Ok(address);
        }
        let place = lock(&self.names.table).in_order.len();
        if place == MAX_NAMES {
            return Err(Refusal::new(
                DenialReason::Limit,
                format!("the Run has looked up {MAX_NAMES} names already"),
            ));
        }
        self.shared.store.put_egress_name(&self.id, place, name).await.map_err(|error| {
            tracing::error!(run = %self.id, "cannot store a name: {error:#}");
            Refusal::passing("the daemon could not store its address")
        })?;
        let mut table = lock(&self.names.table);
        table.in_order.push(name.clone());
        table.places.insert(name.clone(), place);
        Ok(address_at(place))
    }

    pub(super) async fn resolve(&self, name: &HostName) -> Result<Route, Refusal> {
        let turn = self.names.lookups.clone().acquire_owned().await;
        // It may have been removed during that wait.
        if !self.rules.borrow().names(&Host::Name(name.clone())) {
            return Err(Refusal::not_allowed());
        }
        let route = self.shared.outside.resolve(name, turn).await;
        let mut table = lock(&self.names.table);
        table.routes.retain(|known, (time, _)| known != name && time.elapsed() < FRESH);
        if let Ok(route) = &route
            && table.routes.len() < MAX_ROUTES
        {
            table.routes.insert(name.clone(), (Instant::now(), route.clone()));
        }
        route
    }

    pub(super) async fn route_to(&self, name: &HostName) -> Result<Route, Refusal> {
        let known = lock(&self.names.table).routes.get(name).cloned();
        match known.filter(|(time, _)| time.elapsed() < FRESH) {
            Some((_, route)) => Ok(route),
            None => self.resolve(name).await,
        }
    }
}
