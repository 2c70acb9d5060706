//! A service's stack, with what its user has declared of their client.

use http::Extensions;
use reqwest::RequestBuilder;
use tower_ballast::ServicePolicy;
use tower_ballast::http::Unseen;

use super::Sending;

/// A service's retries, timeouts and breaker, for a reqwest client.
///
/// reqwest does not show a client's settings, so the stack assumes that it may have default headers
/// and may follow redirects. Say what yours does not do, and the stack can do more.
///
/// ```no_run
/// use tower_ballast_clients::reqwest::Ballast;
///
/// # async fn run(api: tower_ballast::ServicePolicy) -> Result<(), tower_ballast::BoxError> {
/// let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).build()?;
/// let api = Ballast::new(&api).without_default_headers().without_redirects();
/// let forecast = api.send(client.get("https://api.example.com/forecast")).await?;
/// # Ok(()) }
/// ```
///
/// It is a tower `Layer` for a `reqwest::Client`, and gives a service of reqwest's own types:
///
/// ```
/// # fn build(api: tower_ballast::ServicePolicy, client: reqwest::Client) {
/// # use tower_ballast_clients::reqwest::Ballast;
/// let service = tower::ServiceBuilder::new().layer(Ballast::new(&api)).service(client);
/// # }
/// ```
///
/// With the feature `reqwest-middleware` it is also a `Middleware`, whose errors hold a
/// [`tower_ballast::Error`]. Middleware that is added before it runs once for each call, and what is
/// added after it runs for each attempt.
#[derive(Clone, Debug)]
pub struct Ballast {
    pub(super) service: ServicePolicy,
    pub(super) unseen: Unseen,
}

impl Ballast {
    /// The stack of one service's policy.
    pub fn new(service: &ServicePolicy) -> Self {
        Self {
            service: service.clone(),
            unseen: Unseen::ALL,
        }
    }

    /// Says that neither the client's `default_headers` nor any later middleware adds a credential or
    /// an idempotency key. Calls can then go to any fallback, be given a generated key, and be served a
    /// stored response with no credential of their own.
    #[must_use]
    pub fn without_default_headers(mut self) -> Self {
        self.unseen.headers = false;
        self
    }

    /// Says that the client was built with [`Policy::none`](reqwest::redirect::Policy::none). A
    /// restricted dataset can then be sent, and any POST that met a 429 can be sent again.
    #[must_use]
    pub fn without_redirects(mut self) -> Self {
        self.unseen.redirects = false;
        self
    }

    /// Like [`send_through`](super::SendThrough::send_through), with what has been said of the client.
    pub fn send(&self, request: RequestBuilder) -> Sending {
        Sending {
            request,
            stack: self.clone(),
            extensions: Extensions::new(),
        }
    }
}
