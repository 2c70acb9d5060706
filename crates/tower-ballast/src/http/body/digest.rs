//! The digest of a request body, taken before any of it is sent.

use std::sync::Arc;

use http_body::Body as _;
use http_body_util::BodyExt;
use sha2::{Digest as _, Sha256};

use super::kinds::Saved;
use super::{Body, Reopen, ReplayBody, Rest, SavedBody};
use crate::outcome::BoxError;
use crate::protocol::{Digest, DigestFuture};

const TOO_LONG: &str =
    "the stream is longer than `http.replay_limit`, so it cannot be checked before it is sent";

/// Reads ahead of `body`, which must not be sent until the future has ended. A stream is kept in
/// memory meanwhile, and so may be no longer than `limit`.
pub(in crate::http) fn digest<B: ReplayBody>(body: &mut B, limit: usize) -> Option<DigestFuture> {
    let buffer = match body.save(limit).0 {
        Saved::Bytes(bytes) => return Some(Box::pin(async move { Ok(Digest::of(bytes)) })),
        Saved::Reopen(reopen) => return Some(Box::pin(read((reopen.open)(), usize::MAX))),
        Saved::ReplayBuffer(buffer) => Arc::new(buffer),
    };
    let ahead = buffer.replay()?;
    let (length, recorded) = (ahead.size_hint().exact(), buffer.clone());
    let open = Arc::new(move || recorded.replay().unwrap_or_else(unreplayable));
    *body = B::restore(&SavedBody(Saved::Reopen(Reopen { length, open })))?;
    Some(Box::pin(async move {
        let digest = read(ahead, limit).await?;
        buffer.replay().ok_or_else(|| buffer.why_lost(TOO_LONG))?;
        Ok(digest)
    }))
}

async fn read(mut body: Body, limit: usize) -> Result<Digest, BoxError> {
    let (mut hasher, mut length) = (Sha256::new(), 0_usize);
    while let Some(frame) = body.frame().await {
        if let Ok(data) = frame?.into_data() {
            length = length.saturating_add(data.len());
            hasher.update(data);
        }
        if length > limit && !body.is_end_stream() {
            return Err(TOO_LONG.into());
        }
    }
    Ok(<[u8; 32]>::from(hasher.finalize()).into())
}

fn unreplayable() -> Body {
    let error = crate::Error::wrap(TOO_LONG.into(), crate::outcome::CallId::NONE);
    Body::of(Rest::Last(Box::new(Err(error))))
}
