//! The process's metrics recorder.

use std::thread;
use std::time::Duration;

use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use crate::Error;

/// In seconds, up to the longest total time of any preset.
const BUCKETS: [f64; 16] = [
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 600.0,
];
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub(crate) struct Prometheus(PrometheusHandle);

impl Prometheus {
    pub(crate) fn install() -> Result<Self, Error> {
        let recorder = PrometheusBuilder::new()
            .set_buckets_for_metric(Matcher::Suffix("_seconds".to_owned()), &BUCKETS)
            .expect("there are buckets")
            .build_recorder();
        let handle = recorder.handle();
        metrics::set_global_recorder(recorder).map_err(|_| {
            Error::new("a metrics recorder is already installed: use `Setup::metrics(false)`")
        })?;

        // Samples pile up until they are sorted into buckets, and nobody may be scraping. The
        // recorder cannot be removed, so this too lasts as long as the process.
        let kept = handle.clone();
        let upkeep = move || loop {
            thread::sleep(UPKEEP_INTERVAL);
            kept.run_upkeep();
        };
        let started = thread::Builder::new()
            .name("metrics".to_owned())
            .spawn(upkeep);
        started.map_err(Error::doing("start the metrics thread"))?;
        Ok(Self(handle))
    }

    pub(crate) fn render(&self) -> String {
        self.0.render()
    }
}
