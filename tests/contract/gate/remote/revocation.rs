//! Tests of certificate revocation lists, and that an open request ends when its credentials become invalid.

use std::time::Duration;

use futures_util::StreamExt;
use rcgen::{BasicConstraints, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::time::timeout;
use tonic::transport::Identity;

use super::*;

type Issuer = CertifiedIssuer<'static, KeyPair>;

/// Returns a revocation list in PEM that revokes these serial numbers. `expiry` is a Unix time.
fn revocation_list(issuer: &Issuer, serials: &[u64], expiry: u64) -> String {
    let revoked = |serial: &u64| RevokedCertParams {
        serial_number: (*serial).into(),
        revocation_time: date_time_ymd(2001, 1, 1),
        reason_code: None,
        invalidity_date: None,
    };
    let list = CertificateRevocationListParams {
        // A list that revokes more certificates gets a later date and a higher number.
        this_update: date_time_ymd(2001 + serials.len() as i32, 1, 1),
        next_update: date_time_ymd(1970, 1, 1) + Duration::from_secs(expiry),
        crl_number: (serials.len() as u64 + 1).into(),
        issuing_distribution_point: None,
        revoked_certs: serials.iter().map(revoked).collect(),
        key_identifier_method: KeyIdMethod::Sha256,
    };
    list.signed_by(issuer).unwrap().pem().unwrap()
}

fn next_year() -> u64 {
    now() + 365 * 86400
}

/// Writes these revocation lists to a file, and returns a daemon config with that file as its `client_crl`.
fn config_with_crl(authority: &Authority, lists: &[String]) -> String {
    fs::write(authority.path("crl.pem"), lists.concat()).unwrap();
    format!("{}client_crl = {:?}\n", authority.config(), authority.path("crl.pem"))
}

fn with_serial(serial: u64) -> CertificateParams {
    let mut params = Authority::subject("acme", "alice", "");
    params.serial_number = Some(serial.into());
    params
}

/// Asserts that a request failed as unauthenticated, with `cause` in its message.
#[track_caller]
fn assert_interrupted<T>(outcome: Result<T, Status>, cause: &str) {
    let status = assert_refused(outcome, Code::Unauthenticated, "UNKNOWN_CALLER");
    assert!(status.message().to_lowercase().contains(cause), "{status}");
}

async fn with_timeout<T>(work: impl Future<Output = T>) -> T {
    timeout(scaled_secs(20), work).await.expect("the request outlived its credentials")
}

async fn drain<T>(stream: &mut tonic::Streaming<T>) -> Result<(), Status> {
    while stream.message().await?.is_some() {}
    Ok(())
}

/// Opens an audit stream that matches no record, and so stays silent until its credentials become invalid.
async fn open_silent_stream(client: &Client, token: Option<String>) -> tonic::Streaming<ReadAuditResponse> {
    let mut request =
        Request::new(ReadAuditRequest { follow: true, step: "none".into(), ..Default::default() });
    if let Some(token) = token {
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    }
    client.audit().read_audit(request).await.unwrap().into_inner()
}

#[tokio::test]
async fn every_kind_of_open_request_ends_when_its_certificate_is_revoked() {
    let authority = Authority::start();
    let daemon = Daemon::with_config(&authority.config());
    let [alice, renewed] =
        [7, 8].map(|serial| authority.client(Some(authority.issue("alice", with_serial(serial)))));
    let run = alice.create(Default::default()).await.unwrap();
    let server = "import socket, time\nserver = socket.create_server(('127.0.0.1', 8080))\nprint('ready', flush=True)\ntime.sleep(3000)";
    let call_id = run.start(argv(&["python3", "-c", server])).await;
    let mut attached = run.attach(&call_id, 0).await;
    attached.read_until("ready").await;
    let mut unaffected = run.with_client(renewed.clone()).attach(&call_id, 0).await;

    let open = forward_request::Part::Open(forward_request::Open { run_id: run.id.clone(), port: 8080 });
    let parts = stream::iter([ForwardRequest { part: Some(open) }]).chain(stream::pending());
    let mut forwarded = alice.ports().forward(parts).await.unwrap().into_inner();
    // The test does not read this stream yet, so the daemon stops polling it and must end it from another
    // task.
    let flood = StreamExecRequest {
        run_id: run.id.clone(),
        command: Some(Command { timeout: proto_duration(scaled_secs(300)), ..argv(&["yes"]) }),
        cancel_on_disconnect: true,
        ..Default::default()
    };
    let mut unread = alice.calls().stream_exec(flood).await.unwrap().into_inner();
    let start = write_file_request::Part::Start(write_file_request::Start {
        location: run.location("half"),
        ..Default::default()
    });
    let upload = stream::iter([WriteFileRequest { part: Some(start) }]).chain(stream::pending());
    let wait = WaitCallRequest { run_id: run.id.clone(), call_id: call_id.clone(), ..Default::default() };
    let (mut files, mut calls) = (alice.files(), alice.calls());

    let revoke = async {
        eventually("the upload and the command have begun", async || {
            run.calls().await.len() == 3 && !daemon.client().audit_records("write_file").await.is_empty()
        })
        .await;
        daemon.reload(&config_with_crl(&authority, &[revocation_list(&authority.issuer, &[7], next_year())]));
    };
    let requests = async {
        tokio::join!(
            files.write_file(upload),
            calls.wait_call(wait),
            run.try_exec(argv(&["sleep", "3000"])),
            revoke
        )
    };
    let (uploaded, waited, executed, ()) = with_timeout(requests).await;
    assert_interrupted(uploaded, "revoked");
    assert_interrupted(waited, "revoked");
    assert_interrupted(executed, "revoked");
    assert_interrupted(with_timeout(attached.advance()).await, "revoked");
    assert_interrupted(with_timeout(drain(&mut forwarded)).await, "revoked");

    let run = run.with_client(renewed);
    let running = async || run.calls().await.iter().filter(|call| call.result.is_none()).count();
    eventually("only the detached call is left", async || running().await == 1).await;
    assert_interrupted(with_timeout(drain(&mut unread)).await, "revoked");
    assert_refused(run.read("half").await, Code::NotFound, "FILE_NOT_FOUND");
    unaffected.read_until("ready").await;
    run.cancel(&call_id).await;
    assert_eq!(unaffected.finish().await.result.ending(), Ending::Canceled);
}

#[tokio::test]
async fn a_stream_ends_when_its_token_its_certificate_or_the_revocation_list_expires() {
    let (authority, other) = (Authority::start(), Authority::unrelated());
    let daemon = Daemon::with_config(&authority.config());
    let soon = now() + scaled_secs(5).as_secs();
    let mut short_lived = with_serial(1);
    short_lived.not_after = date_time_ymd(1970, 1, 1) + Duration::from_secs(soon);
    let (anonymous, long_lived) = (authority.client(None), authority.client_for("acme", "bob", ""));
    let mut by_token = open_silent_stream(&anonymous, Some(authority.token(json!({"exp": soon})))).await;
    let mut by_certificate =
        open_silent_stream(&authority.client(Some(authority.issue("alice", short_lived))), None).await;
    let mut by_list = open_silent_stream(&long_lived, None).await;
    let mut by_key = open_silent_stream(&anonymous, Some(authority.token(json!({})))).await;
    let (token, certificate) =
        with_timeout(async { tokio::join!(drain(&mut by_token), drain(&mut by_certificate)) }).await;
    assert_interrupted(token, "has expired");
    assert_interrupted(certificate, "expired");

    daemon.reload(&config_with_crl(
        &authority,
        &[revocation_list(&authority.issuer, &[], now() + scaled_secs(3).as_secs())],
    ));
    assert_interrupted(with_timeout(drain(&mut by_list)).await, "revocation list");
    assert_interrupted(whoami(&long_lived, None).await, "revocation list");
    whoami(&authority.client_for("acme", "carol", ""), None).await.unwrap_err();
    assert!(daemon.log().contains("client_crl is out of date"), "{}", daemon.log());

    fs::copy(other.path("jwks.json"), authority.path("jwks.json")).unwrap();
    daemon.reload(&authority.config());
    assert_interrupted(with_timeout(drain(&mut by_key)).await, "no signature by");
}

#[tokio::test]
async fn a_stream_from_another_users_run_ends_when_its_caller_stops_being_an_admin() {
    let daemon = Daemon::with_config(&format!("admins = [{ALICE}]"));
    let run = daemon.run().await;
    let call_id = run.start(argv(&["sleep", "3000"])).await;
    let mut attached = run.with_client(daemon.client_as(ALICE)).attach(&call_id, 0).await;
    daemon.reload("");
    assert_interrupted(with_timeout(attached.advance()).await, "no longer an admin");
}

#[tokio::test]
async fn the_cli_goes_on_with_a_token_that_was_renewed_in_its_file() {
    let (authority, next) = (Authority::start(), Authority::unrelated());
    let daemon = Daemon::with_config(&authority.config());
    let run = authority.client_for("acme", "alice", "").create(Default::default()).await.unwrap();
    fs::write(authority.path("token"), authority.token(json!({}))).unwrap();
    let script = "echo before; touch begun; until [ -e go ]; do sleep 0.1; done; echo after";
    let mut command = daemon.cli(&["exec", &run.id, "--", "sh", "-c", script]);
    command.env("SANDBOXD_ADDRESS", URL).env("SANDBOXD_CA_FILE", authority.path("ca.pem"));
    command.env("SANDBOXD_TOKEN_FILE", authority.path("token")).stdout(std::process::Stdio::piped());
    let process = command.spawn().unwrap();
    eventually("the command has begun", async || run.read("begun").await.is_ok()).await;

    fs::write(authority.path("token"), next.token(json!({}))).unwrap();
    fs::copy(next.path("jwks.json"), authority.path("jwks.json")).unwrap();
    daemon.reload(&authority.config());
    run.write("go", "").await.unwrap();
    assert_eq!(status_and_output(process.wait_with_output().unwrap()), (0, "before\nafter\n".into()));
    assert!(outcomes(&daemon.client().audit_records("").await).contains(&"interrupted"));

    // This time the token in the file is not renewed, so the CLI fails and its command is canceled.
    run.sh("rm begun go").await;
    let process = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
    eventually("the command has begun", async || run.read("begun").await.is_ok()).await;
    daemon.reload(&authority.config().replace("audience = 'sandboxd'", "audience = 'other'"));
    let (status, text) = status_and_output(process.wait_with_output().unwrap());
    assert!(status == 125 && text.contains("another audience"), "{text}");
    eventually("it is canceled", async || run.calls().await.iter().all(|call| call.result.is_some())).await;
}

#[tokio::test]
async fn a_list_that_is_out_of_date_is_refused_by_config_check_and_by_a_reload() {
    let authority = Authority::start();
    let daemon = Daemon::with_config(&authority.config());
    daemon.configure(&config_with_crl(
        &authority,
        &[revocation_list(&authority.issuer, &[], now() - 793 * 86400)],
    ));
    let file = daemon.path("config.toml");
    for arguments in [&["config", "check", file.to_str().unwrap()][..], &["config", "reload"]] {
        let (status, text) = cli(&daemon, arguments);
        assert!(status != 0 && text.contains("client_crl") && text.contains("out of date"), "{text}");
    }
}

#[tokio::test]
async fn revoking_an_intermediate_refuses_all_that_it_issued_even_if_client_ca_holds_it() {
    let authority = Authority::start();
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "intermediate");
    (params.is_ca, params.serial_number) = (IsCa::Ca(BasicConstraints::Unconstrained), Some(9.into()));
    let intermediate =
        CertifiedIssuer::signed_by(params, KeyPair::generate().unwrap(), &authority.issuer).unwrap();
    let key = KeyPair::generate().unwrap();
    let chain = with_serial(1).signed_by(&key, &intermediate).unwrap().pem() + &intermediate.pem();
    let identity = Identity::from_pem(chain, key.serialize_pem());

    let daemon = Daemon::with_config(&authority.config());
    let current = [&authority.issuer, &intermediate].map(|issuer| revocation_list(issuer, &[], next_year()));
    // The root's older list stays in the file, ahead of the newer list that revokes the intermediate.
    let revoking = [&current[..], &[revocation_list(&authority.issuer, &[9], next_year())]].concat();
    for trusted in [authority.issuer.pem(), authority.issuer.pem() + &intermediate.pem()] {
        fs::write(authority.path("ca.pem"), trusted).unwrap();
        daemon.reload(&config_with_crl(&authority, &current));
        let client = authority.client(Some(identity.clone()));
        whoami(&client, None).await.unwrap();
        daemon.reload(&config_with_crl(&authority, &revoking));
        assert_interrupted(whoami(&client, None).await, "revoked");
        whoami(&authority.client_for("acme", "bob", ""), None).await.unwrap();
    }
}
