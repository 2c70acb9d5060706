//! Runs a call. One future owns it, keeps its facts, and calls each rule as a function.
#![allow(
    clippy::type_complexity,
    reason = "a call names its service, future, protocol and request"
)]

mod admit;
mod attempt;
mod attempts;
mod backoff;
mod decide;
mod ending;
mod form;
mod future;
mod guarded;
mod hedge;
mod hedge_delay;
mod inject;
#[cfg(ballast_loom)]
#[path = "../../../../tests/loom/engine.rs"]
mod models;
mod plan;
#[cfg(feature = "http-core")]
mod resume;
mod route;
mod safety;
mod service;
mod settings;
mod shared;
mod start;
mod state;

pub(crate) use guarded::keyed;
pub(crate) use hedge_delay::HedgeDelay;
pub(crate) use plan::Groups;
pub(crate) use plan::{CurrentPlans, Plan, Plans};
pub(crate) use safety::Safety;
pub(crate) use service::{Engine, RetryFuture, StackFuture};
