//! Opens a CONNECT tunnel through the upstream HTTP proxy. `dialer.rs` uses it if the config names a proxy.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use sandboxd_config::Proxy;
use sandboxd_model::Host;

const MAX_HEAD_BYTES: usize = 16 << 10;

/// Returns a tunnel to `host` and `port`. An error includes only the proxy's status code, because the proxy's
/// error pages may quote the request, and must not reach the Run or its caller.
pub async fn connect(proxy: &Proxy, host: &Host, port: u16) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(&proxy.address).await?;
    let target = host.with_port(port);
    let credentials = proxy
        .basic_credentials
        .iter()
        .map(|token| format!("Proxy-Authorization: Basic {}\r\n", token.expose()));
    let request =
        format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", credentials.collect::<String>());
    stream.write_all(request.as_bytes()).await?;

    // Read one byte at a time, because the bytes after the response's head come from the server.
    let mut head = Vec::new();
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") && head.len() < MAX_HEAD_BYTES {
        head.push(stream.read_u8().await?);
    }
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut response = httparse::Response::new(&mut headers);
    match (response.parse(&head), response.code) {
        (Ok(httparse::Status::Complete(_)), Some(200..300)) => Ok(stream),
        (Ok(httparse::Status::Complete(_)), Some(status)) => {
            Err(io::Error::other(format!("it answered {status}")))
        }
        _ => Err(io::Error::other("its answer is not HTTP")),
    }
}
