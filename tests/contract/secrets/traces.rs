//! Tests that traces do not leave the host in clear text.

use std::fs;
use std::process::Command;

use sandboxd_tests::internet::*;
use sandboxd_tests::*;

const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

#[tokio::test]
async fn traces_reach_an_https_collector_only_if_it_proves_its_name() {
    let internet = Internet::start();
    for (host, is_trusted) in [("api.test", true), ("impostor.test", false)] {
        let ca = internet.path("ca.pem");
        let daemon = internet
            .daemon(&format!("monitoring = {{ traces = 'https://{host}', traces_ca_file = {ca:?} }}"));
        assert!(daemon.cli(&["ls"]).env("TRACEPARENT", TRACEPARENT).output().unwrap().status.success());
        let mut seen = String::new();
        let awaited = if is_trusted { "TraceService/Export".into() } else { format!("hello {host}") };
        let mut has_seen = |awaited: &str| {
            seen.extend(internet.take_observations().into_iter().map(|observation| observation.description));
            seen.contains(awaited)
        };
        eventually("the collector is called", async || has_seen(&awaited)).await;
        drop(daemon);
        assert_eq!(has_seen("TraceService/Export"), is_trusted);
    }
}

#[test]
fn a_remote_collector_without_tls_is_refused_unless_the_config_asks_for_it() {
    let folder = scratch_dir();
    let check = |keys: &str| {
        let file = folder.path().join("config.toml");
        fs::write(&file, format!("[monitoring]\ntraces = 'http://otel.example.com:4317'\n{keys}")).unwrap();
        Command::new(sandboxd()).args(["config", "check"]).arg(file).output().unwrap()
    };
    let output = check("");
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("clear text"));
    assert!(check("traces_plain_http = true").status.success());
}
