//! Joins a service's figures to the state of its breakers and limits.

use super::version::SIDES;
use super::{Policies, ServicePolicy};
use crate::breaker::{Breaker, BreakerState, Status};
use crate::event::{DEFAULT_BREAKER, Side};
use crate::status::{ServiceStatus, Snapshot, Trouble, age};

/// One sentence stands for any further open breakers of a service.
const MAX_BREAKERS: usize = 20;

impl Policies {
    /// What is wrong now, and the figures of each service in use. See [`status`](crate::status).
    pub fn status(&self) -> Snapshot {
        let mut snapshot = Snapshot::default();
        for service in self.in_use() {
            service.add_status(&mut snapshot);
        }
        snapshot
    }
}

impl ServicePolicy {
    /// Counts in the [status](Policies::status) a call that the program turned away before it came to
    /// the client's stack. `code` names the limit that had no room.
    pub fn note_shed(&self, code: &str) {
        if let Some(recorder) = self.state().events.recorder() {
            recorder.shed(code);
        }
    }

    fn add_status(&self, snapshot: &mut Snapshot) {
        let breakers = self.current().breakers().into_iter().map(Breaker::of);
        let mut open = Vec::from_iter(breakers.flat_map(|breaker| breaker.summary()));
        open.retain(|breaker| breaker.state() != BreakerState::Closed);
        snapshot
            .troubles
            .extend(describe_breakers(self.name(), &open));

        let [client, server] = SIDES.map(|side| self.state().events.on_side(side));
        let serves = server.recorder().is_some_and(|it| it.is_in_use());
        for events in [client, server] {
            let (side, Some(recorder)) = (events.side(), events.recorder()) else {
                continue;
            };
            if recorder.is_in_use() || (side == Side::Client && !serves) {
                let limits = self.state().nodes.limits_in_force(side == Side::Server);
                let (mut status, mut troubles) = recorder.read(limits);
                mark_open_breakers(&mut status, &mut troubles, &open);
                snapshot.services.push(status);
                snapshot.troubles.append(&mut troubles);
            }
        }
    }
}

/// An open breaker's sentence takes the place of the one about its endpoint's failures.
fn mark_open_breakers(status: &mut ServiceStatus, troubles: &mut Vec<Trouble>, open: &[Status]) {
    for endpoint in &mut status.endpoints {
        let is_its = |it: &&Status| it.key().names().public_node() == endpoint.endpoint;
        if let Some(breaker) = open.iter().find(is_its) {
            endpoint.breaker = Some(breaker.state().as_str().into());
            let name = &*endpoint.endpoint;
            troubles.retain(|it| {
                it.kind != "failing" || it.endpoint.as_deref().unwrap_or_default() != name
            });
        }
    }
}

fn describe_breakers(service: &str, open: &[Status]) -> Vec<Trouble> {
    let (named, rest) = open.split_at(open.len().min(MAX_BREAKERS));
    let trouble = |node: &str, time, what: &str, cause: &str| {
        let sentence = format!("{what} been open for {}: {cause}", age(time));
        Trouble::new(service, node, "breaker-open", time, sentence)
    };
    let named = named.iter().map(|breaker| {
        let key = breaker.key();
        let what = match key.breaker() {
            DEFAULT_BREAKER => format!("the breaker for {key} has"),
            name => format!("the breaker `{name}` for {key} has"),
        };
        let (time, cause) = (breaker.open_for(), breaker.cause());
        trouble(
            key.names().public_node(),
            time.unwrap_or_default(),
            &what,
            cause.unwrap_or_default(),
        )
    });
    let rest = rest.iter().filter_map(Status::open_for).min().map(|time| {
        trouble(
            "",
            time,
            &format!("{} more breakers have", rest.len()),
            "see `ballast breakers`",
        )
    });
    named.chain(rest).collect()
}
