//! Spans in Rotel, metrics in Prometheus, the files in `monitoring/`, and the status.

mod monitoring;
mod program;
mod proxy;
mod rotel;
mod status;
mod traces;
