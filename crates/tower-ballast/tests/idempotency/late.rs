//! No attempt begins after its caller's deadline or its lease, in any form of the stack.

use std::io;

use http::{Request, Response};
use tokio::time::sleep;
use tower::util::BoxCloneService;
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_ballast::http::{Body, Http};
use tower_ballast::idempotency::{Scope, Store};
use tower_ballast::{Context, Error, IdempotencyLayer, RetryLayer};

use crate::client::upstream;
use crate::closures::Link;
use crate::{Runs, SECOND, memory, policies, post, states};

type Client = BoxCloneService<Request<Body>, Response<Body>, Error>;
type Upstream = BoxCloneService<Request<Body>, Response<Body>, io::Error>;

const FORMS: [&str; 3] = ["stack", "failover", "by hand"];

/// A keyed client whose lease is 3 s.
fn client(form: &str, store: impl Store, upstream: Upstream) -> Client {
    let policies = policies(&memory(), "lease = '3s'");
    let (http, upstream) = (Http::new(), tower_ballast::http::plain(upstream));
    if form == "by hand" {
        let keys =
            IdempotencyLayer::new("pay", Scope::None, store, http.clone(), http.client_codec());
        return ServiceBuilder::new()
            .layer(keys.lease(3 * SECOND))
            .layer(RetryLayer::new(http.clone()))
            .layer(http.adapter())
            .service(upstream)
            .boxed_clone();
    }
    let service = policies.with_store(store).service("pay").unwrap();
    if form == "stack" {
        return service.http_client().layer(upstream).boxed_clone();
    }
    let transports = [("only", http.adapter().layer(upstream))];
    let failover = service.failover(http.clone(), transports);
    failover.codec(http.client_codec()).boxed_clone()
}

/// Calls with a deadline, and then gives the work time to go on without its caller.
async fn pay_within(client: Client, seconds: f32) {
    let call = client.oneshot(post("k").body(Body::empty()).unwrap());
    let context = Context::current().with_timeout(SECOND.mul_f32(seconds));
    drop(context.scope(call).await);
    sleep(60 * SECOND).await;
}

#[tokio::test(start_paused = true)]
async fn work_that_was_turned_away_is_not_retried_after_its_callers_deadline() {
    for form in FORMS {
        for (seconds, expected) in [(0.5, (1, "")), (30.0, (2, "done"))] {
            let (store, (upstream, runs)) = (memory(), upstream(&["503 later"]));
            pay_within(client(form, store.clone(), upstream.boxed_clone()), seconds).await;
            assert_eq!((runs.count(), &*states(&store).await), expected, "{form}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn work_does_not_begin_when_its_service_is_ready_too_late() {
    for (seconds, expected) in [(1.0, (1, "")), (30.0, (2, "done"))] {
        let (store, (upstream, runs)) = (memory(), upstream(&["slow"]));
        let mut upstream = tower::limit::ConcurrencyLimit::new(upstream, 1);
        let other = upstream.ready().await.unwrap().call(Request::default());
        tokio::spawn(other);
        let client = client("failover", store.clone(), upstream.boxed_clone());
        pay_within(client, seconds).await;
        assert_eq!((runs.count(), &*states(&store).await), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn no_retry_is_sent_once_the_lease_has_lapsed() {
    for form in FORMS {
        for (cut_for, expected) in [(SECOND * 3 / 2, (2, "done")), (SECOND * 7 / 2, (1, ""))] {
            let (store, runs) = (memory(), Runs::default());
            let (link, counted) = (Link::to(&store).0, runs.clone());
            let throttles_once = service_fn(move |_| {
                let status = if counted.add() == 1 { 429 } else { 200 };
                let reply = Response::builder()
                    .status(status)
                    .header("retry-after", "5");
                std::future::ready(Ok(reply.body(Body::empty()).unwrap()))
            });
            let outage = async {
                sleep(SECOND / 100).await;
                link.set_cut(true);
                sleep(cut_for).await;
                link.set_cut(false);
            };
            let client = client(form, link.clone(), throttles_once.boxed_clone());
            tokio::join!(pay_within(client, 30.0), outage);
            assert_eq!((runs.count(), &*states(&store).await), expected, "{form}");
        }
    }
}
