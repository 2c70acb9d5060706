//! Where one call's attempts go: which endpoints it has tried, and which is next.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Plan;
use crate::balance::Member;
use crate::breaker::Chain;
use crate::node::NodeId;
use crate::outcome::CallId;
use crate::protocol::{Endpoint, Names, OwnedNames, PossibleCredential, Protocol, Traits};
use crate::quota::Demand;
use crate::support::Internal;

/// How long a call waits for its own group's rate or quota, before a later group may have it.
const BRIEF_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct Route {
    /// The request's own, kept because a choice is made while it is away.
    names: OwnedNames,
    /// What may be a credential in the request. It skips a fallback that does not say which it is.
    possible_credentials: Vec<PossibleCredential>,
    /// Where the attempt in hand goes, once that is settled.
    pub(super) choice: Option<Choice>,
    /// Since the last sleep.
    tried: Vec<NodeId>,
    /// The last group that the call has reached. The first is 0.
    pub(super) furthest: usize,
    /// The work may have happened at the chosen endpoint, so it must go to no other.
    pub(super) is_pinned: bool,
    /// The fallbacks up to this one have failed the call, and it has gone back to the first group.
    closed: usize,
    /// A fallback has rejected the request, so the call waits for an open breaker only until then.
    pub(super) answer_by: Option<Instant>,
    /// An earlier call may have done the work at this node, so no other is chosen.
    pub(super) only_node: Option<String>,
}

#[derive(Clone)]
pub(super) struct Choice {
    pub(super) group: usize,
    /// `None` is the request's own address.
    pub(super) member: Option<Member>,
    pub(super) node: NodeId,
    /// Until then the call waits for this group, though a later one may be free. Set at its first wait.
    stays_until: Option<Instant>,
}

/// What a choice goes by.
#[derive(Clone, Copy)]
pub(super) struct Candidates<'a> {
    pub(super) plan: &'a Plan,
    pub(super) breakers: Option<&'a Arc<Chain>>,
    pub(super) demand: Demand,
    pub(super) traits: Option<&'a Arc<Traits>>,
    pub(super) now: Instant,
}

impl Candidates<'_> {
    /// Whether an attempt in `group` would be sent within `patience`, having waited only for a rate or a quota.
    fn can_admit(self, names: Names<'_>, group: usize, patience: Duration) -> bool {
        let (
            Plan {
                nodes,
                settings,
                limits,
                ..
            },
            now,
        ) = (self.plan, self.now);
        let node = nodes.id(names.node);
        let record = nodes
            .find(node, &settings.retry.budget, now)
            .filter(|record| record.may_be_paused());
        let (names, gate) = (
            names.with_traits(self.traits),
            nodes.gate(node, limits, now),
        );
        let is_spared = gate
            .as_ref()
            .is_some_and(|gate| gate.throttles_only_others(names.traits()));
        self.breakers
            .is_none_or(|chain| chain.check(names, CallId::NONE, now).is_ok())
            && !record
                .is_some_and(|record| record.with_pause(|pause| pause.is_avoided(is_spared, now)))
            && gate.is_none_or(|gate| {
                gate.has_room(names.traits(), now)
                    || gate
                        .wait_for_stated_rate(now)
                        .is_some_and(|wait| wait < patience)
            })
            && nodes.quotas.expected_wait(
                (node, nodes.gate_id(node, limits)),
                limits,
                self.demand.at_group(group),
                now,
            ) <= patience
    }

    /// Whether the node could take work that nobody has asked for.
    pub(super) fn has_spare_room(self, names: Names<'_>, group: usize) -> bool {
        let Plan { nodes, limits, .. } = self.plan;
        self.can_admit(names, group, Duration::ZERO)
            && self
                .breakers
                .is_none_or(|chain| chain.is_closed_with_no_queue(names))
            && !nodes
                .gate(nodes.id(names.node), limits, self.now)
                .is_some_and(|gate| gate.is_in_trouble())
    }
}

impl Route {
    pub(super) fn new<Req, Res>(
        protocol: &impl Protocol<Req, Res>,
        request: &Req,
        plan: &Plan,
        transport: Option<&Arc<str>>,
    ) -> Self {
        let fallbacks = plan.groups.as_ref().map_or(&[][..], |sets| &sets.fallbacks);
        let possible_credentials = match fallbacks {
            // Even with no fallback, since a reload may add one.
            _ if !protocol.strips_credentials() => vec![PossibleCredential::Unstripped],
            [] => Vec::new(),
            _ => protocol.possible_credentials(request, Internal),
        };
        for set in fallbacks
            .iter()
            .filter(|_| !possible_credentials.is_empty())
        {
            set.log_unsettled(&possible_credentials, plan.events.service());
        }
        let (choice, tried, furthest, is_pinned) = Default::default();
        Self {
            names: OwnedNames::of(protocol.names(request).on(transport)),
            possible_credentials,
            choice,
            tried,
            furthest,
            is_pinned,
            closed: 0,
            answer_by: None,
            only_node: None,
        }
    }

    pub(super) fn member(&self) -> Option<&Member> {
        self.choice.as_ref()?.member.as_ref()
    }

    /// The group of the attempt in hand.
    pub(super) fn group(&self) -> usize {
        self.choice.as_ref().map_or(0, |choice| choice.group)
    }

    pub(super) fn has_fallen_back(&self) -> bool {
        self.furthest.max(self.group()) > 0
    }

    /// Keeps the call from the fallbacks that it has reached.
    pub(super) fn close_fallbacks(&mut self) {
        self.closed = self.furthest;
        self.start_over();
    }

    /// The names of the attempt in hand.
    pub(super) fn names(&self) -> Names<'_> {
        self.names_at(self.member().map(|member| &member.endpoint))
    }

    fn names_at<'a>(&'a self, endpoint: Option<&'a Endpoint>) -> Names<'a> {
        let own = self.names.names();
        own.with_node(endpoint.map_or(own.node, Endpoint::node))
    }

    /// An endpoint may change more of a request's names than its node.
    pub(super) fn correct_names(&mut self, stamped: Names<'_>) {
        self.names = OwnedNames::of(stamped.with_node(self.names.names().node));
    }

    pub(super) fn note_tried(&mut self) {
        self.tried
            .extend(self.choice.as_ref().map(|choice| choice.node));
    }

    /// Makes every endpoint worth trying again, after a sleep.
    pub(super) fn start_over(&mut self) {
        self.tried.clear();
        self.choice.take_if(|_| !self.is_pinned);
    }

    /// An endpoint in `groups` that has not been tried, and can take the attempt now.
    pub(super) fn find_ready(
        &self,
        candidates: Candidates<'_>,
        groups: impl Iterator<Item = usize>,
    ) -> Option<Choice> {
        self.find_within(candidates, groups, Duration::ZERO)
    }

    /// The first group that can take the attempt now, or will after a brief wait for its rate or quota.
    pub(super) fn find_soon(&self, candidates: Candidates<'_>) -> Option<Choice> {
        let ready = self.find_ready(candidates, 0..)?;
        let earlier = self.find_within(candidates, 0..ready.group, BRIEF_WAIT);
        earlier.or(Some(ready))
    }

    /// Moves a waiting call to another endpoint that is free, and says whether there was one.
    pub(super) fn move_if_free(&mut self, candidates: Candidates<'_>) -> bool {
        let last = match self.stays_in_group(candidates) {
            true => self.group(),
            false => usize::MAX,
        };
        let here = self.choice.as_ref().map(|choice| choice.node);
        let free = self.find_ready(candidates, 0..=last);
        let Some(free) = free.filter(|free| Some(free.node) != here) else {
            return false;
        };
        self.choice = Some(free);
        true
    }

    /// Settled when the wait begins and not at the choice, since a call on another thread may take
    /// the endpoint's room in between.
    fn stays_in_group(&mut self, candidates: Candidates<'_>) -> bool {
        let Some(choice) = &self.choice else {
            return false;
        };
        let now = candidates.now;
        let until = choice.stays_until.unwrap_or_else(|| {
            match candidates.can_admit(self.names(), choice.group, BRIEF_WAIT) {
                true => now + BRIEF_WAIT,
                false => now,
            }
        });
        if let Some(choice) = &mut self.choice {
            choice.stays_until = Some(until);
        }
        now < until
    }

    fn find_within(
        &self,
        candidates: Candidates<'_>,
        groups: impl Iterator<Item = usize>,
        patience: Duration,
    ) -> Option<Choice> {
        groups
            .take_while(|group| {
                *group
                    <= candidates
                        .plan
                        .groups
                        .as_ref()
                        .map_or(0, |sets| sets.fallbacks.len())
            })
            .find_map(|group| {
                // A fallback may be another path on a node that has been tried.
                let is_new = |node: &str| {
                    group > self.furthest || !self.tried.contains(&candidates.plan.nodes.id(node))
                };
                self.find(candidates, group..=group, |names| {
                    is_new(names.node) && candidates.can_admit(names, group, patience)
                })
            })
    }

    /// Gives the chosen endpoint the headers and the right to credentials that `plan` does. If it has
    /// left its set it is forgotten, unless the work may have happened there.
    pub(super) fn drop_outdated_choice(&mut self, plan: &Plan) -> bool {
        let Some(Choice {
            group,
            member: Some(member),
            ..
        }) = &mut self.choice
        else {
            return false;
        };
        let set = plan.groups.as_ref().and_then(|sets| sets.at(*group));
        let current = set.and_then(|set| set.member(member.endpoint.url()));
        match current.filter(|current| current.endpoint.settles(&self.possible_credentials)) {
            Some(current) => member.endpoint = current.endpoint,
            None if self.is_pinned => {}
            None => self.choice = None,
        }
        self.choice.is_none()
    }

    /// The best endpoint that `is_fit` takes, in the first of `groups` that has one.
    pub(super) fn find(
        &self,
        Candidates {
            plan, now, demand, ..
        }: Candidates<'_>,
        groups: impl Iterator<Item = usize>,
        is_fit: impl Fn(Names<'_>) -> bool,
    ) -> Option<Choice> {
        let sets = plan.groups.as_ref().filter(|_| !self.is_pinned)?;
        let only = self.only_node.as_deref();
        let is_fit = |names: Names<'_>| only.is_none_or(|node| node == names.node) && is_fit(names);
        groups
            .take_while(|group| *group <= sets.fallbacks.len())
            .filter(|group| !(1..=self.closed).contains(group))
            .find_map(|group| {
                let member = match sets.at(group) {
                    Some(set) => Some(set.pick(&plan.nodes, now, |it| {
                        let rests = it
                            .fallback_group()
                            .is_some_and(|group| group.rests.cover(demand.account, now));
                        !rests
                            && it.settles(&self.possible_credentials)
                            && is_fit(self.names_at(Some(it)))
                    })?),
                    None => is_fit(self.names_at(None)).then_some(None)?,
                };
                let node = plan
                    .nodes
                    .id(self.names_at(member.as_ref().map(|it| &it.endpoint)).node);
                Some(Choice {
                    group,
                    member,
                    node,
                    stays_until: None,
                })
            })
    }
}
