//! Undoes `Content-Encoding` on a copy of a body, or of its start.

use std::borrow::Cow;
use std::io::Read;

use http::HeaderMap;
use http::header::CONTENT_ENCODING;

#[cfg(feature = "http")]
use super::decoders::decoder;

/// Servers apply one coding, and a careless proxy a second.
const MAX_CODINGS: usize = 2;

pub(in crate::http) fn is_encoded(headers: &HeaderMap) -> bool {
    codings(headers).next().is_some()
}

/// At most `limit` plain bytes: as many as `start` yields before it ends or proves corrupt.
pub(in crate::http) fn prefix<'a>(
    headers: &HeaderMap,
    start: &'a [u8],
    limit: usize,
) -> Option<Cow<'a, [u8]>> {
    if codings(headers).count() > MAX_CODINGS {
        return None;
    }
    let start = Cow::Borrowed(&start[..start.len().min(limit)]);
    codings(headers).rev().try_fold(start, |encoded, coding| {
        let mut plain = Vec::new();
        // An error is expected of a cut stream, and leaves what came before it in `plain`.
        let _ = decoder(coding, &encoded)?
            .take(limit as u64)
            .read_to_end(&mut plain);
        Some(Cow::Owned(plain))
    })
}

/// The plain bytes of a whole body. `None` if it cannot be decoded, or has more than `limit` of them.
pub(in crate::http) fn whole(headers: &HeaderMap, body: &[u8], limit: usize) -> Option<Vec<u8>> {
    if codings(headers).count() > MAX_CODINGS {
        return None;
    }
    codings(headers)
        .rev()
        .try_fold(body.to_vec(), |encoded, coding| {
            let mut plain = Vec::new();
            let mut reader = decoder(coding, &encoded)?.take(limit as u64 + 1);
            (reader.read_to_end(&mut plain).ok()? <= limit).then_some(plain)
        })
}

/// The codings in the order in which they were applied.
pub(in crate::http) fn codings(headers: &HeaderMap) -> impl DoubleEndedIterator<Item = &[u8]> {
    headers
        .get_all(CONTENT_ENCODING)
        .iter()
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case(b"identity"))
}

#[cfg(not(feature = "http"))]
fn decoder(_: &[u8], _: &[u8]) -> Option<std::io::Empty> {
    None
}
