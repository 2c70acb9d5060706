//! Real servers, a fault proxy and the workspace's binaries, for tests. See `tests/README.md`.
//!
//! Everything here blocks, works with or without a tokio runtime, and panics on failure.

mod binaries;
mod fault_proxy;
mod ports;
mod process;
mod servers;

pub use binaries::{ballast, example, repo_root};
pub use fault_proxy::{Fault, FaultProxy};
pub use ports::free_addr;
pub use process::{Server, curl, installed, wait_until};
pub use servers::{
    Llama, Minio, Neo4j, Nginx, PgBouncer, Postgres, Prometheus, Redis, Rotel, Slurm,
};
