//! A request's headers, kept for another attempt.
//!
//! Every call keeps them and few need them. Cloning a `HeaderMap` takes two allocations, and one more
//! for each value that has not been cloned before. Packing takes a copy of their bytes.

use bytes::{Buf, BufMut, Bytes};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::slab;

/// The lengths of the name and of the value, and whether the value is sensitive.
const PREFIX: usize = size_of::<u16>() + size_of::<u64>() + size_of::<u8>();

pub(super) struct PackedHeaders(Bytes);

impl PackedHeaders {
    pub(super) fn new(headers: &HeaderMap) -> Self {
        let sizes = headers
            .iter()
            .map(|(name, value)| PREFIX + name.as_str().len() + value.len());
        Self(slab::cut(sizes.sum(), |packed| {
            for (name, value) in headers {
                let name = name.as_str().as_bytes();
                // `http` refuses a name that is longer.
                packed.put_u16_le(name.len() as u16);
                packed.put_u64_le(value.len() as u64);
                packed.put_u8(value.is_sensitive().into());
                packed.extend_from_slice(name);
                packed.extend_from_slice(value.as_bytes());
            }
        }))
    }

    /// `None` if a header was made without the checks of `http`, and does not pass them.
    pub(super) fn unpack(&self) -> Option<HeaderMap> {
        let (mut packed, mut headers) = (self.0.clone(), HeaderMap::new());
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
        let mut headers = HeaderMap::new();
        assert_eq!(
            PackedHeaders::new(&headers).unpack(),
            Some(HeaderMap::new())
        );
        for (name, value, is_sensitive) in all {
            let mut value = HeaderValue::from_bytes(value).unwrap();
            value.set_sensitive(is_sensitive);
            headers.append(HeaderName::from_lowercase(name.as_bytes()).unwrap(), value);
            let unpacked = PackedHeaders::new(&headers).unpack().unwrap();
            assert_eq!(listed(&unpacked), listed(&headers));
        }
    }
}
