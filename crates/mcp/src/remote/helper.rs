//! Starts a helper process, and serves its control socket. This module answers the questions about
//! connections, and passes the others to the owner of the [`Helper`].
//!
//! A helper is not trusted, so its questions are limited in size and in number.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net as blocking;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::access::Access;
use sandboxd_mcp_remote::COMMAND;
use sandboxd_mcp_remote::protocol::{Failure, Job, Order, Question, to_line};
use sandboxd_model::{Host, Result, clip};
use sandboxd_proto::fd_passing;

const START_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_QUESTION_BYTES: u64 = 128 << 10;
/// The daemon reads no more questions while this many have a reply that is not yet written.
const MAX_OPEN_QUESTIONS: usize = 64;
const WAITER_STACK_BYTES: usize = 256 << 10;

/// A helper process, which is killed when this value is dropped.
pub struct Helper {
    process: Process,
    orders: mpsc::UnboundedSender<Unsent>,
}

/// The questions that the helper's owner must answer.
pub type Questions = mpsc::UnboundedReceiver<(Question, Replier)>;

/// The means to reply to one question.
pub struct Replier {
    number: u64,
    orders: mpsc::UnboundedSender<Unsent>,
    permit: OwnedSemaphorePermit,
}

/// An order, the socket to pass with it, and the permit of the question that it replies to.
type Unsent = (Order, Option<UnixStream>, Option<OwnedSemaphorePermit>);

struct Process {
    pidfd: OwnedFd,
    exited: CancellationToken,
}

impl Helper {
    /// Starts a helper, and returns it with its questions and its data socket once it is confined.
    pub async fn start(access: &Arc<Access>, job: Job) -> Result<(Self, Questions, UnixStream)> {
        let started = timeout(START_TIMEOUT, Self::start_process(access, job)).await;
        let started = started.unwrap_or_else(|_| Err(anyhow!("it did not answer")));
        Ok(started.context("start the process that talks to a remote server")?)
    }

    async fn start_process(access: &Arc<Access>, job: Job) -> anyhow::Result<(Self, Questions, UnixStream)> {
        let ((control, its_control), (data, its_data)) = (UnixStream::pair()?, UnixStream::pair()?);
        let (descriptors, stdin) = blocking::UnixStream::pair()?;
        descriptors.set_nonblocking(true)?;
        fd_passing::send(&descriptors, &[its_control.as_fd(), its_data.as_fd()])?;
        drop((its_control, its_data));
        let process = Process::spawn(stdin.into(), access.clone()).await?;
        let (reader, writer) = control.into_split();
        let mut reader = BufReader::new(reader);
        read_line::<Result<(), String>>(&mut reader).await?.map_err(|why| anyhow!(clip(&why, 300)))?;

        let ((orders, unsent), (forwarded, questions)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let server_only = matches!(job, Job::Relay { .. });
        let control = Control { access: access.clone(), server_only, exited: process.exited.clone() };
        let (helper, replies) = (Self { process, orders: orders.clone() }, orders);
        helper.order(Order::Start(job.into()));
        tokio::spawn(control.exited.clone().run_until_cancelled_owned(async move {
            // Either half ends only if the helper has died or has broken the protocol. Closing the socket
            // then makes it exit.
            tokio::select! {
                _ = write_orders(unsent, writer, descriptors) => {}
                _ = control.read_questions(reader, replies, forwarded) => {}
            }
        }));
        Ok((helper, questions, data))
    }

    pub fn order(&self, order: Order) {
        let _ = self.orders.send((order, None, None));
    }

    pub async fn exited(&self) {
        self.process.exited.cancelled().await;
    }

    /// Kills the helper, and waits until it is gone.
    pub async fn kill(&self) {
        self.process.kill();
        self.exited().await;
    }
}

impl Replier {
    pub fn send(self, reply: Result<impl Serialize, Failure>) {
        self.send_with(reply.map(|value| serde_json::to_value(value).unwrap_or_default()), None);
    }

    fn send_with(self, reply: Result<Value, Failure>, socket: Option<UnixStream>) {
        let order = Order::Reply { number: self.number, reply, has_socket: socket.is_some() };
        let _ = self.orders.send((order, socket, Some(self.permit)));
    }
}

impl Process {
    /// The kernel kills a helper when the thread that started it ends, and a thread of the runtime may end at
    /// any time. So each helper has a thread of its own, which starts it and waits for it.
    async fn spawn(stdin: OwnedFd, access: Arc<Access>) -> anyhow::Result<Self> {
        let ((sender, started), exited) =
            (oneshot::channel::<anyhow::Result<Self>>(), CancellationToken::new());
        let memory = access.launch.spec.granted.caps.memory;
        let spawn_and_wait = move || {
            let _exit_guard = exited.clone().drop_guard();
            let spawned = Command::new("/proc/self/exe")
                .arg0("sandboxd")
                .args([COMMAND, &memory.to_string()])
                .env_clear()
                // A Ctrl-C that stops the daemon must not end a refresh halfway.
                .process_group(0)
                .stdin(stdin)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn();
            let mut child = match spawned {
                Ok(child) => child,
                Err(error) => return drop(sender.send(Err(error.into()))),
            };
            // The helper gets its job only after this, so it reads nothing from a server without its caps.
            let pidfd = access.group.add(child.id());
            let pidfd = pidfd.and_then(|()| Ok(pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?));
            drop(access);
            drop(sender.send(pidfd.inspect_err(|_| _ = child.kill()).map(|pidfd| Self { pidfd, exited })));
            let _ = child.wait();
        };
        std::thread::Builder::new()
            .name(COMMAND.into())
            .stack_size(WAITER_STACK_BYTES)
            .spawn(spawn_and_wait)?;
        started.await?
    }

    fn kill(&self) {
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// What is needed to answer a helper's questions about connections.
#[derive(Clone)]
struct Control {
    access: Arc<Access>,
    /// Whether the helper may connect to nothing but the server.
    server_only: bool,
    exited: CancellationToken,
}

impl Control {
    async fn read_questions(
        &self,
        mut reader: BufReader<OwnedReadHalf>,
        orders: mpsc::UnboundedSender<Unsent>,
        forwarded: mpsc::UnboundedSender<(Question, Replier)>,
    ) -> anyhow::Result<()> {
        let permits = Arc::new(Semaphore::new(MAX_OPEN_QUESTIONS));
        loop {
            let permit = permits.clone().acquire_owned().await?;
            let (number, question) = read_line(&mut reader).await?;
            let replier = Replier { number, orders: orders.clone(), permit };
            match question {
                Question::TrustedRoots => replier.send(Ok(self.access.trusted_roots().await)),
                Question::Connect { host, port, has_tls } => {
                    let connection = self.clone().connect(host, port, has_tls, replier);
                    tokio::spawn(self.exited.clone().run_until_cancelled_owned(connection));
                }
                question => _ = forwarded.send((question, replier)),
            }
        }
    }

    /// Makes one connection for the helper, and relays it until it ends.
    async fn connect(self, host: String, port: u16, has_tls: bool, replier: Replier) {
        let server = &self.access.server;
        let open = async {
            let host = Host::from_authority(&host);
            let host = host.filter(|host| !self.server_only || (*host == server.host && port == server.port));
            let host = host.ok_or_else(|| Failure::NotRun("the URL's host cannot be reached".into()))?;
            let sockets = UnixStream::pair().map_err(|error| Failure::NotRun(error.to_string()))?;
            Ok((self.access.connect(host, port, has_tls).await?, sockets))
        };
        match open.await {
            Ok((tunnel, (mut socket, its_socket))) => {
                replier.send_with(Ok(Value::Null), Some(its_socket));
                // The tunnel records a denial itself, and the session reports it from there.
                let _ = tunnel.relay(&mut socket).await;
            }
            Err(failure) => replier.send_with(Err(failure), None),
        }
    }
}

async fn write_orders(
    mut unsent: mpsc::UnboundedReceiver<Unsent>,
    mut writer: OwnedWriteHalf,
    descriptors: blocking::UnixStream,
) -> io::Result<()> {
    let readiness = UnixStream::from_std(descriptors.try_clone()?)?;
    while let Some((order, socket, _permit)) = unsent.recv().await {
        if let Some(socket) = socket {
            let send = || fd_passing::send(&descriptors, &[socket.as_fd()]);
            readiness.async_io(Interest::WRITABLE, send).await?;
        }
        writer.write_all(to_line(&order).as_bytes()).await?;
    }
    Ok(())
}

async fn read_line<T: DeserializeOwned>(reader: &mut BufReader<OwnedReadHalf>) -> anyhow::Result<T> {
    let mut line = Vec::new();
    reader.take(MAX_QUESTION_BYTES).read_until(b'\n', &mut line).await?;
    ensure!(!line.is_empty(), "it has exited");
    Ok(serde_json::from_slice(&line)?)
}
