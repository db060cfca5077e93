//! Tests of the limits that take thousands of sessions, requests or connections to reach. Each test checks
//! the last one that is accepted and the first one that is refused.

use futures_util::{StreamExt, stream};
use sandboxd_tests::mcp::*;
use sandboxd_tests::remote::Authority;
use sandboxd_tests::*;
use serde_json::json;

#[tokio::test]
async fn a_caller_has_1024_mcp_sessions() {
    let daemon = Daemon::with_config(
        "mcp.cat = { command = ['cat'], disk = '8M', memory = '16M' }\ncapacity.max_runs = 2000",
    );
    let client = daemon.client();
    let open = async || {
        let launch = RelayMcpRequest {
            part: Some(relay_mcp_request::Part::Launch(launch_by_name("cat"))),
            resume: None,
        };
        client.mcp().relay_mcp(stream::iter([launch]).chain(stream::pending())).await
    };
    let mut sessions = Vec::new();
    for _ in 0..1024 {
        sessions.push(open().await.unwrap());
    }
    assert_refused_at_bound(open().await, "HOST_FULL", 1024);
    daemon.run().await;
}

#[tokio::test]
async fn an_mcp_message_may_have_32_mib_and_a_session_1024_open_requests() {
    let kit = McpKit::create();
    std::fs::write(kit.path("deaf.py"), "from kit import *\nserver = Server()\nserver.on('ping')(lambda _: {})\nserver.on('wait')(lambda _: None)\nserver.serve()").unwrap();
    let daemon = kit.daemon(&format!("command = ['python3', '-B', {:?}]", kit.path("deaf.py")));
    let mut client = daemon.relay("kit").await;
    let mut send = async |size: usize| {
        let ping = |padding| {
            json!({"jsonrpc": "2.0", "id": "large", "method": "ping", "params": {"a": "x".repeat(padding)}})
                .to_string()
        };
        client.write(ping(size - ping(0).len())).await;
        client.read().await
    };
    assert_eq!(send(32 << 20).await["result"], json!({}));
    assert!(send((32 << 20) + 1).await["error"]["message"].as_str().unwrap().contains("longer than 32MiB"));

    for _ in 0..1024 {
        client.send("wait", json!({})).await;
    }
    let refusal = client.ask("wait", json!({})).await;
    assert!(refusal["error"]["message"].as_str().unwrap().contains("1024 requests are open"), "{refusal}");
}

#[tokio::test]
async fn the_remote_port_has_2048_connections_and_tells_the_next_why_not() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit }).unwrap();
    let authority = Authority::start();
    let daemon = Daemon::with_config(&authority.config());
    let identity = authority.issue("alice", Authority::subject("acme", "alice", ""));
    let connect = async || {
        let client = authority.client(Some(identity.clone()));
        client.host().get_host(GetHostRequest {}).await.map(|_| client)
    };
    let mut clients = Vec::new();
    for _ in 0..2048 {
        clients.push(connect().await.unwrap());
    }
    let one_more = authority.client(Some(identity.clone()));
    assert_refused_at_bound(one_more.host().get_host(GetHostRequest {}).await, "QUOTA_EXCEEDED", 2048);
    daemon.client().host().get_host(GetHostRequest {}).await.unwrap();
    clients.pop();
    eventually("there is room", async || one_more.host().get_host(GetHostRequest {}).await.is_ok()).await;
}
