//! Times a stack around a backend that does nothing.

use std::hint::black_box;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::runtime::{Builder, Runtime};
use tower::{Service, ServiceExt};

const TASKS: u64 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scenario {
    /// Calls from one task, on a runtime of one thread.
    OneTask,
    /// Calls from 64 tasks on two workers. The time is wall time for each call.
    Tasks,
}

impl Scenario {
    pub(crate) const ALL: [Self; 2] = [Self::OneTask, Self::Tasks];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::OneTask => "one task",
            Self::Tasks => "64 tasks",
        }
    }

    pub(crate) fn runtime(self) -> Runtime {
        let mut builder = match self {
            Self::OneTask => Builder::new_current_thread(),
            Self::Tasks => Builder::new_multi_thread(),
        };
        let runtime = builder.worker_threads(2).enable_time().build();
        runtime.expect("a runtime")
    }
}

/// One stack, with its type hidden outside the timed loop.
pub(crate) struct Row {
    pub(crate) name: &'static str,
    /// For each scenario, makes this many calls.
    drivers: [Box<dyn Fn(u64)>; 2],
}

impl Row {
    pub(crate) fn new<S: Stack>(name: &'static str, build: impl Fn(Backend) -> S) -> Self {
        let drivers = Scenario::ALL.map(|scenario| {
            // Not shared, so that one stack's timers and background tasks cannot touch another.
            let runtime = scenario.runtime();
            let stack = runtime.block_on(async { build(Backend) });
            let tasks = if scenario == Scenario::Tasks {
                TASKS
            } else {
                1
            };
            Box::new(move |calls: u64| {
                // Spawned even when alone: waking `block_on` itself goes through the timer driver.
                let each = calls / tasks;
                let spawn = |n| runtime.spawn(stack.clone().call_each(n * each..(n + 1) * each));
                for task in (0..tasks).map(spawn).collect::<Vec<_>>() {
                    runtime.block_on(task).expect("no task panics");
                }
            }) as Box<dyn Fn(u64)>
        });
        Self { name, drivers }
    }

    pub(crate) fn nanos_per_call(&self, scenario: Scenario, calls: u64) -> f64 {
        let start = Instant::now();
        self.drivers[scenario as usize](calls);
        start.elapsed().as_nanos() as f64 / calls as f64
    }
}

/// A stack that the harness can drive.
pub(crate) trait Stack: Clone + Send + 'static {
    fn call_each(self, requests: Range<u64>) -> impl Future<Output = ()> + Send;
}

impl<S> Stack for S
where
    S: Service<u64, Response = u64, Future: Send, Error: Send> + Clone + Send + 'static,
{
    async fn call_each(mut self, requests: Range<u64>) {
        for request in requests {
            assert!(self.ready().await.is_ok());
            let answer = self.call(black_box(request)).await;
            assert!(answer.is_ok_and(|answer| answer == request));
        }
    }
}

/// Answers each request with itself, after being pending once.
#[derive(Clone)]
pub(crate) struct Backend;

impl Backend {
    pub(crate) fn answer(&self, request: u64) -> Answer {
        Answer {
            request,
            pending: true,
        }
    }
}

impl Service<u64> for Backend {
    type Response = u64;
    type Error = io::Error;
    type Future = Answer;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: u64) -> Answer {
        self.answer(request)
    }
}

pub(crate) struct Answer {
    request: u64,
    pending: bool,
}

impl Future for Answer {
    type Output = io::Result<u64>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<u64>> {
        if std::mem::take(&mut self.pending) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(Ok(black_box(self.request)))
    }
}
