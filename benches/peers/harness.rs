//! Times a stack around a backend that does nothing.

use std::hint::black_box;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::runtime::{Builder, Runtime};
use tower::{Service, ServiceExt};

const TASKS: u64 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scenario {
    /// The backend answers at once.
    Ready,
    /// The backend is pending once, so timers are armed.
    Yield,
    /// As `Yield`, from 64 tasks on two workers. The time is wall time for each call.
    Tasks,
}

impl Scenario {
    pub(crate) const ALL: [Self; 3] = [Self::Ready, Self::Yield, Self::Tasks];
}

pub(crate) struct Runtimes {
    one_thread: Runtime,
    two_workers: Runtime,
}

impl Runtimes {
    pub(crate) fn new() -> Self {
        let build = |builder: &mut Builder| builder.enable_time().build().expect("a runtime");
        Self {
            one_thread: build(&mut Builder::new_current_thread()),
            two_workers: build(Builder::new_multi_thread().worker_threads(2)),
        }
    }
}

type Drive = dyn Fn(&Runtimes, Scenario, u64);

/// One stack, with its type hidden outside the timed loop.
pub(crate) struct Row {
    pub(crate) name: &'static str,
    drive: Box<Drive>,
}

impl Row {
    pub(crate) fn new<S: Stack>(name: &'static str, build: fn(Backend) -> S) -> Self {
        let (ready, yielding) = (
            build(Backend { yields: false }),
            build(Backend { yields: true }),
        );
        let drive = move |runtimes: &Runtimes, scenario, calls: u64| {
            let (runtime, stack, tasks) = match scenario {
                Scenario::Ready => (&runtimes.one_thread, &ready, 1),
                Scenario::Yield => (&runtimes.one_thread, &yielding, 1),
                Scenario::Tasks => (&runtimes.two_workers, &yielding, TASKS),
            };
            // Spawned even when alone: waking `block_on` itself goes through the timer driver.
            let each = calls / tasks;
            let spawn = |n| runtime.spawn(call(stack.clone(), n * each..(n + 1) * each));
            for task in (0..tasks).map(spawn).collect::<Vec<_>>() {
                runtime.block_on(task).expect("no task panics");
            }
        };
        Self {
            name,
            drive: Box::new(drive),
        }
    }

    pub(crate) fn nanos_per_call(
        &self,
        runtimes: &Runtimes,
        scenario: Scenario,
        calls: u64,
    ) -> f64 {
        let start = Instant::now();
        (self.drive)(runtimes, scenario, calls);
        start.elapsed().as_nanos() as f64 / calls as f64
    }

    pub(crate) fn allocations_per_call(&self, runtimes: &Runtimes, calls: u64) -> f64 {
        let counted =
            allocation_counter::measure(|| (self.drive)(runtimes, Scenario::Yield, calls));
        counted.count_total as f64 / calls as f64
    }
}

async fn call<S: Service<u64, Response = u64>>(mut service: S, requests: std::ops::Range<u64>) {
    for request in requests {
        assert!(service.ready().await.is_ok());
        assert!(
            service
                .call(black_box(request))
                .await
                .is_ok_and(|answer| answer == request)
        );
    }
}

/// Answers each request with itself.
#[derive(Clone)]
pub(crate) struct Backend {
    yields: bool,
}

impl Service<u64> for Backend {
    type Response = u64;
    type Error = io::Error;
    type Future = Answer;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: u64) -> Answer {
        Answer {
            request,
            pending: self.yields,
        }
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

/// A stack that the harness can drive.
pub(crate) trait Stack:
    Service<u64, Response = u64, Future: Send, Error: Send> + Clone + Send + 'static
{
}

impl<S> Stack for S where
    S: Service<u64, Response = u64, Future: Send, Error: Send> + Clone + Send + 'static
{
}
