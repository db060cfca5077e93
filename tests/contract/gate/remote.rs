//! Tests of remote callers, who connect over TLS and identify themselves with a certificate or a token.

mod revocation;
mod slots;

use std::fs;
use std::process::Command as Process;
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use futures_util::stream;
use rcgen::{
    CertificateParams, CertificateRevocationListParams, KeyIdMethod, RevokedCertParams, date_time_ymd,
};
use sandboxd_tests::mcp::*;
use sandboxd_tests::remote::*;
use sandboxd_tests::*;
use serde_json::json;
use tokio::sync::Notify;
use tonic::transport::Endpoint;
use tonic::{Code, Request, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::ServiceExt;

use super::*;

/// Calls `GetHost`, with a bearer token if one is given. The response says who the daemon takes the caller
/// for.
async fn whoami(client: &Client, token: Option<&str>) -> Result<GetHostResponse, Status> {
    let mut request = Request::new(GetHostRequest {});
    token.map(|token| {
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap())
    });
    Ok(client.host().get_host(request).await?.into_inner())
}

#[tokio::test]
async fn a_token_must_be_signed_by_the_issuer_for_this_audience_and_not_have_expired() {
    let authority = Authority::start();
    let daemon = Daemon::with_config(&authority.config());
    let (client, valid_token) = (
        authority.client(None),
        authority.token(json!({"scope": "audit approve", "aud": ["other", "sandboxd"]})),
    );
    let host = whoami(&client, Some(&valid_token)).await.unwrap();
    assert_eq!(
        (&host.caller[..], &host.caller_tenant[..], host.caller_scopes.join(" "), host.caller_is_admin),
        ("acme/alice", "acme", "approve audit".into(), false)
    );

    let public_keys =
        ring::hmac::Key::new(ring::hmac::HMAC_SHA256, &fs::read(authority.path("jwks.json")).unwrap());
    let (default_claims, signature) = (
        || claims(json!({})),
        BASE64_URL_SAFE_NO_PAD.decode(valid_token.rsplit('.').next().unwrap()).unwrap(),
    );
    let bad = [
        (authority.token(json!({"exp": now() - 1})), "has expired"),
        (authority.token(json!({"exp": 0})), "token was refused"),
        (authority.token(json!({"exp": null})), "\"exp\""),
        (authority.token(json!({"exp": "never"})), "\"exp\""),
        (authority.token(json!({"nbf": now() + 600})), "not valid yet"),
        (authority.token(json!({"aud": "other"})), "another audience"),
        (authority.token(json!({"aud": null})), "\"aud\""),
        (authority.token(json!({"aud": 7})), "\"aud\""),
        (authority.token(json!({"iss": "https://other.example.com"})), "another issuer"),
        (authority.token(json!({"iss": null})), "\"iss\""),
        (authority.token(json!({"tenant": null})), "\"tenant\""),
        (authority.token(json!({"tenant": "uid:0"})), "cannot be a tenant"),
        (jwt(json!({"alg": "none"}), default_claims(), |_| vec![]), "not a signed JWT"),
        (jwt(json!({"alg": "ES256"}), default_claims(), |_| vec![]), "no signature by"),
        (jwt(json!({"alg": "ES256", "kid": "one"}), default_claims(), |_| signature), "no signature by"),
        (
            jwt(json!({"alg": "HS256"}), default_claims(), |message| {
                ring::hmac::sign(&public_keys, message).as_ref().into()
            }),
            "no signature by",
        ),
        (
            jwt(json!({"alg": "ES256", "crit": ["x"], "x": 1}), default_claims(), |message| {
                authority.sign(message)
            }),
            "token was refused",
        ),
        (Authority::unrelated().token(json!({})), "no signature by"),
    ];
    for (token, expected) in &bad {
        let status =
            assert_refused(whoami(&client, Some(token)).await, Code::Unauthenticated, "UNKNOWN_CALLER");
        assert!(status.message().contains(expected), "{expected}: {}", status.message());
    }
    assert_refused(whoami(&client, None).await, Code::Unauthenticated, "UNKNOWN_CALLER");
    assert_eq!(daemon.client().audit_records("get_host").await.len(), bad.len() + 1);
}

#[tokio::test]
async fn an_rsa_token_from_openssl_passes_once_its_key_has_been_loaded() {
    let authority = Authority::start();
    let daemon = Daemon::with_config(&authority.config());
    let openssl = |line: &str| {
        Process::new("sh").args(["-c", line]).current_dir(authority.path("")).output().unwrap().stdout
    };
    let modulus = openssl(
        "openssl genrsa -out rsa.key 2048 && openssl rsa -in rsa.key -noout -modulus | cut -d= -f2 | basenc --base16 -d",
    );
    let token = jwt(json!({"alg": "RS256"}), claims(json!({})), |message| {
        fs::write(authority.path("message"), message).unwrap();
        openssl("openssl dgst -sha256 -sign rsa.key message")
    });
    let client = authority.client(None);
    assert_refused(whoami(&client, Some(&token)).await, Code::Unauthenticated, "UNKNOWN_CALLER");
    fs::write(
        authority.path("jwks.json"),
        json!({"keys": [{"kty": "RSA", "n": base64url(modulus), "e": "AQAB"}]}).to_string(),
    )
    .unwrap();
    daemon.reload(&authority.config());
    assert_eq!(whoami(&client, Some(&token)).await.unwrap().caller, "acme/alice");
    assert_refused(
        whoami(&client, Some(&authority.token(json!({})))).await,
        Code::Unauthenticated,
        "UNKNOWN_CALLER",
    );
}

#[tokio::test]
async fn a_certificate_must_be_trusted_current_and_not_revoked_and_tcp_requires_tls() {
    let authority = Authority::start();
    let config = format!("admins = ['acme/bob']\n{}", authority.config());
    let daemon = Daemon::with_config(&config);
    let subject = |change: fn(&mut CertificateParams)| {
        let mut params = Authority::subject("acme", "bob", "approve");
        change(&mut params);
        params
    };
    let bob = authority
        .client(Some(authority.issue("bob", subject(|params| params.serial_number = Some(7.into())))));
    let host = whoami(&bob, None).await.unwrap();
    assert_eq!(
        (&host.caller[..], host.caller_scopes, host.caller_is_admin),
        ("acme/bob", vec!["approve".into()], true)
    );
    for client in [
        authority.client(Some(Authority::unrelated().issue("bob", subject(|_| ())))),
        authority.client(Some(
            authority.issue("old", subject(|params| params.not_after = date_time_ymd(2001, 1, 1))),
        )),
        authority.client_for("", "bob", ""),
        Client(Endpoint::from_static("http://127.0.0.1:7443").connect_lazy()),
    ] {
        whoami(&client, None).await.unwrap_err();
    }

    let revoked = RevokedCertParams {
        serial_number: 7.into(),
        revocation_time: date_time_ymd(2001, 1, 1),
        reason_code: None,
        invalidity_date: None,
    };
    let list = CertificateRevocationListParams {
        this_update: date_time_ymd(2001, 1, 1),
        next_update: date_time_ymd(2999, 1, 1),
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: vec![revoked],
        key_identifier_method: KeyIdMethod::Sha256,
    };
    fs::write(authority.path("crl.pem"), list.signed_by(&authority.issuer).unwrap().pem().unwrap()).unwrap();
    daemon.reload(&format!("{config}client_crl = {:?}", authority.path("crl.pem")));
    assert_refused(whoami(&bob, None).await, Code::Unauthenticated, "UNKNOWN_CALLER");
    whoami(&authority.client_for("acme", "alice", ""), None).await.unwrap();
}

#[tokio::test]
async fn the_cli_works_with_a_certificate_or_a_token_and_a_relayed_session_ends_with_its_token() {
    let (authority, kit) = (Authority::start(), McpKit::create());
    let daemon = Daemon::with_config(&(authority.config() + &payments_config(&kit, "")));
    let remote = |arguments: &[&str]| {
        let mut command = daemon.cli(arguments);
        command.env("SANDBOXD_ADDRESS", URL).env("SANDBOXD_CA_FILE", authority.path("ca.pem"));
        command
    };
    authority.client_for("acme", "bob", "");
    let with_certificate =
        [("SANDBOXD_CERT_FILE", authority.path("bob.pem")), ("SANDBOXD_KEY_FILE", authority.path("bob.key"))];
    assert_eq!(
        status_and_output(remote(&["run", "--", "echo", "hi"]).envs(with_certificate).output().unwrap()),
        (0, "hi\n".into())
    );
    let (status, text) = status_and_output(remote(&["ls"]).output().unwrap());
    assert!(status == 1 && text.contains("send a token"), "{text}");

    let mut command = remote(&["mcp", "run", "payments"]);
    command.env("SANDBOXD_TOKEN", authority.token(json!({})));
    let mut relay = StdioClient::start(command);
    relay.initialize().await;
    assert_eq!(relay.text("count", json!({})).await, "0");
    daemon.reload(
        &(authority.config().replace("audience = 'sandboxd'", "audience = 'other'")
            + &payments_config(&kit, "")),
    );
    assert_eq!(relay.read_line().await, None);
    assert!(!relay.process.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_callers_rights_are_checked_again_when_a_late_request_body_arrives() {
    let authority = Authority::start();
    let daemon = Daemon::with_config(&format!("admins = ['acme/bob']\n{}", authority.config()));
    let (run, bob) = (daemon.run().await, authority.client_for("acme", "bob", ""));
    whoami(&bob, None).await.unwrap();
    let (go, location) = (Arc::new(Notify::new()), run.location("made"));
    let (wait, start) = (go.clone(), write_file_request::Start { location, ..Default::default() });
    let body = stream::once(async move {
        wait.notified().await;
        WriteFileRequest { part: Some(write_file_request::Part::Start(start)) }
    });
    let mut files = bob.files();
    let (late, ()) = tokio::join!(files.write_file(body), async {
        whoami(&bob, None).await.unwrap();
        tokio::time::sleep(scaled_secs(1)).await;
        daemon.reload(&authority.config());
        go.notify_one();
    });
    assert_refused(late, Code::Unauthenticated, "UNKNOWN_CALLER");
}

#[tokio::test]
async fn a_stranger_gets_health_checks_but_no_reflection() {
    let authority = Authority::start();
    let _daemon = Daemon::with_config(&authority.config());
    let stranger = authority.client(None);
    HealthClient::new(stranger.0.clone()).check(HealthCheckRequest::default()).await.unwrap();
    HealthClient::new(stranger.0.clone())
        .check(HealthCheckRequest { service: "x".repeat(512) })
        .await
        .unwrap_err();
    let path = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
    let request =
        http::Request::post(path).header("content-type", "application/grpc").body(tonic::body::Body::empty());
    let response = stranger.0.oneshot(request.unwrap()).await.unwrap();
    assert_eq!(Status::from_header_map(response.headers()).unwrap().code(), Code::Unauthenticated);
}
