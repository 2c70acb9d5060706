//! `--store`, for every command that uses the database.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tower_ballast_store::{Database, Error, ErrorKind};

use crate::output::WrongCall;

pub(crate) const DEFAULT: &str = ".ballast/state.db";
/// The longest wait for connections that are still in use at the exit.
const CLOSE_LIMIT: Duration = Duration::from_secs(3);

/// Kept here so that every command closes its store, by whichever path it ends.
static OPENED: Mutex<Vec<Database>> = Mutex::new(Vec::new());

/// Add it to a command's arguments with `#[command(flatten)]`.
#[derive(clap::Args)]
pub(crate) struct StoreArg {
    /// A SQLite path, or a postgres:// URL [default: .ballast/state.db]
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "BALLAST_STORE",
        hide_env_values = true
    )]
    store: Option<String>,
}

impl StoreArg {
    fn location(&self) -> &str {
        self.store.as_deref().unwrap_or(DEFAULT)
    }

    /// For a server. It creates only a store that was named: started in another folder, it would
    /// otherwise begin with no keys, and run their work again.
    pub(crate) async fn open_named(&self) -> anyhow::Result<Database> {
        if self.store.is_none() && !std::path::Path::new(DEFAULT).exists() {
            anyhow::bail!(WrongCall(format!(
                "the policy needs a store, and this folder has no {DEFAULT}; \
                 name one with --store or BALLAST_STORE, which creates it if it is missing"
            )));
        }
        self.open().await
    }

    /// Opens the store, and creates a missing SQLite file.
    pub(crate) async fn open(&self) -> anyhow::Result<Database> {
        Database::open(self.location())
            .await
            .inspect(remember)
            .map_err(explain)
    }

    /// Whether no store was named, so that it depends on the working folder.
    #[cfg(unix)]
    pub(crate) fn is_default(&self) -> bool {
        self.store.is_none()
    }

    /// Whether it is a plain path at which there is no store yet.
    #[cfg(unix)]
    pub(crate) fn is_missing_file(&self) -> bool {
        !self.location().contains(':') && !std::path::Path::new(self.location()).exists()
    }

    /// For commands that inspect: a mistyped path must not pass for an empty store.
    pub(crate) async fn open_existing(&self) -> anyhow::Result<Database> {
        Database::open_existing(self.location())
            .await
            .inspect(remember)
            .map_err(explain)
    }
}

fn remember(database: &Database) {
    OPENED
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .push(database.clone());
}

/// Runs a command and then closes its store, which leaves a SQLite file whole without its log.
pub(crate) async fn closing<T>(command: impl Future<Output = T>) -> T {
    let result = command.await;
    let opened = std::mem::take(&mut *OPENED.lock().unwrap_or_else(PoisonError::into_inner));
    for database in opened {
        if tokio::time::timeout(CLOSE_LIMIT, database.close())
            .await
            .is_err()
        {
            tracing::warn!(
                "the store was still in use, so a SQLite file is whole only together with its log"
            );
        }
    }
    result
}

fn explain(error: Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::Location => WrongCall(format!("{error} (see --store)")).into(),
        _ => error.into(),
    }
}

/// Leaves out the URL, which may hold a password.
impl std::fmt::Debug for StoreArg {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("StoreArg").finish_non_exhaustive()
    }
}
