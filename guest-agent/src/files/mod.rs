//! File operations in a Run.
//!
//! The agent does not touch the files itself. For each operation, [`delegate_to_helper`] starts this same
//! executable as a helper process, in its own cgroup under `workload`, like a call, and as the user that the
//! request names. The kernel therefore applies the Run's cgroup limits and that user's permissions.
//!
//! The helper starts in [`helper_main`], and talks to the daemon through [`connection`]. [`inspect`]
//! describes and lists files, [`write`](mod@write) writes them, and [`archive`] packs and unpacks folders,
//! whose modes and times [`folders`] sets. [`watch`](mod@watch) reports the changes in a folder, and
//! [`attributes`] handles extended attributes.

mod archive;
mod attributes;
mod connection;
mod folders;
mod inspect;
mod watch;
mod write;

use std::ffi::CString;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use nix::unistd::{setfsgid, setfsuid};
use rustix::thread::{CapabilitySets, capabilities, set_capabilities};
use sandboxd_archive::unescape_path;
use sandboxd_proto::agent::file_operation::Action;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::{Failure, FailureCode, Identity};
use tokio::net::UnixStream;

use self::connection::DaemonConnection;
use self::write::Zeros;
use crate::agent::Agent;
use crate::failure::{describe, failure};
use crate::process::{CallCgroup, Program, StartError, Stdio};
use crate::protocol::{DONE, OperationError};
use crate::users::User;

/// The first argument with which the agent starts a file helper.
pub const HELPER_ARGUMENT: &str = "files";

/// Starts a helper with the daemon's connection as its stdin, and waits for the helper to exit.
pub async fn delegate_to_helper(
    agent: &Agent,
    identity: &Identity,
    connection: &UnixStream,
) -> Result<(), OperationError> {
    let (mut user, mut arguments) =
        (agent.resolve_user(&identity.user)?, vec![identity.default_workdir.clone()]);
    if identity.root_permissions {
        arguments.extend([user.uid, user.gid].map(|id| id.to_string()));
        user = agent.resolve_user("0:0")?;
    }
    let outcome = match agent.acquire_cgroup("") {
        Ok(cgroup) => {
            let outcome = run_helper(agent, &user, arguments, connection, &cgroup).await;
            agent.spawner.cgroups.release(cgroup);
            outcome
        }
        Err(error) => Err(error.into()),
    };
    outcome.map_err(|StartError { error, .. }| {
        let message = format!("the Run may be at its cap on processes or memory: {}", describe(&error));
        failure(FailureCode::Busy, message).into()
    })
}

async fn run_helper(
    agent: &Agent,
    user: &User,
    arguments: Vec<String>,
    connection: &UnixStream,
    cgroup: &CallCgroup,
) -> Result<(), StartError> {
    let null = File::open("/dev/null")?;
    let argv = ["guest-agent".into(), HELPER_ARGUMENT.into()].into_iter().chain(arguments);
    let program = Program {
        // No user has read permission on the executable, so the kernel lets no process in the Run trace the
        // helper.
        candidates: vec![c"/proc/self/exe".into()],
        argv: argv.map(CString::new).collect::<Result<_, _>>().map_err(io::Error::from)?,
        env: Vec::new(),
        user,
        allow_setuid: false,
        workdir: b"/",
        stdio: Stdio::Descriptors([connection.as_fd(), null.as_fd(), null.as_fd()]),
        extra_fd: None,
        ulimits: &[],
    };
    let mut child = agent.spawner.spawn(&program, cgroup)?;
    let started = child.started().await;
    let exit = (&mut child.exit).await;
    // The helper made the socket blocking, and that flag is shared with the agent's descriptor.
    rustix::io::ioctl_fionbio(connection, true).map_err(io::Error::from)?;
    started?;
    match exit.is_ok_and(|exit| exit.status == 0) {
        true => Ok(()),
        false => Err(io::Error::other("the file operation was killed").into()),
    }
}

/// Makes the files that this root process creates belong to another user. It keeps root's capabilities.
fn create_files_as(uid: u32, gid: u32) -> anyhow::Result<()> {
    // These calls cannot report a failure, but return the previous ids.
    let set_ids = || (setfsuid(uid.into()), setfsgid(gid.into()));
    set_ids();
    anyhow::ensure!(set_ids() == (uid.into(), gid.into()), "cannot create files as {uid}:{gid}");
    // The change has removed the capabilities that apply to files from the effective set.
    let held = capabilities(None)?;
    Ok(set_capabilities(None, CapabilitySets { effective: held.permitted, ..held })?)
}

/// The entry point of the helper process. It performs one operation and sends the reply. Its arguments are
/// the working directory and, if it has root's permissions, the uid and the gid for new files.
pub fn helper_main() -> anyhow::Result<()> {
    let workdir = std::env::args_os().nth(2).unwrap_or_default();
    if let [uid, gid] = &Vec::from_iter(std::env::args().skip(3))[..] {
        create_files_as(uid.parse()?, gid.parse()?)?;
    }
    let mut connection = DaemonConnection::from_stdin()?;
    let operation = connection.operation()?;
    let path = Path::new(&workdir).join(unescape_path(&operation.path));
    let reply = match operation.action {
        Some(action) => perform(&path, Path::new(&workdir), action, &mut connection)
            .unwrap_or_else(|error| Kind::Failure(to_failure(&path, error))),
        None => Kind::Failure(failure(FailureCode::Unspecified, "this Run's agent is too old for that")),
    };
    Ok(connection.reply(reply)?)
}

/// Performs an action, and returns the final reply.
fn perform(
    path: &Path,
    workdir: &Path,
    action: Action,
    connection: &mut DaemonConnection,
) -> io::Result<Kind> {
    match action {
        Action::Read(read) => {
            let mut file = open_regular(path, OpenOptions::new().read(true))?;
            if read.offset > 0 {
                file.seek(SeekFrom::Start(read.offset))?;
            }
            connection.send_with(|to| {
                io::copy(&mut file.take(read.limit_bytes.unwrap_or(u64::MAX)), to).map(drop)
            })?;
            return Ok(DONE);
        }
        Action::Pack(_) => {
            let skipped = connection.send_with(|to| archive::pack(path, to))?;
            return connection.report_skipped(skipped).map(|()| DONE);
        }
        Action::ListNames(list) => return inspect::send_names(path, &list.after, connection).map(|()| DONE),
        Action::Remove(remove) => return self::remove(path, remove.recursive).map(|()| DONE),
        Action::List(list) => return inspect::list(path, &list).map(Kind::DirectoryPage),
        Action::Stat(stat) => return inspect::stat(path, stat.follow_symlink).map(Kind::FileInfo),
        Action::Watch(watch) => return watch::watch(path, watch.recursive, connection).map(|()| DONE),
        Action::Rename(to) => return rename(path, &workdir.join(unescape_path(&to.new_path))),
        Action::Write(create) => {
            let zeros = if create.sparse { Zeros::AsHoles } else { Zeros::Written };
            write::replace(path, create.mode, &create.attributes, connection, zeros)?;
            write::set_time(path, create.modify_time, rustix::fs::AtFlags::empty());
        }
        Action::Unpack(_) => {
            let skipped = archive::unpack(path, connection)?;
            connection.report_skipped(skipped)?
        }
        Action::MakeDirectory(create) => make_directory(path, create.mode)?,
    }
    inspect::stat(path, true).map(Kind::FileInfo)
}

fn make_directory(path: &Path, mode: Option<u32>) -> io::Result<()> {
    if let Some(parent) = path.parent() {
        write::make_parents(parent)?;
    }
    rustix::process::umask(rustix::fs::Mode::empty());
    DirBuilder::new().recursive(true).mode(mode.unwrap_or(0o755)).create(path)
}

/// Renames `path`, and returns the final reply. A failure that may lie with either path names both.
fn rename(path: &Path, new_path: &Path) -> io::Result<Kind> {
    // No parent folder is created for a file that does not exist.
    path.symlink_metadata()?;
    let renamed =
        new_path.parent().map_or(Ok(()), write::make_parents).and_then(|()| fs::rename(path, new_path));
    let Err(error) = renamed else { return inspect::stat(new_path, false).map(Kind::FileInfo) };
    let problem = match error.raw_os_error() {
        Some(libc::EXDEV) => "they are on different mounts; copy it with `mv` in a command".into(),
        Some(libc::EINVAL) => "a folder cannot be moved into itself".into(),
        _ => describe(&error),
    };
    let message = format!("cannot rename {path:?} to {new_path:?}: {problem}");
    Ok(Kind::Failure(Failure { message, ..to_failure(path, error) }))
}

fn remove(path: &Path, recursive: bool) -> io::Result<()> {
    match (path.symlink_metadata()?.is_dir(), recursive) {
        (true, true) => fs::remove_dir_all(path),
        (true, false) => fs::remove_dir(path),
        (false, _) => fs::remove_file(path),
    }
}

/// Opens `path` only if it is a regular file. A pipe would block the helper, and a device might never reach
/// its end.
fn open_regular(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    // The type is checked first, because even a non-blocking open waits while a process holds a pipe's lock.
    ensure_regular(&path.metadata()?)?;
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    ensure_regular(&file.metadata()?).map(|()| file)
}

fn ensure_regular(metadata: &fs::Metadata) -> io::Result<()> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(io::Error::from_raw_os_error(libc::EISDIR)),
        _ => Err(io::Error::from_raw_os_error(libc::ENXIO)),
    }
}

/// Converts an I/O error into the failure that is sent to the daemon.
fn to_failure(path: &Path, error: io::Error) -> Failure {
    use io::ErrorKind::*;
    let code = match error.kind() {
        NotFound => FailureCode::FileNotFound,
        PermissionDenied | ReadOnlyFilesystem | ExecutableFileBusy => FailureCode::PermissionDenied,
        IsADirectory => FailureCode::IsADirectory,
        NotADirectory => FailureCode::NotADirectory,
        AlreadyExists => FailureCode::FileExists,
        DirectoryNotEmpty => FailureCode::DirectoryNotEmpty,
        StorageFull | QuotaExceeded | FileTooLarge => FailureCode::DiskFull,
        InvalidData => FailureCode::BadArchive,
        InvalidFilename | InvalidInput | ResourceBusy | CrossesDevices => FailureCode::BadPath,
        WouldBlock => FailureCode::Busy,
        _ => match error.raw_os_error() {
            Some(libc::ENXIO) => {
                return failure(FailureCode::NotARegularFile, format!("{path:?} is not a regular file"));
            }
            // The user has no id in an id-mapped mount, where only the default user and root are mapped.
            Some(libc::EOVERFLOW) => FailureCode::PermissionDenied,
            Some(libc::ELOOP) => FailureCode::BadPath,
            _ => FailureCode::Unspecified,
        },
    };
    failure(code, format!("{path:?}: {}", describe(&error)))
}
