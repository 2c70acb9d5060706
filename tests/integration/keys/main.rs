//! Idempotency and the outbox, across processes and on real PostgreSQL.

mod chaos;
mod crashes;
mod outages;
mod payments;
mod postgres;
mod rig;
mod shares;
