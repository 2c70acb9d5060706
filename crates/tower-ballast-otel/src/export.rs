//! Sends spans to an OTLP collector.

use std::time::Duration;

use opentelemetry::Key;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tokio::runtime::{Builder, Runtime};
use tracing::{Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::registry::LookupSpan;

use crate::Error;
use crate::client::Client;
use crate::environment::Collector;
use crate::propagation::TraceContext;

/// How long the last spans may hold up the exit.
const LAST_FLUSH: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Export {
    provider: SdkTracerProvider,
    /// The exporter's own, so that export works before, after and without the program's.
    runtime: Option<Runtime>,
}

impl Export {
    pub(crate) fn start(collector: &Collector, service_name: &str) -> Result<Self, Error> {
        // A runtime may not be entered or dropped inside async code.
        let made = std::thread::scope(|scope| scope.spawn(|| exporter(collector)).join());
        let (exporter, runtime) = made.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let provider = SdkTracerProvider::builder()
            .with_resource(resource(service_name))
            .with_batch_exporter(exporter)
            .build();
        if collector.propagates {
            tower_ballast::telemetry::set_propagator(TraceContext);
        }
        Ok(Self {
            provider,
            runtime: Some(runtime),
        })
    }

    pub(crate) fn layer<S>(&self) -> impl Layer<S> + use<S>
    where
        S: Subscriber + for<'span> LookupSpan<'span>,
    {
        // Log lines stay out, because an error's message may hold a URL or a body.
        let spans = filter_fn(|what| what.is_span() && *what.level() <= Level::INFO);
        tracing_opentelemetry::layer()
            .with_tracer(self.provider.tracer("tower-ballast"))
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false)
            .with_filter(spans.with_max_level_hint(Level::INFO))
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if self.provider.shutdown_with_timeout(LAST_FLUSH).is_err() {
            tracing::warn!("the last spans did not reach the collector");
        }
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

fn exporter(collector: &Collector) -> Result<(SpanExporter, Runtime), Error> {
    let runtime = Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("otlp")
        .enable_all()
        .build();
    let runtime = runtime.map_err(Error::doing("start the exporter's thread"))?;
    let (builder, url) = (SpanExporter::builder(), collector.url.as_str());
    let exporter = if collector.grpc {
        let builder = builder.with_tonic().with_protocol(Protocol::Grpc);
        let builder = builder.with_endpoint(url).with_timeout(collector.timeout);
        runtime.block_on(async { builder.build() })
    } else {
        let builder = builder.with_http().with_protocol(Protocol::HttpBinary);
        let builder = builder.with_endpoint(url).with_timeout(collector.timeout);
        let client = Client::new(collector, runtime.handle().clone())?;
        builder.with_http_client(client).build()
    };
    Ok((exporter.map_err(Error::doing("export spans"))?, runtime))
}

fn resource(service_name: &str) -> Resource {
    let detected = Resource::builder().build();
    match detected.get(&Key::new("service.name")) {
        Some(name) if !name.as_str().starts_with("unknown_service") => detected,
        _ => Resource::builder()
            .with_service_name(service_name.to_owned())
            .build(),
    }
}
