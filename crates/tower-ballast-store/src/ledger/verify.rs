//! Finds the first place where the chain is broken.

use std::{fmt, str::FromStr};

use serde::Serialize;
use tower_ballast::governance::Digest;

use super::{LedgerStore, Stored};
use crate::error::{Error, ErrorKind, Result};

/// The end of a ledger at some moment, written `NUMBER:HASH`.
///
/// Whoever can write to the database can cut the tail off, or compute a whole new chain. A head that
/// is kept somewhere else shows both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Head {
    pub(super) seq: i64,
    pub(super) hash: String,
}

impl Head {
    pub(super) const EMPTY_HASH: &str =
        "0000000000000000000000000000000000000000000000000000000000000000";

    /// How many entries the ledger had, counting pruned ones.
    pub fn entries(&self) -> i64 {
        self.seq
    }
}

impl fmt::Display for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.seq, self.hash)
    }
}

impl FromStr for Head {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let head = text.trim().split_once(':').and_then(|(seq, hash)| {
            Some(Head {
                seq: seq.parse().ok()?,
                hash: hash.parse::<Digest>().ok()?.to_string(),
            })
        });
        head.filter(|head| head.seq > 0 || (head.seq == 0 && head.hash == Self::EMPTY_HASH))
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::Invalid,
                    "a head is NUMBER:HASH, as an earlier verification gave it",
                )
            })
    }
}

/// The first entry that is not as it was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Damage {
    /// The entry's number.
    pub seq: i64,
    /// What was done to it.
    pub fault: Fault,
}

/// What was done to a ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Fault {
    /// The entry's text or hash is not the one that was written.
    Changed,
    /// The entry is gone.
    Removed,
    /// The entry is somewhere else.
    Reordered,
    /// The ledger ends before this entry, which the earlier head covered.
    Cut,
    /// The chain is whole, but does not lead to the earlier head: this entry or one before it differs.
    Rewritten,
    /// The earlier head ends at this entry, which has since been pruned, so it proves nothing.
    Pruned,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.fault {
            Fault::Changed => "was changed",
            Fault::Removed => "was removed",
            Fault::Reordered => "was reordered",
            Fault::Cut => "and all that followed it were cut off",
            Fault::Rewritten => {
                "does not match the given head: the ledger was rewritten at or before it"
            }
            Fault::Pruned => "was pruned, so the given head cannot be checked",
        };
        write!(f, "entry {} {what}", self.seq)
    }
}

impl LedgerStore {
    /// Checks the whole chain from where it was [pruned](Self::prune), and that it passes through
    /// `earlier`. Gives its present head, or the first damage. Appends may go on meanwhile.
    pub async fn verify(&self, earlier: Option<&Head>) -> Result<Result<Head, Damage>> {
        loop {
            let pruned = self.pruned().await?;
            let found = self.verify_after(pruned.as_ref(), earlier).await;
            // A pruning that overtook this walk looks like damage.
            if matches!(found, Ok(Ok(_))) || self.pruned().await? == pruned {
                return found;
            }
        }
    }

    async fn verify_after(
        &self,
        pruned: Option<&Head>,
        earlier: Option<&Head>,
    ) -> Result<Result<Head, Damage>> {
        let damage = |seq, fault| Ok(Err(Damage { seq, fault }));
        let mut head = pruned.cloned().unwrap_or_else(|| Head {
            seq: 0,
            hash: Head::EMPTY_HASH.to_owned(),
        });
        match earlier {
            Some(earlier) if (1..head.seq).contains(&earlier.seq) => {
                return damage(earlier.seq, Fault::Pruned);
            }
            Some(earlier) if earlier.seq == head.seq && *earlier != head => {
                return damage(head.seq, Fault::Rewritten);
            }
            _ => {}
        }
        let mut unvouched = pruned;
        let mut rows = self
            .rows(pruned.map_or(i64::MIN, |pruned| pruned.seq))
            .await?;
        while !rows.is_empty() {
            for row in rows {
                let due = head.seq + 1;
                let record = if row.matches_its_hash() {
                    row.parse()?
                } else {
                    None
                };
                match record {
                    None if row.seq <= due => return damage(due, Fault::Changed),
                    Some(record) if row.seq == due && record.seq == due => {
                        // This entry vouches for the one before, whose hash was computed afresh.
                        if record.prev != head.hash {
                            return damage(head.seq.max(1), Fault::Changed);
                        }
                        unvouched = unvouched.filter(|pruned| !record.vouches_for(pruned));
                    }
                    _ if self.holds(due).await? => return damage(due, Fault::Reordered),
                    _ => return damage(due, Fault::Removed),
                }
                head = Head {
                    seq: due,
                    hash: row.hash,
                };
                if earlier.is_some_and(|earlier| earlier.seq == due && *earlier != head) {
                    return damage(due, Fault::Rewritten);
                }
            }
            rows = self.rows(head.seq).await?;
        }
        if earlier.is_some_and(|earlier| earlier.seq > head.seq) {
            return damage(head.seq + 1, Fault::Cut);
        }
        if unvouched.is_some() {
            return damage(1, Fault::Removed);
        }
        Ok(Ok(head))
    }

    /// Whether any row holds the entry that was written as number `seq`.
    async fn holds(&self, seq: i64) -> Result<bool> {
        let is_it = |row: &Stored| matches!(row.parse(), Ok(Some(record)) if record.seq == seq);
        let mut after = i64::MIN;
        loop {
            let rows = self.rows(after).await?;
            match rows.last() {
                None => return Ok(false),
                Some(_) if rows.iter().any(is_it) => return Ok(true),
                Some(last) => after = last.seq,
            }
        }
    }
}

impl Stored {
    fn matches_its_hash(&self) -> bool {
        Digest::of(&self.body).to_string() == self.hash
    }
}
