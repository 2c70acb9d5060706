//! A stored response: a line with the format, a line of JSON with the head, and then the body.

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use serde::{Deserialize, Serialize};

use crate::credential::{self, Secrecy};
use crate::http::Body;
use crate::http::error_body::decode::{codings, is_encoded, whole};
use crate::http::headers::{REPLAYED, SHOULD_RETRY, is_failure};
use crate::idempotency::{Ending, after_format};
use crate::outcome::BoxError;

const FORMAT: &str = "http/1";
/// The most bytes that a stored body is decompressed to.
const MAX_DECODED: usize = 64 << 20;

/// These belong to one connection or moment.
const NOT_STORED: [&str; 5] = [
    "connection",
    "keep-alive",
    "transfer-encoding",
    "upgrade",
    "date",
];

/// Names and values. Each character of a value is one byte, since values need not be UTF-8.
type Fields = Vec<(String, String)>;

#[derive(Serialize, Deserialize)]
struct Head {
    status: u16,
    headers: Fields,
    trailers: Option<Fields>,
}

impl Ending {
    /// The ending that gives `response` to repeats over HTTP.
    pub fn response(response: &Response<impl AsRef<[u8]>>) -> Self {
        encode(
            response.status(),
            response.headers(),
            response.body().as_ref(),
            None,
        )
    }
}

pub(super) fn encode(
    status: StatusCode,
    headers: &HeaderMap,
    body: &[u8],
    trailers: Option<&HeaderMap>,
) -> Ending {
    let head = Head {
        status: status.as_u16(),
        headers: fields(headers),
        trailers: trailers.map(fields),
    };
    let Ok(head) = serde_json::to_vec(&head) else {
        return Ending::NoResult;
    };
    Ending::Done([FORMAT.as_bytes(), &head, body].join(&b'\n'))
}

/// With the headers of the `repeat` that asks, the body is in a coding that it accepts.
pub(super) fn decode(
    stored: Bytes,
    repeat: Option<&HeaderMap>,
) -> Result<Response<Body>, BoxError> {
    let mut lines = after_format(&stored, FORMAT)?.splitn(2, |byte| *byte == b'\n');
    let head: Head = serde_json::from_slice(lines.next().unwrap_or_default())?;
    let mut data = stored.slice_ref(lines.next().ok_or("the stored response has no body")?);

    let mut headers = header_map(head.headers)?;
    if let Some(repeat) = repeat.filter(|_| is_encoded(&headers) && !data.is_empty())
        && !codings(&headers).all(|coding| accepts(repeat, coding))
    {
        match whole(&headers, &data, MAX_DECODED) {
            Some(plain) => {
                headers.remove(CONTENT_ENCODING);
                headers.try_insert(CONTENT_LENGTH, plain.len().into())?;
                data = plain.into();
            }
            // A request that names no codings rules none out (RFC 9110, 12.5.3).
            None if !repeat.contains_key(ACCEPT_ENCODING) => {}
            None => return Err("its content coding is not accepted, and cannot be undone".into()),
        }
    }
    let status = StatusCode::from_u16(head.status)?;
    headers.try_insert(&REPLAYED, HeaderValue::from_static("true"))?;
    if is_failure(status) {
        // Another try would only be given this again.
        headers.try_insert(&SHOULD_RETRY, HeaderValue::from_static("false"))?;
    }
    let mut response = Response::new(body(data, head.trailers.map(header_map).transpose()?));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response.extensions_mut().insert(super::Replayed);
    Ok(response)
}

fn accepts(request: &HeaderMap, coding: &[u8]) -> bool {
    let weight_of = |wanted: &[u8]| {
        let lists = request.get_all(ACCEPT_ENCODING).iter();
        let mut offers = lists.flat_map(|list| list.to_str().unwrap_or_default().split(','));
        offers.find_map(|offer| {
            let (name, weight) = offer.split_once(';').unwrap_or((offer, "q=1"));
            let weight = weight.split_once('=')?.1.trim().parse::<f32>().ok()?;
            name.trim()
                .as_bytes()
                .eq_ignore_ascii_case(wanted)
                .then_some(weight)
        })
    };
    weight_of(coding)
        .or_else(|| weight_of(b"*"))
        .is_some_and(|weight| weight > 0.0)
}

pub(super) fn body(data: Bytes, trailers: Option<HeaderMap>) -> Body {
    match trailers {
        Some(trailers) => {
            // A stream, because an exact length would make a server leave the trailers out.
            let frames = [
                http_body::Frame::data(data),
                http_body::Frame::trailers(trailers),
            ];
            let frames = futures_util::stream::iter(frames.map(Ok::<_, BoxError>));
            Body::new(http_body_util::StreamBody::new(frames))
        }
        None => data.into(),
    }
}

fn fields(headers: &HeaderMap) -> Fields {
    let kept = headers
        .iter()
        .filter(|(name, _)| !NOT_STORED.contains(&name.as_str()))
        .filter(|(name, value)| credential::header_field(name, value) != Secrecy::Credential);
    kept.map(|(name, value)| {
        (
            name.to_string(),
            value.as_bytes().iter().copied().map(char::from).collect(),
        )
    })
    .collect()
}

fn header_map(fields: Fields) -> Result<HeaderMap, BoxError> {
    let mut headers = HeaderMap::new();
    for (name, value) in fields {
        let value = value
            .chars()
            .map(u8::try_from)
            .collect::<Result<Vec<_>, _>>()?;
        headers.try_append(HeaderName::try_from(name)?, HeaderValue::try_from(value)?)?;
    }
    Ok(headers)
}
