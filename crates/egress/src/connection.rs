//! Serves one TCP connection from a Run. `serve` calls [`begin`] for each new SYN. This module checks the
//! destination, dials it, completes the Run's handshake and inspects what the client sends. It then relays
//! the bytes, or hands the connection to the broker.

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};

use futures_util::future::{Either, select};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::broker::loopback::{self, LoopbackServer};
use super::destination::{Destination, Kind};
use super::handshake::Handshake;
use super::{ConnectionError, EgressEvent, Gateway, Refusal, broker, name_server, relay};
use sandboxd_model::{DenialReason, EgressRules, Host, lock};
use sandboxd_parsers::network::inspector::{Inspector, Verdict};

/// Refuses a new connection at once, or spawns a task that serves it.
pub fn begin(gateway: &Arc<Gateway>, handshake: Handshake) {
    let to = Destination::from_address(handshake.server_address(), gateway);
    let is_permitted = to.is_permitted_by(&gateway.rules.borrow());
    let slot = match if is_permitted { gateway.meter.admit_connection() } else { Err(Refusal::not_allowed()) }
    {
        Ok(slot) => slot,
        Err(refusal) => {
            tracing::debug!(run = %gateway.id, to = to.host.with_port(to.port), "refused a connection");
            gateway.deny(&to.host, Some(to.port), refusal);
            return handshake.refuse();
        }
    };
    let mut connection = Connection { gateway: gateway.clone(), to, requested_name: Mutex::default() };
    gateway.spawn(async move {
        connection.log("admitted a connection");
        connection.serve(handshake).await;
        connection.log("a connection has ended");
        drop(slot);
    });
}

struct Connection {
    gateway: Arc<Gateway>,
    to: Destination,
    /// The last name other than the destination's that the client asked for, in SNI or in a Host header.
    requested_name: Mutex<Option<Host>>,
}

/// The reason why the relay stopped at the start of a connection, with the bytes that the client has sent.
enum Handover {
    /// The broker will take over this TLS connection.
    Broker { received: Vec<u8>, protocols: Vec<Vec<u8>> },
    /// The client wants another host that has the same address in the Run.
    OtherHost { received: Vec<u8>, host: Host },
}

impl Connection {
    async fn serve(&mut self, handshake: Handshake) {
        if self.to.kind == Kind::External {
            self.to.prefer_current_host(&self.gateway).await;
        }
        let mut server = match self.to.kind {
            Kind::NameServer => None,
            _ => match self.while_permitted(pin!(self.dial())).await {
                None => return handshake.refuse(),
                server => server,
            },
        };
        let Some(client) = handshake.accept().await else { return };
        self.log("completed the handshake with the Run");
        let (mut client, mut pending) = (Some(client), Vec::new());
        loop {
            let outcome = self.while_permitted(pin!(self.carry(&mut client, server, pending))).await;
            let Some(Some(Handover::OtherHost { received, host })) = outcome else { return };
            // The other host is checked, recorded and dialed like any destination.
            self.to.host = host;
            let Some(other) = self.while_permitted(pin!(self.dial())).await else { return };
            (server, pending) = (Some(other), received);
        }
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
            self.log("denied a connection");
            self.gateway.deny(&self.to.host, Some(self.to.port), refusal.clone());
        }
        outcome.ok()
    }

    /// Carries the connection's data, starting with `pending`, until it ends or turns out to be for another
    /// host. It leaves the socket in `client` whenever it can, so that a denial is recorded before the Run
    /// sees the reset. If `server` is `None`, the daemon answers DNS queries itself.
    async fn carry(
        &self,
        client: &mut Option<TcpStream>,
        server: Option<TcpStream>,
        pending: Vec<u8>,
    ) -> Result<Option<Handover>, ConnectionError> {
        let Some(server) = server else {
            let client = client.take().ok_or(ConnectionError::Broken)?;
            return name_server::serve_stream(&self.gateway, client).await.map(|()| None);
        };
        if self.to.kind == Kind::HostPort {
            // This is absent if the server has already reset the connection, which the relay then passes on.
            let loopback_server = LoopbackServer::of(&server).ok().map(Arc::new);
            let to = Destination { loopback_server, ..self.to.clone() };
            if to.loopback_server.is_some() && self.gateway.vault.has_secret_for(&to.secret_host(), to.port) {
                let client = client.take().ok_or(ConnectionError::Broken)?;
                return loopback::serve(&self.gateway, to, client, server).await.map(|()| None);
            }
        }
        let handover = self.relay(client.as_ref().ok_or(ConnectionError::Broken)?, &server, pending).await?;
        let Some(Handover::Broker { received, protocols }) = handover else { return Ok(handover) };
        self.log("handing a connection to the broker");
        let upstream = broker::connect_upstream(&self.gateway, &self.to, server, protocols).await?;
        upstream.serve(client.take().ok_or(ConnectionError::Broken)?, received).await.map(|()| None)
    }

    /// Relays both directions until they end, or until there is a [`Handover`].
    async fn relay(
        &self,
        client: &TcpStream,
        server: &TcpStream,
        pending: Vec<u8>,
    ) -> Result<Option<Handover>, ConnectionError> {
        match select(pin!(self.inbound(client, server)), pin!(self.outbound(client, server, pending))).await {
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
        mut pending: Vec<u8>,
    ) -> Result<Option<Handover>, ConnectionError> {
        let meter = &self.gateway.meter;
        let mut inspector = if self.to.kind == Kind::External {
            Inspector::new(self.to.port)
        } else {
            Inspector::pass_through()
        };
        // The first `sent` bytes of `pending` have already been sent to the server.
        let (mut sent, mut is_first) = (0, true);
        loop {
            let verdict = inspector.inspect(&pending);
            if is_first
                && let Some(name) = verdict.requested_host()
                && let Some(host) = self.to.corrected_host(name, &self.gateway)?
            {
                return Ok(Some(Handover::OtherHost { received: pending, host }));
            }
            let count = match verdict {
                Verdict::Wait => None,
                Verdict::Undecided => {
                    relay::send(&pending[sent..], server, meter).await?;
                    sent = pending.len();
                    None
                }
                Verdict::Pass { count, names } => names
                    .into_iter()
                    .try_for_each(|name| self.check_requested_name(name))
                    .map(|()| Some(count))?,
                Verdict::Tls { name, protocols } => {
                    name.map(|name| self.check_requested_name(name)).transpose()?;
                    if is_first && sent == 0 && broker::should_intercept(&self.gateway, &self.to, &protocols)
                    {
                        return Ok(Some(Handover::Broker { received: pending, protocols }));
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
        let (dialer, Destination { host, port, kind, address, .. }) = (&self.gateway.shared.dialer, &self.to);
        self.gateway
            .auditor
            .authorize(EgressEvent::Connection(host.with_port(*port)))
            .await
            .map_err(Refusal::from)?;
        let stream = match host {
            _ if *kind == Kind::HostPort => dialer.dial_loopback(*port).await?,
            Host::Name(name) => {
                let addresses = self.gateway.names.resolve_cached(name, &self.gateway.rules, dialer).await?;
                dialer.dial(host, *port, addresses.for_connection_to(*address)?).await?
            }
            Host::Address(address) => dialer.dial(host, *port, dialer.check_address(*address)?).await?,
        };
        relay::prepare(&stream)?;
        self.log("connected to the server");
        Ok(stream)
    }

    /// Logs a step of this connection. The line names only the Run and the destination, and has no payload.
    fn log(&self, step: &str) {
        tracing::debug!(run = %self.gateway.id, to = self.to.host.with_port(self.to.port), "{step}");
    }
}
