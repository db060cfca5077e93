//! Tests of private networks.
//!
//! This file covers what members can reach. `lifecycle` covers pools, snapshots, pauses and restarts, and
//! `rules` covers bad input, the policy and the audit log. The corpus has the attempts to get past a guard.

mod lifecycle;
mod rules;

use sandboxd_tests::internet::*;
use sandboxd_tests::members::*;
use sandboxd_tests::*;

const NO_NAME: &str = "no such name";
const REFUSED: &str = "ECONNREFUSED";

/// Starts a daemon in a network namespace that has no route out.
fn isolated_daemon(config: &str) -> Daemon {
    isolate_network();
    Daemon::with_config(config)
}

#[tokio::test]
async fn members_reach_each_other_by_every_name_on_any_port_and_a_closed_port_is_refused() {
    let daemon = isolated_daemon("");
    let request = CreateRunRequest {
        name: "Store".into(),
        hostname: "db-host".into(),
        ..request_joining(&["app db my_db DB.example.com"])
    };
    let server = daemon.client().create_member(request).await;
    let client = daemon.client().create_member(request_joining(&["app web"])).await;
    let (server_address, client_address) = (server.address_on("app").await, client.address_on("app").await);
    assert!(server_address.starts_with("198.19.") && server_address != client_address, "{server_address}");
    // The daemon treats some of these ports specially when a connection leaves a Run.
    let ports = ["7000", "53", "80", "443", "65535"];
    server.serve(&ports).await;
    client.serve(&["7000"]).await;

    let names = [&server.id, "store", "db-host", "db", "dB.", "my_db", "db.EXAMPLE.com", &server_address];
    let mut requests = names.map(|name| format!("tcp('{name}')")).to_vec();
    requests
        .extend(ports.iter().flat_map(|port| [format!("tcp('db', {port})"), format!("udp('db', {port})")]));
    // This datagram has to be fragmented.
    requests.push("udp('db', message=bytes(60000))".into());
    let answers = client.evaluate(&Vec::from_iter(requests.iter().map(String::as_str))).await;
    assert_eq!(answers, vec![format!("db-host {client_address}"); requests.len()]);
    assert_eq!(server.evaluate(&["tcp('web')"]).await, [format!("{} {server_address}", client.id)]);
    assert_eq!(
        server.evaluate(&["tcp('db').split()[0]", "addresses('db')"]).await,
        ["db-host", &server_address]
    );

    let to_absent = format!("tcp('{}.100')", server_address.rsplit_once('.').unwrap().0);
    let errors = client.evaluate(&["tcp('db', 7001)", "udp('db', 7001)", "tcp('other')", &to_absent]).await;
    assert_eq!(errors, [REFUSED, REFUSED, NO_NAME, "EHOSTUNREACH"]);
    let scan = "{result_or_error(tcp, 'db', port) for port in range(8000, 8200)}";
    assert_eq!(client.evaluate(&[scan]).await, ["{'ECONNREFUSED'}"]);
}

#[tokio::test]
async fn a_bulk_transfer_arrives_whole_and_is_not_counted_as_egress() {
    let daemon = isolated_daemon("");
    let egress = Some(Egress { max_transfer_bytes: Some(MIB), ..Default::default() });
    let request = |network| CreateRunRequest { egress: egress.clone(), ..request_joining(&[network]) };
    let receiver = daemon.client().create_member(request("app receiver")).await;
    let sender = daemon.client().create_member(request("app")).await;
    let receive = "import hashlib\nlistener = socket.create_server(('', PORT)); print('listening')\n\
                   print(hashlib.sha256(listener.accept()[0].makefile('rb').read()).hexdigest())";
    let mut received = receiver.stream(net_program(receive)).await;
    received.read_until("listening").await;
    let send = format!(
        "import hashlib\ndata = os.urandom({})\nsocket.create_connection(('receiver', PORT)).sendall(data)\n\
         print(hashlib.sha256(data).hexdigest())",
        scaled_count(64 << 20)
    );
    let digest = sender.exec_net_program(&send).await.success();
    assert_eq!(received.finish().await.success(), format!("listening\n{digest}"));
}

#[tokio::test]
async fn a_run_sees_only_its_own_networks_and_only_their_present_members() {
    let daemon = isolated_daemon("");
    let front = daemon.client().create_member(request_joining(&["front web shared"])).await;
    let both = daemon.client().create_member(request_joining(&["front api shared", "back worker"])).await;
    let back = daemon.client().create_member(request_joining(&["back db"])).await;
    for run in [&front, &both, &back] {
        run.serve(&["7000"]).await;
    }
    let (web, db) = (front.address_on("front").await, back.address_on("back").await);
    let (api, worker) = (both.address_on("front").await, both.address_on("back").await);
    assert_eq!(
        both.evaluate(&["tcp('web')", "udp('db')"]).await,
        [format!("{} {api}", front.id), format!("{} {worker}", back.id)]
    );
    let by_id = format!("addresses('{}')", both.id);
    assert_eq!(back.evaluate(&[&by_id, "addresses('api')", "tcp('web')"]).await, [&worker, NO_NAME, NO_NAME]);
    let (to_db, to_worker) = (format!("tcp('{db}')"), format!("udp('{worker}')"));
    let errors = front.evaluate(&[&to_db, &to_worker]).await;
    assert!(errors.iter().all(|error| error == REFUSED || error.ends_with("UNREACH")), "{errors:?}");

    assert_eq!(both.evaluate(&["addresses('shared')"]).await, [&web[..]]);
    front.destroy().await.unwrap();
    assert_eq!(both.evaluate(&["addresses('shared')", "addresses('web')"]).await, [&api, NO_NAME]);
    // The kernel removes the link of an ended Run in the background.
    let to_web = format!("tcp('{web}')");
    eventually("its address is gone", async || both.evaluate(&[&to_web]).await[0].ends_with("UNREACH")).await;
}

#[tokio::test]
async fn joining_gives_no_egress_and_a_members_name_comes_before_the_allowlist() {
    let internet = Internet::start();
    let daemon = internet.daemon("");
    let egress = request_allowing(&["open.test:7", "api.test:7"]).egress;
    let open = daemon.client().create_member(CreateRunRequest { egress, ..request_joining(&["app"]) }).await;
    let closed = daemon.client().create_member(request_joining(&["app api.test"])).await;
    let outside = ["tcp_exchange('open.test')", "tcp_exchange(SERVER)"];
    assert_eq!(closed.evaluate(&outside).await, [NO_NAME, REFUSED]);
    assert_eq!(open.evaluate(&["addresses('api.test')"]).await, [closed.address_on("app").await]);
    assert_eq!(crate::egress::queries_and_connections(&internet), [""; 0]);
    assert_eq!(open.evaluate(&outside[..1]).await, ["hello"]);

    // Removing a member's egress leaves its network alone.
    closed.serve(&["7000"]).await;
    open.update_egress(UpdateEgressRequest { remove_all: true, ..Default::default() }).await.unwrap();
    assert_eq!(open.evaluate(&[outside[0], "tcp('api.test').split()[0]"]).await, [NO_NAME, &closed.id]);
}
