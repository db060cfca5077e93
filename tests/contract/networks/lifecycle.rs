//! Tests of a network's members as they come from a snapshot, are paused, outlive a daemon and end.

use std::collections::BTreeSet;
use std::fs;

use super::*;

/// A program that holds one connection to `server`, and sends each line of its stdin through it.
const HOLD_CONNECTION: &str = "import sys
peer = socket.create_connection(('server', PORT))
for line in sys.stdin:
    peer.sendall(line.encode())
    print('sent', line.strip())
    print('answered', line.strip(), peer.recv(99).decode())";

/// Returns the network namespaces that the daemon's descriptors and threads keep alive.
fn held_namespaces(daemon: &Daemon) -> BTreeSet<String> {
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap().flatten();
    let of_threads = threads.filter_map(|thread| fs::read_link(thread.path().join("ns/net")).ok());
    let targets = of_threads.chain(daemon.descriptor_targets()).map(|target| target.display().to_string());
    targets.filter(|target| target.starts_with("net:")).collect()
}

/// Describes the devices, routes and forwarding of the daemon's own namespace, which is this thread's.
fn host_network() -> [String; 3] {
    let paths = ["/proc/thread-self/net/dev_snmp6", "/proc/thread-self/net/fib_trie"];
    let devices = fs::read_dir(paths[0]).into_iter().flatten().map(|entry| entry.unwrap().file_name());
    let [routes, forwarding] =
        [paths[1], "/proc/sys/net/ipv4/ip_forward"].map(|path| fs::read_to_string(path).unwrap());
    [format!("{:?}", Vec::from_iter(devices)), routes, forwarding]
}

/// Returns the generation of the nftables ruleset in this thread's namespace. Every change increases it.
fn firewall_generation() -> String {
    // The request is NFT_MSG_GETGEN, and the generation is the first attribute of the reply.
    let program = "import socket, struct
netfilter = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)
netfilter.send(struct.pack('IHHII4x', 20, 0xA10, 1, 0, 0))
kind, generation = struct.unpack_from('=4xH18x4s', netfilter.recv(4096))
assert kind == 0xA0F
print(generation.hex())";
    images::assert_success(std::process::Command::new("python3").args(["-c", program]).output().unwrap())
}

#[tokio::test]
async fn a_connection_outlives_a_pause_and_a_crash_of_the_daemon_and_the_host_is_left_unchanged() {
    isolate_network();
    let before = (host_network(), firewall_generation());
    let mut daemon = Daemon::start();
    let namespaces = held_namespaces(&daemon).len();
    let server = daemon.client().create_member(request_joining(&["app server"])).await;
    let client = daemon.client().create_member(request_joining(&["other", "app"])).await;
    server.serve(&["7000"]).await;
    let memberships = client.get().await.unwrap().networks;
    let answer = format!("{} {}", server.id, client.address_on("app").await);
    let call = client.start(Command { open_stdin: true, ..net_program(HOLD_CONNECTION) }).await;
    let send = async |client: &TestRun, line: &str| {
        client.write_stdin(&call, &format!("{line}\n"), None, false).await.unwrap();
        let mut events = client.attach(&call, 0).await;
        events.read_until(&format!("sent {line}")).await;
        events
    };
    send(&client, "first").await.read_until(&format!("answered first {answer}")).await;
    assert_eq!((host_network(), firewall_generation()), before);

    server.set_paused(true).await.unwrap();
    send(&client, "paused").await;
    assert_eq!(client.evaluate(&["addresses('server')"]).await, [server.address_on("app").await]);
    daemon.kill();
    daemon.restart();
    let [server, client] = [server, client].map(|run| run.with_client(daemon.client()));
    server.set_paused(false).await.unwrap();
    let mut events = send(&client, "restarted").await;
    events.read_until(&format!("answered paused {answer}")).await;
    events.read_until(&format!("answered restarted {answer}")).await;
    drop(events);
    assert_eq!(client.get().await.unwrap().networks, memberships);
    assert_eq!(client.evaluate(&["udp('server')"]).await, [answer]);

    let newcomer = daemon.client().create_member(request_joining(&["app"])).await;
    let address = newcomer.address_on("app").await;
    assert!(address != server.address_on("app").await && address != client.address_on("app").await);
    assert_eq!(newcomer.evaluate(&["tcp('server')"]).await, [format!("{} {address}", server.id)]);

    assert!(held_namespaces(&daemon).len() > namespaces);
    for run in [server, client, newcomer] {
        run.destroy().await.unwrap();
    }
    eventually("the namespaces are released", async || held_namespaces(&daemon).len() == namespaces).await;
    assert_eq!((host_network(), firewall_generation()), before);
}

#[tokio::test]
async fn a_run_of_a_warm_profile_can_join_and_a_copy_joins_only_what_its_request_names() {
    let daemon = isolated_daemon(&format!("profiles.default = {{ backend = '{}', warm = 1 }}", backend()));
    eventually("the pool is full", async || daemon.log().contains("ready sandbox=")).await;
    let original = daemon.client().create_member(request_joining(&["app original"])).await;
    original.snapshot("saved").await.unwrap();
    original.serve(&["7000"]).await;
    let by_address = format!("tcp('{}')", original.address_on("app").await);

    let copy = async |networks| {
        let request = CreateRunRequest { snapshot: "saved".into(), ..request_joining(networks) };
        daemon.client().create(request).await.unwrap()
    };
    let outsider = copy(&[]).await;
    assert_eq!(outsider.get().await.unwrap().networks, []);
    let errors = outsider.evaluate(&["tcp('original')", &by_address]).await;
    assert!(errors[0] == NO_NAME && errors[1].starts_with('E'), "{errors:?}");
    outsider.destroy().await.unwrap();

    let member = copy(&["app copy"]).await;
    let address = member.address_on("app").await;
    let answer = format!("{} {address}", original.id);
    assert_eq!(member.evaluate(&["tcp('original')", "udp('original')"]).await, [&answer[..]; 2]);
    assert_eq!(original.evaluate(&["addresses('copy')", "tcp('copy')"]).await, [&address, REFUSED]);
}
