//! Which bytes of which version a response holds, and how to ask for the rest of them.

use http::header::{
    ACCEPT_RANGES, AUTHORIZATION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, ETAG, IF_RANGE,
    RANGE,
};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode};
use http_body::Body as _;

use crate::http::Body;
use crate::http::address::Fallback;
use crate::http::headers::text;
use crate::outcome::Report;

/// A run of bytes of one version of an object. Two are equal only if their bytes are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Content {
    etag: HeaderValue,
    /// It is another service, whose tags may happen to be the same.
    fallback: Option<Fallback>,
    /// Some servers give every coding of an object the same tag.
    codings: Vec<HeaderValue>,
    /// It came under 206.
    is_part: bool,
    start: u64,
    /// One past the last byte.
    end: u64,
    /// Of the whole object, if the server knows it.
    total: Option<u64>,
}

impl Content {
    /// `None` unless the head proves what the body holds.
    pub(super) fn of(response: &Response<Body>) -> Option<Self> {
        let headers = response.headers();
        let etag = only(headers, ETAG).filter(|tag| is_strong(tag.as_bytes()))?;
        // A client that decompresses removes the length. Its bytes are not those that a range counts.
        let length = number(only(headers, CONTENT_LENGTH)?.to_str().ok()?)?;
        let is_as_sent = match response.body().size_hint().exact() {
            Some(exact) => exact == length,
            None => !headers.contains_key(CONTENT_ENCODING),
        };
        let (is_part, (start, end, total)) = match response.status() {
            StatusCode::OK => (false, (0, length, Some(length))),
            StatusCode::PARTIAL_CONTENT => (true, range(only(headers, CONTENT_RANGE)?)?),
            _ => return None,
        };
        let has_failed = response.extensions().get().and_then(Report::stop).is_some();
        let has_no_ranges =
            text(headers, ACCEPT_RANGES).is_some_and(|unit| unit.eq_ignore_ascii_case("none"));
        (is_as_sent && end - start == length && !has_failed && !has_no_ranges).then(|| Self {
            etag: etag.clone(),
            fallback: response.extensions().get().cloned(),
            codings: headers.get_all(CONTENT_ENCODING).iter().cloned().collect(),
            is_part,
            start,
            end,
            total,
        })
    }

    pub(super) fn len(&self) -> u64 {
        self.end - self.start
    }

    /// Makes `request` ask for what follows the first `delivered` bytes, and says what the answer
    /// must be. A request whose range cannot be changed asks for all of its part again.
    pub(super) fn ask_for_rest<B>(&self, request: &mut Request<B>, delivered: u64) -> Option<Self> {
        // S3's `partNumber` chooses a part with no `Range`, and refuses to have both.
        let is_chosen_otherwise = self.is_part && !request.headers().contains_key(RANGE);
        if is_chosen_otherwise || signs_range(request) {
            return self.is_part.then(|| self.clone());
        }
        let start = self.start + delivered;
        let range = HeaderValue::try_from(format!("bytes={start}-{}", self.end - 1)).ok()?;
        let headers = request.headers_mut();
        headers.try_insert(RANGE, range).ok()?;
        headers.try_insert(IF_RANGE, self.etag.clone()).ok()?;
        Some(Self {
            is_part: true,
            start,
            ..self.clone()
        })
    }
}

/// A header that is given twice proves nothing.
fn only(headers: &HeaderMap, name: HeaderName) -> Option<&HeaderValue> {
    let mut values = headers.get_all(name).into_iter();
    values.next().filter(|_| values.next().is_none())
}

fn is_strong(etag: &[u8]) -> bool {
    matches!(etag.trim_ascii(), [b'"', tag @ .., b'"'] if !tag.is_empty() && !tag.contains(&b'"'))
}

fn number(text: &str) -> Option<u64> {
    let text = text.trim();
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

/// The start, the end and the total of `bytes 10-19/100`, or of `bytes 10-19/*`.
fn range(value: &HeaderValue) -> Option<(u64, u64, Option<u64>)> {
    let (unit, range) = value.to_str().ok()?.trim().split_once(' ')?;
    let (range, total) = range.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let (start, end) = (number(first)?, number(last)?.checked_add(1)?);
    let total = match total {
        "*" => None,
        total => Some(number(total)?),
    };
    let fits = start < end && total.is_none_or(|total| end <= total);
    (unit.eq_ignore_ascii_case("bytes") && fits).then_some((start, end, total))
}

/// Whether a signature (SigV4, in a header or the query, or RFC 9421) covers `Range` or `If-Range`.
fn signs_range<B>(request: &Request<B>) -> bool {
    let headers = request.headers();
    let holders = [text(headers, AUTHORIZATION), request.uri().query()];
    let lists = holders.into_iter().flatten().filter_map(|holder| {
        let (_, list) = holder.split_once("SignedHeaders=")?;
        list.split([',', '&']).next()
    });
    lists
        .chain(text(headers, "signature-input"))
        .any(|list| list.contains(RANGE.as_str()))
}
