//! A request's headers, kept for another attempt.
//!
//! Every call keeps them and few need them. Cloning a `HeaderMap` takes two allocations, and one more
//! for each value that has not been cloned before. Packing takes a copy of their bytes.

use bytes::{Buf, Bytes};
use http::{HeaderMap, HeaderName, HeaderValue};

/// The most room that stays with a set that is cleared.
const SPARE_BYTES: usize = 2048;

/// For each header: the lengths of its name and value, whether the value is sensitive, and both texts.
#[derive(Default)]
pub(super) struct PackedHeaders(Vec<u8>);

impl PackedHeaders {
    pub(super) fn pack(&mut self, headers: &HeaderMap) {
        for (name, value) in headers {
            let name = name.as_str().as_bytes();
            // `http` refuses a name that is longer.
            self.0.extend((name.len() as u16).to_le_bytes());
            self.0.extend((value.len() as u64).to_le_bytes());
            self.0.push(value.is_sensitive().into());
            self.0.extend_from_slice(name);
            self.0.extend_from_slice(value.as_bytes());
        }
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
        self.0.shrink_to(SPARE_BYTES);
    }

    /// `None` if a header was made without the checks of `http`, and does not pass them.
    pub(super) fn unpack(&self) -> Option<HeaderMap> {
        let (mut packed, mut headers) = (Bytes::copy_from_slice(&self.0), HeaderMap::new());
        while packed.has_remaining() {
            let (name, value) = (packed.get_u16_le(), packed.get_u64_le());
            let is_sensitive = packed.get_u8() == 1;
            let name = HeaderName::from_lowercase(&packed.split_to(name.into())).ok()?;
            let mut value = HeaderValue::from_maybe_shared(packed.split_to(value as usize)).ok()?;
            value.set_sensitive(is_sensitive);
            headers.try_append(name, value).ok()?;
        }
        Some(headers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_come_back_in_order_with_their_repeats_and_their_secrecy() {
        let longest = "n".repeat(u16::MAX.into());
        let long = vec![b'v'; 70_000];
        let all: [(&str, &[u8], bool); 6] = [
            ("x-tag", b"first", false),
            ("authorization", b"Bearer secret", true),
            ("x-tag", b"", true),
            ("x-latin", b"caf\xe9\tau lait", false),
            ("x-!#$%&'*+.^_`|~", b"every sign", false),
            (&longest, &long, false),
        ];
        let listed = |headers: &HeaderMap| -> Vec<_> {
            let owned = |(name, value): (&HeaderName, &HeaderValue)| {
                (name.clone(), value.clone(), value.is_sensitive())
            };
            headers.iter().map(owned).collect()
        };
        let (mut headers, mut packed) = (HeaderMap::new(), PackedHeaders::default());
        assert_eq!(packed.unpack(), Some(HeaderMap::new()));
        for (name, value, is_sensitive) in all {
            let mut value = HeaderValue::from_bytes(value).unwrap();
            value.set_sensitive(is_sensitive);
            headers.append(HeaderName::from_lowercase(name.as_bytes()).unwrap(), value);
            packed.clear();
            packed.pack(&headers);
            let unpacked = packed.unpack().unwrap();
            assert_eq!(listed(&unpacked), listed(&headers));
        }
    }
}
