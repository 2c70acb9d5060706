//! The tower-ballast stack around the clients that you already use. No feature is on by default.
//!
//! | Feature | Module |
//! | --- | --- |
//! | `aws-sdk-s3`, `object_store` | `storage`: the stack as their HTTP layer |
//! | `neo4rs`, `sqlx` | `transaction`: a whole transaction as the unit of retry |
//! | `reqwest` | `reqwest`: its own request builder, sent through the stack |
//! | `reqwest-middleware` | `reqwest`: the stack as a middleware of that crate |
//! | `redis`, `tokio-postgres` | `redis`, `tokio_postgres`: classifiers for their errors |
//! | `publish` | `publish`: a set of files made visible all at once, or not at all |

#[cfg(feature = "publish")]
pub mod publish;
#[cfg(feature = "redis")]
pub mod redis;
#[cfg(feature = "reqwest")]
pub mod reqwest;
#[cfg(any(feature = "aws-sdk-s3", feature = "object_store"))]
pub mod storage;
#[cfg(feature = "tokio-postgres")]
pub mod tokio_postgres;
#[cfg(any(feature = "neo4rs", feature = "sqlx"))]
pub mod transaction;
