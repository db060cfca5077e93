//! The task that supervises one call from its fork to its end. `calls::start` spawns [`run`] for each call.
//!
//! The task starts the process through `process::Spawner`, copies its output into the call's buffers, and
//! waits for an exit, a timeout or a cancel. It then kills the process tree if necessary, and records the
//! result.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::fs::Mode;
use rustix::pipe::{PipeFlags, pipe_with};
use sandboxd_proto::agent::{Ended, Start};
use sandboxd_proto::v1::{Ending, StartFailure};
use tokio::io::Interest;
use tokio::sync::Mutex;
use tokio::task::{JoinHandle, spawn_local, yield_now};
use tokio::time::{Instant, sleep, timeout};

use super::Calls;
use super::call::{Call, Running};
use super::causes::{Finished, Watch};
use super::channel::{Channel, TRANSFER_BYTES, back_off};
use super::command::{Command, NotStarted};
use super::pipe_workers::{self, Job};
use crate::process::{CallCgroup, Child, Stdio, pipe_locks};
use crate::sys::{self, Reaped};

/// How long killed processes may take to disappear.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// The time between SIGTERM and SIGKILL in [`kill_background_processes`]. It is also the longest grace period
/// that any call gets once the Run has expired or all calls are canceled.
const SHORT_GRACE: Duration = Duration::from_secs(1);
/// How long the last output of a call may take to read. Only a process that keeps locking a pipe can use this
/// up, and the output is then reported as truncated.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// The most that a pipe can hold (the default `fs.pipe-max-size`). Background processes may refill a pipe
/// forever, so the final drain stops after this many bytes.
const MAX_PIPE_BYTES: usize = 1 << 20;
/// How often [`wait_for_closed_output`] polls the output's channels.
const CLOSED_OUTPUT_INTERVAL: Duration = Duration::from_millis(250);

/// The reason why the agent stops a call before it exits by itself.
#[derive(Clone, Copy, PartialEq)]
enum Interruption {
    Canceled,
    TimedOut,
    RunExpired,
}

/// The agent's ends of a call's stdio.
#[derive(Default)]
struct Channels {
    stdin: Option<Channel>,
    /// The channel for stdout, followed by the one for stderr unless stderr is merged into stdout. A call
    /// with a terminal has only the terminal here.
    outputs: Vec<Rc<OutputChannel>>,
    /// The tasks that run [`copy_output`].
    copiers: Vec<JoinHandle<()>>,
}

struct OutputChannel {
    channel: Channel,
    /// This is held from the start of a read until its bytes are stored, so that they are stored in order.
    reading: Mutex<()>,
}

impl OutputChannel {
    fn new(channel: Channel) -> Rc<Self> {
        Rc::new(Self { channel, reading: Mutex::new(()) })
    }
}

/// Runs a call in a cgroup of its own, and records how it ended.
pub async fn run(calls: Rc<Calls>, call: Rc<Call>, start: Start) {
    let start_time = Instant::now();
    let outcome = match calls.agent.acquire_cgroup(&call.id) {
        Ok(cgroup) => {
            let outcome = execute(&calls, &call, start, &cgroup).await;
            calls.agent.spawner.cgroups.release(cgroup);
            outcome
        }
        Err(error) => Err(error.into()),
    };
    let ended = outcome.unwrap_or_else(|NotStarted { reason, message, mut causes }| {
        causes.process_cap =
            reason == StartFailure::NoResources && calls.agent.spawner.cgroups.is_at_process_cap();
        Ended {
            ending: Ending::FailedToStart.into(),
            start_failure: reason.into(),
            start_error: message.chars().take(500).collect(),
            causes: Some(*causes),
            ..Ended::default()
        }
    });
    let [stdout_bytes, stderr_bytes] = call.output.totals();
    let wall_micros = start_time.elapsed().as_micros() as u64;
    let truncated = ended.truncated || call.output.is_truncated();
    calls.finish(call, Ended { wall_micros, stdout_bytes, stderr_bytes, truncated, ..ended });
}

/// Starts the call's process, and waits until it has exited or been killed.
async fn execute(
    calls: &Rc<Calls>,
    call: &Rc<Call>,
    start: Start,
    cgroup: &CallCgroup,
) -> Result<Ended, NotStarted> {
    if calls.agent.has_expired() {
        return Ok(Ended { ending: Ending::TimedOut.into(), run_expired: true, ..Ended::default() });
    }
    let (cpu_before, oom_kills_before) = (cgroup.cpu_micros(), cgroup.oom_kills());
    let command = Command::resolve(calls, &start)?;
    let mut watch = Watch::start(&calls.agent.spawner.cgroups, calls.disk.as_fd(), &calls.disk_was_full);
    let (mut child, mut channels) = spawn(calls, &command, &start, cgroup)?;
    let grace = Duration::from_millis(start.kill_grace_millis);

    // The timeout also runs while the child is starting, because other processes in the Run can stall the
    // child before its `execve`.
    let mut next_interruption = pin!(wait_for_interruption(calls, call, start.timeout_millis));
    let mut interruption = tokio::select! {
        biased;
        started = child.started() => match started.and_then(|master| Ok(start_io(calls, call, &child, master, &mut channels)?)) {
            Ok(()) => None,
            Err(error) => {
                // A child that reported the error is already exiting. The kill is for an error on the agent's
                // side, as in `start_io`.
                let _ = sys::kill(child.pid, libc::SIGKILL);
                let _ = child.exit.await;
                return Err(command.explain_start_error(calls, &start, error));
            }
        },
        cause = &mut next_interruption => Some(cause),
    };
    let mut exit = None;
    if interruption.is_none() {
        tokio::select! {
            biased;
            reaped = &mut child.exit => exit = reaped.ok(),
            cause = &mut next_interruption => interruption = Some(cause),
            never = watch.sample_disk() => match never {},
            never = pipe_locks::unblock_exit(child.pid) => match never {},
        }
    }
    let has_exited = interruption.is_none();
    if has_exited && start.wait_for_output && !start.kill_background {
        call.awaits_output.set(true);
        tokio::select! {
            biased;
            () = wait_for_closed_output(&mut channels) => {}
            () = call.canceled_or_terminated() => {}
            cause = next_interruption => interruption = Some(cause),
            never = watch.sample_disk() => match never {},
        }
    }

    let mut kill = interruption.is_some() || (start.kill_background && !cgroup.is_empty());
    if kill {
        kill_tree(calls, cgroup, grace).await;
    }
    if !has_exited {
        // The wait is bounded, because a tracer in another call can keep the agent from reaping the process.
        // The process is dead in any case.
        exit = timeout(Duration::from_secs(1), child.exit).await.ok().and_then(Result::ok);
    }
    let drains =
        channels.outputs.iter().enumerate().map(|(stream, output)| drain(calls, call, stream, output));
    let truncated = timeout(DRAIN_TIMEOUT, join_all(drains)).await.is_err();
    // A cancel that arrived after the exit comes too late for the result, but not for background processes.
    if call.is_canceled() && !cgroup.is_empty() {
        kill = true;
        kill_tree(calls, cgroup, SHORT_GRACE).await;
    }

    let oom_kills = cgroup.oom_kills().saturating_sub(oom_kills_before);
    // The kernel's count includes writes to mounts, so it is ignored if the Run has a writable mount.
    let written_bytes =
        exit.as_ref().filter(|_| !calls.has_writable_mount).map_or(0, |exit| exit.written_bytes);
    let ended = classify(interruption, exit, oom_kills > 0);
    let causes = watch.finish(&Finished {
        argv: &start.argv,
        ended: &ended,
        output: &call.output,
        scripts: command.scripts(),
        oom_kills,
        written_bytes,
    });
    if ended.ending() == Ending::Exited {
        command.save_session(calls);
    }
    Ok(Ended {
        cpu_micros: cgroup.cpu_micros().saturating_sub(cpu_before),
        background_processes: if cgroup.is_empty() { 0 } else { cgroup.processes().len() as u32 },
        killed_cgroup: kill.then_some(cgroup.number),
        causes: Some(causes),
        truncated,
        ..ended
    })
}

/// Determines how a call ended. An interruption takes precedence over the exit status.
fn classify(interruption: Option<Interruption>, exit: Option<Reaped>, saw_oom_kill: bool) -> Ended {
    let status = exit.as_ref().map(|exit| ExitStatus::from_raw(exit.status));
    let ending = match (interruption, status) {
        (Some(Interruption::Canceled), _) => Ending::Canceled,
        (Some(_), _) => Ending::TimedOut,
        (None, Some(status)) if saw_oom_kill && !status.success() => Ending::OutOfMemory,
        (None, Some(status)) if status.code().is_some() => Ending::Exited,
        (None, _) => Ending::Signaled,
    };
    Ended {
        ending: ending.into(),
        exit_code: status.and_then(|status| status.code()).filter(|_| ending == Ending::Exited),
        signal: status.and_then(|status| status.signal()),
        max_rss_bytes: exit.map_or(0, |exit| exit.max_rss_bytes),
        run_expired: interruption == Some(Interruption::RunExpired),
        ..Ended::default()
    }
}

/// Completes when the call is canceled, its timeout passes, or the Run expires.
async fn wait_for_interruption(calls: &Calls, call: &Call, timeout_millis: Option<u64>) -> Interruption {
    tokio::select! {
        biased;
        () = call.canceled() => Interruption::Canceled,
        () = sleep(timeout_millis.map_or(Duration::MAX, Duration::from_millis)) => Interruption::TimedOut,
        () = calls.agent.expired() => Interruption::RunExpired,
    }
}

/// Completes when no process has the call's output open any more. The copying tasks show that at once, unless
/// they are waiting for a slow reader, so the channels are polled too.
async fn wait_for_closed_output(Channels { outputs, copiers, .. }: &mut Channels) {
    let poll = async {
        while !outputs.iter().all(|output| output.channel.is_closed()) {
            sleep(CLOSED_OUTPUT_INTERVAL).await;
        }
    };
    tokio::select! {
        _ = join_all(copiers.iter_mut()) => {}
        () = poll => {}
    }
}

/// Kills the background processes of a call that has ended. The agent must offer this, because a caller
/// cannot run `kill` once the Run's process cap is full.
pub async fn kill_background_processes(calls: &Calls, call_id: &str) {
    if let Some(cgroup) = calls.agent.spawner.cgroups.take_lingering(call_id) {
        kill_tree(calls, &cgroup, SHORT_GRACE).await;
        calls.agent.spawner.cgroups.release(cgroup);
    }
}

/// Cancels every running call, and kills the background processes of ended calls. The daemon asks for this
/// when the CPU budget is spent. All get only [`SHORT_GRACE`], because a caller could choose a grace period
/// that is long enough for the command to finish its work.
pub async fn cancel_all(calls: &Calls) {
    calls.by_id.borrow().values().filter(|call| !call.has_ended()).for_each(|call| call.cancel());
    sleep(SHORT_GRACE).await;
    calls.end_grace_periods.notify_waiters();
    let call_ids = calls.agent.spawner.cgroups.call_ids_with_background_processes();
    join_all(call_ids.iter().map(|call_id| kill_background_processes(calls, call_id))).await;
}

/// Sends SIGTERM to every process in the cgroup, and SIGKILL after at most `grace`. If `grace` is zero, it
/// sends only SIGKILL. Returns only once the cgroup is empty, and exits the agent if SIGKILL does not empty
/// it.
async fn kill_tree(calls: &Calls, cgroup: &CallCgroup, grace: Duration) {
    cgroup.retire();
    if !grace.is_zero() {
        for pid in cgroup.processes() {
            // A stopped process needs SIGCONT before it can act on SIGTERM.
            let _ = sys::kill(pid, libc::SIGTERM).and_then(|()| sys::kill(pid, libc::SIGCONT));
        }
        tokio::select! {
            () = wait_until_empty(cgroup, || ()) => return,
            () = sleep(grace) => {}
            () = calls.end_grace_periods.notified() => {}
            () = async { calls.agent.expired().await; sleep(SHORT_GRACE).await } => {}
        }
    }
    // The kill is repeated on every poll, because before Linux 6.14 it can miss a child that is being forked.
    let killed = tokio::select! {
        biased;
        killed = timeout(KILL_TIMEOUT, wait_until_empty(cgroup, || drop(cgroup.kill()))) => killed,
        // SIGKILL does not end the wait for a pipe's lock, which a process of another call may hold.
        never = pipe_locks::keep_releasing() => match never {},
    };
    if killed.is_err() {
        // Any result for this call would wrongly imply that its processes are gone. Exiting ends the whole
        // Run, and the daemon reports that instead.
        eprintln!("the processes of a call outlived SIGKILL by {KILL_TIMEOUT:?}");
        // `server::run` explains why the agent kills the Run's processes itself.
        let _ = sys::kill(-1, libc::SIGKILL);
        std::process::exit(1);
    }
}

/// Waits until the cgroup is empty, and calls `on_each_poll` while it is not. It polls because the kernel
/// sends its own notification at most every 10 ms.
async fn wait_until_empty(cgroup: &CallCgroup, on_each_poll: impl Fn()) {
    let mut pause = Duration::from_millis(1);
    while !cgroup.is_empty() {
        on_each_poll();
        sleep(pause).await;
        pause = (pause * 5 / 4).min(Duration::from_millis(20));
    }
}

/// Creates the call's pipes, unless it has a terminal, and forks its process.
fn spawn(
    calls: &Calls,
    command: &Command,
    start: &Start,
    cgroup: &CallCgroup,
) -> io::Result<(Child, Channels)> {
    let spawn = |stdio| calls.agent.spawner.spawn(&command.program(stdio)?, cgroup);
    if let Some(size) = start.terminal {
        return Ok((spawn(Stdio::Terminal(size))?, Channels::default()));
    }
    let mut channels = Channels::default();
    let stdin = if start.open_stdin || !start.stdin.is_empty() {
        let (theirs, ours) = pipe()?;
        channels.stdin = Some(Channel::pipe(ours)?);
        theirs
    } else {
        File::open("/dev/null")?.into()
    };
    let mut output = || -> io::Result<OwnedFd> {
        let (ours, theirs) = pipe()?;
        channels.outputs.push(OutputChannel::new(Channel::pipe(ours)?));
        Ok(theirs)
    };
    let stdout = output()?;
    let stderr = (!start.merge_stderr).then(output).transpose()?;
    let stdio = [stdin.as_fd(), stdout.as_fd(), stderr.as_ref().unwrap_or(&stdout).as_fd()];
    let child = spawn(Stdio::Descriptors(stdio))?;
    // The Run can reach the pipes from now on, so one of them may be locked already.
    [stdin, stdout].into_iter().chain(stderr).for_each(|fd| pipe_workers::submit(Job::Close(fd)));
    Ok((child, channels))
}

fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
    // Opening /dev/stdout reopens the pipe, so the pipe's mode must allow the call's user to do that.
    rustix::fs::fchmod(&read, Mode::from_raw_mode(0o666))?;
    Ok((read, write))
}

/// Starts copying the output of a child whose `execve` has succeeded, and marks the call as running.
fn start_io(
    calls: &Rc<Calls>,
    call: &Rc<Call>,
    child: &Child,
    terminal: Option<OwnedFd>,
    channels: &mut Channels,
) -> io::Result<()> {
    let terminal = terminal.map(Channel::terminal).transpose()?;
    channels.outputs.extend(terminal.clone().map(OutputChannel::new));
    for (stream, output) in channels.outputs.iter().enumerate() {
        channels.copiers.push(spawn_local(copy_output(calls.clone(), call.clone(), stream, output.clone())));
    }
    call.set_running(Running { process_group: child.pid, stdin: channels.stdin.take(), terminal });
    Ok(())
}

/// Copies one output stream into the call's buffer. Once the call has ended, it reads and discards until the
/// last writer has closed the stream, so that a background process neither dies of SIGPIPE nor blocks on a
/// full pipe.
async fn copy_output(calls: Rc<Calls>, call: Rc<Call>, stream: usize, output: Rc<OutputChannel>) {
    loop {
        call.wait_until(|| (call.has_ended() || call.output.has_room(stream)).then_some(())).await;
        let Ok(()) = output.channel.ready(Interest::READABLE).await else { return };
        if output.channel.is_at_end() {
            return;
        }
        let reading = output.reading.lock().await;
        let count = read_once(&calls, &call, stream, &output.channel).await;
        drop(reading);
        match count {
            Some(0) => return,
            Some(_) => yield_now().await,
            None => back_off().await,
        }
    }
}

/// Reads the output that was written before the call ended, ignoring backpressure from slow readers.
async fn drain(calls: &Calls, call: &Call, stream: usize, output: &OutputChannel) {
    let _reading = output.reading.lock().await;
    for _ in 0..MAX_PIPE_BYTES / TRANSFER_BYTES {
        // A short read has emptied the channel, so anything that follows is from a background process.
        if !output.channel.has_data()
            || read_once(calls, call, stream, &output.channel)
                .await
                .is_none_or(|count| count < TRANSFER_BYTES)
        {
            return;
        }
    }
}

/// Reads once into the call's output. Returns the number of bytes, which is 0 at end-of-file, or `None` if
/// there was nothing to read. Data that arrives after the call has ended is discarded.
async fn read_once(calls: &Calls, call: &Call, stream: usize, channel: &Channel) -> Option<usize> {
    // A terminal returns EIO where a pipe returns end-of-file.
    let data = channel.read().await?.unwrap_or_default();
    if !data.is_empty() && !call.has_ended() {
        calls.evict_output_over_budget();
        call.output.append(stream, &data);
    }
    Some(data.len())
}
