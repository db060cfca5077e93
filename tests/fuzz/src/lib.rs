//! What must hold for any bytes that a Run sends. The daemon is no library, so its sources are included.
// Their tests are the daemon's.
#![cfg(not(test))]

#[path = "../../../sandboxd/src/model"]
pub mod model {
    pub mod address;
    mod host;

    pub use self::host::*;
}

#[path = "../../../sandboxd/src/egress/wire/mod.rs"]
pub mod wire;

use std::net::Ipv4Addr;

use hickory_proto::op::Message;

use self::model::Host;
use self::wire::dns::{Answer, Question};
use self::wire::screen::{MAX_HELD_BYTES, Screen, Verdict};

/// A response is a sound message for the same id, and fits any client's buffer. A name is plain text.
pub fn check_dns(packet: &[u8]) {
    let Some(question) = Question::read(packet) else { return };
    question.name.iter().for_each(|name| assert_plain(name.as_str()));
    for answer in [Answer::Address(Ipv4Addr::LOCALHOST), Answer::NoRecord, Answer::NoSuchName] {
        let response = question.response(answer).unwrap();
        assert!(response.len() <= 512 && response[..2] == packet[..2]);
        Message::from_vec(&response).unwrap();
    }
}

/// However a stream is cut, the same names are found in it, and none goes out before it is found.
pub fn check_stream(input: &[u8]) {
    let Some((step, stream)) = input.split_first() else { return };
    let (whole, cut) = (screen(stream, usize::MAX), screen(stream, usize::from(*step) + 1));
    if let (Some(whole), Some(cut)) = (whole, cut) {
        assert_eq!(whole, cut);
    }
}

/// Drives it as a connection does. Gives nothing if it is refused.
fn screen(stream: &[u8], step: usize) -> Option<Vec<Host>> {
    let (mut screen, mut found, mut start, mut sent, mut end) = (Screen::new(443), Vec::new(), 0, 0, 0usize);
    loop {
        assert!(end - start <= MAX_HELD_BYTES.saturating_add(step));
        match screen.judge(&stream[start..end]) {
            Verdict::Wait | Verdict::Harmless if end == stream.len() => break,
            verdict @ (Verdict::Wait | Verdict::Harmless) => {
                sent = if verdict == Verdict::Harmless { end } else { sent };
                end = stream.len().min(end.saturating_add(step));
            }
            Verdict::Pass { count, names } => {
                found.extend(names);
                start = (stream.len() as u64).min(count.saturating_add(start as u64)) as usize;
                assert!(count > 0 && start >= sent);
                end = end.max(start);
            }
            Verdict::Tls { name, .. } => {
                assert!(sent <= start);
                found.extend(name);
                break;
            }
            Verdict::Malformed(_) => return None,
        }
    }
    found.iter().for_each(|host| assert_plain(&host.to_string()));
    Some(found)
}

fn assert_plain(name: &str) {
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_.:".contains(&byte);
    assert!(name.len() <= 253 && name.bytes().all(is_plain), "{name:?}");
}
