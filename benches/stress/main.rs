//! Puts our layers and their peers through the same faults, and prints the tables of `docs/comparison.md`.
//!
//! It runs on real time, because the peers' breakers and budgets read the system's clock.

mod breakers;
mod glue;
mod retries;
mod table;
mod traffic;

#[tokio::main]
async fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [] => {
            breakers::print().await;
            retries::print().await;
            glue::print().await;
        }
        ["traffic"] => traffic::print(None).await,
        [
            "traffic",
            only @ ("clients" | "mixed" | "overload" | "replicas"),
        ] => traffic::print(Some(only)).await,
        _ => {
            eprintln!("usage: stress [traffic [clients | mixed | overload | replicas]]");
            std::process::exit(2);
        }
    }
}
