//! Waiting, limits, shedding, endpoints, hedges and injected faults, on paused time.

mod endpoints;
mod fallbacks;
mod hedges;
mod injection;
mod kinds;
mod learning;
mod limits;
mod operators;
mod outages;
mod policy;
mod repeats;
mod rig;
mod shedding;
