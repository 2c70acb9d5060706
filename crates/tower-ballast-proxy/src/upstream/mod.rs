//! The servers that the proxy talks to, and the client that reaches them.

mod connect;
mod connection;
mod pool;
mod transport;
mod url;

pub(crate) use connect::Connector;
pub(crate) use transport::Transport;
pub use url::Upstream;
