//! Which futures and services cross threads. The API listing does not show it for futures, and
//! programs rely on it. This file is checked by being compiled.

use std::cell::Cell;
use std::future::Ready;
use std::io;
use std::rc::Rc;

use http::Request;
use tower::Service;
use tower::util::{BoxCloneService, BoxCloneSyncService};
use tower_ballast::breaker::CircuitBreaker;
use tower_ballast::governance::Governance;
use tower_ballast::http::{Adapter, Body, HttpClient, HttpServer};
use tower_ballast::idempotency::{Idempotency, JsonCodec, Keyed};
use tower_ballast::retry::Retry;
use tower_ballast::stack::{Failover, Stack};
use tower_ballast::timeout::Timeout;
use tower_ballast::{FnProtocol, ServicePolicy};

use crate::scripted::Upstream;

type Plain<Req> = FnProtocol<Req, u16>;
type Keys<Req> = Keyed<JsonCodec<Req>>;
type FutureOf<S, Req> = <S as Service<Req>>::Future;

/// A service whose future is `Send` and `Sync`, whatever it holds and is sent.
#[derive(Clone)]
struct Holding<T>(T);

impl<T, Req> Service<Req> for Holding<T> {
    type Response = u16;
    type Error = io::Error;
    type Future = Ready<io::Result<u16>>;

    fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> std::task::Poll<io::Result<()>> {
        Ok(()).into()
    }

    fn call(&mut self, _: Req) -> Self::Future {
        std::future::ready(Ok(200))
    }
}

const fn send<T: Send>() {}
const fn sync<T: Send + Sync>() {}
const fn sends<S: Service<Req, Future: Send> + Send, Req>() {}

// `Send` is enough: neither the service, its future nor the request need be `Sync`.
const _: () = {
    type Req = Cell<u8>;
    type Inner = BoxCloneService<Req, u16, io::Error>;
    sends::<Timeout<Inner, Plain<Req>>, Req>();
    sends::<CircuitBreaker<Inner, Plain<Req>>, Req>();
    sends::<Retry<Inner, Plain<Req>>, Req>();
    sends::<Governance<Inner, Plain<Req>>, Req>();
    sends::<Idempotency<Inner, Plain<Req>, Keys<Req>>, Req>();
    sends::<Stack<Inner, Plain<Req>>, Req>();
    sends::<Stack<Inner, Plain<Req>, Keys<Req>>, Req>();
    sends::<Failover<Inner, Plain<Req>>, Req>();
    sends::<Failover<Inner, Plain<Req>, Keys<Req>>, Req>();

    type Web = BoxCloneService<Request<Body>, http::Response<Body>, io::Error>;
    sends::<Adapter<Web>, Request<Body>>();
    sends::<HttpClient<Web>, Request<Body>>();
    sends::<HttpServer<Web>, Request<Body>>();
};

// These futures hold neither the service nor the request.
const _: () = {
    type Req = Rc<str>;
    type Inner = Holding<Rc<str>>;
    sync::<FutureOf<Timeout<Inner, Plain<Req>>, Req>>();
    sync::<FutureOf<CircuitBreaker<Inner, Plain<Req>>, Req>>();
    send::<FutureOf<Timeout<CircuitBreaker<Inner, Plain<Req>>, Plain<Req>>, Req>>();
};

// A retry future holds both, and is `Sync` if they are.
const _: () = sync::<FutureOf<Retry<Holding<()>, Plain<u8>>, u8>>();

// A service is `Sync` if its inner one is, though the inner future is not.
const _: () = {
    type Inner = BoxCloneSyncService<u8, u16, io::Error>;
    sync::<Timeout<Inner, Plain<u8>>>();
    sync::<CircuitBreaker<Inner, Plain<u8>>>();
    sync::<Retry<Inner, Plain<u8>>>();
    sync::<Governance<Inner, Plain<u8>>>();
    sync::<Idempotency<Inner, Plain<u8>, Keys<u8>>>();
    sync::<Stack<Inner, Plain<u8>>>();
    sync::<Stack<Inner, Plain<u8>, Keys<u8>>>();
    sync::<Failover<Inner, Plain<u8>>>();
    sync::<HttpClient<Upstream>>();
    sync::<HttpServer<Upstream>>();
    sync::<Body>();
};

// The closure form.
const _: fn(&ServicePolicy) = |policy| {
    fn is_send(_: impl Send) {}
    let not_sync = Cell::new(0_u16);
    let work = move || std::future::ready(io::Result::Ok(not_sync.get()));
    is_send(policy.call().run(work.clone()));
    is_send(policy.call().run_once("key", work.clone()));
    let lent = work.clone();
    is_send(policy.call().run_with(&mut Cell::new(0), move |_| lent()));
    is_send(policy.call().failover(&["a"], move |_| work()));
};
