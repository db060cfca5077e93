//! Tests of what the audit log records, and that `audit verify` detects tampering.

use std::fs;
use std::path::PathBuf;

use ring::digest::{SHA256, digest};
use sandboxd_tests::internet::*;
use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::json;
use tonic::Code;

use super::*;

fn sha256(bytes: impl AsRef<[u8]>) -> String {
    digest(&SHA256, bytes.as_ref()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn first_log_file(daemon: &Daemon) -> PathBuf {
    daemon.path("state/audit/00000000000000000001.jsonl")
}

/// Returns the hash of the last audit record, which `audit verify` prints as its last word.
fn last_hash(daemon: &Daemon) -> String {
    cli(daemon, &["audit", "verify"]).1.split_whitespace().last().unwrap().into()
}

#[tokio::test]
async fn every_action_is_recorded_without_its_arguments_or_secrets() {
    let (internet, kit) = (Internet::start(), McpKit::create());
    let daemon =
        internet.daemon(&format!("profiles.default.secrets = ['TOKEN']\n{}", payments_config(&kit, "")));
    let run = internet.run(daemon.client(), request_allowing(&["api.test"])).await;
    assert_eq!(
        run.exec_net_program(
            "print(status(call_api('/welcome')), result_or_error(tcp_exchange, 'open.test'))"
        )
        .await
        .success(),
        "200 no such name"
    );
    let (trace, mut exec) =
        ("4bf92f3577b34da6a3ce929d0e0e4736", daemon.cli(&["exec", &run.id, "echo", "private words"]));
    assert!(
        exec.env("SANDBOXD_STEP", "step 7")
            .env("TRACEPARENT", format!("00-{trace}-00f067aa0ba902b7-01"))
            .output()
            .unwrap()
            .status
            .success()
    );
    run.with_client(daemon.client_as(CAROL)).destroy().await.unwrap_err();
    run.destroy().await.unwrap();
    let session = daemon.session("payments").await;
    let answer = session.call("echo", json!({"text": "private words"})).await.unwrap();
    session.stop().await.unwrap();

    let records = run.client.audit_records("").await;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let lines: Vec<_> = records
        .iter()
        .map(|record| ["action", "outcome", "target"].map(|name| text(&record[name])).join(" "))
        .collect();
    let find = |line: &str| {
        &records[lines
            .iter()
            .position(|own| own.trim() == line)
            .unwrap_or_else(|| panic!("no {line} in {lines:#?}"))]
    };
    for line in [
        "create_run started default",
        "lookup allowed api.test",
        "connect allowed api.test:443",
        "lookup denied open.test",
        "destroy_run requested",
        "end_run destroyed",
    ] {
        assert_eq!([&find(line)["run"], &find(line)["caller"]], [&run.id[..], "uid:0"], "{line}");
    }
    assert_eq!(find("use_secret allowed api.test:443")["detail"]["secret"], "TOKEN");
    assert_eq!(find("write_file succeeded net.py")["result"], sha256(NET_PY));
    assert_eq!(
        [&find("destroy_run refused")["caller"], &find("destroy_run refused")["detail"]["reason"]],
        ["uid:1003", "RUN_NOT_FOUND"]
    );
    let (started, exited) = (find("exec started echo"), find("exec exited echo"));
    assert_eq!(
        [&exited["step"], &exited["trace"], &exited["id"], &exited["arguments"]],
        [&json!("step 7"), &json!(trace), &started["id"], &started["arguments"]]
    );
    assert_eq!(exited["result"], sha256([&14u64.to_be_bytes()[..], b"private words\n", &[0; 8]].concat()));
    assert_eq!(
        [&find("call_tool result payments/echo")["result"], &find("server_run started payments")["session"]],
        [&sha256(answer.json)[..], &session.session.id]
    );

    let log = fs::read_to_string(first_log_file(&daemon)).unwrap();
    assert!(!log.contains("private words") && !log.contains(TOKEN) && !log.contains("placeholder"));
    assert_eq!(cli(&daemon, &["audit", "--json"]).1, log);
    let mut previous = "0".repeat(64);
    for (line, record) in log.lines().zip(&records) {
        let hash = sha256(line.rsplit_once(",\"hash\":").unwrap().0);
        assert_eq!([&record["prev"], &record["hash"]], [&previous, &hash]);
        previous = hash;
    }
    for (filter, count) in [
        (&["--step", "step 7"][..], 2),
        (&["--trace", trace, "--outcome", "exited"], 1),
        (&["--caller", "uid:1003"], 1),
        (&["--since", "2999-01-01"], 0),
    ] {
        assert_eq!(cli(&daemon, &[&["audit"], filter].concat()).1.lines().count(), count, "{filter:?}");
    }
}

#[tokio::test]
async fn a_filter_that_no_record_can_match_is_an_error_that_lists_the_choices() {
    let daemon = Daemon::start();
    for (flag, value, expected) in [
        ("--outcome", "denyed", ["closest is \"denied\"", "abandoned, allowed", "timed_out"]),
        ("--outcome", "Refused", ["closest is \"refused\"", "abandoned, allowed", "timed_out"]),
        ("--action", "destroy-run", ["closest is \"destroy_run\"", "approval, audit", "write_file"]),
        ("--trace", "4bf92f35", ["not a trace id", "32", "traceparent"]),
    ] {
        let (status, text) = cli(&daemon, &["audit", flag, value]);
        assert!(status == 1 && text.contains(&format!("\"{value}\"")), "{text}");
        assert!(expected.iter().all(|part| text.contains(part)), "{text}");
    }
    let request = ReadAuditRequest { outcome: "denyed".into(), ..Default::default() };
    let refused = daemon.client().audit().read_audit(request).await;
    assert_eq!(error_field(&assert_refused(refused, Code::InvalidArgument, "INVALID_FIELD")), "outcome");
    assert_eq!(cli(&daemon, &["audit", "--outcome", "denied"]), (0, String::new()));
    assert_eq!(outcomes(&daemon.client().audit_records("read_audit").await), ["refused"; 5]);

    // Every name in the manual's tables of actions and outcomes works as a filter.
    let manual = include_str!("../../../docs/audit.md").split_once("### Actions and outcomes").unwrap().1;
    let rows = manual.split_once("\n## ").unwrap().0.lines().filter(|line| line.starts_with("| `"));
    let names = Vec::from_iter(rows.flat_map(|row| row.split('`').skip(1).step_by(2)));
    assert!(names.len() > 40, "{names:?}");
    for name in names {
        let is_accepted = |flag| cli(&daemon, &["audit", flag, name]).0 == 0;
        assert!(is_accepted("--action") || is_accepted("--outcome"), "{name}");
    }
}

/// Returns the ids of the Runs in the records that `client` gets for the filter `run_id`.
async fn audited_runs(client: &Client, run_id: &str) -> Result<Vec<String>, Status> {
    let request = ReadAuditRequest { run_id: run_id.into(), ..Default::default() };
    let (mut batches, mut ids) = (client.audit().read_audit(request).await?.into_inner(), Vec::new());
    while let Some(batch) = batches.message().await? {
        let run_of = |line: &String| line.parse::<Value>().unwrap()["run"].as_str().unwrap().to_owned();
        ids.extend(batch.records_json.iter().map(run_of));
    }
    ids.dedup();
    Ok(ids)
}

#[tokio::test]
async fn the_records_of_a_destroyed_run_are_found_by_a_prefix_of_its_id() {
    let daemon = Daemon::start();
    let [root, alice, carol] = [0, ALICE, CAROL].map(|uid| daemon.client_as(uid));
    let gone = alice.create(Default::default()).await.unwrap();
    TestRun { client: root.clone(), id: gone.id.clone() }.destroy().await.unwrap();
    let (node, random_part) = gone.id.rsplit_once('-').unwrap();
    for prefix in [&gone.id[..gone.id.len() - 4], &random_part[..8]] {
        assert_eq!(cli(&daemon, &["audit", "--run", prefix]), cli(&daemon, &["audit", "--run", &gone.id]));
        assert_eq!(audited_runs(&alice, prefix).await.unwrap(), [&gone.id[..]]);
        assert_refused(audited_runs(&carol, prefix).await, Code::NotFound, "RUN_NOT_FOUND");
    }

    // A short prefix finds a Run only for its owner, even though root has acted on this one.
    let short = &gone.id[..node.len() + 2];
    assert_eq!(audited_runs(&alice, short).await.unwrap(), [&gone.id[..]]);
    assert_refused(audited_runs(&root, short).await, Code::NotFound, "RUN_NOT_FOUND");
    for text in [node, &gone.id[..=node.len()], &random_part[..3]] {
        assert_refused(audited_runs(&alice, text).await, Code::NotFound, "RUN_NOT_FOUND");
    }
}

#[tokio::test]
async fn the_records_of_a_destroyed_run_are_found_by_its_name() {
    let daemon = Daemon::start();
    let [root, alice, bob, carol] = [0, ALICE, BOB, CAROL].map(|uid| daemon.client_as(uid));
    let create_and_destroy = async |client: &Client| {
        let run =
            client.create(CreateRunRequest { name: "my_web".into(), ..Default::default() }).await.unwrap();
        run.destroy().await.unwrap();
        run.id
    };
    create_and_destroy(&alice).await;
    let newest = create_and_destroy(&alice).await;
    assert_eq!(audited_runs(&root, "my_web").await.unwrap(), [&newest[..]]);
    assert_refused(audited_runs(&carol, "my_web").await, Code::NotFound, "RUN_NOT_FOUND");

    let bobs = create_and_destroy(&bob).await;
    assert_eq!(audited_runs(&alice, "my_web").await.unwrap(), [&newest[..]]);
    let ambiguous = audited_runs(&root, "my_web").await.unwrap_err();
    assert!(ambiguous.message().contains(&newest) && ambiguous.message().contains(&bobs), "{ambiguous}");
    let own = create_and_destroy(&root).await;
    assert_eq!(audited_runs(&root, "my_web").await.unwrap(), [own]);
}

#[tokio::test]
async fn a_follower_gets_each_record_once_and_a_callers_text_is_escaped() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let request = ReadAuditRequest { action: "write_file".into(), follow: true, ..Default::default() };
    run.write("before", "").await.unwrap();
    let (mut follower, mut seen) =
        (run.client.audit().read_audit(request).await.unwrap().into_inner(), Vec::new());
    run.write("a\n9 forged\x1b[2J", "").await.unwrap();
    while seen.len() < 4 {
        seen.extend(
            follower
                .message()
                .await
                .unwrap()
                .unwrap()
                .records_json
                .iter()
                .map(|line| line.parse::<Value>().unwrap()),
        );
    }
    assert_eq!(seen, run.client.audit_records("write_file").await);
    let (_, shown) = cli(&daemon, &["audit", "--action", "write_file"]);
    assert!(shown.lines().count() == 4 && !shown.contains('\x1b'), "{shown}");
}

#[tokio::test]
async fn a_changed_removed_or_moved_record_is_found() {
    let daemon = Daemon::start();
    daemon.run().await.sh("true").await;
    let (head, log) = (last_hash(&daemon), fs::read_to_string(first_log_file(&daemon)).unwrap());
    let lines: Vec<_> = log.split_inclusive('\n').map(String::from).collect();
    let rehashed = |line: &str| {
        let content = line.rsplit_once(",\"hash\":").unwrap().0.replace("\"time\":\"2", "\"time\":\"1");
        format!("{content},\"hash\":\"{}\"}}\n", sha256(&content))
    };
    assert!(lines.len() >= 5);
    for index in 0..lines.len() {
        let mut tampered = [(); 4].map(|()| lines.clone());
        tampered[0][index] = lines[index].replace("\"time\":\"2", "\"time\":\"1");
        tampered[1][index] = rehashed(&lines[index]);
        tampered[2].remove(index);
        tampered[3].swap(index, (index + 1) % lines.len());
        for (kind, tampered) in tampered.iter().enumerate() {
            fs::write(first_log_file(&daemon), tampered.concat()).unwrap();
            for arguments in [
                &["audit", "verify"][..],
                &["audit", "verify", "--head", &head, first_log_file(&daemon).to_str().unwrap()],
            ] {
                let (status, text) = cli(&daemon, arguments);
                assert!(status == 1 && text.contains("is broken"), "kind {kind} at {index}: {text}");
            }
        }
    }
    fs::write(first_log_file(&daemon), &log).unwrap();
    assert_audit_chain_intact(&daemon);

    // Adding or renaming a file can neither add records to the listing nor hide any.
    let log_file = |number: u64| daemon.path(&format!("state/audit/{number:020}.jsonl"));
    fs::write(log_file(1 << 40), rehashed(&lines[1])).unwrap();
    assert_eq!(cli(&daemon, &["audit", "--json"]).1, log);
    fs::rename(log_file(1), log_file(0)).unwrap();
    assert!(cli(&daemon, &["audit", "verify"]).1.contains("not named for its first record"));
    assert_eq!(cli(&daemon, &["audit", "verify", daemon.path("state").to_str().unwrap()]).0, 1);
}

#[tokio::test]
async fn truncation_while_the_daemon_was_down_is_detected_and_a_partial_line_is_repaired() {
    let mut daemon = Daemon::start();
    daemon.stop();
    let log = fs::read_to_string(first_log_file(&daemon)).unwrap();
    fs::write(first_log_file(&daemon), format!("{log}{{\"seq\":3,\"ti")).unwrap();
    daemon.restart();
    assert_audit_chain_intact(&daemon);
    assert_eq!(outcomes(&daemon.client().audit_records("audit").await), ["mended"]);

    let kept_elsewhere = last_hash(&daemon);
    daemon.stop();
    fs::write(first_log_file(&daemon), &log).unwrap();
    daemon.restart();
    assert!(cli(&daemon, &["audit", "verify"]).1.contains("some were removed"));

    // Root can replace the whole log with a valid new one. Only a hash that was kept elsewhere reveals that.
    daemon.stop();
    fs::remove_dir_all(daemon.path("state/audit")).unwrap();
    daemon.restart();
    assert_audit_chain_intact(&daemon);
    assert!(
        cli(&daemon, &["audit", "verify", "--head", &kept_elsewhere])
            .1
            .contains("has no record with the hash")
    );
}

#[tokio::test]
async fn after_older_files_are_archived_the_rest_verifies_from_their_last_hash() {
    let daemon = Daemon::start();
    let archived = last_hash(&daemon);
    fs::remove_file(first_log_file(&daemon)).unwrap();
    daemon.run().await;
    assert_eq!(
        [cli(&daemon, &["audit", "verify"]).0, cli(&daemon, &["audit", "verify", "--after", &archived]).0],
        [1, 0]
    );
}

#[tokio::test]
async fn floods_of_egress_and_of_refusals_are_counted_and_not_written_out() {
    let _lock = lock_for_heavy_load().await;
    let internet = Internet::start();
    let daemon = internet.daemon("");
    let (run, queries) = (internet.run(daemon.client(), request_allowing(&["api.test:*"])).await, 2500);
    run.exec_net_program(&format!(
        "for number in range({queries}): ask_name_server(dns_query([b'%d' % number, b'test']))\ntcp_exchange('api.test')"
    ))
    .await
    .success();
    run.destroy().await.unwrap();
    let lookups = run.client.audit_records("lookup").await;
    let denied = lookups.iter().filter(|record| record["outcome"] == "denied");
    assert_eq!(denied.map(|record| record["detail"]["count"].as_u64().unwrap_or(1)).sum::<u64>(), queries);
    assert!(
        lookups.len() < 1010 && lookups.iter().any(|record| record["outcome"] == "allowed"),
        "{}",
        lookups.len()
    );

    for _ in 0..1500 {
        run.get().await.unwrap_err();
    }
    assert!((1000..1400).contains(&run.client.audit_records("get_run").await.len()));
}
