//! A new user's mistakes. None compiles, and `mistakes.py` checks what the compiler says of each.

use std::io;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use http::{Request, Response};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_ballast::http::Http;
use tower_ballast::{FnProtocol, Opaque, RetryLayer, ServicePolicy, TimeoutLayer};

type Client = legacy::Client<HttpConnector, String>;

struct Connection;

impl Service<u32> for Connection {
    type Response = u32;
    type Error = io::Error;
    type Future = std::future::Ready<io::Result<u32>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, number: u32) -> Self::Future {
        std::future::ready(Ok(number))
    }
}

#[derive(Debug)]
struct NoError;

struct ForeignBody;

async fn echo(number: u32) -> io::Result<u32> {
    Ok(number)
}

async fn reply<B>(_: Request<B>) -> io::Result<Response<String>> {
    Ok(Response::default())
}

// says: `Connection` is not `Clone`
// says: tower::buffer::Buffer
async fn a_layer_around_a_service_that_is_not_clone() {
    let service = ServiceBuilder::new()
        .layer(TimeoutLayer::new(Duration::from_secs(1)))
        .service(Connection);
    service.oneshot(1).await;
}

// says: `Connection` is not `Clone`
async fn a_stack_around_a_service_that_is_not_clone(policy: ServicePolicy) {
    let service = ServiceBuilder::new()
        .layer(policy.stack(Opaque))
        .service(Connection);
    service.oneshot(1).await;
}

// says: FnProtocol<u32, u32>: Protocol<
async fn a_protocol_for_another_request(policy: ServicePolicy, client: Client) {
    let protocol = FnProtocol::<u32, u32>::new();
    let mut client = policy.stack(protocol).layer(client);
    client.ready().await;
}

// says: does not describe calls from `u32`
fn a_protocol_for_another_request_in_a_bound(policy: ServicePolicy) -> impl Service<u32> {
    policy.stack(Http::new()).layer(service_fn(echo))
}

// says: Connection: Clone
async fn a_request_that_is_not_clone(policy: ServicePolicy) {
    let inner = service_fn(|_: Connection| echo(1));
    let service = policy.stack(FnProtocol::new()).layer(inner);
    service.oneshot(Connection).await;
}

// says: NoError: std::error::Error
async fn a_service_whose_error_is_no_error(policy: ServicePolicy) {
    let inner = service_fn(|_: u32| async { Err::<u32, _>(NoError) });
    let service = policy.stack(Opaque).layer(inner);
    service.oneshot(1).await;
}

// says: `std::error::Error` is not implemented for `NoError`
async fn a_closure_whose_error_is_no_error(policy: ServicePolicy) {
    let _ = policy.call().run(|| async { Err::<u32, _>(NoError) });
}

// says: Http: Protocol<Request<String>, Response<Incoming>>
async fn http_layers_without_the_adapter(client: Client) {
    let client = ServiceBuilder::new()
        .layer(RetryLayer::new(Http::new()))
        .service(client);
    client.oneshot(Request::new(String::new())).await;
}

// says: use `http_server()`
fn the_client_stack_on_a_router(policy: ServicePolicy) -> Router {
    Router::new().layer(policy.http_client())
}

// says: use `http_server()`
fn a_single_layer_on_a_router() -> Router {
    Router::new().layer(TimeoutLayer::new(Duration::from_secs(1)))
}

// says: `ForeignBody` cannot be the body
// says: `axum-08`
async fn a_body_whose_feature_is_off(policy: ServicePolicy) {
    let server = policy.http_server().layer(service_fn(reply::<ForeignBody>));
    server.oneshot(Request::new(ForeignBody)).await;
}

// says: `Rc<u32>` cannot be sent between threads
async fn a_closure_that_is_not_send_in_run_once(policy: ServicePolicy) {
    let number = Rc::new(1);
    let _ = policy.call().run_once("key", move || echo(*number));
}
