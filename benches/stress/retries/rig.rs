//! HTTP services in memory.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use http::{Request, Response, StatusCode};
use tower::util::BoxCloneSyncService;
use tower::{Service, ServiceExt, service_fn};

pub(super) type Http = BoxCloneSyncService<Request<String>, Response<String>, io::Error>;

pub(super) fn get() -> Request<String> {
    let request = Request::get("http://next.internal/").body(String::new());
    request.expect("a valid request")
}

fn unavailable() -> Response<String> {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    response
}

#[derive(Default)]
pub(super) struct DeadBackend(Arc<AtomicU32>);

impl DeadBackend {
    pub(super) fn service(&self) -> Http {
        let requests = self.0.clone();
        Http::new(service_fn(move |_| {
            requests.fetch_add(1, Ordering::Relaxed);
            async { Ok(unavailable()) }
        }))
    }

    pub(super) fn requests(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Passes on only what a socket would: no task context, extensions or error values.
pub(super) fn wire(server: Http) -> Http {
    Http::new(service_fn(move |mut request: Request<String>| {
        request.extensions_mut().clear();
        let served = tokio::spawn(server.clone().oneshot(request));
        async {
            let mut response = served.await?.unwrap_or_else(|_| unavailable());
            response.extensions_mut().clear();
            Ok(response)
        }
    }))
}

pub(super) fn boxed<S, B>(service: S) -> Http
where
    S: Service<Request<String>, Response = Response<B>, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
{
    let service = service.map_response(|response: Response<B>| response.map(|_| String::new()));
    Http::new(service.map_err(|_| io::Error::other("a layer refused, or timed out")))
}
