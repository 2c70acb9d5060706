//! OTLP traces, Prometheus metrics and logs for `tower-ballast`, in one call.
//!
//! ```
//! # fn main() -> Result<(), tower_ballast_otel::Error> {
//! // Keep it until the end of `main`: dropping it sends the last spans.
//! let telemetry = tower_ballast_otel::init("checkout")?;
//!
//! let render = telemetry.metrics_renderer(); // serve `render()` at /metrics
//! # assert_eq!(render().trim(), "");
//! # Ok(()) }
//! ```
//!
//! Spans are exported only when `OTEL_EXPORTER_OTLP_ENDPOINT` or its `_TRACES_` form is set, and
//! `OTEL_SDK_DISABLED` is not `true`. They leave from a thread of their own, through a bounded
//! queue, so a dead collector costs spans and never time.

mod client;
mod environment;
mod error;
mod export;
mod prometheus;
mod propagation;

use std::io::{IsTerminal, Write, stderr};

use tracing::Subscriber;
use tracing_subscriber::filter::{EnvFilter, FilterExt, LevelFilter, filter_fn};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

use self::environment::Collector;
pub use self::error::Error;
use self::export::Export;
use self::prometheus::Prometheus;

/// Installs logs, traces and metrics for the whole process, with [`Setup`]'s defaults.
pub fn init(service_name: &str) -> Result<Telemetry, Error> {
    Setup::new(service_name).init()
}

/// What [`init`] does, with choices.
#[derive(Clone, Debug)]
#[must_use = "a setup does nothing until it is installed"]
pub struct Setup {
    service_name: String,
    log_level: LevelFilter,
    metrics: bool,
}

impl Setup {
    /// `service_name` is used unless `OTEL_SERVICE_NAME` or `OTEL_RESOURCE_ATTRIBUTES` gives one.
    pub fn new(service_name: &str) -> Self {
        Self {
            service_name: service_name.to_owned(),
            log_level: LevelFilter::INFO,
            metrics: true,
        }
    }

    /// What is logged to standard error when `RUST_LOG` is unset. Default: `INFO`.
    pub fn log_level(self, log_level: LevelFilter) -> Self {
        Self { log_level, ..self }
    }

    /// Whether to install the Prometheus recorder. Default: on.
    pub fn metrics(self, metrics: bool) -> Self {
        Self { metrics, ..self }
    }

    /// Installs everything, with the process's `tracing` subscriber.
    pub fn init(self) -> Result<Telemetry, Error> {
        self.init_with_writer(stderr)
    }

    /// Like [`init`](Self::init), but each log line goes, in one `write`, to what `writer` gives. A
    /// server can put a queue in front of standard error, so that a full pipe stalls no call.
    pub fn init_with_writer<W: Write>(
        self,
        writer: impl Fn() -> W + Send + Sync + 'static,
    ) -> Result<Telemetry, Error> {
        let logs = log_layer(self.log_level, writer);
        let (telemetry, traces) = self.layer()?;
        let subscriber = Registry::default().with(logs);
        // Even an absent layer asks for every span, which would then be made for nobody.
        let installed = if telemetry.is_exporting() {
            tracing::subscriber::set_global_default(subscriber.with(traces))
        } else {
            tracing::subscriber::set_global_default(subscriber)
        };
        installed.map_err(|_| {
            Error::new(
                "a tracing subscriber is already installed: add `Setup::layer` to it instead",
            )
        })?;
        Ok(telemetry)
    }

    /// Installs all but the subscriber and the logs, and gives the layer to add to your own.
    pub fn layer<S>(self) -> Result<(Telemetry, impl Layer<S>), Error>
    where
        S: Subscriber + for<'span> LookupSpan<'span>,
    {
        let collector = Collector::from_environment(|name| std::env::var(name).ok())?;
        let export = collector.map(|collector| Export::start(&collector, &self.service_name));
        let export = export.transpose()?;
        let prometheus = self.metrics.then(Prometheus::install).transpose()?;
        let layer = export.as_ref().map(Export::layer);
        Ok((Telemetry { export, prometheus }, layer))
    }
}

fn log_layer(
    level: LevelFilter,
    writer: impl for<'a> MakeWriter<'a> + 'static,
) -> impl Layer<Registry> {
    let wanted = EnvFilter::builder()
        .with_default_directive(level.into())
        .from_env_lossy();
    // Formatting two spans for every call would cost more than the call, and log lines are rare.
    let without_call_spans =
        filter_fn(|what| !(what.is_span() && what.target() == "tower_ballast"))
            .with_max_level_hint(LevelFilter::TRACE);
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(writer);
    lines
        .with_ansi(stderr().is_terminal())
        .with_filter(wanted.and(without_call_spans))
}

/// The running exporters. Dropping it sends the spans that are left, for at most two seconds.
#[derive(Debug)]
#[must_use = "dropping it stops the export"]
pub struct Telemetry {
    export: Option<Export>,
    prometheus: Option<Prometheus>,
}

impl Telemetry {
    /// Whether spans go to a collector.
    fn is_exporting(&self) -> bool {
        self.export.is_some()
    }

    /// A function that gives the metrics in Prometheus's text format; nothing, if they are off.
    pub fn metrics_renderer(&self) -> impl Fn() -> String + Clone + Send + Sync + use<> {
        let prometheus = self.prometheus.clone();
        move || {
            prometheus
                .as_ref()
                .map(Prometheus::render)
                .unwrap_or_default()
        }
    }
}
