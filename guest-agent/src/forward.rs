//! Carries one connection from the daemon to a port on the Run's loopback.

use std::net::{Ipv4Addr, Ipv6Addr};

use bytes::BytesMut;
use sandboxd_proto::agent::FailureCode;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation;
use sandboxd_proto::frame::CHUNK_BYTES;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use crate::failure::{describe, failure};
use crate::server::{DONE, Stop, receive, send};

pub async fn relay(port: u16, connection: &mut UnixStream) -> Result<(), Stop> {
    let closed = |error| failure(FailureCode::PortClosed, format!("port {port}: {}", describe(&error)));
    // A server that binds "localhost" may have got either address.
    let mut server = match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        Ok(server) => server,
        Err(error) => TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.map_err(|_| closed(error))?,
    };
    server.set_nodelay(true).map_err(closed)?;
    send(connection, DONE).await?;

    let (mut from_daemon, mut to_daemon) = connection.split();
    let (mut from_server, mut to_server) = server.split();
    let inbound = async {
        // A server that has stopped reading may still have an answer on its way, so its errors end nothing.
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
            let last_word = match from_server.read_buf(&mut data).await {
                Ok(0) => DONE,
                Ok(_) => {
                    send(&mut to_daemon, Kind::Data(data.freeze())).await?;
                    continue;
                }
                Err(error) => Kind::Failure(closed(error)),
            };
            send(&mut to_daemon, last_word).await?;
            return std::future::pending().await;
        }
    };
    // The daemon hangs up once both directions are done, or one has failed.
    tokio::select! {
        () = inbound => Err(Stop::Disconnected),
        result = outbound => result,
    }
}
