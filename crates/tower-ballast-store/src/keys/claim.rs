//! Claims, many to a statement.

use std::collections::{HashMap, HashSet};

use tower_ballast::idempotency::{Claim, Claimed, State};

use super::rows::record;
use crate::{
    db::{Batched, Conn, ROWS_AT_ONCE, millis, sql},
    error::{Error, ErrorKind, Result},
};

pub(super) struct Bid(pub(super) Claim);

// Both databases name the columns of a VALUES list `column1`, `column2`, and so on.
// PostgreSQL locks a conflicting row even when the condition fails, so it holds still for `READ`.
const TAKE: &str = "
    WITH bids AS (VALUES {rows})
    INSERT INTO ballast_keys AS old (service, scope, name, fingerprint, token, rerun, subject, ttl,
                                     terms, terms_token, state, purged, claimed_at, lease_until, expires_at)
    SELECT column1, column2, column3, column4, column5, column6, column7, column8, column10, column5,
           'running', 0, {now}, {now} + column9, CASE WHEN column6 = 1 THEN {now} + column9 + column8 END
    FROM bids WHERE true
    ON CONFLICT (service, scope, name) DO UPDATE SET
        fingerprint = excluded.fingerprint, token = excluded.token, rerun = excluded.rerun,
        subject = excluded.subject, ttl = excluded.ttl, state = 'running', purged = 0, result = NULL,
        terms = excluded.terms, terms_token = excluded.terms_token,
        claimed_at = excluded.claimed_at, lease_until = excluded.lease_until, expires_at = excluded.expires_at
    WHERE old.expires_at <= {now}
       OR ((old.state = 'unknown' OR (old.state = 'running' AND old.lease_until <= {now}))
           AND EXISTS (SELECT 1 FROM bids WHERE column5 = excluded.token AND column11 = old.token))";

const READ: &str = "
    SELECT service, scope, name, fingerprint, token, claimed_at, result, terms, terms_token,
           CASE WHEN state = 'running' AND lease_until <= {now} THEN 'unknown' ELSE state END AS state
    FROM (VALUES {rows}) AS bids
    JOIN ballast_keys ON service = column1 AND scope = column2 AND name = column3";

impl Batched for Bid {
    type Output = Claimed;

    async fn apply(conn: &mut Conn, batch: &[Self]) -> Result<Vec<Claimed>> {
        // A statement may change a row once, so only the first bid for each key is put forward,
        // or the first that would take it over.
        let mut firsts: Vec<&Claim> = batch.iter().map(|bid| &bid.0).collect();
        firsts.sort_by_key(|claim| (&claim.key, claim.replaces.is_none()));
        firsts.dedup_by_key(|claim| &claim.key);

        let mut won = HashSet::new();
        for claims in firsts.chunks(ROWS_AT_ONCE) {
            let take = sql(TAKE).rows(claims.iter().map(|claim| {
                [
                    claim.key.service().into(),
                    claim.key.scope().into(),
                    claim.key.name().into(),
                    claim.fingerprint.as_bytes()[..].into(),
                    claim.token.into(),
                    claim.rerun.into(),
                    claim.subject.as_deref().into(),
                    millis(claim.ttl).into(),
                    millis(claim.lease).into(),
                    claim.terms.as_deref().into(),
                    claim.replaces.into(),
                ]
            }));
            // Rows are slow to fetch, so they are read only if some bid has lost.
            if take.execute(conn).await? == claims.len() as u64 {
                won.extend(claims.iter().map(|claim| claim.token));
            }
        }

        let unsure = batch
            .iter()
            .filter(|bid| !won.contains(&bid.0.token))
            .map(|bid| &bid.0.key);
        let unsure = Vec::from_iter(unsure.collect::<HashSet<_>>());
        let mut taken = HashMap::new();
        for keys in unsure.chunks(ROWS_AT_ONCE) {
            let rows =
                (keys.iter()).map(|key| [key.service(), key.scope(), key.name()].map(Into::into));
            for row in sql(READ).rows(rows).all(conn).await? {
                let record = record(&row)?;
                taken.insert(
                    record.key.clone(),
                    (record, row.get::<Option<Vec<u8>>>("result")?),
                );
            }
        }

        let answer = |Bid(claim): &Bid| match taken.get(&claim.key) {
            _ if won.contains(&claim.token) => Ok(Claimed::Yours),
            Some((record, _)) if record.token == claim.token && record.state == State::Running => {
                Ok(Claimed::Yours)
            }
            Some((record, result)) => Ok(Claimed::Taken(record.clone(), result.clone())),
            None => Err(Error::new(
                ErrorKind::Corrupt,
                "the database is damaged: a key is neither free nor taken",
            )),
        };
        batch.iter().map(answer).collect()
    }
}
