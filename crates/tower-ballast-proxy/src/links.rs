//! The headers that hold a URL, which has another origin and base path on each side of the proxy.

use std::borrow::Cow;

use http::header::{CONTENT_LOCATION, LOCATION};
use http::{HeaderMap, HeaderName, HeaderValue};
use tower_ballast::http::may_climb;

pub(crate) const DESTINATION: HeaderName = HeaderName::from_static("destination");

/// Where a service's resources are, as one party sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Root<'a> {
    pub(crate) scheme: &'a str,
    /// Empty if the caller gave none.
    pub(crate) host: &'a str,
    /// It does not end in a slash.
    pub(crate) path: &'a str,
}

/// A URL that names its host, or a path from the top.
struct Link<'a> {
    scheme: Option<&'a str>,
    host: Option<&'a str>,
    path: &'a str,
    /// The query and the fragment.
    rest: &'a str,
}

impl<'a> Link<'a> {
    /// `None` for a relative path, which means the same under any root.
    fn parse(text: &'a str) -> Option<Self> {
        let (head, rest) = text.split_at(text.find(['?', '#']).unwrap_or(text.len()));
        let (scheme, head) = match head.split_once(':') {
            Some((scheme, head)) if !scheme.contains('/') => (Some(scheme), head),
            _ => (None, head),
        };
        let (host, path) = match head.strip_prefix("//") {
            Some(head) => {
                let (host, path) = head.split_at(head.find('/').unwrap_or(head.len()));
                (Some(host), path)
            }
            None if scheme.is_none() && head.starts_with('/') => (None, head),
            None => return None,
        };
        Some(Self {
            scheme,
            host,
            path,
            rest,
        })
    }

    fn is_at(&self, root: &Root<'_>) -> bool {
        let usual_port = if root.scheme == "https" {
            ":443"
        } else {
            ":80"
        };
        let [own, theirs] = [self.host.unwrap_or(root.host), root.host]
            .map(|host| host.trim_end_matches(usual_port));
        own.eq_ignore_ascii_case(theirs)
            && self
                .scheme
                .is_none_or(|scheme| scheme.eq_ignore_ascii_case(root.scheme))
    }

    fn below(&self, root: &Root<'_>) -> Option<&'a str> {
        let below = self.path.strip_prefix(root.path)?;
        let stays = root.path.is_empty() || !may_climb(below);
        (stays && (below.is_empty() || below.starts_with('/'))).then_some(below)
    }

    /// The same resource under `to`, if this is under one of `from`.
    fn moved(&self, from: &[Root<'_>], to: &Root<'_>) -> Option<String> {
        let root = from.iter().find(|root| self.is_at(root))?;
        let Some(below) = self.below(root) else {
            // On the other side, this path would name something else.
            let needs_host = self.host.is_none() && !root.host.is_empty();
            return needs_host
                .then(|| format!("{}://{}{}{}", root.scheme, root.host, self.path, self.rest));
        };
        let path = format!("{}{below}", to.path);
        let start = match path.as_bytes() {
            _ if self.host.is_some() && !to.host.is_empty() => {
                format!("{}://{}", to.scheme, to.host)
            }
            [] => "/".into(),
            // Without this, what follows would be read as a host.
            [b'/', b'/' | b'\\', ..] => "/.".into(),
            _ => String::new(),
        };
        Some(format!("{start}{path}{}", self.rest))
    }
}

/// A link as text. If it is not UTF-8, its bytes beyond ASCII are escaped.
fn text(value: &HeaderValue) -> Cow<'_, str> {
    let escape = |byte: &u8| match byte.is_ascii() {
        true => char::from(*byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    match str::from_utf8(value.as_bytes()) {
        Ok(text) => Cow::Borrowed(text),
        Err(_) => Cow::Owned(value.as_bytes().iter().map(escape).collect()),
    }
}

pub(crate) fn has_any(headers: &HeaderMap) -> bool {
    headers.keys().any(is_link)
}

fn is_link(name: &HeaderName) -> bool {
    name == LOCATION || name == CONTENT_LOCATION || name == DESTINATION
}

/// Points the links that are under one of `from` at the same resource under `to`.
pub(crate) fn rebase(headers: &mut HeaderMap, from: &[Root<'_>], to: &Root<'_>) {
    for (_, value) in headers.iter_mut().filter(|(name, _)| is_link(name)) {
        let moved = Link::parse(&text(value)).and_then(|link| link.moved(from, to));
        if let Some(Ok(moved)) = moved.map(|link| HeaderValue::from_bytes(link.as_bytes())) {
            *value = moved;
        }
    }
}

/// Whether `value` may name something outside the service, which its callers know as one of `callers`.
pub(crate) fn leaves(value: &HeaderValue, callers: &[Root<'_>], upstream: &Root<'_>) -> bool {
    let (text, has_base) = (text(value), !upstream.path.is_empty());
    // Servers differ in how they resolve a relative path, and many ignore a destination's host.
    let Some(link) = Link::parse(&text) else {
        return has_base;
    };
    match callers.iter().find(|root| link.is_at(root)) {
        Some(root) => link
            .below(root)
            .is_none_or(|below| has_base && may_climb(below)),
        None => has_base && !(link.is_at(upstream) && link.below(upstream).is_some()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROXY: Root<'static> = Root {
        scheme: "http",
        host: "proxy",
        path: "/dav",
    };
    const UPSTREAM: Root<'static> = Root {
        scheme: "http",
        host: "store",
        path: "/v1",
    };

    #[test]
    fn a_link_beyond_ascii_is_mapped() {
        for (given, expected) in [
            ("/dav/é".as_bytes(), "/v1/é"),
            (&b"/dav/\xe9"[..], "/v1/%E9"),
        ] {
            let value = HeaderValue::from_bytes(given).unwrap();
            let mut headers = HeaderMap::from_iter([(DESTINATION, value)]);
            rebase(&mut headers, &[PROXY], &UPSTREAM);
            assert_eq!(headers[DESTINATION].as_bytes(), expected.as_bytes());
        }
    }

    #[test]
    fn a_destination_stays_under_the_base_path() {
        let callers = [
            PROXY,
            Root {
                scheme: "https",
                ..PROXY
            },
        ];
        for (given, expected) in [
            ("/dav/b", false),
            ("https://proxy/dav/b", false),
            ("http://store/v1/b", false),
            ("../other/b", true),
            ("https://proxy/other/b", true),
            ("http://store/other/b", true),
            ("http://store/v1/../b", true),
            ("http://alias/other/b", true),
        ] {
            let value = HeaderValue::from_static(given);
            assert_eq!(leaves(&value, &callers, &UPSTREAM), expected, "{given}");
        }
    }

    #[test]
    fn a_link_names_the_same_resource_on_the_other_side() {
        let upstream = Root {
            scheme: "https",
            host: "api.test",
            path: "/v1",
        };
        let proxy = Root {
            scheme: "http",
            host: "localhost:8080",
            path: "",
        };
        for (given, expected) in [
            (
                "https://api.test/v1/a?b=/v1#c",
                "http://localhost:8080/a?b=/v1#c",
            ),
            ("HTTPS://API.test:443/v1", "http://localhost:8080"),
            ("//api.test/v1/a", "http://localhost:8080/a"),
            ("/v1/a:b", "/a:b"),
            ("/v1?a", "/?a"),
            ("/v1//other.test", "/.//other.test"),
            ("/v10/a", "https://api.test/v10/a"),
            ("/v1/../a", "https://api.test/v1/../a"),
            ("https://api.test/login", "https://api.test/login"),
            ("http://api.test/v1/a", "http://api.test/v1/a"),
            ("https://api.test:8443/v1/a", "https://api.test:8443/v1/a"),
            ("https://api.test.other/v1/a", "https://api.test.other/v1/a"),
            ("../a", "../a"),
            ("urn:/v1/a", "urn:/v1/a"),
        ] {
            let mut headers = HeaderMap::from_iter([(LOCATION, HeaderValue::from_static(given))]);
            rebase(&mut headers, &[upstream], &proxy);
            assert_eq!(headers[LOCATION], expected);
        }
    }
}
