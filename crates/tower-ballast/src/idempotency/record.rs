//! What a [`Store`](super::Store) keeps, and what it is asked.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use crate::policy::IdempotencySettings;
use sha2::{Digest, Sha256};

/// The full name of one piece of work. Equal names in different services or scopes are unrelated.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    service: Arc<str>,
    scope: Arc<str>,
    name: Arc<str>,
}

impl Key {
    /// The most characters in a name or a scope.
    pub const MAX_LEN: usize = 255;

    /// A key from its parts. The scope is empty where the policy says `scope = "none"`.
    pub fn new(
        service: impl Into<Arc<str>>,
        scope: impl Into<Arc<str>>,
        name: impl Into<Arc<str>>,
    ) -> Self {
        Self {
            service: service.into(),
            scope: scope.into(),
            name: name.into(),
        }
    }

    /// The service whose policy made the claim.
    pub fn service(&self) -> &str {
        &self.service
    }

    /// Whose key it is, such as a tenant.
    pub fn scope(&self) -> &str {
        &self.scope
    }

    /// What the caller sent.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A key for one outgoing call of this work: the same on every run, and different for each
    /// service, scope, key and `step`. It is 64 hexadecimal digits, and stable across releases.
    pub fn derive(&self, step: &str) -> String {
        let parts = [
            "ballast-derived-key-1",
            &self.service,
            &self.scope,
            &self.name,
            step,
        ];
        Fingerprint::of(parts)
            .0
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }
}

/// A digest of a request, which binds a key to the request that first used it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint([u8; 32]);

impl Fingerprint {
    /// The SHA-256 digest of `parts`. Moving a byte from one part to the next changes it.
    pub fn of(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut digest = Sha256::new();
        for part in parts {
            digest.update((part.as_ref().len() as u64).to_be_bytes());
            digest.update(part);
        }
        Self(digest.finalize().into())
    }

    /// The bytes to store.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl From<[u8; 32]> for Fingerprint {
    fn from(stored: [u8; 32]) -> Self {
        Self(stored)
    }
}

/// One bid to do a key's work.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Claim {
    /// The work's name.
    pub key: Key,
    /// The request's digest.
    pub fingerprint: Fingerprint,
    /// The fencing token: positive, and drawn at random for each claim, so that the claimant knows
    /// it even when the store's answer is lost. Only the current token may change a record.
    pub token: i64,
    /// Whether the work may run again after a lost owner or an unknown end.
    pub rerun: bool,
    /// The governance subject whose data the result holds.
    pub subject: Option<Arc<str>>,
    /// How long the claim lasts without being renewed.
    pub lease: Duration,
    /// How long a settled record is kept.
    pub ttl: Duration,
    /// The most bytes of result to keep. [`Claim::fit`] applies it.
    pub max_result: usize,
}

impl Claim {
    /// A claim with a fresh token and the default settings, for work that must not run again.
    pub fn new(key: Key, fingerprint: Fingerprint) -> Self {
        let settings = IdempotencySettings::built_in();
        Self {
            key,
            fingerprint,
            token: rand::random_range(1..=i64::MAX),
            rerun: false,
            subject: None,
            lease: settings.lease,
            ttl: settings.ttl,
            max_result: settings.max_result,
        }
    }

    /// Turns a result that is over the limit into [`Ending::TooLarge`].
    pub fn fit(&self, ending: Ending) -> Ending {
        match ending {
            Ending::Done(result) if result.len() > self.max_result => Ending::TooLarge,
            ending => ending,
        }
    }
}

/// How a claim ends. A store needs only its [`state`](Self::state) and [`result`](Self::result).
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// The work ran; repeats get these bytes, through the [`Codec`](super::Codec).
    Done(Vec<u8>),
    /// The work ran, and its result is too large to keep.
    TooLarge,
    /// The work ran, and there is no result to give.
    NoResult,
    /// The work may have happened.
    Unknown,
    /// The work did not happen, and the key is free.
    Released,
}

impl Ending {
    /// The state in which this leaves a record, if it leaves one.
    pub fn state(&self) -> Option<State> {
        match self {
            Self::Done(_) => Some(State::Done),
            Self::TooLarge => Some(State::TooLarge),
            Self::NoResult => Some(State::NoResult),
            Self::Unknown => Some(State::Unknown),
            Self::Released => None,
        }
    }

    /// The bytes to keep.
    pub fn result(&self) -> Option<&[u8]> {
        match self {
            Self::Done(result) => Some(result),
            _ => None,
        }
    }
}

/// Leaves out the result, which is the user's data.
impl fmt::Debug for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.state().map_or("released", State::as_str))
    }
}

/// Where a key's work stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// An owner holds a lease on it.
    Running,
    /// It ran, and its result is kept.
    Done,
    /// It ran, and its result was too large to keep.
    TooLarge,
    /// It ran, and there is no result to give.
    NoResult,
    /// It ran, and its result was removed when consent was withdrawn.
    Purged,
    /// It may have happened: it ended that way, or its owner's lease ran out.
    Unknown,
}

impl State {
    /// Every state.
    pub const ALL: &[Self] = &[
        Self::Running,
        Self::Done,
        Self::TooLarge,
        Self::NoResult,
        Self::Purged,
        Self::Unknown,
    ];

    /// The name that is stored and shown.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Done => "done",
            Self::TooLarge => "too-large",
            Self::NoResult => "no-result",
            Self::Purged => "purged",
            Self::Unknown => "unknown",
        }
    }

    /// The state with this name.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL
            .iter()
            .copied()
            .find(|state| state.as_str() == name)
    }
}

/// What a store knows about one key, apart from its result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Record {
    /// The work's name.
    pub key: Key,
    /// The digest of the request that claimed it.
    pub fingerprint: Fingerprint,
    /// The token of the latest claim.
    pub token: i64,
    /// Its state now. A lease that has run out shows as [`State::Unknown`].
    pub state: State,
    /// When the latest claim was made.
    pub claimed_at: SystemTime,
}

impl Record {
    /// A record from what a store holds.
    pub fn new(
        key: Key,
        fingerprint: Fingerprint,
        token: i64,
        state: State,
        claimed_at: SystemTime,
    ) -> Self {
        Self {
            key,
            fingerprint,
            token,
            state,
            claimed_at,
        }
    }
}

/// Which records to list. The default is the first 1,000 of all.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Filter {
    /// Only this service's.
    pub service: Option<String>,
    /// Only this scope's.
    pub scope: Option<String>,
    /// Only those with this name.
    pub name: Option<String>,
    /// Only those in this state.
    pub state: Option<State>,
    /// At most this many.
    pub limit: u32,
}

impl Default for Filter {
    fn default() -> Self {
        Self {
            service: None,
            scope: None,
            name: None,
            state: None,
            limit: 1000,
        }
    }
}
