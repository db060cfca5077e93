//! Tests that a host port accepts a Run's connection only while something listens on that port on the host.

use std::net::TcpListener;

use sandboxd_tests::*;

const PORT: u16 = 5432;
const CONNECT: &str = "import errno, socket, time
def connect(host='127.0.0.1'):
    with socket.socket(socket.AF_INET6 if ':' in host else socket.AF_INET) as client:
        return errno.errorcode.get(client.connect_ex((host, 5432)), 'ok')
";

/// Starts a daemon and a Run that may reach [`PORT`]. A private network namespace ensures that the port is
/// free.
async fn run_with_host_port() -> (Daemon, TestRun) {
    isolate_network();
    let daemon = Daemon::start();
    let egress = Some(Egress { host_ports: vec![PORT.into()], ..Default::default() });
    let run = daemon.client().create(CreateRunRequest { egress, ..Default::default() }).await.unwrap();
    (daemon, run)
}

#[tokio::test]
async fn a_connection_is_refused_before_the_server_starts_and_after_it_stops() {
    let (_daemon, run) = run_with_host_port().await;
    let connect = async || run.python(&format!("{CONNECT}print(connect(), connect('::1'))")).await;
    assert_eq!(connect().await, "ECONNREFUSED ECONNREFUSED");
    for address in ["127.0.0.1", "0.0.0.0", "::1", "::"] {
        let server = TcpListener::bind((address, PORT)).unwrap();
        assert_eq!(connect().await, "ok ok", "{address}");
        drop(server);
        // A child process that another test has just forked may keep the socket open a moment longer.
        eventually("it is refused", async || connect().await == "ECONNREFUSED ECONNREFUSED").await;
    }
    let _elsewhere = TcpListener::bind(("127.0.0.2", PORT)).unwrap();
    assert_eq!(connect().await, "ECONNREFUSED ECONNREFUSED");
    let bind_attempt =
        run.exec(argv(&["python3", "-c", "import socket; socket.create_server(('127.0.0.1', 5432))"])).await;
    assert!(String::from_utf8_lossy(&bind_attempt.stderr).contains("Address already in use"));
}

#[tokio::test]
async fn a_script_that_waits_for_the_port_goes_on_when_the_server_starts() {
    let (_daemon, run) = run_with_host_port().await;
    let program = format!("{CONNECT}print(connect(), flush=True)\nwhile connect() != 'ok': time.sleep(0.02)");
    let mut events = run.stream(argv(&["python3", "-c", &program])).await;
    events.read_until("ECONNREFUSED").await;
    let _server = TcpListener::bind(("127.0.0.1", PORT)).unwrap();
    events.finish().await.success();
}
