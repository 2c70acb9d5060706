//! The headers that hold a URL, which has another origin and base path on each side of the proxy.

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
    fn parse(value: &'a HeaderValue) -> Option<Self> {
        let text = str::from_utf8(value.as_bytes()).ok()?;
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

pub(crate) fn has_any(headers: &HeaderMap) -> bool {
    headers.keys().any(is_link)
}

fn is_link(name: &HeaderName) -> bool {
    name == LOCATION || name == CONTENT_LOCATION || name == DESTINATION
}

/// Points the links that are under one of `from` at the same resource under `to`.
pub(crate) fn rebase(headers: &mut HeaderMap, from: &[Root<'_>], to: &Root<'_>) {
    for (_, value) in headers.iter_mut().filter(|(name, _)| is_link(name)) {
        let moved = Link::parse(value).and_then(|link| link.moved(from, to));
        if let Some(Ok(moved)) = moved.map(HeaderValue::try_from) {
            *value = moved;
        }
    }
}

/// Whether `value` has the origin of `root`, and a path that `root` or `base` does not hold.
pub(crate) fn leaves(value: &HeaderValue, root: &Root<'_>, base: &str) -> bool {
    let link = Link::parse(value).filter(|link| link.is_at(root));
    link.is_some_and(|link| {
        link.below(root)
            .is_none_or(|below| !base.is_empty() && may_climb(below))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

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
