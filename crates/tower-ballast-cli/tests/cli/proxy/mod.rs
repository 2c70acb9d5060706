mod admin;
mod faults;
mod forwarding;
mod lifecycle;
pub(crate) mod rig;
