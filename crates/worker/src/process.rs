//! The daemon's side of a worker: it starts the process, watches it, and reads its answer.
//!
//! A worker handles hostile input, so it is not trusted. Its answer is bounded, and it is dead before the
//! caller sees that answer.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow};
use rustix::net::sockopt::set_socket_send_buffer_size_force;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::{COMMAND, Failure};
use sandboxd_model::{Result, lock};
use sandboxd_parsers::image::compression::BUFFER_BYTES;
use sandboxd_parsers::image::{bad_image, read_error};
use sandboxd_proto::fd_passing;

const CHECK_INTERVAL: Duration = Duration::from_millis(25);
/// The largest answer is the index of an archive.
const MAX_ANSWER_BYTES: u64 = 16 << 20;
/// How much bulk data may be on its way, so that neither side has to wait for the other after each write.
const SOCKET_BUFFER_BYTES: usize = 1 << 20;

/// A callback that is polled while a worker runs. If it fails, the worker is killed, and its job fails with
/// that error. This is how a caller cancels a job, or stops it when the disk is nearly full.
pub type Check<'a> = &'a (dyn Fn() -> Result<()> + Sync);

/// A worker's process, which is killed when this value is dropped.
struct Worker {
    child: Mutex<Child>,
    control: UnixStream,
    data: UnixStream,
}

/// Runs `job` in a new worker, and returns its answer.
///
/// Each of `folders` must be the root of a detached mount. `transfer` sends or receives the job's bulk data.
pub fn run<A: DeserializeOwned>(
    job: &str,
    request: &impl Serialize,
    folders: &[BorrowedFd],
    check: Check,
    transfer: impl FnOnce(&UnixStream) -> Result<()>,
) -> Result<A> {
    check()?;
    let worker = &Worker::start(job, request, folders).context("start a worker")?;
    thread::scope(|scope| {
        let (running, finished) = mpsc::channel::<()>();
        let watch = move || {
            while finished.recv_timeout(CHECK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                check().inspect_err(|_| worker.kill())?;
            }
            Ok(())
        };
        let watchdog = thread::Builder::new().spawn_scoped(scope, watch).context("watch a worker")?;
        let answer = transfer(&worker.data).and_then(|()| worker.read_answer());
        drop(running);
        let checked: Result<()> = watchdog.join().map_err(|_| anyhow!("a thread panicked"))?;
        checked.and(answer)
    })
}

/// Sends `source` to a worker, until it ends or the worker stops reading. The latter is no error here,
/// because the worker's answer says why it stopped.
pub fn send(mut source: impl Read, mut data: &UnixStream) -> Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    let outcome = loop {
        match source.read(&mut buffer) {
            Ok(count) if count > 0 && data.write_all(&buffer[..count]).is_ok() => {}
            outcome => break outcome,
        }
    };
    let _ = data.shutdown(Shutdown::Write);
    outcome.map(drop).map_err(read_error)
}

impl Worker {
    fn start(job: &str, request: &impl Serialize, folders: &[BorrowedFd]) -> io::Result<Self> {
        let ((control, its_control), (data, its_data)) = (UnixStream::pair()?, UnixStream::pair()?);
        for socket in [&data, &its_data] {
            set_socket_send_buffer_size_force(socket, SOCKET_BUFFER_BYTES)?;
        }
        // The worker's output goes to a pipe that nobody reads. It must not get the host's /dev/null, because
        // its capabilities let it change the owner and the mode of any file that it has open.
        let (_, nowhere) = io::pipe()?;
        let child = Command::new("/proc/self/exe")
            .arg0("sandboxd")
            .args([COMMAND, job])
            .env_clear()
            .stdin(OwnedFd::from(its_control))
            .stdout(nowhere.try_clone()?)
            .stderr(nowhere)
            .spawn()?;
        let mut worker = Self { child: Mutex::new(child), control, data };
        fd_passing::send(&worker.control, &[&[its_data.as_fd()], folders].concat())?;
        worker.control.write_all(&serde_json::to_vec(request)?)?;
        worker.control.shutdown(Shutdown::Write)?;
        Ok(worker)
    }

    fn read_answer<A: DeserializeOwned>(&self) -> Result<A> {
        let mut answer = Vec::new();
        // If reading fails, then the answer is incomplete, and so does not parse.
        let _ = (&self.control).take(MAX_ANSWER_BYTES).read_to_end(&mut answer);
        match serde_json::from_slice::<Result<A, Failure>>(&answer) {
            Ok(answer) => Ok(answer?),
            Err(_) => {
                Err(bad_image("the process that reads its files crashed, was killed or ran out of memory"))
            }
        }
    }

    fn kill(&self) {
        let mut child = lock(&self.child);
        let _ = child.kill().and_then(|()| child.wait());
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}
