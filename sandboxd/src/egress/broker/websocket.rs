//! A brokered connection that has become a WebSocket.

use std::io;

use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::mask::Mask;

pub async fn carry(client: Upgraded, server: Upgraded, mask: Mask) -> io::Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client));
    let (from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
    // WebSocket has no half-close.
    tokio::select! {
        outcome = pass_frames(BufReader::new(from_server), &mut to_client, mask) => outcome?,
        outcome = tokio::io::copy(&mut from_client, &mut to_server) => drop(outcome?),
    }
    to_client.shutdown().await
}

/// The mask holds nothing past the end of a frame, or a client would wait for what has been sent.
async fn pass_frames(
    mut from: impl AsyncRead + Unpin,
    to: &mut (impl AsyncWrite + Unpin),
    mut mask: Mask,
) -> io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    while let Ok(start) = from.read_u16().await {
        // A server's frames have no masking key.
        let extended = &mut buffer[..match start as u8 {
            126 => 2,
            127 => 8,
            _ => 0,
        }];
        from.read_exact(extended).await?;
        let mut left = extended
            .iter()
            .map(|byte| u64::from(*byte))
            .reduce(|high, low| high << 8 | low)
            .unwrap_or(u64::from(start as u8));
        to.write_all(&[&start.to_be_bytes(), &*extended].concat()).await?;
        while left > 0 {
            let piece = &mut buffer[..left.min(16 << 10) as usize];
            left -= from.read_exact(piece).await? as u64;
            to.write_all(&mask.on_data(piece)).await?;
        }
        to.write_all(&mask.on_end()).await?;
        to.flush().await?;
    }
    Ok(())
}
