//! Keeps the key in a fallback's query from the caller, to whom the fallback may echo it.

use http::header::{CONTENT_LOCATION, LOCATION};
use http::{HeaderValue, Response};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::Body;
use super::body::Mask;
use crate::credential::{self, Secrecy};

/// A shorter value could be anybody's text, and is masked only after its name.
const SHORTEST_KEY: usize = 8;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

pub(super) fn has_secret(query: &str) -> bool {
    secrets(query).next().is_some()
}

/// Drops `query` from a redirect, and masks its secrets in any other header and in the body.
pub(super) fn hide(query: &str, response: &mut Response<Body>) {
    for (name, value) in response.headers_mut() {
        if (name == LOCATION || name == CONTENT_LOCATION)
            && let Some(link) = without_query(value.as_bytes(), query)
        {
            *value = HeaderValue::from_bytes(&link).expect("parts of a valid value");
        }
    }
    if has_secret(query) {
        let mask = Mask::new(secrets(query).flat_map(spellings));
        mask.headers(response.headers_mut());
        response.body_mut().mask(mask);
    }
}

fn secrets(query: &str) -> impl Iterator<Item = &str> {
    let pairs = query.split('&');
    let secret = pairs.filter(|pair| credential::query_pair(pair).1 != Secrecy::Ordinary);
    secret.filter_map(|pair| match pair.split_once('=') {
        Some((_, "")) => None,
        Some((_, value)) if value.len() >= SHORTEST_KEY => Some(value),
        _ => Some(pair),
    })
}

/// As it was sent, decoded, encoded afresh, inside another URL, and in JSON that escapes slashes.
fn spellings(secret: &str) -> [Vec<u8>; 5] {
    let encode = |text: &[u8]| percent_encode(text, ESCAPED).to_string().into_bytes();
    let decoded = Vec::from_iter(percent_decode_str(secret));
    let in_json = String::from_utf8_lossy(&decoded).replace('/', "\\/");
    [
        secret.into(),
        encode(&decoded),
        encode(secret.as_bytes()),
        in_json.into(),
        decoded,
    ]
}

/// `link` without the parameters that repeat one of `own`, or `None` if it has none.
fn without_query(link: &[u8], own: &str) -> Option<Vec<u8>> {
    let decode = |text: &[u8]| {
        let bytes = percent_encoding::percent_decode(text);
        Vec::from_iter(bytes.map(|byte| if byte == b' ' { b'+' } else { byte }))
    };
    let own = Vec::from_iter(own.split('&').map(|pair| decode(pair.as_bytes())));
    let is_echo = |pair: &[u8]| {
        let pair = decode(pair);
        // A parameter such as `next` may hold the whole URL.
        let mut nested = pair.split(|byte| b"?&".contains(byte));
        own.contains(&pair) || nested.any(|pair| own.contains(&decode(pair)))
    };
    let end = link.iter().position(|byte| *byte == b'#');
    let (link, fragment) = link.split_at(end.unwrap_or(link.len()));
    let start = link.iter().position(|byte| *byte == b'?')?;
    let mut pairs = Vec::from_iter(link[start + 1..].split(|byte| *byte == b'&'));
    let count = pairs.len();
    pairs.retain(|pair| !is_echo(pair));
    let head = &link[..start + usize::from(!pairs.is_empty())];
    (pairs.len() < count).then(|| [head, &pairs.join(&b'&')[..], fragment].concat())
}

#[cfg(test)]
mod tests {
    use http::header::LINK;
    use http_body::Frame;
    use http_body_util::StreamBody;

    use super::*;

    #[test]
    fn a_redirect_does_not_echo_a_fallbacks_query() {
        for (given, expected) in [
            ("http://other/a/?key=S%2F1&v=1", "http://other/a/"),
            ("/é?a=b&key=S/1&rev=12#c", "/é?a=b&rev=12#c"),
            ("/login?next=%2Fa%3Fkey%3DS%252F1&b", "/login?b"),
            ("/a?key=object", "/a?key=object"),
        ] {
            for name in [LOCATION, CONTENT_LOCATION] {
                let response = Response::builder().header(&name, given.as_bytes());
                let mut response = response.body(Body::empty()).unwrap();
                hide("key=S%2F1&v=1", &mut response);
                assert_eq!(
                    response.headers()[name].as_bytes(),
                    expected.as_bytes(),
                    "{given}"
                );
            }
        }
    }

    #[tokio::test]
    async fn a_key_is_masked_in_any_header_and_however_the_body_is_cut() {
        let text = r"v=2024-10-21 SECRET%2F1 SECRET/1 SECRET\/1 SECRET%252F1 SECRET";
        let masked = "v=2024-10-21 xxxxxxxxxx xxxxxxxx xxxxxxxxx xxxxxxxxxxxx SECRET";
        let in_pieces = |size| {
            let pieces = text.as_bytes().chunks(size);
            let frames = pieces.map(|piece| std::io::Result::Ok(Frame::data(piece)));
            Body::new(StreamBody::new(futures_util::stream::iter(frames)))
        };
        for body in (1..text.len()).map(in_pieces).chain([text.into()]) {
            let mut response = Response::builder().header(LINK, text).body(body).unwrap();
            hide("key=SECRET%2F1&v=2024-10-21", &mut response);
            assert_eq!(response.headers()[LINK], masked);
            assert_eq!(response.into_body().bytes(100).await.unwrap(), masked);
        }
    }
}
