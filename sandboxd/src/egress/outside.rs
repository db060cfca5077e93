//! The daemon's own way out: the host's resolver, the check of each address, and the connection to it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use dns_lookup::{AddrInfoHints, LookupErrorKind};
use futures_util::stream::{FuturesUnordered, StreamExt};
use ipnet::IpNet;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::{Refusal, proxy};
use crate::config::{Live, Proxy};
use crate::model::address::{is_public, unwrapped};
use crate::model::{DenialReason, Host, HostName};

/// For all Runs together. The store needs threads from the same pool.
const MAX_LOOKUPS: usize = 128;
const MAX_ADDRESSES: usize = 16;
/// There the host's resolver may never answer for outside names, and a Run's gives up after 5 s.
const LOOKUP_BEHIND_PROXY: Duration = Duration::from_secs(2);
const DIAL_PATIENCE: Duration = Duration::from_secs(30);
/// Before the next address is tried too, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);

pub struct Outside {
    config: Live,
    lookups: Arc<Semaphore>,
}

/// Addresses that have been checked. There may be none if only the proxy can resolve the name.
#[derive(Clone)]
pub struct Route(Vec<IpAddr>);

impl Outside {
    pub fn new(config: Live) -> Self {
        Self { config, lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)) }
    }

    /// `turn` is the Run's own.
    pub async fn resolve(&self, name: &HostName, turn: impl Send + 'static) -> Result<Route, Refusal> {
        let (own_name, is_proxied) = (name.clone(), self.proxy_for(&Host::Name(name.clone())).is_some());
        let ask = async {
            let turns = (turn, self.lookups.clone().acquire_owned().await);
            // The thread holds the turns, because it cannot be stopped.
            tokio::task::spawn_blocking(move || (ask_resolver(&own_name), turns).0).await.ok()
        };
        let found =
            if is_proxied { timeout(LOOKUP_BEHIND_PROXY, ask).await.ok().flatten() } else { ask.await };
        let found = match found.unwrap_or_else(|| Err(no_answer())) {
            Err(_) if is_proxied => return Ok(Route(Vec::new())),
            found => found?,
        };
        let (granted, refused): (Vec<_>, Vec<_>) =
            found.into_iter().partition(|address| self.is_granted(*address));
        // A proxy picks for itself, so then all must be sound. The caller is not told what a name resolves to.
        if granted.is_empty() || (is_proxied && !refused.is_empty()) {
            let why = "it resolves to an address that is not public, or is the host's own, and that egress.internal_networks does not grant";
            return Err(Refusal::new(DenialReason::InternalAddress, why));
        }
        Ok(Route(granted))
    }

    /// For an address that a rule permits. If it is not public, that rule names its range on purpose.
    pub fn route_to(&self, address: IpAddr) -> Result<Route, Refusal> {
        let why = "it is the host's own address, and egress.internal_networks does not grant it";
        match !is_public(address) || self.is_granted(address) {
            true => Ok(Route(vec![address])),
            false => Err(Refusal::new(DenialReason::InternalAddress, why)),
        }
    }

    pub async fn dial(&self, host: &Host, port: u16, route: Route) -> Result<TcpStream, Refusal> {
        match self.proxy_for(host) {
            Some(proxy) => in_time("the upstream proxy failed", proxy::connect(&proxy, host, port)).await,
            None => in_time("the daemon could not connect to it", race(route.0, port)).await,
        }
    }

    pub async fn dial_loopback(&self, port: u16) -> Result<TcpStream, Refusal> {
        let addresses = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        in_time("the daemon could not connect to it", race(addresses, port)).await
    }

    fn proxy_for(&self, host: &Host) -> Option<Proxy> {
        let config = &self.config.get().egress;
        config.proxy.clone().filter(|_| !config.no_proxy.iter().any(|rule| rule.names(host)))
    }

    fn is_granted(&self, address: IpAddr) -> bool {
        is_granted(address, &self.config.get().egress.internal_networks, sandboxd_net::is_own_address)
    }
}

fn is_granted(
    address: IpAddr,
    internal_networks: &[IpNet],
    is_own: impl Fn(IpAddr) -> io::Result<bool>,
) -> bool {
    let address = unwrapped(address);
    internal_networks.iter().any(|range| range.contains(&address))
        || (is_public(address) && is_own(address).is_ok_and(|is_own| !is_own))
}

/// By the C library, so that the hosts file, nsswitch.conf and resolv.conf all count.
fn ask_resolver(name: &HostName) -> Result<Vec<IpAddr>, Refusal> {
    let hints = AddrInfoHints { socktype: libc::SOCK_STREAM, ..AddrInfoHints::default() };
    match dns_lookup::getaddrinfo(Some(name.as_str()), None, Some(hints)) {
        Ok(found) => Ok(found.flatten().map(|entry| entry.sockaddr.ip()).take(MAX_ADDRESSES).collect()),
        Err(error) if matches!(error.kind(), LookupErrorKind::NoName | LookupErrorKind::NoData) => {
            Err(Refusal::new(DenialReason::Unreachable, "the host's resolver knows no such name"))
        }
        Err(_) => Err(no_answer()),
    }
}

fn no_answer() -> Refusal {
    Refusal::passing("the host's resolver did not answer")
}

async fn in_time(
    failure: &str,
    connect: impl Future<Output = io::Result<TcpStream>>,
) -> Result<TcpStream, Refusal> {
    let connected = timeout(DIAL_PATIENCE, connect).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
    connected.map_err(|error| Refusal::new(DenialReason::Unreachable, format!("{failure}: {error}")))
}

/// Takes the first that answers.
async fn race(addresses: Vec<IpAddr>, port: u16) -> io::Result<TcpStream> {
    let (mut waiting, mut attempts, mut first_error) = (addresses.into_iter(), FuturesUnordered::new(), None);
    loop {
        attempts.extend(waiting.next().map(|address| TcpStream::connect((address.to_canonical(), port))));
        tokio::select! {
            attempt = attempts.next() => match attempt {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(error)) => _ = first_error.get_or_insert(error),
                None => return Err(first_error.unwrap_or(io::ErrorKind::NotFound.into())),
            },
            () = sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_public_address_is_granted_unless_it_is_or_may_be_the_hosts_own() {
        let (public, mapped) = ("11.0.0.1".parse().unwrap(), "::ffff:11.0.0.1".parse().unwrap());
        assert!(is_granted(public, &[], |_| Ok(false)));
        assert!(!is_granted(mapped, &[], |address| Ok(address == public)));
        assert!(!is_granted(public, &[], |_| Err(io::ErrorKind::Other.into())));
        assert!(is_granted(mapped, &[public.into()], |_| Ok(true)));
    }
}
