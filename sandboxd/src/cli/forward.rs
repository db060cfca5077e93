//! `sandboxd forward` and `-p`: forwards ports on this machine's loopback address into a Run.
//!
//! Each accepted connection becomes one `Forward` stream to the daemon. Unless `--all-users` is given,
//! `peer_user` is asked who made the connection, and connections from other users are reset.

use std::future::ready;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, stream};
use sandboxd_proto::v1::{self, forward_request, forward_response};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::io::ReaderStream;

use super::client::Client;
use super::errors::describe_error;
use super::peer_user::{own_uids, peer_uid};
use super::ports::{self, BoundPort, PortPair};
use super::{print_line, print_notice, run_lookup};

const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// The tasks that accept connections, one for each port. Dropping them closes the ports.
pub type Forwarding = JoinSet<Result<()>>;

pub async fn listen(client: &Client, run: &str, pairs: &[PortPair], all_users: bool) -> Result<()> {
    let run_id = run_lookup::find(client, run).await?.id;
    let ports = ports::bind(pairs)?;
    let descriptions = ports.iter().map(|port| port.describe(&run_id)).collect::<Result<Vec<_>>>()?;
    let mut forwarding = start(client, &run_id, ports, all_users)?;
    print_line(descriptions.join("\n"))?;
    forwarding.join_next().await.context("there is no port to forward")??
}

pub fn start(client: &Client, run_id: &str, ports: Vec<BoundPort>, all_users: bool) -> Result<Forwarding> {
    let mut forwarding = Forwarding::new();
    for BoundPort { listener, in_run } in ports {
        listener.set_nonblocking(true)?;
        let open = forward_request::Open { run_id: run_id.into(), port: in_run.into() };
        forwarding.spawn(serve(client.clone(), TcpListener::from_std(listener)?, open, all_users));
    }
    Ok(forwarding)
}

async fn serve(
    client: Client,
    listener: TcpListener,
    open: forward_request::Open,
    all_users: bool,
) -> Result<()> {
    let users = (!all_users).then(own_uids);
    loop {
        let socket = accept(&listener).await.context("accept a connection")?;
        let (client, open, users) = (client.clone(), open.clone(), users.clone());
        tokio::spawn(async move {
            let serve = async { relay(client, open, check_peer(socket, users).await?).await };
            serve.await.inspect_err(|error| print_notice(&describe_error(error)))
        });
    }
}

/// Waits for the next connection. Fails only if the listener itself is unusable. Other errors are temporary,
/// such as running out of file descriptors, and exiting would break every open connection.
async fn accept(listener: &TcpListener) -> io::Result<TcpStream> {
    let mut has_warned = false;
    loop {
        let error = match listener.accept().await {
            Ok((socket, _)) => return Ok(socket),
            Err(error) => error,
        };
        if matches!(error.raw_os_error(), None | Some(libc::EBADF | libc::EINVAL | libc::ENOTSOCK)) {
            return Err(error);
        } else if !std::mem::replace(&mut has_warned, true) {
            print_notice(&format!("cannot accept a connection: {error}; trying again"));
        }
        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
    }
}

/// Returns the connection if it comes from one of the uids in `users`, and resets it otherwise. If `users` is
/// `None`, every connection is accepted.
async fn check_peer(socket: TcpStream, users: Option<Vec<u32>>) -> Result<TcpStream> {
    let Some(users) = users else { return Ok(socket) };
    let socket = socket.into_std()?;
    let (user, socket) = tokio::task::spawn_blocking(move || (peer_uid(&socket), socket)).await?;
    let who = match user {
        Some(uid) if users.contains(&uid) => return Ok(TcpStream::from_std(socket)?),
        Some(uid) => format!("from uid {uid}"),
        None => "whose user is unknown, as when it is closed at once".into(),
    };
    socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
    bail!("refused a connection {who}; `forward --all-users` serves every user of this machine")
}

/// Copies data in both directions between a local connection and the port in the Run.
async fn relay(client: Client, open: forward_request::Open, socket: TcpStream) -> Result<()> {
    socket.set_nodelay(true)?;
    let (reader, mut writer) = socket.into_split();
    let data = ReaderStream::with_capacity(reader, 64 << 10).scan((), |(), data| ready(data.ok()));
    let parts =
        stream::once(ready(forward_request::Part::Open(open))).chain(data.map(forward_request::Part::Data));
    let requests = parts.map(|part| v1::ForwardRequest { part: Some(part) });

    let mut responses = client.ports().forward(requests).await?.into_inner();
    while let Some(response) = responses.message().await? {
        let written = match response.part {
            Some(forward_response::Part::Data(data)) => writer.write_all(&data).await,
            _ => writer.shutdown().await,
        };
        // The local client has disconnected, which is not an error.
        if written.is_err() {
            break;
        }
    }
    Ok(())
}
