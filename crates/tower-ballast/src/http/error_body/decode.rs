//! Undoes `Content-Encoding` on a copy of the start of a body.

use std::borrow::Cow;
use std::io::Read;

use brotli_decompressor::{BrotliDecoderParameter, Decompressor};
use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;
use ruzstd::decoding::StreamingDecoder;

/// Servers apply one coding, and a careless proxy a second.
const MAX_CODINGS: usize = 2;
/// The most that HTTP allows (RFC 9659). It bounds the decoder's memory.
const ZSTD_WINDOW: u64 = 8 << 20;
const BROTLI_BUFFER: usize = 4096;

pub(super) fn is_encoded(headers: &HeaderMap) -> bool {
    codings(headers).next().is_some()
}

/// At most `limit` plain bytes: as many as `start` yields before it ends or proves corrupt.
pub(super) fn prefix<'a>(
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

/// The codings in the order in which they were applied.
fn codings(headers: &HeaderMap) -> impl DoubleEndedIterator<Item = &[u8]> {
    headers
        .get_all(CONTENT_ENCODING)
        .iter()
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case(b"identity"))
}

fn decoder<'a>(coding: &[u8], encoded: &'a [u8]) -> Option<Box<dyn Read + 'a>> {
    Some(match &coding.to_ascii_lowercase()[..] {
        b"gzip" | b"x-gzip" => Box::new(MultiGzDecoder::new(encoded)),
        b"deflate" if has_zlib_header(encoded) => Box::new(ZlibDecoder::new(encoded)),
        // Some servers leave the zlib wrapper out.
        b"deflate" => Box::new(DeflateDecoder::new(encoded)),
        b"br" => {
            let mut decoder = Decompressor::new(encoded, BROTLI_BUFFER);
            // This extension, which is not part of HTTP, would let a reply ask for a gigabyte.
            decoder.set_parameter(BrotliDecoderParameter::BROTLI_DECODER_PARAM_LARGE_WINDOW, 0);
            Box::new(decoder)
        }
        b"zstd" => Box::new(StreamingDecoder::new_with_max_window_size(encoded, ZSTD_WINDOW).ok()?),
        _ => return None,
    })
}

fn has_zlib_header(encoded: &[u8]) -> bool {
    matches!(*encoded, [method, flags, ..]
        if method & 0x0f == 8 && u16::from_be_bytes([method, flags]).is_multiple_of(31))
}
