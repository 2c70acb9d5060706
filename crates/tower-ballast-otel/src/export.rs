//! Sends spans to an OTLP collector.

use std::time::Duration;

use opentelemetry::Key;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use reqwest::Certificate;
use reqwest::blocking::Client;
use tokio::runtime::{Builder, Runtime};
use tracing::{Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::registry::LookupSpan;

use crate::Error;
use crate::environment::Collector;
use crate::propagation::TraceContext;

/// How long the last spans may hold up the exit.
const LAST_FLUSH: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Export {
    provider: SdkTracerProvider,
    /// gRPC's own, so that export works before, after and without the program's.
    runtime: Option<Runtime>,
}

impl Export {
    pub(crate) fn start(collector: &Collector, service_name: &str) -> Result<Self, Error> {
        // Neither a blocking client nor a runtime may be made or dropped inside async code.
        let made = std::thread::scope(|scope| scope.spawn(|| exporter(collector)).join());
        let (exporter, runtime) = made.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let provider = SdkTracerProvider::builder()
            .with_resource(resource(service_name))
            .with_batch_exporter(exporter)
            .build();
        if collector.propagates {
            tower_ballast::telemetry::set_propagator(TraceContext);
        }
        Ok(Self { provider, runtime })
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

fn exporter(collector: &Collector) -> Result<(SpanExporter, Option<Runtime>), Error> {
    let (builder, url) = (SpanExporter::builder(), collector.url.as_str());
    let (exporter, runtime) = if collector.grpc {
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("otlp")
            .enable_all()
            .build();
        let runtime = runtime.map_err(Error::doing("start the exporter's thread"))?;
        let builder = builder.with_tonic().with_protocol(Protocol::Grpc);
        let builder = builder.with_endpoint(url).with_timeout(collector.timeout);
        (runtime.block_on(async { builder.build() }), Some(runtime))
    } else {
        let builder = builder.with_http().with_protocol(Protocol::HttpBinary);
        let builder = builder.with_endpoint(url).with_timeout(collector.timeout);
        (
            builder.with_http_client(http_client(collector)?).build(),
            None,
        )
    };
    Ok((exporter.map_err(Error::doing("export spans"))?, runtime))
}

fn http_client(collector: &Collector) -> Result<Client, Error> {
    // Fails only if the program has chosen a provider already.
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds anywhere"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut client = Client::builder().timeout(collector.timeout);
    if collector.url.scheme() == "http" {
        // A container may have no root certificates, and plain HTTP needs none.
        client = client.tls_certs_only([]);
    } else if let Some(path) = &collector.certificate {
        let reading = "read OTEL_EXPORTER_OTLP_CERTIFICATE";
        let pem = std::fs::read(path).map_err(Error::doing(reading))?;
        let roots = Certificate::from_pem_bundle(&pem).map_err(Error::doing(reading))?;
        if roots.is_empty() {
            return Err(Error::doing(reading)("it holds no PEM certificate"));
        }
        client = client.tls_certs_only(roots);
    }
    client
        .build()
        .map_err(Error::doing("make the exporter's HTTP client"))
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
