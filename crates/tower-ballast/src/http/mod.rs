//! The layers for HTTP clients and servers.
//!
//! [`http_client`](crate::ServicePolicy::http_client) goes around a client such as hyper-util's, and
//! [`http_server`](crate::ServicePolicy::http_server) onto an axum `Router` or a hyper service.
//!
//! ```
//! use http_body_util::Empty;
//! use hyper_util::{client::legacy::Client, rt::TokioExecutor};
//! use tower::ServiceBuilder;
//! use tower_ballast::Policies;
//!
//! # fn main() -> Result<(), tower_ballast::BoxError> {
//! let policies = Policies::parse("weather", "preset = 'http-api'")?;
//! let client = ServiceBuilder::new()
//!     .layer(policies.service("weather")?.http_client())
//!     .service(Client::builder(TokioExecutor::new()).build_http::<Empty<bytes::Bytes>>());
//! # Ok(()) }
//! ```
//!
//! A failing status is a response, not an error. When retries end on one, the caller gets it with a
//! [`Report`](crate::Report) among its extensions.
//!
//! To build the layers by hand, give them the [`Http`] protocol and put [`Http::adapter`] last.
//! Without it, the compiler says that `Http` is no `Protocol` for the client's own response type.

mod account;
mod adapter;
mod address;
#[cfg(feature = "axum-08")]
mod admin;
mod body;
mod classify;
mod client;
mod consent;
mod credentials;
mod cypher;
mod deadline;
mod echo;
mod error_body;
mod grpc;
mod headers;
mod hint;
mod inference;
mod keys;
mod labels;
mod model;
mod not_sent;
mod plain;
mod problem;
mod protocol;
mod rate_limit;
mod resend;
mod resume;
mod saved;
mod server;
mod traits;
mod transport;
mod unseen;

pub use adapter::{Adapter, AdapterLayer};
pub use address::may_climb;
#[cfg(feature = "axum-08")]
pub use admin::Admin;
pub use body::{
    Body, ReplayBody, RequestBody, SavedBody, ShortOfMemory, limit_replay_memory,
    replay_memory_in_use,
};
pub use classify::classify;
pub use client::{HttpClient, HttpClientLayer};
pub use grpc::grpc_reply_type;
pub use keys::{HttpCodec, Replayed, Replica};
pub use labels::{Operation, Stage};
pub use not_sent::NotSent;
pub use plain::{Plain, plain};
pub use protocol::Http;
pub use server::{FromHyper, HttpServer, HttpServerLayer};
pub use unseen::Unseen;
