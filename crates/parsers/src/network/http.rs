//! Parses plain HTTP/1 for `inspector.rs`. It finds the hosts that each request names, and where the request
//! ends, so that the next request on the connection is checked too.

use httparse::{EMPTY_HEADER, Request, Status};

use super::verdict::Verdict;
use sandboxd_model::Host;

const MAX_HEADERS: usize = 256;

/// The part of a request that comes next in the stream.
#[derive(Clone, Copy)]
pub enum Part {
    Head,
    Chunk,
    /// The line break after a chunk's data.
    ChunkEnd,
    Trailer,
}

/// Returns whether a lenient server could treat the first line as a request line, or `None` if more bytes are
/// needed to decide.
pub fn begins_request(bytes: &[u8]) -> Option<bool> {
    let bytes = bytes.trim_ascii_start();
    let end = memchr::memchr(b'\n', bytes);
    let line = &bytes[..end.unwrap_or(bytes.len())];
    let is_token = |byte: &u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    if line.iter().find(|byte| !is_token(byte)).is_some_and(|byte| !byte.is_ascii_whitespace()) {
        return Some(false);
    }
    // Only a complete line is judged, by its last word, because another text protocol may quote a request
    // line.
    let last_word = line.trim_ascii_end().rsplit(u8::is_ascii_whitespace).next().unwrap_or_default();
    let has_prefix = |word: &[u8], start: &[u8]| {
        word.get(..start.len()).is_some_and(|prefix| prefix.eq_ignore_ascii_case(start))
    };
    // An HTTP/0.9 request has no version, but its target can name a host.
    let is_http_0_9 = has_prefix(line, b"GET ") && memchr::memmem::find(last_word, b"://").is_some();
    end.map(|_| has_prefix(last_word, b"HTTP/") || is_http_0_9)
}

/// Parses `part` at the start of `bytes`. Returns the verdict and the next part, which is `None` if another
/// protocol may follow.
pub fn parse_part(part: Part, bytes: &[u8]) -> (Verdict, Option<Part>) {
    let line = memchr::memchr(b'\n', bytes).map(|end| &bytes[..=end]);
    let pass = |count, next| Ok((Verdict::Pass { count, names: Vec::new() }, Some(next)));
    let bad_chunk = "a chunk of its HTTP body is malformed";
    let outcome = match (part, line) {
        (_, None) => Ok((Verdict::Wait, Some(part))),
        (Part::Head, _) => read_head(bytes),
        (Part::Chunk, Some(line)) => match httparse::parse_chunk_size(line) {
            Ok(Status::Complete((length, 0))) if line[0].is_ascii_hexdigit() => {
                pass(length as u64, Part::Trailer)
            }
            Ok(Status::Complete((length, size @ 1..))) => {
                pass(size.saturating_add(length as u64), Part::ChunkEnd)
            }
            _ => Err(bad_chunk),
        },
        (Part::ChunkEnd, Some(b"\r\n")) => pass(2, Part::Chunk),
        (Part::Trailer, Some(b"\r\n")) => pass(2, Part::Head),
        (Part::Trailer, Some(line)) if line.ends_with(b"\r\n") => pass(line.len() as u64, Part::Trailer),
        _ => Err(bad_chunk),
    };
    outcome.unwrap_or_else(|why| (Verdict::Malformed(why), Some(part)))
}

fn read_head(bytes: &[u8]) -> Result<(Verdict, Option<Part>), &'static str> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut request = Request::new(&mut headers);
    let Status::Complete(length) = request.parse(bytes).map_err(|_| "its HTTP request is malformed")? else {
        return Ok((Verdict::Wait, Some(Part::Head)));
    };
    let values = |name: &str| {
        let named = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
        named.map(|header| str::from_utf8(header.value).unwrap_or("?")).collect::<Vec<_>>()
    };

    // If the request target names a host, a server uses that host instead of the Host header.
    let (is_tunnel, target) = (request.method == Some("CONNECT"), request.path.unwrap_or_default());
    let in_target = match target.split_once("://") {
        _ if is_tunnel => Some(target),
        _ if target.starts_with('/') || target == "*" => None,
        Some((_, rest)) => rest.split(['/', '?']).next(),
        None => return Err("the target of its HTTP request is malformed"),
    };
    let names = values("host").into_iter().chain(in_target).map(Host::from_authority).collect::<Option<_>>();
    let names = names.ok_or("its HTTP Host is malformed")?;

    // An ambiguous length is refused. If servers could disagree on where the body ends, a second request
    // could be smuggled in it.
    let may_switch = is_tunnel || !values("upgrade").is_empty();
    let (body, next) = match (&values("content-length")[..], &values("transfer-encoding")[..]) {
        ([], []) => (Some(0), (!may_switch).then_some(Part::Head)),
        ([digits], []) => (
            digits.parse::<u64>().ok().filter(|_| !digits.starts_with('+')),
            (!may_switch).then_some(Part::Head),
        ),
        ([], [coding]) if coding.eq_ignore_ascii_case("chunked") && request.version == Some(1) => {
            (Some(0), Some(Part::Chunk))
        }
        _ => (None, None),
    };
    let count = body.ok_or("the length of its HTTP body is unclear")?.saturating_add(length as u64);
    Ok((Verdict::Pass { count, names }, next))
}
