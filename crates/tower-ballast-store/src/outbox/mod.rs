//! The transactional outbox: messages that are sent if, and only if, their transaction commits.
//!
//! ```
//! use tower_ballast::Policies;
//! use tower_ballast_store::Database;
//! use tower_ballast_store::outbox::{Message, Relay};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower_ballast::BoxError> {
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("state.db").display().to_string();
//! let database = Database::open(&path).await?;
//! let mut transaction = database.transaction().await?;
//! sqlx::query("CREATE TABLE orders AS SELECT 17 AS id").execute(transaction.sqlite()?).await?;
//! transaction.send(Message::new("mail", "customer-4", "order 17 is on its way"));
//! transaction.commit().await?;
//!
//! let mail = Policies::parse("mail", "preset = 'http-api'")?.service("mail")?;
//! let (sender, mut inbox) = tokio::sync::mpsc::unbounded_channel::<std::sync::Arc<Message>>();
//! let deliver = move |message| std::future::ready(sender.send(message));
//! let stop = async { assert_eq!(inbox.recv().await.unwrap().partition(), "customer-4") };
//! Relay::new(&database, "mail").run(&mail, deliver, stop).await;
//! # Ok(()) }
//! ```
//!
//! Delivery is at least once, and in order within a partition. A receiver drops duplicates by
//! [`Message::key`].

mod message;
#[cfg(feature = "http")]
mod post;
mod purge;
mod queue;
mod receivers;
mod relay;
mod transaction;

pub use message::{Entry, Message};
pub(crate) use purge::purge;
pub use queue::Outbox;
pub use relay::Relay;
pub use transaction::Transaction;
