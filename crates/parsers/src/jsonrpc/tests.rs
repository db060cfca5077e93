//! Tests that valid messages pass unchanged, and that ambiguous or oversized ones are refused.

use bytes::Bytes;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use sandboxd_model::limits::{MCP_DEPTH, MCP_MESSAGE_BYTES};

fn parse(text: &str) -> Result<Message, InvalidMessage> {
    Message::parse(&Line::Whole(text.into()))
}

fn request(rest: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0",{rest},"id":7}}"#)
}

fn any_json() -> impl Strategy<Value = Value> {
    let text = r#"[a"\\:,{}\[\]é\n]{0,5}"#;
    prop_oneof![any::<i64>().prop_map(Value::from), text.prop_map(Value::from)].prop_recursive(
        4,
        30,
        4,
        move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((text, inner), 0..4).prop_map(Value::from_iter),
            ]
        },
    )
}

proptest! {
    #[test]
    fn any_valid_message_passes_unchanged_and_its_outline_has_its_id(params in any_json(), other in any_json()) {
        let text = json!({"other": other, "jsonrpc": "2.0", "method": "m", "params": params, "id": "x\""}).to_string();
        let message = parse(&text).unwrap();
        prop_assert_eq!(message.body(), params.to_string());
        let renamed = message.with_id(Id::random());
        prop_assert_eq!(renamed.body(), message.body());
        prop_assert_eq!(message.into_line(), text.clone() + "\n");
        prop_assert_eq!(parse(&format!("[{text}]")).unwrap_err().requests, [Id::from_text("x\"")]);
    }

    #[test]
    fn no_text_causes_a_panic(text in r#"[{}\[\]":,\\a1 é]{0,24}"#) {
        prop_assert!(parse(&text).is_err());
    }
}

#[test]
fn what_a_tree_would_change_or_refuse_passes_unchanged() {
    let text = request(r#""result":{"big":123456789012345678901234567890,"huge":1e999,"half":"\ud83d"}"#);
    assert_eq!(parse(&text).unwrap().into_line(), text + "\n");
}

#[test]
fn what_parsers_could_read_in_two_ways_is_refused_by_its_id() {
    for rest in [
        r#""method":"ping","method":"tools/call""#,
        r#""method":"ping","m\u0065thod":"tools/call""#,
        r#""method":"ping","METHOD":"tools/call""#,
        r#""method":"ping","method\u0000":"tools/call""#,
        r#""method":"ping","paramſ":{}"#,
        r#""method":"ping","params":{"a":[{"b":1,"b":2}]}"#,
        r#""method":"ping","params":{"a":{"\u0024serde_json::private::RawValue":"1"}}"#,
        &format!(r#""method":"{}""#, "m".repeat(513)),
        r#""method":"Tools/Call""#,
        r#""method":"tools/call ""#,
        r#""method":"tools/call\u0000""#,
        r#""method":"ping","result":{}"#,
        r#""method":"ping","params":{"a":NaN}"#,
    ] {
        assert_eq!(parse(&request(rest)).unwrap_err().requests, [Id::parse("7").unwrap()], "{rest}");
    }
    assert!(parse(r#"{"jsonrpc":"2.0","method":"tools/call"}"#).is_err());
}

#[test]
fn a_byte_order_mark_and_null_members_that_do_not_apply_are_removed() {
    for (loose, clean) in [
        (r#""result":{"error":null},"error":null"#, r#""result":{"error":null}"#),
        (r#""\u0065rror" : null , "result":1"#, r#""result":1"#),
        (r#""result":null,"error":{"code":1}"#, r#""error":{"code":1}"#),
        (r#""result":null,"error":null"#, r#""result":null"#),
        (r#""method":null,"params":null,"result":1,"error":null"#, r#""result":1"#),
        (r#""method":"ping","result":null,"error":null"#, r#""method":"ping""#),
    ] {
        let line = parse(&format!("\u{feff}{}", request(loose))).unwrap().into_line();
        assert_eq!(String::from_utf8_lossy(&line).replace(' ', ""), request(clean) + "\n");
    }
    let first = parse(r#"{ "error":null ,"jsonrpc":"2.0","result":1,"id":7}"#).unwrap();
    assert_eq!(first.into_line(), request(r#""result":1"#) + "\n");
    for ambiguous in
        [r#""error":null,"error":{},"result":1"#, r#""Error":null,"result":1"#, r#""result":1,"error":0"#]
    {
        assert_eq!(parse(&format!("\u{feff}{}", request(ambiguous))).unwrap_err().responses.len(), 1);
    }
}

#[test]
fn a_carriage_return_cannot_start_a_line() {
    let line = parse(&request("\"method\":\"ping\",\"x\":\r{}\r")).unwrap().into_line();
    assert!(!line.contains(&b'\r'));
}

#[test]
fn nesting_passes_up_to_the_limit() {
    let nested = |depth| parse(&request(&format!(r#""result":{}{}"#, "[".repeat(depth), "]".repeat(depth))));
    assert!(nested(MCP_DEPTH - 1).is_ok());
    assert_eq!(nested(MCP_DEPTH).unwrap_err().responses.len(), 1);
    assert_eq!(nested(100_000).unwrap_err().responses.len(), 1);
}

#[test]
fn a_line_passes_up_to_the_limit_and_the_next_is_unharmed() {
    let padding = MCP_MESSAGE_BYTES - request(r#""result":"""#).len();
    let line = |length| request(&format!(r#""result":"{}""#, "x".repeat(length))) + "\n";
    let (stream, mut lines, mut parsed) =
        ([line(padding), line(padding + 1), line(0)].concat(), LineSplitter::default(), vec![]);
    for mut chunk in stream.as_bytes().chunks(100_000).map(Bytes::copy_from_slice) {
        while let Some(line) = lines.next(&mut chunk) {
            parsed.push(Message::parse(&line).map(drop).map_err(|invalid| invalid.responses.len()));
        }
    }
    assert_eq!(parsed, [Ok(()), Err(1), Ok(())]);
}
