//! Runs a call. Start reading at [`RunningCall::run`], in `call.rs`: every other file here is one of its
//! steps, or a rule that a step asks.

mod admit;
mod attempt;
mod backoff;
mod begin;
mod call;
mod decide;
mod ending;
mod failover;
mod fallback;
mod future;
mod hedge;
mod hedge_delay;
mod in_force;
mod inject;
mod keyed;
#[cfg(ballast_loom)]
#[path = "../../../../tests/loom/engine.rs"]
mod models;
mod pauses;
mod plan;
mod quota;
#[cfg(feature = "http-core")]
mod resume;
mod route;
mod safety;
mod service;
mod settings;
mod state;
mod timeline;
mod trail;
mod turn;
mod upload;

pub(crate) use call::RunningCall;
pub(crate) use future::{ResponseFuture, in_callers_context};
pub(crate) use hedge_delay::HedgeDelay;
pub(crate) use plan::{CurrentPlans, Groups, Plan, Plans};
#[cfg(feature = "http-core")]
pub(crate) use resume::Headway;
pub(crate) use service::{Engine, Role};
