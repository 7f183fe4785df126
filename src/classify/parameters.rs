//! Paths and query parameters, and the comparison of names that APIs spell in different styles.

use std::borrow::Cow;

use http::request::Parts;
use percent_encoding::percent_decode_str;

/// Returns the last segment of `path`, or the custom method that follows a colon in it.
pub fn get_path_action(path: &str) -> &str {
    path.trim_end_matches('/').rsplit(['/', ':']).next().unwrap_or_default()
}

/// Returns the name and value of each query parameter, still percent-encoded.
pub fn list_query_parameters(head: &Parts) -> impl Iterator<Item = (&str, &str)> {
    head.uri.query().into_iter().flat_map(split_form)
}

/// Returns the name and value of each field of a URL-encoded `form`, still percent-encoded.
pub fn split_form(form: &str) -> impl Iterator<Item = (&str, &str)> {
    form.split('&').filter_map(|field| field.split_once('='))
}

/// Decodes the percent escapes in `text`.
pub fn decode_percent(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

/// Returns whether `name` ends with one of the lower-case `suffixes`, ignoring case, `-` and `_`.
pub fn has_any_suffix(name: &str, suffixes: &[&str]) -> bool {
    let letters = name.bytes().rev().filter(|byte| !matches!(byte, b'-' | b'_'));
    suffixes.iter().any(|suffix| {
        let mut letters = letters.clone().map(|letter| letter.to_ascii_lowercase());
        suffix.bytes().rev().all(|expected| letters.next() == Some(expected))
    })
}

/// Returns whether `name` is one of `names`, ignoring case.
pub fn is_any_of(name: &str, names: &[&str]) -> bool {
    names.iter().any(|candidate| candidate.eq_ignore_ascii_case(name))
}
