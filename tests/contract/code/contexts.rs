//! Tests of creating, listing, restarting and deleting code contexts, and of what they outlast.

use futures_util::future::join_all;

use super::*;

async fn create(run: &TestRun, language: &str, workdir: &str) -> Result<CodeContext, Status> {
    let request = CreateCodeContextRequest {
        run_id: run.id.clone(),
        language: language.into(),
        workdir: workdir.into(),
    };
    Ok(service(run).create_code_context(request).await?.into_inner().context.unwrap())
}

async fn list(run: &TestRun) -> Vec<CodeContext> {
    let request = ListCodeContextsRequest { run_id: run.id.clone() };
    service(run).list_code_contexts(request).await.unwrap().into_inner().contexts
}

async fn execute_in(run: &TestRun, context_id: &str, source: &str) -> Result<Execution, Status> {
    try_execute(run, RunCodeRequest { context_id: context_id.into(), ..code(source) }).await
}

#[tokio::test]
async fn concurrent_first_requests_share_a_kernel_and_other_contexts_are_separate() {
    let daemon = Daemon::start();
    let run = daemon.run_with_tools().await;
    let first = join_all([(); 3].map(|()| execute(&run, "x = 1"))).await;
    let mut counts = Vec::from_iter(first.iter().map(|execution| execution.finished.execution_count));
    counts.sort();
    assert_eq!(counts, [1, 2, 3]);

    assert_eq!(error_field(&create(&run, "", "/absent").await.unwrap_err()), "workdir");
    let own = create(&run, "Python", "/tmp").await.unwrap();
    let default =
        CodeContext { id: "default-python".into(), language: "python".into(), workdir: "/workspace".into() };
    assert_eq!(list(&run).await, [default.clone(), own.clone()]);
    let state = "import os; os.getcwd(), 'x' in dir()";
    assert_eq!(execute_in(&run, &own.id, state).await.unwrap().value(), "('/tmp', False)");

    execute_in(&run, &own.id, "x = 2; os.chdir('/')").await.unwrap();
    let (run_id, context_id) = (run.id.clone(), own.id.clone());
    let restart = RestartCodeContextRequest { run_id: run_id.clone(), context_id: context_id.clone() };
    service(&run).restart_code_context(restart).await.unwrap();
    let restarted = execute_in(&run, &own.id, state).await.unwrap();
    assert_eq!((restarted.value(), &restarted.finished.hint[..]), ("('/tmp', False)", ""));

    let child = "import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True).pid";
    let child = execute_in(&run, &own.id, child).await.unwrap();
    service(&run).delete_code_context(DeleteCodeContextRequest { run_id, context_id }).await.unwrap();
    run.sh(&format!("! grep -qs sleep /proc/{}/cmdline", child.value())).await;
    assert_eq!(list(&run).await, [default]);
    for id in [&own.id[..], "../x", "default-"] {
        assert_refused(execute_in(&run, id, "1").await, Code::NotFound, "CODE_CONTEXT_NOT_FOUND");
    }
}

#[tokio::test]
async fn another_language_runs_on_the_kernel_that_is_installed_for_it() {
    let daemon = Daemon::start();
    let run = daemon.run_with_tools().await;
    let missing = assert_refused(create(&run, "snake", "").await, Code::FailedPrecondition, "KERNEL_FAILED");
    assert!(missing.message().contains("no Jupyter kernel for snake"), "{missing}");

    let argv = ["python", "-m", "ipykernel_launcher", "-f", "{connection_file}"];
    let spec =
        json!({"argv": argv, "display_name": "Snake", "language": "Snake", "env": {"FROM_SPEC": "yes"}});
    run.write("~/.local/share/jupyter/kernels/other/kernel.json", spec.to_string()).await.unwrap();
    let request = RunCodeRequest { language: "SNAKE".into(), ..code("import os; os.environ['FROM_SPEC']") };
    assert_eq!(try_execute(&run, request.clone()).await.unwrap().value(), "'yes'");
    let with_env = RunCodeRequest { env: [("A".into(), "b".into())].into(), ..request };
    assert_eq!(error_field(&try_execute(&run, with_env).await.unwrap_err()), "env");
    assert_eq!(Vec::from_iter(list(&run).await.into_iter().map(|context| context.id)), ["default-snake"]);
}

#[tokio::test]
async fn a_context_outlasts_a_restart_of_the_daemon_and_works_in_a_copy() {
    let mut daemon = Daemon::with_config("profiles.default.memory = '256M'");
    let run = daemon.run_with_tools().await;
    let own = create(&run, "", "").await.unwrap();
    execute_in(&run, &own.id, "x = 1").await.unwrap();
    daemon.kill();
    daemon.restart();
    let run = run.with_client(daemon.client());
    assert_eq!(execute_in(&run, &own.id, "x").await.unwrap().value(), "1");

    run.snapshot("saved").await.unwrap();
    let copy =
        run.client.create(CreateRunRequest { snapshot: "saved".into(), ..Default::default() }).await.unwrap();
    let in_copy = execute_in(&copy, &own.id, "x = globals().get('x', 10) + 1; x").await.unwrap();
    let is_told = in_copy.finished.hint.contains("without the earlier variables");
    assert_eq!((in_copy.value(), is_told), if on_microvm() { ("2", false) } else { ("11", true) });
    assert_eq!(execute_in(&run, &own.id, "x").await.unwrap().value(), "1");
}
