//! Tests of the mask, which overwrites a secret that a server sends back. The mask must not damage or delay
//! ordinary responses, and must not reveal a part of the secret.

use std::fs;

use sandboxd_tests::internet::*;
use sandboxd_tests::*;
use tonic::Code;

use super::{WITH_TOKEN, caller_secret};

#[tokio::test]
async fn the_chunks_of_a_paused_stream_do_not_reveal_whether_a_guess_was_right() {
    let internet = Internet::start();
    let daemon = internet.daemon(WITH_TOKEN);
    let run = internet.run(daemon.client(), request_allowing(&["api.test"])).await;
    // The sizes of the chunks show how much the broker released during the server's pause.
    let program = format!(
        "for guess in '{0}', '{1}x':
    print(call_api('/pause?' + guess).split('\\r\\n\\r\\n')[1].split('\\r\\n')[::2])",
        &TOKEN[..10],
        &TOKEN[..9]
    );
    let sizes = run.exec_net_program(&program).await.success();
    let (right, wrong) = sizes.split_once('\n').unwrap();
    assert_eq!(right, wrong);
}

#[tokio::test]
async fn events_json_and_grpc_messages_arrive_while_their_stream_is_open() {
    let internet = Internet::start();
    let daemon = internet.daemon(WITH_TOKEN);
    let run = internet.run(daemon.client(), request_allowing(&["api.test"])).await;
    // The server echoes the body, and then keeps its response open.
    let program = r#"import http.client
for kind, body in [('text/event-stream', b'data: real-token-0123\n\n'), ('application/json', b'{"a":"real-token-0123"}'),
                   ('application/grpc+proto', b'\0\0\0\0\x0freal-token-0123'), ('text/plain', b'and a word')]:
    peer = http.client.HTTPSConnection('api.test', context=tls_context())
    peer.request('POST', '/repeat', body, {'Content-Type': kind, 'X-Api-Key': os.environ['TOKEN']})
    print(peer.getresponse().read(len(body)) == body, end=' ')"#;
    assert_eq!(run.exec_net_program(program).await.success(), "True True True True");
}

#[tokio::test]
async fn a_value_that_could_be_ordinary_text_is_refused_from_any_source() {
    let internet = Internet::start();
    let daemon = internet.daemon("");
    let create = async |secret| {
        daemon
            .client()
            .create(CreateRunRequest { secrets: vec![secret], ..request_allowing(&["api.test"]) })
            .await
    };
    let own = create(caller_secret(TOKEN)).await.unwrap();
    for value in ["postgres", "Bearer postgres", "Administrator", "1234567890123456", &"0".repeat(40)] {
        let status =
            assert_refused(create(caller_secret(value)).await, Code::InvalidArgument, "INVALID_FIELD");
        assert!(status.message().contains("too short or too simple") && !status.message().contains(value));
        let update =
            UpdateSecretRequest { run_id: own.id.clone(), name: "TOKEN".into(), value: value.into() };
        assert_refused(
            daemon.client().runs().update_secret(update).await,
            Code::InvalidArgument,
            "INVALID_FIELD",
        );
    }

    let operator_secret = || Secret { name: "TOKEN".into(), ..Default::default() };
    let earlier = create(operator_secret()).await.unwrap();
    fs::write(internet.path("token"), "postgres").unwrap();
    fs::write(internet.path("files/page"), "postgres is a database").unwrap();
    assert_refused(create(operator_secret()).await, Code::FailedPrecondition, "SECRET_UNAVAILABLE");
    assert_eq!(earlier.sh("curl -sS https://api.test/files/page").await, "postgres is a database");
    assert!(
        earlier.sh(r#"curl -sS -u "me:$TOKEN" https://api.test/echo"#).await.starts_with("sandboxd denied")
    );
}

#[tokio::test]
async fn masking_a_value_that_does_not_look_random_is_reported() {
    let internet = Internet::start();
    let daemon = internet.daemon("");
    fs::write(internet.path("files/page"), "send application/json").unwrap();
    let request = CreateRunRequest {
        secrets: vec![caller_secret("application/json")],
        ..request_allowing(&["api.test"])
    };
    let run = daemon.client().create(request).await.unwrap();
    let outcome = run.exec(shell("curl -sS https://api.test/files/page")).await;
    assert_eq!(outcome.success(), "send ****************");
    assert!(outcome.result.denials[0].message.contains("the secret TOKEN, which was overwritten"));
}

#[tokio::test]
async fn a_range_of_bytes_is_exactly_what_was_asked_for() {
    let internet = Internet::start();
    let daemon = internet.daemon(WITH_TOKEN);
    let run = internet.run(daemon.client(), request_allowing(&["api.test"])).await;
    for version in ["--http1.1", "--http2"] {
        let script = format!(
            r"set -f; for range in 0-3 4000-4007 7996- -4 7996-9000 8000-; do
                  curl -sS {version} -r $range -D head https://api.test/ranged
                  echo $(grep -io '^HTTP[^ ]* ...\|bytes [0-9*/-]*' head | cut -d ' ' -f 2) | sed 's/^/ /'
              done
              curl -sS {version} -r 0-1,4-5 https://api.test/ranged | wc -c"
        );
        let end = "1999 206 7996-7999/8000\n".repeat(3);
        let expected = format!("0000 206 0-3/8000\n10001001 206 4000-4007/8000\n{end} 416 */8000\n8000");
        assert_eq!(run.sh(&script).await, expected, "{version}");
    }
}

#[tokio::test]
async fn a_partial_response_that_cannot_be_cut_to_the_range_is_refused() {
    let internet = Internet::start();
    let daemon = internet.daemon(WITH_TOKEN);
    let run = internet.run(daemon.client(), request_allowing(&["api.test"])).await;
    let get = async |query: &str| {
        run.sh(&format!("curl -sS -r 2-3 -w ' %{{http_code}}' 'https://api.test/partial{query}'")).await
    };
    assert_eq!(get("?bytes+0-9/10").await, "23 206");
    for query in ["", "?bytes+0-9", "?bytes+*/10", "?bytes+9-0/10", "?items+0-9/10"] {
        let response = get(query).await;
        assert!(response.starts_with("sandboxd denied") && response.ends_with(" 502"), "{query}: {response}");
    }
}

#[tokio::test]
async fn a_long_user_name_cannot_expose_part_of_a_password_in_a_truncated_echo() {
    let internet = Internet::start();
    let daemon = internet.daemon(WITH_TOKEN);
    let run = internet.run(daemon.client(), request_allowing(&["api.test"])).await;
    for length in [11, 16, 21] {
        let user = "u".repeat(length);
        let echoes = run.sh(&format!(r#"curl -sS -u "{user}:$TOKEN" https://api.test/short"#)).await;
        let (header, credential) = echoes.split_once('\n').unwrap();
        for echo in [header.strip_prefix("Basic ").unwrap(), credential] {
            let password = &echo[8 * (length + 1) / 6..];
            assert!(password.starts_with('*') && password.trim_matches(['*', '=']).is_empty(), "{echoes}");
        }
    }
}
