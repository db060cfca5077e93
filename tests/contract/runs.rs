//! Tests of a Run's lifecycle: creating, inspecting, listing, extending, expiring and destroying it. `names`
//! covers names and id prefixes.

mod names;

use std::time::Duration;

use sandboxd_tests::*;
use tonic::Code;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::{HealthCheckRequest, health_check_response};
use tonic_types::StatusExt;

async fn with_ttl(daemon: &Daemon, ttl: Duration) -> TestRun {
    daemon.client().create(CreateRunRequest { ttl: proto_duration(ttl), ..Default::default() }).await.unwrap()
}

#[tokio::test]
async fn a_run_reports_its_caps_what_is_enforced_and_its_usage() {
    let daemon = Daemon::with_config("node = 'n-7'\n[profiles.small]\nmemory = '128M'\npids = 20");
    let caps = Caps { cpus: Some(0.5), ..Default::default() };
    let request = CreateRunRequest { profile: "small".into(), caps: Some(caps), ..Default::default() };
    let run = daemon.client().create(request).await.unwrap();
    let status = run
        .sh("head -c 20M /dev/zero >file; sleep 3000 & grep -E '^(NoNewPrivs|Seccomp):' /proc/self/status")
        .await;
    assert_eq!(status, "NoNewPrivs:\t0\nSeccomp:\t2");

    // The disk usage is reported as zero if the agent does not answer in time.
    let mut got = Run::default();
    eventually("the agent has measured in time", async || {
        got = run.get().await.unwrap();
        got.usage.as_ref().unwrap().disk_bytes > 0
    })
    .await;
    assert!(
        got.id.starts_with("n-7-") && got.owner == "uid:0" && got.state() == RunState::Running,
        "{got:?}"
    );
    assert_eq!(
        got.caps,
        Some(Caps { memory_bytes: Some(128 * MIB), disk_bytes: Some(1024 * MIB), pids: Some(20), ..caps })
    );
    assert_eq!(got.expire_time.unwrap().seconds - got.create_time.unwrap().seconds, 3600);
    let (enforced, usage) = (got.enforcement.unwrap(), got.usage.unwrap());
    assert!(enforced.seccomp && !enforced.no_new_privs && enforced.landlock_abi >= 2, "{enforced:?}");
    assert_eq!(
        enforced.root_capabilities.join(" ").replace("CAP_", ""),
        "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID SYS_CHROOT"
    );
    assert_eq!(enforced.guest_kernel, if on_microvm() { run.sh("uname -r").await } else { String::new() });
    assert!(usage.pids == 1 && usage.disk_bytes >= 20 * MIB && usage.memory_bytes > 0, "{usage:?}");
    assert!(usage.cpu_time.unwrap() != Default::default(), "{usage:?}");
}

#[tokio::test]
async fn each_run_has_host_uids_of_its_own_even_across_daemons() {
    let daemons = [Daemon::start(), Daemon::start()];
    let mut bases = std::collections::BTreeSet::new();
    for daemon in daemons.iter().cycle().take(6) {
        let run = daemon.run().await;
        let base = run.get().await.unwrap().enforcement.unwrap().host_uid_base;
        if on_microvm() {
            let status =
                std::fs::read_to_string(format!("/proc/{}/status", daemon.agent_or_vmm_pid(&run))).unwrap();
            assert!(status.contains(&format!("\nUid:\t{base}\t{base}\t{base}\t{base}\n")), "{status}");
        } else {
            assert_eq!(run.sh("head -n 1 /proc/self/uid_map | xargs").await, format!("0 {base} 65536"));
        }
        assert!(base > 65536 && base % 65536 == 0 && bases.insert(base));
    }
}

#[tokio::test]
async fn a_run_that_uses_up_its_inotify_instances_does_not_affect_another_run() {
    let daemon = Daemon::start();
    let (greedy, neighbour) = (daemon.run().await, daemon.run().await);
    let take_all = "import ctypes, sys\ninit = ctypes.CDLL(None).inotify_init\n\
                    print(sum(init() >= 0 for _ in range(2048)), 'taken', flush=True); sys.stdin.read()";
    let mut events = greedy.stream(Command { open_stdin: true, ..argv(&["python3", "-c", take_all]) }).await;
    events.read_until("taken").await;
    assert_eq!(neighbour.python(take_all).await, events.received.text());
}

#[tokio::test]
async fn runs_are_listed_by_label_a_page_at_a_time() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let labels = |pairs: &[(&str, &str)]| {
        pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
    };
    let mut ids = Vec::new();
    for parity in ["even", "odd", "even", "odd", "even"] {
        let request =
            CreateRunRequest { labels: labels(&[("a.b/c", parity), ("all", "")]), ..Default::default() };
        ids.push(client.create(request).await.unwrap().id);
    }
    let list = async |pairs, page_token: &str| {
        let request = ListRunsRequest {
            page_size: 2,
            page_token: page_token.into(),
            labels: labels(pairs),
            show_ended: false,
        };
        let page = client.runs().list_runs(request).await.unwrap().into_inner();
        (page.runs.into_iter().map(|run| run.id).collect::<Vec<_>>(), page.next_page_token)
    };
    let even = &[("a.b/c", "even"), ("all", "")][..];
    let (first, token) = list(even, "").await;
    assert_eq!(first, [&ids[0][..], &ids[2]]);
    assert_eq!(list(even, &token).await, (vec![ids[4].clone()], String::new()));
    assert_eq!(list(&[("a.b/c", "odd"), ("other", "")], "").await, (vec![], String::new()));
}

#[tokio::test]
async fn at_its_deadline_a_run_ends_its_calls_and_leaves_only_a_record() {
    let _lock = lock_for_short_timeouts().await;
    let daemon = Daemon::start();
    let run = with_ttl(&daemon, scaled_secs(3)).await;
    let outcome = run.exec(shell("trap '' TERM; echo so-far; sleep 3000")).await;
    assert_eq!((outcome.result.ending(), &outcome.text()[..]), (Ending::TimedOut, "so-far"));
    assert!(outcome.result.message.contains("deadline"), "{}", outcome.result.message);
    assert_refused(run.try_exec(argv(&["true"])).await, Code::FailedPrecondition, "RUN_ENDED");
    assert_refused(run.extend(scaled_secs(60)).await, Code::FailedPrecondition, "RUN_ENDED");

    eventually("it has expired", async || run.get().await.unwrap().state() == RunState::Expired).await;
    daemon.assert_no_leftovers();
    assert_eq!(run.wait(&outcome.call_id).await.result, outcome.result);
    assert!(run.client.list().await.is_empty());
    let ended = run.client.runs().list_runs(ListRunsRequest { show_ended: true, ..Default::default() }).await;
    assert_eq!(ended.unwrap().into_inner().runs.len(), 1);
    run.destroy().await.unwrap();
    assert_refused(run.get().await, Code::NotFound, "RUN_NOT_FOUND");
}

#[tokio::test]
async fn extending_moves_the_deadline_for_running_calls_too() {
    let _lock = lock_for_short_timeouts().await;
    let daemon = Daemon::start();
    let run = with_ttl(&daemon, scaled_secs(3)).await;
    let call = run.start(shell(&format!("sleep {}", scaled_secs(4).as_secs()))).await;
    run.extend(scaled_secs(600)).await.unwrap();
    run.wait(&call).await.success();
    run.extend(scaled_secs(1)).await.unwrap();
    eventually("it has expired", async || run.get().await.unwrap().state() == RunState::Expired).await;
}

#[tokio::test]
async fn destroying_a_run_cancels_its_calls_and_forgets_it() {
    let daemon = Daemon::start();
    let run = daemon.run().await;
    let mut events = run.stream(shell("trap '' TERM; echo ready; sleep 3000")).await;
    events.read_until("ready").await;
    run.destroy().await.unwrap();
    assert!(daemon.is_dead(&run));
    let result = events.finish().await.result;
    assert_eq!((result.ending(), result.truncated), (Ending::Canceled, true));
    assert_refused(run.destroy().await, Code::NotFound, "RUN_NOT_FOUND");
}

#[tokio::test]
async fn a_full_host_refuses_with_a_hint_and_has_room_once_a_run_ends() {
    let daemon = Daemon::with_config("[capacity]\nmax_runs = 2");
    let (first, _second) = (daemon.run().await, daemon.run().await);
    let status = assert_refused(
        daemon.client().create(Default::default()).await,
        Code::ResourceExhausted,
        "HOST_FULL",
    );
    assert!(status.get_details_retry_info().unwrap().retry_delay.is_some());
    first.destroy().await.unwrap();
    daemon.run().await;
}

#[tokio::test]
async fn disk_caps_together_stay_within_the_free_space() {
    let daemon = Daemon::start();
    let filesystem = rustix::fs::statvfs(daemon.path("state")).unwrap();
    let caps = Caps {
        disk_bytes: Some((filesystem.f_bavail * filesystem.f_frsize / 5 * 3) as i64),
        ..Default::default()
    };
    daemon.run_with(caps).await.sh("true").await;
    let second = daemon.client().create(CreateRunRequest { caps: Some(caps), ..Default::default() }).await;
    assert!(assert_refused(second, Code::ResourceExhausted, "HOST_FULL").message().contains("disk"));
}

#[tokio::test]
async fn health_and_profiles_are_served() {
    let daemon = Daemon::with_config("[profiles.big]\nmax.pids = 999");
    let client = daemon.client_as(1234);
    for service in ["", "sandboxd.v1.RunService"] {
        let health =
            HealthClient::new(client.0.clone()).check(HealthCheckRequest { service: service.into() }).await;
        assert_eq!(health.unwrap().into_inner().status(), health_check_response::ServingStatus::Serving);
    }
    let list = async |page_token| {
        client
            .host()
            .list_profiles(ListProfilesRequest { page_size: 1, page_token })
            .await
            .unwrap()
            .into_inner()
    };
    let first = list(String::new()).await;
    assert_eq!(first.profiles[0].max.as_ref().unwrap().caps.unwrap().pids, Some(999));
    let last = list(first.next_page_token).await;
    assert_eq!((&last.profiles[0].name[..], &last.next_page_token[..]), ("default", ""));
}

#[tokio::test]
#[ignore = "needs grpcurl; `make test` runs it where there is one"]
async fn the_api_docs_grpcurl_example_works_by_reflection_alone() {
    let daemon = Daemon::start();
    let doc = include_str!("../../docs/api.md");
    let script = doc.split("```sh\n").nth(1).unwrap().split("```").next().unwrap();
    let script = script.replace("/run/sandboxd/sandboxd.sock", daemon.path("socket").to_str().unwrap());
    let output =
        std::process::Command::new("bash").args(["-euo", "pipefail", "-c", &script]).output().unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "42\n{}\n",
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(daemon.client().list().await.is_empty());
}

#[tokio::test]
async fn a_run_that_is_being_destroyed_is_not_shown_as_running() {
    let daemon = Daemon::start();
    for _ in 0..5 {
        let run = daemon.run().await;
        let get_once_it_refuses = async {
            while run.extend(scaled_secs(600)).await.is_ok() {}
            run.get().await
        };
        let (destroyed, shown) = tokio::join!(run.destroy(), get_once_it_refuses);
        destroyed.unwrap();
        assert_refused(shown, Code::NotFound, "RUN_NOT_FOUND");
    }
}
