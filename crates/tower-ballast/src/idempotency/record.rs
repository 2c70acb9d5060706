//! What a [`Store`](super::Store) keeps, and what it is asked.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use super::terms::Terms;
use crate::policy::IdempotencySettings;

/// The full name of one piece of work. Equal names in different services or scopes are unrelated.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    service: Arc<str>,
    scope: Arc<str>,
    name: Arc<str>,
}

impl Key {
    /// The most characters in a name or a scope.
    pub(crate) const MAX_LEN: usize = 255;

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
        hex::encode(Fingerprint::of(parts).0)
    }

    /// What an upstream is sent for a key that has a scope. It has the form of a UUID (RFC 9562,
    /// version 8), which every provider takes, and is stable across releases.
    pub(super) fn for_upstream(&self) -> String {
        let mut id = Fingerprint::of(["ballast-upstream-key-1", &self.scope, &self.name]).0;
        id[6] = id[6] & 0x0f | 0x80;
        id[8] = id[8] & 0x3f | 0x80;
        [0..4, 4..6, 6..8, 8..10, 10..16]
            .map(|part| hex::encode(&id[part]))
            .join("-")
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

    /// Like [`of`](Self::of), but an HMAC under `secret`: without that, no guess can be tested.
    pub fn keyed(secret: &[u8], parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mac = Hmac::<Sha256>::new_from_slice(secret).expect("HMAC takes a key of any length");
        Self(
            mac.chain_update(Self::of(parts).0)
                .finalize()
                .into_bytes()
                .into(),
        )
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

/// One claim to do a key's work.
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
    /// The token of the unknown record that this claim takes over, if it does.
    pub replaces: Option<i64>,
    /// Text for the store to keep with the record and give back as [`Record::terms`].
    pub terms: Option<Arc<str>>,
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
            replaces: None,
            terms: None,
            subject: None,
            lease: settings.lease,
            ttl: settings.ttl,
            max_result: settings.max_result,
        }
    }

    /// The ending to store. A result that is over the limit is [`Ending::TooLarge`]. A claim that took
    /// over unknown work cannot free the key, since the earlier run may still have happened.
    pub fn fit(&self, ending: Ending) -> Ending {
        match ending {
            Ending::Done(result) if result.len() > self.max_result => Ending::TooLarge,
            Ending::Released if self.replaces.is_some() => Ending::Unknown,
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
    /// The latest claim's [`terms`](Claim::terms): digests of the request's headers and credentials,
    /// and where it was sent. An older record may have none.
    pub terms: Option<Arc<str>>,
}

impl Record {
    /// A record from what a store holds.
    pub fn new(
        key: Key,
        fingerprint: Fingerprint,
        token: i64,
        state: State,
        claimed_at: SystemTime,
        terms: Option<Arc<str>>,
    ) -> Self {
        Self {
            key,
            fingerprint,
            token,
            state,
            claimed_at,
            terms,
        }
    }

    /// The key that a client sent upstream for this work, by which to look it up there.
    pub fn upstream_key(&self) -> String {
        let replaced = self.parsed_terms().and_then(|terms| terms.upstream_key);
        replaced.unwrap_or_else(|| self.key.name().to_owned())
    }

    /// The node that the work was sent to, if that is known.
    pub fn sent_to(&self) -> Option<String> {
        self.parsed_terms()?.sent_to.filter(|node| !node.is_empty())
    }

    /// The request's [`path`](super::Codec::path), such as `POST /orders`. It is not kept for a call
    /// that has a governance subject.
    pub fn path(&self) -> Option<String> {
        self.parsed_terms()?.path
    }

    /// Whether the work relied on `subject`'s consent in a way that [`Claim::subject`] does not show, as
    /// in an outgoing call. [`Store::purge`](super::Store::purge) covers such a record too.
    pub fn relied_on(&self, subject: &str) -> bool {
        (self.parsed_terms())
            .is_some_and(|terms| terms.grants.iter().any(|it| it.subject() == Some(subject)))
    }

    /// The [run](crate::Context::with_run_id) that made the latest claim.
    pub fn run_id(&self) -> Option<String> {
        self.parsed_terms()?.run_id
    }

    /// Why the outcome is unknown: the code of the work's failure, or `NoEnding` if its process stored
    /// none, as after a crash.
    pub fn cause(&self) -> Option<String> {
        let terms = self
            .parsed_terms()
            .filter(|_| self.state == State::Unknown)?;
        Some(terms.cause.unwrap_or_else(|| "NoEnding".into()))
    }

    fn parsed_terms(&self) -> Option<Terms> {
        Terms::parse(self.terms.as_deref()?).ok()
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
