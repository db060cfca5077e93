//! The agent's side of the `Forward` RPC. It relays one connection from the daemon to a TCP port on the Run's
//! loopback.

use std::net::{Ipv4Addr, Ipv6Addr};

use bytes::BytesMut;
use sandboxd_proto::agent::FailureCode;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation;
use sandboxd_proto::frame::CHUNK_BYTES;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use crate::failure::{describe, failure};
use crate::protocol::{DONE, OperationError, receive, send};

/// Connects to `port`, and copies data in both directions until the daemon closes `connection`.
pub async fn relay(port: u16, connection: &mut UnixStream) -> Result<(), OperationError> {
    let closed = |error| failure(FailureCode::PortClosed, format!("port {port}: {}", describe(&error)));
    // A server that binds "localhost" may be listening on either the IPv4 or the IPv6 address.
    let mut server = match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        Ok(server) => server,
        Err(error) => TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.map_err(|_| closed(error))?,
    };
    server.set_nodelay(true).map_err(closed)?;
    send(connection, DONE).await?;

    let (mut from_daemon, mut to_daemon) = connection.split();
    let (mut from_server, mut to_server) = server.split();
    let inbound = async {
        // Write errors are ignored, because a server that has stopped reading may still be sending its
        // response.
        while let Ok(operation) = receive(&mut from_daemon).await {
            let _ = match operation {
                Operation::Data(data) => to_server.write_all(&data).await,
                _ => to_server.shutdown().await,
            };
        }
    };
    let outbound = async {
        loop {
            let mut data = BytesMut::with_capacity(CHUNK_BYTES / 4);
            let last_message = match from_server.read_buf(&mut data).await {
                Ok(0) => DONE,
                Ok(_) => {
                    send(&mut to_daemon, Kind::Data(data.freeze())).await?;
                    continue;
                }
                Err(error) => Kind::Failure(closed(error)),
            };
            send(&mut to_daemon, last_message).await?;
            return std::future::pending().await;
        }
    };
    // The daemon closes the connection once both directions are done, or once either has failed.
    tokio::select! {
        () = inbound => Err(OperationError::Disconnected),
        result = outbound => result,
    }
}
