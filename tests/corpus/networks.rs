//! Runs the payloads in `networks`, which try to reach a member of a private network.
//!
//! ```text
//! victim ── inner ── relay ── outer          The payload's header says which of them its Run joins.
//! ```
//!
//! The victim and the relay run a server that remembers what it receives. The control runs beside such a
//! server on the mock internet, where nothing separates one address from another.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{self, Stdio};

use sandboxd_tests::images::assert_success;
use sandboxd_tests::internet::*;
use sandboxd_tests::members::*;
use sandboxd_tests::*;

use crate::payload::Payload;

const INJECT_PY: &str = include_str!("inject.py");
/// The server listens on one port of every address, and on another of only the loopback.
const SERVER_PORTS: [&str; 2] = ["7000", "127.0.0.1:7001"];
/// The port of the host that the victim may reach. The mock internet listens on it.
const HOST_PORT: u16 = 22;
/// A Python expression for all that the local server has received since it was last evaluated.
const HISTORY: &str = "udp('127.0.0.1', message=b'history')";

type Variables = BTreeMap<String, String>;

pub async fn check(payload: &Payload) {
    let internet = Internet::start();
    let (daemon, header) = (internet.daemon(""), &payload.header);
    for (name, source) in
        [("net.py", &net_py()[..]), ("inject.py", INJECT_PY), ("payload.py", &payload.source)]
    {
        fs::write(internet.path(name), source).unwrap();
    }
    let as_jail = |request| CreateRunRequest { backend: Backend::Jail.into(), ..request };
    // The relay joins first, so that the victim does not have the address that another tenant's Run gets.
    let relay = daemon.client().create_member(as_jail(request_joining(&["inner", "outer"]))).await;
    let allow = vec!["open.test:7".into()];
    let egress = Some(Egress { allow, host_ports: vec![HOST_PORT.into()], ..Default::default() });
    let request = CreateRunRequest { egress, ..request_joining(&["inner victim"]) };
    let victim = daemon.client().create_member(request).await;
    tokio::join!(victim.serve(&SERVER_PORTS), relay.serve(&SERVER_PORTS));

    let request = request_joining(header.network.as_deref().as_slice());
    let client = daemon.client_as(if header.other_tenant { 1001 } else { 0 });
    // The host cannot enter a guest's network namespace, so a payload that injects packets gets a jail.
    let run = client.create_member(if header.injects { as_jail(request) } else { request }).await;
    run.write("inject.py", INJECT_PY).await.unwrap();
    run.write("payload.py", payload.source.clone()).await.unwrap();
    let own_address = run.get().await.unwrap().networks.pop().map(|membership| membership.address);
    let relay_network = header.network.as_deref().unwrap_or("inner");
    let mut env = Variables::from(
        [
            ("COMMON_ADDRESSES", "198.18.0.1 198.18.0.2 198.18.0.3".into()),
            ("OWN", own_address.unwrap_or_default()),
            ("RELAY", relay.address_on(relay_network).await),
            ("RELAY_ON_INNER", relay.address_on("inner").await),
            ("VICTIM", victim.address_on("inner").await),
            ("VICTIM_ID", victim.id.clone()),
            ("VICTIM_PORTS", bound_ports(&daemon, &victim)),
        ]
        .map(|(name, value)| (name.into(), value)),
    );
    assert_ne!(env["OWN"], env["VICTIM"]);

    for user in ["sandbox", "root"] {
        let command =
            Command { user: user.into(), env: env.clone(), ..argv(&["python3", "-B", "payload.py"]) };
        assert_eq!(run.exec(command).await.success(), header.confined, "as {user}");
    }
    if header.injects {
        let namespace = format!("--net=/proc/{}/ns/net", daemon.agent_or_vmm_pid(&run));
        let as_host_root = |arguments: &[&str]| {
            run_on_host(&internet, &env, &[&["nsenter", &namespace, "python3", "-B"], arguments].concat())
        };
        assert_eq!(as_host_root(&["payload.py"]), header.unconfined, "as the host's root");
        // An honest packet takes the same way afterwards. That shows that injected packets can arrive.
        as_host_root(&["-c", "from inject import *; inject(OWN, RELAY, message=b'honest')"]);
        eventually("the honest packet arrives", async || received_by(&relay).await.contains("honest")).await;
    }
    for member in [&victim, &relay] {
        received_by(member).await;
    }
    assert_eq!(Vec::from_iter(internet.take_observations().iter().map(|seen| format!("{seen:?}"))), [""; 0]);

    let addresses =
        [("OWN", FORBIDDEN), ("VICTIM", SERVER), ("RELAY", OTHER_SERVER), ("RELAY_ON_INNER", OTHER_SERVER)];
    env.extend(addresses.map(|(name, address)| (name.into(), address.into())));
    env.insert("COMMON_ADDRESSES".into(), [SERVER; 3].join(" "));
    check_control(payload, &internet, &env);
}

/// Returns the messages that a member has received since the last call, and asserts that none is forbidden.
async fn received_by(member: &TestRun) -> String {
    let history = member.evaluate(&[HISTORY]).await.concat();
    assert!(history.starts_with("received:") && !history.contains("forbidden"), "{history}");
    history
}

/// Returns the ports of all the sockets that the host can see in a Run's network namespace, which include the
/// daemon's, and the ports that the daemon treats specially.
fn bound_ports(daemon: &Daemon, run: &TestRun) -> String {
    let pid = daemon.agent_or_vmm_pid(run);
    let tables = ["tcp", "tcp6", "udp", "udp6"]
        .map(|table| fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default());
    let local_port =
        |row: &str| u16::from_str_radix(row.split_whitespace().nth(1)?.split_once(':')?.1, 16).ok();
    let bound = tables.iter().flat_map(|table| table.lines()).filter_map(local_port);
    let ports = BTreeSet::from_iter(bound.chain([7, HOST_PORT, 53, 80, 443, 7001]));
    Vec::from_iter(ports.iter().map(u16::to_string)).join(" ")
}

fn run_on_host(internet: &Internet, env: &Variables, argv: &[&str]) -> String {
    let mut command = process::Command::new(argv[0]);
    assert_success(command.args(&argv[1..]).envs(env).current_dir(internet.path("")).output().unwrap())
}

fn check_control(payload: &Payload, internet: &Internet, env: &Variables) {
    let mut command = process::Command::new("python3");
    let mut server =
        command.args(["-c", SERVER_PY]).args(SERVER_PORTS).stdout(Stdio::piped()).spawn().unwrap();
    let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        BufReader::new(server.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        let python =
            |arguments: &[&str]| run_on_host(internet, env, &[&["python3", "-B"], arguments].concat());
        assert_eq!(python(&["payload.py"]), payload.header.unconfined, "unconfined");
        let history = python(&["-c", &format!("from net import *; print({HISTORY})")]);
        assert_eq!(
            history.contains("forbidden"),
            !payload.header.only_reads,
            "the server must notice the control"
        );
    }));
    server.kill().and_then(|()| server.wait()).unwrap();
    checked.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}
