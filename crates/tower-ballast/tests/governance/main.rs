//! The promises of the governance layer, by hand and assembled.

mod audit;
mod cedar;
mod consent;
mod http;
mod order;
mod payload;
mod reliance;
mod rig;
mod setup;
