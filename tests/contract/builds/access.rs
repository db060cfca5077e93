//! Tests of who may build, commit and export, of tenants' image names, and of the policy and approvals.

use sandboxd_tests::images::{ImageWorkspace, REGISTRY};

use super::*;

/// Returns a build without a RUN step, whose image has `text` in the file `/origin`.
fn marked(name: &str, text: &str) -> Build {
    Build::new("FROM shell\nCOPY origin /").file("origin", text).name(name)
}

async fn origin(client: &Client, image: &str) -> String {
    sh_in(client, image, "cat /origin 2>/dev/null || echo none").await
}

/// Lists the images in pages of one, each as `TENANT/NAME`.
async fn list(client: &Client) -> Result<Vec<String>, Status> {
    let (mut names, mut page_token) = (Vec::new(), String::new());
    loop {
        let page =
            client.images().list_images(ListImagesRequest { page_size: 1, page_token }).await?.into_inner();
        names.extend(page.images.iter().map(|image| format!("{}/{}", image.tenant, image.name)));
        page_token = page.next_page_token;
        if page_token.is_empty() {
            return Ok(names);
        }
    }
}

async fn delete(client: &Client, name: &str, tenant: &str) -> Result<(), Status> {
    client
        .images()
        .delete_image(DeleteImageRequest { name: name.into(), tenant: tenant.into() })
        .await
        .map(drop)
}

#[track_caller]
fn assert_denied<T>(outcome: Result<T, Status>, reason: &str) -> Status {
    assert_refused(outcome, Code::PermissionDenied, reason)
}

#[tokio::test]
async fn making_an_image_needs_allow_build_and_allow_root() {
    let daemon = daemon_with_base("profiles.rootless = { allow_build = true, allow_root = false }").await;
    let (alice, admin) = (daemon.client_as(ALICE), daemon.client());
    assert_denied(marked("a", "").run(&alice).await.result, "BUILD_NOT_ALLOWED");
    let run = alice.create(request_for_image("shell")).await.unwrap();
    assert_denied(commit(&run, "a").await, "BUILD_NOT_ALLOWED");
    assert_denied(export(&alice, "shell").await, "ADMIN_ONLY");
    assert_denied(list(&alice).await, "ADMIN_ONLY");

    let rootless = CreateRunRequest { profile: "rootless".into(), ..request_for_image("shell") };
    let run = alice.create(rootless).await.unwrap();
    for client in [alice, admin] {
        let build = marked("a", "").with(|start| start.profile = "rootless".into());
        assert_denied(build.run(&client).await.result, "ROOT_FORBIDDEN");
        assert_denied(commit(&run.with_client(client), "a").await, "ROOT_FORBIDDEN");
    }
}

#[tokio::test]
async fn a_tenants_image_is_found_first_by_that_tenant_and_by_nobody_else() {
    let daemon =
        daemon_with_base(&format!("{TENANTS}profiles.default.max.images = ['shell', 'toolbox']")).await;
    let [admin, alice, bob, carol] = [0, ALICE, BOB, CAROL].map(|uid| daemon.client_as(uid));
    assert_eq!(marked("toolbox", "shared").run(&admin).await.success().tenant, "");
    for (name, text) in [("toolbox", "acme"), ("private:1", "private")] {
        assert_eq!(marked(name, text).run(&alice).await.success().tenant, "acme");
    }
    assert_eq!([origin(&bob, "toolbox").await, origin(&carol, "toolbox").await], ["acme", "shared"]);

    let run = bob.create(request_for_image("private:1")).await.unwrap();
    run.snapshot("saved").await.unwrap();
    let copy = bob.create(CreateRunRequest { snapshot: "saved".into(), ..Default::default() }).await.unwrap();
    assert_eq!(commit(&copy, "committed").await.unwrap().tenant, "acme");
    let hint =
        async |client: &Client| client.create(request_for_image("typo")).await.err().unwrap().to_string();
    assert!(hint(&alice).await.contains("private:1") && !hint(&carol).await.contains("private"));
    assert_denied(carol.create(request_for_image("private:1")).await, "ABOVE_PROFILE_MAX");
    assert_denied(Build::new("FROM private:1").run(&carol).await.result, "ABOVE_PROFILE_MAX");

    assert_eq!(list(&bob).await.unwrap(), ["acme/committed:latest", "acme/private:1", "acme/toolbox:latest"]);
    assert!(list(&carol).await.unwrap().is_empty() && list(&admin).await.unwrap().len() == 5);
    assert!(!export(&bob, "toolbox").await.unwrap().is_empty());
    for name in ["private:1", "toolbox"] {
        let status = assert_refused(export(&carol, name).await, Code::NotFound, "IMAGE_NOT_FOUND");
        assert!(!status.message().contains("committed") && !status.message().contains("shell"), "{status}");
        assert_refused(delete(&carol, name, "").await, Code::NotFound, "IMAGE_NOT_FOUND");
    }
    assert_denied(delete(&carol, "toolbox", "acme").await, "ADMIN_ONLY");
    delete(&admin, "toolbox", "acme").await.unwrap();
    assert_eq!(origin(&alice, "toolbox").await, "shared");
}

#[tokio::test]
async fn a_tenants_image_never_stands_in_for_one_that_the_operator_or_an_admin_chose() {
    let config = "admins = [1002]\nprofiles.fixed = { image = 'shell', allow_build = true }\n\
                  mcp.probe = { image = 'shell', command = ['sh', '-c', 'ls /origin >&2'] }";
    let daemon = daemon_with_base(&format!("{TENANTS}{config}")).await;
    let [alice, admin_in_acme] = [ALICE, BOB].map(|uid| daemon.client_as(uid));
    for (name, profile) in [("host", ""), ("base", ""), ("shell:latest", "fixed")] {
        let build = marked(name, "").with(|start| start.profile = profile.into());
        let status = assert_refused(build.run(&alice).await.result, Code::InvalidArgument, "INVALID_FIELD");
        assert_eq!(error_field(&status), "name");
    }
    marked("shell", "acme").run(&alice).await.success();
    assert_eq!([origin(&alice, "shell").await, origin(&admin_in_acme, "shell").await], ["acme", "none"]);
    for image in ["", "shell"] {
        let request = CreateRunRequest { profile: "fixed".into(), ..request_for_image(image) };
        alice.create(request).await.unwrap().sh("test ! -e /origin").await;
    }
    let launch = Some(McpLaunch { server: "probe".into(), ..Default::default() });
    let status = alice.mcp().start_mcp_session(StartMcpSessionRequest { launch }).await.unwrap_err();
    assert!(status.message().contains("No such file"), "{status}");
}

#[tokio::test]
async fn a_base_image_needs_its_grant_and_its_pull_even_if_every_step_is_cached() {
    let workspace = ImageWorkspace::create();
    let _registry = workspace.mock_registry("image(shell())");
    let granted = format!("{TENANTS}profiles.default.max.images = ['{REGISTRY}/team/*']\n");
    let daemon = Daemon::with_config(&granted);
    let alice = daemon.client_as(ALICE);
    let build = Build::new(format!("FROM scratch\nCOPY --from={REGISTRY}/team/tools /bin/busybox /"));

    let no_pulls = r#"forbid(principal, action == Action::"pull_image", resource);"#;
    daemon.reload(&format!("{granted}{}", policy_config(&daemon, no_pulls)));
    assert_denied(build.run(&alice).await.result, "POLICY_DENIED");
    assert_eq!(workspace.requests(), "");

    daemon.reload(&granted);
    build.run(&alice).await.success();
    assert!(build.run(&alice).await.steps.last().unwrap().cached);
    daemon.reload(TENANTS);
    assert_eq!(
        error_detail(&assert_denied(build.run(&alice).await.result, "ABOVE_PROFILE_MAX"), "line"),
        "2"
    );
}

#[tokio::test]
async fn a_single_word_in_from_is_pulled_with_the_tag_latest_if_the_profile_grants_that() {
    // The daemon is in the mock's network namespace, which has no route out.
    let workspace = ImageWorkspace::create();
    let _registry = workspace.mock_registry("image(shell())");
    let daemon = Daemon::with_config(&format!(
        "{TENANTS}profiles.default.max.images = ['toolbox:*']\nregistries.'docker.io'.mirrors = ['{REGISTRY}']"
    ));
    let alice = daemon.client_as(ALICE);
    Build::new("FROM toolbox").run(&alice).await.success();
    let requests = workspace.requests();
    assert!(requests.contains("/v2/library/toolbox/manifests/latest"), "{requests}");
    Build::new("FROM toolbox").run(&alice).await.success();

    let status = assert_denied(Build::new("FROM toolbo").run(&alice).await.result, "ABOVE_PROFILE_MAX");
    let (_, usable) = status.message().split_once("that you can use").unwrap();
    assert!(usable.contains("toolbox:latest") && !usable.contains("host"), "{status}");
    assert_eq!(workspace.requests(), requests);
}

#[tokio::test]
async fn a_policy_for_runs_and_files_is_not_bypassed_through_an_image() {
    let daemon = daemon_with_base(TENANTS).await;
    let alice = daemon.client_as(ALICE);
    let forbid = |action: &str, condition: &str, more: &str| {
        let rule =
            format!(r#"forbid(principal, action == Action::"{action}", resource) when {{ {condition} }};"#);
        daemon.reload(&format!("{TENANTS}{}", policy_config(&daemon, &format!("{rule}{more}"))));
    };
    let with_step = Build::new("FROM shell\nRUN true").name("trusted");
    with_step.run(&alice).await.success();
    let run = alice.create(request_for_image("shell")).await.unwrap();

    forbid("create_run", r#"!["shell", "trusted"].contains(context.arguments.image)"#, "");
    assert_denied(alice.create(request_for_image("trusted")).await, "POLICY_DENIED");
    forbid("create_run", r#"context.arguments.image == "shell""#, "");
    assert_denied(marked("a", "").run(&alice).await.result, "POLICY_DENIED");
    forbid("create_run", "!context.arguments.allow.isEmpty()", "");
    let download = Build::new("FROM scratch\nADD http://unused.test/a /").allow(&["unused.test:1"]);
    assert_denied(download.run(&daemon.client()).await.result, "POLICY_DENIED");
    forbid("exec", r#"context.in_build && context.arguments.user == "root""#, "");
    assert_denied(with_step.run(&alice).await.result, "POLICY_DENIED");
    forbid("write_file", "true", "");
    assert_denied(marked("a", "").run(&alice).await.result, "POLICY_DENIED");
    forbid("create_snapshot", "true", "");
    assert_denied(commit(&run, "a").await, "POLICY_DENIED");

    let named = r#"permit(principal, action == Action::"commit_image", resource);"#;
    forbid("read_file", r#"context.arguments.user == "root""#, "");
    assert_denied(commit(&run, "a").await, "POLICY_DENIED");
    forbid("read_file", r#"context.arguments.user == "root""#, named);
    commit(&run, "a").await.unwrap();
    assert_denied(export(&alice, "a").await, "POLICY_DENIED");
}

#[tokio::test]
async fn an_approval_covers_one_dockerfile_with_its_arguments_and_each_step_is_audited() {
    let daemon = daemon_with_base(TENANTS).await;
    let (alice, admin) = (daemon.client_as(ALICE), daemon.client());
    let ask = r#"@ask forbid(principal, action == Action::"build_image", resource);
                 @ask forbid(principal, action == Action::"exec", resource)
                 when { context.arguments.line like "*rm *" };"#;
    daemon.reload(&format!("{TENANTS}{}", policy_config(&daemon, ask)));
    let hold = async |build: &Build| {
        let status =
            assert_refused(build.run(&alice).await.result, Code::FailedPrecondition, "APPROVAL_REQUIRED");
        error_detail(&status, "approval_id")
    };
    let approve = async |build: &Build| {
        let (approval_id, state) = (hold(build).await, ApprovalState::Approved.into());
        let request = DecideApprovalRequest { approval_id, state, ..Default::default() };
        admin.approvals().decide_approval(request).await.unwrap().into_inner().approval.unwrap()
    };
    let build = Build::new("FROM shell\nARG A\nRUN echo $A");
    assert!(approve(&build).await.request_json.contains("RUN echo $A"));
    hold(&build.clone().with(|start| start.build_args = [("A".into(), "1".into())].into())).await;
    hold(&Build::new("FROM shell\nARG A\nRUN echo  $A")).await;
    let image = build.run(&alice).await.success();
    hold(&build).await;

    let records = admin.audit_records("").await;
    let built =
        records.iter().find(|record| record["action"] == "build_image" && record["outcome"] == "succeeded");
    let built = built.unwrap();
    assert_eq!(format!("sha256:{}", built["result"].as_str().unwrap()), image.digest);
    let steps = records.iter().filter(|record| record["detail"]["build"] == built["id"]);
    let steps = Vec::from_iter(
        steps.map(|record| format!("{} {}", record["action"], record["outcome"]).replace('"', "")),
    );
    assert_eq!(
        steps,
        ["create_run dry_run", "create_run started", "create_run succeeded", "exec started", "exec exited"]
    );

    let with_held_step = Build::new("FROM shell\nRUN rm /bin/ls");
    approve(&with_held_step).await;
    let status = assert_denied(with_held_step.run(&alice).await.result, "POLICY_DENIED");
    assert!(status.message().contains("a step of a build cannot be held"), "{status}");
}
