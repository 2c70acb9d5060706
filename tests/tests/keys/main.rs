//! Idempotency and the outbox, across processes and on real PostgreSQL.

mod postgres;
