//! Tests that a name resolves to its real address in a Run, and that the rules still apply to it by name. The
//! suite `sdks` has the test with `mcp-server-fetch`.

use sandboxd_tests::internet::*;
use sandboxd_tests::*;

use crate::egress::denials;

/// Returns the targets of the allowed lookups or connections in the audit log.
async fn audited(run: &TestRun, action: &str) -> Vec<String> {
    let records = run.client.audit_records(action).await;
    let allowed = records.iter().filter(|record| record["outcome"] == "allowed");
    allowed.map(|record| record["target"].as_str().unwrap().to_owned()).collect()
}

/// Returns the address at which each connection since the last check reached the mock internet.
fn servers_reached(internet: &Internet) -> Vec<String> {
    let observations = internet.take_observations().into_iter();
    let connections = observations.filter(|observation| observation.description == "connection");
    connections.map(|observation| observation.address.to_string()).collect()
}

/// Prints the Python expressions in `list`, and returns the output.
async fn print(run: &TestRun, list: &str) -> String {
    run.exec_net_program(&format!("print({list})")).await.success()
}

#[tokio::test]
async fn a_name_gets_its_real_address_which_stands_for_it_even_after_a_restart() {
    let internet = Internet::start();
    let mut daemon = internet.daemon("");
    let request = request_allowing(&["open.test:7", "six.test:7"]);
    let (run, other) =
        (internet.run(daemon.client(), request.clone()).await, internet.run(daemon.client(), request).await);
    internet.point("open.test", &[FORBIDDEN, SERVER_V6, SERVER]);
    assert_eq!(
        print(&run, "addresses('open.test'), addresses('six.test')").await,
        format!("{SERVER} {SERVER_V6}")
    );
    assert_eq!(audited(&run, "lookup").await, ["open.test", "six.test"]);
    let connect = "result_or_error(tcp_exchange, SERVER), result_or_error(tcp_exchange, SERVER_V6)";
    assert_eq!(print(&other, connect).await, "ECONNREFUSED ECONNREFUSED");

    daemon.kill();
    daemon.restart();
    let run = run.with_client(daemon.client());
    assert_eq!(print(&run, connect).await, "hello hello");
    assert_eq!(audited(&run, "connect").await, ["open.test:7", "six.test:7"]);
    assert_eq!(servers_reached(&internet), [SERVER, SERVER_V6]);
}

#[tokio::test]
async fn a_denied_ipv6_query_or_apts_srv_query_is_in_the_audit_log_but_not_in_the_result() {
    let internet = Internet::start();
    let daemon = internet.daemon("");
    let run = internet.run(daemon.client(), request_allowing(&["open.test"])).await;
    for query in ["[b'forbidden', b'test'], kind=28", "[b'_http', b'_tcp', b'open', b'test'], kind=33"] {
        let outcome = run.exec_net_program(&format!("print(ask_name_server(dns_query({query})))")).await;
        assert_eq!(outcome.success(), "no such name");
        assert_eq!(outcome.result.denials, []);
    }
    run.destroy().await.unwrap();
    let records = run.client.audit_records("lookup").await;
    for name in ["forbidden.test", "_http._tcp.open.test"] {
        let is_denial =
            |record: &serde_json::Value| record["outcome"] == "denied" && record["target"] == name;
        assert!(records.iter().any(is_denial), "{records:?}");
    }
}

#[tokio::test]
async fn names_that_share_an_address_keep_their_own_ports_and_are_revoked_separately() {
    let internet = Internet::start();
    let daemon = internet.daemon("");
    let rules = ["a.wild.test", "b.wild.test", "ssh.wild.test:22"];
    let run = internet.run(daemon.client(), request_allowing(&rules)).await;
    let program = "print(*{addresses(name + '.wild.test') for name in ('a', 'ssh', 'b')})
print(tcp_exchange(SERVER, 22, b''), result_or_error(tcp_exchange, SERVER, 7),
    result_or_error(tls_connect, SERVER, 'ssh.wild.test'))
a, b = (tls_connect(SERVER, name + '.wild.test') for name in 'ab')
print('connected')
print(result_or_error(a.recv, 1) in ('reset', b''), exchange(b, request('b.wild.test')))
print(result_or_error(tcp_exchange, SERVER, 80, request('a.wild.test')))";
    let mut events = run.stream(net_program(program)).await;
    events.read_until("connected").await;
    let remove_rules = vec!["a.wild.test".into()];
    run.update_egress(UpdateEgressRequest { remove_rules, ..Default::default() }).await.unwrap();
    let outcome = events.finish().await;
    assert_eq!(
        outcome.success(),
        format!("{SERVER}\ngreetings ECONNREFUSED reset\nconnected\nTrue HTTP/1.1 200 OK\nreset")
    );
    let expected = [
        ("b.wild.test:7", "b.wild.test:7"),
        ("ssh.wild.test:443", "ssh.wild.test"),
        ("a.wild.test:443", "a.wild.test"),
        ("a.wild.test:80", "a.wild.test"),
    ];
    assert_eq!(
        denials(&outcome.result),
        expected.map(|(to, rule)| (to.to_owned(), DenialReason::NotAllowed, rule))
    );
    let connections = audited(&run, "connect").await;
    assert!(
        ["ssh.wild.test:22", "a.wild.test:443"].iter().all(|to| connections.contains(&to.to_string())),
        "{connections:?}"
    );
}

#[tokio::test]
async fn each_secret_goes_to_its_own_name_at_a_shared_address_and_no_placeholder_goes_out() {
    let internet = Internet::start();
    let daemon = internet.daemon("profiles.default.secrets = ['TOKEN']");
    let secrets = vec![Secret {
        name: "OWN".into(),
        value: Some("the-callers-own-token".into()),
        hosts: vec!["own.wild.test".into()],
        ..Default::default()
    }];
    let request = CreateRunRequest { secrets, ..request_allowing(&["api.test", "open.test", "*.wild.test"]) };
    let run = internet.run(daemon.client(), request).await;
    internet.point("spare.wild.test", &[SERVER, OTHER_SERVER]);
    let look_up = "*map(addresses, ('api.test', 'own.wild.test', 'spare.wild.test', 'open.test'))";
    assert_eq!(print(&run, look_up).await, format!("{SERVER} {SERVER} {OTHER_SERVER} 198.18.1.3"));

    let program = "for name, secret in ('api.test', 'TOKEN'), ('own.wild.test', 'OWN'):
    header = f'Authorization: Bearer {os.environ[secret]}\\r\\n'
    print(exchange(tls_connect(SERVER, name), request(name, headers=header)))
print(*tls_connect('open.test').getpeercert()['issuer'][0][0])";
    assert_eq!(
        run.exec_net_program(program).await.success(),
        "HTTP/1.1 200 OK\nHTTP/1.1 200 OK\ncommonName mock internet"
    );
    let mut requests = internet.take_observations();
    requests.retain(|observation| observation.description.starts_with("GET"));
    let [first, second] = [0, 1].map(|index| &requests[index].description);
    assert!(first.contains("api.test") && first.contains(TOKEN), "{first}");
    assert!(second.contains("own.wild.test") && second.contains("the-callers-own-token"), "{second}");
}

#[tokio::test]
async fn a_pinned_address_follows_its_name_and_is_checked_each_time() {
    let internet = Internet::start();
    internet.add_address(UNASSIGNED);
    let daemon =
        Daemon::with_config(&internet.config("").replace("/48'", &format!("/48', '{UNASSIGNED}/128'")));
    let run = internet.run(daemon.client(), request_allowing(&["*.wild.test:7"])).await;
    let check = "result_or_error(addresses, 'a.wild.test'), result_or_error(tcp_exchange, SERVER)";
    for (now, expected) in [
        (SERVER, "192.0.2.10 hello"),
        (OTHER_SERVER, "192.0.2.10 hello"),
        (FORBIDDEN, "no such name ECONNREFUSED"),
    ] {
        internet.point("a.wild.test", &[now]);
        assert_eq!(print(&run, check).await, expected);
    }
    assert_eq!(servers_reached(&internet), [SERVER, OTHER_SERVER]);

    // An address that a program has found to be public must not lead to an internal server.
    let check = format!("addresses('b.wild.test'), result_or_error(tcp_exchange, '{UNASSIGNED}')");
    for (now, expected) in [(UNASSIGNED, "hello"), (SERVER_V6, "ECONNREFUSED")] {
        internet.point("b.wild.test", &[now]);
        assert_eq!(print(&run, &check).await, format!("{now} {expected}"));
    }
}

#[tokio::test]
async fn a_name_that_leaves_a_shared_address_takes_only_its_own_connections_along() {
    let internet = Internet::start();
    let daemon = internet.daemon("");
    for other in ["open.test:7", "192.0.2.10:7"] {
        let run = internet.run(daemon.client(), request_allowing(&["a.wild.test:7", other])).await;
        internet.point("a.wild.test", &[SERVER]);
        print(&run, "result_or_error(addresses, 'open.test'), addresses('a.wild.test')").await;
        internet.point("a.wild.test", &[OTHER_SERVER]);
        let check = "addresses('a.wild.test'), tcp_exchange('a.wild.test'), tcp_exchange(SERVER)";
        assert_eq!(print(&run, check).await, format!("{OTHER_SERVER} hello hello"));
        assert_eq!(servers_reached(&internet), [OTHER_SERVER, SERVER], "{other}");
    }
}

#[tokio::test]
async fn a_proxy_is_asked_for_the_name_that_the_client_wants() {
    let internet = Internet::start();
    let daemon = internet.daemon("egress.proxy = 'me:p%40ss@filed.test:3128'");
    let run = internet.run(daemon.client(), request_allowing(&["*.wild.test"])).await;
    // Only the proxy can resolve missing.wild.test. The request's first line arrives in two pieces.
    let program = "print(*(addresses(name + '.wild.test') for name in ('a', 'b', 'missing')))
peer = socket.create_connection((SERVER, 80))
peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
peer.sendall(b'GE')
print(exchange(peer, request('a.wild.test')[2:]))";
    assert_eq!(
        run.exec_net_program(program).await.success(),
        format!("{SERVER} {SERVER} 198.18.1.2\nHTTP/1.1 200 OK")
    );
    let observations = internet.take_observations();
    let last_tunnel = observations.iter().rfind(|observation| observation.description.starts_with("CONNECT"));
    assert!(last_tunnel.unwrap().description.starts_with("CONNECT a.wild.test:80 "), "{observations:?}");
}
