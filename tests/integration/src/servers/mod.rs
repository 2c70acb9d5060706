//! How each server is started: on loopback, with usage reporting off.

/// Gives a wrapper the methods of the `Server` in its `server` field.
macro_rules! is_a_server {
    ($name:ident) => {
        impl std::ops::Deref for $name {
            type Target = crate::Server;

            fn deref(&self) -> &crate::Server {
                &self.server
            }
        }

        impl std::ops::DerefMut for $name {
            fn deref_mut(&mut self) -> &mut crate::Server {
                &mut self.server
            }
        }
    };
}

mod llama;
mod minio;
mod neo4j;
mod nginx;
mod pgbouncer;
mod postgres;
mod redis;
mod slurm;
mod telemetry;

pub use llama::Llama;
pub use minio::Minio;
pub use neo4j::Neo4j;
pub use nginx::Nginx;
pub use pgbouncer::PgBouncer;
pub use postgres::Postgres;
pub use redis::Redis;
pub use slurm::Slurm;
pub use telemetry::{Prometheus, Rotel};
