//! A Run's DNS server, over UDP and TCP. It never forwards a query. It asks the host's resolver only about
//! allowed names, and answers with an address that `name_table.rs` pins for the Run. It answers for
//! the members of the Run's private networks itself.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::Semaphore;

use super::{ConnectionError, EgressEvent, Gateway, Refusal, relay};
use sandboxd_model::{DenialReason, Host, HostName};
use sandboxd_parsers::network::dns::{self, Answer, QueryKind, Question};

/// The number of UDP queries that are handled at a time. Further queries wait in the socket's buffer.
const MAX_OPEN_QUERIES: usize = 64;

/// The names of the Runs on one Run's private networks.
pub trait MemberNames: Send + Sync {
    fn has_networks(&self) -> bool;

    fn address_of(&self, name: &HostName) -> Option<Ipv4Addr>;
}

pub async fn serve_datagrams(gateway: Arc<Gateway>, socket: UdpSocket) {
    let (socket, permits) = (Arc::new(socket), Arc::new(Semaphore::new(MAX_OPEN_QUERIES)));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let mut packet = Vec::with_capacity(dns::MAX_QUERY_BYTES);
        let Ok((_, peer)) = socket.recv_buf_from(&mut packet).await else { continue };
        let (task_gateway, socket) = (gateway.clone(), socket.clone());
        gateway.spawn(async move {
            if let Some(response) = respond(&task_gateway, &packet).await {
                let _ = socket.send_to(&response, peer).await;
            }
            drop(permit);
        });
    }
}

pub async fn serve_stream(gateway: &Gateway, mut client: TcpStream) -> Result<(), ConnectionError> {
    while let Ok(length) = client.read_u16().await {
        if usize::from(length) > dns::MAX_QUERY_BYTES {
            return Err(ConnectionError::Broken);
        }
        let mut packet = vec![0; length.into()];
        client.read_exact(&mut packet).await?;
        let response = respond(gateway, &packet).await.ok_or(ConnectionError::Broken)?;
        client.write_all(&[&(response.len() as u16).to_be_bytes()[..], &response].concat()).await?;
    }
    Ok(relay::finish(&client).await?)
}

async fn respond(gateway: &Gateway, packet: &[u8]) -> Option<Vec<u8>> {
    let question = Question::parse(packet)?;
    question.response(answer(gateway, &question).await)
}

async fn answer(gateway: &Gateway, question: &Question) -> Answer {
    let Some(name) = &question.name else { return Answer::NoSuchName };
    if let Some(member) = gateway.members.as_ref().and_then(|members| members.upgrade()?.address_of(name)) {
        return if question.kind == QueryKind::Ipv4 {
            Answer::Address(member.into())
        } else {
            Answer::NoRecord
        };
    }
    let host = Host::Name(name.clone());
    let is_allowed = gateway.rules.borrow().matches_host(&host);
    if question.kind == QueryKind::Service && is_web_service_name(name) {
        if !is_allowed {
            gateway.auditor.record_denial(&Refusal::not_allowed().into_denial(&host, None));
        }
        return Answer::NoSuchName;
    }
    let address = match (is_allowed, question.kind) {
        (true, QueryKind::Ipv4 | QueryKind::Ipv6) => {
            let look_up_once = || async {
                look_up(gateway, name).await.inspect_err(|refusal| gateway.deny(&host, None, refusal.clone()))
            };
            gateway.query_pairs.lookup_for(name, question.kind).get_or_init(look_up_once).await.clone()
        }
        (true, QueryKind::Service) => {
            let why = "a Run can look up only addresses, and no SRV, TXT or MX record";
            gateway.deny(&host, None, Refusal::new(DenialReason::Unreachable, why));
            return Answer::NoRecord;
        }
        (true, QueryKind::Other) => return Answer::NoRecord,
        (false, QueryKind::Other) => return Answer::NoSuchName,
        // A program may ask for IPv6 although /etc/hosts has the name's IPv4 address, so only the audit log
        // gets this denial. A program that needs the name sends an A query too.
        (false, QueryKind::Ipv6) => {
            gateway.auditor.record_denial(&Refusal::not_allowed().into_denial(&host, None));
            return Answer::NoSuchName;
        }
        (false, _) if gateway.members.is_some() && !name.as_str().contains('.') => {
            let why = "no Run on its networks has that name, and it is not on the Run's allowlist";
            gateway.deny(&host, None, Refusal::new(DenialReason::NotAllowed, why));
            return Answer::NoSuchName;
        }
        (false, _) => {
            gateway.deny(&host, None, Refusal::not_allowed());
            return Answer::NoSuchName;
        }
    };
    match address {
        // A name gets only one record. That address stands for all of its real IPv4 and IPv6 ones.
        Ok(address) if address.is_ipv4() == (question.kind == QueryKind::Ipv4) => Answer::Address(address),
        Ok(_) => Answer::NoRecord,
        Err(refusal) if refusal.is_transient => Answer::TryAgain,
        Err(_) => Answer::NoSuchName,
    }
}

/// Whether `name` is that of a web server's SRV record. apt asks for one before each download, and goes on
/// without it, so that denial is not reported to the caller.
fn is_web_service_name(name: &HostName) -> bool {
    ["_http._tcp.", "_https._tcp."].iter().any(|prefix| name.as_str().starts_with(prefix))
}

/// Checks that an allowed name resolves to a permitted address, and returns the address that the Run gets.
async fn look_up(gateway: &Gateway, name: &HostName) -> Result<IpAddr, Refusal> {
    gateway.auditor.authorize(EgressEvent::Lookup(name)).await?;
    let found = gateway.names.resolve(name, &gateway.rules, &gateway.shared.dialer).await?;
    gateway.names.pin(name, &found, gateway, &gateway.id, &gateway.shared.store).await
}
