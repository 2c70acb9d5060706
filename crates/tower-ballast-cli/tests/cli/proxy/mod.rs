mod admin;
mod faults;
mod forwarding;
mod keys;
mod lifecycle;
mod limits;
mod links;
#[cfg(unix)]
mod logs;
mod pool;
pub(crate) mod rig;
mod routing;
mod status;
mod tls;
mod upgrades;
