//! Ends a task whose response nobody reads.
//!
//! A body's time limits act only when it is polled, and hyper does not poll it while the caller has
//! no room. So the body leaves an alarm with the task that polls it: the connection's on HTTP/1.1,
//! and the stream's on HTTP/2.

use std::cell::Cell;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use pin_project::pin_project;
use tokio::time::{Instant, Sleep, sleep_until};

/// What a body has said in the poll that is under way.
#[derive(Clone, Copy)]
enum Alarm {
    Unchanged,
    Off,
    /// After this long, or at that time if it is sooner.
    Set(Duration, Option<Instant>),
}

thread_local! {
    static ALARM: Cell<Alarm> = const { Cell::new(Alarm::Unchanged) };
}

/// Ends the current task after `wait`, or at `latest`. Most alarms are cleared within the same poll,
/// so the clock is read only at its end.
pub(crate) fn set_alarm(wait: Duration, latest: Option<Instant>) {
    ALARM.set(Alarm::Set(wait, latest));
}

pub(crate) fn clear_alarm() {
    ALARM.set(Alarm::Off);
}

/// Runs its work until that ends or its alarm goes off.
#[pin_project]
pub(crate) struct Watched<F> {
    #[pin]
    work: F,
    timer: Option<Pin<Box<Sleep>>>,
}

impl<F> Watched<F> {
    pub(crate) fn new(work: F) -> Self {
        Watched { work, timer: None }
    }
}

impl<F: Future<Output = ()>> Future for Watched<F> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.project();
        ALARM.set(Alarm::Unchanged);
        if this.work.poll(cx).is_ready() {
            return Poll::Ready(());
        }
        match ALARM.get() {
            Alarm::Unchanged => {}
            Alarm::Off => *this.timer = None,
            Alarm::Set(wait, latest) => {
                let stalled = Instant::now() + wait;
                let at = latest.map_or(stalled, |latest| latest.min(stalled));
                match this.timer {
                    Some(timer) => timer.as_mut().reset(at),
                    None => *this.timer = Some(Box::pin(sleep_until(at))),
                }
            }
        }
        (this.timer.as_mut()).map_or(Poll::Pending, |timer| timer.as_mut().poll(cx))
    }
}

/// Gives each HTTP/2 stream an alarm of its own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Executor;

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Executor {
    fn execute(&self, work: F) {
        tokio::spawn(Watched::new(work));
    }
}
