//! Parses a response as `curl -i` prints it, including after it is saved or pasted.

use anstream::adapter::strip_str;
use bytes::Bytes;
use encoding_rs::Encoding;
use http::header::CONTENT_ENCODING;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

/// Why a text is not a response.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TranscriptError {
    /// The text has no status line.
    #[error("found no line like `HTTP/1.1 200 OK`; give the output of `curl -i`")]
    NoStatus,
    /// The line with this number is among the headers, but is not a header.
    #[error("line {0} is not a plain `Name: value` header; a blank line must come before the body")]
    NotAHeader(usize),
    /// The number of headers exceeds the capacity of a header map.
    #[error("there are too many headers for one response")]
    TooManyHeaders,
}

/// Parses the last response in `text`, after any redirect, `100 Continue` or proxy response.
pub fn parse_transcript(text: &[u8]) -> Result<Response<Bytes>, TranscriptError> {
    let decoded = Encoding::for_bom(text).map(|(encoding, _)| encoding.decode(text).0);
    let mut lines = Lines { rest: decoded.as_deref().map_or(text, str::as_bytes), line_number: 0 };

    // A prompt or curl's progress meter may come first.
    let mut status = lines.find_map(parse_status_line).ok_or(TranscriptError::NoStatus)?;
    let mut headers = parse_header_lines(&mut lines)?;
    while let Some(next) = lines.parse_next_nonblank(parse_status_line) {
        (status, headers) = (next, parse_header_lines(&mut lines)?);
    }

    // `curl --compressed` decodes the body and keeps the header.
    if str::from_utf8(lines.rest).is_ok() {
        headers.remove(CONTENT_ENCODING);
    }
    let mut response = Response::new(Bytes::copy_from_slice(lines.rest));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    Ok(response)
}

fn parse_header_lines(lines: &mut Lines) -> Result<HeaderMap, TranscriptError> {
    let mut headers = HeaderMap::new();
    // Pasting can turn each CRLF into two line endings, so that a blank line does not end the headers.
    let is_double_spaced = lines.clone().next() == Some(b"");
    loop {
        let header = if is_double_spaced {
            lines.parse_next_nonblank(parse_header_line)
        } else {
            let line = lines.next().filter(|line| !line.is_empty());
            line.map(|line| {
                parse_header_line(line).ok_or(TranscriptError::NotAHeader(lines.line_number))
            })
            .transpose()?
        };
        let Some((name, value)) = header else { break };
        headers.try_append(name, value).map_err(|_| TranscriptError::TooManyHeaders)?;
    }
    if is_double_spaced {
        lines.next();
    }
    Ok(headers)
}

fn parse_status_line(line: &[u8]) -> Option<StatusCode> {
    let line = decode_line(line).to_ascii_uppercase();
    let mut words = line.split_whitespace();
    words.next().filter(|version| version.starts_with("HTTP/"))?;
    words.next()?.parse().ok()
}

fn parse_header_line(line: &[u8]) -> Option<(HeaderName, HeaderValue)> {
    parse_header(&decode_line(line))
}

/// Parses `Name: value`.
pub fn parse_header(line: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':')?;
    Some((name.trim().parse().ok()?, HeaderValue::from_bytes(value.trim().as_bytes()).ok()?))
}

/// Decodes `line`, without the styles of a terminal and the no-break spaces of a web page.
fn decode_line(line: &[u8]) -> String {
    strip_str(&String::from_utf8_lossy(line)).to_string().replace('\u{a0}', " ")
}

/// An iterator over trimmed lines that end in CR, LF or CRLF.
#[derive(Clone)]
struct Lines<'a> {
    rest: &'a [u8],
    /// The number of the line that was last returned, counted from 1.
    line_number: usize,
}

impl Lines<'_> {
    /// Consumes the next line that is not blank, if `parse` accepts it.
    fn parse_next_nonblank<T>(&mut self, parse: fn(&[u8]) -> Option<T>) -> Option<T> {
        let mut lookahead = self.clone();
        let parsed = parse(lookahead.find(|line| !line.is_empty())?)?;
        *self = lookahead;
        Some(parsed)
    }
}

impl<'a> Iterator for Lines<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        self.rest.first()?;
        let end = memchr::memchr2(b'\r', b'\n', self.rest).unwrap_or(self.rest.len());
        let (line, rest) = self.rest.split_at(end);
        self.rest = rest.strip_prefix(b"\r\n").or(rest.get(1..)).unwrap_or_default();
        self.line_number += 1;
        Some(line.trim_ascii())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRANSCRIPT: &str = "HTTP/1.1 403 Forbidden\nRetry-After: 5\nX-A: b\n\nerror: slow down";

    #[test]
    fn encoding_and_line_endings_do_not_change_the_result() {
        let utf16 =
            format!("\u{feff}{TRANSCRIPT}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let interim_responses = "HTTP/1.1 200 Connection established\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n\
                       HTTP/2 302 \r\nretry-after: 9\r\n\r\n";
        let texts = [
            TRANSCRIPT.to_owned(),
            format!("\u{feff}{TRANSCRIPT}"),
            format!("\n$ curl -i https://api.example\n{TRANSCRIPT}"),
            format!("{interim_responses}{TRANSCRIPT}"),
            TRANSCRIPT.replace("HTTP/1.1 403 Forbidden", "HTTP/2 403 "),
            TRANSCRIPT.replace('\n', "\r\n"),
            TRANSCRIPT.replace('\n', "\r"),
            TRANSCRIPT.replace("\nX", " \n  X"),
            TRANSCRIPT.replacen(' ', "\u{a0}", 4),
            TRANSCRIPT.replace("Retry-After", "\x1b[1mRetry-After\x1b[0m"),
            TRANSCRIPT.to_lowercase(),
        ];
        for text in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            let response = parse_transcript(&text).unwrap();
            assert_eq!((response.status().as_u16(), response.headers().len()), (403, 2));
            assert_eq!(response.headers()["retry-after"], "5");
            assert_eq!(response.body(), "error: slow down");
        }
    }

    #[test]
    fn doubled_line_endings_lose_no_header() {
        let response = parse_transcript(b"HTTP/2 429\r\r\na: 1\r\r\nb: 2\r\r\n\r\r\n{}").unwrap();
        assert_eq!((response.headers().len(), response.body().trim_ascii()), (2, &b"{}"[..]));
    }

    #[test]
    fn text_that_is_not_a_response_is_an_error() {
        let parse_error = |text: &str| parse_transcript(text.as_bytes()).unwrap_err();
        assert_eq!(parse_error(r#"{"message":"only a body"}"#), TranscriptError::NoStatus);
        assert_eq!(parse_error("HTTP/2 200\na: 1\nstray\nb: 2"), TranscriptError::NotAHeader(3));
    }
}
