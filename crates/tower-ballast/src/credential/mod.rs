//! The one definition of a *credential*: a value that proves who a caller is.
//!
//! Fallbacks, idempotency scopes, stored responses, job journals and logs all ask this module. It
//! judges by a name's words, in any letter case and with any separators, and then by the value's form.
//! Pass an empty value to judge a name alone.
//!
//! ```
//! use tower_ballast::credential::{self, Secrecy};
//!
//! assert_eq!(credential::header("X-Api-Key", b""), Secrecy::Credential);
//! assert_eq!(credential::header("X-Partition-Key", b"7"), Secrecy::Ordinary);
//! assert_eq!(credential::parameter("key", b"7"), Secrecy::Unclear);
//! assert_eq!(credential::variable("DB", b"postgres://ann:pw@db"), Secrecy::Credential);
//! ```

mod known;
mod names;
#[cfg(test)]
mod tests;

use names::Name;

/// Nearly every request has these, so they are spared the search.
const EVERYDAY_HEADERS: [&str; 6] = [
    "accept",
    "accept-encoding",
    "content-length",
    "content-type",
    "host",
    "user-agent",
];

/// Whether a header, a query parameter or a variable holds a credential. Later is more secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Secrecy {
    /// It says what is asked, and may be sent on, stored and shown.
    Ordinary,
    /// It could be either, as `key` could. It is neither safe to pass on nor safe to drop.
    Unclear,
    /// It is known to be a credential.
    Credential,
}

/// Judges an HTTP header.
pub fn header(name: &str, value: &[u8]) -> Secrecy {
    if EVERYDAY_HEADERS.contains(&name) {
        return Secrecy::Ordinary;
    }
    let name = known::judge(name);
    let by_value = match of_bytes(value) {
        // It does not say what is asked, so a doubtful one can be dropped.
        Secrecy::Unclear if name.is_referer => Secrecy::Credential,
        // A browser can set no other header on a WebSocket, so tokens travel among the protocols.
        _ if name.lists_protocols
            && Name::new(&String::from_utf8_lossy(value)).hints_at_secret() =>
        {
            Secrecy::Unclear
        }
        by_value => by_value,
    };
    name.as_header.max(by_value)
}

/// Judges a query parameter, whose name and value are already percent-decoded.
pub fn parameter(name: &str, value: &[u8]) -> Secrecy {
    known::judge(name).as_parameter.max(of_bytes(value))
}

/// Judges an environment variable.
pub fn variable(name: &str, value: &[u8]) -> Secrecy {
    let value = String::from_utf8_lossy(value);
    match has_password(&value) {
        true => Secrecy::Credential,
        false => Name::new(name).as_variable().max(of_value(&value)),
    }
}

/// Judges a header as [`header`] does. A value that is marked as sensitive is a credential.
#[cfg(feature = "http-core")]
pub fn header_field(name: &http::HeaderName, value: &http::HeaderValue) -> Secrecy {
    match value.is_sensitive() {
        true => Secrecy::Credential,
        false => header(name.as_str(), value.as_bytes()),
    }
}

/// Judges one `name=value` of a query as it was sent, and gives its decoded name.
#[cfg(feature = "http-core")]
pub fn query_pair(pair: &str) -> (std::borrow::Cow<'_, str>, Secrecy) {
    use percent_encoding::percent_decode_str as decode;

    let (name, value) = match pair.split_once('=') {
        Some(both) => both,
        // Names are logged, and a bare token is not a name.
        None if of_value(pair) > Secrecy::Ordinary => ("", pair),
        None => (pair, ""),
    };
    let name = decode(name).decode_utf8_lossy();
    let secrecy = parameter(&name, &std::borrow::Cow::from(decode(value)));
    (name, secrecy)
}

/// `path` without those of its `;name=value` parameters that may be credentials, such as `;jsessionid=…`.
#[cfg(feature = "http-core")]
pub fn path_for_logs(path: &str) -> std::borrow::Cow<'_, str> {
    filter_path(path, |pair| query_pair(pair).1 == Secrecy::Ordinary)
}

/// `path` with only those of its `;name=value` parameters that pass `is_kept`.
#[cfg(feature = "http-core")]
pub(crate) fn filter_path(
    path: &str,
    mut is_kept: impl FnMut(&str) -> bool,
) -> std::borrow::Cow<'_, str> {
    if !path.contains(';') {
        return path.into();
    }
    let mut kept = String::with_capacity(path.len());
    for (index, part) in path.split(';').enumerate() {
        let (pair, rest) = part.split_at(part.find('/').unwrap_or(part.len()));
        if index == 0 {
            kept.push_str(pair);
        } else if !pair.contains('=') || is_kept(pair) {
            kept.extend([";", pair]);
        }
        kept.push_str(rest);
    }
    kept.into()
}

/// Most values have none of the marks that [`of_value`] goes by, and one pass shows that.
fn of_bytes(value: &[u8]) -> Secrecy {
    match value.iter().any(|byte| b" .?&;#@".contains(byte)) {
        true => of_value(&String::from_utf8_lossy(value)),
        false => Secrecy::Ordinary,
    }
}

/// A value can look like a credential, but only its name can say that the request means the same
/// without it. So this is never more than `Unclear`.
fn of_value(value: &str) -> Secrecy {
    let scheme = value.split_once(' ').map_or("", |(scheme, _)| scheme);
    let is_jwt = |part: &str| part.starts_with("eyJ") && part.matches('.').count() >= 2;
    // The parameters of a URL within the value, or those that follow a `;`.
    let mut inner = value.split(['?', '&', ';', '#']).skip(1);
    let is_secret = |pair: &str| {
        let name = pair.split_once('=').map(|(name, _)| known::judge(name));
        name.is_some_and(|name| name.as_parameter > Secrecy::Ordinary)
    };
    let looks_secret = scheme.eq_ignore_ascii_case("bearer")
        || value.split([' ', ',', '=']).any(is_jwt)
        || has_password(value)
        || inner.any(is_secret);
    match looks_secret {
        true => Secrecy::Unclear,
        false => Secrecy::Ordinary,
    }
}

/// Whether `value` is a URL such as `scheme://user:password@host`.
fn has_password(value: &str) -> bool {
    let authority = value
        .split_once("://")
        .and_then(|(_, rest)| rest.split(['/', '?', '#']).next());
    let user = authority.and_then(|authority| authority.rsplit_once('@'));
    user.is_some_and(|(user, _)| user.contains(':'))
}
