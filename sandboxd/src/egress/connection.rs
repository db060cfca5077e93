//! One TCP connection of a Run's, from the check of its destination to its end.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{Either, select};
use sandboxd_net::{DNS_PORT, GATEWAY, HOST};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::{Notify, OnceCell};
use tokio::time::timeout;

use super::wire::screen::{Screen, Verdict};
use super::{Gateway, Passage, Refusal, Stop, broker, lookup, relay};
use crate::model::{DenialReason, EgressRules, Host, WEB_PORTS, lock};

/// How long a client has to speak first, so that a server need never hear of one that is denied for what it says.
/// It is what a protocol in which the server speaks first has to wait.
const FIRST_WORD: Duration = Duration::from_millis(50);
const FIRST_WORD_ON_THE_WEB: Duration = Duration::from_secs(2);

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
pub fn begin(gateway: &Arc<Gateway>, client: TcpStream) {
    // Its own address is the one that the Run asked for.
    let Ok(address) = relay::prepare(&client).and_then(|()| client.local_addr()) else { return };
    let to = Destination::at(address, gateway);
    let is_permitted = to.is_permitted_by(&gateway.rules.borrow());
    let slot = match if is_permitted { gateway.meter.admit_connection() } else { Err(Refusal::not_allowed()) }
    {
        Ok(slot) => slot,
        Err(refusal) => return gateway.deny(&to.host, Some(to.port), refusal),
    };
    let connection =
        Connection { gateway: gateway.clone(), to, claimed: Mutex::default(), is_dialed: Notify::new() };
    gateway.spawn(async move {
        connection.serve(client).await;
        drop(slot);
    });
}

struct Connection {
    gateway: Arc<Gateway>,
    to: Destination,
    /// The name that its client last asked the server for.
    claimed: Mutex<Option<Host>>,
    is_dialed: Notify,
}

/// The start of a TLS connection that the broker is to take over.
struct Handover {
    received: Vec<u8>,
    protocols: Vec<Vec<u8>>,
}

impl Connection {
    async fn serve(&self, client: TcpStream) {
        let (mut client, mut rules) = (Some(client), self.gateway.rules.subscribe());
        let is_revoked = |rules: &EgressRules| {
            !self.to.is_permitted_by(rules)
                || lock(&self.claimed).as_ref().is_some_and(|name| !rules.names(name))
        };
        let mut carry = pin!(self.carry(&mut client));
        let outcome = tokio::select! {
            biased;
            () = async { drop(rules.wait_for(is_revoked).await) } => {
                Err(Refusal::new(DenialReason::NotAllowed, "it was taken off the Run's allowlist").into())
            }
            outcome = &mut carry => outcome,
        };
        if let Err(Stop::Denied(refusal)) = outcome {
            self.gateway.deny(&self.to.host, Some(self.to.port), refusal);
        }
    }

    /// Leaves the client open wherever it can, so that a denial is on record before the Run sees the reset.
    async fn carry(&self, client: &mut Option<TcpStream>) -> Result<(), Stop> {
        let server = OnceCell::new();
        if self.to.kind == Kind::NameServer {
            return lookup::serve_stream(&self.gateway, client.take().ok_or(Stop::Broken)?).await;
        }
        let Some(handover) = self.relay(client.as_ref().ok_or(Stop::Broken)?, &server).await? else {
            return Ok(());
        };
        self.server(&server).await?;
        let server = server.into_inner().ok_or(Stop::Broken)?;
        let upstream = broker::greet(&self.gateway, &self.to, server, handover.protocols).await?;
        upstream.serve(client.take().ok_or(Stop::Broken)?, handover.received).await
    }

    async fn relay(
        &self,
        client: &TcpStream,
        server: &OnceCell<TcpStream>,
    ) -> Result<Option<Handover>, Stop> {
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

    async fn inbound(&self, client: &TcpStream, server: &OnceCell<TcpStream>) -> Result<(), Stop> {
        if self.to.kind == Kind::Outside {
            let wait = if WEB_PORTS.contains(&self.to.port) { FIRST_WORD_ON_THE_WEB } else { FIRST_WORD };
            let _ = timeout(wait, self.is_dialed.notified()).await;
        }
        relay::pass(self.server(server).await?, client, u64::MAX, &self.gateway.meter).await?;
        Ok(relay::finish(client).await?)
    }

    async fn outbound(
        &self,
        client: &TcpStream,
        server: &OnceCell<TcpStream>,
    ) -> Result<Option<Handover>, Stop> {
        let meter = &self.gateway.meter;
        let mut screen =
            if self.to.kind == Kind::Outside { Screen::new(self.to.port) } else { Screen::open() };
        // The first `sent` of the pending bytes have gone already.
        let (mut pending, mut sent, mut is_first) = (Vec::new(), 0, true);
        loop {
            let count = match screen.judge(&pending) {
                Verdict::Wait => None,
                Verdict::Harmless => {
                    relay::send(&pending[sent..], self.server(server).await?, meter).await?;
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
                let (server, held) = (self.server(server).await?, count.min(pending.len() as u64) as usize);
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
                return relay::finish(self.server(server).await?)
                    .await
                    .map(|()| None)
                    .map_err(|_| Stop::Unheard);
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

    async fn server<'a>(&self, server: &'a OnceCell<TcpStream>) -> Result<&'a TcpStream, Stop> {
        let dial = || async {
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
            self.is_dialed.notify_one();
            Ok(stream)
        };
        server.get_or_try_init(dial).await
    }
}
