//! Tests of `callers`, which says who may use an MCP entry or a profile that has secrets or mounts.

use std::fs;

use sandboxd_tests::internet::Internet;
use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use tonic::Code;

use super::status_and_output;

const ALICE: u32 = 1001;
const BOB: u32 = 1002;
const CAROL: u32 = 1003;

async fn servers(client: &Client) -> Vec<String> {
    let listed = client.mcp().list_mcp_servers(ListMcpServersRequest::default()).await.unwrap();
    listed.into_inner().servers.into_iter().map(|server| server.name).collect()
}

async fn profiles(client: &Client) -> Vec<String> {
    let listed = client.host().list_profiles(ListProfilesRequest::default()).await.unwrap();
    listed.into_inner().profiles.into_iter().map(|profile| profile.name).collect()
}

fn with_profile(name: &str) -> CreateRunRequest {
    CreateRunRequest { profile: name.into(), ..Default::default() }
}

#[tokio::test]
async fn an_entry_or_profile_with_secrets_or_mounts_but_no_callers_is_only_for_admins() {
    let kit = McpKit::create();
    let (folder, token) = (scratch_dir(), kit.path("token"));
    fs::write(&token, "a-token-for-this-test-0123456789").unwrap();
    let daemon = Daemon::with_config(&format!(
        "secrets.A = {{ file = {token:?}, hosts = ['example.com'] }}
         secrets.B = {{ file = {token:?}, expose = true }}
         profiles.mounts.mounts = [{folder:?}]
         profiles.max-mounts.max.mounts = [{folder:?}]
         profiles.secrets.secrets = ['A']
         profiles.max-secrets.max.secrets = ['A']
         mcp.mounts = {{ command = ['cat', 'mounts'], mounts = [{folder:?}] }}
         mcp.launcher = {{ command = ['cat', 'launcher'], launcher_mounts = [{folder:?}] }}
         mcp.exposed = {{ command = ['cat', 'exposed'], secrets = ['B'] }}
         mcp.inherited = {{ command = ['cat', 'inherited'], profile = 'secrets' }}
         mcp.open.command = ['cat']",
        folder = folder.path()
    ));
    let alice = daemon.client_as(ALICE);
    assert_eq!([servers(&alice).await, profiles(&alice).await], [["open"], ["default"]]);
    assert_eq!([servers(&daemon.client()).await.len(), profiles(&daemon.client()).await.len()], [5, 5]);
    for name in ["mounts", "max-mounts", "secrets", "max-secrets"] {
        let status = assert_refused(
            alice.create(with_profile(name)).await,
            Code::PermissionDenied,
            "PROFILE_NOT_ALLOWED",
        );
        assert!(status.message().contains(r#"callers = ["uid:1001"]"#), "{status}");
    }
    let refusal = async |server: &str, argument: &str| {
        let launch = McpLaunch { command: vec!["cat".into(), argument.into()], ..launch_by_name(server) };
        let status =
            assert_refused(alice.start_session(launch).await, Code::PermissionDenied, "SERVER_NOT_ALLOWED");
        status.message().replace(&format!("\"{argument}\""), "")
    };
    for name in ["mounts", "launcher", "exposed", "inherited"] {
        assert!(refusal(name, name).await.contains("callers"));
        // A correct guess at the command line must get the same answer as a wrong guess.
        assert_eq!(refusal(name, name).await, refusal(name, "wrong").await);
        assert_eq!(refusal("", name).await, refusal("", "wrong").await);
    }
    assert!(!daemon.log().contains("created"));
    assert_eq!(daemon.log().matches("so only admins can use it").count(), 8);
}

#[tokio::test]
async fn callers_names_users_and_tenants_and_a_reload_takes_access_away() {
    let (kit, folder) = (McpKit::create(), scratch_dir());
    let config = |callers: &str| {
        format!(
            "users.{BOB}.tenant = 'acme'\n\
             profiles.team = {{ mounts = [{:?}], disk = '32M', memory = '128M', callers = {callers} }}\n{}",
            folder.path(),
            kit.config_entry("kit", "handshake", &format!("profile = 'team'\ncallers = {callers}"))
        )
    };
    let daemon = Daemon::with_config(&config(&format!("[{ALICE}, 'tenant:acme']")));
    let [alice, bob, carol] = [ALICE, BOB, CAROL].map(|uid| daemon.client_as(uid));
    let (alices, bobs) = (
        alice.start_session(launch_by_name("kit")).await.unwrap(),
        bob.start_session(launch_by_name("kit")).await.unwrap(),
    );
    assert_refused(
        carol.start_session(launch_by_name("kit")).await,
        Code::PermissionDenied,
        "SERVER_NOT_ALLOWED",
    );
    assert_refused(carol.create(with_profile("team")).await, Code::PermissionDenied, "PROFILE_NOT_ALLOWED");
    assert!(servers(&carol).await.is_empty() && servers(&bob).await == ["kit"]);
    alice.create(with_profile("team")).await.unwrap().snapshot("saved").await.unwrap();

    daemon.reload(&config("['tenant:acme']"));
    let copy = CreateRunRequest { snapshot: "saved".into(), ..Default::default() };
    assert_refused(alice.create(copy).await, Code::PermissionDenied, "PROFILE_NOT_ALLOWED");
    assert_refused(alices.call("seen", "").await, Code::NotFound, "SESSION_NOT_FOUND");
    let log = ReadMcpLogRequest { source: Some(read_mcp_log_request::Source::Server("kit".into())) };
    assert_refused(alice.mcp().read_mcp_log(log).await, Code::NotFound, "SESSION_NOT_FOUND");
    assert!(alice.list().await.iter().all(|run| run.mcp_server.is_empty()));
    assert_eq!(bobs.sh("echo still").await, "still");
}

#[tokio::test]
async fn the_only_user_of_a_machine_needs_no_callers_until_there_is_a_second() {
    // The mock internet gives this test a private /etc.
    let (internet, kit) = (Internet::start(), McpKit::create());
    let append = |file: &str, line: &str| fs::write(file, fs::read_to_string(file).unwrap() + line).unwrap();
    append("/etc/group", "socket-users:x:54321:\n");
    append("/etc/passwd", "first-user:x:4001:54321::/nonexistent:/bin/false\n");
    let entry = kit.config_entry("kit", "handshake", "");
    let daemon = internet.daemon(&entry);
    assert_eq!(
        daemon.client_as(4001).start_session(launch_by_name("kit")).await.unwrap().sh("echo hi").await,
        "hi"
    );
    assert!(servers(&daemon.client_as(4002)).await.is_empty());

    append("/etc/passwd", "second-user:x:4002:54321::/nonexistent:/bin/false\n");
    daemon.reload(&internet.config(&entry));
    assert!(servers(&daemon.client_as(4001)).await.is_empty());
}

#[tokio::test]
async fn an_import_under_sudo_is_for_the_user_who_ran_sudo() {
    let home = scratch_dir();
    let (file, config) = (home.path().join("client.json"), home.path().join("sandboxd.toml"));
    fs::write(
        &file,
        r#"{"mcpServers": {"mine": {"command": "cat", "env": {"API_KEY": "a-token-0123456789abcdef"}}}}"#,
    )
    .unwrap();
    fs::write(&config, "").unwrap();
    let mut import = std::process::Command::new(sandboxd());
    import
        .args(["mcp", "import", "--no-start", "--hosts=API_KEY=example.com", "--config"])
        .arg(&config)
        .arg(&file);
    let (status, text) =
        status_and_output(import.env("SUDO_UID", "65534").env("PATH", "/usr/bin").output().unwrap());
    assert_eq!(status, 0, "{text}");

    let daemon = Daemon::with_config(&fs::read_to_string(config).unwrap());
    assert_eq!(servers(&daemon.client_as(65534)).await, ["mine"]);
    assert!(servers(&daemon.client_as(BOB)).await.is_empty());
}

#[tokio::test]
async fn an_entry_with_secrets_or_mounts_of_its_own_does_not_inherit_callers() {
    let kit = McpKit::create();
    let (folder, token) = (scratch_dir(), kit.path("token"));
    fs::write(&token, "a-token-for-this-test-0123456789").unwrap();
    let daemon = Daemon::with_config(&format!(
        "secrets.A = {{ file = {token:?}, expose = true }}
         profiles.open = {{ callers = ['*'], mounts = [{folder:?}] }}
         profiles.bobs.callers = [{BOB}]
         mcp.mounts = {{ command = ['cat', 'a'], profile = 'open', mounts = [{folder:?}] }}
         mcp.launcher = {{ command = ['cat', 'b'], profile = 'bobs', launcher_mounts = [{folder:?}] }}
         mcp.secrets = {{ command = ['cat', 'c'], profile = 'open', secrets = ['A'] }}
         mcp.named = {{ command = ['cat', 'd'], profile = 'open', secrets = ['A'], callers = [{ALICE}] }}
         mcp.plain = {{ command = ['cat', 'e'], profile = 'open' }}
         mcp.empty = {{ command = ['cat', 'f'], profile = 'bobs', mounts = [] }}",
        folder = folder.path()
    ));
    assert_eq!(servers(&daemon.client_as(ALICE)).await, ["named", "plain"]);
    assert_eq!(servers(&daemon.client_as(BOB)).await, ["empty", "plain"]);
}
