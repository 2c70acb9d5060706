use std::{fmt, sync::Arc};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the database could not do what was asked. It never holds a password.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    #[cfg_attr(not(feature = "sqlite"), expect(dead_code))]
    source: Option<Arc<sqlx::Error>>,
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The location is neither a usable SQLite path nor a valid PostgreSQL URL.
    Location,
    /// The database is stopped, unreachable, read-only, locked or too slow.
    Unavailable,
    /// The disk or the database is full.
    Full,
    /// The file is damaged, or is not a database.
    Corrupt,
    /// A newer release wrote this database.
    NewerFormat,
    /// The request cannot be stored as it is, or contradicts what is stored.
    Invalid,
    /// The database refused a statement.
    Statement,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            message: message.to_string().into(),
            source: None,
        }
    }

    /// Puts what was being done in front of the message.
    pub(crate) fn context(self, doing: impl fmt::Display) -> Self {
        Self {
            message: format!("{doing}: {}", self.message).into(),
            ..self
        }
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether another SQLite connection held a lock.
    #[cfg(feature = "sqlite")]
    pub(crate) fn is_busy(&self) -> bool {
        matches!(
            self.source.as_deref().and_then(sqlite_code),
            Some(BUSY | LOCKED)
        )
    }
}

// https://www.sqlite.org/rescode.html
#[cfg(feature = "sqlite")]
const BUSY: i32 = 5;
#[cfg(feature = "sqlite")]
const LOCKED: i32 = 6;
const CORRUPT: i32 = 11;
const FULL: i32 = 13;
const NOT_A_DATABASE: i32 = 26;
/// `ERROR`, `TOOBIG`, `CONSTRAINT`, `MISMATCH` and `RANGE`.
const BAD_STATEMENT: [i32; 5] = [1, 18, 19, 20, 25];

#[cfg(not(feature = "sqlite"))]
fn sqlite_code(_: &sqlx::Error) -> Option<i32> {
    None
}

#[cfg(feature = "sqlite")]
fn sqlite_code(error: &sqlx::Error) -> Option<i32> {
    let error = error.as_database_error()?;
    error.try_downcast_ref::<sqlx::sqlite::SqliteError>()?;
    Some(error.code()?.parse::<i32>().ok()? & 0xff)
}

fn kind_of(error: &sqlx::Error) -> ErrorKind {
    match (sqlite_code(error), error) {
        (Some(CORRUPT | NOT_A_DATABASE), _) => ErrorKind::Corrupt,
        (Some(FULL), _) => ErrorKind::Full,
        (Some(code), _) if BAD_STATEMENT.contains(&code) => ErrorKind::Statement,
        (None, sqlx::Error::Database(error)) => match error.code().as_deref().unwrap_or("") {
            "53100" => ErrorKind::Full,
            "XX001" | "XX002" => ErrorKind::Corrupt,
            // Cardinality, data, constraint, rolled back, syntax or access, and program limits.
            state
                if matches!(
                    state.get(..2),
                    Some("21" | "22" | "23" | "40" | "42" | "54")
                ) =>
            {
                ErrorKind::Statement
            }
            _ => ErrorKind::Unavailable,
        },
        (_, sqlx::Error::ColumnDecode { .. } | sqlx::Error::Decode(_)) => ErrorKind::Corrupt,
        (_, sqlx::Error::ColumnNotFound(_) | sqlx::Error::RowNotFound | sqlx::Error::Encode(_)) => {
            ErrorKind::Statement
        }
        _ => ErrorKind::Unavailable,
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let kind = kind_of(&error);
        let summary = match kind {
            ErrorKind::Full => "the database is full",
            ErrorKind::Corrupt => "the database is damaged",
            ErrorKind::Statement => "the database refused a statement",
            _ => "the database is unavailable",
        };
        let detail = match &error {
            sqlx::Error::Database(error) => error.message().to_owned(),
            sqlx::Error::PoolTimedOut => "no connection could be had in time".to_owned(),
            other => other.to_string(),
        };
        Self {
            kind,
            message: format!("{summary}: {detail}").into(),
            source: Some(Arc::new(error)),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// The message already holds the driver's, so there is no `source()` to print twice.
impl std::error::Error for Error {}
