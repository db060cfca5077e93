//! The TCP servers of the mock internet. The comment of the parent module says what each port does.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::LazyConfigAcceptor;

use super::{Shared, web};
use crate::scaled_secs;

/// The names in the TLS servers' certificate.
const NAMES: [&str; 6] =
    ["api.test", "open.test", "six.test", "forbidden.test", "forbidden-front.test", "*.wild.test"];

pub fn start(shared: &Arc<Shared>) {
    let tls = Arc::new(make_certificates(shared));
    for port in [7, 9, 19, 22, 80, 443, 444, 3128, 8443] {
        let listener = std::net::TcpListener::bind(("::", port)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (shared, tls, listener) = (shared.clone(), tls.clone(), TcpListener::from_std(listener).unwrap());
        tokio::spawn(async move {
            while let Ok((peer, _)) = listener.accept().await {
                tokio::spawn(serve(shared.clone(), tls.clone(), peer));
            }
        });
    }
}

/// Retries `bind` until it succeeds. A new IPv6 address cannot be bound until the kernel has finished
/// duplicate address detection.
pub fn retry_bind<T>(bind: impl Fn() -> io::Result<T>) -> T {
    let started_at = Instant::now();
    loop {
        match bind() {
            Ok(socket) => return socket,
            Err(error) => assert!(started_at.elapsed() < scaled_secs(10), "{error}"),
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

async fn serve(shared: Arc<Shared>, tls: Arc<ServerConfig>, mut peer: TcpStream) -> io::Result<()> {
    let local_address = peer.local_addr()?;
    shared.record(local_address, "connection");
    peer.set_nodelay(true)?;
    match local_address.port() {
        7 => {
            let (mut from, mut to) = peer.split();
            tokio::io::copy(&mut from, &mut to).await?;
        }
        9 => {
            let (mut buffer, mut total) = (vec![0; 1 << 20], 0);
            while let length @ 1.. = peer.read(&mut buffer).await? {
                total += length;
            }
            peer.write_all(total.to_string().as_bytes()).await?;
        }
        19 => {
            let block = vec![0; 1 << 20];
            peer.read_u8().await?;
            for _ in 0..1024 {
                peer.write_all(&block).await?;
            }
        }
        22 => peer.write_all(b"greetings\r\n").await?,
        80 => web::serve(shared, local_address, peer).await,
        3128 => tunnel(&shared, peer).await?,
        _ => {
            let handshake = LazyConfigAcceptor::new(Default::default(), peer).await?;
            shared.record(
                local_address,
                format!("hello {}", handshake.client_hello().server_name().unwrap_or_default()),
            );
            let mut peer = handshake.into_stream(tls).await?;
            if local_address.port() == 444 {
                // Like Python's HTTP server, this sends no Content-Length and no TLS close_notify.
                let _ = peer.read(&mut [0; 4096]).await?;
                peer.write_all(b"HTTP/1.0 200 OK\r\n\r\nto the end").await?;
                return peer.flush().await;
            }
            web::serve(shared, local_address, peer).await;
        }
    }
    Ok(())
}

/// Acts as an HTTP CONNECT proxy that requires the user `me` and the password `p@ss`.
async fn tunnel(shared: &Shared, peer: TcpStream) -> io::Result<()> {
    let (local_address, mut peer, mut head) = (peer.local_addr()?, BufReader::new(peer), String::new());
    while peer.read_line(&mut head).await? > 2 {}
    shared.record(local_address, &head);
    if !head.contains("Proxy-Authorization: Basic bWU6cEBzcw==\r\n") {
        return peer.write_all(b"HTTP/1.1 407 Who are you\r\n\r\n").await;
    }
    if head.contains("slow.wild.test") {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let mut server =
        TcpStream::connect(head.split(' ').nth(1).unwrap().replace("missing.wild", "open")).await?;
    peer.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    tokio::io::copy_bidirectional(&mut peer, &mut server).await.map(drop)
}

/// Generates a CA and writes it to `ca.pem`. Returns a TLS config with a certificate that the CA signed.
#[expect(deprecated, reason = "the daemon has the same provider")]
fn make_certificates(shared: &Shared) -> ServerConfig {
    let (mut authority, authority_key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    authority.distinguished_name.push(DnType::CommonName, "mock internet");
    (authority.is_ca, authority.key_usages) =
        (IsCa::Ca(BasicConstraints::Unconstrained), vec![KeyUsagePurpose::KeyCertSign]);
    std::fs::write(shared.dir.path().join("ca.pem"), authority.self_signed(&authority_key).unwrap().pem())
        .unwrap();

    let (mut leaf, key) =
        (CertificateParams::new(NAMES.map(String::from)).unwrap(), KeyPair::generate().unwrap());
    leaf.use_authority_key_identifier_extension = true;
    let chain = vec![leaf.signed_by(&key, &Issuer::new(authority, authority_key)).unwrap().into()];
    let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
    let mut config = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .unwrap();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    config
}
