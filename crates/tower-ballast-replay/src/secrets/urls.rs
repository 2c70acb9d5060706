//! Finding the passwords and signatures of the URLs in a text.

use std::ops::Range;

use tower_ballast::credential::{self, Secrecy};

use super::HIDDEN;

/// Where the passwords are, and the values of query parameters that are at `least` this secret. In order.
pub(super) fn credentials(text: &str, least: Secrecy) -> Vec<Range<usize>> {
    let span = |part: &str| {
        let start = part.as_ptr().addr() - text.as_ptr().addr();
        start..start + part.len()
    };
    let mut found = Vec::new();
    let words = text.split(|c: char| c.is_whitespace() || matches!(c, '"' | '\''));
    for (_, url) in words.filter_map(|word| word.split_once("://")) {
        let authority = url.split(['/', '?', '#']).next().unwrap_or(url);
        let user = authority.rsplit_once('@');
        let password = user.and_then(|(user, _)| user.split_once(':'));
        found.extend(password.map(|(_, password)| span(password)));
        let (_, query) = url.split_once('?').unwrap_or_default();
        let secret = (query.split('&')).filter(|pair| credential::query_pair(pair).1 >= least);
        found.extend(secret.filter_map(|pair| Some(span(pair.split_once('=')?.1))));
    }
    found.retain(|span| !span.is_empty());
    found
}

pub(super) fn redact(text: &str, least: Secrecy) -> String {
    let mut redacted = text.to_owned();
    for span in credentials(text, least).into_iter().rev() {
        redacted.replace_range(span, HIDDEN);
    }
    redacted
}

/// Whether an argument spells out a URL's credential, as opposed to `$TOKEN`, `{token}` or `%s`.
pub(crate) fn has_literal_credential(argument: &str) -> bool {
    let is_plain = |c: char| c.is_alphanumeric() || "-_.~+/=!%".contains(c);
    let spans = credentials(argument, Secrecy::Credential).into_iter();
    spans
        .map(|span| &argument[span])
        .any(|value| value.chars().all(is_plain) && !value.contains("%s"))
}
