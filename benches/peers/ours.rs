//! Our stacks.

use std::time::Duration;

use tower::ServiceBuilder;
use tower_ballast::{
    CircuitBreakerLayer, Names, Policies, Protocol, Repeat, RetryLayer, ServicePolicy, TimeoutLayer,
};

use crate::harness::{Backend, Stack};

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

pub(crate) fn assembled(backend: Backend) -> impl Stack {
    let layers = policy().stack(Numbers::default());
    ServiceBuilder::new().layer(layers).service(backend)
}

pub(crate) fn policy() -> ServicePolicy {
    Policies::parse("bench", "preset = 'http-api'")
        .and_then(|all| all.service("bench"))
        .expect("a valid policy")
}
