use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::Traits;
use crate::support::{OTHER, clip, is_same};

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
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        // Most are empty, and a breaker hashes them on every call.
        state.write(self.node.as_bytes());
        if self.transport.len() + self.stage.len() + self.operation.len() > 0 {
            std::hint::cold_path();
            (self.transport, self.stage, self.operation).hash(state);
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

/// A copy of [`Names`] in one allocation, so that comparing them costs one look at memory.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct OwnedNames {
    text: Arc<str>,
    /// Where each name but the first begins.
    starts: [usize; 3],
}

impl OwnedNames {
    pub(crate) fn of(names: Names<'_>) -> Self {
        let transport = names.node.len();
        let stage = transport + names.transport.len();
        Self {
            text: names.parts().concat().into(),
            starts: [transport, stage, stage + names.stage.len()],
        }
    }

    #[inline(always)]
    pub(crate) fn are(&self, names: Names<'_>) -> bool {
        let ([transport, stage, operation], text) = (self.starts, self.text.as_bytes());
        let is_at = |range, name: &str| {
            text.get(range)
                .is_some_and(|own| is_same(own, name.as_bytes()))
        };
        is_at(0..transport, names.node)
            && is_at(transport..stage, names.transport)
            && is_at(stage..operation, names.stage)
            && is_at(operation..text.len(), names.operation)
    }

    pub(crate) fn names(&self) -> Names<'_> {
        let [transport, stage, operation] = self.starts;
        Names {
            node: &self.text[..transport],
            transport: &self.text[transport..stage],
            stage: &self.text[stage..operation],
            operation: &self.text[operation..],
            traits: None,
        }
    }
}

impl fmt::Debug for OwnedNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.names().parts().fmt(f)
    }
}
