//! The threads that serve callers, each with a runtime and upstream connections of its own.
//!
//! A request passes between its caller's task and its upstream's several times. In a shared runtime
//! those tasks move from thread to thread, and each such step costs a wake-up of another core.

use std::cell::Cell;
use std::future::pending;
use std::io;
use std::sync::Arc;

use tokio::runtime::{Builder, Handle};

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

/// With no threads of its own, all work stays in the runtime that starts the proxy.
#[derive(Debug, Default)]
pub(crate) struct Workers(Vec<Worker>);

#[derive(Debug)]
struct Worker {
    runtime: Handle,
    /// Each of its connections holds a clone.
    connections: Arc<()>,
}

impl Workers {
    /// The threads last as long as the process, because a store's connection may be tied to one.
    pub(crate) fn start(threads: usize) -> io::Result<Self> {
        let start = |number| {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let worker = Worker {
                runtime: runtime.handle().clone(),
                connections: Arc::default(),
            };
            let thread = std::thread::Builder::new().name(format!("proxy {number}"));
            thread.spawn(move || {
                CURRENT.set(number);
                runtime.block_on(pending::<()>());
            })?;
            Ok(worker)
        };
        match threads {
            1 => Ok(Self::default()),
            _ => (0..threads).map(start).collect::<Result<_, _>>().map(Self),
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.0.len().max(1)
    }

    /// The number of the worker that is running, from 0.
    pub(crate) fn current(&self) -> usize {
        CURRENT.get().min(self.count() - 1)
    }

    /// Serves a connection on the worker that has the fewest. The first wins a tie, so that callers
    /// who come one at a time share its upstream connections.
    pub(crate) fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        let load = |worker: &&Worker| Arc::strong_count(&worker.connections);
        let Some(worker) = self.0.iter().min_by_key(load) else {
            return drop(tokio::spawn(connection));
        };
        // Boxed, or the task would have room for it twice.
        let (connection, counted) = (Box::pin(connection), worker.connections.clone());
        worker.runtime.spawn(async move {
            connection.await;
            drop(counted);
        });
    }

    /// The tasks of the workers and of the current runtime.
    pub(crate) fn tasks(&self) -> usize {
        let current = Handle::current();
        let runtimes = self.0.iter().map(|worker| &worker.runtime);
        (runtimes.chain([&current]))
            .map(|runtime| runtime.metrics().num_alive_tasks())
            .sum()
    }
}
