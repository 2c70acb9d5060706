//! An upstream's URL.

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use http::uri::{Authority, Parts, PathAndQuery, Scheme};
use http::{Request, Response, Uri};
use tower::{BoxError, ServiceExt};
use tower_ballast::http::{Body, may_climb};

use super::Transport;
use crate::links::Root;

/// A scheme, host and port, and the path that goes before each request's own.
#[derive(Clone, Debug, PartialEq)]
pub struct Upstream {
    scheme: Scheme,
    authority: Authority,
    /// It does not end in a slash.
    base_path: Option<Arc<str>>,
}

/// An error follows the name of the flag or key, and leaves out the text, which may hold a password.
impl FromStr for Upstream {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "takes http://HOST[:PORT][/PATH] or https://HOST[:PORT][/PATH]";
        let uri = text.parse::<Uri>().map_err(|_| EXPECTED)?;
        let (scheme, authority) = uri.scheme().zip(uri.authority()).ok_or(EXPECTED)?;
        if authority.as_str().contains('@') {
            return Err("takes no credentials: send them in each request's headers");
        }
        let bad_port = authority.port().is_none() && authority.as_str() != authority.host();
        if ![Scheme::HTTP, Scheme::HTTPS].contains(scheme)
            || authority.host().is_empty()
            || bad_port
        {
            return Err(EXPECTED);
        }
        if text.contains(['?', '#']) {
            return Err("takes no query or fragment");
        }
        let base_path = uri.path().trim_end_matches('/');
        Ok(Upstream {
            scheme: scheme.clone(),
            authority: authority.clone(),
            base_path: (!base_path.is_empty()).then(|| base_path.into()),
        })
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let base_path = self.base_path.as_deref().unwrap_or_default();
        write!(f, "{}://{}{base_path}", self.scheme, self.authority)
    }
}

impl Upstream {
    pub(crate) fn has_tls(&self) -> bool {
        self.scheme == Scheme::HTTPS
    }

    pub(crate) fn root(&self) -> Root<'_> {
        Root {
            scheme: self.scheme.as_str(),
            host: self.authority.as_str(),
            path: self.base_path.as_deref().unwrap_or_default(),
        }
    }

    /// The URI that the policy sees, which has no base path.
    pub(crate) fn uri(&self, target: PathAndQuery) -> Uri {
        let mut parts = Parts::default();
        parts.scheme = Some(self.scheme.clone());
        parts.authority = Some(self.authority.clone());
        parts.path_and_query = Some(target);
        Uri::from_parts(parts).expect("a scheme, an authority and a target make a URI")
    }

    /// Whether this is the host that `uri` names, with no base path that would change its meaning.
    pub(crate) fn is_all_of(&self, uri: &Uri) -> bool {
        self.base_path.is_none() && uri.authority() == Some(&self.authority)
    }

    /// Whether `target` can go after the base path, and is sure to stay under it.
    pub(crate) fn can_take(&self, target: &PathAndQuery) -> bool {
        self.base_path.is_none() || (!may_climb(target.path()) && self.joined(target).is_some())
    }

    /// Leaves the endpoint that `uri` names as it is.
    pub(crate) fn add_base_path(&self, uri: &mut Uri) {
        if let Some(joined) = uri.path_and_query().and_then(|target| self.joined(target)) {
            let mut parts = std::mem::take(uri).into_parts();
            parts.path_and_query = Some(joined);
            *uri = Uri::from_parts(parts).expect("only the target has changed");
        }
    }

    /// `None` without a base path, for `OPTIONS *`, and past the length of a URI.
    fn joined(&self, target: &PathAndQuery) -> Option<PathAndQuery> {
        let base_path = self.base_path.as_deref().filter(|_| target != "*")?;
        format!("{base_path}{target}").try_into().ok()
    }

    /// Sends one request, under no policy, to its target below this URL. That suits an admin port.
    pub async fn send(
        &self,
        mut request: Request<Body>,
        ca_file: Option<&Path>,
    ) -> Result<Response<Body>, BoxError> {
        let target = request.uri().path_and_query().cloned();
        *request.uri_mut() = self.uri(target.unwrap_or(PathAndQuery::from_static("/")));
        self.add_base_path(request.uri_mut());
        let response = Transport::for_admin(ca_file)?.oneshot(request).await?;
        Ok(response.map(Body::new))
    }
}
