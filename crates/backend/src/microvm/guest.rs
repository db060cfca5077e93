//! Talks to the programs inside a guest over vsock, which Firecracker exposes on the host as a Unix socket.
//!
//! A guest listens on two ports. Its init builds the jail, assigns it to a Run and freezes it. Its agent
//! serves calls, as the agent of any jail does.

use std::io;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use sandboxd_proto::agent::control::Command;
use sandboxd_proto::agent::request::Operation;
use sandboxd_proto::agent::{
    Assignment, BootEvent, Control, Empty, Identity, MachinePlan, Ready, Reply, Request, Start, VsockPort,
    boot_event, reply,
};
use sandboxd_proto::frame;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::shape::Shape;
use super::vmm::{VSOCK_SOCKET, Vmm};
use crate::launch::boot_error;
use sandboxd_model::{limits, random_id};

/// The most connections that a Run may have to its guest, a little below Firecracker's limit of 1,023.
pub const MAX_CONNECTIONS: usize = 1016;
/// The size limit of init's `Ready` message, which ends up in the store. It has room for one caveat per
/// mount.
const MAX_READY_BYTES: usize = 16 << 10;

/// Connects to `port`, and retries for as long as the guest does not accept. The caller must set a timeout.
pub async fn connect(vmm: &Vmm, port: VsockPort) -> io::Result<UnixStream> {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
    let mut pause = Duration::from_millis(2);
    loop {
        match try_connect(vmm, port).await {
            // The guest is not listening yet or was slow to answer, or the VMM is at its connection limit.
            Err(error)
                if [BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock].contains(&error.kind()) => {}
            outcome => return outcome,
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 3 / 2).min(Duration::from_millis(100));
    }
}

async fn try_connect(vmm: &Vmm, port: VsockPort) -> io::Result<UnixStream> {
    let mut stream = vmm.connect(VSOCK_SOCKET).await?;
    stream.write_all(format!("CONNECT {}\n", port as u32).as_bytes()).await?;
    // Firecracker answers "OK PORT\n". This cannot read past that line, because the guest never speaks first.
    let (mut answer, mut length) = ([0; 32], 0);
    while length < answer.len() && !answer[..length].ends_with(b"\n") {
        match stream.read(&mut answer[length..]).await? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => length += count,
        }
    }
    match answer.starts_with(b"OK ") && answer[..length].ends_with(b"\n") {
        true => Ok(stream),
        false => Err(io::Error::new(io::ErrorKind::InvalidData, "the VMM's answer is malformed")),
    }
}

/// Tells a booting guest to build its jail, and checks that a call runs. Returns the connection to its init.
pub async fn prepare(vmm: &Vmm, shape: &Shape) -> Result<UnixStream> {
    let mut init = connect(vmm, VsockPort::Init).await.context("the guest stopped")?;
    let plan = MachinePlan {
        memory_bytes: shape.memory,
        cpus: shape.vcpus,
        output_budget_bytes: limits::OUTPUT_PER_RUN,
        allow_32_bit: shape.allow_32_bit,
    };
    frame::write(&mut init, &plan).await?;
    await_ready(&mut init).await?;
    run_command(vmm, &["/bin/true"]).await.context("try a call").map(|()| init)
}

/// Runs a shell and Python in the guest, so that their pages are in the template and are shared by all the
/// Runs restored from it. It is not an error if the image lacks those programs.
pub async fn warm_up(vmm: &Vmm, mut init: UnixStream) -> Result<()> {
    let script = "python3 -IBc 'import ctypes, fcntl, glob, json, select, signal, socket, subprocess'";
    run_command(vmm, &["/bin/sh", "-c", script]).await.context("warm up")?;
    frame::write(&mut init, &Empty {}).await?;
    await_ready(&mut init).await?;
    // Init closes the connection once it is waiting to be assigned to a Run.
    Ok(init.read(&mut [0]).await.map(drop)?)
}

/// Runs a command in the guest and waits for it to end. Its outcome is ignored.
async fn run_command(vmm: &Vmm, argv: &[&str]) -> io::Result<()> {
    let start = Start {
        call_id: random_id(),
        argv: argv.iter().map(ToString::to_string).collect(),
        identity: Some(Identity {
            user: "65534".into(),
            default_workdir: "/".into(),
            root_permissions: false,
        }),
        kept_output_bytes: 1,
        kill_background: true,
        ..Start::default()
    };
    let mut agent = connect(vmm, VsockPort::Agent).await?;
    frame::write(&mut agent, &Request { operation: Some(Operation::Start(start)) }).await?;
    while let Some(reply::Kind::Done(_)) =
        frame::read::<Reply>(&mut agent, frame::MAX_REPLY_BYTES).await?.kind
    {}
    Ok(())
}

/// Assigns a restored guest to a Run, and gives it the current time and fresh entropy. Returns that time.
/// `from_snapshot` says that the guest was restored from a Run's snapshot, and not from a template.
pub async fn assign(vmm: &Vmm, assignment: Assignment, from_snapshot: bool) -> Result<(SystemTime, Ready)> {
    let mut init = connect(vmm, VsockPort::Init).await.context("the restored guest stopped")?;
    // Read the clock as late as possible, because the guest's clock will lag by the time that this takes to
    // arrive.
    let now = SystemTime::now();
    let assignment = Assignment {
        unix_time_nanos: now.duration_since(SystemTime::UNIX_EPOCH)?.as_nanos() as u64,
        entropy: rand::random::<[u8; 32]>().to_vec().into(),
        ..assignment
    };
    match from_snapshot {
        true => frame::write(&mut init, &Control { command: Some(Command::Reassign(assignment)) }).await?,
        false => frame::write(&mut init, &assignment).await?,
    }
    Ok((now, await_ready(&mut init).await?))
}

/// Tells the guest's init to freeze or thaw the workload, and waits until it has.
pub async fn set_frozen(vmm: &Vmm, is_frozen: bool) -> Result<()> {
    let mut init = connect(vmm, VsockPort::Init).await.context("reach the guest's init")?;
    frame::write(&mut init, &Control { command: Some(Command::Freeze(is_frozen)) }).await?;
    await_ready(&mut init).await.map(drop)
}

/// Asks the guest which byte ranges of its disk are unused. A guest that lies damages only its own snapshot.
pub async fn free_space(vmm: &Vmm) -> Result<Vec<Range<u64>>> {
    let mut init = connect(vmm, VsockPort::Init).await.context("reach the guest's init")?;
    frame::write(&mut init, &Control { command: Some(Command::ListFreeSpace(true)) }).await?;
    let event = frame::read::<BootEvent>(&mut init, frame::MAX_REPLY_BYTES)
        .await
        .context("read from the guest's init")?;
    match event.kind {
        Some(boot_event::Kind::FreeSpace(free)) => {
            Ok(free.ranges.iter().map(|range| range.start..range.end).collect())
        }
        Some(boot_event::Kind::Failed(failure)) => Err(boot_error(&failure)),
        _ => bail!("the guest's init sent an unknown event"),
    }
}

/// Asks the guest for an archive of its root filesystem, and returns the connection on which that arrives.
pub async fn pack_root(vmm: &Vmm) -> Result<UnixStream> {
    let mut init = connect(vmm, VsockPort::Init).await.context("reach the guest's init")?;
    frame::write(&mut init, &Control { command: Some(Command::PackRoot(true)) }).await?;
    Ok(init)
}

async fn await_ready(init: &mut UnixStream) -> Result<Ready> {
    match frame::read::<BootEvent>(init, MAX_READY_BYTES).await.context("read from the guest's init")?.kind {
        Some(boot_event::Kind::Ready(ready)) => Ok(ready),
        Some(boot_event::Kind::Failed(failure)) => Err(boot_error(&failure)),
        _ => bail!("the guest's init sent an unknown event"),
    }
}
