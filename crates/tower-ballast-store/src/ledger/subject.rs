//! Subjects in the ledger. A bare digest of an e-mail address can be found by guessing, so the one
//! that is stored is keyed by a secret, which stays in the database and out of every export.

use tower_ballast::governance::Digest;
use tower_ballast::idempotency::Fingerprint;

use super::LedgerStore;
use crate::db::{Conn, sql};
use crate::error::Result;

pub(super) struct Secret(Vec<u8>);

impl Secret {
    async fn read(conn: &mut Conn) -> Result<Option<Self>> {
        let row = sql("SELECT secret FROM ballast_ledger_secret")
            .optional(conn)
            .await?;
        row.map(|row| row.get("secret").map(Self)).transpose()
    }

    /// Needs the ledger's lock.
    pub(super) async fn read_or_draw(conn: &mut Conn) -> Result<Self> {
        if let Some(secret) = Self::read(conn).await? {
            return Ok(secret);
        }
        let secret = rand::random::<[u8; 32]>().to_vec();
        let insert = sql("INSERT INTO ballast_ledger_secret (secret) VALUES ($1)");
        insert.bind(&secret).execute(conn).await?;
        Ok(Self(secret))
    }

    pub(super) fn conceal(&self, subject: Digest) -> Digest {
        (*Fingerprint::keyed(&self.0, [subject.to_string()]).as_bytes()).into()
    }
}

impl LedgerStore {
    /// The digests that stand for `subject` in this ledger's records: the keyed one, and the bare one
    /// that releases up to 0.2.0 wrote.
    pub async fn digests_of(&self, subject: &str) -> Result<Vec<Digest>> {
        let bare = Digest::of(subject);
        let secret = Secret::read(&mut self.database.read().await?).await?;
        let keyed = secret.map(|secret| secret.conceal(bare));
        Ok(keyed.into_iter().chain([bare]).collect())
    }
}
