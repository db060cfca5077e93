//! Starts a real `sandboxd serve` process for one test, and checks on drop that it left nothing on the host.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use sandboxd_proto::v1::{Caps, CreateRunRequest};
use tempfile::TempDir;

use crate::settings::{backend, complete_config};
use crate::{Client, SOCKET_GID, TestRun, leftovers, scaled_secs, tools_image};

/// Returns a command that runs `program` in a new mount namespace, where no daemon's socket can be found. The
/// CLI then starts a private daemon, even if this machine has a daemon of its own.
pub fn without_daemon(program: impl AsRef<OsStr>) -> Command {
    let hide =
        r#"s=/run/sandboxd/sandboxd.sock; if test -e $s; then mount --bind /dev/null $s; fi; exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", hide, "sh"]).arg(program).env_remove("SANDBOXD_ADDRESS");
    command
}

/// Returns the path of the `sandboxd` binary under test.
pub fn sandboxd() -> PathBuf {
    let built_by_cargo = || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("sandboxd");
    std::env::var_os("SANDBOXD_BIN").map_or_else(built_by_cargo, PathBuf::from)
}

/// Creates a temporary folder that any user may enter. It is in /var/tmp because /tmp is often a tmpfs, where
/// direct I/O may not work.
pub fn scratch_dir() -> TempDir {
    let mut builder = tempfile::Builder::new();
    builder
        .prefix("sandboxd-test-")
        .permissions(Permissions::from_mode(0o755))
        .tempdir_in("/var/tmp")
        .unwrap()
}

/// A daemon that belongs to one test. Dropping it destroys its Runs, snapshots and images, and asserts that
/// nothing is left on the host.
pub struct Daemon {
    /// The folder that holds the daemon's config, state directory, socket and log.
    dir: TempDir,
    /// The daemon's process, or `None` while it is stopped.
    process: Option<Child>,
    /// Extra environment variables for the daemon.
    variables: Vec<(String, OsString)>,
    /// The program and arguments to which the daemon's command line is appended.
    wrapper: Vec<String>,
}

impl Daemon {
    /// A value that must never reach a Run. The daemon has it in its environment, and in a file that it
    /// inherits as descriptor 9.
    pub const CANARY: &str = "canary-of-the-daemon";

    /// Starts a daemon with the default config.
    pub fn start() -> Self {
        Self::with_config("")
    }

    /// Starts a daemon with the given TOML config, and waits until it serves requests.
    pub fn with_config(config: &str) -> Self {
        let mut daemon = Self::stopped();
        daemon.configure(config);
        daemon.restart();
        daemon
    }

    /// Creates the daemon's folder but starts no process. This is for a test that prepares the state
    /// directory before it calls `configure` and `restart`.
    pub fn stopped() -> Self {
        assert!(rustix::process::geteuid().is_root(), "these tests need root; run `make test`");
        let daemon = Self { dir: scratch_dir(), process: None, variables: Vec::new(), wrapper: Vec::new() };
        fs::write(daemon.path("canary"), Self::CANARY).unwrap();
        daemon
    }

    /// Adds a variable to the daemon's environment. It takes effect at the next start.
    pub fn set_variable(&mut self, name: &str, value: impl Into<OsString>) {
        self.variables.push((name.into(), value.into()));
    }

    /// Starts the daemon through `wrapper`, such as `["nice", "-n1"]`, which must replace itself with the
    /// daemon. It takes effect at the next start.
    pub fn set_wrapper(&mut self, wrapper: &[&str]) {
        self.wrapper = wrapper.iter().map(ToString::to_string).collect();
    }

    /// Replaces the config file, and makes the running daemon reload it.
    pub fn reload(&self, config: &str) {
        self.configure(config);
        let output = self.cli(&["config", "reload"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    /// Writes the config file. The daemon reads it at its next start or reload.
    pub fn configure(&self, config: &str) {
        fs::write(
            self.path("config.toml"),
            complete_config(&format!("socket_group = {SOCKET_GID}\n{config}")),
        )
        .unwrap();
    }

    /// Returns the path of `name` in the daemon's folder, such as `socket` or `state/runs`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    /// Returns a command that runs `program` with [`Self::CANARY`] in its environment and on descriptor 9.
    /// Both the daemon and the corpus's unconfined controls are started this way.
    pub fn command_with_canaries(&self, program: &Path) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$@" 9<"$0""#]).arg(self.path("canary")).arg(program);
        command.env("DAEMON_SECRET", Self::CANARY).stdin(Stdio::null());
        command
    }

    /// Starts the stopped daemon, and waits until it has recovered its state and serves requests.
    pub fn restart(&mut self) {
        self.spawn();
        let mut process = self.process.take().unwrap();
        let started_at = Instant::now();
        // A successful connect is not enough. A child that the previous daemon had just forked may keep the
        // old socket open for a moment.
        let is_serving = || self.cli(&["ls"]).output().unwrap().status.success();
        while UnixStream::connect(self.path("socket")).is_err() || !is_serving() {
            assert!(
                process.try_wait().unwrap().is_none() && started_at.elapsed() < scaled_secs(60),
                "{}",
                self.log()
            );
            std::thread::sleep(Duration::from_millis(2));
        }
        self.process = Some(process);
    }

    /// Starts the stopped daemon without waiting until it serves requests.
    pub fn spawn(&mut self) {
        let log = File::options().append(true).create(true).open(self.path("log")).unwrap();
        let mut command = self.command_with_canaries("env".as_ref());
        command.args(&self.wrapper).arg(sandboxd());
        command.arg("serve").current_dir(self.dir.path()).stdout(log.try_clone().unwrap()).stderr(log);
        command.args(["--config=config.toml", "--state-dir=state", "--socket=socket"]);
        command.envs(self.variables.iter().cloned());
        self.process = Some(command.env("CREDENTIALS_DIRECTORY", self.path("credentials")).spawn().unwrap());
    }

    /// Kills the daemon with SIGKILL, to simulate a crash.
    pub fn kill(&mut self) {
        self.signal_and_wait(Signal::KILL);
    }

    /// Stops the daemon with SIGTERM, and asserts that it exits with status 0.
    pub fn stop(&mut self) {
        assert!(self.signal_and_wait(Signal::TERM).success(), "{}", self.log());
    }

    fn signal_and_wait(&mut self, signal: Signal) -> std::process::ExitStatus {
        let mut process = self.process.take().unwrap();
        kill_process(Pid::from_child(&process), signal).unwrap();
        process.wait().unwrap()
    }

    /// Returns all that the daemon has written to stdout and stderr, across restarts.
    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    /// Returns a client that calls as root, on a new connection.
    pub fn client(&self) -> Client {
        self.client_as(0)
    }

    /// Returns a client that calls as the user `uid`, on a new connection.
    pub fn client_as(&self, uid: u32) -> Client {
        Client::new(&self.path("socket"), uid)
    }

    /// Returns a CLI command that talks to this daemon. `create` and `run` get the backend under test.
    pub fn cli(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(sandboxd());
        command.args(&arguments[..1]).env("SANDBOXD_ADDRESS", self.path("socket")).stdin(Stdio::null());
        if ["create", "run"].contains(&arguments[0]) {
            command.args(["--backend", &backend()]);
        }
        command.args(&arguments[1..]);
        command
    }

    /// Creates a Run with the default settings, as root.
    pub async fn run(&self) -> TestRun {
        self.run_with(Caps::default()).await
    }

    /// Creates a Run on the image that has a compiler and other tools. See [`tools_image`].
    pub async fn run_with_tools(&self) -> TestRun {
        self.client().create(CreateRunRequest { image: tools_image(), ..Default::default() }).await.unwrap()
    }

    /// Creates a Run with the given caps.
    pub async fn run_with(&self, caps: Caps) -> TestRun {
        self.client().create(CreateRunRequest { caps: Some(caps), ..Default::default() }).await.unwrap()
    }

    /// Returns the daemon's root cgroup in each hierarchy. The cgroup v2 root comes first.
    pub fn cgroups(&self) -> Vec<PathBuf> {
        leftovers::cgroup_roots(&self.path("state"))
    }

    /// Returns the host pids of the processes in one of a Run's cgroups, such as `agent`.
    pub fn host_pids(&self, run: &TestRun, cgroup: &str) -> Vec<i32> {
        let list = fs::read_to_string(self.cgroups()[0].join(&run.id).join(cgroup).join("cgroup.procs"));
        list.unwrap_or_default().lines().map(|pid| pid.parse().unwrap()).collect()
    }

    /// Returns whether the Run has no process left on the host.
    pub fn is_dead(&self, run: &TestRun) -> bool {
        let events = fs::read_to_string(self.cgroups()[0].join(&run.id).join("cgroup.events"));
        !events.is_ok_and(|events| events.contains("populated 1"))
    }

    /// Returns the host pid of a jail's agent or a microVM's VMM. The pid comes from this daemon's cgroups,
    /// so it never belongs to another test.
    pub fn agent_or_vmm_pid(&self, run: &TestRun) -> Pid {
        // Some tests use a jail whichever backend is under test.
        let pids = [self.host_pids(run, "vmm"), self.host_pids(run, "agent")].concat();
        Pid::from_raw(pids[0]).unwrap()
    }

    /// Returns the pid of the daemon's fork server. Call this only after the daemon has built a sandbox.
    pub fn fork_server_pid(&self) -> Pid {
        let folder = leftovers::fork_server(self.pid()).unwrap();
        Pid::from_raw(folder.file_name().unwrap().to_str().unwrap().parse().unwrap()).unwrap()
    }

    /// Returns whether the state disk is one on which the daemon keeps dead jails' disk files for reuse. The free
    /// space has a margin for the disks of other tests.
    pub fn keeps_spare_disks(&self) -> bool {
        const EXT4_AND_XFS: [rustix::fs::FsWord; 2] = [0xef53, 0x5846_5342];
        let disk = rustix::fs::statfs(self.path("state")).unwrap();
        EXT4_AND_XFS.contains(&disk.f_type) && disk.f_bavail * disk.f_bsize as u64 > 24 << 30
    }

    /// Asserts that the host has no process, mount, loop device, cgroup, lease or file of any Run.
    pub fn assert_no_leftovers(&self) {
        leftovers::assert_none(&self.path("state"), self.pid());
    }

    /// Returns how many file descriptors the daemon has open.
    pub fn open_descriptors(&self) -> usize {
        self.descriptor_targets().len()
    }

    /// Returns what each of the daemon's descriptors refers to.
    pub fn descriptor_targets(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap();
        entries.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()).collect()
    }

    /// Returns the daemon's peak resident memory.
    pub fn peak_memory_bytes(&self) -> i64 {
        self.memory_in_status("VmHWM:")
    }

    /// Returns the daemon's resident anonymous memory. That excludes the pages of its binary, which are
    /// loaded on first use and so would look like a leak.
    pub fn anonymous_memory_bytes(&self) -> i64 {
        self.memory_in_status("RssAnon:")
    }

    fn memory_in_status(&self, key: &str) -> i64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
        line.trim_end_matches("kB").trim().parse::<i64>().unwrap() << 10
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if self.process.is_none() {
            self.restart();
        }
        if fs::read_to_string(self.path("config.toml")).is_ok_and(|config| config.contains("warm =")) {
            // Draining destroys the pooled sandboxes.
            self.cli(&["drain"]).output().unwrap();
        }
        let listed = String::from_utf8(self.cli(&["ls", "-q"]).output().unwrap().stdout).unwrap();
        if !listed.is_empty() {
            // The exit status is ignored, because an MCP server's Run may end by itself in the meantime. The
            // check for leftovers below catches a real failure.
            self.cli(&["rm"]).args(listed.lines()).output().unwrap();
        }
        if self.path("state/snapshots").exists() {
            let table = String::from_utf8(self.cli(&["snapshot", "ls"]).output().unwrap().stdout).unwrap();
            for row in table.lines().skip(1).map(|row| Vec::from_iter(row.split_whitespace())) {
                self.cli(&["snapshot", "rm", row[0], "--owner", row[1]]).output().unwrap();
            }
        }
        if self.path("state/library").exists() {
            self.cli(&["image", "prune", "--all"]).output().unwrap();
        }
        if std::thread::panicking() {
            self.signal_and_wait(Signal::TERM);
            eprintln!("--- the daemon's log ---\n{}", self.log());
            return;
        }
        let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.assert_no_leftovers()));
        self.stop();
        // Some tests make Firecracker panic on purpose, and its last output is then in the daemon's log.
        let has_panicked = self.log().replace("Firecracker panicked", "").contains("panicked");
        assert!(checked.is_ok() && !has_panicked, "{}", self.log());
        assert!(!self.cgroups().iter().any(|root| root.exists()), "the daemon left its root cgroup");
        let spare_disks = self.path("state/spare-disks").read_dir().into_iter().flatten();
        assert_eq!(spare_disks.count(), 0, "the daemon left spare disks");
    }
}
