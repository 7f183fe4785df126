//! The syntax of header values: a superset of structured fields, which few servers follow exactly.

use std::borrow::Cow;

use compact_str::CompactString;
use http::header::{AsHeaderName, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue};

/// Servers write a count of this size or more to mean "unlimited".
const UNLIMITED_COUNT: f64 = 1e15;
/// The maximum length of a label, in characters, which bounds the memory of each stored name.
const MAX_LABEL_CHARS: usize = 80;

/// Returns the first value of the header `name`, trimmed, if it is UTF-8.
pub fn get_header_text(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name).and_then(get_value_text)
}

/// Returns `value` without surrounding whitespace, if it is UTF-8.
pub fn get_value_text(value: &HeaderValue) -> Option<&str> {
    str::from_utf8(value.as_bytes()).ok().map(str::trim_ascii)
}

/// Returns the `Content-Type` without its parameters, in lower case. It is empty if there is none.
pub fn get_media_type(headers: &HeaderMap) -> Cow<'_, str> {
    let content_type = get_header_text(headers, CONTENT_TYPE).unwrap_or_default();
    convert_to_lowercase(content_type.split(';').next().unwrap_or_default().trim_ascii())
}

/// Returns `text` in ASCII lower case, and allocates only if that changes it.
pub fn convert_to_lowercase(text: &str) -> Cow<'_, str> {
    if text.bytes().any(|byte| byte.is_ascii_uppercase()) {
        text.to_ascii_lowercase().into()
    } else {
        text.into()
    }
}

/// Parses digits with an optional fraction. `f64::from_str` also accepts `NaN`, `-1` and `1e3`.
pub fn parse_decimal(text: &str) -> Option<f64> {
    // Most values are integers, which parse several times faster than floats.
    if let Ok(integer) = text.parse::<u64>() {
        return (!text.starts_with('+')).then_some(integer as f64);
    }
    text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.').then(|| text.parse().ok())?
}

/// Parses a count, rounded down.
pub fn parse_count(text: &str) -> Option<u64> {
    parse_decimal(text).filter(|&count| count < UNLIMITED_COUNT).map(|count| count as u64)
}

/// Returns whether `text` is a negative number.
pub fn is_negative(text: &str) -> bool {
    text.strip_prefix('-').and_then(parse_decimal).is_some()
}

/// Truncates untrusted `text` and makes it safe to print.
pub fn sanitize_label(text: &str) -> CompactString {
    if text.len() <= MAX_LABEL_CHARS && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return text.into();
    }
    escape_unprintable(text).take(MAX_LABEL_CHARS).collect()
}

/// Replaces each character of `text` that could control a terminal with `?`.
pub fn escape_unprintable(text: &str) -> impl Iterator<Item = char> {
    text.chars().map(|char| if char.is_ascii_graphic() || char == ' ' { char } else { '?' })
}

/// Splits `text` at each of `separators` that is outside double quotes, and trims the parts.
pub fn split_unquoted<const N: usize>(
    text: &str,
    separators: [char; N],
) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let mut is_escaped = false;
    let is_separator = move |char: char| {
        is_quoted ^= char == '"' && !is_escaped;
        is_escaped = is_quoted && char == '\\' && !is_escaped;
        !is_quoted && separators.contains(&char)
    };
    text.split(is_separator).map(str::trim_ascii)
}

/// Splits `key=value`, and removes the quotes around the value.
pub fn split_key_value(text: &str) -> Option<(&str, &str)> {
    if text.starts_with('"') {
        return None;
    }
    let (key, value) = text.split_once('=')?;
    Some((key.trim_ascii(), strip_quotes(value.trim_ascii())))
}

/// Removes the double quotes around `text`, if it has them.
pub fn strip_quotes(text: &str) -> &str {
    text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::test_support::create_seeded_config;

    #[test]
    fn only_plain_decimals_are_counts() {
        assert_eq!(["599.9", "0"].map(parse_count), [Some(599), Some(0)]);
        for text in ["", ".", "1.2.3", "-1", "+1", "NaN", "inf", "1e3", "1000000000000000"] {
            assert_eq!(parse_count(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(create_seeded_config())]

        #[test]
        fn quoted_members_are_never_split(
            members in prop::collection::vec(r#""([a-z,;= ]|\\"|\\\\){0,8}""#, 1..5),
        ) {
            let list = members.join(" , ");
            prop_assert_eq!(split_unquoted(&list, [',', ';']).collect::<Vec<_>>(), members);
        }

        #[test]
        fn a_label_is_short_and_printable(text in "(?s).{0,200}") {
            let label = sanitize_label(&text);
            prop_assert!(label.len() <= MAX_LABEL_CHARS && !label.contains(char::is_control));
        }
    }
}
