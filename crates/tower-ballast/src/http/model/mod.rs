//! What the requests and replies of model APIs say: their cost, their usage, and their first output.

mod estimate;
mod request;
pub(super) mod stream;
pub(super) mod usage;

pub(super) use request::{ModelCall, put_back, read_ahead, replace_model};
