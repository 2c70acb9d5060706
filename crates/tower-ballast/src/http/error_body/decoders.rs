//! The content codings that can be read.

use std::io::Read;

use brotli_decompressor::{BrotliDecoderParameter, Decompressor};
use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use ruzstd::decoding::StreamingDecoder;

/// The most that HTTP allows (RFC 9659). It bounds the decoder's memory.
const ZSTD_WINDOW: u64 = 8 << 20;
const BROTLI_BUFFER: usize = 4096;

pub(super) fn decoder<'a>(coding: &[u8], encoded: &'a [u8]) -> Option<Box<dyn Read + 'a>> {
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
