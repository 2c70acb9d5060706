//! What a fallback may be sent: the same request without the caller's credentials, or nothing.

use std::sync::{Arc, Mutex};

use super::rest::Rests;
use crate::credential::Secrecy;
use crate::support::{clip, lock};

/// Names come from callers, so only this many are logged for one group.
const MAX_LOGGED: usize = 64;

/// How to lift the restrictions on a client that may add headers.
pub(crate) const UNSEEN_HEADERS: &str = "move a layer that adds headers above the stack; if a boxed client adds none, \
    wrap it in `http::plain`; if a reqwest client has no `default_headers`, send with \
    `Ballast::new(..).without_default_headers()`";

/// What a policy says of one fallback group, which is somebody else's service.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct FallbackGroup {
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) gets_credentials: bool,
    pub(crate) query: Option<String>,
    pub(crate) model: Option<String>,
    /// The headers and parameters that the group calls ordinary.
    pub(crate) keep: Vec<String>,
    /// Those that it calls credentials.
    pub(crate) remove: Vec<String>,
    pub(crate) logged: LoggedCredentials,
    pub(crate) rests: Rests,
}

/// A part of a request that may or may not be a credential.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "http-core"), allow(dead_code))]
pub enum PossibleCredential {
    Header(String),
    Parameter(String),
    /// The client adds headers of its own, below the stack.
    UnseenHeaders,
    /// The protocol does not say that it removes credentials.
    Unstripped,
    /// The body could not be read, so the first provider's model cannot be replaced in it.
    UnreadModel,
}

impl FallbackGroup {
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

    /// Whether the group says what to do about `credential`. If not, the request must not go there.
    pub(crate) fn settles(&self, credential: &PossibleCredential) -> bool {
        match credential {
            PossibleCredential::Header(name) if self.headers.iter().any(|(own, _)| own == name) => {
                true
            }
            PossibleCredential::Header(name) | PossibleCredential::Parameter(name) => {
                self.secrecy(name, Secrecy::Unclear) != Secrecy::Unclear
            }
            PossibleCredential::UnseenHeaders | PossibleCredential::Unstripped => {
                self.gets_credentials && self.remove.is_empty()
            }
            PossibleCredential::UnreadModel => self.model.is_none(),
        }
    }

    /// Says what to write, once for each possible credential that is not settled, so that it is known before an outage.
    pub(crate) fn log_unsettled(
        &self,
        possible_credentials: &[PossibleCredential],
        service: &str,
        fallback: &str,
    ) {
        let unsettled = possible_credentials
            .iter()
            .filter(|credential| !self.settles(credential));
        for credential in unsettled.filter(|credential| self.logged.is_new(credential)) {
            let (part, name) = match credential {
                PossibleCredential::Header(name) => ("header", clip(name)),
                PossibleCredential::Parameter(name) => ("parameter", clip(name)),
                PossibleCredential::UnreadModel => {
                    tracing::warn!(
                        service,
                        fallback,
                        "a call skips this fallback, because its body was too slow, or longer than \
                         `http.replay_limit`, so its `model` cannot be replaced"
                    );
                    continue;
                }
                PossibleCredential::UnseenHeaders => {
                    tracing::warn!(
                        service,
                        fallback,
                        "calls skip this fallback, because their client may add a credential that cannot be removed; \
                         {UNSEEN_HEADERS}"
                    );
                    continue;
                }
                PossibleCredential::Unstripped => {
                    tracing::warn!(
                        service,
                        fallback,
                        "calls skip this fallback, because their closure or protocol may send it a credential; \
                         if it does not, say so with `strips_credentials`"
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
pub(crate) struct LoggedCredentials(Arc<Mutex<Vec<PossibleCredential>>>);

impl LoggedCredentials {
    fn is_new(&self, credential: &PossibleCredential) -> bool {
        let mut logged = lock(&self.0);
        let is_new = logged.len() < MAX_LOGGED && !logged.contains(credential);
        logged.extend(is_new.then(|| credential.clone()));
        is_new
    }
}

impl PartialEq for LoggedCredentials {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for LoggedCredentials {}
