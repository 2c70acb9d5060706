mod admin;
mod faults;
mod forwarding;
mod keys;
mod lifecycle;
pub(crate) mod rig;
