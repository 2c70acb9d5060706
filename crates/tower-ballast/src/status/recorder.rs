//! Where one service's calls, at one end, report how they went.

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tokio::time::Instant;

use super::books::{Books, MAX_ROWS};
use super::series::Series;
use super::text::age;
use super::trouble::Sign;
use super::{Causes, Kind, Limit, ServiceStatus, Trouble, lane};
use crate::event::EventKind;
use crate::node::NodeId;
use crate::outcome::{Category, Effect, Error, ErrorKind, Failure};
use crate::protocol::Names;
use crate::support::{OTHER, clip, lock};

/// How often a line that every call might cause is logged.
const REPEAT_INTERVAL: Duration = Duration::from_secs(60);
/// A caller that hangs up sooner than this has changed its mind, and has not waited in vain.
const PATIENCE: Duration = Duration::from_secs(1);

thread_local! {
    /// The recorder whose download this thread is reading, if a cut may yet be resumed.
    static RESUMABLE: Cell<Option<u64>> = const { Cell::new(None) };
}

#[derive(Debug)]
pub(crate) struct Recorder {
    id: u64,
    service: Arc<str>,
    is_server: bool,
    /// Opened by the first call.
    books: Mutex<Option<Box<Books>>>,
    /// Set while no healthy endpoint can get a row: the names of those that have one.
    listed: ArcSwapOption<HashSet<Arc<str>>>,
    /// When each topic was last logged.
    logged: Mutex<BTreeMap<&'static str, Instant>>,
}

/// Where an attempt goes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Destination<'a> {
    pub(crate) node: &'a str,
    /// A fallback's number, or else 0.
    pub(crate) group: usize,
    pub(crate) is_retry: bool,
}

/// One call's part in the count of those that are waiting. It ends on drop.
pub(crate) struct Wait {
    recorder: Arc<Recorder>,
    row: Arc<str>,
    cause: &'static str,
}

impl Drop for Wait {
    fn drop(&mut self) {
        (self.recorder).change(Instant::now(), |books| {
            books.end_wait(&self.row, self.cause)
        });
    }
}

impl Recorder {
    /// The cause of a sleep between attempts, which is no trouble by itself.
    pub(crate) const BACKOFF: &str = "retry";

    pub(crate) fn new(service: Arc<str>, is_server: bool) -> Self {
        Self {
            id: rand::random(),
            service,
            is_server,
            books: Mutex::default(),
            listed: ArcSwapOption::empty(),
            logged: Mutex::default(),
        }
    }

    fn change<R>(&self, now: Instant, f: impl FnOnce(&mut Books) -> R) -> R {
        let mut guard = lock(&self.books);
        let books = guard.get_or_insert_with(|| Box::new(Books::new(now)));
        books.advance(now);
        let result = f(books);
        if std::mem::take(&mut books.have_rows_changed) {
            let is_full = books.rows.len() >= MAX_ROWS;
            let names = is_full.then(|| Arc::new(books.rows.keys().cloned().collect()));
            self.listed.store(names);
        }
        let news = std::mem::take(&mut books.troubles.news);
        drop(guard);
        news.iter().for_each(|news| news.log(&self.service));
        result
    }

    /// A server is one node, whatever its callers name it.
    fn public<'a>(&self, to: Destination<'a>) -> Destination<'a> {
        let node = if self.is_server { "" } else { to.node };
        let node = Names::new().with_node(node).public_node();
        Destination { node, ..to }
    }

    #[inline]
    fn lane(&self, node: NodeId) -> lane::Key {
        (self.id, Some(node).filter(|_| !self.is_server))
    }

    /// Counts a first attempt that has succeeded. If this says no, call [`time`](Self::time).
    #[inline]
    pub(crate) fn count(&self, node: NodeId, sent: Instant) -> bool {
        lane::count(self.lane(node), sent)
    }

    /// Enters the success of a call that `started` then, and whose last attempt was `sent` then.
    #[cold]
    pub(crate) fn time(&self, node: NodeId, to: Destination<'_>, started: Instant, sent: Instant) {
        let (mut key, mut to) = (self.lane(node), self.public(to));
        // Retries and fallbacks are counted exactly, so no lane takes them.
        let is_plain = !to.is_retry && to.group == 0;
        if (self.listed.load().as_ref()).is_some_and(|listed| !listed.contains(to.node)) {
            (key.1, to.node) = (None, OTHER);
            if is_plain && lane::count(key, sent) {
                return;
            }
        }
        let now = Instant::now();
        let times = [now - sent, now - started];
        if !is_plain {
            return self.change(now, |books| books.succeed(to, times, 1));
        }
        let last = lane::take(key);
        let untimed = self.change(now, |books| {
            books.succeed(to, times, last.as_ref().map_or(1, lane::Lane::weight));
            books.lane(to, last.as_ref().map(|last| &last.untimed))
        });
        lane::renew(key, last, untimed, now);
    }

    /// Takes from events what the engine does not see.
    pub(crate) fn hear(&self, event: &EventKind) {
        match event {
            EventKind::Key {
                outcome: "replayed",
            } => self.change(Instant::now(), |books| books.calls.succeed(1)),
            EventKind::Key {
                outcome: "unknown" | "lost",
            } => self.note(Kind::UnknownOutcome, "", None),
            // The request for the rest takes the place of the call that was cut.
            EventKind::Resuming { .. } => self.change(Instant::now(), Books::retract_call),
            EventKind::Injected {} => self.note(Kind::Injecting, "", None),
            _ => {}
        }
    }

    pub(crate) fn fail_attempt(
        &self,
        to: Destination<'_>,
        failure: &Failure,
        took: Duration,
        now: Instant,
    ) {
        let kind = kind_of_attempt(failure, took);
        let hint = failure.hint().filter(|_| kind == Some(Kind::Throttled));
        let advice = hint.map(|wait| format!("it asks for a wait of {}", age(wait)));
        let sign = Sign {
            // A balancer soon avoids a dead replica, which then has few attempts to fail.
            is_grave: failure.category() == Category::Connection
                && failure.effect() == Effect::NotApplied,
            detail: advice.as_deref(),
            ..Sign::of(failure.code())
        };
        // A server's one attempt is its call.
        if !self.is_server {
            self.change(now, |books| {
                books.fail_attempt(self.public(to), kind, sign, Some(took))
            });
        }
    }

    pub(crate) fn fail_call(
        &self,
        failure: &Failure,
        error: Option<&Error>,
        took: Duration,
        now: Instant,
    ) {
        let is_passing = error.is_some_and(|error| error.retry_after().is_some());
        let kind = match error.map(Error::kind) {
            Some(ErrorKind::Overloaded) => Some(Kind::Shedding),
            Some(ErrorKind::StoreUnavailable) if failure.code() == "StoreUnavailable" => {
                Some(Kind::StoreDown)
            }
            Some(ErrorKind::Denied) => is_passing.then_some(Kind::GovernanceDown),
            Some(
                ErrorKind::KeyInvalid
                | ErrorKind::KeyReused
                | ErrorKind::KeyInFlight
                | ErrorKind::OutcomeUnknown
                | ErrorKind::ResultGone,
            ) => None,
            _ => kind_of_attempt(failure, took).map(|_| Kind::GivingUp),
        };
        self.change(now, |books| {
            books.fail_call(kind, failure.code(), Some(took))
        });
    }

    /// Enters a call that was turned away before it came to the layers.
    pub(crate) fn shed(&self, code: &str) {
        self.change(Instant::now(), |books| {
            books.fail_call(Some(Kind::Shedding), code, None)
        });
    }

    /// Turns a success into a failure, because its body was cut.
    pub(crate) fn cut(&self, node: &str, failure: &Failure) {
        let (code, kind) = (failure.code(), kind_of_attempt(failure, Duration::ZERO));
        let to = self.public(Destination {
            node,
            ..Destination::default()
        });
        self.change(Instant::now(), |books| {
            let to = books.known(to);
            books.retract_attempt(to);
            if !self.is_server {
                books.fail_attempt(to, kind, Sign::of(code), None);
            }
        });
        if RESUMABLE.get() != Some(self.id) {
            self.cut_call(failure);
        }
    }

    /// The part of [`cut`](Self::cut) that is about the whole call.
    pub(crate) fn cut_call(&self, failure: &Failure) {
        let kind = kind_of_attempt(failure, Duration::ZERO).map(|_| Kind::GivingUp);
        self.change(Instant::now(), |books| {
            books.retract_call();
            books.fail_call(kind, failure.code(), None);
        });
    }

    /// Runs `read`, in which a cut fails only its attempt. If the download then goes no further,
    /// call [`cut_call`](Self::cut_call).
    #[cfg_attr(not(feature = "http-core"), allow(dead_code))]
    pub(crate) fn while_resumable<R>(&self, read: impl FnOnce() -> R) -> R {
        let outer = RESUMABLE.replace(Some(self.id));
        let result = read();
        RESUMABLE.set(outer);
        result
    }

    /// Notes a sign of trouble that is about no one endpoint.
    pub(crate) fn note(&self, kind: Kind, code: &str, detail: Option<&str>) {
        let sign = Sign {
            detail: detail.map(clip),
            ..Sign::of(code)
        };
        self.change(Instant::now(), |books| books.note(kind, sign));
    }

    pub(crate) fn wait(
        self: &Arc<Self>,
        at: Destination<'_>,
        cause: &'static str,
        now: Instant,
    ) -> Wait {
        let is_trouble = cause != Self::BACKOFF;
        Wait {
            row: self.change(now, |books| {
                books.begin_wait(self.public(at), cause, is_trouble)
            }),
            recorder: self.clone(),
            cause,
        }
    }

    /// Whether a line on `topic` is due. It then counts as logged.
    pub(crate) fn may_log(&self, topic: &'static str) -> bool {
        let (now, mut logged) = (Instant::now(), lock(&self.logged));
        let is_due = logged
            .get(topic)
            .is_none_or(|at| now - *at >= REPEAT_INTERVAL);
        if is_due {
            logged.insert(topic, now);
        }
        is_due
    }

    pub(crate) fn is_in_use(&self) -> bool {
        lock(&self.books).is_some()
    }

    /// The figures and the troubles, under the `limits` that are in force.
    pub(crate) fn read(&self, limits: Vec<Limit>) -> (ServiceStatus, Vec<Trouble>) {
        let awaited = |endpoint: &str, cause: &str| {
            let mut limits = limits
                .iter()
                .filter(|it| it.endpoint == endpoint && it.cause == cause);
            limits.next().map(|limit| format!("they wait for {limit}"))
        };
        let read = |books: &mut Books| {
            books.collect();
            (
                books.calls.figures(),
                books.endpoints(),
                books.describe(&self.service, awaited),
            )
        };
        let (calls, mut endpoints, troubles) = match self.is_in_use() {
            true => self.change(Instant::now(), read),
            false => (Series::default().figures(), Vec::new(), Vec::new()),
        };
        endpoints.retain(|_| !self.is_server);
        let status = ServiceStatus {
            service: self.service.to_string(),
            side: if self.is_server { "server" } else { "client" }.into(),
            calls,
            endpoints,
            limits,
        };
        (status, troubles)
    }
}

/// `None` where the request or its caller is at fault.
fn kind_of_attempt(failure: &Failure, took: Duration) -> Option<Kind> {
    match (failure.code(), failure.category()) {
        (Failure::FALLBACK_UNAUTHORIZED, _) => Some(Kind::FallbackKey),
        (Failure::FALLBACK_CANNOT_SERVE, _) => Some(Kind::FallbackUnfit),
        ("model_request_too_large", _) => None,
        (Causes::CANCELLED, _) if took < PATIENCE => None,
        (_, Category::Throttled) => Some(Kind::Throttled),
        (_, Category::Client) => failure.is_about_quota().then_some(Kind::QuotaSpent),
        _ => Some(Kind::Failing),
    }
}
