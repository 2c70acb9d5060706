//! Spans in Rotel, metrics in Prometheus, and the files in `monitoring/`.

mod monitoring;
mod program;
mod proxy;
mod rotel;
mod traces;
