//! A Run's name server. No query is passed on: only a name that is allowed reaches the host's resolver.

use std::net::Ipv4Addr;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::Semaphore;

use super::wire::dns::{self, Answer, Question, Wanted};
use super::{Gateway, Passage, Refusal, Stop, relay};
use crate::model::{DenialReason, Host, HostName};

/// Beyond these, queries wait in the socket.
const MAX_OPEN_QUERIES: usize = 64;

pub async fn serve_datagrams(gateway: Arc<Gateway>, socket: UdpSocket) {
    let (socket, turns) = (Arc::new(socket), Arc::new(Semaphore::new(MAX_OPEN_QUERIES)));
    while let Ok(turn) = turns.clone().acquire_owned().await {
        let mut packet = Vec::with_capacity(dns::MAX_QUERY_BYTES);
        let Ok((_, peer)) = socket.recv_buf_from(&mut packet).await else { continue };
        let (own, socket) = (gateway.clone(), socket.clone());
        gateway.spawn(async move {
            if let Some(response) = respond(&own, &packet).await {
                let _ = socket.send_to(&response, peer).await;
            }
            drop(turn);
        });
    }
}

pub async fn serve_stream(gateway: &Gateway, mut client: TcpStream) -> Result<(), Stop> {
    while let Ok(length) = client.read_u16().await {
        if usize::from(length) > dns::MAX_QUERY_BYTES {
            return Err(Stop::Broken);
        }
        let mut packet = vec![0; length.into()];
        client.read_exact(&mut packet).await?;
        let response = respond(gateway, &packet).await.ok_or(Stop::Broken)?;
        client.write_all(&[&(response.len() as u16).to_be_bytes()[..], &response].concat()).await?;
    }
    Ok(relay::finish(&client).await?)
}

async fn respond(gateway: &Gateway, packet: &[u8]) -> Option<Vec<u8>> {
    let question = Question::read(packet)?;
    question.response(answer(gateway, &question).await)
}

async fn answer(gateway: &Gateway, question: &Question) -> Answer {
    let Some(name) = &question.name else { return Answer::NoSuchName };
    let host = Host::Name(name.clone());
    let is_allowed = gateway.rules.borrow().names(&host);
    let address = match (is_allowed, question.wanted) {
        (true, Wanted::Ipv4) => look_up(gateway, name).await,
        (true, Wanted::Service) => {
            gateway.deny(
                &host,
                None,
                Refusal::new(
                    DenialReason::Unreachable,
                    "a Run can look up only addresses, and no SRV, TXT or MX record",
                ),
            );
            return Answer::NoRecord;
        }
        // One IPv4 address stands for all of a name's, of either kind.
        (true, _) => return Answer::NoRecord,
        (false, Wanted::Other) => return Answer::NoSuchName,
        (false, _) => Err(Refusal::not_allowed()),
    };
    match address {
        Ok(address) => Answer::Address(address),
        Err(refusal) => {
            let answer = if refusal.is_passing { Answer::TryAgain } else { Answer::NoSuchName };
            gateway.deny(&host, None, refusal);
            answer
        }
    }
}

async fn look_up(gateway: &Gateway, name: &HostName) -> Result<Ipv4Addr, Refusal> {
    gateway.witness.permit(Passage::Lookup(name)).await?;
    gateway.resolve(name).await?;
    gateway.address_for(name).await
}
