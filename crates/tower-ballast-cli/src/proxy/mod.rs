//! The sidecar: listeners, a client stack for each service, and pools of upstream connections.

mod access_log;
mod caller;
mod declaration;
mod delivery;
mod forward;
mod headers;
mod limits;
mod listener;
mod plan;
mod refusal;
mod routes;
mod server;
mod signals;
mod socket;
mod tls;
mod tunnel;
mod upstream;
mod watchdog;
mod wire;

use crate::sync::lock;

pub(crate) use access_log::AccessLog;
pub(crate) use caller::InFlight;
pub(crate) use limits::{LimitArgs, Limits};
pub(crate) use listener::{Handler, Listener};
pub(crate) use plan::{RouteArgs, ServicePlan, host_and_port};
pub(crate) use server::Server;
pub(crate) use signals::{Order, Signals};
pub(crate) use upstream::Upstream;
