use std::any::Any;
use std::cell::Cell;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{self, Poll};
use std::time::Duration;

use pin_project::{pin_project, pinned_drop};
use tokio::time::Instant;

use crate::governance::Reliance;
use crate::idempotency::Trail;
use crate::local;
use crate::outcome::Report;

thread_local! {
    // Two cells, so that a timeout can narrow the deadline without touching a reference count.
    // `None` is outside any scope, where the deadline is the one that the process has inherited.
    static DEADLINE: Cell<Option<Option<Instant>>> = const { Cell::new(None) };
    // Saves a look at `FACTS`, which costs more because it has a destructor.
    static HAS_FACTS: Cell<bool> = const { Cell::new(false) };
    static FACTS: Cell<Option<Arc<Facts>>> = const { Cell::new(None) };
}

/// Which calls go first when they have to wait, and are turned away last when a queue is full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Work that can wait, such as a batch.
    Low,
    /// Any call that does not say.
    #[default]
    Normal,
    /// Work that somebody is waiting for.
    High,
}

#[derive(Clone, Default)]
struct Facts {
    priority: Option<Priority>,
    run_id: Option<Arc<str>>,
    subject: Option<Arc<str>>,
    tier: Option<u8>,
    /// What governance keeps from a call's admission for its attempts.
    audit: Option<Arc<dyn Any + Send + Sync>>,
    /// Set when a call made in this context gives up, so that a server can tell its own caller.
    gave_up: Option<Arc<AtomicBool>>,
    on_cancel: Option<Arc<OnCancel>>,
    /// Set when a call made in this context begins work that is not safe to repeat.
    unsafe_work: Option<Arc<AtomicBool>>,
    /// The checks of governance layers further out, which a call repeats after a wait.
    checks: Option<Arc<dyn Any + Send + Sync>>,
    trails: Option<Arc<TrailOf>>,
    reliance: Option<Arc<Reliance>>,
}

type TrailOf = dyn Fn(&str) -> Arc<dyn Trail> + Send + Sync;

type OnCancel = dyn Fn(&Report) + Send + Sync;

/// The deadline, run id and governance subject of the work in hand.
///
/// A context is ambient while a layer polls its inner future, as a tracing span is, so a handler's
/// outgoing calls inherit the deadline of the incoming one. It does not follow `tokio::spawn` or a
/// `Buffer` by itself: wrap the spawned future in [`scope`](Self::scope), and put the layers above
/// the buffer.
///
/// ```
/// use std::time::Duration;
/// use tower_ballast::Context;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let context = Context::current().with_run_id("nightly").with_timeout(Duration::from_secs(30));
/// let task = tokio::spawn(context.scope(async {
///     // Calls made here share those 30 seconds.
///     assert_eq!(Context::current().run_id(), Some("nightly"));
/// }));
/// task.await.unwrap();
/// # }
/// ```
#[derive(Clone, Default)]
pub struct Context {
    deadline: Option<Instant>,
    facts: Option<Arc<Facts>>,
}

impl Context {
    /// The ambient context. Outside any layer or [`scope`](Self::scope) it is empty, but for the
    /// deadline in the variable `BALLAST_DEADLINE`, which a job's step is given.
    #[inline]
    pub fn current() -> Self {
        let facts = if local::get(&HAS_FACTS) {
            Self::ambient_facts()
        } else {
            None
        };
        Self {
            deadline: deadline(),
            facts,
        }
    }

    fn ambient_facts() -> Option<Arc<Facts>> {
        let facts = FACTS.try_with(|cell| {
            let facts = cell.take();
            cell.set(facts.clone());
            facts
        });
        facts.unwrap_or(None)
    }

    /// Shortens the deadline to `deadline`. A later one changes nothing.
    #[must_use]
    pub fn with_deadline(mut self, deadline: Instant) -> Self {
        self.deadline = earliest(self.deadline, Some(deadline));
        self
    }

    /// Shortens the deadline to `timeout` from now. A later one changes nothing.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.deadline = earliest(self.deadline, Instant::now().checked_add(timeout));
        self
    }

    /// Drops the deadline, for background work that is meant to outlive the caller.
    #[must_use]
    pub fn without_deadline(mut self) -> Self {
        self.deadline = None;
        self
    }

    /// Names the pipeline run that calls belong to.
    #[must_use]
    pub fn with_run_id(mut self, run_id: impl Into<Arc<str>>) -> Self {
        self.facts_mut().run_id = Some(run_id.into());
        self
    }

    /// Names the person or community whose data calls carry.
    #[must_use]
    pub fn with_subject(mut self, subject: impl Into<Arc<str>>) -> Self {
        self.facts_mut().subject = Some(subject.into());
        self
    }

    /// Sets the `retry.tier` on the spans of attempts, for a runner that repeats whole steps.
    /// Default: 1.
    #[must_use]
    pub fn with_tier(mut self, tier: u8) -> Self {
        self.facts_mut().tier = Some(tier);
        self
    }

    /// Sets the priority of calls, in place of the policy's.
    #[must_use]
    pub fn with_priority(mut self, priority: Priority) -> Self {
        self.facts_mut().priority = Some(priority);
        self
    }

    /// Gives `hook` the report of each call that is dropped before it has a result. That is the only
    /// way to learn whether such a call had been sent.
    #[must_use]
    pub fn on_cancel(mut self, hook: impl Fn(&Report) + Send + Sync + 'static) -> Self {
        self.facts_mut().on_cancel = Some(Arc::new(hook));
        self
    }

    /// Not public API: sets `flag` when a call begins work that is not safe to repeat.
    #[doc(hidden)]
    #[must_use]
    pub fn noting_unsafe_work(mut self, flag: Arc<AtomicBool>) -> Self {
        self.facts_mut().unsafe_work = Some(flag);
        self
    }

    #[inline]
    pub(crate) fn note_work(is_unsafe: impl FnOnce() -> bool) {
        if let Some(flag) = Self::ambient(|facts| &facts.unsafe_work)
            && is_unsafe()
        {
            flag.store(true, Ordering::Relaxed);
        }
    }

    /// Not public API: gives a trail, by its service's name, to each write that has endpoints to choose from.
    #[doc(hidden)]
    #[must_use]
    pub fn with_trails(
        mut self,
        trail_of: impl Fn(&str) -> Arc<dyn Trail> + Send + Sync + 'static,
    ) -> Self {
        self.facts_mut().trails = Some(Arc::new(trail_of));
        self
    }

    pub(crate) fn trail_of(service: &str) -> Option<Arc<dyn Trail>> {
        Some(Self::ambient(|facts| &facts.trails)?(service))
    }

    pub(crate) fn set_checks(&mut self, checks: Option<Arc<dyn Any + Send + Sync>>) {
        self.facts_mut().checks = checks;
    }

    #[inline]
    pub(crate) fn checks<T: Any + Send + Sync>() -> Option<Arc<T>> {
        Self::ambient(|facts| &facts.checks)?.downcast().ok()
    }

    #[inline]
    fn ambient<T: Clone>(fact: impl FnOnce(&Facts) -> &Option<T>) -> Option<T> {
        let facts = local::get(&HAS_FACTS).then(Self::ambient_facts)??;
        fact(&facts).clone()
    }

    pub(crate) fn note_cancelled(&self, report: &Report) {
        if let Some(hook) = self
            .facts
            .as_ref()
            .and_then(|facts| facts.on_cancel.as_ref())
        {
            hook(report);
        }
    }

    /// The priority of calls, if one was set.
    pub fn priority(&self) -> Option<Priority> {
        self.facts.as_ref()?.priority
    }

    /// Replaces the deadline with one that has already taken it into account.
    #[inline]
    pub(crate) fn until(self, deadline: Option<Instant>) -> Self {
        Self { deadline, ..self }
    }

    pub(crate) fn tier(&self) -> u8 {
        self.facts
            .as_ref()
            .and_then(|facts| facts.tier)
            .unwrap_or(1)
    }

    /// When the caller stops waiting.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// The pipeline run that calls belong to.
    pub fn run_id(&self) -> Option<&str> {
        self.facts.as_ref()?.run_id.as_deref()
    }

    /// The person or community whose data calls carry.
    pub fn subject(&self) -> Option<&str> {
        self.facts.as_ref()?.subject.as_deref()
    }

    /// Makes this the ambient context whenever `future` is polled.
    ///
    /// A layer reads the context in `Service::call`, so make the call inside the future:
    /// `scope(service.oneshot(request))`, not `scope(service.call(request))`.
    #[inline]
    pub fn scope<F: IntoFuture>(self, future: F) -> Scoped<F::IntoFuture> {
        Scoped {
            context: self,
            future: Some(future.into_future()),
        }
    }

    /// Makes this the ambient context while `f` runs.
    #[inline(always)]
    pub(crate) fn enter<R>(&mut self, f: impl FnOnce() -> R) -> R {
        struct Exit<'a>(&'a mut Option<Arc<Facts>>);
        impl Drop for Exit<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                swap_with_ambient(self.0);
            }
        }
        swap_with_ambient(&mut self.facts);
        let _exit = Exit(&mut self.facts);
        within_deadline(self.deadline, f)
    }

    /// Starts noting whether any call made in this context gives up.
    #[cfg(feature = "http-core")]
    pub(crate) fn watching_nested_calls(mut self) -> Self {
        self.facts_mut().gave_up = Some(Arc::default());
        self
    }

    #[cfg(feature = "http-core")]
    pub(crate) fn nested_call_gave_up(&self) -> bool {
        self.gave_up()
            .is_some_and(|flag| flag.load(Ordering::Relaxed))
    }

    pub(crate) fn note_gave_up(&self) {
        if let Some(flag) = self.gave_up() {
            flag.store(true, Ordering::Relaxed);
        }
    }

    fn gave_up(&self) -> Option<&AtomicBool> {
        self.facts.as_ref()?.gave_up.as_deref()
    }

    pub(crate) fn set_audit(&mut self, audit: Arc<dyn Any + Send + Sync>) {
        self.facts_mut().audit = Some(audit);
    }

    pub(crate) fn audit<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.facts.as_ref()?.audit.clone()?.downcast().ok()
    }

    pub(crate) fn set_reliance(&mut self, reliance: Arc<Reliance>) {
        self.facts_mut().reliance = Some(reliance);
    }

    pub(crate) fn reliance(&self) -> Option<Arc<Reliance>> {
        self.facts.as_ref()?.reliance.clone()
    }

    fn facts_mut(&mut self) -> &mut Facts {
        Arc::make_mut(self.facts.get_or_insert_default())
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The subject names a person, so it stays out of logs.
        f.debug_struct("Context")
            .field("deadline", &self.deadline)
            .field("run_id", &self.run_id())
            .finish_non_exhaustive()
    }
}

/// A future that is polled within a [`Context`]. See [`Context::scope`].
#[pin_project(PinnedDrop)]
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct Scoped<F> {
    context: Context,
    #[pin]
    future: Option<F>,
}

impl<F: Future> Future for Scoped<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let future = this.future.as_pin_mut().expect("taken only by `drop`");
        this.context.enter(|| future.poll(cx))
    }
}

/// A call that is cancelled reports that as it is dropped, and needs its context for it.
#[pinned_drop]
impl<F> PinnedDrop for Scoped<F> {
    #[inline]
    fn drop(self: Pin<&mut Self>) {
        let mut this = self.project();
        if this.context.facts.is_some() {
            this.context.enter(|| this.future.set(None));
        }
    }
}

#[inline(always)]
fn swap_with_ambient(facts: &mut Option<Arc<Facts>>) {
    fn swap(facts: &mut Option<Arc<Facts>>) {
        HAS_FACTS.set(facts.is_some());
        // Fails only while the thread is ending, when there is nothing left to inherit.
        let _ = FACTS.try_with(|cell| *facts = cell.replace(facts.take()));
    }
    if facts.is_some() || local::get(&HAS_FACTS) {
        swap(facts);
    }
}

/// The ambient deadline.
#[inline]
pub(crate) fn deadline() -> Option<Instant> {
    local::get(&DEADLINE).unwrap_or_else(super::inherited::deadline)
}

/// Whether `deadline` has come. A drop from then on is a timeout, whoever does the dropping.
pub(crate) fn has_expired(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}

/// Makes `deadline` the ambient one while `f` runs.
#[inline(always)]
pub(crate) fn within_deadline<R>(deadline: Option<Instant>, f: impl FnOnce() -> R) -> R {
    struct Restore(Option<Option<Instant>>);
    impl Drop for Restore {
        #[inline(always)]
        fn drop(&mut self) {
            local::set(&DEADLINE, self.0);
        }
    }
    let _restore = Restore(local::get(&DEADLINE));
    local::set(&DEADLINE, Some(deadline));
    f()
}

/// The earlier of two limits, where `None` is no limit.
#[inline]
pub(crate) fn earliest<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        (a, b) => a.or(b),
    }
}
