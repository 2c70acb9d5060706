//! An open connection to an endpoint. Dropping it closes the socket, whatever the peer does.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Poll, ready};

use hyper::client::conn::{http1, http2};
use hyper::rt::Executor;
use hyper_util::rt::TokioIo;
use tokio::task::AbortHandle;
use tokio_util::sync::{CancellationToken, DropGuard};
use tower_ballast::http::Body;
use tower_ballast::idempotency::Lease;

use crate::wire::{KeyLeases, Stream};
use crate::{limits, lock};

pub(super) enum Connection {
    Http1(Http1),
    /// Each clone but the pool's is one request's.
    Http2(Arc<Http2>),
}

pub(super) struct Http1 {
    pub(super) sender: http1::SendRequest<Body>,
    pub(super) key_leases: KeyLeases,
    task: Option<AbortHandle>,
}

impl Http1 {
    pub(super) async fn handshake(
        stream: Box<dyn Stream>,
        key_leases: KeyLeases,
    ) -> hyper::Result<Self> {
        let (sender, connection) = http1::Builder::new()
            .max_headers(limits::MAX_HEADER_LINES)
            .max_buf_size(limits::MAX_HEAD_BYTES as usize)
            .handshake(TokioIo::new(stream))
            .await?;
        let task = Some(tokio::spawn(connection.with_upgrades()).abort_handle());
        Ok(Http1 {
            sender,
            key_leases,
            task,
        })
    }

    /// Lets the task finish handing the socket to whoever holds the 101 response.
    pub(super) fn leave_to_upgrade(mut self) {
        self.task = None;
    }
}

impl Drop for Http1 {
    fn drop(&mut self) {
        if let Some(task) = &self.task {
            task.abort();
        }
    }
}

type Dispatcher = http2::Connection<TokioIo<Box<dyn Stream>>, Body, Tasks>;

pub(super) struct Http2 {
    pub(super) sender: http2::SendRequest<Body>,
    /// Shared with its task, because only it knows the server's limit on streams.
    dispatcher: Arc<Mutex<Option<Dispatcher>>>,
    reads: Arc<AtomicU64>,
    pub(super) key_leases: KeyLeases,
    /// A lapsed lease stops every stream, so calls with no key have connections of their own.
    is_for_keys: bool,
    _tasks: DropGuard,
}

impl Http2 {
    pub(super) async fn handshake(
        stream: Box<dyn Stream>,
        reads: Arc<AtomicU64>,
        key_leases: KeyLeases,
    ) -> hyper::Result<Arc<Self>> {
        let tasks = Tasks(CancellationToken::new());
        let guard = tasks.0.clone().drop_guard();
        let (sender, dispatcher) = http2::Builder::new(tasks.clone())
            .max_header_list_size(limits::MAX_HEAD_BYTES)
            .initial_stream_window_size(limits::STREAM_WINDOW)
            .initial_connection_window_size(limits::CONNECTION_WINDOW)
            .max_send_buf_size(limits::SEND_BUFFER)
            .handshake(TokioIo::new(stream))
            .await?;
        let dispatcher = Arc::new(Mutex::new(Some(dispatcher)));
        let polled = dispatcher.clone();
        tasks.execute(poll_fn(move |cx| {
            let mut slot = lock(&polled);
            if let Some(dispatcher) = &mut *slot {
                // Each request learns of an error by itself.
                let _ = ready!(Pin::new(dispatcher).poll(cx));
            }
            *slot = None;
            Poll::Ready(())
        }));
        Ok(Arc::new(Http2 {
            sender,
            dispatcher,
            reads,
            key_leases,
            is_for_keys: Lease::current().is_some(),
            _tasks: guard,
        }))
    }

    /// Whether the call in hand may use it.
    pub(super) fn suits_current_call(&self) -> bool {
        match Lease::current() {
            Some(_) => self.is_for_keys && !self.key_leases.has_lapsed(),
            None => !self.is_for_keys,
        }
    }

    /// How many requests it may carry at once.
    pub(super) fn capacity(&self) -> usize {
        let allowed = lock(&self.dispatcher)
            .as_ref()
            .map(Dispatcher::current_max_send_streams);
        allowed.unwrap_or(0).min(limits::MAX_STREAMS as usize)
    }

    /// A number that changes whenever the server sends anything.
    pub(super) fn reads(&self) -> u64 {
        self.reads.load(Ordering::Relaxed)
    }
}

/// The tasks of one HTTP/2 connection, which end together.
#[derive(Clone)]
struct Tasks(CancellationToken);

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for Tasks {
    fn execute(&self, work: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(work));
    }
}
