//! The stack as the HTTP layer of aws-sdk-s3 and object_store.
//!
//! A [`Connector`] goes into the client's builder, and turns the client's own retries off so that
//! attempts do not multiply. It sits below the signer, and keeps the signature valid.
//!
//! Multipart calls and batch deletes are safe to repeat, although they are POSTs. A reply that is
//! not an object's content is read within the attempt, so a cut one is retried. A conditional write
//! that is refused after an attempt whose reply was lost fails with [`MaybeOwnWrite`].

#[cfg(feature = "aws-sdk-s3")]
mod aws;
#[cfg(feature = "object_store")]
mod object_store;
mod own_write;
mod proxy;
mod rules;
mod signature;
mod transport;

use std::sync::Arc;

use http::{Request, Response, StatusCode};
use hyper_util::client::legacy::connect::capture_connection;
use tower::util::BoxCloneSyncService;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_ballast::http::Body;
use tower_ballast::{BoxError, Error, Report, ServicePolicy};

pub use own_write::MaybeOwnWrite;
pub use transport::Transport;

use self::signature::Signer;

type Client = BoxCloneSyncService<Request<Body>, Response<Body>, BoxError>;

/// One service's stack around an HTTP client, ready to be put into storage clients.
#[derive(Clone, Debug)]
pub struct Connector {
    stack: BoxCloneSyncService<Request<Body>, Response<Body>, Error>,
    #[cfg(feature = "object_store")]
    parts: object_store::Parts,
}

impl Connector {
    /// Uses a [`Transport`], with the proxies of this process's environment.
    pub fn new(policy: &ServicePolicy) -> Self {
        Self::with_client(policy, Transport::new(|name| std::env::var(name).ok()))
    }

    /// Uses your HTTP client, such as hyper-util's with your own TLS, proxy or pool settings.
    pub fn with_client<S, B>(policy: &ServicePolicy, client: S) -> Self
    where
        S: Service<Request<Body>, Response = Response<B>> + Clone + Send + Sync + 'static,
        S::Future: Send,
        S::Error: Into<BoxError>,
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        let client = Client::new(
            client
                .map_response(|response| response.map(Body::new))
                .map_err(Into::into),
        );
        #[cfg(feature = "object_store")]
        let parts = object_store::Parts {
            policy: policy.clone(),
            client: client.clone(),
            is_built_in: std::any::TypeId::of::<S>() == std::any::TypeId::of::<Transport>(),
        };
        let attempt = service_fn(move |mut request: Request<Body>| {
            let connection = capture_connection(&mut request);
            let (client, reply) = (client.clone(), rules::Reply::to(&request));
            async move {
                signature::renew_if_old(&mut request).await;
                let response = client.oneshot(request).await?;
                // MinIO hangs up after a 412 without notice, which would break the next request.
                if response.status() == StatusCode::PRECONDITION_FAILED
                    && let Some(connection) = &*connection.connection_metadata()
                {
                    connection.poison();
                }
                reply.complete(response).await
            }
        });
        Self {
            stack: BoxCloneSyncService::new(policy.http_client().layer(attempt)),
            #[cfg(feature = "object_store")]
            parts,
        }
    }

    async fn send(
        &self,
        mut request: Request<Body>,
        signer: &Arc<dyn Signer>,
    ) -> Result<Response<Body>, BoxError> {
        signature::preserve(&mut request, signer);
        if let Some(repeat) = rules::repeat(&request) {
            request.extensions_mut().get_or_insert(repeat);
        }
        let refusal = own_write::refusal_of_repeat(&request);
        let mut response = self.stack.clone().oneshot(request).await?;
        // Under 200, object_store notices only two error codes, and would report a success.
        let stop = response.extensions().get::<Report>().and_then(Report::stop);
        if response.status().is_success() && stop.is_some() {
            *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
        }
        match MaybeOwnWrite::in_response(&response, refusal) {
            Some(error) => Err(error.into()),
            None => Ok(response),
        }
    }
}

/// Whether [`Connector::send`] failed for lack of time.
fn timed_out(error: &BoxError) -> bool {
    error
        .downcast_ref::<Error>()
        .is_some_and(|error| error.kind() == tower_ballast::ErrorKind::Timeout)
}
