//! The leases by which a fleet divides its stated limits.

use async_trait::async_trait;
use tower_ballast::BoxError;
use tower_ballast::quota::{Claim, Grant, Lease, Parts, Shares};

use crate::db::{Database, Row, millis, sql};
use crate::error::{Error, ErrorKind, Result};

/// The most processes that may share one quota.
const MAX_PROCESSES: u32 = 10_000;
const BILLION: f64 = 1e9;

#[async_trait]
impl Shares for Database {
    async fn renew(&self, quota: &str, holder: &str, claim: &Claim) -> Result<Grant, BoxError> {
        let mut conn = self.begin().await?;
        conn.lock(&format!("shares:{quota}")).await?;
        // Rows of a quota that nobody uses any more go after a day.
        sql("DELETE FROM ballast_shares
             WHERE expires_at <= {now} - CASE WHEN quota = $1 THEN 0 ELSE 86400000 END")
        .bind(quota)
        .execute(&mut conn)
        .await?;
        let others = sql(
            "SELECT wanted_rate, wanted_tokens, wanted_slots, held_rate, held_tokens, held_slots
             FROM ballast_shares WHERE quota = $1 AND holder <> $2 LIMIT $3",
        )
        .bind(quota)
        .bind(holder)
        .bind(MAX_PROCESSES)
        .all(&mut conn)
        .await?;
        if others.len() >= MAX_PROCESSES as usize {
            let message = format!("{MAX_PROCESSES} processes share this quota already");
            return Err(Error::new(ErrorKind::Unavailable, message).into());
        }
        let grant = claim.decide(&others.iter().map(lease).collect::<Result<Vec<_>>>()?);
        let store = sql(
            "INSERT INTO ballast_shares VALUES ($1, $2, {now} + $3, $4, $5, $6, $7, $8, $9)
             ON CONFLICT (quota, holder) DO UPDATE SET expires_at = excluded.expires_at,
                 wanted_rate = $4, wanted_tokens = $5, wanted_slots = $6,
                 held_rate = $7, held_tokens = $8, held_slots = $9",
        )
        .bind(quota)
        .bind(holder)
        .bind(millis(grant.lasts()));
        let Lease { wanted, held } = grant.lease();
        let parts = wanted.into_iter().chain(held);
        parts
            .fold(store, |store, part| {
                store.bind((part * BILLION).round() as i64)
            })
            .execute(&mut conn)
            .await?;
        conn.commit().await?;
        Ok(grant)
    }
}

fn lease(row: &Row) -> Result<Lease> {
    let parts = |[rate, tokens, slots]: [&str; 3]| -> Result<Parts> {
        let stored: [i64; 3] = [row.get(rate)?, row.get(tokens)?, row.get(slots)?];
        Ok(stored.map(|part| part.max(0) as f64 / BILLION))
    };
    Ok(Lease {
        wanted: parts(["wanted_rate", "wanted_tokens", "wanted_slots"])?,
        held: parts(["held_rate", "held_tokens", "held_slots"])?,
    })
}
