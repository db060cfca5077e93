//! Tests of the request headers in which the broker replaces a placeholder with its secret.

use sandboxd_tests::internet::*;
use sandboxd_tests::*;
use tonic::Code;

use super::{WITH_TOKEN, caller_secret};

/// Returns the headers of each request that has brought the real token to the mock since the last check.
fn requests_with_token(internet: &Internet) -> String {
    let requests = internet.take_observations().into_iter().map(|observation| observation.description);
    requests.filter(|request| request.contains(TOKEN)).collect()
}

#[tokio::test]
async fn a_placeholder_in_another_header_goes_out_unchanged_and_the_result_says_why() {
    let internet = Internet::start();
    let daemon = internet.daemon(WITH_TOKEN);
    let run = internet.run(daemon.client(), request_allowing(&["api.test"])).await;
    let outcome = run.exec(shell(r#"curl -sS -H "X-Service-Key: $TOKEN" https://api.test/echo"#)).await;
    assert!(outcome.success().contains("sandboxd_placeholder_") && requests_with_token(&internet).is_empty());
    let message = &outcome.result.denials[0].message;
    assert!(message.contains("--secret-header TOKEN=x-service-key"), "{message}");

    run.sh(r#"curl -sS -H "X-Api-Key: $TOKEN" https://api.test/"#).await;
    assert!(requests_with_token(&internet).contains(&format!(r#""x-api-key": "{TOKEN}""#)));
}

#[tokio::test]
async fn the_config_and_the_cli_can_name_more_headers_and_templates() {
    let internet = Internet::start();
    let daemon = internet.daemon("secrets.TOKEN.headers = ['X-Service-Key', 'Cookie: session={}']");
    let script = r#"get() { curl -sS -o /dev/null -w '%{http_code} ' "$@" https://api.test/; }
                    get -H "x-service-key: $TOKEN"; get -b "session=$TOKEN"; get -b "a=b; session=$TOKEN""#;
    let own = [
        "--secret=TOKEN@api.test",
        "--secret-header=TOKEN=X-Service-Key",
        "--secret-header=TOKEN=Cookie: session={}",
    ];
    for flags in [&["--secret=TOKEN"][..], &own] {
        let mut command = daemon.cli(&["run", "--allow=api.test"]);
        let output = command.args(flags).args(["sh", "-c", script]).env("TOKEN", TOKEN).output().unwrap();
        assert_eq!(output.stdout, b"200 200 403 ", "{output:?}");
        assert!(
            String::from_utf8_lossy(&output.stderr).contains("must be the whole credential"),
            "{output:?}"
        );
        let seen = requests_with_token(&internet);
        assert!(seen.contains(&format!(r#""x-service-key": "{TOKEN}""#)), "{seen}");
        assert!(seen.contains(&format!(r#""cookie": "session={TOKEN}""#)), "{seen}");
    }
}

#[tokio::test]
async fn a_caller_cannot_name_a_bad_header_or_add_one_to_the_operators_secret() {
    let internet = Internet::start();
    let daemon = internet.daemon("");
    let with_header = |header: &str| Secret { headers: vec![header.into()], ..caller_secret(TOKEN) };
    for (secret, field) in [
        (with_header("Host"), "secrets[0].headers[0]"),
        (with_header("two words"), "secrets[0].headers[0]"),
        (with_header("X-Key: hunter2"), "secrets[0].headers[0]"),
        (Secret { value: None, hosts: vec![], ..with_header("X-Request-Id") }, "secrets[0].value"),
    ] {
        let created =
            daemon.client().create(CreateRunRequest { secrets: vec![secret], ..Default::default() }).await;
        let status = assert_refused(created, Code::InvalidArgument, "INVALID_FIELD");
        assert!(error_field(&status) == field && !status.message().contains("hunter2"), "{status}");
    }
}
