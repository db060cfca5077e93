//! Tests of the credential broker, which replaces a placeholder in a Run's HTTPS request with the real
//! secret. The corpus tests the attempts to steal a secret.

mod files;
mod headers;
mod loopback;
mod mask;
mod traces;

use std::fs;

use sandboxd_tests::internet::*;
use sandboxd_tests::*;
use tonic::Code;

const WITH_TOKEN: &str = "profiles.default.secrets = ['TOKEN']";
/// Python code that calls the mock API with the token, and prints the HTTP status.
const CALL_WELCOME: &str = "print(status(call_api('/welcome')))";

/// Returns a secret for api.test whose value comes from the caller and not from the operator's config.
fn caller_secret(value: &str) -> Secret {
    Secret {
        name: "TOKEN".into(),
        value: Some(value.into()),
        hosts: vec!["api.test".into()],
        ..Default::default()
    }
}

#[tokio::test]
async fn common_clients_trust_the_broker_with_no_set_up() {
    let internet = Internet::start();
    let daemon = internet.daemon(WITH_TOKEN);
    let run = daemon
        .client()
        .create(CreateRunRequest { image: tools_image(), ..request_allowing(&["api.test", "api.test:8443"]) })
        .await
        .unwrap();
    let curl = r#"curl -sS --http1.1 -H "Authorization: Bearer $TOKEN" https://api.test/welcome; echo
                  env -i curl -sS --http2 -u "me:$TOKEN" https://api.test:8443/welcome"#;
    assert_eq!(run.sh(curl).await, "welcome HTTP/1.1\nwelcome HTTP/2.0");
    let python = "import os, urllib.request as urllib, httpx, requests
url, headers = 'https://api.test/welcome', {'Authorization': 'Bearer ' + os.environ['TOKEN']}
print(urllib.urlopen(urllib.Request(url, headers=headers)).status, requests.get(url, headers=headers).status_code, httpx.get(url, headers=headers).status_code)";
    assert_eq!(run.exec(argv(&["/usr/bin/python3", "-c", python])).await.success(), "200 200 200");
    let node = "require('https').get('https://api.test/welcome', {auth: 'me:' + process.env.TOKEN}, answer => answer.pipe(process.stdout))";
    assert_eq!(run.exec(argv(&["node", "-e", node])).await.success(), "welcome HTTP/1.1");
}

#[tokio::test]
async fn only_a_bound_host_has_its_tls_terminated() {
    let internet = Internet::start();
    let daemon = internet.daemon(WITH_TOKEN);
    let run = internet.run(daemon.client(), request_allowing(&["api.test", "open.test"])).await;
    let issuers = "print(*(tls_connect(host).getpeercert()['issuer'][0][0][1] for host in ('api.test', 'open.test')), sep=', ')";
    assert_eq!(run.exec_net_program(issuers).await.success(), "sandboxd credential broker, mock internet");
}

#[tokio::test]
async fn responses_stream_and_large_bodies_pass_in_both_versions_of_http() {
    let _lock = lock_for_heavy_load().await;
    let internet = Internet::start();
    let daemon = internet.daemon(WITH_TOKEN);
    let run = internet.run(daemon.client(), request_allowing(&["api.test"])).await;
    let (size, before) = (scaled_count(100) / if on_microvm() { 4 } else { 1 }, daemon.peak_memory_bytes());
    for version in ["--http1.1", "--http2"] {
        // The server ends the streamed response only after the Run has read its start and requested /release.
        let script = format!(
            r#"get() {{ curl -sSN {version} -H "Authorization: Bearer $TOKEN" "$@"; }}
               get https://api.test/stream | {{ head -c 5; get https://api.test/release; cat; echo; }}
               get 'https://api.test/download?{size}' | tr -cd r | wc -c
               head -c {size}M /dev/zero | get -T - https://api.test/upload"#
        );
        assert_eq!(run.sh(&script).await, format!("firstlast\n{0}\n{0}", size << 20), "{version}");
    }
    assert!(daemon.peak_memory_bytes() - before < 32 * MIB);
}

#[tokio::test]
async fn an_abrupt_end_and_an_early_answer_both_reach_the_client() {
    let internet = Internet::start();
    let daemon = internet.daemon(WITH_TOKEN);
    let run = internet.run(daemon.client(), request_allowing(&["api.test:*"])).await;
    assert_eq!(run.sh("curl -sS --http1.1 https://api.test:444/").await, "to the end");
    assert_eq!(
        run.sh("head -c 2M /dev/zero >file; curl -sS --http1.1 --expect100-timeout 60 -T file https://api.test/upload").await,
        "who are you"
    );
}

#[tokio::test]
async fn a_connection_is_kept_alive_and_can_become_a_websocket() {
    let internet = Internet::start();
    let daemon = internet.daemon(WITH_TOKEN);
    let run = internet.run(daemon.client(), request_allowing(&["api.test"])).await;
    let program = "peer = tls_connect('api.test')
answers = peer.makefile('rb')
for path, method, more in [('/welcome', 'HEAD', ''), ('/socket', 'GET', 'Connection: Upgrade\\r\\nUpgrade: websocket\\r\\n')]:
    peer.sendall(request('api.test', path, method, bearer() + more))
    print(status(b''.join(iter(answers.readline, b'\\r\\n')).decode()))
print(answers.read(41)[2:].decode(), end=' ')
peer.sendall(b'\\x81\\x7e\\x01\\x00' + b'real' * 64)
print(answers.read(260)[-4:].decode())";
    assert_eq!(
        run.exec_net_program(program).await.success(),
        format!("200\n101\nBearer {} real", "*".repeat(TOKEN.len()))
    );
}

#[tokio::test]
async fn a_callers_secret_can_be_replaced_survives_a_restart_and_is_recorded_nowhere() {
    let internet = Internet::start();
    let mut daemon =
        internet.daemon("profiles.default.max.allow = ['api.test']\nprofiles.default.disk = '16M'");
    let request =
        CreateRunRequest { secrets: vec![caller_secret("expired-token")], ..request_allowing(&["api.test"]) };
    let run = internet.run(daemon.client_as(1001), request).await;
    assert_eq!(run.exec_net_program(CALL_WELCOME).await.success(), "401");
    assert!(
        daemon.cli(&["update", &run.id, "--secret", "TOKEN"]).env("TOKEN", TOKEN).status().unwrap().success()
    );
    assert_eq!(run.exec_net_program(CALL_WELCOME).await.success(), "200");

    daemon.kill();
    daemon.restart();
    let run = run.with_client(daemon.client());
    assert_eq!(run.exec_net_program(CALL_WELCOME).await.success(), "200");
    let shown = format!("{:?} {:?} {}", run.get().await.unwrap(), run.calls().await, daemon.log());
    assert!(
        shown.contains("sandboxd_placeholder_") && !shown.contains(TOKEN) && !shown.contains("expired-token"),
        "{shown}"
    );
    let search = std::process::Command::new("grep")
        .args(["-rqF", "-e", TOKEN, "-e", "expired-token"])
        .arg(daemon.path(""))
        .status();
    assert_eq!(search.unwrap().code(), Some(1));

    let is_in_keyring = || fs::read_to_string("/proc/keys").unwrap().lines().any(|key| key.contains(&run.id));
    assert!(is_in_keyring());
    run.destroy().await.unwrap();
    eventually("the kernel has dropped it", async || !is_in_keyring()).await;
}

#[tokio::test]
async fn the_cli_brokers_a_variable_of_its_own() {
    let internet = Internet::start();
    let daemon = internet.daemon("");
    let script = r#"curl -sS -u "me:$MINE" https://api.test/welcome; echo " ${MINE%_*}""#;
    let cli = || daemon.cli(&["run", "--allow", "api.test", "--secret", "MINE@api.test", "sh", "-c", script]);
    assert_eq!(cli().env("MINE", TOKEN).output().unwrap().stdout, b"welcome HTTP/2.0 sandboxd_placeholder\n");
    assert!(String::from_utf8(cli().output().unwrap().stderr).unwrap().contains("MINE is not set here"));
}

#[tokio::test]
async fn an_operators_secret_is_read_afresh_from_a_systemd_credential_until_it_is_withdrawn() {
    let internet = Internet::start();
    let credential = internet
        .config(WITH_TOKEN)
        .replace(&format!("file = {:?}", internet.path("token")), "credential = 'token'");
    let mut daemon = Daemon::with_config(&credential);
    let missing = assert_refused(
        daemon.client().create(Default::default()).await,
        Code::FailedPrecondition,
        "SECRET_UNAVAILABLE",
    );
    assert!(missing.message().contains("credentials/token"), "{missing}");

    fs::create_dir(daemon.path("credentials"))
        .and_then(|()| fs::write(daemon.path("credentials/token"), "an-older-token"))
        .unwrap();
    let run = internet.run(daemon.client(), request_allowing(&["api.test"])).await;
    assert_eq!(run.exec_net_program(CALL_WELCOME).await.success(), "401");
    fs::write(daemon.path("credentials/token"), TOKEN).unwrap();
    assert_eq!(run.exec_net_program(CALL_WELCOME).await.success(), "200");

    daemon
        .configure(&credential.lines().filter(|line| !line.contains("TOKEN")).collect::<Vec<_>>().join("\n"));
    daemon.stop();
    daemon.restart();
    let outcome = run.with_client(daemon.client()).exec_net_program(CALL_WELCOME).await;
    assert_eq!(
        (&outcome.success()[..], outcome.result.denials[0].reason()),
        ("403", DenialReason::SecretRefused)
    );
}

#[tokio::test]
async fn an_invalid_or_forbidden_secret_is_refused_and_never_quoted() {
    let internet = Internet::start();
    let daemon = internet.daemon("");
    let create = async |uid, secrets| {
        daemon.client_as(uid).create(CreateRunRequest { secrets, ..Default::default() }).await
    };
    let operator_secret = |name: &str| Secret { name: name.into(), ..Default::default() };
    for name in ["TOKEN", "UNKNOWN"] {
        assert_refused(
            create(1001, vec![operator_secret(name)]).await,
            Code::PermissionDenied,
            "ABOVE_PROFILE_MAX",
        );
    }
    for (secrets, field) in [
        (vec![operator_secret("UNKNOWN")], "secrets[0]"),
        (vec![operator_secret("TOKEN=hunter2")], "secrets[0].name"),
        (vec![caller_secret("hunter2\r\nX: y")], "secrets[0].value"),
        (vec![caller_secret(" ")], "secrets[0].value"),
        (vec![Secret { hosts: vec![], ..caller_secret("hunter2-hunter2") }], "secrets[0].hosts"),
        (vec![Secret { hosts: vec!["*".into()], ..caller_secret("hunter2-hunter2") }], "secrets[0].hosts[0]"),
        (
            vec![Secret { paths: vec!["v1".into()], ..caller_secret("hunter2-hunter2") }],
            "secrets[0].paths[0]",
        ),
        (vec![Secret { value: None, ..caller_secret("") }], "secrets[0].value"),
        (vec![caller_secret("hunter2-hunter2"), operator_secret("TOKEN")], "secrets[1]"),
        (
            vec![
                Secret { name: "GUESS".into(), ..caller_secret("hunter2-hunter2") },
                operator_secret("TOKEN"),
            ],
            "secrets",
        ),
    ] {
        let status = assert_refused(create(0, secrets).await, Code::InvalidArgument, "INVALID_FIELD");
        assert!(error_field(&status) == field && !status.message().contains("hunter2"), "{status}");
    }
    let run = create(0, vec![operator_secret("TOKEN")]).await.unwrap();
    let replace = UpdateSecretRequest { run_id: run.id, name: "TOKEN".into(), value: TOKEN.into() };
    assert_refused(
        daemon.client().runs().update_secret(replace).await,
        Code::InvalidArgument,
        "INVALID_FIELD",
    );

    let link = |from, to| std::os::unix::fs::symlink(internet.path(to), internet.path(from)).unwrap();
    fs::rename(internet.path("token"), internet.path("real")).unwrap();
    link("token", "files/middle");
    link("files/middle", "real");
    for source in ["", "files", "real"] {
        let mounts =
            vec![Mount { source: internet.path(source).to_str().unwrap().into(), ..Default::default() }];
        let exposed = daemon.client().create(CreateRunRequest { mounts, ..Default::default() }).await;
        assert!(
            assert_refused(exposed, Code::InvalidArgument, "INVALID_FIELD")
                .message()
                .contains("the file of a secret")
        );
    }
}

#[tokio::test]
async fn requests_on_one_http_2_connection_count_against_the_cap_on_connections() {
    let internet = Internet::start();
    let daemon = internet.daemon(&format!("{WITH_TOKEN}\nprofiles.default.connections = 1"));
    let run = internet.run(daemon.client(), request_allowing(&["api.test"])).await;
    // The first of the two requests never ends, so the second is over the cap.
    let script = r#"mkfifo codes; curl -sZ -u "me:$TOKEN" -w '%{stderr}%{http_code}\n' 'https://api.test/stream?[1-2]' >/dev/null 2>codes &
                    grep -om1 429 codes"#;
    assert_eq!(run.exec(Command { kill_background: true, ..shell(script) }).await.success(), "429");
}
