//! Reads a request's body before it is sent, to see the JSON in it.

use std::future::poll_fn;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http_body::Body as _;
use tokio::time::{Instant, timeout_at};

use super::memory::Share;
use super::{Body, Rest};
use crate::context::earliest;

/// The longest silence of a stream of unknown length. Its sender may be waiting for the reply.
const STREAM_PATIENCE: Duration = Duration::from_secs(1);

impl Body {
    /// All of the body, if it is in memory.
    pub(in crate::http) fn in_memory(&self) -> Option<Bytes> {
        match &self.rest {
            Rest::End => Some(Bytes::new()),
            Rest::Bytes(bytes) => Some(bytes.clone()),
            _ => None,
        }
    }

    /// The same body, in memory if it may be a JSON object of up to `limit` bytes and comes by `until`.
    pub(in crate::http) async fn load_json(mut self, limit: usize, until: Option<Instant>) -> Self {
        let size = self.size_hint();
        let (mut read, mut share) = (BytesMut::new(), Share::default());
        while size.lower().max(read.len() as u64) <= limit as u64 {
            let (before, is_sized) = (read.len(), size.exact().is_some());
            let silence = (!is_sized).then(|| Instant::now() + STREAM_PATIENCE);
            let next = poll_fn(|cx| self.poll_read_ahead(cx, &mut read, before));
            let has_come = match earliest(until, silence) {
                Some(until) => timeout_at(until, next).await.is_ok(),
                None => {
                    next.await;
                    true
                }
            };
            let may_be_json = read.trim_ascii_start().first().is_none_or(|it| *it == b'{');
            let has_room = share.grow(read.len() - before).is_ok();
            if !(has_come && may_be_json && has_room && read.len() > before) {
                break;
            }
        }
        self.unread(Bytes::from_owner(Counted(read, share)));
        self
    }
}

/// Bytes that count against the process's memory for request bodies while they are kept.
struct Counted(
    BytesMut,
    #[expect(dead_code, reason = "held for its drop")] Share,
);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
