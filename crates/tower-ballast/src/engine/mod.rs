//! Runs a call. One future owns it, keeps its facts, and calls each rule as a function.

mod admit;
mod attempts;
mod backoff;
mod call;
mod decide;
mod form;
#[cfg(ballast_loom)]
mod models;
mod permits;
mod plan;
#[cfg(feature = "http")]
mod resume;
mod safety;
mod service;
mod settings;
mod shared;
mod state;

pub(crate) use attempts::Attempts;
pub(crate) use call::{CallFuture, keyed};
pub(crate) use form::RetryOnly;
pub(crate) use plan::{CurrentPlans, Plan, Plans};
pub(crate) use safety::Safety;
pub(crate) use service::Engine;
pub(crate) use settings::RetrySettings;
