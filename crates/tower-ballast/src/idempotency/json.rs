use std::borrow::Cow;
use std::fmt;
use std::future::ready;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::exact::{self, Exact};
use super::{Codec, Ending, Fingerprint, after_format};
use crate::outcome::BoxError;

const FORMAT: &str = "json/1";

type Part<Req> = Arc<dyn Fn(&Req) -> Option<&str> + Send + Sync>;

/// The [`Codec`] for serde types. The fingerprint covers every field that the request serializes.
pub struct JsonCodec<Req> {
    key: Part<Req>,
    scope: Option<Part<Req>>,
}

impl<Req> JsonCodec<Req> {
    /// A codec that finds a request's key with `key`.
    pub fn new(key: impl Fn(&Req) -> Option<&str> + Send + Sync + 'static) -> Self {
        Self {
            key: Arc::new(key),
            scope: None,
        }
    }

    /// Finds whose key it is.
    #[must_use]
    pub fn scope(self, scope: impl Fn(&Req) -> Option<&str> + Send + Sync + 'static) -> Self {
        Self {
            scope: Some(Arc::new(scope)),
            ..self
        }
    }
}

impl<Req, Res> Codec<Req, Res> for JsonCodec<Req>
where
    Req: Serialize + Send + 'static,
    Res: Serialize + DeserializeOwned + Send,
{
    fn key<'a>(&'a self, request: &'a Req) -> Result<Option<Cow<'a, str>>, &'static str> {
        Ok((self.key)(request).map(Cow::Borrowed))
    }

    fn scope(&self, request: &Req, _: Option<&str>) -> Option<String> {
        self.scope.as_ref()?(request).map(str::to_owned)
    }

    async fn fingerprint(&self, request: Req) -> Result<(Req, Fingerprint), BoxError> {
        // Sorted, because a `HashMap` serializes in another order in each process.
        let mut value = serde_json::to_value(&request)?;
        value.sort_all_objects();
        Ok((request, Fingerprint::of([value.to_string()])))
    }

    fn encode(&self, response: Res, _: usize) -> impl Future<Output = (Res, Ending)> + Send {
        let ending = Ending::json(&response);
        ready((response, ending))
    }

    fn decode(&self, stored: Vec<u8>) -> Result<Res, BoxError> {
        from_json(&stored)
    }
}

/// Reads what [`Ending::json`] wrote.
pub(crate) fn from_json<T: DeserializeOwned>(stored: &[u8]) -> Result<T, BoxError> {
    match after_format(stored, exact::FORMAT) {
        Ok(tagged) => serde_json::from_slice::<Exact>(tagged)?.read(),
        Err(_) => Ok(serde_json::from_slice(after_format(stored, FORMAT)?)?),
    }
}

impl Ending {
    /// The ending that gives `value`, bit for bit, to repeats of `run_once`, or through a [`JsonCodec`]. It is
    /// [`NoResult`](Self::NoResult) if the value cannot be written as JSON.
    pub fn json(value: &impl Serialize) -> Self {
        let stored = serde_json::to_string(value).and_then(|json| {
            // Only a `null` can stand for something else.
            match json
                .contains("null")
                .then(|| Exact::if_needed(value))
                .flatten()
            {
                Some(tree) => Ok([exact::FORMAT, &serde_json::to_string(&tree)?].join("\n")),
                None => Ok([FORMAT, &json].join("\n")),
            }
        });
        match stored {
            Ok(stored) => Self::Done(stored.into_bytes()),
            Err(error) => {
                tracing::error!(%error, "a result cannot be stored as JSON");
                Self::NoResult
            }
        }
    }
}

impl<Req> Clone for JsonCodec<Req> {
    fn clone(&self) -> Self {
        Self {
            key: self.key.clone(),
            scope: self.scope.clone(),
        }
    }
}

impl<Req> fmt::Debug for JsonCodec<Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JsonCodec").finish_non_exhaustive()
    }
}
