use std::fmt;
use std::pin::Pin;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest as _, Sha256};

use crate::outcome::BoxError;

/// The digest of a payload that may still have to be read.
pub type DigestFuture = Pin<Box<dyn Future<Output = Result<Digest, BoxError>> + Send>>;

/// A SHA-256 digest. As text it is 64 hexadecimal digits, as `sha256sum` prints them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    /// The digest of `bytes`.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub(crate) fn into_future(self) -> DigestFuture {
        Box::pin(std::future::ready(Ok(self)))
    }
}

impl From<[u8; 32]> for Digest {
    fn from(computed: [u8; 32]) -> Self {
        Self(computed)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Takes either letter case, and an optional `sha256:` in front.
impl FromStr for Digest {
    type Err = BoxError;

    fn from_str(text: &str) -> Result<Self, BoxError> {
        let text = text.trim().to_ascii_lowercase();
        let mut bytes = [0; 32];
        hex::decode_to_slice(text.strip_prefix("sha256:").unwrap_or(&text), &mut bytes)
            .map_err(|_| "a SHA-256 digest is 64 hexadecimal digits")?;
        Ok(Self(bytes))
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(de::Error::custom)
    }
}
