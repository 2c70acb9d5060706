//! A simulated call, and how the layers see it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use tower_ballast::{Endpoint, Error, Failure, Names, Protocol, Repeat, Stamp, StreamEnd, Traits};

use super::backend::Backend;
use super::tally::Tally;
use crate::sync::lock;

/// The node of a request that has been given no endpoint.
const OWN_NODE: &str = "backend";

pub(super) struct World {
    pub(super) replicas: Vec<Backend>,
    pub(super) fallback: Option<Backend>,
    pub(super) tally: Tally,
}

pub(super) struct Call {
    pub(super) world: Arc<Mutex<World>>,
    pub(super) start: Instant,
    pub(super) id: usize,
    /// `None` after the end of the run.
    pub(super) number: Option<usize>,
    pub(super) kind: usize,
    pub(super) kind_name: String,
    pub(super) process: usize,
    pub(super) operation: String,
    pub(super) is_safe: bool,
    /// The seed of the call's next request, which is the same for every strategy.
    pub(super) luck: AtomicU64,
}

#[derive(Clone)]
pub(super) struct Request {
    pub(super) call: Arc<Call>,
    endpoint: Option<Endpoint>,
}

pub(super) struct Reply {
    failure: Option<Failure>,
    stream: Duration,
    /// What the layers hold until the stream has ended.
    held: Vec<StreamEnd>,
}

/// The address of a scenario's replica. Any other endpoint is one of the policy's fallbacks.
pub(super) fn replica_url(replica: usize) -> String {
    format!("sim://{replica}")
}

impl Request {
    pub(super) fn new(call: Call) -> Self {
        Request {
            call: Arc::new(call),
            endpoint: None,
        }
    }

    fn node(&self) -> &str {
        self.endpoint.as_ref().map_or(OWN_NODE, Endpoint::node)
    }

    /// To its endpoint, or else to a replica at random.
    pub(super) async fn send(self) -> Reply {
        let call = &*self.call;
        let (now, luck) = (
            call.start.elapsed(),
            call.luck.fetch_add(1, Ordering::Relaxed),
        );
        let service = {
            let world = &mut *lock(&call.world);
            let replica = match self.node() {
                OWN_NODE => Some(luck as usize % world.replicas.len()),
                node => node.parse().ok(),
            };
            let backend = replica.and_then(|replica| world.replicas.get_mut(replica));
            let service = backend
                .or(world.fallback.as_mut())
                .expect("a policy keeps its fallbacks only if the scenario has one")
                .receive(now, call.kind, luck);
            let is_done = service.failure.is_none();
            world.tally.request_arrived(now, call.number, is_done);
            service
        };
        sleep_until(call.start + service.head).await;
        Reply {
            failure: service.failure,
            stream: service.stream,
            held: Vec::new(),
        }
    }
}

impl Reply {
    pub(super) fn is_success(&self) -> bool {
        self.failure.is_none()
    }

    pub(super) async fn read_to_end(self) {
        if !self.stream.is_zero() {
            sleep(self.stream).await;
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Simulated;

impl Protocol<Request, Reply> for Simulated {
    type Saved = Request;

    fn save(&self, request: &mut Request) -> Request {
        request.clone()
    }

    fn restore(&self, saved: &Request) -> Option<Request> {
        Some(saved.clone())
    }

    fn duplicate(&self, saved: &Request) -> Option<Request> {
        Some(saved.clone())
    }

    fn classify(&self, result: Result<&Reply, &Error>) -> Option<Failure> {
        result.ok()?.failure.clone()
    }

    fn repeat(&self, request: &Request) -> Repeat {
        match request.call.is_safe {
            true => Repeat::Safe,
            false => Repeat::Never,
        }
    }

    fn names<'a>(&'a self, request: &'a Request) -> Names<'a> {
        Names::new()
            .with_node(request.node())
            .with_operation(&request.call.operation)
    }

    /// Each part of the kind's name is a trait, as a route and a tenant are. Like a real request, it
    /// also has one that no other shares.
    fn traits(&self, request: &Request, traits: &mut Traits) {
        for (index, part) in request.call.kind_name.split('/').enumerate() {
            traits.add(index.to_be_bytes(), part);
        }
        traits.add("id", request.call.id.to_be_bytes());
    }

    fn stamp(&self, request: &mut Request, stamp: Stamp<'_>) {
        if let Stamp::Endpoint(endpoint) = stamp {
            request.endpoint = Some(endpoint.clone());
        }
    }

    fn strips_credentials(&self) -> bool {
        true
    }

    fn is_streaming(&self, reply: &Reply) -> bool {
        !reply.stream.is_zero()
    }

    fn on_stream_end(&self, reply: &mut Reply, end: StreamEnd) {
        reply.held.push(end);
    }
}
