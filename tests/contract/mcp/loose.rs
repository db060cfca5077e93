//! Tests of servers whose schemas or messages are not quite valid, but which real clients accept.

use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::{Value, json};
use tonic::Code;

use super::{cli, notes_server};

/// Each case has the schema of the argument `x`, the values that must pass, and those that must be refused.
fn cases() -> Value {
    let broken = json!({"type": "string", "pattern": "*.txt"});
    json!([
        [{"pattern": r"^[\w-.]+$"}, ["a-b.c"], ["a/b"]],
        [{"pattern": r"^(?!b)[.-\d\s-_]+\Z"}, ["1-. _"], ["/"]],
        [{"pattern": r"^{\<a\>}[^]\é$"}, ["{<a>}\né"], ["a"]],
        [{"type": "string", "pattern": "^[[:alpha:]]+$"}, ["ab"], [1]],
        [{"type": "string", "pattern": "/^a$/"}, ["a"], [1]],
        [broken, ["a.txt"], [1]],
        [{"items": [{"type": "integer"}, {"type": "string"}], "additionalItems": false}, [[1, "a"]], [["a"], [1, "a", 2]]],
        [{"minimum": 0, "exclusiveMinimum": true, "maximum": 9, "exclusiveMaximum": false}, [9], [0, 10]],
        [{"properties": {"a": {"required": true}, "b": {"required": false}}}, [{"a": 1}], [{"b": 1}]],
        [{"required": ["a", "a"], "properties": [], "description": null, "id": "x y"}, [{"a": 1}], [{}]],
        [{"type": "any", "maxLength": 1}, ["a", 5], ["ab"]],
        [{"type": ["STRING", "string"], "minLength": "2", "enum": null}, ["a"], [1]],
        [{"type": "string", "enum": ["a"], "nullable": true}, ["a", null], ["b"]],
        [{"properties": {"a": "string", "b": {"type": "null"}}, "additionalProperties": false}, [{"a": 1}], [{"b": 1}, {"c": 1}]],
        [{"$ref": "#/$defs/missing", "type": "object"}, [{"X": 1}], [1]],
        [{"$ref": "https://example.com/schema.json", "type": "integer"}, [1], ["a"]],
        [{"$id": "Node", "type": "object", "properties": {"next": {"$ref": "Node"}, "name": broken}}, [{"next": {"name": "a"}}], [{"next": {"name": 1}}]],
        [{"dependencies": {"a": ["b"], "c": {"properties": {"d": broken}}}}, [{"a": 1, "b": 1}], [{"a": 1}, {"c": 1, "d": 1}]],
        [{"not": broken, "maxLength": 3}, ["a"], ["long"]],
        [{"not": {"$ref": "#/$defs/indirect"}, "maxLength": 3}, ["a"], ["long"]],
        [{"not": {"pattern": r"^[\w-.]+$"}}, ["/"], ["a"]],
        [{"oneOf": [broken, {"const": "all"}]}, ["a.txt", "all"], [1]],
        [{"oneOf": [{"minimum": 2}, {"maximum": 4}], "type": "float"}, [1, 5], [3]],
        [{"if": broken, "then": {"minLength": 5}, "else": {"maxLength": 1}}, ["a.txt", "a"], ["abc"]],
        [{"contains": broken, "maxContains": 1}, [["a.txt", "b"]], [[1]]],
        [{"patternProperties": {"*.txt": {}, r"^[\d-x]$": {"type": "null"}}, "additionalProperties": false}, [{"a.txt": 1}], [{"x": 1}]],
        [{"allOf": [{"$ref": "#/missing"}], "unevaluatedProperties": false, "required": ["a"]}, [{"a": 1}], [{}]],
        [{"properties": {"path": broken}, "unevaluatedProperties": false}, [{"path": "a"}], [{"b": 1}]],
        [{"properties": {"path": broken}}, [{"path": "a"}], [{"PATH": 1}]],
    ])
}

#[tokio::test]
async fn only_the_broken_keyword_of_a_schema_is_skipped() {
    let cases = cases();
    let cases = cases.as_array().unwrap().iter().enumerate();
    let definitions = json!({"indirect": {"$ref": "#/$defs/a%20b"}, "a b": {"pattern": "*.txt"}});
    let mut schemas = Value::from_iter(cases.clone().map(|(index, case)| {
        (format!("t{index}"), json!({"properties": {"x": case[0]}, "$defs": definitions}))
    }));
    schemas["dialect"] = json!({"$schema": "https://example.com/own", "required": ["a"]});
    schemas["none"] = Value::Null;
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&notes_server(&kit, json!({"schemas": schemas}), ""));
    let session = daemon.session("notes").await;
    for (index, case) in cases {
        for value in case[1].as_array().unwrap() {
            let outcome = session.call(&format!("t{index}"), json!({"x": value})).await;
            assert!(outcome.is_ok(), "{} refused {value}: {outcome:?}", case[0]);
        }
        for value in case[2].as_array().unwrap() {
            let outcome = session.call(&format!("t{index}"), json!({"x": value})).await;
            assert!(outcome.is_err(), "{} accepted {value}", case[0]);
            let status = assert_refused(outcome, Code::InvalidArgument, "INVALID_ARGUMENTS");
            assert!(!status.message().contains("cannot be used"), "{status}");
        }
    }
    assert_eq!(session.text("none", "").await, "ran");
    assert_eq!(session.text("dialect", json!({"a": 1})).await, "ran");
    assert!(session.call("dialect", "").await.unwrap_err().message().contains("required"));

    let log = cli(&daemon, &["mcp", "logs", "notes"]).1;
    let about = |tool: &str| Vec::from_iter(log.lines().filter(|line| line.contains(&format!("\"{tool}\""))));
    assert!(about("t0").is_empty(), "{log}");
    assert!(matches!(about("t5")[..], [line] if line.contains("#/properties/x/pattern")), "{log}");
}

#[tokio::test]
async fn a_client_gets_a_clean_answer_from_a_server_that_writes_nulls_and_a_byte_order_mark() {
    let kit = McpKit::create();
    let loose = KIT_PY.replace(
        r#"return json.dumps({"jsonrpc": "2.0", **message})"#,
        r#"return "\ufeff" + json.dumps({"error": None, "jsonrpc": "2.0", "result": None, **message})"#,
    );
    assert_ne!(loose, KIT_PY);
    std::fs::write(kit.path("kit.py"), loose).unwrap();
    let daemon = kit.daemon("env.PYTHONUTF8 = '1'");
    let mut client = daemon.relay("kit").await;
    let keys = |message: Value| Vec::from_iter(message.as_object().unwrap().keys().cloned()).join(" ");
    let answer = client.ask("tools/call", json!({"name": "echo", "arguments": {"text": "hi"}})).await;
    assert_eq!(result_text(&answer["result"]), "hi");
    assert_eq!(keys(answer), "jsonrpc result id");
    assert_eq!(keys(client.ask("server/discover", json!({})).await), "error jsonrpc id");
}
