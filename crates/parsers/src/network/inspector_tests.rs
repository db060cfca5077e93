//! The unit and property tests of `inspector.rs`.

use std::sync::Arc;

use proptest::prelude::*;

use super::*;

/// Feeds a stream to an inspector `step` bytes at a time. Returns the names found, or the reason for refusal.
fn names_in(stream: &[u8], step: usize) -> Result<Vec<String>, &'static str> {
    let (mut inspector, mut found, mut start, mut end) = (Inspector::new(80), Vec::new(), 0, 0);
    loop {
        match inspector.inspect(&stream[start..end]) {
            Verdict::Wait | Verdict::Undecided if end == stream.len() => break,
            Verdict::Wait | Verdict::Undecided => end = stream.len().min(end + step),
            Verdict::Pass { count, names } => {
                found.extend(names);
                start = (stream.len() as u64).min(count.saturating_add(start as u64)) as usize;
                end = end.max(start);
            }
            Verdict::Tls { name, .. } => {
                return Ok(found.into_iter().chain(name).map(|host| host.to_string()).collect());
            }
            Verdict::Malformed(why) => return Err(why),
        }
    }
    Ok(found.iter().map(Host::to_string).collect())
}

/// Builds a ClientHello for `name`, split into records of `size` bytes.
#[expect(
    deprecated,
    reason = "the daemon uses ring too, because it builds in seconds with only a C compiler"
)]
fn hello(name: &'static str, size: usize) -> Vec<u8> {
    let config =
        rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth();
    let mut whole = Vec::new();
    rustls::ClientConnection::new(Arc::new(config), name.try_into().unwrap())
        .unwrap()
        .write_tls(&mut whole)
        .unwrap();
    whole[5..]
        .chunks(size)
        .flat_map(|part| [&whole[..3], &(part.len() as u16).to_be_bytes(), part].concat())
        .collect()
}

proptest! {
    #[test]
    fn a_server_name_is_found_however_it_is_cut(size in 4..400usize, step in 1..400usize) {
        prop_assert_eq!(names_in(&hello("API.test", size), step).unwrap(), ["api.test"]);
    }

    #[test]
    fn every_request_is_found_and_no_body_passes_for_one(step in 1..200usize) {
        let decoy = "GET / HTTP/1.1\r\nHost: no\r\n\r\n";
        let stream = format!(
            "\r\nPOST / HTTP/1.1\r\nHost: a:80\r\nContent-Length: {0}\r\n\r\n{decoy}\
             POST / HTTP/1.1\r\nHost: b\r\nTransfer-Encoding: chunked\r\n\r\n{0:x};x\r\n{decoy}\r\n0\r\nA: b\r\n\r\n\
             GET http://d/ HTTP/1.1\r\nHost: c\r\nUpgrade: x\r\n\r\nCONNECT e:443 HTTP/1.1\r\n\r\n",
            decoy.len()
        );
        let stream = [stream.as_bytes(), &hello("f", 1000)].concat();
        prop_assert_eq!(names_in(&stream, step).unwrap(), ["a", "b", "c", "d", "e", "f"]);
    }
}

#[test]
fn what_servers_could_read_in_two_ways_is_refused() {
    for rest in [
        "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        "Content-Length: 1\r\nContent-Length: 2\r\n\r\n",
        "Content-Length: +1\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1;x\na\r\n",
        "Transfer-Encoding: chunked\r\n\r\n1\r\nab\r\n",
        "Host : b\r\n\r\n",
        "Host: a\r\n b\r\n\r\n",
        "Host: a@b\r\n\r\n",
    ] {
        assert!(names_in(format!("POST / HTTP/1.1\r\n{rest}").as_bytes(), 7).is_err(), "{rest}");
    }
    let (mut odd_version, warning) = (hello("a", 1000), b"\x15\x03\x01\0\x02\x01\x5a");
    odd_version[1] = 2;
    for stream in [odd_version, [warning, &hello("a", 1000)[..]].concat(), b"GET http://a/\r\n".into()] {
        assert!(names_in(&stream, 1).is_err(), "{stream:?}");
    }
    for stream in
        [" GET / HTTP/1.1\r\n", "GET\t/\thttp/1.1\r\n", "PRI * HTTP/2.0\r\n", "\x16\x03\x01\0\x04\x01\0\0\0"]
    {
        assert!(names_in(stream.as_bytes(), 1).is_err(), "{stream}");
    }
}

#[test]
fn other_protocols_are_never_held_up() {
    for first in ["ping", "SSH-2.0-x\r\n", "*1\r\n", "\0\0\0\x08", "{\"a\": 1}", "EHLO a\r\n", "\r\n"] {
        assert!(
            matches!(Inspector::new(80).inspect(first.as_bytes()), Verdict::Undecided | Verdict::Pass { .. }),
            "{first}"
        );
    }
    assert_eq!(names_in(&vec![b'x'; 3 * MAX_HELD_BYTES], 16 << 10), Ok(vec![]));
}

#[test]
fn a_head_that_never_ends_is_refused() {
    assert!(
        names_in(format!("GET / HTTP/1.1\r\nA: {}", "a".repeat(MAX_HELD_BYTES)).as_bytes(), 4096).is_err()
    );
}
