//! What a fallback may be sent: the same request without the caller's credentials, or nothing.

use std::sync::{Arc, Mutex};

use super::rest::Rests;
use crate::credential::Secrecy;
use crate::support::{clip, lock};

/// Names come from callers, so only this many are logged for one group.
const MAX_LOGGED: usize = 64;

/// What a policy says of one fallback group, which is somebody else's service.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Foreign {
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) gets_credentials: bool,
    pub(crate) query: Option<String>,
    pub(crate) model: Option<String>,
    /// The headers and parameters that the group calls ordinary.
    pub(crate) keep: Vec<String>,
    /// Those that it calls credentials.
    pub(crate) remove: Vec<String>,
    pub(crate) logged: LoggedDoubts,
    pub(crate) rests: Rests,
}

/// A part of a request that may or may not be a credential.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "http-core"), allow(dead_code))]
pub enum Doubt {
    Header(String),
    Parameter(String),
    /// The client adds headers of its own, below the stack.
    UnseenHeaders,
}

impl Foreign {
    /// What a header or a parameter is to this group, given what it is in general.
    pub(crate) fn secrecy(&self, name: &str, general: Secrecy) -> Secrecy {
        let lists = |list: &[String]| list.iter().any(|it| it.eq_ignore_ascii_case(name));
        if lists(&self.remove) {
            Secrecy::Credential
        } else if self.gets_credentials || lists(&self.keep) {
            Secrecy::Ordinary
        } else {
            general
        }
    }

    /// Whether the group says what to do about `doubt`. If not, the request must not go there.
    pub(crate) fn settles(&self, doubt: &Doubt) -> bool {
        match doubt {
            Doubt::Header(name) if self.headers.iter().any(|(own, _)| own == name) => true,
            Doubt::Header(name) | Doubt::Parameter(name) => {
                self.secrecy(name, Secrecy::Unclear) != Secrecy::Unclear
            }
            Doubt::UnseenHeaders => self.gets_credentials && self.remove.is_empty(),
        }
    }

    /// Says what to write, once for each doubt that is not settled, so that it is known before an outage.
    pub(crate) fn log_unsettled(&self, doubts: &[Doubt], service: &str, fallback: &str) {
        let unsettled = doubts.iter().filter(|doubt| !self.settles(doubt));
        for doubt in unsettled.filter(|doubt| self.logged.is_new(doubt)) {
            let (part, name) = match doubt {
                Doubt::Header(name) => ("header", clip(name)),
                Doubt::Parameter(name) => ("parameter", clip(name)),
                Doubt::UnseenHeaders => {
                    tracing::warn!(
                        service,
                        fallback,
                        "calls skip this fallback, because their client may add a credential that cannot be removed; \
                         move a layer that adds headers above the stack, or if a reqwest client has no `default_headers`, \
                         send with `Ballast::new(..).without_default_headers()`"
                    );
                    continue;
                }
            };
            tracing::warn!(
                service,
                fallback,
                "calls with the {part} {name:?} skip this fallback, because it may be a credential; \
                 in the [[fallback]], write `remove = [{name:?}]` if it is one, or `keep = [{name:?}]` if it is not"
            );
        }
    }
}

/// Shared by the endpoints of a group. It is no part of what the group is, so any two are equal.
#[derive(Clone, Default)]
pub(crate) struct LoggedDoubts(Arc<Mutex<Vec<Doubt>>>);

impl LoggedDoubts {
    fn is_new(&self, doubt: &Doubt) -> bool {
        let mut logged = lock(&self.0);
        let is_new = logged.len() < MAX_LOGGED && !logged.contains(doubt);
        logged.extend(is_new.then(|| doubt.clone()));
        is_new
    }
}

impl PartialEq for LoggedDoubts {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for LoggedDoubts {}
