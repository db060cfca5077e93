//! Tests that a call which fails on a port of its own loopback is told about host ports. A private network
//! namespace stands in for the host's.

use std::net::TcpListener;

use sandboxd_tests::*;

use super::hints::{assert_fails_without_hint, assert_hint};

const CONNECT: &str = "import socket; socket.create_connection(('127.0.0.1', 5432))";

#[tokio::test]
async fn the_hint_names_the_port_and_does_not_depend_on_what_the_host_serves() {
    isolate_network();
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let connect = async || run.exec(argv(&["python3", "-c", CONNECT])).await;
    let without_server = connect().await;
    assert_hint(&without_server, &["`--host-port 5432`"]);
    let server = TcpListener::bind(("127.0.0.1", 5432)).unwrap();
    assert_eq!(connect().await.result.message, without_server.result.message);

    for script in
        ["curl -s localhost:5432", "curl localhost:$((5431 + 1))", "bash -c ': </dev/tcp/localhost/5432'"]
    {
        assert_hint(&run.exec(shell(script)).await, &["`--host-port 5432`"]);
    }
    let unnamed = "import socket; address = ('localhost', int('5432')); socket.create_connection(address)";
    assert_hint(&run.exec(argv(&["python3", "-c", unnamed])).await, &["`--host-port PORT`"]);

    run.update_egress(UpdateEgressRequest { add_host_ports: vec![5432], ..Default::default() })
        .await
        .unwrap();
    connect().await.success();
    drop(server);
    eventually("it is refused", async || connect().await.result.exit_code == Some(1)).await;
    assert_fails_without_hint(&connect().await);
}

#[tokio::test]
async fn a_program_that_waits_for_its_own_server_gets_no_hint() {
    isolate_network();
    let daemon = Daemon::start();
    let run = daemon.run().await;
    assert_eq!(run.exec(shell("curl localhost:5432; true")).await.result.hint, "");
    assert_fails_without_hint(&run.exec(shell("echo 'localhost:5432: Connection refused'; exit 1")).await);
    let logs_an_address = "curl -s localhost:$((5431 + 1)); echo redis://localhost:$((6378 + 1)); exit 1";
    assert_fails_without_hint(&run.exec(shell(logs_an_address)).await);

    let polls =
        "curl localhost:8000; python3 -m http.server 8000 & until curl localhost:8000; do sleep 0.1; done
                 kill $!; wait; exit 1";
    assert_fails_without_hint(&run.exec(shell(polls)).await);

    run.start(shell("sleep 3000; exec python3 -m http.server 8001")).await;
    assert_fails_without_hint(&run.exec(shell("curl localhost:8001")).await);
}
