use std::hash::BuildHasher;
use std::sync::LazyLock;

use foldhash::quality::RandomState;

/// Further traits of one request are left out.
pub(crate) const MAX_TRAITS: usize = 64;

/// What may tell one kind of call from another, such as a route, a tenant or a model.
///
/// A waiting breaker or a learned limit holds only calls whose traits are like those of the calls that
/// failed. Each name and value is kept as a 32-bit digest under a key of this process, so a value may
/// be a credential. A trait that differs in every request, such as an id, does no harm. Only the
/// first 64 count.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Traits(Vec<(u32, u32)>);

impl Traits {
    /// The value of a trait that a request does not have. No digest is even.
    pub(crate) const ABSENT: u32 = 0;

    pub(crate) fn new() -> Self {
        Self(Vec::with_capacity(16))
    }

    /// Adds a trait. Several values under one name count as one value.
    pub fn add(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        let (name, value) = (digest(name.as_ref()), digest(value.as_ref()));
        match self.0.iter().position(|(known, _)| *known == name) {
            Some(at) => self.0[at].1 = (self.0[at].1.rotate_left(5) ^ value) | 1,
            None if self.0.len() < MAX_TRAITS => self.0.push((name, value)),
            None => {}
        }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = u32> {
        self.0.iter().map(|(name, _)| *name)
    }

    pub(crate) fn value(&self, name: u32) -> u32 {
        let found = self.0.iter().find(|(known, _)| *known == name);
        found.map_or(Self::ABSENT, |(_, value)| *value)
    }
}

fn digest(bytes: &[u8]) -> u32 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    KEY.hash_one(bytes) as u32 | 1
}
