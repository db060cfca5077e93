//! Starts, adopts and destroys one Firecracker process, which is the virtual machine monitor (VMM).
//!
//! The daemon starts a supervisor (see the agent's `vmm_supervisor` module), which is PID 1 of new
//! namespaces. The supervisor builds the VMM's root folder, runs Firecracker's jailer, and records the
//! console. A guest may have compromised its VMM, so nothing in the VMM's root is trusted.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{FallocateFlags, Mode, OFlags, fallocate, openat};
use sandboxd_proto::agent::{JailMount, VmmSupervisorPlan, launch_plan};
use tokio::net::UnixStream;

use super::artifacts::Programs;
use super::console;
use crate::host_context::HostContext;
use crate::launch::AgentProcess;
use crate::resources::RunResources;
use crate::{blocking, path_to_string};
use sandboxd_host::uids::UidLease;
use sandboxd_host::{clone_mount, netns, proc_fd_path};
use sandboxd_model::{Caps, Error};

// The names of the files in the VMM's root. A template refers to its drives and its socket by these names.
pub const KERNEL: &str = "kernel";
pub const INITRAMFS: &str = "initramfs";
pub const IMAGE: &str = "image";
pub const DISK: &str = "disk";
pub const COPIES: &str = "copies";
pub const STATE: &str = "state";
pub const MEMORY: &str = "memory";
pub const API_SOCKET: &str = "api.sock";
pub const VSOCK_SOCKET: &str = "vsock.sock";

/// The jailer requires an id, which it uses as a folder name. That folder is inside the Run's own, so all
/// Runs can use the same id.
const JAILER_ID: &str = "vm";
/// A symlink in the Run's folder, whose target is the path of the VMM's root in the supervisor's mount
/// namespace.
const ROOT_LINK: &str = "vmm-root";
const CONSOLE: &str = "console";

/// A file that is mounted into the VMM's root as `name`.
pub struct VmmFile<'a> {
    name: &'static str,
    file: &'a File,
    writable: bool,
}

impl<'a> VmmFile<'a> {
    /// A file that the VMM can only read. It must be world-readable, because the VMM has its own uid.
    pub fn read_only(name: &'static str, file: &'a File) -> Self {
        Self { name, file, writable: false }
    }

    /// A file that the VMM can write. [`Vmm::start`] makes the VMM's uid its owner.
    pub fn writable(name: &'static str, file: &'a File) -> Self {
        Self { name, file, writable: true }
    }
}

/// A running Firecracker process and its supervisor.
pub struct Vmm {
    pub resources: RunResources,
    /// Limitations that were found while building, which are reported in the Run's `Enforcement`.
    pub caveats: Vec<String>,
    pub supervisor: Arc<AgentProcess>,
    /// The VMM's root folder, which holds its sockets.
    pub root: OwnedFd,
}

impl Vmm {
    /// Starts a supervisor and a VMM under `caps`, with `files` in the VMM's root. The VMM has no guest yet.
    /// This blocks.
    pub fn start(
        host: &HostContext,
        resources: &RunResources,
        lease: UidLease,
        programs: &Programs,
        caps: &Caps,
        files: &[VmmFile],
    ) -> Result<Self> {
        // The cgroup is capped before any process is in it, so that the VMM is limited from its start.
        resources.cgroup.create_for_vmm()?;
        let caveats = resources.cgroup.set_caps(caps)?.into_iter().collect();
        let program = programs.firecracker.file_name().unwrap_or_default();
        let root_dir = resources.dir.join(program).join(JAILER_ID).join("root");
        std::os::unix::fs::symlink(&root_dir, resources.dir.join(ROOT_LINK))?;
        let saves_memory = files.iter().any(|file| file.name == MEMORY && file.writable);
        let largest_file = if saves_memory { caps.disk.max(caps.memory) } else { caps.disk };
        let plan = VmmSupervisorPlan {
            argv: command_line(programs, &resources.dir, lease.base(), largest_file),
            supervisor_uid: lease.agent_uid(),
            staging_dir: path_to_string(&resources.dir),
            root_dir: path_to_string(&root_dir),
            files: files
                .iter()
                .map(|file| JailMount {
                    target: file.name.into(),
                    writable: file.writable,
                    ..JailMount::default()
                })
                .collect(),
            cgroup: Some(resources.outer_cgroup()),
            exit_with_parent: host.agent_program.exit_with_parent,
        };
        let launch = host.agent_program.begin(launch_plan::Sandbox::VmmSupervisor(plan))?;

        let console = File::create(resources.dir.join(CONSOLE))?;
        // Allocate the console's space now, so that it can still report errors when the state disk is full.
        // The Run works even if this fails.
        let _ = fallocate(&console, FallocateFlags::KEEP_SIZE, 0, console::MAX_BYTES);
        let mut handles = vec![console.into()];
        for VmmFile { name, file, writable } in files {
            if *writable {
                fchown(file, Some(lease.base()), Some(lease.base()))?;
            }
            handles.push(clone_mount(file).with_context(|| format!("give the VMM its {name}"))?);
        }
        let (supervisor, ..) =
            launch.finish(&handles.iter().map(AsFd::as_fd).collect::<Vec<_>>(), |_| Ok(()))?;
        let root = open_root(resources, &supervisor).inspect_err(|_| supervisor.kill_and_reap());
        let root = root
            .with_context(|| format!("the jailer failed: {}", read_console(resources).unwrap_or_default()))?;
        // The tap device comes last, because its network namespace is created with the supervisor.
        netns::within(supervisor.pidfd(), || netns::set_up_vmm_network(lease.base()))
            .inspect_err(|_| supervisor.kill_and_reap())?;
        Ok(Self { resources: resources.clone(), caveats, supervisor: Arc::new(supervisor), root })
    }

    /// Takes over a VMM that an earlier daemon started. Returns `None` if it is no longer alive.
    pub fn adopt(resources: &RunResources) -> io::Result<Option<Self>> {
        let Some(supervisor) = AgentProcess::find(resources)? else { return Ok(None) };
        let root = match open_root(resources, &supervisor) {
            Err(error) if error.kind() == io::ErrorKind::NotFound || supervisor.has_exited() => {
                return Ok(None);
            }
            root => root?,
        };
        Ok(Some(Self {
            resources: resources.clone(),
            caveats: Vec::new(),
            supervisor: Arc::new(supervisor),
            root,
        }))
    }

    /// Connects to a socket in the VMM's root. No symlink is followed, because the VMM could replace the
    /// socket with a link to any socket on the host.
    pub async fn connect(&self, socket: &str) -> io::Result<UnixStream> {
        let socket =
            openat(&self.root, socket, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        UnixStream::connect(proc_fd_path(&socket)).await
    }

    pub async fn exited(&self) {
        self.supervisor.exited().await;
    }

    /// Runs `work`, but fails as soon as the VMM exits.
    pub async fn while_alive<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            outcome = work => Ok(outcome),
            () = self.exited() => Err(anyhow!("the microVM stopped")),
        }
    }

    /// Returns the last lines of the console, or else of the supervisor's stderr.
    pub fn last_output(&self) -> Option<String> {
        read_console(&self.resources).or_else(|| self.supervisor.take_stderr())
    }

    pub fn has_logged_failed_write(&self) -> bool {
        fs::read(self.resources.dir.join(CONSOLE)).is_ok_and(|text| console::reports_failed_write(&text))
    }

    /// Whether the VMM has installed a seccomp filter, beyond any that it inherited from the daemon.
    /// Firecracker does so only if it was built with musl.
    pub fn has_seccomp_filter(&self) -> bool {
        let filters = |pid: i32| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            status.lines().find_map(|line| line.strip_prefix("Seccomp_filters:")?.trim().parse::<u32>().ok())
        };
        let own = self.resources.cgroup.child("vmm").processes().pop().and_then(filters);
        own.zip(filters(self.supervisor.pid.as_raw_pid())).is_some_and(|(own, inherited)| own > inherited)
    }

    /// Kills the VMM and waits until all of its resources are removed, so that the Run's id can be used
    /// again.
    pub async fn destroy(&self) -> Result<()> {
        let (resources, supervisor) = (self.resources.clone(), self.supervisor.clone());
        blocking(move || resources.remove().map(|()| supervisor.kill_and_reap())).await
    }

    /// Destroys a VMM whose build failed with `error`. Returns that error with the console's last lines
    /// added, unless the request for the Run was at fault.
    pub async fn destroy_after_error(self, error: anyhow::Error) -> anyhow::Error {
        let is_request_error = error.is::<Error>();
        if !is_request_error {
            // If the VMM is dying, its last lines may not have reached the console file yet.
            let _ = tokio::time::timeout(console::FLUSH_TIMEOUT, self.exited()).await;
        }
        let last_output = self.last_output().filter(|_| !is_request_error);
        if let Err(error) = self.destroy().await {
            tracing::error!("cannot clean up after a failed create: {error:#}");
        }
        match last_output {
            Some(output) => anyhow!("{error:#}; {output}"),
            None => error,
        }
    }
}

/// Returns the jailer's command line, which ends with the arguments for Firecracker.
fn command_line(programs: &Programs, base_dir: &Path, uid: u32, largest_file: u64) -> Vec<String> {
    let jailer_options = [
        ("--id", JAILER_ID.into()),
        ("--exec-file", path_to_string(&programs.firecracker)),
        ("--uid", uid.to_string()),
        ("--gid", uid.to_string()),
        ("--chroot-base-dir", path_to_string(base_dir)),
        ("--resource-limit", format!("fsize={largest_file}")),
    ];
    let jailer_options = jailer_options.into_iter().flat_map(|(name, value)| [name.into(), value]);
    let firecracker_options = ["--", "--api-sock", API_SOCKET, "--level", "Error"].map(String::from);
    [path_to_string(&programs.jailer)].into_iter().chain(jailer_options).chain(firecracker_options).collect()
}

/// Opens the VMM's root through /proc, because it is mounted only in the supervisor's namespace. The VMM
/// cannot reach the folders above its root, so the path can be trusted.
fn open_root(resources: &RunResources, supervisor: &AgentProcess) -> io::Result<OwnedFd> {
    let path_in_supervisor = fs::read_link(resources.dir.join(ROOT_LINK))?;
    let root =
        File::open(PathBuf::from(format!("/proc/{}/root{}", supervisor.pid, path_in_supervisor.display())))?;
    // If the supervisor has exited, its pid may have belonged to another process when the root was opened.
    if supervisor.has_exited() { Err(io::ErrorKind::NotFound.into()) } else { Ok(root.into()) }
}

fn read_console(resources: &RunResources) -> Option<String> {
    console::last_lines(&fs::read(resources.dir.join(CONSOLE)).ok()?)
}
