//! Where a call's request may be repeated, under the policy in force.

use super::Plan;
use crate::outcome::{Repeat, RepeatFacts, RepeatScope};
use crate::protocol::{Protocol, Stamp};

#[derive(Clone, Copy, Debug)]
pub(super) struct Safety {
    facts: RepeatFacts,
    /// The key was made for this call, so it does not cover another.
    is_key_generated: bool,
    /// Once the call has had endpoints to choose from, it counts as having them.
    is_routed: bool,
    pub(super) scope: RepeatScope,
}

impl Safety {
    /// Of a call whose request has not been looked at yet.
    pub(super) const UNSETTLED: Self = Self {
        facts: RepeatFacts {
            marked: None,
            by_nature: Repeat::Never,
            has_key: false,
        },
        is_key_generated: false,
        is_routed: false,
        scope: RepeatScope::Nowhere,
    };

    /// Decides, after giving the request a key if it needs one and the backend honors it.
    #[inline]
    pub(super) fn settle<P: Protocol<Req, Res>, Req, Res>(
        protocol: &P,
        request: &mut Req,
        plan: &Plan,
    ) -> Self {
        let mut facts = RepeatFacts {
            marked: protocol.marked(request),
            by_nature: protocol.repeat(request),
            has_key: false,
        };
        let mut is_key_generated = false;
        if plan.settings.retry.upstream_honors_key
            && facts.by_nature == Repeat::Never
            && Repeat::stated(facts.marked, plan.settings.repeat.stated()) != Some(Repeat::Never)
        {
            is_key_generated = protocol.key(request).is_none();
            if is_key_generated {
                let key = format!("{:032x}", rand::random::<u128>());
                protocol.stamp(request, Stamp::Key(&key));
            }
            facts.has_key = protocol.key(request).is_some();
        }
        let mut safety = Self {
            facts,
            is_key_generated,
            is_routed: false,
            scope: RepeatScope::Anywhere,
        };
        safety.tighten(plan);
        safety
    }

    /// Takes `plan` into account. A reload can make a call more cautious, but never less.
    #[inline]
    pub(super) fn tighten(&mut self, plan: &Plan) {
        let (stated, honors_key) = (
            plan.settings.repeat.stated(),
            plan.settings.retry.upstream_honors_key,
        );
        self.scope = self.scope.min(self.facts.scope(stated, honors_key));
        self.is_routed |= plan.is_routed();
    }

    /// Work that keeps a trail is safe to repeat only because of its key.
    pub(super) fn keep_to_one_endpoint(&mut self) {
        self.scope = self.scope.min(RepeatScope::SameEndpoint);
    }

    /// Where the next attempt may go, given whether an earlier one may have done the work.
    pub(super) fn next_attempt(self, may_be_applied: bool) -> RepeatScope {
        match may_be_applied {
            true => self.scope,
            false => RepeatScope::Anywhere,
        }
    }

    /// Whether a further attempt may pick its endpoint afresh, as one on another transport does.
    pub(super) fn may_start_afresh(self, may_be_applied: bool) -> bool {
        self.next_attempt(may_be_applied)
            .for_new_call(self.is_routed)
            == Repeat::Safe
    }

    /// Whether a repeat by the caller could take the work to an endpoint that does not know of it.
    pub(super) fn is_tied_to_endpoint(self, may_be_applied: bool) -> bool {
        self.is_routed && !self.may_start_afresh(may_be_applied)
    }

    /// Whether the caller may make the whole call again.
    pub(super) fn for_caller(self) -> Repeat {
        match self.scope {
            RepeatScope::SameEndpoint if self.is_key_generated => Repeat::Never,
            scope => scope.for_new_call(self.is_routed),
        }
    }
}

#[cfg(ballast_loom)]
impl Safety {
    pub(super) const SAFE: Self = Self {
        scope: RepeatScope::Anywhere,
        ..Self::UNSETTLED
    };
}
