use std::{collections::BTreeMap, fmt, time::SystemTime};

use crate::{
    db::{Row, time},
    error::{Error, ErrorKind, Result},
};

const MAX_NAME: usize = 255;
const MAX_PAYLOAD: usize = 16 << 20;
const MAX_METADATA: usize = 4 << 10;

/// Something to send once a [`Transaction`](super::Transaction) has committed.
#[derive(Clone)]
pub struct Message {
    pub(super) topic: String,
    pub(super) partition: String,
    pub(super) key: String,
    pub(super) payload: Vec<u8>,
    pub(super) metadata: BTreeMap<String, String>,
    pub(super) run_id: Option<String>,
    pub(super) subject: Option<String>,
}

impl Message {
    /// A message for the relay of `topic`. Those with the same `partition` are delivered in the
    /// order of their commits. It takes the run id and subject of the ambient context.
    ///
    /// The topic and partition may have 255 characters, the payload 16 MiB, and the metadata 4 KiB.
    pub fn new(
        topic: impl Into<String>,
        partition: impl Into<String>,
        payload: impl Into<Vec<u8>>,
    ) -> Self {
        let context = tower_ballast::Context::current();
        Self {
            topic: topic.into(),
            partition: partition.into(),
            key: uuid::Uuid::now_v7().to_string(),
            payload: payload.into(),
            metadata: BTreeMap::new(),
            run_id: context.run_id().map(str::to_owned),
            subject: context.subject().map(str::to_owned),
        }
    }

    /// Adds lineage or other metadata, such as the dataset and version that the message came from.
    /// A `purpose` decides which [withdrawals of consent](crate::ConsentStore::withdraw) purge it.
    #[must_use]
    pub fn with_metadata(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(name.into(), value.into());
        self
    }

    /// Which relay delivers it.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// The sequence that it belongs to.
    pub fn partition(&self) -> &str {
        &self.partition
    }

    /// A UUID that is the same on every delivery, by which a receiver drops duplicates.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// What to send.
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// What [`with_metadata`](Self::with_metadata) added.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// The run that wrote it.
    pub fn run_id(&self) -> Option<&str> {
        self.run_id.as_deref()
    }

    /// The governance subject of the call that wrote it.
    pub fn subject(&self) -> Option<&str> {
        self.subject.as_deref()
    }

    pub(super) fn check(&self) -> Result<()> {
        let metadata = self
            .metadata
            .iter()
            .map(|(name, value)| name.len() + value.len())
            .sum();
        for (what, size, limit, unit) in [
            ("topic", self.topic.chars().count(), MAX_NAME, "characters"),
            (
                "partition",
                self.partition.chars().count(),
                MAX_NAME,
                "characters",
            ),
            ("payload", self.payload.len(), MAX_PAYLOAD, "bytes"),
            ("metadata", metadata, MAX_METADATA, "bytes"),
        ] {
            if size > limit {
                let why =
                    format_args!("a message's {what} has {size} {unit}; the limit is {limit}");
                return Err(Error::new(ErrorKind::Invalid, why));
            }
        }
        if self.topic.contains(char::is_control) || self.partition.contains(char::is_control) {
            return Err(Error::new(
                ErrorKind::Invalid,
                "a message's topic or partition has a control character",
            ));
        }
        Ok(())
    }

    pub(super) fn from_row(row: &Row) -> Result<Self> {
        let metadata = serde_json::from_str(row.get("metadata")?).map_err(|_| {
            Error::new(
                ErrorKind::Corrupt,
                "the database is damaged: a message's metadata is not a JSON object",
            )
        })?;
        Ok(Self {
            topic: row.get("topic")?,
            partition: row.get("part")?,
            key: row.get("name")?,
            payload: row.get("payload")?,
            metadata,
            run_id: row.get("run_id")?,
            subject: row.get("subject")?,
        })
    }
}

/// Leaves out the payload, which is the user's data.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            topic,
            partition,
            key,
            ..
        } = self;
        f.debug_struct("Message")
            .field("topic", topic)
            .field("partition", partition)
            .field("key", key)
            .finish_non_exhaustive()
    }
}

/// Where an undelivered message stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// Its number in this database.
    pub id: i64,
    /// See [`Message::topic`].
    pub topic: String,
    /// See [`Message::partition`].
    pub partition: String,
    /// See [`Message::key`].
    pub key: String,
    /// See [`Message::run_id`].
    pub run_id: Option<String>,
    /// When it was committed.
    pub created_at: SystemTime,
    /// Whether the relay has given up on it. It then holds back the rest of its partition.
    pub dead: bool,
    /// How many deliveries have failed, each after its policy's retries.
    pub failures: i64,
    /// Why the last one failed.
    pub last_error: Option<String>,
    /// The node that it may have reached, and so the only one that it is sent to.
    pub sent_to: Option<String>,
}

impl Entry {
    pub(super) fn from_row(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.get("id")?,
            topic: row.get("topic")?,
            partition: row.get("part")?,
            key: row.get("name")?,
            run_id: row.get("run_id")?,
            created_at: time(row.get("created_at")?),
            dead: row.get::<i64>("dead")? != 0,
            failures: row.get("failures")?,
            last_error: row.get("last_error")?,
            sent_to: row.get("sent_to")?,
        })
    }
}
