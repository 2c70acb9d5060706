//! What the XML API of S3 and GCS adds to the rules of HTTP.

use std::io;

use http::header::{CONTENT_TYPE, ETAG};
use http::{Method, Request, Response};
use tower_ballast::http::Body;
use tower_ballast::{BoxError, Repeat};

/// A page of a listing has 1,000 keys of at most 1 KiB.
const MAX_METADATA_BYTES: usize = 32 << 20;

pub(super) fn has_parameter<B>(request: &Request<B>, name: &str) -> bool {
    let pairs = request.uri().query().unwrap_or_default().split('&');
    pairs
        .map(|pair| pair.split_once('=').map_or(pair, |(key, _)| key))
        .any(|key| key == name)
}

/// Where the method alone gives the wrong answer.
pub(super) fn repeat<B>(request: &Request<B>) -> Option<Repeat> {
    // Starting an upload twice only leaves an empty one behind.
    let safe_posts = ["uploads", "uploadId", "delete", "select"];
    if request.headers().contains_key("x-amz-write-offset-bytes") {
        Some(Repeat::Never)
    } else if request.method() == Method::POST {
        safe_posts
            .iter()
            .any(|name| has_parameter(request, name))
            .then_some(Repeat::Safe)
    } else {
        None
    }
}

/// What a successful reply to a request holds.
#[derive(Clone, Copy)]
pub(super) enum Reply {
    Metadata,
    /// An object, or a listing or setting, which has no `ETag`.
    ObjectOrMetadata,
    Stream,
}

impl Reply {
    pub(super) fn to<B>(request: &Request<B>) -> Self {
        match *request.method() {
            Method::GET => Self::ObjectOrMetadata,
            _ if has_parameter(request, "select") => Self::Stream,
            _ => Self::Metadata,
        }
    }

    /// Reads metadata to its end, and fails as a broken connection would if some is missing.
    pub(super) async fn complete(
        self,
        response: Response<Body>,
    ) -> Result<Response<Body>, BoxError> {
        let headers = response.headers();
        let is_xml = headers.get(CONTENT_TYPE).is_some_and(|kind| {
            kind.as_bytes().starts_with(b"application/xml")
                || kind.as_bytes().starts_with(b"text/xml")
        });
        let is_metadata = match self {
            Self::Metadata => true,
            Self::ObjectOrMetadata => is_xml && !headers.contains_key(ETAG),
            Self::Stream => false,
        };
        if !is_metadata || !response.status().is_success() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let bytes = body.bytes(MAX_METADATA_BYTES).await?;
        if is_partial_xml(&bytes) {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the XML reply is incomplete",
            )
            .into());
        }
        Ok(Response::from_parts(head, bytes.into()))
    }
}

/// Whether this starts an XML document, and does not close its root.
fn is_partial_xml(body: &[u8]) -> bool {
    let body = body.trim_ascii();
    if !body.starts_with(b"<") {
        return false;
    }
    let mut tags = body.split(|&byte| byte == b'<').skip(1);
    let Some(root) = tags.find(|tag| !tag.starts_with(b"?") && !tag.starts_with(b"!")) else {
        return true;
    };
    let name = root
        .split(|byte| b" \t\r\n/>".contains(byte))
        .next()
        .unwrap_or_default();
    match tags.last() {
        Some(last) => last != [b"/", name, b">"].concat(),
        None => !root.ends_with(b"/>"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cut_of_an_xml_reply_is_noticed() {
        let reply = br#"<?xml version="1.0"?> <List xmlns="a/b"><Key>a</Key><Empty/></List>"#;
        for end in 1..reply.len() {
            assert!(is_partial_xml(&reply[..end]), "{end}");
        }
        for whole in [
            &reply[..],
            b"",
            b"<Location xmlns=\"a\"/>\n",
            b"{\"token\":\"<\"}",
        ] {
            assert!(!is_partial_xml(whole));
        }
    }

    #[test]
    fn only_the_known_posts_are_safe() {
        let post = |uri| repeat(&Request::post(uri).body(()).unwrap());
        assert_eq!(post("/b/k?x-id=Complete&uploadId=7"), Some(Repeat::Safe));
        assert_eq!(post("/b/k?uploads"), Some(Repeat::Safe));
        assert_eq!(post("/b/uploads?restore=delete"), None);
    }
}
