//! The helper's end of the control socket, through which it asks the daemon for connections and credentials.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net as blocking;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::protocol::{Failure, Job, Order, Question, to_line};
use sandboxd_model::lock;
use sandboxd_proto::fd_passing;

type Reply = Result<(Value, Option<OwnedFd>), Failure>;

pub struct Daemon {
    questions: mpsc::UnboundedSender<String>,
    next_number: AtomicU64,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Reply>>>,
    /// Canceled when the daemon tells the helper to stop.
    pub stopping: CancellationToken,
}

/// Wraps a socket from the daemon, which has made it non-blocking.
pub fn to_async(socket: OwnedFd) -> io::Result<UnixStream> {
    UnixStream::from_std(socket.into())
}

impl Daemon {
    /// Reads the helper's job. From then on, the process exits as soon as the daemon closes `control`.
    pub async fn connect(
        control: UnixStream,
        descriptors: blocking::UnixStream,
    ) -> anyhow::Result<(Arc<Self>, Job)> {
        let (orders, mut writer) = control.into_split();
        let mut orders = BufReader::new(orders).lines();
        let Order::Start(job) = next_order(&mut orders).await? else { bail!("the daemon sent no job") };
        let (questions, mut unsent) = mpsc::unbounded_channel();
        let daemon = Arc::new(Self {
            questions,
            next_number: AtomicU64::new(0),
            waiting: Mutex::default(),
            stopping: CancellationToken::new(),
        });
        tokio::spawn(async move {
            while let Some(line) = unsent.recv().await
                && writer.write_all(line.as_bytes()).await.is_ok()
            {}
        });
        let reader = daemon.clone();
        tokio::spawn(async move {
            let _ = reader.read_orders(orders, &descriptors).await;
            std::process::exit(1);
        });
        Ok((daemon, *job))
    }

    pub async fn ask<T: DeserializeOwned>(&self, question: Question) -> Result<T, Failure> {
        serde_json::from_value(self.send(question).await?.0).map_err(|_| bad_reply())
    }

    pub async fn open_connection(&self, host: &str, port: u16, has_tls: bool) -> Result<UnixStream, Failure> {
        let (_, socket) = self.send(Question::Connect { host: host.into(), port, has_tls }).await?;
        socket.and_then(|socket| to_async(socket).ok()).ok_or_else(bad_reply)
    }

    async fn send(&self, question: Question) -> Reply {
        let (number, (sender, reply)) =
            (self.next_number.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        lock(&self.waiting).insert(number, sender);
        self.questions.send(to_line(&(number, question))).map_err(|_| bad_reply())?;
        reply.await.map_err(|_| bad_reply())?
    }

    async fn read_orders(
        &self,
        mut orders: Lines<BufReader<OwnedReadHalf>>,
        descriptors: &blocking::UnixStream,
    ) -> anyhow::Result<()> {
        loop {
            let Order::Reply { number, reply, has_socket } = next_order(&mut orders).await? else {
                self.stopping.cancel();
                continue;
            };
            // This does not block, because the daemon passes the socket before it writes the reply.
            let socket = has_socket.then(|| fd_passing::receive(descriptors)).transpose()?;
            if let Some(waiter) = lock(&self.waiting).remove(&number) {
                let _ = waiter.send(reply.map(|value| (value, socket.map(|([socket], _)| socket))));
            }
        }
    }
}

async fn next_order(orders: &mut Lines<BufReader<OwnedReadHalf>>) -> anyhow::Result<Order> {
    Ok(serde_json::from_str(&orders.next_line().await?.context("the daemon has closed the socket")?)?)
}

fn bad_reply() -> Failure {
    Failure::NotRun("the daemon did not answer its helper".into())
}
