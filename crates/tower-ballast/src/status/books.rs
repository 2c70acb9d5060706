//! One service's figures and troubles, in bounded memory. It never reads a clock or writes a log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::Instant;

use super::series::{Fault, STEP, Series, Tick, add};
use super::trouble::{Key, Sign, Troubles};
use super::{Destination, EndpointStatus, Kind, Trouble};
use crate::support::OTHER;

/// Further endpoints share the row [`OTHER`].
pub(super) const MAX_ROWS: usize = 100;
/// One that is in trouble still gets a row of its own, up to this many in all.
const MAX_ROWS_IN_TROUBLE: usize = 200;
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Books {
    opened: Instant,
    now: Instant,
    tick: Tick,
    reviewed: Instant,
    pub(super) calls: Series,
    /// Boxed, because a row is large and a tree keeps room for more than it holds.
    pub(super) rows: BTreeMap<Arc<str>, Box<Row>>,
    pub(super) have_rows_changed: bool,
    pub(super) troubles: Troubles,
}

/// The attempts at one endpoint.
#[derive(Debug)]
pub(super) struct Row {
    name: Arc<str>,
    group: usize,
    attempts: Series,
    /// Each thread's count of untimed successes, and how many of those have been collected.
    lanes: Vec<(Arc<AtomicU64>, u64)>,
}

impl Row {
    fn collect(&mut self, calls: &mut Series) {
        self.lanes.retain_mut(|(untimed, collected)| {
            // Asked first, so that the last count of a thread that has let go is seen.
            let is_in_use = Arc::get_mut(untimed).is_none();
            let count = untimed.load(Ordering::Relaxed);
            let new =
                u32::try_from(count - std::mem::replace(collected, count)).unwrap_or(u32::MAX);
            self.attempts.succeed(new);
            calls.succeed(new);
            is_in_use
        });
    }
}

impl Books {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            opened: now,
            now,
            tick: 0,
            reviewed: now,
            calls: Series::default(),
            rows: BTreeMap::new(),
            have_rows_changed: false,
            troubles: Troubles::default(),
        }
    }

    /// Comes before every change or reading.
    pub(super) fn advance(&mut self, now: Instant) {
        // Threads may read the clock in one order and come here in another.
        self.now = self.now.max(now);
        let tick = (self.now - self.opened).as_secs() / STEP.as_secs();
        if tick == self.tick && self.now - self.reviewed < REVIEW_INTERVAL {
            return;
        }
        // A lane times a call each second, so what it has counted belongs to the step that is ending.
        self.collect();
        let (calls, rows) = (&self.calls, &self.rows);
        self.troubles
            .review(|key| series_of(key, calls, rows), self.now);
        self.reviewed = self.now;
        if std::mem::replace(&mut self.tick, tick) != tick {
            self.calls.advance(tick);
            let count = self.rows.len();
            self.rows.retain(|_, row| {
                row.attempts.advance(tick);
                !row.attempts.is_idle()
            });
            self.have_rows_changed |= self.rows.len() != count;
        }
    }

    pub(super) fn collect(&mut self) {
        (self.rows.values_mut()).for_each(|row| row.collect(&mut self.calls));
    }

    /// The row of an endpoint, with the service's own figures and its troubles.
    fn open(
        &mut self,
        to: Destination<'_>,
        is_trouble: bool,
    ) -> (&mut Row, &mut Series, &mut Troubles) {
        let room = if is_trouble {
            MAX_ROWS_IN_TROUBLE
        } else {
            MAX_ROWS
        };
        let has_room = self.rows.len() < room || self.rows.contains_key(to.node);
        let name = if has_room { to.node } else { OTHER };
        if !self.rows.contains_key(name) {
            let row = Row {
                name: name.into(),
                group: 0,
                attempts: Series::starting_at(self.tick),
                lanes: Vec::new(),
            };
            self.rows.insert(row.name.clone(), Box::new(row));
            self.have_rows_changed = true;
        }
        let row: &mut Row = self.rows.get_mut(name).expect("inserted above");
        row.group = if has_room { to.group } else { 0 };
        row.collect(&mut self.calls);
        (row, &mut self.calls, &mut self.troubles)
    }

    /// Enters a success that stands for `weight`, with the times of its attempt and of its whole call.
    pub(super) fn succeed(
        &mut self,
        to: Destination<'_>,
        [attempt, call]: [Duration; 2],
        weight: u32,
    ) {
        let (row, calls, _) = self.open(to, false);
        for (series, took) in [(&mut row.attempts, attempt), (calls, call)] {
            series.succeed(1);
            series.time(took, weight);
            add(&mut series.now().retries, to.is_retry.into());
            add(&mut series.now().fallbacks, (to.group > 0).into());
        }
    }

    /// The counter for a thread's untimed successes: its `own`, if the endpoint's row still reads that.
    pub(super) fn lane(
        &mut self,
        to: Destination<'_>,
        own: Option<&Arc<AtomicU64>>,
    ) -> Arc<AtomicU64> {
        let lanes = &mut self.open(to, false).0.lanes;
        let kept = own.filter(|own| lanes.iter().any(|(untimed, _)| Arc::ptr_eq(untimed, own)));
        kept.cloned().unwrap_or_else(|| {
            let untimed = Arc::<AtomicU64>::default();
            lanes.push((untimed.clone(), 0));
            untimed
        })
    }

    /// Enters a failed attempt. With no `kind` the request was at fault.
    pub(super) fn fail_attempt(
        &mut self,
        to: Destination<'_>,
        kind: Option<Kind>,
        sign: Sign<'_>,
        took: Option<Duration>,
    ) {
        let now = self.now;
        let (row, calls, troubles) = self.open(to, kind.is_some());
        add(&mut calls.now().retries, to.is_retry.into());
        add(&mut row.attempts.now().retries, to.is_retry.into());
        fail(&mut row.attempts, kind, sign.code, took);
        // One such reply is its request's fault, but a run of them is trouble.
        let is_unauthorized = matches!(
            sign.code,
            "HTTP_401" | "HTTP_403" | "GRPC_UNAUTHENTICATED" | "GRPC_PERMISSION_DENIED"
        );
        if let Some(kind) = kind.or(is_unauthorized.then_some(Kind::Unauthorized)) {
            troubles.note((kind, Some(row.name.clone())), sign, &row.attempts, now);
        }
    }

    /// Enters a failed call. With no `kind` the request was at fault.
    pub(super) fn fail_call(&mut self, kind: Option<Kind>, code: &str, took: Option<Duration>) {
        fail(&mut self.calls, kind, code, took);
        // The store's own errors are noted where they arise, since not all of them fail a call.
        if let Some(kind) = kind.filter(|kind| *kind != Kind::StoreDown) {
            self.note(kind, Sign::of(code));
        }
    }

    /// `to`, in the group that its row already has.
    pub(super) fn known<'a>(&self, to: Destination<'a>) -> Destination<'a> {
        let group = self.rows.get(to.node).map_or(0, |row| row.group);
        Destination { group, ..to }
    }

    pub(super) fn retract_attempt(&mut self, to: Destination<'_>) {
        self.open(to, true).0.attempts.retract_success();
    }

    pub(super) fn retract_call(&mut self) {
        self.collect();
        self.calls.retract_success();
    }

    /// Notes trouble of the whole service.
    pub(super) fn note(&mut self, kind: Kind, sign: Sign<'_>) {
        self.troubles
            .note((kind, None), sign, &self.calls, self.now);
    }

    /// Gives the name of the row in which the call waits.
    pub(super) fn begin_wait(
        &mut self,
        at: Destination<'_>,
        cause: &'static str,
        is_trouble: bool,
    ) -> Arc<str> {
        let now = self.now;
        let (row, calls, troubles) = self.open(at, is_trouble);
        calls.begin_wait(cause);
        row.attempts.begin_wait(cause);
        if is_trouble {
            let key = (Kind::Waiting(cause), Some(row.name.clone()));
            troubles.note(key, Sign::of(cause), &row.attempts, now);
        }
        row.name.clone()
    }

    pub(super) fn end_wait(&mut self, row: &str, cause: &'static str) {
        self.calls.end_wait(cause);
        if let Some(row) = self.rows.get_mut(row) {
            row.attempts.end_wait(cause);
        }
    }

    pub(super) fn endpoints(&self) -> Vec<EndpointStatus> {
        let status = |row: &Row| EndpointStatus {
            endpoint: row.name.to_string(),
            fallback: Some(row.group).filter(|group| *group > 0),
            breaker: None,
            attempts: row.attempts.figures(),
        };
        // Calls wait in the nameless row while they have no endpoint.
        let is_endpoint = |it: &EndpointStatus| !it.endpoint.is_empty() || it.attempts.total() > 0;
        self.rows
            .values()
            .map(|row| status(row))
            .filter(is_endpoint)
            .collect()
    }

    pub(super) fn describe(
        &self,
        service: &str,
        limit: impl Fn(&str, &str) -> Option<String>,
    ) -> Vec<Trouble> {
        let series = |key: &Key| series_of(key, &self.calls, &self.rows);
        self.troubles.describe(service, series, limit, self.now)
    }
}

fn fail(series: &mut Series, kind: Option<Kind>, code: &str, took: Option<Duration>) {
    series.fail(code, kind.map_or(Fault::Request, |_| Fault::Other));
    if let Some(took) = took {
        series.time(took, 1);
    }
}

fn series_of<'a>(
    key: &Key,
    calls: &'a Series,
    rows: &'a BTreeMap<Arc<str>, Box<Row>>,
) -> Option<&'a Series> {
    match &key.1 {
        Some(endpoint) => rows.get(endpoint).map(|row| &row.attempts),
        None => Some(calls),
    }
}
