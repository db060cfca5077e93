//! Relays a brokered connection after `exchange.rs` has upgraded it to a WebSocket. The server's frames pass
//! through the mask, and the client's frames are copied unchanged.

use std::io;

use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::mask::Mask;

const PIECE_BYTES: usize = 16 << 10;

// Bits in the first byte of a frame (RFC 6455, section 5.2).
const FINAL: u8 = 0x80;
const CONTROL: u8 = 0x08;
const CONTINUATION: u8 = 0x00;

pub async fn relay(client: Upgraded, server: Upgraded, mask: Mask) -> io::Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client));
    let (from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
    // WebSocket has no half-close.
    tokio::select! {
        outcome = copy_masked_frames(BufReader::new(from_server), &mut to_client, mask) => outcome?,
        outcome = tokio::io::copy(&mut from_client, &mut to_server) => drop(outcome?),
    }
    to_client.shutdown().await
}

/// Copies frames through the mask. The mask is flushed at the end of each message, or the client would wait
/// for bytes that the server has already sent. It may hold bytes between the fragments of one message, so the
/// outgoing fragments may differ in length from the incoming ones.
async fn copy_masked_frames(
    mut from: impl AsyncRead + Unpin,
    to: &mut (impl AsyncWrite + Unpin),
    mut mask: Mask,
) -> io::Result<()> {
    let mut buffer = vec![0; PIECE_BYTES];
    while let Ok(mut flags) = from.read_u8().await {
        let mut remaining = match from.read_u8().await? {
            length @ 0..=125 => length.into(),
            126 => from.read_u16().await?.into(),
            127 => from.read_u64().await?,
            _ => return Err(io::Error::other("a server's frame has a masking key")),
        };
        if flags & CONTROL != 0 {
            // A control frame may arrive between the fragments of a message, so it is masked separately.
            let payload = buffer.get_mut(..remaining as usize).ok_or(io::ErrorKind::InvalidData)?;
            from.read_exact(payload).await?;
            to.write_all(&[frame_header(flags, remaining), mask.hide(payload)].concat()).await?;
        } else if flags & FINAL != 0 {
            to.write_all(&frame_header(flags, remaining.saturating_add(mask.held_bytes() as u64))).await?;
            while remaining > 0 {
                to.write_all(&mask.on_data(read_piece(&mut from, &mut buffer, &mut remaining).await?))
                    .await?;
            }
            to.write_all(&mask.flush()).await?;
        } else {
            loop {
                let released = mask.on_data(read_piece(&mut from, &mut buffer, &mut remaining).await?);
                to.write_all(&[&frame_header(flags, released.len() as u64)[..], &released].concat()).await?;
                flags = CONTINUATION;
                if remaining == 0 {
                    break;
                }
            }
        }
        to.flush().await?;
    }
    Ok(())
}

/// Reads as many of a frame's `remaining` bytes as fit in `buffer`, and subtracts them from `remaining`.
async fn read_piece<'a>(
    from: &mut (impl AsyncRead + Unpin),
    buffer: &'a mut [u8],
    remaining: &mut u64,
) -> io::Result<&'a [u8]> {
    let piece = &mut buffer[..(*remaining).min(PIECE_BYTES as u64) as usize];
    *remaining -= from.read_exact(piece).await? as u64;
    Ok(piece)
}

fn frame_header(flags: u8, length: u64) -> Vec<u8> {
    match length {
        0..=125 => vec![flags, length as u8],
        126..=0xffff => [&[flags, 126][..], &(length as u16).to_be_bytes()].concat(),
        _ => [&[flags, 127][..], &length.to_be_bytes()].concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sandboxd_model::SecretValue;

    #[tokio::test]
    async fn a_secret_is_masked_across_fragments_with_a_ping_between_them() {
        let secret = SecretValue::new("token-0123456789").unwrap();
        let mask = Mask::new([("NAME", &secret)].into_iter(), &[], Box::new(|_| ()));
        let mut passed = Vec::new();
        copy_masked_frames(&b"\x01\x0ca token-0123\x89\x02hi\x80\x06456789"[..], &mut passed, mask)
            .await
            .unwrap();
        assert_eq!(passed, b"\x01\x02a \x89\x02hi\x80\x10****************");
    }
}
