//! GETs to a service that answers from memory.

use std::fmt::Debug;
use std::io;
use std::ops::Range;
use std::task::{Context, Poll};

use futures_util::TryFutureExt;
use futures_util::future::MapOk;
use http::header::{ACCEPT, USER_AGENT};
use http::{HeaderName, HeaderValue, Request, Response, Uri};
use http_body_util::{BodyExt, Empty};
use tower::{Service, ServiceExt};

use crate::harness::{Answer, Backend, Stack};

type Get = Request<Empty<bytes::Bytes>>;

static TWO_HEADERS: [(HeaderName, HeaderValue); 2] = [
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
        get_each(&mut self.0, requests).await;
    }
}

async fn get_each<S, B>(client: &mut S, requests: Range<u64>)
where
    S: Service<Get, Response = Response<B>, Error: Debug>,
    B: BodyExt<Error: Debug> + Unpin,
{
    let uri = Uri::from_static("http://weather.internal:8080/v1/forecast?days=3");
    for _ in requests {
        let mut request = Get::default();
        *request.uri_mut() = uri.clone();
        request.headers_mut().extend(TWO_HEADERS.iter().cloned());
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
