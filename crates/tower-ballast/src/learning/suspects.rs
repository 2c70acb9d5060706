//! Which calls are like those that have been failing.
//!
//! For each trait it keeps the values that failing calls have had. A call is like them if every one of
//! its values is among those. So when tenants `a` and `b` fail, tenant `c` is not held back. If `c`
//! fails too it joins them, and so a fault of the whole node soon covers every call.

use std::time::Duration;

use tokio::time::Instant;

use crate::protocol::{MAX_TRAITS, Traits};

/// Of one trait. A further value takes the place of the one with the least blame.
const MAX_VALUES: usize = 16;
/// A value is suspect once it has this much blame, so that a stray failure condemns nobody.
const ENOUGH_BLAME: f32 = 2.5;
/// No value has more, so one that has stopped failing is soon let through to try again.
const MOST_BLAME: f32 = 4.0;
/// Blame falls to a third in this time, plus twice the time that a failure takes to show.
const FADE: Duration = Duration::from_secs(3);
/// So many values of a trait may be a few tenants or routes, however few the failures.
const MOST_STEADY_VALUES: u16 = 8;
/// Counts are halved at this many failures, so that they follow a change.
const MEMORY: u16 = 256;
/// Of one trait, the values whose successes are counted. A further one is never cleared.
const MAX_RECORDS: usize = 256;
/// A value that has never failed is cleared by this many successes, which an id never has.
const ENOUGH_SUCCESSES: u8 = 3;

#[derive(Debug, Default)]
pub(crate) struct Suspects {
    traits: Vec<Trait>,
    failures: u16,
    /// One for each failure, fading.
    blame: f32,
    last_failure: Option<Instant>,
}

#[derive(Debug)]
struct Trait {
    name: u32,
    /// Each with its blame.
    values: Vec<(u32, f32)>,
    /// The failures that brought a new value.
    new_values: u16,
    /// Each value with its successes, or `None` once it has failed.
    records: Vec<(u32, Option<u8>)>,
}

impl Suspects {
    /// Notes a failure that came `took` after its request was sent.
    pub(crate) fn blame(&mut self, call: Option<&Traits>, took: Duration, now: Instant) {
        let Some(call) = call else { return };
        let age = now - self.last_failure.replace(now).unwrap_or(now);
        let kept = (-age.div_duration_f32(FADE + took * 2)).exp();
        for name in call.names() {
            if self.is_new(name) {
                // The earlier failures did not have this trait.
                self.traits.push(Trait {
                    name,
                    values: vec![(Traits::ABSENT, self.blame.min(MOST_BLAME))],
                    new_values: 0,
                    records: Vec::from_iter((self.failures > 0).then_some((Traits::ABSENT, None))),
                });
            }
        }
        for each in &mut self.traits {
            each.blame(call.value(each.name), kept);
        }
        self.blame = self.blame * kept + 1.0;
        self.failures += 1;
        if self.failures == MEMORY {
            self.failures /= 2;
            self.traits.iter_mut().for_each(|it| it.new_values /= 2);
        }
    }

    /// Notes a success, so that a healthy tenant stands out however many others fail.
    pub(crate) fn credit(&mut self, call: Option<&Traits>) {
        let Some(call) = call else { return };
        for each in &mut self.traits {
            if let Some(Some(successes)) = each.record(call.value(each.name)) {
                *successes = successes.saturating_add(1);
            }
        }
    }

    /// Whether `call` is like the failures. Where the traits of either are unknown, it is.
    pub(crate) fn include(&self, call: Option<&Traits>) -> bool {
        self.matches(call, MOST_STEADY_VALUES)
    }

    /// The same, but it takes a trait for an id as soon as two failures differ in it. That is too little
    /// evidence to hold a new call by, and it is all that a few calls a minute give.
    pub(crate) fn may_include(&self, call: Option<&Traits>) -> bool {
        self.matches(call, 1)
    }

    fn matches(&self, call: Option<&Traits>, steady_values: u16) -> bool {
        let Some(call) = call.filter(|_| self.failures > 0) else {
            return true;
        };
        // While there are few failures, none is a stray.
        let enough = ENOUGH_BLAME.min(self.blame / 8.0);
        let matches = |each: &Trait| {
            let value = call.value(each.name);
            (each.keeps_changing(self.failures, steady_values) && !each.is_cleared(value))
                || each.blame_of(value) >= enough
        };
        self.traits.iter().all(matches) && !call.names().any(|name| self.is_new(name))
    }

    fn is_new(&self, name: u32) -> bool {
        self.traits.len() < MAX_TRAITS && self.traits.iter().all(|known| known.name != name)
    }
}

impl Trait {
    fn blame(&mut self, value: u32, kept: f32) {
        if let Some(successes) = self.record(value) {
            *successes = None;
        }
        self.values.iter_mut().for_each(|(_, blame)| *blame *= kept);
        if let Some((_, blame)) = self.values.iter_mut().find(|(known, _)| *known == value) {
            *blame = MOST_BLAME.min(*blame + 1.0);
            return;
        }
        self.new_values += 1;
        if self.values.len() == MAX_VALUES {
            self.values.sort_by(|a, b| b.1.total_cmp(&a.1));
            self.values.pop();
        }
        self.values.push((value, 1.0));
    }

    /// The successes of `value`, if there is room to count them.
    fn record(&mut self, value: u32) -> Option<&mut Option<u8>> {
        let found = self.records.iter().position(|(known, _)| *known == value);
        let at = found.unwrap_or(self.records.len());
        if found.is_none() && at < MAX_RECORDS {
            self.records.push((value, Some(0)));
        }
        self.records.get_mut(at).map(|(_, successes)| successes)
    }

    fn is_cleared(&self, value: u32) -> bool {
        (self.records.iter())
            .any(|&(known, successes)| known == value && successes >= Some(ENOUGH_SUCCESSES))
    }

    fn blame_of(&self, value: u32) -> f32 {
        let found = self.values.iter().find(|(known, _)| *known == value);
        found.map_or(0.0, |(_, blame)| *blame)
    }

    /// Whether failures keep bringing new values, as with a request's id. The trait then says nothing.
    fn keeps_changing(&self, failures: u16, steady_values: u16) -> bool {
        self.new_values > (failures / 8).max(steady_values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(tenant: impl ToString, id: u32) -> Traits {
        let mut traits = Traits::new();
        traits.add("tenant", tenant.to_string());
        traits.add("id", id.to_be_bytes());
        traits
    }

    /// Fails a call of each of `tenants`, ten a second from `now` on.
    fn fail<T: ToString>(
        suspects: &mut Suspects,
        now: &mut Instant,
        tenants: impl IntoIterator<Item = T>,
    ) {
        for (id, tenant) in (0..).zip(tenants) {
            *now += Duration::from_millis(100);
            suspects.blame(Some(&call(tenant, id)), Duration::ZERO, *now);
        }
    }

    fn held(suspects: &Suspects) -> [bool; 3] {
        ["a", "b", "c"].map(|tenant| suspects.include(Some(&call(tenant, u32::MAX))))
    }

    #[test]
    fn two_bad_tenants_do_not_condemn_a_third_nor_does_one_stray_failure() {
        let (mut suspects, mut now) = (Suspects::default(), Instant::now());
        fail(&mut suspects, &mut now, ["a", "b"].repeat(20));
        assert_eq!(held(&suspects), [true, true, false]);
        fail(&mut suspects, &mut now, ["c"]);
        assert_eq!(held(&suspects), [true, true, false]);
        fail(&mut suspects, &mut now, ["c", "c"]);
        assert_eq!(held(&suspects), [true; 3]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_tenant_that_only_succeeds_is_not_held_among_many_that_fail() {
        for tenants in [12, 30] {
            let (mut suspects, mut now) = (Suspects::default(), Instant::now());
            fail(&mut suspects, &mut now, 0..tenants);
            for (id, tenant) in (100..).zip(["a", "a", "a", "b"]) {
                suspects.credit(Some(&call(tenant, id)));
            }
            assert_eq!(held(&suspects), [false, true, true]);

            // Under a limit of the whole node, the successes that pacing brings clear nobody.
            fail(&mut suspects, &mut now, ["a"]);
            (200..210).for_each(|id| suspects.credit(Some(&call("a", id))));
            assert_eq!(held(&suspects), [true; 3]);
        }
    }

    #[test]
    fn a_tenant_that_has_stopped_failing_is_let_through_within_seconds() {
        let (mut suspects, mut now) = (Suspects::default(), Instant::now());
        fail(&mut suspects, &mut now, ["a", "b"].repeat(500));
        fail(&mut suspects, &mut now, ["a"; 20]);
        assert_eq!(held(&suspects), [true, false, false]);
    }

    #[test]
    fn a_trait_that_the_failures_lack_or_have_sets_a_call_apart() {
        let (mut plain, mut signed) = (Traits::new(), Traits::new());
        plain.add("path", "/");
        signed.add("path", "/");
        signed.add("authorization", "secret");
        for (failing, other) in [(&plain, &signed), (&signed, &plain)] {
            let mut suspects = Suspects::default();
            suspects.blame(Some(failing), Duration::ZERO, Instant::now());
            assert!(suspects.include(Some(failing)) && !suspects.include(Some(other)));
            assert!(suspects.include(None));
        }
    }

    #[test]
    fn a_million_tenants_are_all_held_and_leave_memory_flat() {
        let (mut suspects, mut now) = (Suspects::default(), Instant::now());
        fail(&mut suspects, &mut now, 0..1_000_000);
        assert_eq!(held(&suspects), [true; 3]);

        for n in 0..1_000 {
            let mut traits = Traits::new();
            traits.add(n.to_string(), "a header of its own");
            suspects.blame(Some(&traits), Duration::ZERO, now);
        }
        let values = suspects.traits.iter().map(|it| it.values.len()).max();
        assert_eq!((suspects.traits.len(), values), (MAX_TRAITS, Some(16)));
    }
}
