//! Records as rows.

use tower_ballast::idempotency::{Key, Record, State};

use crate::db::{Row, time};
use crate::error::{Error, ErrorKind, Result};

pub(super) fn record(row: &Row) -> Result<Record> {
    let damaged = |what| {
        Error::new(
            ErrorKind::Corrupt,
            format_args!("the database is damaged: a key has a bad {what}"),
        )
    };
    let fingerprint = <[u8; 32]>::try_from(row.get::<&[u8]>("fingerprint")?)
        .map_err(|_| damaged("fingerprint"))?;
    // Terms are void once release 0.2.0 has claimed the row afresh. A resolved record has the token 0.
    let (token, author) = (row.get("token")?, row.get::<Option<i64>>("terms_token")?);
    let terms = row.get::<Option<&str>>("terms")?;
    Ok(Record::new(
        Key::new(
            row.get::<&str>("service")?,
            row.get::<&str>("scope")?,
            row.get::<&str>("name")?,
        ),
        fingerprint.into(),
        token,
        State::from_name(row.get("state")?).ok_or_else(|| damaged("state"))?,
        time(row.get("claimed_at")?),
        terms
            .filter(|_| token == 0 || author == Some(token))
            .map(Into::into),
    ))
}
