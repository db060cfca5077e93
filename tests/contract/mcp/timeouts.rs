//! Tests that the error for a tool call's timeout names the hosts that the server was denied.

use sandboxd_tests::internet::*;
use sandboxd_tests::mcp::*;
use serde_json::json;

#[tokio::test]
async fn a_timeout_names_each_host_that_was_recently_denied() {
    let (internet, kit) = (Internet::start(), McpKit::create());
    // The lookups come before the call, so that a slow host cannot let the timeout overtake them.
    let script = "getent ahostsv4 api.test; getent ahostsv4 open.test; exec python3 -B $0";
    let keys =
        format!("command = ['sh', '-c', '{script}', {:?}]\ncheck_arguments = false", kit.path("kit.py"));
    let entry = |mode| kit.config_entry(mode, "", &format!("{keys}\ntimeout = 1\non_timeout = '{mode}'"));
    let daemon = internet.daemon(&(entry("kill") + &entry("cancel")));
    let check = async |server| {
        let text = daemon.relay(server).await.text("shell", json!({"line": "sleep 60"})).await;
        assert!(text.contains("timed out"), "{text}");
        for host in ["api.test", "open.test"] {
            assert_eq!(text.matches(&format!("\"{host}\" in `allow`")).count(), 1, "{text}");
        }
    };
    tokio::join!(check("kill"), check("cancel"));
}
