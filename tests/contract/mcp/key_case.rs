//! Tests of tool arguments whose keys differ only in case. A server that ignores case would read such
//! arguments differently from the schema or the policy, so they must be refused.

use std::fs;

use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::json;
use tonic::Code;

use super::notes_server;

#[tokio::test]
async fn a_key_in_another_case_cannot_slip_past_a_schema() {
    let public = json!({"type": "string", "pattern": "^/public/"});
    let file = json!({"properties": {"path": public, "kinds": public, "größe": public}});
    let schemas = json!({
        "flat": file,
        "nested": {"properties": {"files": {"items": {"$ref": "#/$defs/file"}}}, "$defs": {"file": file}},
        "anchored": {"$ref": "#file", "$defs": {"a": {"$anchor": "file", "allOf": [file]}, "b": {"properties": {"PATH": {}}}}},
        "branch": {"if": {"required": ["write"]}, "then": file},
        "pattern": {"patternProperties": {"^filePath$": public}},
        "names": {"propertyNames": {"not": {"enum": ["force"]}}},
        "constant": {"not": {"const": {"mode": {"force": true}}}},
        "elsewhere": {"properties": {"PATH": {}, "inner": file}},
        "open": {"type": "object"},
        "map": {"properties": {"path": public, "env": {"additionalProperties": {"type": "string"}}}},
        "both": {"properties": {"n": {}, "N": {}}},
    });
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&notes_server(&kit, json!({"schemas": schemas}), ""));
    let session = daemon.session("notes").await;
    for (tool, arguments) in [
        ("flat", json!({"path": "/public/x", "PATH": "/private/x"})),
        ("flat", json!({"Path": "/private/x"})),
        ("flat", json!({"\u{212a}ind\u{17f}": "/private/x"})),
        ("flat", json!({"GRÖ\u{1e9e}E": "/private/x"})),
        ("flat", json!({"path\u{0}x": "/private/x"})),
        ("nested", json!({"files": [{"path": "/public/x"}, {"pAth": "/private/x"}]})),
        ("nested", json!({"Files": [{"path": "/private/x"}]})),
        ("anchored", json!({"PATH": "/private/x"})),
        ("branch", json!({"WRITE": true, "path": "/private/x"})),
        ("pattern", json!({"filepath": "/private/x"})),
        ("names", json!({"Force": true})),
        ("constant", json!({"mode": {"FORCE": true}})),
        ("elsewhere", json!({"inner": {"PATH": "/private/x"}})),
        ("open", json!({"a": [{"b": {"key": 1, "KEY": 2}}]})),
    ] {
        let outcome = session.call(tool, &arguments).await;
        assert!(outcome.is_err(), "{tool} was called with {arguments}");
        let status = assert_refused(outcome, Code::InvalidArgument, "INVALID_ARGUMENTS");
        assert!(status.message().contains("could be taken for"), "{status}");
    }
    assert_eq!(session.text("seen", "").await.matches("tools/call").count(), 1);

    for (tool, arguments) in [
        ("flat", json!({"path": "/public/x", "other": {"PATH": 1}})),
        ("nested", json!({"files": [{"path": "/public/x"}]})),
        ("pattern", json!({"filePath": "/public/x", "other": 1})),
        ("elsewhere", json!({"PATH": 1, "inner": {"path": "/public/x"}})),
        ("map", json!({"env": {"PATH": "/bin", "http_proxy": "a", "HTTP_PROXY": "a"}})),
        ("both", json!({"n": 1, "N": 2})),
    ] {
        assert_eq!(session.text(tool, arguments).await, "ran");
    }
}

#[tokio::test]
async fn a_key_in_another_case_cannot_slip_past_the_policy() {
    let kit = McpKit::create();
    let rules = r#"permit(principal, action, resource);
        forbid(principal, action == Action::"call_tool", resource)
        when { context.arguments has options && context.arguments.options has "GRÖßE" };
        forbid(principal, action == Action::"call_tool", resource)
        when { context.arguments has files && context.arguments.files.contains({"path": "/private"}) };"#;
    fs::write(kit.path("policy.cedar"), rules).unwrap();
    let entry = notes_server(&kit, json!({}), "check_arguments = false");
    let daemon = Daemon::with_config(&format!("policy.file = {:?}\n{entry}", kit.path("policy.cedar")));
    let session = daemon.session("notes").await;
    for arguments in [
        json!({"files": [{"PATH": "/private"}]}),
        json!({"options": {"größe": 1}}),
        json!({"options": {}, "option\u{17f}": {"GRÖßE": 1}}),
    ] {
        assert_refused(session.call("notes", arguments).await, Code::PermissionDenied, "POLICY_FAILED");
    }
    assert_eq!(session.text("notes", json!({"options": {"other": 1}})).await, "[]");
}
