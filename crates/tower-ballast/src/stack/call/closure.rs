//! A closure as the engine sees it: a service whose requests are [`Target`]s, and their protocol.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::task::{self, Poll};

use tower::Service;

use super::Call;
use crate::context;
use crate::engine::RunningCall;
use crate::event::Side;
use crate::outcome::{Effect, Error, Failure, Repeat};
use crate::protocol::{Declaration, DigestFuture, Endpoint, Names, Protocol, Stamp};
use crate::quota::Cost;
use crate::support::lock;

/// Where one attempt of a closure should go.
#[derive(Clone, Debug, Default)]
pub struct Target {
    endpoint: Option<Endpoint>,
    /// With its place among the call's transports.
    transport: Option<(usize, Arc<str>)>,
}

impl Target {
    /// The endpoint that was chosen, for a call with [`endpoints`](Call::endpoints). It is `None`
    /// where the policy leaves the address to the caller.
    pub fn endpoint(&self) -> Option<&Endpoint> {
        self.endpoint.as_ref()
    }

    /// The transport whose turn it is, for a call with [`transports`](Call::transports).
    pub fn transport(&self) -> Option<&str> {
        self.transport.as_ref().map(|(_, name)| &**name)
    }

    pub(super) fn transport_index(&self) -> usize {
        self.transport.as_ref().map_or(0, |(index, _)| *index)
    }
}

pub(super) type ClosureCall<A, T> = RunningCall<Closure<A>, ClosureProtocol<T>, Target, T, ()>;

impl<T> Call<T> {
    pub(super) fn start<A>(mut self, attempt: A) -> Result<ClosureCall<A, T>, Error> {
        context::withdraw_offer();
        let (service, transports) = (self.service.clone(), self.transports.take());
        let mut engine = service.engine(Side::Client, ClosureProtocol(Arc::new(self)));
        let attempt = Arc::new(Mutex::new(attempt));
        let on = |transport| Closure {
            attempt: attempt.clone(),
            transport,
        };
        let request = Target::default();
        match transports {
            None => Ok(engine.start::<Self, _, _, _>(&mut on(None), &request)),
            Some(names) => {
                let closures = names
                    .iter()
                    .cloned()
                    .enumerate()
                    .map(Some)
                    .map(on)
                    .collect();
                engine.start_failover::<Self, _, _, _>(names, closures, &request)
            }
        }
    }
}

pub(super) struct Closure<A> {
    attempt: Arc<Mutex<A>>,
    transport: Option<(usize, Arc<str>)>,
}

impl<A> Clone for Closure<A> {
    fn clone(&self) -> Self {
        Self {
            attempt: self.attempt.clone(),
            transport: self.transport.clone(),
        }
    }
}

impl<A, F, T, E> Service<Target> for Closure<A>
where
    A: FnMut(Target) -> F,
    F: Future<Output = Result<T, E>>,
{
    type Response = T;
    type Error = E;
    type Future = F;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), E>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut target: Target) -> F {
        // Any layer that the closure uses makes a call of its own.
        context::withdraw_offer();
        target.transport.clone_from(&self.transport);
        lock(&self.attempt)(target)
    }
}

pub(super) struct ClosureProtocol<T>(Arc<Call<T>>);

impl<T> Clone for ClosureProtocol<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Protocol<Target, T> for ClosureProtocol<T> {
    type Saved = ();

    fn save(&self, _: &mut Target) {}

    fn restore(&self, (): &()) -> Option<Target> {
        let is_busy = self.0.is_client_busy.as_deref();
        let was_cut_off = is_busy.is_some_and(|it| it.load(Ordering::Relaxed));
        (!was_cut_off || self.0.is_cancel_safe).then(Target::default)
    }

    fn duplicate(&self, (): &()) -> Option<Target> {
        self.0.is_client_busy.is_none().then(Target::default)
    }

    fn classify(&self, result: Result<&T, &Error>) -> Option<Failure> {
        let said = self
            .0
            .classifier
            .as_ref()
            .and_then(|classify| classify(result));
        let said = said.or_else(|| self.0.service.classify(result.err()?));
        said.or_else(|| Some(result.err()?.failure().clone().with_effect(Effect::Unknown)))
    }

    fn cost(&self, _: &Target) -> Option<Cost> {
        self.0.cost
    }

    fn marked(&self, _: &Target) -> Option<Repeat> {
        self.0.repeat
    }

    fn names<'a>(&'a self, target: &'a Target) -> Names<'a> {
        let call = &*self.0;
        Names::new()
            .with_node(target.endpoint().map_or(&call.node, Endpoint::node))
            .with_transport(&call.transport)
            .with_stage(&call.stage)
            .with_operation(&call.operation)
    }

    fn stamp(&self, target: &mut Target, stamp: Stamp<'_>) {
        if let (Stamp::Endpoint(endpoint), true) = (stamp, self.0.takes_endpoints) {
            target.endpoint = Some(endpoint.clone());
        }
    }

    fn strips_credentials(&self) -> bool {
        self.0.strips_credentials
    }

    fn declaration<'a>(&'a self, _: &'a Target) -> Option<&'a Declaration> {
        self.0.declaration.as_deref()
    }

    fn digest(&self, _: &mut Target) -> Option<DigestFuture> {
        Some(self.0.payload.as_ref()?().into_future())
    }

    fn key<'a>(&'a self, _: &'a Target) -> Option<&'a str> {
        self.0.key.as_deref()
    }
}
