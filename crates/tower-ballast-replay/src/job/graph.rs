//! The order of steps. Everything here is linear in steps and edges, and nothing recurses.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use super::{Spec, Step};

/// Hands out each step once all that it comes after are finished.
#[derive(Debug)]
pub(crate) struct Frontier<'a> {
    waiting_for: HashMap<&'a str, usize>,
    followers: HashMap<&'a str, Vec<&'a str>>,
    ready: VecDeque<&'a str>,
}

impl<'a> Frontier<'a> {
    pub(crate) fn new(steps: impl Iterator<Item = (&'a str, &'a Step)>) -> Self {
        let mut frontier = Self {
            waiting_for: HashMap::new(),
            followers: HashMap::new(),
            ready: VecDeque::new(),
        };
        for (name, step) in steps {
            frontier.waiting_for.insert(name, step.after.len());
            for earlier in &step.after {
                frontier
                    .followers
                    .entry(earlier.as_str())
                    .or_default()
                    .push(name);
            }
            if step.after.is_empty() {
                frontier.ready.push_back(name);
            }
        }
        frontier
    }

    pub(crate) fn take(&mut self) -> Option<&'a str> {
        self.ready.pop_front()
    }

    pub(crate) fn finish(&mut self, name: &str) {
        for follower in self.followers.remove(name).unwrap_or_default() {
            if let Some(count) = self.waiting_for.get_mut(follower) {
                *count -= 1;
                if *count == 0 {
                    self.ready.push_back(follower);
                }
            }
        }
    }
}

/// Sorts the steps, or gives one cycle with its first step repeated at the end.
/// Every name in `after` must be a step.
pub(super) fn sort(steps: &BTreeMap<String, Step>) -> Result<Vec<String>, Vec<String>> {
    let mut frontier = Frontier::new(steps.iter().map(|(name, step)| (name.as_str(), step)));
    let mut order = Vec::with_capacity(steps.len());
    while let Some(name) = frontier.take() {
        order.push(name.to_owned());
        frontier.finish(name);
    }
    // Each step left waits for another that is left, so following them must come round.
    let is_left = |name: &&String| frontier.waiting_for[name.as_str()] > 0;
    let (mut walk, mut seen) = (Vec::new(), HashMap::new());
    let mut next = steps.keys().find(is_left);
    while let Some(name) = next {
        walk.push(name.clone());
        if let Some(start) = seen.insert(name, walk.len() - 1) {
            return Err(walk.split_off(start));
        }
        next = steps[name].after.iter().find(is_left);
    }
    Ok(order)
}

impl Spec {
    /// `first` and every step that depends on it.
    pub(crate) fn downstream(&self, first: &str) -> BTreeSet<&str> {
        let mut found = BTreeSet::new();
        for (name, step) in self.ordered() {
            if name == first
                || step
                    .after
                    .iter()
                    .any(|earlier| found.contains(earlier.as_str()))
            {
                found.insert(name);
            }
        }
        found
    }

    /// `last` and every step that it depends on.
    pub(crate) fn upstream<'a>(&'a self, last: &'a str) -> BTreeSet<&'a str> {
        let (mut found, mut open) = (BTreeSet::new(), vec![last]);
        while let Some(name) = open.pop() {
            if found.insert(name) {
                open.extend(self.steps[name].after.iter().map(String::as_str));
            }
        }
        found
    }
}
