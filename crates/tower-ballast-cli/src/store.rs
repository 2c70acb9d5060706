//! `--store`, for every command that uses the database.

use tower_ballast_store::{Database, Error, ErrorKind};

use crate::output::WrongCall;

/// Add it to a command's arguments with `#[command(flatten)]`.
#[derive(clap::Args)]
pub(crate) struct StoreArg {
    /// A SQLite path, or a postgres:// URL
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "BALLAST_STORE",
        hide_env_values = true,
        default_value = ".ballast/state.db"
    )]
    store: String,
}

impl StoreArg {
    /// Opens the store, and creates a missing SQLite file.
    pub(crate) async fn open(&self) -> anyhow::Result<Database> {
        Database::open(&self.store).await.map_err(explain)
    }

    /// For commands that inspect: a mistyped path must not pass for an empty store.
    pub(crate) async fn open_existing(&self) -> anyhow::Result<Database> {
        Database::open_existing(&self.store).await.map_err(explain)
    }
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
