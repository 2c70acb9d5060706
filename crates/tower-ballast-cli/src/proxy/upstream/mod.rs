//! The servers that the proxy talks to, and the client that reaches them.

mod connect;
mod connection;
mod pool;
mod transport;
mod url;

pub(super) use connect::Connector;
pub(super) use transport::Transport;
pub(crate) use url::Upstream;
