//! How many of a service's nodes are open, and the brakes that follow that share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::time::Instant;

use super::Plan;
use crate::sync::{AtomicBool, Mutex, Ordering, lock};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Census {
    /// Nodes with a breaker that is not closed.
    pub(super) open: usize,
    pub(super) nodes: usize,
}

impl Census {
    pub(super) fn open_share(self) -> f64 {
        self.open as f64 / self.nodes.max(1) as f64
    }
}

/// It changes only when a node's breaker is made, forgotten or changes state.
#[derive(Debug, Default)]
pub(crate) struct Health {
    nodes: Mutex<Nodes>,
    brakes: Mutex<Vec<Weak<Plan>>>,
}

#[derive(Debug, Default)]
struct Nodes {
    /// A node may have several breakers, and still counts once.
    by_name: HashMap<Box<str>, Breakers>,
    open: usize,
}

#[derive(Debug, Default)]
struct Breakers {
    all: u32,
    open: u32,
}

impl Health {
    pub(super) fn census(&self) -> Census {
        let nodes = lock(&self.nodes);
        Census {
            open: nodes.open,
            nodes: nodes.by_name.len(),
        }
    }

    /// Puts the brakes among `plans` in the place of the present ones.
    pub(crate) fn watch(&self, plans: &[Arc<Plan>]) {
        let brakes = plans.iter().filter(|plan| plan.settings.brake.is_some());
        *lock(&self.brakes) = brakes.map(Arc::downgrade).collect();
        self.review();
    }

    /// Trips or releases each brake.
    pub(super) fn review(&self) {
        // Held throughout, so that an older census cannot overrule a newer one.
        let brakes = lock(&self.brakes);
        for plan in brakes.iter().filter_map(Weak::upgrade) {
            let census = self.census();
            let tripped = plan.settings.brake.is_some_and(|b| b.trips(census));
            let circuit = plan.table.unnamed();
            circuit.change(&plan, |machine| machine.follow(tripped, Instant::now()));
        }
    }

    fn update(&self, node: &str, f: impl FnOnce(&mut Breakers)) {
        let nodes = &mut *lock(&self.nodes);
        let breakers = nodes.by_name.entry(node.into()).or_default();
        nodes.open -= usize::from(breakers.open > 0);
        f(breakers);
        nodes.open += usize::from(breakers.open > 0);
        if breakers.all == 0 {
            nodes.by_name.remove(node);
        }
    }
}

/// One breaker's place in the census, which it gives up when dropped.
#[derive(Debug)]
pub(super) struct Member {
    health: Arc<Health>,
    node: Box<str>,
    open: AtomicBool,
}

impl Member {
    pub(super) fn new(health: &Arc<Health>, node: &str) -> Self {
        health.update(node, |breakers| breakers.all += 1);
        Self {
            health: health.clone(),
            node: node.into(),
            open: AtomicBool::new(false),
        }
    }

    /// Called under the breaker's own lock, which keeps the changes in order.
    pub(super) fn set_open(&self, open: bool) {
        let was_open = self.open.swap(open, Ordering::Relaxed);
        self.health.update(&self.node, |breakers| {
            breakers.open = breakers.open + u32::from(open) - u32::from(was_open);
        });
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        // Not a load, which loom could find stale: it does not see the `Arc` that orders this drop.
        let was_open = self.open.swap(false, Ordering::Relaxed);
        self.health.update(&self.node, |breakers| {
            breakers.all -= 1;
            breakers.open -= u32::from(was_open);
        });
        if was_open {
            self.health.review();
        }
    }
}
