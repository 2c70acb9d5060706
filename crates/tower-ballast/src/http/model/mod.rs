//! What the requests and replies of model APIs say: their cost, their usage, and their first output.

pub(super) mod stream;
