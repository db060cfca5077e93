//! Serves one TCP connection from a Run. The gateway calls [`begin`] for each new SYN. This module checks the
//! destination, dials it, completes the Run's handshake and inspects what the client sends. It then relays
//! the bytes, or hands the connection to the broker.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};

use futures_util::future::{Either, select};
use sandboxd_net::{DNS_PORT, GATEWAY, HOST};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::handshake::Handshake;
use super::{ConnectionError, EgressEvent, Gateway, Refusal, broker, name_server, relay};
use sandboxd_model::{DenialReason, EgressRules, Host, lock};
use sandboxd_parsers::network::inspector::{Inspector, Verdict};

/// The host and port that a Run is connecting to.
#[derive(Clone)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A destination that the allowlist must permit.
    External,
    /// A port on the host's loopback interface.
    HostPort,
    /// The Run's own name server, reached over TCP.
    NameServer,
}

impl Destination {
    /// Translates the address that the Run connected to, which may be synthetic, into the real destination.
    fn from_address(address: SocketAddr, gateway: &Gateway) -> Self {
        let (host, kind) = match address.ip() {
            IpAddr::V4(GATEWAY) if address.port() == DNS_PORT => {
                (Host::Address(address.ip()), Kind::NameServer)
            }
            IpAddr::V4(HOST) => (Host::Address(Ipv4Addr::LOCALHOST.into()), Kind::HostPort),
            IpAddr::V4(v4) => {
                (gateway.names.name_at(v4).map_or(Host::Address(v4.into()), Host::Name), Kind::External)
            }
            v6 => (Host::Address(v6), Kind::External),
        };
        Self { host, port: address.port(), kind }
    }

    fn is_permitted_by(&self, rules: &EgressRules) -> bool {
        match self.kind {
            Kind::External => rules.permits(&self.host, self.port),
            Kind::HostPort => rules.host_ports.contains(&self.port),
            Kind::NameServer => true,
        }
    }
}

/// Refuses a new connection at once, or spawns a task that serves it.
pub fn begin(gateway: &Arc<Gateway>, handshake: Handshake) {
    let to = Destination::from_address(handshake.server_address(), gateway);
    let is_permitted = to.is_permitted_by(&gateway.rules.borrow());
    let slot = match if is_permitted { gateway.meter.admit_connection() } else { Err(Refusal::not_allowed()) }
    {
        Ok(slot) => slot,
        Err(refusal) => {
            gateway.deny(&to.host, Some(to.port), refusal);
            return handshake.refuse();
        }
    };
    let connection = Connection { gateway: gateway.clone(), to, requested_name: Mutex::default() };
    gateway.spawn(async move {
        connection.serve(handshake).await;
        drop(slot);
    });
}

struct Connection {
    gateway: Arc<Gateway>,
    to: Destination,
    /// The last name other than the destination's that the client asked for, in SNI or in a Host header.
    requested_name: Mutex<Option<Host>>,
}

/// The start of a TLS connection that the broker will take over.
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

    /// Runs `work` until it ends or the rules stop permitting the connection, and records any denial. `work`
    /// is only borrowed, so that its sockets stay open until the denial has been recorded.
    async fn while_permitted<T>(
        &self,
        work: Pin<&mut impl Future<Output = Result<T, ConnectionError>>>,
    ) -> Option<T> {
        let mut rules = self.gateway.rules.subscribe();
        let is_revoked = |rules: &EgressRules| {
            !self.to.is_permitted_by(rules)
                || lock(&self.requested_name).as_ref().is_some_and(|name| !rules.matches_host(name))
        };
        let outcome = tokio::select! {
            biased;
            () = async { drop(rules.wait_for(is_revoked).await) } => {
                Err(Refusal::new(DenialReason::NotAllowed, "it was taken off the Run's allowlist").into())
            }
            outcome = work => outcome,
        };
        if let Err(ConnectionError::Denied(refusal)) = &outcome {
            self.gateway.deny(&self.to.host, Some(self.to.port), refusal.clone());
        }
        outcome.ok()
    }

    /// Carries the connection's data. It leaves the socket in `client` whenever it can, so that a denial is
    /// recorded before the Run sees the reset. If `server` is `None`, the daemon answers DNS queries itself.
    async fn carry(
        &self,
        client: &mut Option<TcpStream>,
        server: Option<TcpStream>,
    ) -> Result<(), ConnectionError> {
        let Some(server) = server else {
            return name_server::serve_stream(&self.gateway, client.take().ok_or(ConnectionError::Broken)?)
                .await;
        };
        let Some(handover) = self.relay(client.as_ref().ok_or(ConnectionError::Broken)?, &server).await?
        else {
            return Ok(());
        };
        let upstream = broker::connect_upstream(&self.gateway, &self.to, server, handover.protocols).await?;
        upstream.serve(client.take().ok_or(ConnectionError::Broken)?, handover.received).await
    }

    /// Relays both directions until they end. Returns early with a [`Handover`] if the broker should take
    /// over.
    async fn relay(
        &self,
        client: &TcpStream,
        server: &TcpStream,
    ) -> Result<Option<Handover>, ConnectionError> {
        match select(pin!(self.inbound(client, server)), pin!(self.outbound(client, server))).await {
            Either::Left((Ok(()), outbound)) => outbound.await,
            Either::Left((Err(error), _)) => Err(error),
            Either::Right((Ok(None) | Err(ConnectionError::WriteClosed), inbound)) => tokio::select! {
                outcome = inbound => outcome.map(|()| None),
                _ = client.ready(Interest::ERROR) => Err(ConnectionError::Broken),
            },
            Either::Right((outcome, _)) => outcome,
        }
    }

    /// Relays the server's bytes to the client.
    async fn inbound(&self, client: &TcpStream, server: &TcpStream) -> Result<(), ConnectionError> {
        relay::splice_bytes(server, client, u64::MAX, &self.gateway.meter).await?;
        Ok(relay::finish(client).await?)
    }

    /// Relays the client's bytes to the server, and checks each host name that the inspector finds in them.
    async fn outbound(
        &self,
        client: &TcpStream,
        server: &TcpStream,
    ) -> Result<Option<Handover>, ConnectionError> {
        let meter = &self.gateway.meter;
        let mut inspector = if self.to.kind == Kind::External {
            Inspector::new(self.to.port)
        } else {
            Inspector::pass_through()
        };
        // The first `sent` bytes of `pending` have already been sent to the server.
        let (mut pending, mut sent, mut is_first) = (Vec::new(), 0, true);
        loop {
            let count = match inspector.inspect(&pending) {
                Verdict::Wait => None,
                Verdict::Undecided => {
                    relay::send(&pending[sent..], server, meter).await?;
                    (sent, is_first) = (pending.len(), false);
                    None
                }
                Verdict::Pass { count, names } => names
                    .into_iter()
                    .try_for_each(|name| self.check_requested_name(name))
                    .map(|()| Some(count))?,
                Verdict::Tls { name, protocols } => {
                    name.map(|name| self.check_requested_name(name)).transpose()?;
                    if is_first && broker::should_intercept(&self.gateway, &self.to, &protocols) {
                        return Ok(Some(Handover { received: pending, protocols }));
                    }
                    Some(u64::MAX)
                }
                Verdict::Malformed(why) => return Err(Refusal::new(DenialReason::Malformed, why).into()),
            };
            let is_open = if let Some(count) = count {
                let held = count.min(pending.len() as u64) as usize;
                relay::send(&pending[sent..held], server, meter).await?;
                pending.drain(..held);
                (sent, is_first) = (0, false);
                if count == u64::MAX {
                    pending = Vec::new();
                }
                relay::splice_bytes(client, server, count - held as u64, meter).await?
            } else {
                relay::receive(client, &mut pending).await?
            };
            if !is_open {
                return relay::finish(server).await.map(|()| None).map_err(|_| ConnectionError::WriteClosed);
            }
        }
    }

    /// Checks a name that the client asks the server for. One address may serve many names, so the allowlist
    /// must permit this name as well as the destination.
    fn check_requested_name(&self, name: Host) -> Result<(), Refusal> {
        if name.is_same_as(&self.to.host) {
            return Ok(());
        }
        let rules = self.gateway.rules.borrow();
        if !rules.matches_host(&name) {
            let why = format!(
                "a connection to {} asked for it, and it is not on the Run's allowlist",
                self.to.host
            );
            return Err(Refusal {
                unlisted_name: Some(name),
                ..Refusal::new(DenialReason::NameMismatch, why)
            });
        }
        *lock(&self.requested_name) = Some(name);
        Ok(())
    }

    async fn dial(&self) -> Result<TcpStream, ConnectionError> {
        let (dialer, Destination { host, port, kind }) = (&self.gateway.shared.dialer, &self.to);
        self.gateway
            .auditor
            .authorize(EgressEvent::Connection(host.with_port(*port)))
            .await
            .map_err(Refusal::from)?;
        let stream = match host {
            _ if *kind == Kind::HostPort => dialer.dial_loopback(*port).await?,
            Host::Name(name) => dialer.dial(host, *port, self.gateway.resolve_cached(name).await?).await?,
            Host::Address(address) => dialer.dial(host, *port, dialer.check_address(*address)?).await?,
        };
        relay::prepare(&stream)?;
        Ok(stream)
    }
}
