//! The queue in which suspended system calls wait for `setid`, `delegation` or `sync`.

use std::cell::RefCell;
use std::collections::VecDeque;

use tokio::sync::Notify;

use crate::sys::Answer;

/// The most requests that may wait. Each thread of the Run can have one.
const MAX_QUEUED: usize = 4096;

pub struct RequestQueue<R> {
    requests: RefCell<VecDeque<R>>,
    has_requests: Notify,
}

impl<R> RequestQueue<R> {
    pub fn new() -> Self {
        Self { requests: RefCell::default(), has_requests: Notify::new() }
    }

    /// Queues a request. If the queue is full, this returns the request's answer instead.
    pub fn push(&self, request: R) -> Option<Answer> {
        let mut requests = self.requests.borrow_mut();
        if requests.len() >= MAX_QUEUED {
            return Some(Answer::Fail(libc::ENOMEM));
        }
        requests.push_back(request);
        self.has_requests.notify_one();
        None
    }

    /// Waits for the oldest request. The agent's other tasks run first, so a long queue cannot starve them.
    pub async fn pop(&self) -> R {
        tokio::task::yield_now().await;
        loop {
            let Some(request) = self.requests.borrow_mut().pop_front() else {
                self.has_requests.notified().await;
                continue;
            };
            return request;
        }
    }

    pub fn take_all(&self) -> VecDeque<R> {
        self.requests.take()
    }
}
