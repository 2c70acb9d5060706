//! Puts our layers and their peers through the same faults, and prints the tables of `docs/comparison.md`.
//!
//! It runs on real time, because the peers' breakers and budgets read the system's clock.

mod breakers;
mod glue;
mod retries;
mod table;

#[tokio::main]
async fn main() {
    breakers::print().await;
    retries::print().await;
    glue::print().await;
}
