//! Tests of what a Run gets from its image: settings, users, files and links.

use std::fs;

use sandboxd_tests::images::*;
use sandboxd_tests::*;
use serde_json::json;
use tonic::Code;

#[tokio::test]
async fn settings_are_layered_in_the_order_built_in_image_profile_request() {
    let daemon = Daemon::with_config(
        "profiles.default.env = { B = 'profile', C = 'profile' }\nprofiles.strict.allow_root = false",
    );
    let settings = "Env=['PATH=/bin', 'A=image', 'B=image'], User='0', WorkingDir='/made/for/it'";
    ImageWorkspace::create().import(&daemon, "own", &format!("layout(image(shell(), {settings}))"));
    let script = "echo $(id -u) $PWD $PATH $A $B $C";
    let client = daemon.client();
    assert_eq!(
        client.create(request_for_image("own")).await.unwrap().sh(script).await,
        "0 /made/for/it /bin image profile profile"
    );
    let own = CallDefaults {
        env: [("C".into(), "request".into())].into(),
        user: "7".into(),
        workdir: "/tmp".into(),
    };
    let run =
        client.create(CreateRunRequest { defaults: Some(own), ..request_for_image("own") }).await.unwrap();
    assert_eq!(run.sh(script).await, "7 /tmp /bin image profile request");
    let strict =
        client.create(CreateRunRequest { profile: "strict".into(), ..request_for_image("own") }).await;
    assert!(
        assert_refused(strict, Code::InvalidArgument, "INVALID_FIELD")
            .message()
            .contains("`allow_root = true`")
    );
}

#[tokio::test]
async fn an_image_that_names_no_user_gets_one_keeps_its_workspace_and_shares_no_change() {
    let daemon = Daemon::start();
    let files = "file('etc/passwd', b'node:x:1000:1000::/:/bin/sh'), file('workspace/given', b'given'), file('far', uid=70000)";
    ImageWorkspace::create().import(&daemon, "own", &format!("layout(image(shell(), layer({files})))"));
    let client = daemon.client();
    let (first, second) = (
        client.create(request_for_image("own")).await.unwrap(),
        client.create(request_for_image("own")).await.unwrap(),
    );
    let script = "touch ~/cache new /tmp/new; echo $(whoami) $(id -u) $(cat given) $(stat -c %u /far)";
    first.sh_as("0", "echo changed >given; echo more >>/far").await;
    assert_eq!(first.sh(script).await, "sandbox 1001 changed 70000");
    assert_eq!(second.sh(script).await, "sandbox 1001 given 70000");
    // Both Runs use the same tree.
    assert_eq!(daemon.count_library_entries("trees"), 1);
    assert!(daemon.image(&["inspect", "own"]).contains("\"users\": 2"));
}

#[tokio::test]
async fn the_folders_of_an_images_volumes_exist_and_keep_their_files() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let files = "layer(folder('full', uid=7, mode=0o711), file('full/note', b'kept'))";
    let volumes = "Volumes={'/data': {}, '/deep/er/': {}, '/full': {}}";
    workspace.import(&daemon, "own", &format!("layout(image(shell(), {files}, {volumes}))"));
    let run = daemon.client().create(request_for_image("own")).await.unwrap();
    let script = "echo $(stat -c '%F %u %a' /data /deep/er /full) $(cat /full/note)";
    assert_eq!(run.sh(script).await, "directory 0 755 directory 0 755 directory 7 711 kept");
}

#[tokio::test]
#[ignore = "needs the image; `make test-host` runs it"]
async fn root_can_install_a_package_in_an_import_of_the_base_image() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    // `mount -o loop` would refuse the file while another test's daemon has a loop device for it.
    workspace.sh(&format!(
        "mkdir root; export SANDBOXD_ADDRESS={:?} device=$(losetup --find --show --read-only {:?})
        unshare --mount sh -ec 'mount -o ro $device root; losetup --detach $device; {:?} image import root debian:own'",
        daemon.path("socket"), guest_dir().join("images/base.ext4"), sandboxd()
    ));
    let run = daemon.client().create(request_for_image("debian:own")).await.unwrap();
    run.sh_as("root", INSTALL_A_PACKAGE).await;
    assert_eq!(run.sh("greet; id -gn greeter").await, "hello\ngreeter");
}

#[tokio::test]
async fn mcp_import_turns_docker_run_into_a_pinned_image_and_its_command() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    let server = r#"read -r line; echo "$1 $LEVEL $OWN $(cat /notes/note) $(id -u)" >&2"#;
    let settings = "Entrypoint=['/bin/sh', '/server'], Cmd=['unused'], Env=['OWN=image']";
    let pinned = workspace.import(
        &daemon,
        "mcp/notes",
        &format!("layout(image(shell(), layer(file('server', b'{server}')), {settings}))"),
    );
    workspace.sh("mkdir notes; echo noted >notes/note");
    let mount = format!("{}:/notes", workspace.path("notes").display());
    let entry = json!({"command": "docker", "args": ["run", "-i", "--rm", "-e", "LEVEL", "-v", mount, "mcp/notes", "first"], "env": {"LEVEL": "high"}});
    fs::write(workspace.path("client.json"), json!({"mcpServers": {"notes": entry}}).to_string()).unwrap();
    let mut import = daemon.cli(&["mcp", "import", "client.json", "--config=etc/config"]);
    assert_success(import.current_dir(workspace.path("")).env("HOME", workspace.path("")).output().unwrap());

    let config = fs::read_to_string(workspace.path("etc/config")).unwrap();
    assert!(config.contains(&pinned) && config.contains(r#"["/bin/sh", "/server", "first"]"#), "{config}");
    daemon.reload(&format!("profiles.default.backend = '{}'\n{config}", backend()));
    // The script is not a real MCP server, so the session fails. Before it exits, it logs what it was given.
    let session = daemon.client().start_session(mcp::launch_by_name("notes")).await;
    assert!(session.is_err());
    let log = assert_success(daemon.cli(&["mcp", "logs", "notes"]).output().unwrap());
    assert!(log.contains("first high image noted 0"), "{log}");
}

#[tokio::test]
async fn a_dangling_link_is_followed_but_no_link_may_redirect_a_mount() {
    let (daemon, workspace) = (Daemon::start(), ImageWorkspace::create());
    workspace.sh("mkdir -p shared/guarded; ln -s /decoy/inner shared/turn");
    let links = "symlink('home', 'var/home'), folder('real/turn'), folder('decoy/inner'), symlink('data', 'real/turn/..')";
    workspace.import(&daemon, "own", &format!("layout(image(shell(), layer({links})))"));
    assert_eq!(
        daemon.client().create(request_for_image("own")).await.unwrap().sh("cd; pwd -P").await,
        "/var/home/sandbox"
    );

    let mount = |source, target: &str| Mount {
        source: workspace.path(source).to_str().unwrap().into(),
        target: target.into(),
        ..Default::default()
    };
    let mounts = vec![mount("shared", "/data"), mount("shared/guarded", "/data/guarded")];
    let status = assert_refused(
        daemon.client().create(CreateRunRequest { mounts, ..request_for_image("own") }).await,
        Code::InvalidArgument,
        "INVALID_FIELD",
    );
    assert!(status.message().contains("does not resolve to its mount"), "{status}");
}

#[tokio::test]
async fn only_a_runs_owner_may_ask_what_its_image_is() {
    let daemon = Daemon::start();
    let run = daemon.client_as(2001).create(CreateRunRequest::default()).await.unwrap();
    for (uid, reason) in [(2001, "IMAGE_NOT_FOUND"), (2002, "RUN_NOT_FOUND")] {
        let request = GetImageRequest { run_id: run.id.clone(), ..Default::default() };
        assert_refused(daemon.client_as(uid).images().get_image(request).await, Code::NotFound, reason);
    }
}
