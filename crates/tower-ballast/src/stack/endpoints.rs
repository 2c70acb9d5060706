//! Turns `[endpoints]` and `[[fallback]]` into the sets that calls choose from.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::balance::EndpointSet;
use crate::engine::Groups;
use crate::policy::{self, Policy, PolicyError, Problem};
use crate::protocol::Endpoint;
use crate::support::lock;

/// One service's sets. Each lives, with its addresses and loads, while some version of the policy has it.
#[derive(Debug, Default)]
pub(super) struct Sets {
    pub(super) given: Arc<EndpointSet>,
    pub(super) balances_over_tls: Arc<AtomicBool>,
    stated: Mutex<Vec<(Description, Weak<EndpointSet>)>>,
}

#[derive(Debug, PartialEq)]
enum Description {
    Listed(Vec<Endpoint>),
    Dns(Endpoint, Duration),
}

impl Sets {
    pub(super) fn groups(&self, settings: &policy::Settings) -> Groups {
        let stated = settings
            .endpoints
            .as_ref()
            .map(|section| match &section.dns {
                Some(name) => Description::Dns(name.clone(), section.refresh),
                None => Description::Listed(section.urls.clone()),
            });
        let fallbacks = settings.fallback.iter().flatten();
        let fallbacks =
            fallbacks.map(|group| Description::Listed(group.endpoints().unwrap_or_default()));
        Groups {
            given: self.given.clone(),
            stated: stated.map(|it| self.set(it)),
            fallbacks: fallbacks.map(|it| self.set(it)).collect(),
        }
    }

    fn set(&self, wanted: Description) -> Arc<EndpointSet> {
        let mut sets = lock(&self.stated);
        sets.retain(|(_, set)| set.strong_count() > 0);
        if let Some(set) = sets
            .iter()
            .filter(|(known, _)| *known == wanted)
            .find_map(|(_, set)| set.upgrade())
        {
            return set;
        }
        let set = Arc::new(match &wanted {
            Description::Dns(name, refresh) => {
                EndpointSet::from_dns(name.clone(), *refresh, self.balances_over_tls.clone())
            }
            Description::Listed(endpoints) => {
                let set = EndpointSet::default();
                set.replace(endpoints.iter().cloned());
                set
            }
        });
        sets.push((wanted, Arc::downgrade(&set)));
        set
    }
}

/// A missing secret must be found now, and not in the outage that needs it.
pub(super) fn check(policy: &Policy) -> Result<(), PolicyError> {
    let groups = policy
        .all_settings()
        .flat_map(|settings| &settings.fallback)
        .flatten();
    let Some(variable) = groups.into_iter().find_map(|group| group.endpoints().err()) else {
        return Ok(());
    };
    let message = format!(
        "a fallback of `{}` takes a header from the variable {variable}, which is not set to a line of text",
        policy.name()
    );
    Err(Problem::error(message).into())
}
