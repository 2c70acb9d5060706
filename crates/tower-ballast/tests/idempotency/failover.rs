//! One claim for all the transports of a failover.

use std::io;

use http::{Request, Response, request::Builder};
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, ServiceExt};
use tower_ballast::http::{Body, Http};
use tower_ballast::idempotency::MemoryStore;
use tower_ballast::{Context, Effect, Error, ErrorKind, Failure};

use crate::client::upstream;
use crate::{Runs, SECOND, memory, policies, post, states, summary};

const ONCE_EACH: &str = "[retry]\nenabled = false";

/// Two transports that follow these scripts, and how often each has run.
fn failover(
    store: &MemoryStore,
    more: &str,
    scripts: [&'static [&'static str]; 2],
) -> (
    impl Service<Request<Body>, Response = Response<Body>, Error = Error> + Clone + use<>,
    impl Fn() -> [usize; 2] + use<>,
) {
    let ([(a, first), (b, second)], http) = (scripts.map(upstream), Http::new());
    let transports = [("a", a), ("b", b)].map(|(name, it)| (name, http.adapter().layer(it)));
    let service = policies(store, more).service("pay").unwrap();
    let failover = service.failover(http.clone(), transports);
    (failover.codec(http.client_codec()), move || {
        [first.count(), second.count()]
    })
}

async fn send<S>(service: &S, request: Builder) -> String
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Error> + Clone,
{
    let request = request.body(Body::from("pay")).unwrap();
    match service.clone().oneshot(request).await {
        Ok(response) => summary(response).await,
        Err(error) => format!("{:?}", error.kind()),
    }
}

#[tokio::test(start_paused = true)]
async fn the_second_transports_result_is_stored_and_a_repeat_reaches_neither() {
    let store = memory();
    let (failover, runs) = failover(&store, ONCE_EACH, [&["refuse"], &["slow"]]);
    let (first, meanwhile) = tokio::join!(send(&failover, post("k")), async {
        sleep(SECOND).await;
        send(&failover, post("k")).await
    });
    assert_eq!((&*first, &*meanwhile), ("200 run 1", "KeyInFlight"));
    assert_eq!(send(&failover, post("k")).await, "200 replayed run 1");
    assert_eq!((runs(), &*states(&store).await), ([1, 1], "done"));
}

#[tokio::test(start_paused = true)]
async fn the_key_is_freed_only_if_no_transport_applied_anything() {
    let store = memory();
    let (refusing, runs) = failover(&store, ONCE_EACH, [&["429"], &["refuse"]]);
    assert_eq!(send(&refusing, post("k")).await, "Service");
    assert_eq!(send(&refusing, post("k")).await, "200 run 2");
    assert_eq!(runs(), [2, 1]);

    let store = memory();
    let (unsure, runs) = failover(&store, ONCE_EACH, [&["500"], &[]]);
    assert_eq!(send(&unsure, post("k")).await, "500 run 1");
    assert_eq!(send(&unsure, post("k")).await, "OutcomeUnknown");
    assert_eq!((runs(), &*states(&store).await), ([1, 0], "unknown"));

    // The last transport's refusal must not hide what the first may have done.
    for last in [&["429"], &["refuse"]] {
        let store = memory();
        let honored = "[retry]\nmax_attempts = 1\nupstream_honors_key = true";
        let (both, runs) = failover(&store, honored, [&["500"], last]);
        send(&both, post("k")).await;
        assert_eq!((runs(), &*states(&store).await), ([1, 1], "unknown"));
    }
}

#[tokio::test(start_paused = true)]
async fn the_work_outlives_a_caller_whose_deadline_passes() {
    let store = memory();
    let (failover, runs) = failover(&store, ONCE_EACH, [&["refuse"; 2], &["slow"; 2]]);
    let started = Instant::now();
    let by_context = Context::current().with_timeout(SECOND);
    let by_context = by_context.scope(send(&failover, post("a"))).await;
    let by_header = send(&failover, post("b").header("x-request-timeout-ms", "1000")).await;
    assert_eq!((&*by_context, &*by_header), ("Timeout", "Timeout"));
    assert_eq!(started.elapsed(), 2 * SECOND);

    sleep(5 * SECOND).await;
    assert_eq!(send(&failover, post("a")).await, "200 replayed run 1");
    assert_eq!(send(&failover, post("b")).await, "200 replayed run 2");
    assert_eq!(runs(), [2, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_request_with_no_key_passes_unless_one_is_required() {
    let (store, unkeyed) = (memory(), || Request::post("/pay"));
    let (lenient, _) = failover(&store, ONCE_EACH, [&["refuse"], &[]]);
    assert_eq!(send(&lenient, unkeyed()).await, "200 run 1");
    assert_eq!(states(&store).await, "");

    let (strict, runs) = failover(&store, "required = true", [&[], &[]]);
    assert_eq!(send(&strict, unkeyed()).await, "KeyInvalid");
    assert_eq!(send(&strict, post("k")).await, "200 run 1");
    assert_eq!(runs(), [1, 0]);
}

#[tokio::test(start_paused = true)]
async fn the_closure_form_claims_once_and_can_be_spawned() {
    let (store, runs) = (memory(), Runs::default());
    let pay = policies(&store, ONCE_EACH).service("pay").unwrap();
    let charge = |input: &str| {
        let unsent = Failure::transient("Down").with_effect(Effect::NotApplied);
        let (call, runs) = (pay.call().input(input), runs.clone());
        let call = call.classifier(move |result| result.err().map(|_| unsent.clone()));
        tokio::spawn(call.failover_once("k", &["http", "tcp"], move |transport| {
            runs.add();
            async move {
                match transport {
                    "http" => Err(io::Error::other("down")),
                    other => Ok(other.to_owned()),
                }
            }
        }))
    };
    for _ in 0..2 {
        assert_eq!(charge("5").await.unwrap().unwrap(), "tcp");
    }
    let reused = charge("6").await.unwrap().unwrap_err();
    assert_eq!((reused.kind(), runs.count()), (ErrorKind::KeyReused, 2));
}
