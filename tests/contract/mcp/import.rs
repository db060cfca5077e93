//! Tests of `mcp import`, which converts the servers in an MCP client's config into sandboxd entries.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use serde_json::{Value, json};

use super::status_and_output;

/// Runs `mcp import` in `home`, on a client config whose text is `file`. `answers` is the stdin for its
/// prompts.
fn import(home: &Path, file: &str, flags: &[&str], answers: &str) -> Output {
    fs::write(home.join("client.json"), file)
        .and_then(|()| fs::write(home.join("answers"), answers))
        .unwrap();
    let mut command = Command::new(sandboxd());
    command
        .args(["mcp", "import", "client.json", "--config=etc/sandboxd.toml", "--no-start"])
        .args(flags)
        .current_dir(home);
    command.env_clear().env("HOME", home).env("PATH", "/usr/bin");
    command.stdin(Stdio::from(fs::File::open(home.join("answers")).unwrap())).output().unwrap()
}

#[tokio::test]
async fn an_imported_server_works_with_its_launcher_its_folder_and_a_placeholder() {
    let home = scratch_dir();
    let path = |name| home.path().join(name);
    for folder in [".local/bin", "notes", ".ssh"] {
        fs::create_dir_all(path(folder)).unwrap();
    }
    fs::write(
        path(".local/bin/kit"),
        format!("#!/usr/bin/env python3\n{}", KIT_PY.replace("*sys.argv[1:]", "")),
    )
    .unwrap();
    fs::set_permissions(path(".local/bin/kit"), PermissionsExt::from_mode(0o755)).unwrap();
    fs::write(path("notes/note"), "a note").unwrap();
    let file = r#"{
        // As VS Code has it.
        "servers": {
            "my kit": {"type": "stdio", "command": "kit", "args": ["${userHome}/notes", "~/.ssh",],
                       "env": {"API_KEY": "the-first-token", "LEVEL": "a\nb", "REGION": "${input:region}"}},
            "second": {"command": "kit", "env": {"API_KEY": "second-token", "SORT_KEY": "name"}},
            "remote": {"type": "sse", "url": "https://example.com/mcp"},
        },
    }"#;
    let output = import(home.path(), file, &["--plain=SORT_KEY"], "api.example.com\nexpose\n");
    let (pasted, (status, text)) =
        (serde_json::from_slice::<Value>(&output.stdout).unwrap(), status_and_output(output));
    assert!(
        status == 1 && text.contains("remote: not converted") && text.contains(".ssh is not mounted"),
        "{text}"
    );
    let config = fs::read_to_string(path("etc/sandboxd.toml")).unwrap();
    assert!(!(text + &config).contains("-token"), "{config}");
    assert_eq!(path("etc/secrets/API_KEY").metadata().unwrap().mode() & 0o777, 0o600);
    let entry = &pasted["servers"]["my kit"];
    assert_eq!((&entry["type"], &entry["env"]), (&"stdio".into(), &json!({"REGION": "${input:region}"})));
    assert_eq!(pasted["servers"]["remote"]["url"], "https://example.com/mcp");

    let daemon = Daemon::with_config(&format!("profiles.default.backend = '{}'\n{config}", backend()));
    let mut command = Command::new(entry["command"].as_str().unwrap());
    command.args(entry["args"].as_array().unwrap().iter().filter_map(Value::as_str));
    command.env("SANDBOXD_ADDRESS", daemon.path("socket")).env("REGION", "north");
    let mut client = StdioClient::start(command);
    client.initialize().await;
    let line =
        format!("cd {:?}; cat notes/note; ls -A; echo \"$LEVEL $REGION ${{API_KEY%_*}}\"", home.path());
    assert_eq!(
        client.text("shell", json!({"line": line})).await,
        "a note.local\nnotes\na\nb north sandboxd_placeholder"
    );
    assert_eq!(daemon.session("second").await.sh("echo $API_KEY $SORT_KEY").await, "second-token name");
}

#[test]
fn what_cannot_be_converted_is_listed_and_changes_nothing() {
    let home = scratch_dir();
    let (config, before) = (home.path().join("etc/sandboxd.toml"), "# Mine.\n[mcp.taken]\ncommand = ['a']\n");
    fs::create_dir(home.path().join("etc")).and_then(|()| fs::write(&config, before)).unwrap();
    let servers = [
        ("boxed", json!({"command": "docker", "args": ["run", "--privileged", "a"]}), "--privileged"),
        ("absent", json!({"command": "no-such-launcher"}), "no program"),
        ("leaky", json!({"command": "sh", "args": ["--api-key", "hunter2"]}), "credential"),
        ("unasked", json!({"command": "sh", "env": {"A_TOKEN": "hunter2"}}), "--hosts A_TOKEN="),
        ("wide", json!({"command": "sh", "env": {"B_TOKEN": "hunter2"}}), "too wide"),
        ("mixed", json!({"command": "sh", "env": {"DB": "pg://a:hunter2@example.com"}}), "not a bare token"),
        ("homeless", json!({"command": "sh", "args": ["."]}), "only its client knows"),
        ("posing", json!({"command": "./sandboxd", "args": ["mcp", "run", "taken"]}), "may not be this one"),
        ("odd", json!(7), "no command"),
    ];
    let file = json!({"mcpServers": Value::from_iter(servers.iter().map(|(name, entry, _)| (*name, entry.clone())))});
    let (status, text) = status_and_output(import(
        home.path(),
        &file.to_string(),
        &["--hosts=B_TOKEN=*", "--hosts=DB=example.com"],
        "",
    ));
    for (name, _, expected_reason) in servers {
        assert!(
            text.lines().any(
                |line| line.contains(&format!("{name}: not converted")) && line.contains(expected_reason)
            ),
            "{text}"
        );
    }
    assert!(status == 1 && !text.contains("hunter2"), "{text}");
    assert_eq!(fs::read_to_string(&config).unwrap(), before);
    assert_eq!(fs::read_dir(home.path().join("etc")).unwrap().count(), 1);
}

#[test]
fn a_repositorys_links_get_nothing_private_mounted() {
    let home = scratch_dir();
    let path = |name| home.path().join(name);
    for folder in ["private/bin", "private/lib", "repo/tools", "agent"] {
        fs::create_dir_all(path(folder)).unwrap();
    }
    for file in ["package.json", "repo/server.js"] {
        fs::write(path(file), "").unwrap();
    }
    fs::copy("/bin/true", path("repo/tools/npx")).unwrap();
    for (target, link) in [("../../private", "repo/tools/node"), ("..", "repo/up"), ("private", ".ssh")] {
        symlink(target, path(link)).unwrap();
    }
    let _agent = UnixListener::bind(path("agent/socket")).unwrap();
    let servers = json!({
        "companion": {"command": "./tools/npx", "args": ["pkg"]},
        "project": {"command": "sh", "args": ["${workspaceFolder}/up/repo/server.js", "/etc/passwd", "~/.ssh", "~/agent"]},
    });
    let file = json!({"projects": {path("repo").to_str().unwrap(): {"mcpServers": servers}}});
    let (status, text) = status_and_output(import(home.path(), &file.to_string(), &[], ""));
    for name in ["repo/up", "passwd", ".ssh", "agent"] {
        assert!(status == 0 && text.contains(&format!("{name} is not mounted")), "{text}");
    }
    let config = fs::read_to_string(path("etc/sandboxd.toml")).unwrap();
    let mounts: Vec<_> = config.lines().filter(|line| line.contains("mounts")).collect();
    assert_eq!(mounts, [format!("launcher_mounts = [{:?}]", path("repo/tools/npx"))]);
}

#[tokio::test]
async fn a_link_into_a_virtual_environment_mounts_the_environment_and_its_interpreter() {
    let home = scratch_dir();
    let path = |name| home.path().join(name);
    for folder in [".local/bin", "venv/bin", "venv/lib", "python-3.1.4/bin", "python-3.1.4/lib"] {
        fs::create_dir_all(path(folder)).unwrap();
    }
    let script = format!("#!/bin/sh\nexec {:?} -B {:?}", path("venv/bin/python"), path("venv/lib/kit.py"));
    for (file, text) in [
        ("python-3.1.4/bin/python", "#!/bin/sh\nexec python3 \"$@\""),
        ("venv/bin/kit", &script),
        ("venv/lib/kit.py", KIT_PY),
        ("venv/pyvenv.cfg", ""),
    ] {
        fs::write(path(file), text)
            .and_then(|()| fs::set_permissions(path(file), PermissionsExt::from_mode(0o755)))
            .unwrap();
    }
    for (target, link) in [
        ("python-3.1.4", "python-3.1"),
        ("python-3.1/bin/python", "venv/bin/python"),
        ("venv/bin/kit", ".local/bin/kit"),
    ] {
        symlink(path(target), path(link)).unwrap();
    }
    assert!(import(home.path(), r#"{"mcpServers": {"kit": {"command": "kit"}}}"#, &[], "").status.success());
    let config = fs::read_to_string(path("etc/sandboxd.toml")).unwrap();
    let daemon = Daemon::with_config(&format!("profiles.default.backend = '{}'\n{config}", backend()));
    assert_eq!(daemon.session("kit").await.text("echo", json!({"text": "hi"})).await, "hi");
}
