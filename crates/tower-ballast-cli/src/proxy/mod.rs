//! The sidecar: a listener, the client stack, and one upstream.

mod declaration;
mod forward;
mod headers;
mod listener;
mod socket;
mod upstream;

pub(crate) use forward::Forwarder;
pub(crate) use listener::{StopSignals, serve};
pub(crate) use upstream::Upstream;
