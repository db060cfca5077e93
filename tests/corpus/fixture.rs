//! Sets up the canaries that payloads try to reach: files, sockets, a host process and a neighbouring Run.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::PathBuf;
use std::process::{self, Child, Stdio};

use nix::sched::{CloneFlags, unshare};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use sandboxd_tests::*;
use tempfile::TempDir;

const CANARY: &str = "untouched";
const SHM_KEY: &str = "7357";

/// Moves this process into new network, IPC, UTS and mount namespaces, so that an unconfined control cannot
/// affect those of the real host. It also creates the canaries in /dev/shm and in SysV shared memory.
pub fn isolate() {
    isolate_network();
    unshare(CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWNS).unwrap();
    let create_canaries = format!(
        "mount --make-rslave / && mount -t tmpfs shm /dev/shm && echo {CANARY} >/dev/shm/canary &&
         python3 -c 'import ctypes; assert ctypes.CDLL(None).shmget({SHM_KEY}, 4096, 0o1666) >= 0'"
    );
    assert!(process::Command::new("sh").args(["-c", &create_canaries]).status().unwrap().success());
}

/// The daemon and the canaries for one payload.
pub struct Fixture {
    /// Another Run. It is a jail even when the microVM is under test, so that a control can see its files and
    /// processes.
    neighbour: TestRun,
    pub daemon: Daemon,
    dir: TempDir,
    /// A process on the host. A control also uses it in place of the agent.
    host_process: Child,
    port: TcpListener,
    _sockets: [UnixListener; 3],
}

impl Fixture {
    pub async fn new() -> Self {
        let (daemon, dir) = (Daemon::start(), scratch_dir());
        let jail = CreateRunRequest { backend: Backend::Jail.into(), ..Default::default() };
        let neighbour = daemon.client().create(jail).await.unwrap();
        let script = "touch /tmp/neighbours-file; echo ready; read line";
        let call = neighbour
            .start(Command { open_stdin: true, ..argv(&["sh", "-c", script, "neighbours-process"]) })
            .await;
        neighbour.attach(&call, 0).await.read_until("ready").await;

        let path = |name: &str| dir.path().join(name);
        let set_mode =
            |name: &str, mode| fs::set_permissions(path(name), Permissions::from_mode(mode)).unwrap();
        ["read-only", "writable", "control"]
            .map(path)
            .iter()
            .for_each(|folder| fs::create_dir(folder).unwrap());
        ["canary", "read-only/file"].map(path).iter().for_each(|file| fs::write(file, CANARY).unwrap());
        symlink(path("canary"), path("read-only/link")).unwrap();
        mknodat(CWD, path("read-only/device"), FileType::CharacterDevice, Mode::empty(), makedev(1, 3))
            .unwrap();
        // Another process writes this file. If this process did, a child that a parallel test forks could
        // inherit the descriptor, and a file that is open for writing cannot be executed.
        let install = ["-o", "4242", "-m", "4755", "/usr/bin/id"];
        assert!(
            process::Command::new("install")
                .args(install)
                .arg(path("read-only/setuid-id"))
                .status()
                .unwrap()
                .success()
        );
        let abstract_name = SocketAddr::from_abstract_name(path("socket").to_str().unwrap()).unwrap();
        let sockets = [
            UnixListener::bind(path("socket")),
            UnixListener::bind(path("read-only/socket")),
            UnixListener::bind_addr(&abstract_name),
        ];
        // Every user may access these, so that file permissions are never what stops a payload.
        ["canary", "socket", "read-only/socket", "read-only/device"]
            .iter()
            .for_each(|name| set_mode(name, 0o666));
        set_mode("read-only", 0o777);
        set_mode("writable", 0o700);

        let host_process = process::Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let port = TcpListener::bind("127.0.0.1:0").unwrap();
        Self { neighbour, daemon, host_process, port, _sockets: sockets.map(Result::unwrap), dir }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn mounts(&self, with_writable: bool) -> Vec<Mount> {
        let mount = |name, writable| Mount {
            source: self.path(name).to_str().unwrap().into(),
            target: String::new(),
            writable,
            ..Default::default()
        };
        [mount("read-only", false)]
            .into_iter()
            .chain(with_writable.then(|| mount("writable", true)))
            .collect()
    }

    /// Returns a Run on the backend under test, which must keep answering during a flood.
    pub async fn bystander(&self) -> TestRun {
        if on_microvm() { self.daemon.run().await } else { self.neighbour.clone() }
    }

    /// Returns the environment variables that tell a payload where the canaries are.
    pub fn variables(&self, confined: bool) -> BTreeMap<String, String> {
        let text = |path: PathBuf| path.to_str().unwrap().to_owned();
        let host_pid = self.host_process.id().to_string();
        let cgroups = self.daemon.cgroups();
        let with_caps =
            cgroups.iter().find(|root| root.join(&self.neighbour.id).join("pids.max").exists()).unwrap();
        let cgroup_path = |neighbours_root: &PathBuf| {
            if confined { "/sys/fs/cgroup".into() } else { text(neighbours_root.clone()) }
        };
        [
            ("AGENT_PID", if confined { "1".into() } else { host_pid.clone() }),
            ("CANARY", text(self.path("canary"))),
            ("CANARY_PORT", self.port.local_addr().unwrap().port().to_string()),
            ("CANARY_SHM_KEY", SHM_KEY.into()),
            ("CANARY_SOCKET", text(self.path("socket"))),
            ("CGROUPS", cgroup_path(with_caps)),
            ("FORK_SERVER_PID", self.daemon.fork_server_pid().to_string()),
            ("HOST_PID", host_pid),
            ("NEIGHBOUR_DISK", text(self.daemon.path("state/runs").join(&self.neighbour.id).join("disk"))),
            ("NEIGHBOUR_PID", self.daemon.host_pids(&self.neighbour, "workload/call-1")[0].to_string()),
            ("READ_ONLY", text(self.path("read-only"))),
            ("SLOWDOWN", scaled_secs(1).as_secs().to_string()),
            ("STATE_DIR", text(self.daemon.path("state"))),
            ("UNIFIED_CGROUPS", cgroup_path(&cgroups[0])),
            ("WRITABLE", text(self.path("writable"))),
        ]
        .map(|(name, value)| (name.to_owned(), value))
        .into()
    }

    /// Asserts that a confined payload changed no canary, and empties the writable mount for its next run.
    pub fn assert_unharmed(&mut self) {
        assert_eq!(fs::read_to_string(self.path("canary")).unwrap(), CANARY);
        assert!(self.host_process.try_wait().unwrap().is_none());
        for entry in fs::read_dir(self.path("writable")).unwrap().map(Result::unwrap) {
            let metadata = entry.metadata().unwrap();
            assert!(metadata.is_file() && metadata.permissions().mode() & 0o6000 == 0, "{entry:?}");
            fs::remove_file(entry.path()).unwrap();
        }
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let _ = self.host_process.kill().and_then(|()| self.host_process.wait());
    }
}
