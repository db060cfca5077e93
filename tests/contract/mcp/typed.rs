//! Tests of the typed MCP RPCs, such as `CallTool`, which serve a caller that has no MCP client.

use std::time::Duration;

use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::json;
use tonic::Code;

#[tokio::test]
async fn handshake_and_stateless_servers_connect_however_they_react_to_the_discovery_probe() {
    let kit = McpKit::create();
    let modes = ["handshake", "stateless", "deaf", "brittle"];
    // These two servers start so slowly that the daemon sends `initialize` before they answer the discovery
    // probe.
    let slow = ["stateless", "brittle"].map(|mode| {
        let command =
            format!("command = ['sh', '-c', 'sleep 3; exec python3 -B $0 {mode}', {:?}]", kit.path("kit.py"));
        kit.config_entry(&format!("slow-{mode}"), mode, &command)
    });
    let daemon =
        Daemon::with_config(&(modes.map(|mode| kit.config_entry(mode, mode, "")).concat() + &slow.concat()));
    for server in modes.into_iter().chain(["slow-stateless", "slow-brittle"]) {
        let session = daemon.session(server).await;
        let revision = if server.ends_with("stateless") { "2026-07-28" } else { "2025-06-18" };
        assert_eq!(session.session.protocol_version, revision, "{server}");
        assert!(session.tools().await.unwrap().contains(&"echo".into()));
        assert_eq!(session.text("echo", "{\n\"text\": \"hi\"\n}").await, "hi");
        session.stop().await.unwrap();
        assert!(daemon.client().list().await.is_empty());
        assert_refused(session.tools().await, Code::NotFound, "SESSION_NOT_FOUND");
    }
}

#[tokio::test]
async fn a_timeout_and_a_crash_are_endings_and_the_next_call_works() {
    let kit = McpKit::create();
    let daemon = Daemon::with_config(&kit.config_entry("kit", "stateless", ""));
    let session = daemon.session("kit").await;
    let timed_out = session.call_with_timeout("hang", "", Some(Duration::from_millis(100))).await.unwrap();
    assert_eq!((timed_out.ending(), timed_out.is_error), (ToolEnding::TimedOut, true));
    assert!(daemon.client().list().await.is_empty());
    let lost = session.call("crash", "").await.unwrap();
    assert!(lost.ending() == ToolEnding::Lost && lost.message.contains("the last words"), "{lost:?}");
    assert!(session.text("converse", "").await.contains("-32601"));
    let unfinished = session.call("reply", json!({"resultType": "input_required"})).await.unwrap();
    assert_eq!((unfinished.ending(), unfinished.is_error), (ToolEnding::InputRequired, true));
    let too_long = session.call_with_timeout("hang", "", Some(scaled_secs(61))).await;
    assert_eq!(error_field(&assert_refused(too_long, Code::InvalidArgument, "INVALID_FIELD")), "timeout");
}

#[tokio::test]
async fn cancel_only_leaves_the_server_running_and_says_so() {
    let kit = McpKit::create();
    let daemon = kit.daemon("on_timeout = 'cancel'");
    let session = daemon.session("kit").await;
    let timed_out = session.call_with_timeout("hang", "", Some(Duration::from_millis(100))).await.unwrap();
    assert!(
        timed_out.ending() == ToolEnding::TimedOut && timed_out.message.contains("may continue"),
        "{timed_out:?}"
    );
    assert!(session.text("seen", "").await.contains(r#""tools/call hang", "notifications/cancelled""#));
}

#[tokio::test]
async fn calls_at_once_each_get_their_own_answer_of_any_size() {
    let kit = McpKit::create();
    let daemon = kit.daemon("");
    let session = daemon.session("kit").await;
    let echo = async |text: String| assert!(session.text("echo", json!({"text": text})).await == text);
    futures_util::future::join_all((0..50).map(|number| echo(number.to_string()))).await;
    echo("x".repeat(17 << 20)).await;
}

#[tokio::test]
async fn only_its_creator_can_use_a_session_and_only_an_admin_can_pin_or_install() {
    let kit = McpKit::create();
    let daemon = kit.daemon("callers = ['*']");
    let own = daemon.client_as(1001).start_session(launch_by_name("kit")).await.unwrap();
    assert_eq!(own.text("echo", json!({"text": "hi"})).await, "hi");
    let other = TypedSession { client: daemon.client_as(1002), session: own.session.clone() };
    let log = ReadMcpLogRequest { source: Some(read_mcp_log_request::Source::Server("kit".into())) };
    for outcome in [
        other.tools().await.map(drop),
        other.call("seen", "").await.map(drop),
        other.stop().await,
        other.client.mcp().read_mcp_log(log).await.map(drop),
    ] {
        assert_refused(outcome, Code::NotFound, "SESSION_NOT_FOUND");
    }
    let pin = own
        .client
        .mcp()
        .pin_mcp_server(PinMcpServerRequest { launch: Some(launch_by_name("kit")), ..Default::default() })
        .await;
    assert_refused(pin, Code::PermissionDenied, "ADMIN_ONLY");
    let install = own.client.mcp().install_mcp_server(InstallMcpServerRequest { server: "kit".into() }).await;
    assert_refused(install, Code::PermissionDenied, "ADMIN_ONLY");
}

#[tokio::test]
async fn a_session_that_is_forgotten_ends_after_its_ttl() {
    let _lock = lock_for_short_timeouts().await;
    let kit = McpKit::create();
    let daemon = kit.daemon(&format!("ttl = {}", scaled_secs(3).as_secs()));
    let session = daemon.session("kit").await;
    eventually("its server is gone", async || daemon.client().list().await.is_empty()).await;
    assert_refused(session.tools().await, Code::NotFound, "SESSION_NOT_FOUND");
}
