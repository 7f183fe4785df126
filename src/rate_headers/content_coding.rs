//! Bounded decompression of response bodies, which may be truncated.

use std::borrow::Cow;
use std::io::{self, Read};

use flate2::read::{DeflateDecoder, GzDecoder, ZlibDecoder};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;
use ruzstd::decoding::StreamingDecoder;

use crate::http_syntax::values::{convert_to_lowercase, get_header_text};

/// The number of bytes that are inspected at the start of a body, before and after decoding.
/// Error messages are far shorter, and a client waits while these bytes are read.
pub const MAX_INSPECTED_BODY_BYTES: usize = 16 * 1024;
/// The maximum window that HTTP allows zstd, in bytes (RFC 9659).
const MAX_ZSTD_WINDOW_BYTES: u64 = 8 << 20;
/// The first byte of a brotli stream with a non-standard window of up to 1 GiB.
const BROTLI_LARGE_WINDOW_MARKER: u8 = 0x11;
/// The compression method in the low bits of the first byte of a zlib stream (RFC 1950).
const ZLIB_DEFLATE_METHOD: u8 = 8;

/// The `Content-Encoding` of a body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContentCoding {
    /// No coding.
    Identity,
    /// `gzip`.
    Gzip,
    /// `deflate`, with or without its zlib wrapper.
    Deflate,
    /// `br`.
    Brotli,
    /// `zstd`.
    Zstd,
}

impl ContentCoding {
    /// Returns the coding that `headers` declare. An unknown coding is treated as `Identity`.
    pub fn from_headers(headers: &HeaderMap) -> Self {
        let name = get_header_text(headers, CONTENT_ENCODING).unwrap_or_default();
        match &*convert_to_lowercase(name) {
            "gzip" | "x-gzip" => Self::Gzip,
            "deflate" => Self::Deflate,
            "br" => Self::Brotli,
            "zstd" => Self::Zstd,
            _ => Self::Identity,
        }
    }

    /// Returns up to [`MAX_INSPECTED_BODY_BYTES`] decoded bytes from the start of `encoded`.
    pub fn decode_start(self, encoded: &[u8]) -> Cow<'_, [u8]> {
        let encoded = &encoded[..encoded.len().min(MAX_INSPECTED_BODY_BYTES)];
        if self == Self::Identity || encoded.is_empty() {
            return Cow::Borrowed(encoded);
        }
        let mut decoded = Vec::new();
        let mut decoder = self.create_decoder(encoded).take(MAX_INSPECTED_BODY_BYTES as u64);
        // A truncated stream ends in an error, and the bytes before the error are still valid.
        decoder.read_to_end(&mut decoded).ok();
        Cow::Owned(decoded)
    }

    /// Returns a reader of the decoded bytes, which is empty if the window would be too large.
    pub fn create_decoder(self, encoded: &[u8]) -> Box<dyn Read + '_> {
        let first_byte = encoded.first().copied().unwrap_or_default();
        match self {
            Self::Identity => Box::new(encoded),
            Self::Gzip => Box::new(GzDecoder::new(encoded)),
            Self::Deflate if first_byte & 0x0f == ZLIB_DEFLATE_METHOD => {
                Box::new(ZlibDecoder::new(encoded))
            }
            // Some servers omit the zlib wrapper that HTTP requires (RFC 9110 section 8.4.1.2).
            Self::Deflate => Box::new(DeflateDecoder::new(encoded)),
            Self::Brotli if first_byte == BROTLI_LARGE_WINDOW_MARKER => Box::new(io::empty()),
            Self::Brotli => {
                Box::new(brotli_decompressor::Decompressor::new(encoded, MAX_INSPECTED_BODY_BYTES))
            }
            Self::Zstd => {
                match StreamingDecoder::new_with_max_window_size(encoded, MAX_ZSTD_WINDOW_BYTES) {
                    Ok(decoder) => Box::new(decoder),
                    Err(_) => Box::new(io::empty()),
                }
            }
        }
    }
}
