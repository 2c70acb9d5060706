//! What binds a key beyond its fingerprint: who asked, with which headers, and where the work went.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Fingerprint, Refusal};
use crate::governance::Grant;
use crate::support::clip;

const VERSION: u32 = 1;
/// Any further fields share one digest, which bounds a record.
const MAX_FIELDS: usize = 64;
/// Work that relies on more grants than this leaves no result to replay.
const MAX_GRANTS: usize = 1_000;
/// A shorter value that is both a scope and a credential is taken for an account's name.
const SHORTEST_TOKEN: usize = 16;
/// No header has such a name.
const UNSEEN: &str = "(unseen)";

/// A named part of a request, such as a header, that a repeat must have unchanged.
#[derive(Clone)]
pub struct Field {
    name: String,
    value: Vec<u8>,
    is_credential: bool,
}

impl Field {
    /// A part that says what the request does, or where.
    pub fn new(name: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        Self {
            name: name.into(),
            value: value.into(),
            is_credential: false,
        }
    }

    /// A part that says who the caller is.
    pub fn credential(name: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        Self {
            is_credential: true,
            ..Self::new(name, value)
        }
    }

    /// Stands for a credential that the client may add after the layer, where it cannot be compared.
    #[cfg(feature = "http-core")]
    pub(crate) fn unseen_credential() -> Self {
        Self::credential(UNSEEN, "")
    }

    pub(super) fn is_unseen(&self) -> bool {
        self.name == UNSEEN
    }

    /// Whether `text` is this credential, with or without a scheme such as `Bearer`.
    pub(super) fn is_secret(&self, text: &str) -> bool {
        let token = self.value.rsplit(|byte| *byte == b' ').next();
        let is_equal = self.value == text.as_bytes() || token == Some(text.as_bytes());
        self.is_credential && is_equal && text.len() >= SHORTEST_TOKEN
    }
}

/// Leaves out the value, which may be a secret.
impl fmt::Debug for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Field").field(&self.name).finish()
    }
}

/// Which fields a policy compares.
#[derive(Clone, Copy)]
pub(super) struct Comparison<'a> {
    pub(super) credentials: bool,
    pub(super) ignored: &'a [String],
}

/// Stored as JSON beside the record. Each field has a digest of its own, so that a refusal can name
/// the one that differs, and a change of policy applies to the records that exist.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Terms {
    version: u32,
    /// The key of the digests. It is drawn for each record, so equal tokens do not show as equal.
    salt: String,
    credentials: BTreeMap<String, String>,
    fields: BTreeMap<String, String>,
    /// The key that the upstream got in place of the caller's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) upstream_key: Option<String>,
    /// The node that the work may have reached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) sent_to: Option<String>,
    /// The consent and the gates that the result needs, beyond what a repeat is checked for anyway.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) grants: Vec<Grant>,
    /// This and the fields below bind nothing. They help a person to find out what became of the work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) run_id: Option<String>,
    /// The code of the failure that left the outcome unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) cause: Option<String>,
}

impl Terms {
    pub(super) fn new(fields: &[Field]) -> Self {
        Self::salted(format!("{:032x}", rand::random::<u128>()), fields)
    }

    fn salted(salt: String, fields: &[Field]) -> Self {
        let mut sorted = Vec::from_iter(fields);
        sorted.sort_by_key(|field| (!field.is_credential, &field.name));
        let mut terms = Self::default();
        for (place, field) in sorted.into_iter().enumerate() {
            let name = match place {
                ..MAX_FIELDS => clip(&field.name),
                _ => "further headers",
            };
            let digests = match field.is_credential {
                true => &mut terms.credentials,
                false => &mut terms.fields,
            };
            let digest = digests.entry(name.to_owned()).or_default();
            let parts = [digest.as_bytes(), field.name.as_bytes(), &field.value];
            *digest = hex::encode(&Fingerprint::keyed(salt.as_bytes(), parts).as_bytes()[..16]);
        }
        Self {
            version: VERSION,
            salt,
            ..terms
        }
    }

    pub(super) fn parse(stored: &str) -> Result<Self, Refusal> {
        let terms = serde_json::from_str(stored).ok();
        terms
            .filter(|terms: &Self| terms.version == VERSION)
            .ok_or(Refusal::NewerRecord)
    }

    /// Whether some of them went unrecorded.
    pub(super) fn has_too_many_grants(&self) -> bool {
        self.grants.len() > MAX_GRANTS
    }

    pub(super) fn to_stored(&self) -> Arc<str> {
        serde_json::to_string(self).expect("it is all text").into()
    }

    /// Refuses a repeat whose `fields` are not those of the first request.
    pub(super) fn admit(&self, fields: &[Field], compared: Comparison<'_>) -> Result<(), Refusal> {
        let repeat = Self::salted(self.salt.clone(), fields);
        let difference = |first: &BTreeMap<String, String>, second: &BTreeMap<String, String>| {
            let is_ignored = |name| {
                compared
                    .ignored
                    .iter()
                    .any(|it| it.eq_ignore_ascii_case(name))
            };
            let mut names = first.keys().chain(second.keys());
            let name =
                names.find(|name| first.get(*name) != second.get(*name) && !is_ignored(name));
            name.cloned()
        };
        if compared.credentials && difference(&self.credentials, &repeat.credentials).is_some() {
            return Err(Refusal::OtherCaller);
        }
        difference(&self.fields, &repeat.fields).map_or(Ok(()), |name| Err(Refusal::Changed(name)))
    }
}
