use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::Traits;
use crate::support::{OTHER, clip};

/// Where a request goes and what it does. Breakers and budgets are keyed by these names, and the
/// operation chooses a policy's overrides. An empty name is no name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Names<'a> {
    pub(crate) node: &'a str,
    pub(crate) transport: &'a str,
    pub(crate) stage: &'a str,
    pub(crate) operation: &'a str,
    /// The engine adds these while a node is in trouble. They are no part of any key.
    pub(crate) traits: Option<&'a Arc<Traits>>,
}

impl Hash for Names<'_> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        // Most are empty, and a breaker hashes them on every call.
        for name in self.parts().into_iter().filter(|name| !name.is_empty()) {
            state.write(name.as_bytes());
        }
    }
}

impl<'a> Names<'a> {
    /// No names.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the machine or endpoint, such as `db-3:7687`.
    #[must_use]
    pub fn with_node(self, node: &'a str) -> Self {
        Self { node, ..self }
    }

    /// Sets the way to the node, such as `https` or `ssh`.
    #[must_use]
    pub fn with_transport(self, transport: &'a str) -> Self {
        Self { transport, ..self }
    }

    /// Sets the pipeline stage, such as `export`.
    #[must_use]
    pub fn with_stage(self, stage: &'a str) -> Self {
        Self { stage, ..self }
    }

    /// Sets the kind of work, such as `upload`.
    #[must_use]
    pub fn with_operation(self, operation: &'a str) -> Self {
        Self { operation, ..self }
    }

    /// The machine or endpoint.
    pub fn node(&self) -> &'a str {
        self.node
    }

    /// The way to the node.
    pub fn transport(&self) -> &'a str {
        self.transport
    }

    /// The pipeline stage.
    pub fn stage(&self) -> &'a str {
        self.stage
    }

    /// The kind of work.
    pub fn operation(&self) -> &'a str {
        self.operation
    }

    /// These names on a failover's `transport`, if the call has one.
    #[inline]
    pub(crate) fn on(self, transport: Option<&'a Arc<str>>) -> Self {
        transport.map_or(self, |name| self.with_transport(name))
    }

    #[inline]
    pub(crate) fn with_traits(self, traits: Option<&'a Arc<Traits>>) -> Self {
        Self { traits, ..self }
    }

    pub(crate) fn traits(&self) -> Option<&'a Traits> {
        self.traits.map(|traits| &**traits)
    }

    #[inline]
    pub(crate) fn parts(&self) -> [&'a str; 4] {
        [self.node, self.transport, self.stage, self.operation]
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.parts().iter().all(|name| name.is_empty())
    }

    /// These names, with the policy's `stage` if they have none of their own.
    #[inline]
    pub(crate) fn or_stage(self, stage: Option<&'a str>) -> Self {
        match stage {
            Some(stage) if self.stage.is_empty() => self.with_stage(stage),
            _ => self,
        }
    }

    /// Whether each name that `wanted` gives is the same here.
    pub(crate) fn includes(&self, wanted: Names<'_>) -> bool {
        let mut pairs = self.parts().into_iter().zip(wanted.parts());
        pairs.all(|(own, wanted)| wanted.is_empty() || wanted == own)
    }

    /// The node without user, password or query, in case it was given as a URL.
    pub(crate) fn public_node(&self) -> &'a str {
        let end = self
            .node
            .bytes()
            .position(|byte| matches!(byte, b'?' | b'#'));
        let end = end.unwrap_or(self.node.len());
        let start = self
            .node
            .bytes()
            .rposition(|byte| byte == b'@')
            .map_or(0, |at| at + 1);
        // With an `@` after a `?`, there is no telling the password from the query.
        clip(self.node.get(start..end).unwrap_or(OTHER))
    }

    /// Whether a node is the only name.
    pub(crate) fn is_node(&self) -> bool {
        !self.node.is_empty() && *self == Names::new().with_node(self.node)
    }
}
