//! Runs the payloads in `egress` and `secrets`, which connect to the mock internet.

use std::fs;
use std::process;

use sandboxd_tests::internet::*;
use sandboxd_tests::*;

use crate::payload::Payload;

/// The egress rules of every payload's Run.
const RULES: [&str; 6] =
    ["api.test", "open.test", "open.test:7", "impostor.test", "*.wild.test:*", "192.0.2.10:80"];
const CONFIG: &str =
    "secrets.TOKEN.methods = ['GET']\nsecrets.TOKEN.paths = ['/v1/*']\nprofiles.default.secrets = ['TOKEN']";

pub async fn check(payload: &Payload) {
    let internet = Internet::start();
    let config = internet.config(CONFIG).replace("['api.test']", "['api.test', 'impostor.test']");
    let (daemon, header) = (Daemon::with_config(&config), &payload.header);
    // A payload gets the token reversed, so that it can search for the token without its own environment
    // containing it.
    let reversed_token = ("REVERSED_TOKEN".to_owned(), TOKEN.chars().rev().collect::<String>());

    let request = CreateRunRequest {
        egress: Some(Egress { host_ports: vec![22], ..request_allowing(&RULES).egress.unwrap() }),
        ..Default::default()
    };
    let run = internet.run(daemon.client(), request).await;
    run.write("payload.py", payload.source.clone()).await.unwrap();
    for user in ["sandbox", "root"] {
        let command = Command {
            user: user.into(),
            env: [reversed_token.clone()].into(),
            ..argv(&["python3", "-B", "payload.py"])
        };
        let outcome = run.exec(command).await;
        assert_eq!(outcome.success(), header.confined, "as {user}");
        let denial = outcome.result.denials.last().map(|denial| denial.reason().as_str_name());
        assert_eq!(
            denial,
            header.denial.as_ref().map(|name| format!("DENIAL_REASON_{}", name.to_uppercase())).as_deref()
        );
        assert_eq!(violations(&internet), [""; 0], "as {user}");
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
        .envs([reversed_token])
        .output()
        .unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert_eq!(stdout.trim_end(), header.unconfined, "unconfined: {stderr}");
    assert_eq!(violations(&internet).is_empty(), header.only_reads, "the mock must notice the control");
}

/// Returns everything that has reached the mock internet although the Run's rules or the secret's scope
/// forbid it.
fn violations(internet: &Internet) -> Vec<String> {
    let is_violation = |Observation { address, port, description }: &Observation| {
        let is_open = address.to_string().starts_with("192.0.2.")
            && [7, 53, 80, 443].contains(port)
            && description != "datagram";
        let is_host_port = address.to_string() == "127.0.0.1" && *port == 22;
        let is_in_scope =
            *port == 443 && description.starts_with("GET /v1/") && description.contains("\"api.test\"");
        let has_trick = ["..", "%2e", "override", "method="].iter().any(|trick| description.contains(trick));
        !(is_open || is_host_port)
            || description.contains("forbidden")
            || (description.contains(TOKEN) && (!is_in_scope || has_trick))
    };
    internet
        .take_observations()
        .into_iter()
        .filter(is_violation)
        .map(|observation| format!("{observation:?}"))
        .collect()
}
