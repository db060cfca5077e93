//! Takes a snapshot of a Run's microVM, which then keeps running, and opens snapshots for restoring.
//!
//! The VMM writes the guest's state and memory to two scratch files, which are mounted into its root only
//! while it saves. The snapshot gets copies of those files, so a guest that has compromised its VMM cannot
//! change the snapshot afterwards.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, Mode, OFlags, unlinkat};
use rustix::mount::{MoveMountFlags, move_mount};
use rustix::net::{self, Shutdown, SocketAddrUnix};
use rustix::process::{self, Pid, PidfdFlags, PidfdGetfdFlags, Resource, Rlimit};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

use super::api::Api;
use super::artifacts::describe_cpu;
use super::guest;
use super::shape::Shape;
use super::templates::SavedVm;
use super::vmm::{self, Vmm};
use crate::check_size;
use crate::image::IMAGE_VERSION;
use sandboxd_host::state_dir::{COPIES, DISK, IMAGE_HOLD};
use sandboxd_host::{clone_mount, disk, on_own_thread};
use sandboxd_model::units::{GIB, MIB};
use sandboxd_model::unusable_snapshot;
use tokio::task::block_in_place;

/// The names of the scratch files for the guest's state and memory, in the VMM's root and in the Run's
/// folder.
const SCRATCH_FILES: [&str; 2] = ["next-state", "next-memory"];
/// The file in a snapshot that describes the CPU on which the snapshot was taken.
const CPU_FILE: &str = "cpu";
/// The largest state file that Firecracker will load.
const MAX_STATE_BYTES: u64 = 10 * MIB;
/// The timeout of a request to the guest or the VMM. A save gets this much again for each GiB of RAM.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

/// Saves the guest's state, memory and disk into `dir`. The guest is resumed whether or not that succeeds.
pub async fn save(vmm: &Vmm, shape: Shape, protocol_version: u32, dir: &Path) -> Result<()> {
    // An older guest cannot list its free space, so its whole disk is kept.
    let free = match protocol_version >= sandboxd_proto::protocol_version::LIST_FREE_SPACE {
        true => tokio::time::timeout(REQUEST_TIMEOUT, guest::free_space(vmm))
            .await
            .context("its guest did not answer")??,
        false => Vec::new(),
    };
    let while_paused = async {
        let scratch_files = block_in_place(|| attach_scratch_files(vmm, shape))?;
        let write = async { Api::connect(vmm).await?.pause_and_save("Full", SCRATCH_FILES).await };
        let save_timeout = REQUEST_TIMEOUT * (1 + (shape.ram / GIB) as u32);
        tokio::time::timeout(save_timeout, write).await.context("its VMM did not answer")??;
        let source = File::open(vmm.resources.dir.join(DISK))?;
        anyhow::Ok((
            scratch_files,
            block_in_place(|| disk::copy_without(&source, &dir.join(DISK), shape.disk, free))?,
        ))
    };
    let ([state, memory], disk) = match while_paused.await {
        Ok(files) => files,
        Err(error) => return recover(vmm, shape).await.and(Err(error)),
    };
    let copy_to_snapshot = || {
        let state = disk::copy(&state, &dir.join(vmm::STATE), state.metadata()?.len().min(MAX_STATE_BYTES))?;
        for file in [state, disk::copy(&memory, &dir.join(vmm::MEMORY), shape.ram)?, disk] {
            // The VMM of each restored Run reads these under its own uid. The folder's mode keeps other users
            // out.
            file.set_permissions(Permissions::from_mode(0o444))?;
        }
        [COPIES, IMAGE_HOLD, IMAGE_VERSION].iter().try_for_each(|name| vmm.resources.link_file(name, dir))?;
        Ok(fs::write(dir.join(CPU_FILE), describe_cpu())?)
    };
    let copied = resume_guest(vmm, false).await.and_then(|()| block_in_place(copy_to_snapshot));
    copied.and(block_in_place(|| detach_scratch_files(vmm, shape)))
}

/// Resumes a guest after a save that failed or was interrupted, at whatever step that happened.
pub async fn recover(vmm: &Vmm, shape: Shape) -> Result<()> {
    resume_guest(vmm, true).await.and(block_in_place(|| detach_scratch_files(vmm, shape)))
}

/// Refuses a snapshot whose memory file has the wrong size, or that was taken on a different kind of CPU.
pub fn check_snapshot(snapshot: &Path, shape: Shape) -> Result<()> {
    check_size(snapshot, vmm::MEMORY, shape.ram)?;
    let is_same = fs::read_to_string(snapshot.join(CPU_FILE))? == describe_cpu();
    ensure!(
        is_same,
        unusable_snapshot("it was taken on another model of CPU, or on one with other features")
    );
    Ok(())
}

pub fn open(snapshot: &Path) -> Result<SavedVm> {
    let open = |name| {
        File::open(snapshot.join(name))
            .map_err(|error| unusable_snapshot(format!("its {name} cannot be opened: {error}")))
    };
    Ok(SavedVm { state: open(vmm::STATE)?, memory: open(vmm::MEMORY)?, disk: open(DISK)? })
}

/// Resumes a paused guest. `may_be_unsaved` says that Firecracker may not have attempted a save since the
/// pause.
async fn resume_guest(vmm: &Vmm, may_be_unsaved: bool) -> Result<()> {
    let resume = async {
        let mut api = Api::connect(vmm).await?;
        if may_be_unsaved {
            // A resume works only after a save has reset vsock. This save fails because its path is invalid,
            // but only after it has done that reset.
            let _ = api.pause_and_save("Full", ["/dev/null/none"; 2]).await;
        }
        block_in_place(|| close_vsock_connections(vmm)).context("close its connections")?;
        api.resume().await
    };
    tokio::time::timeout(REQUEST_TIMEOUT, resume).await.context("its VMM did not answer")?
}

/// Mounts the empty scratch files into the VMM's root, and raises its file size limit so that it can fill
/// them.
fn attach_scratch_files(vmm: &Vmm, shape: Shape) -> Result<[File; 2]> {
    let (pid, process) = find_process(vmm)?;
    let uid = vmm.resources.lease.context("it has no uid")?.base();
    set_file_size_limit(pid, shape.ram.max(shape.disk))?;

    let attach = |name: &str| -> Result<File> {
        let file = open_scratch_file(vmm, name)?;
        fchown(&file, Some(uid), Some(uid))?;
        let (mount, flags) = (clone_mount(&file)?, OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC);
        on_own_thread(|| {
            nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS)?;
            move_into_thread_name_spaces(process.as_fd(), ThreadNameSpaceType::MOUNT)?;
            let point = rustix::fs::open(format!("/{name}"), flags, Mode::empty())?;
            let by_descriptors =
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
            Ok(move_mount(&mount, "", point, "", by_descriptors)?)
        })
        .with_context(|| format!("mount the scratch file {name} for the VMM"))?;
        Ok(file)
    };
    Ok([attach(SCRATCH_FILES[0])?, attach(SCRATCH_FILES[1])?])
}

/// Undoes [`attach_scratch_files`], and empties the files.
fn detach_scratch_files(vmm: &Vmm, shape: Shape) -> Result<()> {
    for name in SCRATCH_FILES {
        // Removing a mount point from outside the VMM's namespace also detaches the mount.
        let _ = unlinkat(&vmm.root, name, AtFlags::empty());
        open_scratch_file(vmm, name)?;
    }
    set_file_size_limit(find_process(vmm)?.0, shape.disk)
}

/// Opens a scratch file and empties it. The same file is always reused, because the VMM could keep each new
/// file open and fill it again, and so take unlimited space.
fn open_scratch_file(vmm: &Vmm, name: &str) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(true).open(vmm.resources.dir.join(name))
}

fn set_file_size_limit(vmm: Pid, bytes: u64) -> Result<()> {
    let limit = Rlimit { current: Some(bytes), maximum: Some(bytes) };
    process::prlimit(Some(vmm), Resource::Fsize, limit).map(drop).context("set the size of the VMM's files")
}

/// Shuts down the VMM's ends of all vsock connections. A guest forgets its connections when it is saved, but
/// Firecracker leaves them open, so the daemon would wait on them forever.
fn close_vsock_connections(vmm: &Vmm) -> Result<()> {
    let (pid, process) = find_process(vmm)?;
    let is_connection = |socket: &OwnedFd| {
        let address =
            net::getsockname(socket).ok().and_then(|address| SocketAddrUnix::try_from(address).ok());
        address.is_some_and(|address| address.path_bytes() == Some(vmm::VSOCK_SOCKET.as_bytes()))
            && net::sockopt::socket_acceptconn(socket) == Ok(false)
    };
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
        let number = entry?.file_name().to_string_lossy().parse()?;
        match process::pidfd_getfd(&process, number, PidfdGetfdFlags::empty()) {
            Ok(socket) if is_connection(&socket) => _ = net::shutdown(socket, Shutdown::Both),
            Ok(_) | Err(rustix::io::Errno::BADF) => {}
            Err(error) => return Err(io::Error::from(error).into()),
        }
    }
    Ok(())
}

/// Returns the pid and a pidfd of the Firecracker process.
fn find_process(vmm: &Vmm) -> Result<(Pid, OwnedFd)> {
    let cgroup = vmm.resources.cgroup.child("vmm");
    // The cgroup may also hold a KVM worker that started later, so look for the VMM supervisor's child.
    let is_child = |pid: &i32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{}\n", vmm.supervisor.pid))
    };
    let pid =
        cgroup.processes().into_iter().find(is_child).and_then(Pid::from_raw).context("its VMM has gone")?;
    let process = process::pidfd_open(pid, PidfdFlags::empty())?;
    // Check again, because the pid could have been reused by another process before the pidfd was opened.
    ensure!(cgroup.processes().contains(&pid.as_raw_pid()), "its VMM has gone");
    Ok((pid, process))
}
