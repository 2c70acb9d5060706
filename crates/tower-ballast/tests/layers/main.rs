//! The promises of the retry, timeout and breaker layers, alone and assembled.

#[path = "../backend/mod.rs"]
mod backend;
mod below;
mod breaker;
mod call_options;
mod closure;
mod composition;
mod domains;
mod foreign;
mod hops;
mod http_bodies;
mod http_client;
mod http_server;
mod resume;
mod retry;
mod scripted;
mod sockets;
mod timeout;
mod traffic;
mod uploads;
