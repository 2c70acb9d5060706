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

/// A run of bytes of one version of an object.
#[derive(Clone, Debug)]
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
    /// What a first response holds. `None` unless its head proves that, and allows ranges.
    pub(super) fn of(response: &Response<Body>) -> Option<Self> {
        let headers = response.headers();
        // A client that decompresses removes the length. Its bytes are not those that a range counts.
        let is_as_sent = headers.contains_key(CONTENT_LENGTH)
            && (response.body().size_hint().exact().is_some()
                || !headers.contains_key(CONTENT_ENCODING));
        let has_no_ranges =
            text(headers, ACCEPT_RANGES).is_some_and(|unit| unit.eq_ignore_ascii_case("none"));
        Self::stated(response, None).filter(|_| is_as_sent && !has_no_ranges)
    }

    /// What a head says. A 200 that gives no length is taken to have `total` bytes.
    fn stated(response: &Response<Body>, total: Option<u64>) -> Option<Self> {
        let headers = response.headers();
        let etag = only(headers, ETAG).filter(|tag| is_strong(tag.as_bytes()))?;
        let length = match headers.contains_key(CONTENT_LENGTH) {
            true => Some(number(only(headers, CONTENT_LENGTH)?.to_str().ok()?)?),
            false => None,
        };
        let (is_part, (start, end, total)) = match response.status() {
            StatusCode::OK => (false, (0, length.or(total)?, length.or(total))),
            StatusCode::PARTIAL_CONTENT => (true, range(only(headers, CONTENT_RANGE)?)?),
            _ => return None,
        };
        let lengths = [length, response.body().size_hint().exact()];
        let lengths_agree = lengths
            .into_iter()
            .flatten()
            .all(|length| length == end - start);
        let has_failed = response.extensions().get().and_then(Report::stop).is_some();
        (lengths_agree && !has_failed).then(|| Self {
            etag: etag.clone(),
            fallback: response.extensions().get().cloned(),
            codings: headers.get_all(CONTENT_ENCODING).iter().cloned().collect(),
            is_part,
            start,
            end,
            total,
        })
    }

    /// Where the reply to a resume joins the first `delivered` bytes. `None` unless it is of this
    /// very version, and holds the next byte. It may start earlier than asked, and end anywhere.
    pub(super) fn join(&self, response: &Response<Body>, delivered: u64) -> Option<Piece> {
        let (piece, next) = (Self::stated(response, self.total)?, self.start + delivered);
        let same_total = self
            .total
            .zip(piece.total)
            .map(|(ours, theirs)| ours == theirs);
        // A 206 need not repeat the coding (RFC 9110, 15.3.7). Another coding has another length.
        let omits_coding = piece.is_part && piece.codings.is_empty() && same_total == Some(true);
        let is_same = (&piece.etag, &piece.fallback) == (&self.etag, &self.fallback)
            && same_total != Some(false)
            && (piece.codings == self.codings || omits_coding);
        (is_same && (piece.start..piece.end).contains(&next)).then(|| Piece {
            overlap: next - piece.start,
            left: piece.len(),
        })
    }

    pub(super) fn len(&self) -> u64 {
        self.end - self.start
    }

    /// Makes `request` ask for what follows the first `delivered` bytes. A request whose range cannot
    /// be changed asks for all of its part again.
    pub(super) fn ask_for_rest<B>(&self, request: &mut Request<B>, delivered: u64) -> Option<()> {
        // S3's `partNumber` chooses a part with no `Range`, and refuses to have both.
        let is_chosen_otherwise = self.is_part && !request.headers().contains_key(RANGE);
        if is_chosen_otherwise || signs_range(request) {
            return self.is_part.then_some(());
        }
        let start = self.start + delivered;
        let range = HeaderValue::try_from(format!("bytes={start}-{}", self.end - 1)).ok()?;
        let headers = request.headers_mut();
        headers.try_insert(RANGE, range).ok()?;
        headers
            .try_insert(IF_RANGE, self.etag.clone())
            .ok()
            .map(drop)
    }
}

/// What is still to come of one response's body.
pub(super) struct Piece {
    /// How much it starts with that the reader already has.
    pub(super) overlap: u64,
    pub(super) left: u64,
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
