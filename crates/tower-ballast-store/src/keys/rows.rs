//! Records as rows.

use tower_ballast::idempotency::{Key, Record, State};

use crate::db::{Row, time};
use crate::error::{Error, ErrorKind, Result};

/// Rows in one statement. Each count is prepared and cached separately.
pub(super) const ROWS_AT_ONCE: usize = 32;

pub(super) fn record(row: &Row) -> Result<Record> {
    let damaged = |what| {
        Error::new(
            ErrorKind::Corrupt,
            format_args!("the database is damaged: a key has a bad {what}"),
        )
    };
    let fingerprint = <[u8; 32]>::try_from(row.get::<&[u8]>("fingerprint")?)
        .map_err(|_| damaged("fingerprint"))?;
    Ok(Record::new(
        Key::new(
            row.get::<&str>("service")?,
            row.get::<&str>("scope")?,
            row.get::<&str>("name")?,
        ),
        fingerprint.into(),
        row.get("token")?,
        State::from_name(row.get("state")?).ok_or_else(|| damaged("state"))?,
        time(row.get("claimed_at")?),
    ))
}
