use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Once;
use std::time::Duration;
use std::{fmt, io};

use http::{Request, Response};
use tower::{Layer as _, ServiceBuilder, ServiceExt, service_fn};
use tower_ballast::http::Body;
use tower_ballast::{Context, FnProtocol, RetryLayer, TimeoutLayer};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing_subscriber::layer::{self, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

use crate::{HANG, call, service};

/// A span's fields, with its `name` and its `parent`'s.
type Fields = BTreeMap<&'static str, String>;

thread_local! {
    static CLOSED: RefCell<Vec<Fields>> = const { RefCell::new(Vec::new()) };
}

struct Collect;

fn into(fields: &mut Fields) -> impl FnMut(&Field, &dyn fmt::Debug) {
    |field, value| {
        let earlier = fields.insert(
            field.name(),
            format!("{value:?}").trim_matches('"').to_owned(),
        );
        assert_eq!(earlier, None, "{field} would be exported twice");
    }
}

impl Layer<Registry> for Collect {
    fn on_new_span(&self, values: &Attributes<'_>, id: &Id, cx: layer::Context<'_, Registry>) {
        let span = cx.span(id).unwrap();
        let parent = span.parent().map_or("", |parent| parent.name());
        let mut fields = Fields::from([("name", span.name().into()), ("parent", parent.into())]);
        values.record(&mut into(&mut fields));
        span.extensions_mut().insert(fields);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, cx: layer::Context<'_, Registry>) {
        values.record(&mut into(
            cx.span(id).unwrap().extensions_mut().get_mut().unwrap(),
        ));
    }

    fn on_close(&self, id: Id, cx: layer::Context<'_, Registry>) {
        let fields = cx.span(&id).unwrap().extensions_mut().remove();
        CLOSED.with_borrow_mut(|closed| closed.extend(fields));
    }
}

/// The spans of `work`, in the order in which they closed.
async fn spans_of(work: impl Future) -> Vec<Fields> {
    // Global, because tracing caches its interest in a span across threads.
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        tracing::subscriber::set_global_default(Registry::default().with(Collect)).unwrap()
    });
    CLOSED.take();
    work.await;
    CLOSED.take()
}

/// One line for each span, of the values of `keys`.
fn table(spans: &[Fields], keys: &[&str]) -> Vec<String> {
    let row = |span: &Fields| {
        let values = keys
            .iter()
            .map(|key| span.get(key).map_or("-", String::as_str));
        values.collect::<Vec<_>>().join(" ")
    };
    spans.iter().map(row).collect()
}

#[tokio::test(start_paused = true)]
async fn a_call_has_a_span_and_each_attempt_a_child() {
    let (_, api) = service("");
    let spans = spans_of(call(&api, "db-1", &["HTTP_429", HANG, "HTTP_404"])).await;
    let keys = [
        "name",
        "parent",
        "retry.attempt_number",
        "retry.tier",
        "error.type",
        "error.category",
        "error.transient",
        "ballast.stop",
    ];
    assert_eq!(
        table(&spans, &keys),
        [
            "ballast.attempt ballast.call 1 1 429 throttled true -",
            "ballast.attempt ballast.call 2 1 ReadTimeoutError timeout true -",
            "ballast.attempt ballast.call 3 1 404 client false -",
            "ballast.call  - - 404 client - permanent",
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_that_recovers_is_not_an_error_and_carries_its_run_and_tier() {
    let (_, api) = service("retry.also_retry = ['Odd']");
    let context = Context::current().with_run_id("nightly").with_tier(2);
    let spans = spans_of(context.scope(call(&api, "", &["Odd"]))).await;
    let keys = [
        "retry.tier",
        "run.id",
        "error.transient",
        "otel.status_code",
        "ballast.outcome",
    ];
    assert_eq!(
        table(&spans, &keys),
        ["2 - true error failed", "2 - - - ok", "- nightly - - ok"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_dropped_call_ends_its_spans_as_cancelled() {
    let (_, api) = service("");
    let spans = spans_of(tokio::time::timeout(
        Duration::from_secs(1),
        call(&api, "", &[HANG]),
    ))
    .await;
    assert_eq!(
        table(&spans, &["ballast.outcome", "otel.status_code"]),
        ["cancelled -"; 2]
    );
}

#[tokio::test(start_paused = true)]
async fn layers_built_by_hand_have_spans_too() {
    let by_hand = ServiceBuilder::new()
        .layer(TimeoutLayer::new(Duration::from_secs(5)))
        .layer(
            RetryLayer::new(FnProtocol::new().repeat(|_| tower_ballast::Repeat::Safe))
                .max_attempts(2),
        )
        .service_fn(|hangs: bool| async move {
            if hangs {
                std::future::pending::<()>().await;
            }
            Err::<(), _>(io::Error::from(io::ErrorKind::ConnectionRefused))
        });
    let keys = ["name", "parent", "ballast.outcome"];
    let failed = spans_of(by_hand.clone().oneshot(false)).await;
    let attempt = "ballast.attempt ballast.call failed";
    assert_eq!(
        table(&failed, &keys),
        [attempt, attempt, "ballast.call  failed"]
    );
    let timed_out = spans_of(by_hand.oneshot(true)).await;
    assert_eq!(
        table(&timed_out, &keys),
        [
            "ballast.attempt ballast.call timeout",
            "ballast.call  timeout"
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn http_spans_follow_the_conventions_and_hold_no_secret() {
    let (_, api) = service("retry.max_attempts = 2");
    let unavailable = service_fn(|_: Request<Body>| async {
        Response::builder()
            .status(503)
            .body(Body::from("SECRET".to_owned()))
    });
    let client = api.http_client().layer(unavailable);
    let relay = service_fn(move |request: Request<Body>| {
        let response = client.clone().oneshot(request);
        async { Ok::<_, Infallible>(response.await.unwrap()) }
    });
    let request = Request::get("https://SECRET:SECRET@shop.invalid/items?token=SECRET")
        .header("authorization", "SECRET")
        .header("idempotency-key", "SECRET")
        .body(Body::from(String::new()))
        .unwrap();
    let served = api.http_server().layer(relay).oneshot(request);
    let spans = spans_of(Context::current().with_subject("SECRET").scope(served)).await;

    let keys = [
        "parent",
        "otel.kind",
        "http.request.resend_count",
        "http.response.status_code",
        "error.type",
        "server.port",
        "url.full",
    ];
    assert_eq!(
        table(&spans, &keys),
        [
            "ballast.call client - 503 503 443 https://shop.invalid/items",
            "ballast.call client 1 503 503 443 https://shop.invalid/items",
            "ballast.serve - - - 503 - -",
            " server - 503 503 - -",
        ]
    );
    assert!(!format!("{spans:?}").contains("SECRET"), "{spans:#?}");
}

#[tokio::test(start_paused = true)]
async fn each_attempt_of_a_failover_names_its_transport() {
    let (_, api) = service("retry.max_attempts = 2");
    let call = api.call().repeat(tower_ballast::Repeat::Safe);
    let mut spans = spans_of(call.failover(&["http", "tcp"], |transport| async move {
        (transport == "tcp")
            .then_some(())
            .ok_or(io::Error::from(io::ErrorKind::ConnectionReset))
    }))
    .await;
    spans.retain(|span| span["name"] == "ballast.attempt");
    assert_eq!(
        table(&spans, &["ballast.transport", "ballast.outcome"]),
        ["http failed", "http failed", "tcp ok"]
    );
}
