//! Spares a busy task the cost of polling something that seldom changes.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

struct Signal {
    is_woken: AtomicBool,
    task: Waker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

/// Polls `future` only when it has asked for that. It must stay in the task that first polls it.
pub(crate) async fn when_woken<F: Future>(future: F) -> F::Output {
    let signal = Arc::new(Signal {
        is_woken: AtomicBool::new(true),
        task: poll_fn(|cx| Poll::Ready(cx.waker().clone())).await,
    });
    let (mut future, waker) = (pin!(future), Waker::from(signal.clone()));
    poll_fn(|_| {
        // A load is cheaper than a swap, and nearly always enough.
        let is_woken = &signal.is_woken;
        if !(is_woken.load(Ordering::Relaxed) && is_woken.swap(false, Ordering::Acquire)) {
            return Poll::Pending;
        }
        future.as_mut().poll(&mut Context::from_waker(&waker))
    })
    .await
}
