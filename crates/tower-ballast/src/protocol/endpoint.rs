use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

use super::{FallbackGroup, PossibleCredential};

/// One of the addresses that a service's calls can go to: `scheme://host[:port][/base]`.
///
/// A [`Protocol`](crate::Protocol) is given the chosen one as [`Stamp::Endpoint`](crate::Stamp::Endpoint).
///
/// ```
/// let endpoint: tower_ballast::Endpoint = "https://eu.example.com:8443/v1".parse()?;
/// assert_eq!(endpoint.node(), "eu.example.com:8443");
/// # Ok::<(), tower_ballast::BoxError>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Endpoint(Arc<Parts>);

#[derive(Clone, PartialEq, Eq)]
struct Parts {
    url: String,
    /// Where the node begins and ends in `url`.
    node: (usize, usize),
    /// The DNS name that the node is an address of.
    name: Option<String>,
    /// Set for a fallback, which is somebody else's service.
    fallback_group: Option<FallbackGroup>,
}

/// Why a text is not an [`Endpoint`]. It leaves the text out, which may hold a password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidEndpoint(&'static str);

impl FromStr for Endpoint {
    type Err = InvalidEndpoint;

    fn from_str(url: &str) -> Result<Self, InvalidEndpoint> {
        let url = url.trim().trim_end_matches('/');
        let made_of = |text: &str, marks: &str| {
            text.chars()
                .all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let (node, base) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (host, port) = node
            .rsplit_once(':')
            .filter(|(_, port)| !port.ends_with(']'))
            .map_or((node, None), |(host, port)| (host, Some(port)));
        let is_host = match host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
            Some(address) => address.parse::<Ipv6Addr>().is_ok(),
            None => !host.is_empty() && made_of(host, "-._"),
        };
        let why = if scheme.is_empty() || !made_of(scheme, "+-.") {
            "it must begin with a scheme, such as `http://`"
        } else if rest.contains(['@', '?', '#']) {
            "it must have no user, password, query or fragment"
        } else if !is_host {
            "its host is not valid"
        } else if port.is_some_and(|port| port.parse::<u16>().is_err()) {
            "its port is not valid"
        } else if !made_of(base, "/-._~%!$&'()*+,;=:") {
            "its path has a character that must be escaped"
        } else {
            let start = scheme.len() + "://".len();
            let url = format!("{}://{rest}", scheme.to_ascii_lowercase());
            return Ok(Self(Arc::new(Parts {
                url,
                node: (start, start + node.len()),
                name: None,
                fallback_group: None,
            })));
        };
        Err(InvalidEndpoint(why))
    }
}

impl Endpoint {
    /// The whole address, with no `/` at its end.
    pub fn url(&self) -> &str {
        &self.0.url
    }

    /// The host and port, by which its breaker and limits are known.
    pub fn node(&self) -> &str {
        &self.0.url[self.0.node.0..self.0.node.1]
    }

    /// The headers that the policy gives a fallback. They may be secrets.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        let headers = self
            .0
            .fallback_group
            .iter()
            .flat_map(|fallback_group| &fallback_group.headers);
        headers.map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Whether the caller's own credentials may be sent there.
    pub fn gets_credentials(&self) -> bool {
        self.0
            .fallback_group
            .as_ref()
            .is_none_or(|fallback_group| fallback_group.gets_credentials)
    }

    /// The scheme, in lower case.
    pub fn scheme(&self) -> &str {
        &self.0.url[..self.0.node.0 - "://".len()]
    }

    /// The path that goes before each request's own. It is empty, or does not end in `/`.
    pub fn base_path(&self) -> &str {
        &self.0.url[self.0.node.1..]
    }

    /// The name, with any port, in `endpoints.dns` that this is an address of.
    pub fn dns_name(&self) -> Option<&str> {
        self.0.name.as_deref()
    }

    pub(crate) fn fallback_group(&self) -> Option<&FallbackGroup> {
        self.0.fallback_group.as_ref()
    }

    /// Whether a request with these possible credentials may be sent there.
    pub(crate) fn settles(&self, possible_credentials: &[PossibleCredential]) -> bool {
        self.fallback_group().is_none_or(|group| {
            possible_credentials
                .iter()
                .all(|credential| group.settles(credential))
        })
    }

    pub(crate) fn into_fallback(mut self, fallback_group: FallbackGroup) -> Self {
        Arc::make_mut(&mut self.0).fallback_group = Some(fallback_group);
        self
    }

    pub(crate) fn host_and_port(&self) -> String {
        let node = self.node();
        let has_port = node.contains(':') && !node.ends_with(']');
        let usual = if self.scheme() == "https" {
            ":443"
        } else {
            ":80"
        };
        format!("{node}{}", if has_port { "" } else { usual })
    }

    /// The same service at one of the addresses of its name.
    pub(crate) fn at_address(&self, address: SocketAddr) -> Option<Self> {
        let mut found: Self = format!("{}://{address}{}", self.scheme(), self.base_path())
            .parse()
            .ok()?;
        Arc::make_mut(&mut found.0).name = Some(self.node().to_owned());
        Some(found)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.url()).finish()
    }
}

impl fmt::Display for InvalidEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "not the URL of an endpoint: {}", self.0)
    }
}

impl std::error::Error for InvalidEndpoint {}
