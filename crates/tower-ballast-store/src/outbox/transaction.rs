use std::{collections::BTreeSet, fmt};

use tower_ballast::idempotency::{Claim, Ending};

use super::{Message, queue};
use crate::{
    Database,
    db::{Conn, Driver, sql},
    error::{Error, ErrorKind, Result},
    keys::Update,
};

/// Your own rows, outgoing messages and an idempotency result, committed together or not at all.
///
/// Dropping it rolls it back. Keep it short, and make no other call to the store while it is open:
/// on SQLite it holds the only write lock, and PostgreSQL ends it after 30 s without a statement.
#[must_use = "a transaction is rolled back unless it is committed"]
pub struct Transaction {
    conn: Conn,
    messages: Vec<Message>,
}

impl Database {
    /// Starts a [`Transaction`].
    pub async fn transaction(&self) -> Result<Transaction> {
        let mut conn = self.begin_for_user().await?;
        if !conn.is_postgres() {
            sql("SAVEPOINT ballast_open").execute(&mut conn).await?;
        }
        Ok(Transaction {
            conn,
            messages: Vec::new(),
        })
    }
}

impl Transaction {
    pub(crate) fn conn(&mut self) -> &mut Conn {
        &mut self.conn
    }

    /// The connection for your own sqlx queries. An error if the database is PostgreSQL.
    #[cfg(feature = "sqlite")]
    pub fn sqlite(&mut self) -> Result<&mut sqlx::SqliteConnection> {
        match self.conn.driver() {
            #[cfg(feature = "sqlite")]
            Driver::Sqlite(connection) => Ok(connection),
            #[cfg(feature = "postgres")]
            Driver::Postgres(_) => Err(Error::new(
                ErrorKind::Invalid,
                "the store is PostgreSQL, not SQLite",
            )),
        }
    }

    /// The connection for your own sqlx queries. An error if the database is SQLite.
    #[cfg(feature = "postgres")]
    pub fn postgres(&mut self) -> Result<&mut sqlx::PgConnection> {
        match self.conn.driver() {
            #[cfg(feature = "postgres")]
            Driver::Postgres(connection) => Ok(connection),
            #[cfg(feature = "sqlite")]
            Driver::Sqlite(_) => Err(Error::new(
                ErrorKind::Invalid,
                "the store is SQLite, not PostgreSQL",
            )),
        }
    }

    /// Adds a message. One that is over a limit fails the commit.
    pub fn send(&mut self, message: Message) {
        self.messages.push(message);
    }

    /// Commits the rows and messages. If the connection fails here, they may or may not be stored.
    pub async fn commit(mut self) -> Result<()> {
        self.check_open().await?;
        self.append_and_commit().await
    }

    /// Some failed statements make SQLite roll back, and then commit each later one by itself. The
    /// messages would go out without their rows. A rollback also removes the savepoint.
    async fn check_open(&mut self) -> Result<()> {
        if self.conn.is_postgres() {
            return Ok(());
        }
        let released = sql("RELEASE ballast_open").execute(&mut self.conn).await;
        released.map(drop).map_err(|error| {
            let why = format!("the transaction was rolled back before its commit: {error}");
            Error::new(ErrorKind::Invalid, why)
        })
    }

    async fn append_and_commit(mut self) -> Result<()> {
        self.messages.iter().try_for_each(Message::check)?;
        // Numbers are drawn under each partition's lock, so their order is the order of commits.
        let partitions: BTreeSet<_> = self
            .messages
            .iter()
            .map(|message| (message.topic(), message.partition()))
            .collect();
        for (topic, partition) in partitions {
            queue::lock(&mut self.conn, topic, partition).await?;
        }
        for message in &self.messages {
            queue::append(&mut self.conn, message).await?;
        }
        // After a failed statement PostgreSQL answers a commit by rolling back, with no error. It
        // refuses any other statement.
        if self.messages.is_empty() && self.conn.is_postgres() {
            sql("SELECT 1").execute(&mut self.conn).await?;
        }
        self.conn.commit().await
    }

    /// Commits the rows and messages, and ends `claim` with them. Repeats get `ending`, whatever the
    /// handler returns afterwards.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`], with nothing committed, if the claim has ended, has been taken over,
    /// or was made in another database.
    pub async fn commit_with(mut self, claim: &Claim, ending: Ending) -> Result<()> {
        self.check_open().await?;
        if !Update::end(&claim.key, claim.token, claim.fit(ending))
            .changes(&mut self.conn)
            .await?
        {
            let why = "nothing was committed: this claim has ended, was taken over, or is in another store";
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        self.append_and_commit().await
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction")
            .field("messages", &self.messages)
            .finish_non_exhaustive()
    }
}
