//! A backend that holds each call until the trial lets it answer.

use std::io;
use std::sync::Arc;

use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tower::util::BoxCloneSyncService;
use tower::{Service, ServiceExt, service_fn};

pub(super) type Guarded = BoxCloneSyncService<Ask, (), io::Error>;
pub(super) type Ask = Arc<Script>;

#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Success,
    Failure,
}

pub(super) struct Script {
    outcome: Outcome,
    arrived: Notify,
    released: Notify,
}

pub(super) fn backend() -> Guarded {
    boxed(service_fn(|ask: Ask| async move {
        ask.arrived.notify_one();
        ask.released.notified().await;
        match ask.outcome {
            Outcome::Success => Ok(()),
            Outcome::Failure => Err(()),
        }
    }))
}

/// Every error becomes a reset connection, which each breaker counts.
pub(super) fn boxed<S>(service: S) -> Guarded
where
    S: Service<Ask, Response = (), Future: Send> + Clone + Send + Sync + 'static,
{
    BoxCloneSyncService::new(service.map_err(|_| io::ErrorKind::ConnectionReset.into()))
}

/// A call that has reached the backend.
pub(super) struct Held {
    ask: Ask,
    task: JoinHandle<io::Result<()>>,
}

/// `None` if the call was refused.
pub(super) async fn start(service: &Guarded, outcome: Outcome) -> Option<Held> {
    let ask = Arc::new(Script {
        outcome,
        arrived: Notify::new(),
        released: Notify::new(),
    });
    let mut task = tokio::spawn(service.clone().oneshot(ask.clone()));
    let arrived = tokio::select! {
        biased;
        () = ask.arrived.notified() => true,
        ended = &mut task => {
            ended.expect("no panic").expect_err("a refusal");
            false
        }
    };
    arrived.then_some(Held { ask, task })
}

impl Held {
    pub(super) async fn answer(self) {
        self.ask.released.notify_one();
        let _ = self.task.await.expect("no panic");
    }

    /// Waits for a timeout to end the call.
    pub(super) async fn hang(self) {
        self.task.await.expect("no panic").expect_err("a timeout");
    }
}
