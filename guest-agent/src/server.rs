//! The agent's main loop, which serves the daemon until the Run ends.
//!
//! `jail` calls [`run`] once the agent is confined. The daemon opens one connection for each operation, and
//! `handle_connection` dispatches it to `calls`, `files`, `forward` or `host_ports`. All of that runs on
//! the main thread, so shared state uses `Rc` and `Cell`. Only `calls::pipe_workers` and `sync` have other
//! threads.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::SocketFlags;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation;
use sandboxd_proto::agent::{Empty, Failure, FailureCode, Measures, Settings};
use sandboxd_proto::frame;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::UnixStream;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

use crate::agent::Agent;
use crate::calls::{self, Calls};
use crate::confine::Filters;
use crate::failure::failure;
use crate::host_ports::HostPorts;
use crate::mount_watch::MountWatch;
use crate::process::{Cgroups, Reaper, Spawner, pipe_locks, signals};
use crate::protocol::{DONE, OperationError, receive, send};
use crate::setid::OwnMounts;
use crate::sync::Filesystems;
use crate::{files, forward, notifications, sys};

/// The limit on each of the two phases after the Run's deadline: first the calls end, and then the daemon
/// collects their results.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// How long the reply to a `Start` with `await_execve` waits to learn whether `execve` succeeded.
const EXECVE_TIMEOUT: Duration = Duration::from_secs(10);

/// Everything that the server takes over once the jail is built and confined.
pub struct Resources {
    pub settings: Settings,
    /// The instant from which the Run's TTL is counted.
    pub start_time: std::time::Instant,
    /// The socket on which the daemon connects. It is a Unix socket, or a vsock in a microVM.
    pub listener: OwnedFd,
    /// The socket to the agent's parent, if the Run must end when that socket closes. The parent is a private
    /// daemon or a microVM's init. Init also sends the Run's settings on it.
    pub parent_socket: Option<std::os::unix::net::UnixStream>,
    /// The mount of the Run's disk, which is used to measure disk usage.
    pub disk: OwnedFd,
    pub filesystems: Filesystems,
    pub cgroups: Cgroups,
    pub filters: Filters,
    /// Ends the Run if it is filling the filesystem behind a writable mount. It is `None` if the Run has no
    /// writable mount.
    pub mount_watch: Option<MountWatch>,
    /// The mounts on which a file may be setuid. They are listed only if the Run has a writable mount.
    pub own_mounts: OwnMounts,
}

/// Everything that the daemon's operations act on.
struct Server {
    agent: Rc<Agent>,
    calls: Rc<Calls>,
    host_ports: HostPorts,
    disk: OwnedFd,
    /// The number of open connections from the daemon.
    connections: Cell<usize>,
}

/// Serves the daemon. Returns when the Run's deadline has passed, the parent socket has closed, or the Run
/// has been killed for filling a mount.
pub fn run(resources: Resources) -> Result<()> {
    let Resources {
        settings,
        start_time,
        listener,
        parent_socket,
        disk,
        filesystems,
        cgroups,
        filters,
        mount_watch,
        own_mounts,
    } = resources;
    let spawner = Spawner {
        cgroups,
        reaper: Reaper::default(),
        filter: filters.for_calls,
        cpus: settings.cpus as usize,
    };
    let agent = Rc::new(Agent::new(spawner, &settings, start_time));
    let server = Rc::new(Server {
        agent: agent.clone(),
        calls: Rc::new(Calls::new(
            agent.clone(),
            disk.try_clone()?,
            mount_watch.is_some(),
            settings.output_budget_bytes,
        )),
        host_ports: HostPorts::default(),
        disk,
        connections: Cell::new(0),
    });
    signals::block().context("block signals")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = LocalSet::new().block_on(&runtime, async {
        spawn_local(calls::manage_pipe_workers());
        rustix::io::ioctl_fionbio(&listener, true)?;
        tokio::select! {
            result = agent.spawner.reaper.run() => result.context("reap processes"),
            result = accept(&server, sys::register(listener)?) => result,
            result = notifications::serve(filters.listener, &agent, mount_watch.as_ref(), own_mounts, filesystems) => result.context("answer suspended system calls"),
            result = server.watch_parent(parent_socket) => result.context("watch the parent socket"),
            result = server.watch_mounts(mount_watch.as_ref()) => result.context("watch the writable mounts"),
            () = server.shut_down_at_deadline() => Ok(()),
            never = pipe_locks::release_on_request(&agent.spawner.cgroups) => match never {},
        }
    });
    // The agent now exits. It is PID 1, so the kernel would kill every other process in the Run, but only
    // after it has closed the agent's pipes. One of those processes may hold the lock of such a pipe.
    let _ = sys::kill(-1, libc::SIGKILL);
    outcome
}

/// Accepts connections forever, and spawns a task for each.
async fn accept(server: &Rc<Server>, listener: AsyncFd<OwnedFd>) -> Result<()> {
    // The agent only reads and writes a connection, so `UnixStream` works for a vsock too.
    let accept_one = |listener: &OwnedFd| {
        let socket = rustix::net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
        UnixStream::from_std(socket.into())
    };
    loop {
        let Ok(mut connection) = listener.async_io(Interest::READABLE, accept_one).await else {
            // The agent is out of descriptors or memory until some operation finishes.
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        let server = server.clone();
        spawn_local(async move {
            server.connections.update(|count| count + 1);
            match handle_connection(&server, &mut connection).await {
                // Wait for the daemon to close the connection first. Two seconds after a guest closes one,
                // Firecracker drops the data that a slow reader has not read yet.
                Ok(()) => drop(connection.read_u8().await),
                Err(OperationError::Failed(failure)) => {
                    drop(send(&mut connection, Kind::Failure(failure)).await)
                }
                Err(OperationError::Disconnected) => {}
            }
            server.connections.update(|count| count - 1);
        });
    }
}

/// Reads one operation from a new connection, performs it, and sends the replies.
async fn handle_connection(server: &Server, connection: &mut UnixStream) -> Result<(), OperationError> {
    let call = |id: &str| server.calls.get(id);
    let last_reply = match receive(connection).await? {
        Operation::Start(start) => {
            let (await_execve, report_pid) = (start.await_execve, start.report_pid);
            let call = calls::start(&server.calls, start)?;
            if await_execve && let Ok(Some(failed)) = timeout(EXECVE_TIMEOUT, call.start_failure()).await {
                return send(connection, Kind::Ended(failed)).await;
            }
            // This only acknowledges that the call is registered. `Ended` follows with its result.
            send(connection, call.pid.get().filter(|_| report_pid).map_or(DONE, Kind::Pid)).await?;
            Kind::Ended(unless_disconnected(connection, call.ended()).await?)
        }
        Operation::Wait(wait) => {
            Kind::Ended(unless_disconnected(connection, call(&wait.call_id)?.ended()).await?)
        }
        Operation::Attach(attach) => {
            calls::attach(call(&attach.call_id)?, &attach, connection).await.map(|()| DONE)?
        }
        Operation::Excerpt(excerpt) => {
            calls::excerpt(call(&excerpt.call_id)?, excerpt.limit_bytes, connection).await.map(|()| DONE)?
        }
        Operation::WriteStdin(write) => {
            let call = call(&write.call_id)?;
            let written = call.write_stdin(&write.data, write.offset, write.close);
            Kind::StdinOffset(unless_disconnected(connection, written).await??)
        }
        Operation::StreamStdin(stream) => {
            let call = call(&stream.call_id)?;
            while let Operation::Data(data) = receive(connection).await? {
                call.write_stdin(&data, None, false).await?;
            }
            call.write_stdin(&[], None, true).await.map(|_| DONE)?
        }
        Operation::Signal(signal) => call(&signal.call_id)?.signal(signal.signal).await.map(|()| DONE)?,
        Operation::Resize(resize) => {
            call(&resize.call_id)?.resize(resize.size.unwrap_or_default()).await.map(|()| DONE)?
        }
        Operation::Cancel(cancel) => {
            call(&cancel.call_id).iter().for_each(|call| call.cancel());
            calls::kill_background_processes(&server.calls, &cancel.call_id).await;
            DONE
        }
        Operation::CancelAll(_) => {
            calls::cancel_all(&server.calls).await;
            DONE
        }
        Operation::ConfirmCall(request) => server.calls.confirm_call(request.call_id).map(|()| DONE)?,
        Operation::SetTtlMillis(millis) => {
            server.agent.set_ttl(Duration::from_millis(millis)).map(|()| DONE)?
        }
        Operation::SetHostPorts(wanted) => {
            server.host_ports.set(&wanted.ports, &wanted.closed).map(|()| DONE)?
        }
        Operation::GetUsage(_) => Kind::Usage(server.usage()?),
        Operation::StartFileHelper(identity) => {
            files::delegate_to_helper(&server.agent, &identity, connection).await.map(|()| DONE)?
        }
        Operation::ConnectPort(port) => return forward::relay(port as u16, connection).await,
        Operation::FileOperation(_) | Operation::Data(_) | Operation::Done(_) | Operation::Detach(_) => {
            return Err(failure(FailureCode::Unspecified, "that message cannot start an operation").into());
        }
    };
    send(connection, last_reply).await
}

impl Server {
    fn usage(&self) -> Result<Measures, Failure> {
        let disk = rustix::fs::fstatvfs(&self.disk)
            .map_err(|error| failure(FailureCode::Unspecified, format!("measure the disk: {error}")))?;
        let disk_used_bytes = (disk.f_blocks - disk.f_bfree) * disk.f_frsize;
        let disk_was_full = self.calls.disk_was_full.get();
        Ok(Measures { disk_used_bytes, disk_was_full, ..self.agent.spawner.cgroups.usage() })
    }

    /// Completes when the Run has been killed for filling a mount.
    async fn watch_mounts(&self, watch: Option<&MountWatch>) -> io::Result<()> {
        let Some(watch) = watch else { return std::future::pending().await };
        watch.run(&self.agent.spawner.cgroups).await
    }

    /// Applies each `Settings` message that the parent sends, and completes when the parent socket closes. A
    /// microVM's init sends one whenever it assigns the guest to a Run.
    async fn watch_parent(&self, parent_socket: Option<std::os::unix::net::UnixStream>) -> io::Result<()> {
        let Some(parent_socket) = parent_socket else { return std::future::pending().await };
        parent_socket.set_nonblocking(true)?;
        let mut parent_socket = UnixStream::from_std(parent_socket)?;
        while let Ok(settings) = frame::read::<Settings>(&mut parent_socket, frame::MAX_REQUEST_BYTES).await {
            self.calls.remove_absent_readers();
            self.agent.apply_settings(&settings);
            frame::write(&mut parent_socket, &Empty {}).await?;
        }
        Ok(())
    }

    /// Waits for the Run's deadline, kills all processes, and gives the daemon time to collect the last
    /// results.
    async fn shut_down_at_deadline(&self) {
        const POLL_INTERVAL: Duration = Duration::from_millis(100);
        self.agent.expired().await;
        let had_calls = self.calls.running() > 0;
        // Each call's task also sees the deadline, and ends its call as timed out.
        let _ = timeout(SHUTDOWN_TIMEOUT, async {
            while self.calls.running() > 0 {
                sleep(POLL_INTERVAL).await;
            }
        })
        .await;
        let _ = sys::kill(-1, libc::SIGKILL);
        let _ = timeout(SHUTDOWN_TIMEOUT, async {
            // If calls were running, sleep for the whole timeout: the daemon asks for a call's output only
            // after it has seen the call end, and on a busy host that request may be delayed. Otherwise,
            // wait only for the open connections.
            sleep(if had_calls { SHUTDOWN_TIMEOUT } else { POLL_INTERVAL }).await;
            while self.connections.get() > 0 {
                sleep(POLL_INTERVAL).await;
            }
        })
        .await;
    }
}

/// Waits for `work`, but gives up if the daemon closes the connection first.
async fn unless_disconnected<T>(
    connection: &mut UnixStream,
    work: impl Future<Output = T>,
) -> Result<T, OperationError> {
    tokio::select! {
        biased;
        result = work => Ok(result),
        _ = connection.read_u8() => Err(OperationError::Disconnected),
    }
}
