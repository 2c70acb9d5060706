//! Our stacks.

use std::time::Duration;

use tower::{Layer, ServiceBuilder};
use tower_ballast::{
    CircuitBreakerLayer, Names, Policies, Protocol, Repeat, RetryLayer, ServicePolicy, TimeoutLayer,
};

use crate::harness::{Backend, Stack};
use crate::http_get::{Gets, HttpBackend};

/// Requests that are safe to repeat, spread over some nodes or with no names at all.
#[derive(Clone, Copy, Default)]
struct Numbers {
    nodes: &'static [String],
}

impl Protocol<u64, u64> for Numbers {
    type Saved = u64;

    fn save(&self, request: &mut u64) -> u64 {
        *request
    }

    fn restore(&self, saved: &u64) -> Option<u64> {
        Some(*saved)
    }

    fn repeat(&self, _: &u64) -> Repeat {
        Repeat::Safe
    }

    fn names<'a>(&'a self, request: &'a u64) -> Names<'a> {
        let index = (*request as usize).checked_rem(self.nodes.len());
        Names::new().with_node(index.map_or("", |index| &self.nodes[index]))
    }
}

pub(crate) fn three_layers(backend: Backend) -> impl Stack {
    by_hand(Numbers::default(), backend)
}

pub(crate) fn keyed_layers(backend: Backend) -> impl Stack {
    let nodes: Vec<_> = (0..10_000)
        .map(|n| format!("node-{n}.internal:8080"))
        .collect();
    by_hand(
        Numbers {
            nodes: nodes.leak(),
        },
        backend,
    )
}

fn by_hand(protocol: Numbers, backend: Backend) -> impl Stack {
    ServiceBuilder::new()
        .layer(RetryLayer::new(protocol))
        .layer(CircuitBreakerLayer::new(protocol))
        .layer(TimeoutLayer::new(Duration::from_secs(5)))
        .service(backend)
}

pub(crate) fn assembled(keys: &str, backend: Backend) -> impl Stack + use<> {
    policy(keys).stack(Numbers::default()).layer(backend)
}

pub(crate) fn http_client(keys: &str, backend: Backend) -> impl Stack + use<> {
    Gets(policy(keys).http_client().layer(HttpBackend(backend)))
}

/// The `http-api` preset, and then `keys`.
pub(crate) fn policy(keys: &str) -> ServicePolicy {
    Policies::parse("bench", &format!("preset = 'http-api'\n{keys}"))
        .and_then(|all| all.service("bench"))
        .expect("a valid policy")
}
