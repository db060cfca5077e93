//! The checks for the parsers of what MCP clients and servers send.

use bytes::Bytes;
use serde_json::{Value, json};

use sandboxd_parsers::jsonrpc::json::canonical;
use sandboxd_parsers::jsonrpc::{Id, Kind, Line, LineSplitter, Message, Outline, code};

/// An outline has a size limit, which the outline of a line of up to this size never reaches.
const OUTLINED_BYTES: usize = 8 << 10;

/// Checks that a stream gives the same lines, and each line the same outline, however the stream is split.
/// The first byte of `input` selects the size of the pieces.
pub fn check_lines(input: &[u8]) {
    let Some((step, stream)) = input.split_first() else { return };
    let step = usize::from(*step) + 1;
    let (mut splitter, mut lines) = (LineSplitter::default(), Vec::new());
    for mut piece in stream.chunks(step).map(Bytes::copy_from_slice) {
        while let Some(line) = splitter.next(&mut piece) {
            lines.push(line);
        }
        assert!(piece.is_empty());
    }
    lines.push(splitter.take_rest());

    let expected: Vec<_> = stream.split(|byte| *byte == b'\n').collect();
    assert_eq!(lines.len(), expected.len());
    for (line, expected) in lines.iter().zip(expected) {
        assert!(matches!(line, Line::Whole(bytes) if bytes == expected));
        // The fuzzer's lines are too short to be outlined by the splitter, so outline them here as it would.
        let mut outline = Outline::default();
        expected.chunks(step).for_each(|piece| outline.extend(piece));
        let refusal = Message::parse(&Line::TooLong(outline)).unwrap_err();
        assert_eq!([refusal.requests, refusal.responses], Outline::from_bytes(expected).ids());
    }
}

/// Checks that an accepted message is forwarded unchanged as one line, and that its recipient would read it
/// as sandboxd did. For a refused line, checks that each id that was found in it can be answered.
pub fn check_message(input: &[u8]) {
    let message = match Message::parse(&Line::Whole(input.into())) {
        Ok(message) => message,
        Err(refusal) => {
            assert!([code::PARSE_ERROR, code::INVALID_REQUEST].contains(&refusal.code));
            for id in refusal.requests.into_iter().chain(refusal.responses) {
                assert_eq!(parse(&Message::error(Some(&id), "{}")).kind, Kind::Error(id));
            }
            return;
        }
    };
    let line = message.clone().into_line();
    let on_one_line = input.trim_ascii().iter().map(|byte| if b"\r\n".contains(byte) { b' ' } else { *byte });
    assert!(line.iter().copied().eq(on_one_line.chain([b'\n'])));

    let new_id = Id::from_text("new");
    let renamed = message.with_id(new_id.clone());
    for copy in [parse(&renamed.clone().into_line()), renamed] {
        assert_eq!(copy.id(), message.id().and(Some(&new_id)));
        assert_eq!((&copy.method, copy.body()), (&message.method, message.body()));
    }

    // A tree cannot hold every valid message: it has no room for a huge number or half a surrogate pair.
    if let Ok(tree) = serde_json::from_slice(&line) {
        compare_with_tree(&message, &tree);
        if input.len() <= OUTLINED_BYTES {
            let ids = Vec::from_iter(message.id().cloned());
            let is_request = matches!(message.kind, Kind::Request(_));
            let expected = if is_request { [ids, Vec::new()] } else { [Vec::new(), ids] };
            assert_eq!(Outline::from_bytes(input).ids(), expected);
        }
    }
}

/// Checks that sandboxd found the same id, method and body as a parser that builds a tree.
fn compare_with_tree(message: &Message, tree: &Value) {
    assert_eq!(tree["jsonrpc"], "2.0");
    assert_eq!(tree.get("id").map(Value::to_string), message.id().map(Id::to_string));
    assert_eq!(tree["method"].as_str().unwrap_or_default(), message.method);
    let key = match message.kind {
        Kind::Request(_) | Kind::Notification => "params",
        Kind::Result(_) => "result",
        Kind::Error(_) => "error",
    };
    let body = tree.get(key).cloned().unwrap_or_else(|| json!({}));
    let canonical_body = canonical(message.body()).unwrap();
    for text in [message.body(), &canonical_body] {
        assert_eq!(serde_json::from_str::<Value>(text).unwrap(), body);
    }
    assert_eq!(canonical(&canonical_body).unwrap(), canonical_body);
}

fn parse(line: &[u8]) -> Message {
    Message::parse(&Line::Whole(line.into())).unwrap()
}
