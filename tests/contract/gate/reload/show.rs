//! Tests of `config show`.

use std::path::Path;
use std::process::Command as Process;

use sandboxd_tests::remote::Authority;
use serde_json::json;

use super::*;

/// Returns the stdout of `config show`, which must succeed.
fn show(file: &Path, flags: &[&str]) -> String {
    let output = Process::new(sandboxd()).args(["config", "show"]).args(flags).arg(file).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn the_output_has_defaults_and_inherited_values_and_the_daemon_accepts_it() {
    let (kit, authority) = (McpKit::create(), Authority::start());
    let keys = "profiles.default = { memory = '300m', env.GREETING = 'hello', max.ttl = 600 }
                mcp.notes = { command = ['notes'], pids = 50 }
                limits = { runs = 5, per_day.calls = 100 }
                tenants.acme.per_day.cpu = '1h'\n";
    let daemon = Daemon::with_config(&[keys, &policy_config(&kit, ALLOW_ALL), &authority.config()].concat());
    let file = daemon.path("config.toml");
    let shown = show(&file, &["--reveal"]);
    let settings: Value = serde_json::from_str(&show(&file, &["--reveal", "--json"])).unwrap();
    assert_eq!(toml::from_str::<Value>(&shown).unwrap(), settings);
    for (key, expected) in [
        ("/capacity/max_runs", json!(1024)),
        ("/profiles/default/ttl", json!("10m")),
        ("/mcp/notes/memory", json!("300MiB")),
        ("/mcp/notes/pids", json!(50)),
        ("/tenants/acme/runs", json!(5)),
        ("/tenants/acme/snapshots", json!(256)),
        ("/tenants/acme/per_day", json!({"calls": 100, "cpu": "1h"})),
        ("/remote/tokens/tenant_claim", json!("tenant")),
    ] {
        assert_eq!(settings.pointer(key), Some(&expected), "{key}");
    }

    fs::write(&file, &shown).unwrap();
    assert_eq!(show(&file, &["--reveal"]), shown);
    let (status, text) = cli(&daemon, &["config", "reload"]);
    assert_eq!(status, 0, "{text}");
    assert_eq!(daemon.run().await.sh("echo $GREETING").await, "hello");
}

#[test]
fn without_a_config_file_the_defaults_are_shown() {
    // The command gets its own mount namespace with an empty /etc/sandboxd.
    let script =
        r#"if test -d /etc/sandboxd; then mount -t tmpfs none /etc/sandboxd; fi; exec "$0" config show"#;
    let output = Process::new("unshare").args(["--mount", "sh", "-ec", script]).arg(sandboxd()).output();
    let folder = scratch_dir();
    let example = folder.path().join("example.toml");
    fs::write(&example, include_str!("../../../../deploy/sandboxd.toml")).unwrap();
    let (status, text) = status_and_output(output.unwrap());
    assert!(text.contains("memory = \"512MiB\""), "{text}");
    assert_eq!((status, text), (0, show(&example, &[])));
}

#[test]
fn nothing_that_may_be_a_secret_is_printed() {
    let folder = scratch_dir();
    let [secret, file] = ["secret", "config.toml"].map(|name| folder.path().join(name));
    fs::write(&secret, "canary-in-a-file").unwrap();
    let config = format!(
        "egress.proxy = 'http://canary-user:canary-password@proxy.example.com:3128'
         secrets.A = {{ file = {secret:?}, expose = true }}
         registries.'example.com' = {{ username = 'me', password_file = {secret:?} }}
         profiles.base.env.INHERITED = 'canary-revealed'
         mcp_install.env.UV_INDEX = 'https://me:canary-revealed@example.com'
         [mcp.notes]
         command = ['notes-server', '--dsn', 'canary-revealed']
         profile = 'base'
         secrets = ['A']
         env.ANY_NAME = 'canary-revealed'"
    );
    fs::write(&file, config).unwrap();
    for format in [&[][..], &["--json"]] {
        let text = show(&file, format);
        assert!(!text.contains("canary"), "{text}");
        assert!(
            ["@proxy.example.com:3128", "notes-server", "ANY_NAME"].iter().all(|kept| text.contains(kept))
        );
        let text = show(&file, &[format, &["--reveal"]].concat());
        assert_eq!(
            [text.matches("canary").count(), text.matches("canary-revealed").count()],
            [5, 5],
            "{text}"
        );
    }
}
