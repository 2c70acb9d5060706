//! Overwrites secrets in a body as it is read. Its length stays the same.

use std::pin::Pin;
use std::task::{self, Poll, ready};

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderValue};
use http_body::{Frame, SizeHint};

use super::{Body, BoxedBody, Polled, Rest, longer_by};
use crate::outcome::Error;

pub(in crate::http) struct Mask(Vec<Vec<u8>>);

impl Mask {
    /// None of `secrets` is empty.
    pub(in crate::http) fn new(secrets: impl Iterator<Item = Vec<u8>>) -> Self {
        let mut secrets = Vec::from_iter(secrets);
        secrets.sort();
        secrets.dedup();
        Self(secrets)
    }

    pub(in crate::http) fn headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut text = value.as_bytes().to_vec();
            self.apply(&mut text);
            if text != value.as_bytes() {
                *value = HeaderValue::from_bytes(&text).expect("only letters were put in");
            }
        }
    }

    /// Gives the length of the part that is settled. The rest may be the start of a secret.
    fn apply(&self, text: &mut [u8]) -> usize {
        let mut settled = text.len();
        for at in 0..text.len() {
            for secret in &self.0 {
                let rest = &mut text[at..];
                if rest[0] != secret[0] {
                    continue;
                }
                if rest.starts_with(secret) {
                    rest[..secret.len()].fill(b'x');
                } else if secret.starts_with(rest) {
                    settled = settled.min(at);
                }
            }
        }
        settled
    }
}

impl Body {
    pub(in crate::http) fn mask(&mut self, mask: Mask) {
        self.rest = match self.in_memory() {
            Some(bytes) => {
                let mut text = bytes.to_vec();
                mask.apply(&mut text);
                Body::from(text).rest
            }
            None => {
                let masked = Masked {
                    // The time limits stay outside, where the layers look for them.
                    inner: Body::of(std::mem::take(&mut self.rest)),
                    mask,
                    held: BytesMut::new(),
                    trailers: None,
                };
                Rest::Boxed(BoxedBody::new(masked))
            }
        };
    }
}

struct Masked {
    inner: Body,
    mask: Mask,
    held: BytesMut,
    /// They wait until what is held has been given.
    trailers: Option<HeaderMap>,
}

impl http_body::Body for Masked {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Polled {
        let this = self.get_mut();
        while this.trailers.is_none()
            && let Some(frame) = ready!(Pin::new(&mut this.inner).poll_frame(cx)).transpose()?
        {
            match frame.into_data() {
                Ok(data) => {
                    this.held.extend_from_slice(&data);
                    let settled = this.mask.apply(&mut this.held);
                    if settled > 0 {
                        let data = this.held.split_to(settled).freeze();
                        return Poll::Ready(Some(Ok(Frame::data(data))));
                    }
                }
                Err(frame) => this.trailers = frame.into_trailers().ok(),
            }
        }
        if !this.held.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(this.held.split().freeze()))));
        }
        Poll::Ready(this.trailers.take().map(|mut trailers| {
            this.mask.headers(&mut trailers);
            Ok(Frame::trailers(trailers))
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && self.trailers.is_none() && self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        match self.trailers {
            Some(_) => SizeHint::new(),
            None => longer_by(self.held.len(), &self.inner.size_hint()),
        }
    }
}
