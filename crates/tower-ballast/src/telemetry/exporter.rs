//! Finds out whether the subscriber does more with spans than a plain logger does.
//!
//! `tracing` cannot list a subscriber's layers, and a test for one exporter's type would miss its other
//! versions. But the logger of `tracing-subscriber` never reads a field whose name begins with `log.`,
//! and an exporter reads every field. So one span on each thread has such a field, which notes whether
//! it was read. If the logger did read it, the only cost would be spans for every call.

use std::cell::Cell;
use std::fmt;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

use tracing::field::{DebugValue, debug};
use tracing_core::{Callsite, Interest, Kind, Level, Metadata};

/// Grows whenever a subscriber is installed or reloaded.
static GENERATION: AtomicU64 = AtomicU64::new(1);

thread_local! {
    /// The generation that was last probed, and whether the probe was read.
    static FOUND: Cell<(u64, bool)> = const { Cell::new((0, false)) };
}

/// True until a probe has shown otherwise, so that no span is lost meanwhile.
#[inline]
pub(super) fn may_be_installed() -> bool {
    let (generation, is_installed) = FOUND.get();
    is_installed || generation != GENERATION.load(Ordering::Relaxed)
}

/// The value for the field `log.probe` of a span that is about to be made, if a probe is due.
pub(super) fn probe() -> Option<DebugValue<impl fmt::Debug>> {
    static WATCHING: Once = Once::new();
    WATCHING.call_once(|| tracing_core::callsite::register(&SubscriberWatch));

    let generation = GENERATION.load(Ordering::Relaxed);
    (FOUND.get().0 != generation).then(|| {
        FOUND.set((generation, false));
        debug(fmt::from_fn(move |f| {
            FOUND.set((generation, true));
            f.write_str("true")
        }))
    })
}

/// A callsite that logs nothing. `tracing` tells every callsite when the subscribers change.
struct SubscriberWatch;

impl Callsite for SubscriberWatch {
    fn set_interest(&self, _: Interest) {
        GENERATION.fetch_add(1, Ordering::Relaxed);
    }

    fn metadata(&self) -> &Metadata<'_> {
        static METADATA: Metadata<'static> = tracing_core::metadata! {
            name: "subscriber watch",
            target: super::spans::TARGET,
            level: Level::TRACE,
            fields: &[],
            callsite: &SubscriberWatch,
            kind: Kind::HINT,
        };
        &METADATA
    }
}
