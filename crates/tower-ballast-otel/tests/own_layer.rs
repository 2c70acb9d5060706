//! The default `spans = "auto"` under subscribers that a program builds itself. It has a process of
//! its own, because this crate's set-up would make every call traced.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use opentelemetry::trace::noop::NoopTracer;
use tower_ballast::Policies;
use tracing::Subscriber;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, fmt, registry};

struct CountCalls(Arc<AtomicUsize>);

impl<S: Subscriber> Layer<S> for CountCalls {
    fn on_new_span(&self, span: &Attributes<'_>, _: &Id, _: Context<'_, S>) {
        if span.metadata().name() == "ballast.call" {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }
}

/// How many of ten healthy calls have a span.
async fn traced_calls(subscriber: impl Subscriber + Send + Sync) -> usize {
    let count = Arc::<AtomicUsize>::default();
    let counting = subscriber.with(CountCalls(count.clone()));
    let _installed = tracing::subscriber::set_default(counting.with(LevelFilter::INFO));
    let api = Policies::parse("api", "").unwrap().service("api").unwrap();
    for _ in 0..10 {
        let call = api.call().run(|| async { std::io::Result::Ok(()) });
        call.await.unwrap();
    }
    count.load(Ordering::Relaxed)
}

#[tokio::test]
async fn an_exporter_gets_every_span_and_a_plain_logger_only_the_probe() {
    let logger = || registry().with(fmt::layer().with_writer(std::io::sink));
    let exporter = tracing_opentelemetry::layer().with_tracer(NoopTracer::new());
    assert_eq!(traced_calls(logger()).await, 1);
    assert_eq!(traced_calls(logger().with(exporter)).await, 10);
    assert_eq!(traced_calls(logger()).await, 1);
}
