//! One TCP connection of a Run's, from the check of its destination to its end.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};

use futures_util::future::{Either, select};
use sandboxd_net::{DNS_PORT, GATEWAY, HOST};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::handshake::Handshake;
use super::wire::screen::{Screen, Verdict};
use super::{Gateway, Passage, Refusal, Stop, broker, lookup, relay};
use crate::model::{DenialReason, EgressRules, Host, lock};

#[derive(Clone)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Outside,
    HostPort,
    NameServer,
}

impl Destination {
    fn at(address: SocketAddr, gateway: &Gateway) -> Self {
        let (host, kind) = match address.ip() {
            IpAddr::V4(GATEWAY) if address.port() == DNS_PORT => {
                (Host::Address(address.ip()), Kind::NameServer)
            }
            IpAddr::V4(HOST) => (Host::Address(Ipv4Addr::LOCALHOST.into()), Kind::HostPort),
            IpAddr::V4(v4) => {
                (gateway.names.name_at(v4).map_or(Host::Address(v4.into()), Host::Name), Kind::Outside)
            }
            v6 => (Host::Address(v6), Kind::Outside),
        };
        Self { host, port: address.port(), kind }
    }

    fn is_permitted_by(&self, rules: &EgressRules) -> bool {
        match self.kind {
            Kind::Outside => rules.permits(&self.host, self.port),
            Kind::HostPort => rules.host_ports.contains(&self.port),
            Kind::NameServer => true,
        }
    }
}

/// Refuses a new connection at once, or serves it in a task of its own.
pub fn begin(gateway: &Arc<Gateway>, handshake: Handshake) {
    let to = Destination::at(handshake.server_address(), gateway);
    let is_permitted = to.is_permitted_by(&gateway.rules.borrow());
    let slot = match if is_permitted { gateway.meter.admit_connection() } else { Err(Refusal::not_allowed()) }
    {
        Ok(slot) => slot,
        Err(refusal) => {
            gateway.deny(&to.host, Some(to.port), refusal);
            return handshake.refuse();
        }
    };
    let connection = Connection { gateway: gateway.clone(), to, claimed: Mutex::default() };
    gateway.spawn(async move {
        connection.serve(handshake).await;
        drop(slot);
    });
}

struct Connection {
    gateway: Arc<Gateway>,
    to: Destination,
    /// The name that its client last asked the server for.
    claimed: Mutex<Option<Host>>,
}

/// The start of a TLS connection that the broker is to take over.
struct Handover {
    received: Vec<u8>,
    protocols: Vec<Vec<u8>>,
}

impl Connection {
    async fn serve(&self, handshake: Handshake) {
        let server = match self.to.kind {
            Kind::NameServer => None,
            _ => match self.while_permitted(pin!(self.dial())).await {
                None => return handshake.refuse(),
                server => server,
            },
        };
        let Some(client) = handshake.accept().await else { return };
        self.while_permitted(pin!(self.carry(&mut Some(client), server))).await;
    }

    /// Runs `work` until it ends or its destination is revoked, and records any denial. `work` is only borrowed, so
    /// that its sockets stay open until then.
    async fn while_permitted<T>(&self, work: Pin<&mut impl Future<Output = Result<T, Stop>>>) -> Option<T> {
        let mut rules = self.gateway.rules.subscribe();
        let is_revoked = |rules: &EgressRules| {
            !self.to.is_permitted_by(rules)
                || lock(&self.claimed).as_ref().is_some_and(|name| !rules.names(name))
        };
        let outcome = tokio::select! {
            biased;
            () = async { drop(rules.wait_for(is_revoked).await) } => {
                Err(Refusal::new(DenialReason::NotAllowed, "it was taken off the Run's allowlist").into())
            }
            outcome = work => outcome,
        };
        if let Err(Stop::Denied(refusal)) = &outcome {
            self.gateway.deny(&self.to.host, Some(self.to.port), refusal.clone());
        }
        outcome.ok()
    }

    /// Leaves the client open wherever it can, so that a denial is on record before the Run sees the reset. With no
    /// server, the daemon answers as the Run's name server.
    async fn carry(&self, client: &mut Option<TcpStream>, server: Option<TcpStream>) -> Result<(), Stop> {
        let Some(server) = server else {
            return lookup::serve_stream(&self.gateway, client.take().ok_or(Stop::Broken)?).await;
        };
        let Some(handover) = self.relay(client.as_ref().ok_or(Stop::Broken)?, &server).await? else {
            return Ok(());
        };
        let upstream = broker::greet(&self.gateway, &self.to, server, handover.protocols).await?;
        upstream.serve(client.take().ok_or(Stop::Broken)?, handover.received).await
    }

    async fn relay(&self, client: &TcpStream, server: &TcpStream) -> Result<Option<Handover>, Stop> {
        match select(pin!(self.inbound(client, server)), pin!(self.outbound(client, server))).await {
            Either::Left((Ok(()), outbound)) => outbound.await,
            Either::Left((Err(stop), _)) => Err(stop),
            Either::Right((Ok(None) | Err(Stop::Unheard), inbound)) => tokio::select! {
                outcome = inbound => outcome.map(|()| None),
                _ = client.ready(Interest::ERROR) => Err(Stop::Broken),
            },
            Either::Right((outcome, _)) => outcome,
        }
    }

    async fn inbound(&self, client: &TcpStream, server: &TcpStream) -> Result<(), Stop> {
        relay::pass(server, client, u64::MAX, &self.gateway.meter).await?;
        Ok(relay::finish(client).await?)
    }

    async fn outbound(&self, client: &TcpStream, server: &TcpStream) -> Result<Option<Handover>, Stop> {
        let meter = &self.gateway.meter;
        let mut screen =
            if self.to.kind == Kind::Outside { Screen::new(self.to.port) } else { Screen::open() };
        // The first `sent` of the pending bytes have gone already.
        let (mut pending, mut sent, mut is_first) = (Vec::new(), 0, true);
        loop {
            let count = match screen.judge(&pending) {
                Verdict::Wait => None,
                Verdict::Harmless => {
                    relay::send(&pending[sent..], server, meter).await?;
                    (sent, is_first) = (pending.len(), false);
                    None
                }
                Verdict::Pass { count, names } => {
                    names.into_iter().try_for_each(|name| self.claim(name)).map(|()| Some(count))?
                }
                Verdict::Tls { name, protocols } => {
                    name.map(|name| self.claim(name)).transpose()?;
                    if is_first && broker::wants(&self.gateway, &self.to, &protocols) {
                        return Ok(Some(Handover { received: pending, protocols }));
                    }
                    Some(u64::MAX)
                }
                Verdict::Malformed(why) => return Err(Refusal::new(DenialReason::Malformed, why).into()),
            };
            let goes_on = if let Some(count) = count {
                let held = count.min(pending.len() as u64) as usize;
                relay::send(&pending[sent..held], server, meter).await?;
                pending.drain(..held);
                (sent, is_first) = (0, false);
                if count == u64::MAX {
                    pending = Vec::new();
                }
                relay::pass(client, server, count - held as u64, meter).await?
            } else {
                relay::receive(client, &mut pending).await?
            };
            if !goes_on {
                return relay::finish(server).await.map(|()| None).map_err(|_| Stop::Unheard);
            }
        }
    }

    /// One address may serve many names, so the one that is asked for must be allowed too.
    fn claim(&self, name: Host) -> Result<(), Refusal> {
        if name.is_same_as(&self.to.host) {
            return Ok(());
        }
        let rules = self.gateway.rules.borrow();
        if !rules.names(&name) {
            let why = format!(
                "a connection to {} asked for it, and it is not on the Run's allowlist",
                self.to.host
            );
            return Err(Refusal {
                unlisted_name: Some(name),
                ..Refusal::new(DenialReason::NameMismatch, why)
            });
        }
        *lock(&self.claimed) = Some(name);
        Ok(())
    }

    async fn dial(&self) -> Result<TcpStream, Stop> {
        let (outside, Destination { host, port, kind }) = (&self.gateway.shared.outside, &self.to);
        self.gateway
            .witness
            .permit(Passage::Connection(host.with_port(*port)))
            .await
            .map_err(Refusal::from)?;
        let stream = match host {
            _ if *kind == Kind::HostPort => outside.dial_loopback(*port).await?,
            Host::Name(name) => outside.dial(host, *port, self.gateway.route_to(name).await?).await?,
            Host::Address(address) => outside.dial(host, *port, outside.route_to(*address)?).await?,
        };
        relay::prepare(&stream)?;
        Ok(stream)
    }
}
