//! Tests of the data folder, which lasts between an MCP server's sessions. A microVM cannot have one.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use sandboxd_tests::mcp::*;
use sandboxd_tests::*;
use tonic::Code;

use super::cli;

const KEYS: &str = "data_dir = '/data'\ndata_size = '16M'\ncallers = ['uid:1000']\n";

/// Runs `sandboxd mcp data` on the daemon's state directory.
fn data(daemon: &Daemon, arguments: &[&str]) -> (i32, String) {
    let flags = [("config", "config.toml"), ("state-dir", "state")]
        .map(|(flag, name)| format!("--{flag}={}", daemon.path(name).display()));
    let mut command = daemon.cli(&[&["mcp", "data"], arguments].concat());
    super::status_and_output(command.args(flags).env_remove("SUDO_UID").output().unwrap())
}

/// Returns the disk file of the server's first data folder.
fn disk(daemon: &Daemon) -> PathBuf {
    data(daemon, &["ls", "kit"]).1.lines().nth(1).unwrap().split(' ').next_back().unwrap().into()
}

/// Runs a command line in a session of its own.
async fn once(daemon: &Daemon, line: &str) -> String {
    let session = daemon.session("kit").await;
    let output = session.sh(line).await;
    session.stop().await.unwrap();
    output
}

#[tokio::test]
async fn each_caller_and_subject_has_a_folder_that_its_sessions_share_and_that_outlasts_them() {
    if on_microvm() {
        return;
    }
    let kit = McpKit::create();
    let mut daemon = kit.daemon(&format!("{KEYS}max_data_dirs = 2"));
    let (first, second) = tokio::join!(daemon.session("kit"), daemon.session("kit"));
    assert_eq!(first.sh("ls -A /data; umask 77; echo kept >/data/a; chmod 400 /data/a").await, "");
    assert_eq!(second.sh("cat /data/a; echo more >/data/b").await, "kept");
    assert_eq!(first.sh("cat /data/b").await, "more");

    let for_subject = |subject: &str| McpLaunch { subject: subject.into(), ..launch_by_name("kit") };
    for (uid, subject) in [(1000, ""), (0, "../alice")] {
        let other = daemon.client_as(uid).start_session(for_subject(subject)).await.unwrap();
        assert_eq!(other.sh("ls -A /data; echo own >/data/a; cat /data/a").await, "own");
    }
    let third = daemon.client().start_session(for_subject("bob")).await;
    assert!(
        assert_refused(third, Code::ResourceExhausted, "QUOTA_EXCEEDED").message().contains("max_data_dirs")
    );
    assert_eq!(data(&daemon, &["ls", "kit"]).1.lines().count(), 1 + 3);

    daemon.kill();
    daemon.configure(&kit.config_entry("kit", "handshake", &format!("{KEYS}user = '1234'")));
    daemon.restart();
    assert_eq!(once(&daemon, "id -u; cat /data/a /data/b").await, "1234\nkept\nmore");
}

#[tokio::test]
async fn a_server_from_before_a_restart_shares_its_folder_with_a_later_one() {
    if on_microvm() {
        return;
    }
    let kit = McpKit::create();
    let mut daemon = kit.daemon(KEYS);
    let mut old = daemon.relay("kit").await;
    let shell = |line| serde_json::json!({"line": line});
    let before = old.text("shell", shell("echo old >/data/a; hostname; stat -c %d /data")).await;
    daemon.kill();
    daemon.restart();
    assert_eq!(once(&daemon, "cat /data/a; echo new >/data/b").await, "old");
    let after = old.text("shell", shell("cat /data/b; hostname; stat -c %d /data")).await;
    assert_eq!(after, format!("new\n{before}"));
}

#[tokio::test]
async fn a_folder_survives_a_crash_of_the_host_and_follows_its_configured_size() {
    if on_microvm() {
        return;
    }
    let kit = McpKit::create();
    let daemon = kit.daemon(KEYS);
    let session = daemon.session("kit").await;
    session.sh("mkdir /data/d; seq 1000 >/data/d/a; ln -s d/a /data/link; sync; echo unsaved >/data/b").await;
    // A copy of the mounted disk is what a power cut would leave.
    let (disk, crashed) = (disk(&daemon), daemon.path("crashed"));
    fs::write(&crashed, fs::read(&disk).unwrap()).unwrap();
    session.stop().await.unwrap();
    daemon.assert_no_leftovers();
    fs::rename(crashed, &disk).unwrap();
    let fill = "tail -1 /data/link; head -c 20M /dev/zero 2>&- >/data/big && echo fits";
    assert_eq!(once(&daemon, &format!("{fill}; rm /data/big")).await, "1000");

    let resize = |size| {
        daemon.assert_no_leftovers();
        daemon.reload(&kit.config_entry("kit", "handshake", &KEYS.replace("16M", size)));
    };
    resize("40M");
    assert_eq!(once(&daemon, fill).await, "1000\nfits");
    assert!(disk.metadata().unwrap().blocks() * 512 >= 40 << 20, "the disk's space is not allocated");
    resize("16M");
    assert_eq!(once(&daemon, "wc -c </data/big; rm /data/big").await, (20 << 20).to_string());
    assert!(cli(&daemon, &["mcp", "logs", "kit"]).1.contains("keeps its old size"));
}

#[tokio::test]
async fn an_operator_fills_and_backs_up_a_folder_whatever_its_server_has_left_there() {
    if on_microvm() {
        return;
    }
    let (kit, host) = (McpKit::create(), scratch_dir());
    let daemon = kit.daemon(KEYS);
    let path = |name: &str| host.path().join(name).to_str().unwrap().to_owned();
    fs::write(path("notes"), "seeded\n").unwrap();
    fs::write(path("canary"), "untouched").unwrap();
    assert!(data(&daemon, &["get", "kit", &path("none")]).1.contains("has no data folder"));
    assert_eq!(data(&daemon, &["put", "kit", &path("notes")]), (0, String::new()));

    let session = daemon.session("kit").await;
    let plant = format!(
        "cd /data; echo added >>notes; chmod 777 notes; mkdir d; echo x >d/x; mkfifo pipe; truncate -s 100M sparse; \
         ln -s {0} canary; ln -s {1} folder",
        path("canary"),
        path("")
    );
    assert_eq!(session.sh(&plant).await, "");
    let (status, text) = data(&daemon, &["get", "kit", &path("backup")]);
    assert_eq!((status, text.matches("left out").count()), (1, 4), "{text}");
    assert_eq!(fs::read_dir(path("backup")).unwrap().count(), 2);
    assert_eq!(fs::read_to_string(path("backup/notes")).unwrap(), "seeded\nadded\n");
    assert_eq!(fs::metadata(path("backup/notes")).unwrap().permissions().mode() & 0o7777, 0o600);

    assert!(data(&daemon, &["put", "kit", &path("notes")]).1.contains("exists"));
    fs::create_dir_all(path("new/folder")).unwrap();
    fs::write(path("new/folder/canary"), "changed").unwrap();
    fs::write(path("backup/canary"), "changed").unwrap();
    assert_ne!(data(&daemon, &["put", "kit", "--replace", &path("new")]).0, 0);
    assert_eq!(data(&daemon, &["put", "kit", "--replace", &path("backup")]).0, 0);
    assert_eq!(session.sh("cat /data/d/x /data/canary").await, "x\nchanged");
    assert_eq!(fs::read_to_string(path("canary")).unwrap(), "untouched");
}

#[test]
fn a_folder_that_code_could_be_loaded_from_is_refused_in_the_config() {
    let dir = scratch_dir();
    let check = |keys: &str| {
        let mut entry: toml::Table = "command = ['server']\ndata_dir = '/data'".parse().unwrap();
        entry.extend(keys.parse::<toml::Table>().unwrap());
        let lines = entry.iter().map(|(key, value)| format!("{key} = {value}\n"));
        let file = dir.path().join("config.toml");
        fs::write(&file, format!("[mcp.a]\n{}", String::from_iter(lines))).unwrap();
        let mut command = without_daemon(sandboxd());
        super::status_and_output(command.args(["config", "check", "--config"]).arg(file).output().unwrap())
    };
    for (keys, expected) in [
        ("backend = 'microvm'", "a microVM cannot have a data folder"),
        ("data_dir = 'data'", "absolute"),
        ("data_dir = '/'", "nothing can be mounted"),
        ("data_dir = '/usr/local/lib/x'", "from /usr"),
        ("data_dir = '/tmp/.config'", "from /tmp"),
        ("data_dir = '/workspace/node_modules'", "from /workspace"),
        ("data_dir = '/opt/mcp'", "from /opt"),
        ("mounts = ['/usr/share:/data/x']", "overlaps the mount"),
        ("workdir = '/data/x'", "the working directory"),
        ("workdir = '/app'\ndata_dir = '/app/plugins'", "the working directory"),
        ("data_dir = '/app/node_modules'", "from node_modules"),
        ("data_dir = '/.config'", "from .config"),
        ("env.HOME = '//data/'", "HOME"),
        ("env.HOME = '/srv'\ndata_dir = '/srv/config'", "HOME"),
        ("env.PATH = '/usr/bin:/usr/../data/bin'", "PATH"),
        ("env.NODE_PATH = '../data'", "NODE_PATH"),
        ("env.NODE_OPTIONS = '--import=file:///data/x'", "NODE_OPTIONS"),
        ("env.PYTHONPATH = '/data'", "PYTHONPATH"),
        ("env.PERL5OPT = '-I/data'", "PERL5OPT"),
        ("env.LD_PRELOAD = 'a.so /data/b'", "LD_PRELOAD"),
        ("env.XDG_CONFIG_HOME = '/data/config'", "XDG_CONFIG_HOME"),
        ("env.npm_config_cache = '/data'", "npm_config_cache"),
        ("command = ['/data/server']", "the command's"),
        ("command = ['python3.13', '-B', '/data/server']", "the command's"),
        ("command = ['node', '-r', 'a', '/data/server']", "the command's"),
        ("command = ['uv', '--directory', '/data', 'run', 'x']", "the command's"),
        ("command = ['sh', '-c', 'exec node /data/server']", "the command's"),
        ("command = ['server', '--plugin=/data/x.js']", "the command's"),
    ] {
        let (status, text) = check(keys);
        assert!(status != 0 && text.contains("mcp.a.data_dir") && text.contains(expected), "{keys}: {text}");
    }
    for keys in [
        "env = { MEMORY_FILE_PATH = '/data/memory.jsonl', DBPATH = '/data/db', PATH = '/database/bin', HOME = '/' }",
        "command = ['uvx', 'mcp-server-sqlite', '--db-path', '/data/db']",
        "command = ['npx', '-y', 'server', '/data']",
        "command = ['python3', '-B', '/app/server.py', '/data']",
        "data_dir = '/var/lib/notes'",
    ] {
        let (status, text) = check(keys);
        assert_eq!(status, 0, "{keys}: {text}");
    }
}
