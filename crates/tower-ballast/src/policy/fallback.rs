//! `[[fallback]]`. Its headers may be secrets, so their values are never shown.

use std::fmt;

use serde_json::json;

use super::document::Raw;
use crate::protocol::{Endpoint, FallbackGroup};

pub(super) const MAX_FALLBACKS: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Fallbacks(pub(crate) Vec<Fallback>);

/// One `[[fallback]]`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fallback {
    /// The group's endpoints.
    pub urls: Vec<Endpoint>,
    pub(super) query: Option<Query>,
    /// Replaces that member of a JSON body.
    pub model: Option<String>,
    pub(super) headers: Vec<(String, HeaderSource)>,
    /// Whether it also gets the caller's credentials.
    pub forward_credentials: bool,
    /// The headers and query parameters that are not credentials.
    pub keep: Vec<String>,
    /// Those that are, or `None` where the group does not say.
    pub remove: Option<Vec<String>>,
}

/// What the group's URLs had after `?`. It may hold a key, so only its names are shown.
#[derive(Clone, PartialEq)]
pub(super) struct Query(pub(super) String);

impl fmt::Debug for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self
            .0
            .split('&')
            .map(|pair| pair.split_once('=').unwrap_or_default().0);
        f.write_str(&Vec::from_iter(names.map(|name| format!("{name}=(hidden)"))).join("&"))
    }
}

#[derive(Clone, PartialEq)]
pub(super) enum HeaderSource {
    Text(String),
    Variable(String),
}

fn is_one_line(text: &str) -> bool {
    !text.is_empty() && !text.contains(char::is_control)
}

impl HeaderSource {
    pub(super) fn read(raw: &Raw) -> Option<Self> {
        let line = |raw: &Raw| match raw {
            Raw::Text(text) | Raw::Bare(text) => {
                Some(text.trim().to_owned()).filter(|text| is_one_line(text))
            }
            _ => None,
        };
        match raw {
            Raw::Table(members) => match &members[..] {
                [only] if only.name == "env" => line(&only.raw).map(Self::Variable),
                _ => None,
            },
            text => line(text).map(Self::Text),
        }
    }
}

impl fmt::Debug for HeaderSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(_) => f.write_str("(hidden)"),
            Self::Variable(name) => write!(f, "${name}"),
        }
    }
}

impl Fallback {
    /// The group's endpoints, with their headers. It fails with the name of a variable that is not
    /// set to a line of text.
    pub(crate) fn endpoints(&self) -> Result<Vec<Endpoint>, &str> {
        let mut headers = Vec::new();
        for (name, source) in &self.headers {
            let value = match source {
                HeaderSource::Text(text) => text.clone(),
                HeaderSource::Variable(variable) => {
                    let value = std::env::var(variable)
                        .unwrap_or_default()
                        .trim()
                        .to_owned();
                    Some(value)
                        .filter(|value| is_one_line(value))
                        .ok_or(variable.as_str())?
                }
            };
            headers.push((name.clone(), value));
        }
        let fallback_group = FallbackGroup {
            headers,
            gets_credentials: self.forward_credentials,
            query: self.query.clone().map(|query| query.0),
            model: self.model.clone(),
            keep: self.keep.clone(),
            remove: self.remove.clone().unwrap_or_default(),
            ..FallbackGroup::default()
        };
        Ok(self
            .urls
            .iter()
            .map(|url| url.clone().into_fallback(fallback_group.clone()))
            .collect())
    }
}

/// Whether a group has lost the `remove` that it had `before`, as in a file that is cut short.
pub(super) fn omits_a_removal(before: &[Fallback], after: &[Fallback]) -> bool {
    let removes = |group: &&Fallback| group.remove.as_ref().is_some_and(|names| !names.is_empty());
    let is_lost =
        |was: &Fallback| (after.iter()).any(|now| now.urls == was.urls && now.remove.is_none());
    before.iter().filter(removes).any(is_lost)
}

impl Fallbacks {
    pub(super) fn to_json(&self) -> serde_json::Value {
        let group = |group: &Fallback| {
            let headers = group
                .headers
                .iter()
                .map(|(name, source)| (name.clone(), json!(format!("{source:?}"))));
            json!({
                "urls": Vec::from_iter(group.urls.iter().map(Endpoint::url)),
                "headers": serde_json::Map::from_iter(headers),
                "forward_credentials": group.forward_credentials,
                "query": group.query.as_ref().map(|query| format!("{query:?}")),
                "model": group.model,
                "keep": group.keep,
                "remove": group.remove.as_deref().unwrap_or_default(),
            })
        };
        self.0.iter().map(group).collect()
    }
}
