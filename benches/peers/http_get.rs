//! GETs to a service that answers from memory, and the allocations that `http_client()` adds to one.

use std::fmt::Debug;
use std::io;
use std::ops::Range;
use std::task::{Context, Poll};

use futures_util::TryFutureExt;
use futures_util::future::MapOk;
use http::header::{ACCEPT, USER_AGENT};
use http::{HeaderName, HeaderValue, Request, Response, Uri};
use http_body_util::{BodyExt, Empty};
use tower::{Layer, Service, ServiceExt};

use crate::harness::{Answer, Backend, Scenario, Stack, allocations_per_call};
use crate::ours;

type Get = Request<Empty<bytes::Bytes>>;

pub(crate) type Headers = &'static [(HeaderName, HeaderValue)];

pub(crate) static TWO_HEADERS: [(HeaderName, HeaderValue); 2] = [
    (ACCEPT, HeaderValue::from_static("application/json")),
    (USER_AGENT, HeaderValue::from_static("bench/1")),
];

#[derive(Clone)]
pub(crate) struct HttpBackend(pub(crate) Backend);

impl Service<Get> for HttpBackend {
    type Response = Response<String>;
    type Error = io::Error;
    type Future = MapOk<Answer, fn(u64) -> Response<String>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Get) -> Self::Future {
        self.0
            .answer(0)
            .map_ok(|_| Response::new(String::from("sunny")))
    }
}

/// A client that is driven with GETs of two headers, each read to its end.
#[derive(Clone)]
pub(crate) struct Gets<S>(pub(crate) S);

impl<S, B> Stack for Gets<S>
where
    S: Service<Get, Response = Response<B>, Error: Debug + Send, Future: Send>
        + Clone
        + Send
        + 'static,
    B: BodyExt<Error: Debug, Data: Send> + Send + Unpin,
{
    async fn call_each(mut self, requests: Range<u64>) {
        get_each(&mut self.0, &TWO_HEADERS, requests).await;
    }
}

async fn get_each<S, B>(client: &mut S, headers: Headers, requests: Range<u64>)
where
    S: Service<Get, Response = Response<B>, Error: Debug>,
    B: BodyExt<Error: Debug> + Unpin,
{
    let uri = Uri::from_static("http://weather.internal:8080/v1/forecast?days=3");
    for _ in requests {
        let mut request = Get::default();
        *request.uri_mut() = uri.clone();
        request.headers_mut().extend(headers.iter().cloned());
        let client = client.ready().await.expect("a ready client");
        let mut body = client.call(request).await.expect("a response").into_body();
        while body
            .frame()
            .await
            .map(|frame| frame.expect("a whole body"))
            .is_some()
        {}
    }
}

/// For a call that is pending once, and whose response is read to its end.
pub(crate) fn added_allocations(headers: Headers, calls: u64) -> f64 {
    let plain = HttpBackend(Backend { yields: true });
    let guarded = ours::policy("").http_client().layer(plain.clone());
    allocations(guarded, headers, calls) - allocations(plain, headers, calls)
}

fn allocations<S, B>(client: S, headers: Headers, calls: u64) -> f64
where
    S: Service<Get, Response = Response<B>, Error: Debug> + Clone,
    B: BodyExt<Error: Debug> + Unpin,
{
    let runtime = Scenario::Yield.runtime();
    allocations_per_call(
        |calls| runtime.block_on(get_each(&mut client.clone(), headers, 0..calls)),
        calls,
    )
}
