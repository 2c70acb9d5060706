//! How many of a service's nodes are open, and the brakes that follow that share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use crate::sync::{AtomicBool, Mutex, Ordering, lock};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct OpenNodeCount {
    /// Nodes with a breaker that is not closed.
    pub(super) open: usize,
    pub(super) nodes: usize,
}

impl OpenNodeCount {
    pub(super) fn open_share(self) -> f64 {
        self.open as f64 / self.nodes.max(1) as f64
    }
}

/// A breaker that is told its state by the share of open nodes.
pub(super) trait FollowsNodes: Send + Sync {
    fn follow(&self, count: OpenNodeCount);
}

/// It changes only when a node's breaker is made, forgotten or changes state.
#[derive(Debug, Default)]
pub(crate) struct OpenNodes {
    nodes: Mutex<Nodes>,
    brakes: Mutex<Vec<Weak<dyn FollowsNodes>>>,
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

impl OpenNodes {
    pub(super) fn count(&self) -> OpenNodeCount {
        let nodes = lock(&self.nodes);
        OpenNodeCount {
            open: nodes.open,
            nodes: nodes.by_name.len(),
        }
    }

    pub(super) fn replace_brakes(&self, brakes: Vec<Weak<dyn FollowsNodes>>) {
        *lock(&self.brakes) = brakes;
        self.review();
    }

    /// Trips or releases each brake.
    pub(super) fn review(&self) {
        // Held throughout, so that an older count cannot overrule a newer one.
        let brakes = lock(&self.brakes);
        for brake in brakes.iter().filter_map(Weak::upgrade) {
            brake.follow(self.count());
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

/// One breaker's place in the count, which it gives up when dropped.
#[derive(Debug)]
pub(super) struct OpenNodesEntry {
    pub(super) open_nodes: Arc<OpenNodes>,
    node: Box<str>,
    open: AtomicBool,
}

impl OpenNodesEntry {
    pub(super) fn new(open_nodes: &Arc<OpenNodes>, node: &str) -> Self {
        open_nodes.update(node, |breakers| breakers.all += 1);
        Self {
            open_nodes: open_nodes.clone(),
            node: node.into(),
            open: AtomicBool::new(false),
        }
    }

    /// Called under the breaker's own lock, which keeps the changes in order.
    pub(super) fn set_open(&self, open: bool) {
        let was_open = self.open.swap(open, Ordering::Relaxed);
        self.open_nodes.update(&self.node, |breakers| {
            breakers.open = breakers.open + u32::from(open) - u32::from(was_open);
        });
    }
}

impl Drop for OpenNodesEntry {
    fn drop(&mut self) {
        // Not a load, which loom could find stale: it does not see the `Arc` that orders this drop.
        let was_open = self.open.swap(false, Ordering::Relaxed);
        self.open_nodes.update(&self.node, |breakers| {
            breakers.all -= 1;
            breakers.open -= u32::from(was_open);
        });
        if was_open {
            self.open_nodes.review();
        }
    }
}
