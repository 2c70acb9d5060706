//! Which of a listener's services takes a request.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use http::header::HOST;
use http::uri::{Authority, PathAndQuery};
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode, Uri, Version};
use tower::{Layer, Service};
use tower_ballast::http::{Body, HttpClient};
use tower_ballast::{Endpoint, ServicePolicy};

use super::links::{self, DESTINATION, Root};
use super::plan::ServicePlan;
use super::refusal::Refusal;
use super::upstream::{Transport, Upstream};

const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const LOG_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) type Client = HttpClient<UnderBasePath>;

pub(crate) struct Route {
    /// Its place among the listener's routes.
    pub(crate) id: usize,
    pub(crate) service: Arc<str>,
    preserve_host: bool,
    /// Only cloned.
    pub(crate) client: Mutex<Client>,
    pub(crate) policy: ServicePolicy,
    /// That of the listener.
    scheme: &'static str,
    hosts: Vec<String>,
    path_prefix: String,
    upstream: Upstream,
    /// The codes whose errors have been logged in the last minute.
    logged: Mutex<HashMap<String, Instant>>,
}

#[derive(Default)]
pub(crate) struct Routes(Vec<Route>);

impl Routes {
    pub(crate) fn add(&mut self, plan: &ServicePlan, policy: &ServicePolicy, transport: Transport) {
        if !plan.upstreams.replicas.is_empty() {
            policy.set_endpoints(plan.upstreams.replicas.iter().cloned());
        }
        policy.balance_over_tls();
        let stack = policy.http_client().layer(UnderBasePath(
            plan.upstreams.first.clone().into(),
            transport,
        ));
        self.0.push(Route {
            id: self.0.len(),
            service: plan.name.as_str().into(),
            preserve_host: plan.preserve_host,
            client: Mutex::new(stack),
            policy: policy.clone(),
            scheme: if plan.tls.is_some() { "https" } else { "http" },
            hosts: plan.hosts.clone(),
            path_prefix: plan.path_prefix.clone(),
            upstream: plan.upstreams.first.clone(),
            logged: Mutex::default(),
        });
    }

    /// The route with the closest host and then the longest prefix, and the URI that its policy sees.
    pub(crate) fn find<B>(
        &self,
        request: &Request<B>,
        listener: SocketAddr,
    ) -> Result<(&Route, Uri), Refusal> {
        let by_host = self.0.iter().any(|route| !route.hosts.is_empty());
        let host = by_host
            .then(|| host_of(request))
            .flatten()
            .unwrap_or_default();
        let takers = self
            .0
            .iter()
            .filter(|route| route.takes_path(request.uri().path()));
        let (_, route) = takers
            .filter_map(|route| Some(((route.closeness(&host)?, route.path_prefix.len()), route)))
            .max_by_key(|(rank, _)| *rank)
            .ok_or_else(|| {
                Refusal::new(StatusCode::NOT_FOUND, "No service takes this host and path")
            })?;

        if route.hosts.is_empty() && route.is_for_another_host(request, listener) {
            let title = "This is not a forward proxy, and the request is for another host";
            return Err(Refusal::new(StatusCode::MISDIRECTED_REQUEST, title));
        }
        let target = route.without_prefix(request.uri());
        let target = target.filter(|target| route.upstream.can_take(target));
        let target = target
            .ok_or_else(|| Refusal::bad_request("The path could leave the upstream's base path"))?;
        Ok((route, route.upstream.uri(target)))
    }
}

/// In lower case, without a port or a final dot.
fn host_of<B>(request: &Request<B>) -> Option<String> {
    let header = || Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok();
    let authority = request.uri().authority().cloned().or_else(header)?;
    Some(authority.host().trim_end_matches('.').to_ascii_lowercase())
}

/// How a caller named the proxy.
pub(crate) struct Front {
    scheme: &'static str,
    host: Option<HeaderValue>,
}

impl Route {
    /// Whether to log the words of an error with this code. A flood of them gets one line a minute.
    pub(crate) fn may_log(&self, code: &str) -> bool {
        let mut logged = crate::lock(&self.logged);
        logged.retain(|_, at| at.elapsed() < LOG_INTERVAL);
        !logged.contains_key(code) && logged.insert(code.to_owned(), Instant::now()).is_none()
    }

    pub(crate) fn front<B>(&self, request: &Request<B>) -> Front {
        // HTTP/2 has the host in the URI.
        let in_uri = request
            .uri()
            .authority()
            .and_then(|host| host.as_str().parse().ok());
        // Something in front of the proxy may have ended the caller's TLS.
        let is_https = request
            .headers()
            .get(FORWARDED_PROTO)
            .is_some_and(|scheme| scheme == "https");
        Front {
            scheme: if is_https { "https" } else { self.scheme },
            host: in_uri.or_else(|| request.headers().get(HOST).cloned()),
        }
    }

    /// The service's root for the caller, and the roots that the upstream may know itself by.
    fn roots<'a>(&'a self, front: &'a Front) -> (Root<'a>, [Root<'a>; 3]) {
        let host = front.host.as_ref().and_then(|host| host.to_str().ok());
        let callers = Root {
            scheme: front.scheme,
            host: host.unwrap_or_default(),
            path: &self.path_prefix,
        };
        let own = self.upstream.root();
        match host.filter(|_| self.preserve_host) {
            Some(host) => (
                callers,
                [
                    Root { host, ..own },
                    Root {
                        path: own.path,
                        ..callers
                    },
                    own,
                ],
            ),
            None => (callers, [own; 3]),
        }
    }

    /// Gives a request the `Host` and the links that the upstream expects.
    pub(crate) fn address<B>(
        &self,
        request: &mut Request<B>,
        front: &Front,
    ) -> Result<(), Refusal> {
        let writes_there = ["COPY", "MOVE"].contains(&request.method().as_str());
        let headers = request.headers_mut();
        match front.host.clone().filter(|_| self.preserve_host) {
            Some(host) => headers.insert(HOST, host),
            None => headers.remove(HOST),
        };
        if links::has_any(headers) {
            let (callers, [upstream, ..]) = self.roots(front);
            // Something in front may have ended the caller's TLS without saying so.
            let callers = ["http", "https"].map(|scheme| Root { scheme, ..callers });
            let leaves = |link| links::leaves(link, &callers, &upstream);
            if writes_there && headers.get_all(DESTINATION).iter().any(leaves) {
                // The status for a destination on another server (RFC 4918, 9.9.4).
                return Err(Refusal::new(
                    StatusCode::BAD_GATEWAY,
                    "The destination is outside this service",
                ));
            }
            links::rebase(headers, &callers, &upstream);
        }
        Ok(())
    }

    /// Makes a response's links lead back through the proxy.
    pub(crate) fn map_response(&self, headers: &mut HeaderMap, front: &Front) {
        if links::has_any(headers) {
            let (callers, upstream) = self.roots(front);
            links::rebase(headers, &upstream, &callers);
        }
    }

    /// A whole name is closer than any wildcard, and a longer wildcard than a shorter one.
    fn closeness(&self, host: &str) -> Option<usize> {
        let matches = self
            .hosts
            .iter()
            .filter_map(|pattern| match pattern.strip_prefix('*') {
                Some(suffix) => host.ends_with(suffix).then_some(suffix.len()),
                None => (pattern == host).then_some(usize::MAX),
            });
        matches.max().or(self.hosts.is_empty().then_some(0))
    }

    /// Whether the request is one that a client sends to its `HTTP_PROXY`, for a host that is neither
    /// this proxy nor its upstream. In HTTP/2 every request names a host, so none can be told apart.
    fn is_for_another_host<B>(&self, request: &Request<B>, listener: SocketAddr) -> bool {
        let uri = request.uri();
        let Some(host) = uri.host().filter(|_| request.version() < Version::HTTP_2) else {
            return false;
        };
        let is_this_machine = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => {
                address == listener.ip()
                    || (address.is_loopback() && listener.ip().is_unspecified())
            }
            Err(_) => host.eq_ignore_ascii_case("localhost"),
        };
        let is_this_proxy = is_this_machine && uri.port_u16().unwrap_or(80) == listener.port();
        !is_this_proxy && !self.upstream.is_all_of(uri)
    }

    fn takes_path(&self, path: &str) -> bool {
        let rest = path.strip_prefix(&self.path_prefix);
        self.path_prefix.is_empty()
            || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    fn without_prefix(&self, uri: &Uri) -> Option<PathAndQuery> {
        match uri.path_and_query() {
            None => Some(PathAndQuery::from_static("/")),
            Some(target) if self.path_prefix.is_empty() => Some(target.clone()),
            Some(target) => {
                let rest = target.as_str().strip_prefix(&self.path_prefix)?;
                format!("/{}", rest.strip_prefix('/').unwrap_or(rest))
                    .try_into()
                    .ok()
            }
        }
    }
}

/// Adds the base path below the stack, so that an operation's `match` is the same under any.
#[derive(Clone)]
pub(crate) struct UnderBasePath(Arc<Upstream>, Transport);

impl Service<Request<Body>> for UnderBasePath {
    type Response = <Transport as Service<Request<Body>>>::Response;
    type Error = <Transport as Service<Request<Body>>>::Error;
    type Future = <Transport as Service<Request<Body>>>::Future;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.1.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        // An endpoint or a fallback has put its own there.
        let Some(endpoint) = request.extensions().get::<Endpoint>().cloned() else {
            self.0.add_base_path(request.uri_mut());
            return self.1.call(request);
        };
        // Above the stack, links name the first upstream, whichever endpoint takes the request.
        let (first, host) = (self.0.clone(), request.headers().get(HOST).cloned());
        let [as_sent, _] = roots_of(&endpoint, host.as_ref());
        let as_preserved = Root {
            host: as_sent.host,
            ..first.root()
        };
        links::rebase(
            request.headers_mut(),
            &[first.root(), as_preserved],
            &as_sent,
        );
        let transport = self.1.clone();
        Box::pin(async move {
            let mut response = transport.send(request).await?;
            links::rebase(
                response.headers_mut(),
                &roots_of(&endpoint, host.as_ref()),
                &first.root(),
            );
            Ok(response)
        })
    }
}

/// An endpoint's root under the `Host` that it was sent, and under its own address.
fn roots_of<'a>(endpoint: &'a Endpoint, host: Option<&'a HeaderValue>) -> [Root<'a>; 2] {
    let own = Root {
        scheme: endpoint.scheme(),
        host: endpoint.node(),
        path: endpoint.base_path(),
    };
    let host = host.and_then(|host| host.to_str().ok()).unwrap_or(own.host);
    [Root { host, ..own }, own]
}
