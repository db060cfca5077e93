//! Tests of the errors that `config check` lists, and of what `serve` and `config reload` do with the same
//! files.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command as Process;

use sandboxd_tests::remote::Authority;

use super::*;

fn check(file: &Path, flags: &[&str]) -> (i32, String) {
    let output = Process::new(sandboxd()).args(["config", "check"]).args(flags).arg(file).output();
    status_and_output(output.unwrap())
}

/// Returns the key that each line of `text` names after its file and its line number, sorted.
fn keys(text: &str) -> Vec<&str> {
    let keys = text.lines().filter_map(|line| line.split_once(".toml, line ")?.1.split(": ").nth(1));
    let mut keys = Vec::from_iter(keys);
    keys.sort();
    keys
}

#[test]
fn every_error_is_listed_once_with_its_line_and_its_key() {
    let kit = McpKit::create();
    let rules =
        r#"forbid(principal, action == Action::"exce", resource); @ask permit(principal, action, resource);"#;
    let policy = policy_config(&kit, rules);
    let lines = [
        ("nod = 'a'", &["nod"][..]),
        ("admins = ['no-such-user', 'root', true]", &["admins", "admins"]),
        (policy.trim(), &["policy.file", "policy.file"]),
        ("audit.sync = 'yes'", &["audit.sync"]),
        (
            "secrets.A = { file = '/no/such/file', host = ['example.com'] }",
            &["secrets.A.file", "secrets.A.host"],
        ),
        ("tenants.acme.runs = -1", &["tenants.acme", "tenants.acme.runs"]),
        ("[profiles.a]", &[]),
        ("memroy = '1G'", &["profiles.a.memroy"]),
        ("cpu = 1", &["profiles.a.cpu"]),
        ("ttl = 'soon'", &["profiles.a.ttl"]),
        ("disk = 1", &["profiles.a.disk"]),
        ("allow = 'example.com'", &["profiles.a.allow"]),
        ("env = ['A=b']", &["profiles.a.env"]),
        ("secrets = ['A']", &[]),
        ("[mcp.b]", &["mcp.b"]),
        ("profile = 'a'", &[]),
    ];
    let file = kit.path("config.toml");
    fs::write(&file, lines.map(|(line, _)| line).join("\r\n")).unwrap();
    let (status, text) = check(&file, &[]);
    let mut listed = text.lines();
    for (number, (_, keys)) in (1..).zip(lines) {
        for key in keys {
            let start = format!("sandboxd: {}, line {number}: {key}: ", file.display());
            assert!(listed.next().is_some_and(|line| line.starts_with(&start)), "{start}\n{text}");
        }
    }
    assert_eq!((status, listed.next()), (1, None), "{text}");
}

#[tokio::test]
async fn serve_and_reload_list_the_same_errors_as_check() {
    let daemon = Daemon::start();
    daemon.configure("limits.rnus = 1\nkeys.retention = 'soon'\naudit.sync = 1\ntenants.acme.runs = 1");
    let (_, checked) = check(&daemon.path("config.toml"), &[]);
    assert_eq!(keys(&checked), ["audit.sync", "keys.retention", "limits.rnus", "tenants.acme"]);

    // The daemon was given the file's path relative to its folder.
    let relative = checked.replace(daemon.path("").to_str().unwrap(), "");
    let (status, reloaded) = cli(&daemon, &["config", "reload"]);
    assert!(status == 1 && reloaded.ends_with(&relative), "{reloaded}");
    let mut serve = daemon.cli(&["serve"]);
    for (flag, name) in [("--config", "config.toml"), ("--state-dir", "unused"), ("--socket", "unused.sock")]
    {
        serve.arg(flag).arg(daemon.path(name));
    }
    let (status, served) = status_and_output(serve.output().unwrap());
    assert_eq!((status, &served), (1, &checked));

    // A list that is too long for a gRPC status is cut between two errors, and is complete in the log.
    daemon.configure(&String::from_iter((0..40).map(|number| format!("keys.wrong{number} = 1\n"))));
    let (_, reloaded) = cli(&daemon, &["config", "reload"]);
    let rest = format!(
        "and {} more, which `sandboxd config check` and the daemon's log list\n",
        40 - keys(&reloaded).len()
    );
    assert!(reloaded.ends_with(&rest), "{reloaded}");
    assert!((0..40).all(|number| daemon.log().contains(&format!("keys.wrong{number}: unknown key"))));
    daemon.configure("");
}

#[tokio::test]
async fn a_setting_that_cannot_work_fails_the_check_but_does_not_stop_the_daemon() {
    let daemon = Daemon::with_config(
        "secrets.A = { file = '/no/such/file', hosts = ['example.com'] }
         registries.'example.com' = { username = 'me', password_file = '/no/such/file' }
         users.1001 = { tenant = 'acme', scopes = ['audit', 'aprove'] }
         tenants.acme.runs = 1
         tenants.acne.runs = 1
         tenants.'uid:1001'.runs = 1
         profiles.a.callers = ['tenant:acme', 'tenant:acne']",
    );
    let expected = [
        "profiles.a.callers",
        "registries.\"example.com\".password_file",
        "secrets.A.file",
        "tenants.\"uid:1001\"",
        "tenants.acne",
        "users.1001.scopes",
    ];
    assert_eq!(keys(&daemon.log()), expected);
    let file = daemon.path("config.toml");
    let (status, text) = check(&file, &[]);
    assert_eq!((status, keys(&text)), (1, expected.into()), "{text}");
    for cause in ["/no/such/file: No such file", "did you mean `approve`?", "nobody is in the tenant acne"] {
        assert!(text.contains(cause), "{text}");
    }
    for (status, text) in [check(&file, &["--startup-only"]), cli(&daemon, &["config", "reload"])] {
        assert_eq!((status, keys(&text)), (0, expected.into()), "{text}");
    }
    assert_eq!(daemon.run().await.sh("echo up").await, "up");
}

#[test]
fn a_scope_from_the_policy_and_a_tenant_from_a_token_are_no_mistakes() {
    let (kit, authority) = (McpKit::create(), Authority::unrelated());
    let check = |keys: &str| {
        let config = [&policy_config(&kit, EXAMPLE_POLICY), keys, "\n", &authority.config()].concat();
        fs::write(kit.path("config.toml"), config).unwrap();
        check(&kit.path("config.toml"), &[])
    };
    let (status, text) = check(
        "users.1001.scopes = ['any-user']\ntenants.acme.runs = 1\nprofiles.a.callers = ['tenant:acme']",
    );
    assert_eq!((status, keys(&text)), (0, vec![]), "{text}");
    let (status, text) = check("users.1001.scopes = ['any_user']");
    assert!(status == 1 && text.contains("did you mean `any-user`?"), "{text}");
}

#[test]
fn an_unprivileged_user_is_told_which_files_were_not_checked() {
    let folder = scratch_dir();
    let [program, private, file] =
        ["sandboxd", "private", "config.toml"].map(|name| folder.path().join(name));
    // The user may have no access to the folder of the build.
    assert!(Process::new("cp").arg(sandboxd()).arg(&program).status().unwrap().success());
    fs::create_dir(&private).unwrap();
    fs::set_permissions(&private, fs::Permissions::from_mode(0o700)).unwrap();
    fs::write(private.join("token"), "k3Yx9-canary-Zq81").unwrap();
    fs::write(private.join("policy"), ALLOW_ALL).unwrap();
    let check_as_alice = |secret: &Path| {
        let policy = private.join("policy");
        let config =
            format!("secrets.A = {{ file = {secret:?}, hosts = ['example.com'] }}\npolicy.file = {policy:?}");
        fs::write(&file, config).unwrap();
        let output =
            Process::new(&program).args(["config", "check"]).arg(&file).uid(ALICE).gid(ALICE).output();
        status_and_output(output.unwrap())
    };
    let (status, text) = check_as_alice(&private.join("token"));
    assert_eq!((status, keys(&text)), (0, vec!["policy.file", "secrets.A.file"]), "{text}");
    assert_eq!(text.matches("was not checked").count(), 2, "{text}");
    let (status, text) = check(&file, &[]);
    assert_eq!((status, keys(&text)), (0, vec![]), "{text}");
    let (status, text) = check_as_alice(&folder.path().join("missing"));
    assert_eq!((status, keys(&text)), (1, vec!["secrets.A.file"]), "{text}");
}
