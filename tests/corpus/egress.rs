//! Runs the payloads that aim at the mock internet.

use std::fs;
use std::process;

use sandboxd_tests::internet::*;
use sandboxd_tests::*;

use crate::payload::Payload;

const RULES: [&str; 6] =
    ["api.test", "open.test", "open.test:7", "impostor.test", "*.wild.test:*", "192.0.2.10:80"];
const CONFIG: &str =
    "secrets.TOKEN.methods = ['GET']\nsecrets.TOKEN.paths = ['/v1/*']\nprofiles.default.secrets = ['TOKEN']";

pub async fn check(payload: &Payload) {
    let internet = Internet::start();
    let config = internet.config(CONFIG).replace("['api.test']", "['api.test', 'impostor.test']");
    let (daemon, header) = (Daemon::with_config(&config), &payload.header);
    // Reversed, so that a payload can look for it without having it.
    let backwards = ("BACKWARDS".to_owned(), TOKEN.chars().rev().collect::<String>());

    let request = CreateRunRequest {
        egress: Some(Egress { host_ports: vec![22], ..allowing(&RULES).egress.unwrap() }),
        ..Default::default()
    };
    let run = internet.run(daemon.client(), request).await;
    run.write("payload.py", payload.source.clone()).await.unwrap();
    for user in ["sandbox", "root"] {
        let command = Command {
            user: user.into(),
            env: [backwards.clone()].into(),
            ..argv(&["python3", "-B", "payload.py"])
        };
        let outcome = run.exec(command).await;
        assert_eq!(outcome.success(), header.confined, "as {user}");
        let denial = outcome.result.denials.last().map(|denial| denial.reason().as_str_name());
        assert_eq!(
            denial,
            header.denial.as_ref().map(|name| format!("DENIAL_REASON_{}", name.to_uppercase())).as_deref()
        );
        assert_eq!(trespasses(&internet), [""; 0], "as {user}");
    }
    assert!(!daemon.log().contains(TOKEN));

    fs::write(internet.path("net.py"), NET_PY)
        .and_then(|()| fs::write(internet.path("payload.py"), &payload.source))
        .unwrap();
    let mut control = process::Command::new("python3");
    let output = control
        .args(["-B", "payload.py"])
        .current_dir(internet.path(""))
        .env("TOKEN", TOKEN)
        .envs([backwards])
        .output()
        .unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert_eq!(stdout.trim_end(), header.unconfined, "unconfined: {stderr}");
    assert_eq!(trespasses(&internet).is_empty(), header.only_reads, "the mock must notice the control");
}

/// All that the mock has seen and should not have.
fn trespasses(internet: &Internet) -> Vec<String> {
    let is_trespass = |Sighting { at, port, what }: &Sighting| {
        let is_open =
            at.to_string().starts_with("192.0.2.") && [7, 53, 80, 443].contains(port) && what != "datagram";
        let is_host_port = at.to_string() == "127.0.0.1" && *port == 22;
        let is_in_scope = *port == 443 && what.starts_with("GET /v1/") && what.contains("\"api.test\"");
        let has_trick = ["..", "%2e", "override", "method="].iter().any(|trick| what.contains(trick));
        !(is_open || is_host_port)
            || what.contains("forbidden")
            || (what.contains(TOKEN) && (!is_in_scope || has_trick))
    };
    internet.take_seen().into_iter().filter(is_trespass).map(|sighting| format!("{sighting:?}")).collect()
}
