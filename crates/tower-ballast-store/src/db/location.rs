//! Reads `--store`: a SQLite path or a PostgreSQL URL.

use std::fmt;

#[cfg(feature = "postgres")]
use sqlx::{ConnectOptions, postgres::PgConnectOptions};
#[cfg(feature = "postgres")]
use url::Url;

use crate::error::{Error, ErrorKind, Result};

/// Where a database is. `Display` leaves out the credentials.
pub(super) enum Location {
    #[cfg(feature = "sqlite")]
    Sqlite(std::path::PathBuf),
    #[cfg(feature = "postgres")]
    Postgres(Box<PgConnectOptions>),
}

impl Location {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let (scheme, rest) = text.trim().split_once(':').unwrap_or(("", text));
        match scheme.to_ascii_lowercase().as_str() {
            "postgres" | "postgresql" if rest.starts_with("//") => postgres(text.trim()),
            "postgres" | "postgresql" => Err(refuse("a PostgreSQL URL starts with postgres://")),
            "sqlite" | "file" if rest.contains('?') => {
                Err(refuse("a SQLite path takes no options"))
            }
            "sqlite" | "file" => sqlite(rest.strip_prefix("//").unwrap_or(rest)),
            _ if text.contains("://")
                || text.contains("password=")
                || text.starts_with("host=") =>
            {
                Err(refuse("give a SQLite path or a postgres:// URL"))
            }
            _ => sqlite(text),
        }
    }
}

/// The text is never quoted back: it may hold a password.
fn refuse(why: impl fmt::Display) -> Error {
    Error::new(
        ErrorKind::Location,
        format_args!("the store's location is not usable: {why}"),
    )
}

#[cfg(not(feature = "sqlite"))]
fn sqlite(_: &str) -> Result<Location> {
    Err(refuse(
        "tower-ballast-store was built without its feature `sqlite`",
    ))
}

#[cfg(feature = "sqlite")]
fn sqlite(path: &str) -> Result<Location> {
    if path == ":memory:" {
        return Err(refuse(
            "an in-memory database is not durable; give a file's path",
        ));
    }
    // Absolute, so that a later change of directory cannot lead new connections elsewhere.
    std::path::absolute(path)
        .map(Location::Sqlite)
        .map_err(refuse)
}

#[cfg(not(feature = "postgres"))]
fn postgres(_: &str) -> Result<Location> {
    Err(refuse(
        "tower-ballast-store was built without its feature `postgres`",
    ))
}

#[cfg(feature = "postgres")]
fn postgres(text: &str) -> Result<Location> {
    const ESCAPE: &str = "percent-encode any / ? # or @ in the password";
    let url = Url::parse(text).map_err(|error| refuse(format_args!("{error}; {ESCAPE}")))?;
    // An unescaped password spills into the parts of the URL that messages show.
    let spilled_into_query =
        url.query().is_some_and(|query| query.contains('@')) && url.path().is_empty();
    if url.path().contains('@') || url.fragment().is_some() || spilled_into_query {
        return Err(refuse(ESCAPE));
    }
    // The driver logs the value of each parameter that it does not know.
    if url
        .query_pairs()
        .any(|(name, _)| name != "password" && name.to_lowercase().contains("pass"))
    {
        return Err(refuse(
            "`password` is the only password parameter that is supported",
        ));
    }
    let options = PgConnectOptions::from_url(&url).map_err(refuse)?;
    Ok(Location::Postgres(Box::new(options)))
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            #[cfg(feature = "sqlite")]
            Self::Sqlite(path) => path.display().fmt(f),
            #[cfg(feature = "postgres")]
            Self::Postgres(options) => {
                let name = options.get_database().unwrap_or_default();
                write!(
                    f,
                    "postgres://{}:{}/{name}",
                    options.get_host(),
                    options.get_port()
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_never_shown() {
        for text in [
            "postgres://app:hunter2@db/orders",
            " PostgreSQL://app:hunter2@db/orders\n",
            "postgres://db/orders?password=hunter2",
            "postgres://db/orders?sslpassword=hunter2",
            "postgres://app:12/hunter2@db/orders",
            "postgres://app:12?hunter2@db/orders",
            "postgres://app:hunter2#x@db/orders",
            "postgres:/app:hunter2@db/orders",
            "mysql://app:hunter2@db/orders",
            "host=db password=hunter2",
        ] {
            let shown = match Location::parse(text) {
                Ok(location) => location.to_string(),
                Err(error) => format!("{error} {error:?}"),
            };
            assert!(!shown.contains("hunter2"), "{shown}");
        }
    }

    #[test]
    fn a_sqlite_url_is_its_path() {
        let shown = |text| Location::parse(text).unwrap().to_string();
        assert_eq!(shown("sqlite://a/state.db"), shown("a/state.db"));
        assert_eq!(shown("sqlite:a/state.db"), shown("a/state.db"));
        assert!(Location::parse("sqlite::memory:").is_err());
        assert!(Location::parse("").is_err());
    }
}
