//! A stored response: a line with the format, a line of JSON with the head, and then the body.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use serde::{Deserialize, Serialize};

use crate::credential::{self, Secrecy};
use crate::http::Body;
use crate::http::headers::{REPLAYED, SHOULD_RETRY, is_failure};
use crate::idempotency::{Ending, after_format};
use crate::outcome::BoxError;

const FORMAT: &str = "http/1";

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

pub(super) fn decode(stored: Bytes) -> Result<Response<Body>, BoxError> {
    let mut lines = after_format(&stored, FORMAT)?.splitn(2, |byte| *byte == b'\n');
    let head: Head = serde_json::from_slice(lines.next().unwrap_or_default())?;
    let data = stored.slice_ref(lines.next().ok_or("the stored response has no body")?);

    let mut headers = header_map(head.headers)?;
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
