//! What the HTTP stack makes of the replies of particular backends.

#[path = "../backend/mod.rs"]
mod backend;
mod error_bodies;
mod grpc;
mod models;
mod neo4j;
mod providers;
mod quotas;
mod script;
mod transport;
mod verdicts;
mod warmup;
