//! How an attempt waits for a breaker or a limit, and the permits that it holds once it may go.

mod permits;
mod waiter;

pub(crate) use permits::Permits;
pub(crate) use waiter::{Decision, WaitContext, Waiter};
