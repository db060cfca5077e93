//! Tests of running code on Jupyter kernels: its output and results, and what the gate sees of it.
//! `contexts` tests the life of a context, and `stopping` tests timeouts and the end of a kernel.

mod contexts;
mod stopping;

use sandboxd_tests::code_service_client::CodeServiceClient;
use sandboxd_tests::run_code_response::Event;
use sandboxd_tests::*;
use serde_json::{Value, json};
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

/// Everything that one execution sent.
#[derive(Debug, Default)]
struct Execution {
    stdout: String,
    stderr: String,
    results: Vec<CodeResult>,
    error: Option<CodeError>,
    finished: CodeFinished,
}

impl Execution {
    /// Returns one format of the last result.
    #[track_caller]
    fn format(&self, media_type: &str) -> &[u8] {
        let found = self.results.last().and_then(|result| result.formats.get(media_type));
        found.unwrap_or_else(|| panic!("no {media_type} in {self:?}"))
    }

    #[track_caller]
    fn value(&self) -> &str {
        str::from_utf8(self.format("text/plain")).unwrap()
    }
}

fn service(run: &TestRun) -> CodeServiceClient<Channel> {
    CodeServiceClient::new(run.client.0.clone())
}

fn code(code: &str) -> RunCodeRequest {
    RunCodeRequest { code: code.into(), timeout: proto_duration(scaled_secs(120)), ..Default::default() }
}

async fn start(run: &TestRun, request: RunCodeRequest) -> Result<Streaming<RunCodeResponse>, Status> {
    Ok(service(run).run_code(RunCodeRequest { run_id: run.id.clone(), ..request }).await?.into_inner())
}

async fn try_execute(run: &TestRun, request: RunCodeRequest) -> Result<Execution, Status> {
    let (mut events, mut execution) = (start(run, request).await?, Execution::default());
    loop {
        match events.message().await?.expect("the stream stopped with no ending").event.unwrap() {
            Event::Stdout(text) => execution.stdout += &text,
            Event::Stderr(text) => execution.stderr += &text,
            Event::Result(result) => execution.results.push(result),
            Event::Error(error) => execution.error = Some(error),
            Event::Finished(finished) => return Ok(Execution { finished, ..execution }),
        }
    }
}

async fn execute(run: &TestRun, source: &str) -> Execution {
    try_execute(run, code(source)).await.unwrap()
}

#[tokio::test]
async fn code_keeps_its_variables_and_reports_its_output_values_and_errors() {
    let daemon = Daemon::start();
    let run = daemon.run_with_tools().await;
    // A module of the user's must not replace one that the kernel needs, but the code can import it.
    run.sh("echo 'raise SystemExit(9)' >hmac.py; echo 'six = 6' >own.py").await;
    let first =
        execute(&run, "import os, own, sys\r\nx = own.six\r\nprint('é'); print('oops', file=sys.stderr)")
            .await;
    assert_eq!((&first.stdout[..], &first.stderr[..], first.results.len()), ("é\n", "oops\n", 0));
    assert_eq!(first.finished, CodeFinished { execution_count: 1, ..Default::default() });

    let second = execute(&run, "display('shown'); {'answer': x * 7}").await;
    assert_eq!(Vec::from_iter(second.results.iter().map(|result| result.is_main)), [false, true]);
    assert_eq!(
        serde_json::from_slice::<Value>(second.format("application/json")).unwrap(),
        json!({"answer": 42})
    );

    let CodeError { name, value, traceback } = execute(&run, "x / 0").await.error.unwrap();
    assert_eq!((&name[..], &value[..]), ("ZeroDivisionError", "division by zero"));
    assert!(traceback.contains("x / 0") && !traceback.contains('\x1b'), "{traceback}");

    let children =
        execute(&run, "print(0); os.system('seq 30000'); print('last'); os.system('echo end >&2');").await;
    let numbers: String = (0..=30000).map(|number| format!("{number}\n")).collect();
    assert!(children.stdout == numbers + "last\n" && children.stderr == "end\n", "{}", children.stderr);
    let in_turn = "for i in range(0, 40, 2): print(i); os.system(f'echo {i + 1}; sleep 0.02')";
    assert_eq!(execute(&run, in_turn).await.stdout, String::from_iter((0..40).map(|i| format!("{i}\n"))));

    let show =
        "os.environ.get('A'), os.environ.get('B'), [name for name in os.environ if 'SANDBOXD_S' in name]";
    execute(&run, "os.environ['A'] = 'own'").await;
    let env = [("A".into(), "it's".into()), ("B".into(), "\n".into())].into();
    let with_env = try_execute(&run, RunCodeRequest { env, ..code(show) }).await.unwrap();
    assert_eq!(with_env.value(), r#"("it's", '\n', [])"#);
    assert_eq!(execute(&run, show).await.value(), "('own', None, [])");

    let denied = execute(&run, "import socket; socket.gethostbyname('example.com')").await;
    assert!(denied.finished.hint.contains("denied example.com"), "{denied:?}");

    // The client has gRPC's default limit of 4 MiB on a message.
    let large = "print('€' * 2_000_000, end='')\n\
                 display({'text/html': 'a' * 5_000_000, 'text/plain': 'small'}, raw=True)";
    let large = execute(&run, large).await;
    assert_eq!((large.stdout.len(), large.value(), large.results[0].formats.len()), (6_000_000, "small", 1));
    assert!(large.finished.hint.contains("over the limit"), "{}", large.finished.hint);
}

#[tokio::test]
async fn charts_and_tables_need_no_setup() {
    let daemon = Daemon::start();
    let run = daemon.run_with_tools().await;
    let chart = execute(&run, "import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show()").await;
    assert!(chart.format("image/png").starts_with(b"\x89PNG"));

    let table = execute(&run, "import pandas\npandas.DataFrame({'n': range(1000)})").await;
    assert!(table.format("text/html").starts_with(b"<div>"));
    let rows: Value = serde_json::from_slice(table.format("application/vnd.dataresource+json")).unwrap();
    assert_eq!(rows["data"][999], json!({"index": 999, "n": 999}));
}

#[tokio::test]
async fn the_policy_and_the_audit_log_see_code_as_the_stdin_of_a_command() {
    let folder = scratch_dir();
    let (policy, rules) = (folder.path().join("policy.cedar"), "permit(principal, action, resource);");
    let config = |condition: &str| {
        let rule = format!(r#"forbid(principal, action == Action::"exec", resource) {condition};"#);
        std::fs::write(&policy, format!("{rules} {rule}")).unwrap();
        format!("policy.file = {policy:?}")
    };
    let daemon = Daemon::with_config(&config(r#"when { context.arguments.stdin like "*forbidden*" }"#));
    let run = daemon.run_with_tools().await;
    for source in ["1", "2", "1"] {
        assert_eq!(execute(&run, source).await.value(), source);
    }
    let records = run.client.audit_records("exec").await;
    let started = records.iter().filter(|record| record["outcome"] == "started");
    let hashes = Vec::from_iter(started.map(|record| record["arguments"].as_str().unwrap()));
    assert!(matches!(hashes[..], [_kernel, one, two, again] if one != two && one == again), "{hashes:?}");

    assert_refused(try_execute(&run, code("'forbidden'")).await, Code::PermissionDenied, "POLICY_DENIED");
    // A kernel that is already running is no way around a new rule.
    daemon.reload(&config(r#"unless { context.arguments.program == "git" }"#));
    assert_refused(try_execute(&run, code("1")).await, Code::PermissionDenied, "POLICY_DENIED");
}

#[tokio::test]
async fn a_missing_or_hostile_python_gives_a_clear_error() {
    let daemon = Daemon::start();
    let defaults =
        Some(CallDefaults { env: [("PATH".into(), "/workspace".into())].into(), ..Default::default() });
    let request = CreateRunRequest { image: tools_image(), defaults, ..Default::default() };
    let run = daemon.client().create(request).await.unwrap();
    let failure = async || {
        let status =
            assert_refused(try_execute(&run, code("1")).await, Code::FailedPrecondition, "KERNEL_FAILED");
        status.message().to_owned()
    };
    assert!(failure().await.contains("has no python3"));

    let description = r#"echo '{"id": "", "language": "", "workdir": ""}'"#;
    for (script, expected) in [
        (r#"exec /usr/bin/python3 -S "$@""#.into(), "pip install ipykernel"),
        ("/usr/bin/head -c 6000000 /dev/zero; exec /bin/sleep 600".into(), "something other than"),
        (
            format!(r#"[ "$1" = -I ] || exec /bin/{description}; printf '{{"stdout": "%04500000d"}}\n' 0"#),
            "something other than",
        ),
    ] {
        run.write("python3", format!("#!/bin/sh\n{script}\n")).await.unwrap();
        run.exec(argv(&["/bin/chmod", "+x", "python3"])).await.success();
        let message = failure().await;
        assert!(message.contains(expected), "{message}");
    }
    eventually("no call is left", async || run.calls().await.iter().all(|call| call.result.is_some())).await;
}
