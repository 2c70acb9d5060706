//! Ends a task whose response nobody reads.
//!
//! A body's time limits act only when it is polled, and hyper does not poll it while the caller has
//! no room. So the body leaves an alarm with the task that polls it: the connection's on HTTP/1.1,
//! and the stream's on HTTP/2.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;

use tokio::time::{Instant, Sleep, sleep_until};

tokio::task_local! {
    static ALARM: Cell<Option<Instant>>;
}

/// Sets or clears the time at which the current task is ended.
pub(crate) fn set_alarm(at: Option<Instant>) {
    // A body may be dropped along with its task.
    let _ = ALARM.try_with(|alarm| alarm.set(at));
}

/// Runs `work` until it ends or its alarm goes off.
pub(crate) fn spawn(work: impl Future<Output = ()> + Send + 'static) {
    tokio::spawn(ALARM.scope(Cell::new(None), async {
        let mut work = pin!(work);
        let mut timer: Option<Pin<Box<Sleep>>> = None;
        poll_fn(|cx| {
            if work.as_mut().poll(cx).is_ready() {
                return Poll::Ready(());
            }
            let Some(at) = ALARM.with(Cell::get) else {
                return Poll::Pending;
            };
            let timer = timer.get_or_insert_with(|| Box::pin(sleep_until(at)));
            if timer.deadline() != at {
                timer.as_mut().reset(at);
            }
            timer.as_mut().poll(cx)
        })
        .await;
    }));
}

/// Gives each HTTP/2 stream an alarm of its own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Executor;

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, work: F) {
        spawn(work);
    }
}
