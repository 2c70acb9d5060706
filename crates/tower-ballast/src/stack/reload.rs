//! Puts edited policy files in force.
//!
//! The files are read again twice a second. Unlike the system's notifications, that also works for
//! network and container mounts, and through any arrangement of renames and symbolic links.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::Policies;
use crate::event::EventKind;
use crate::outcome::BoxError;
use crate::policy::{Origin, PolicyError, PolicySet, Problem, Snapshot};

const INTERVAL: Duration = Duration::from_millis(500);

/// Keeps [`Policies::watch`] going until it is dropped.
#[derive(Debug)]
#[must_use = "watching stops when this is dropped"]
pub struct Watch {
    requests: mpsc::SyncSender<()>,
}

impl Watch {
    /// Has the files loaded even if they have not changed, as a program should on SIGHUP. They meet
    /// the same checks as after a change. It returns at once, and the result is an [`Event`](crate::Event).
    pub fn reload(&self) {
        // A request that is still waiting will read the same files.
        let _ = self.requests.try_send(());
    }
}

impl Policies {
    /// Loads the files again whenever they change, within about a second, on a thread of its own.
    ///
    /// Breakers and budgets keep their state. If the files have an error, or a service that is in
    /// use has lost its file, the old settings stay. They also stay if the files merely leave out a
    /// safeguard, such as `[governance]`, as half-written ones would: turn it off in so many words.
    /// Either way an [`Event`](crate::Event) is logged and sent to
    /// subscribers.
    ///
    /// Fails if the policies were not loaded from a file or a folder.
    ///
    /// ```no_run
    /// # fn main() -> Result<(), tower_ballast::BoxError> {
    /// let policies = tower_ballast::Policies::load("config")?;
    /// let _watch = policies.watch()?;
    /// # Ok(()) }
    /// ```
    pub fn watch(&self) -> Result<Watch, PolicyError> {
        self.watch_with(|_| Ok(()))
    }

    /// Like [`watch`](Self::watch), but also rejects what `check` refuses. Give it the checks that
    /// your program makes when it starts.
    pub fn watch_with(
        &self,
        check: impl Fn(&PolicySet) -> Result<(), BoxError> + Send + 'static,
    ) -> Result<Watch, PolicyError> {
        let mut reloader = Reloader::new(self.clone(), Box::new(check))?;
        let (requests, requested) = mpsc::sync_channel(1);
        let watch = move || {
            loop {
                match requested.recv_timeout(INTERVAL) {
                    Ok(()) => {
                        reloader.forget_verdict();
                        thread::sleep(INTERVAL);
                        reloader.look();
                    }
                    Err(RecvTimeoutError::Timeout) => reloader.look(),
                    Err(RecvTimeoutError::Disconnected) => break,
                }
            }
        };
        match thread::Builder::new()
            .name("ballast-reload".to_owned())
            .spawn(watch)
        {
            Ok(_) => Ok(Watch { requests }),
            Err(error) => Err(Problem::error(format!("cannot start watching: {error}")).into()),
        }
    }
}

type Check = Box<dyn Fn(&PolicySet) -> Result<(), BoxError> + Send>;

struct Reloader {
    policies: Policies,
    check: Check,
    origin: Origin,
    set: PolicySet,
    /// The files at the last look, when they were last acted on, and when they were last accepted.
    seen: Snapshot,
    judged: Snapshot,
    accepted: Snapshot,
}

impl Reloader {
    fn new(policies: Policies, check: Check) -> Result<Self, PolicyError> {
        let set = policies.current_set();
        let origin = set
            .origin
            .clone()
            .filter(|origin| origin.path.is_file() || origin.path.is_dir());
        let origin = origin.ok_or_else(|| {
            Problem::error("only policies from a file or a folder can be watched")
        })?;
        let seen = origin.snapshot(&set);
        // The files may have changed since they were loaded.
        let unchanged = origin.load().is_ok_and(|now| now.iter().eq(set.iter()));
        let judged = if unchanged {
            seen.clone()
        } else {
            Snapshot::default()
        };
        Ok(Reloader {
            policies,
            check,
            origin,
            set,
            accepted: seen.clone(),
            seen,
            judged,
        })
    }

    /// Acts on a change once it has stood for two looks, so as not to load a file half written.
    fn look(&mut self) {
        let now = self.origin.snapshot(&self.set);
        let settled = now == self.seen;
        self.seen = now;
        if !settled || self.seen == self.judged {
            return;
        }
        let loaded = self.load().and_then(|set| {
            self.seen.refuse_lost_forbids(&self.accepted)?;
            set.refuse_omitted_safeguards(&self.policies.current_set())?;
            Ok(set)
        });
        if self.origin.snapshot(&self.set) == self.seen {
            self.apply(loaded);
        }
    }

    /// Has the next look act on the files, if they stand as they do now.
    fn forget_verdict(&mut self) {
        self.seen = self.origin.snapshot(&self.set);
        self.judged = Snapshot::default();
    }

    fn load(&self) -> Result<PolicySet, PolicyError> {
        self.seen.refuse_emptied(&self.accepted)?;
        let set = self.origin.load()?;
        (self.check)(&set).map_err(|why| Problem::error(why.to_string()))?;
        Ok(set)
    }

    fn apply(&mut self, loaded: Result<PolicySet, PolicyError>) {
        self.judged = self.seen.clone();
        let event = match loaded.and_then(|set| self.policies.replace(set.clone()).map(|()| set)) {
            Ok(set) => {
                for warning in set.warnings() {
                    tracing::warn!("{warning}");
                }
                (self.set, self.accepted) = (set, self.seen.clone());
                EventKind::PolicyReloaded
            }
            Err(error) => EventKind::PolicyRejected {
                reason: error.to_string(),
            },
        };
        self.policies.emit(event);
    }
}

#[cfg(test)]
mod tests;
