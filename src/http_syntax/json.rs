//! A scanner for the fields of a JSON document that may be truncated, which a parser would reject.

use memchr::memchr;

/// The number of bytes of a string that are tested together for its end.
const BLOCK_BYTES: usize = 64;

/// One value in a JSON document.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JsonField<'a> {
    /// The number of objects and arrays that contain the value: 1 for a top-level field.
    pub depth: usize,
    /// The most recent key, so the items of an array have the array's key. Escapes are not decoded.
    pub key: &'a [u8],
    /// The value.
    pub value: JsonValue<'a>,
}

/// The value of a [`JsonField`]. Escapes are not decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JsonValue<'a> {
    /// The contents of a string.
    String(&'a [u8]),
    /// The start of a string in which the input ends.
    TruncatedString(&'a [u8]),
    /// A number, `true`, `false` or `null`.
    Literal(&'a [u8]),
    /// The start of an object or an array.
    Container,
}

impl<'a> JsonValue<'a> {
    /// Returns the text of a complete string or literal.
    pub fn as_text(self) -> Option<&'a str> {
        match self {
            Self::String(bytes) | Self::Literal(bytes) => str::from_utf8(bytes).ok(),
            Self::TruncatedString(_) | Self::Container => None,
        }
    }
}

/// Iterates over every value of a document in linear time, without validating or allocating.
pub struct JsonScanner<'a> {
    input: &'a [u8],
    depth: usize,
    key: &'a [u8],
}

impl<'a> JsonScanner<'a> {
    /// Creates a scanner for a document or the start of one.
    pub fn new(input: &'a [u8]) -> Self {
        Self { input, depth: 0, key: &[] }
    }

    /// Consumes a string whose opening quote has been consumed.
    fn read_string(&mut self) -> JsonValue<'a> {
        let input = self.input;
        let Some(index) = find_closing_quote(input) else {
            self.input = &[];
            return JsonValue::TruncatedString(input);
        };
        self.input = &input[index + 1..];
        JsonValue::String(&input[..index])
    }
}

impl<'a> Iterator for JsonScanner<'a> {
    type Item = JsonField<'a>;

    fn next(&mut self) -> Option<JsonField<'a>> {
        loop {
            let token = self.input;
            let depth = self.depth;
            let value = match self.input.split_off_first()? {
                byte if matches!(byte, b',' | b':') || byte.is_ascii_whitespace() => continue,
                b'}' | b']' => {
                    self.depth = depth.saturating_sub(1);
                    continue;
                }
                b'{' | b'[' => {
                    self.depth += 1;
                    JsonValue::Container
                }
                b'"' => match self.read_string() {
                    JsonValue::String(key) if self.input.trim_ascii_start().starts_with(b":") => {
                        self.key = key;
                        continue;
                    }
                    string => string,
                },
                _ => {
                    let is_delimiter = |byte: &u8| {
                        matches!(byte, b',' | b'}' | b']' | b'"') || byte.is_ascii_whitespace()
                    };
                    // A literal at the end of the input may have lost digits, so it is omitted.
                    let length = token.iter().position(is_delimiter);
                    self.input = &token[length.unwrap_or(token.len())..];
                    JsonValue::Literal(&token[..length?])
                }
            };
            return Some(JsonField { depth, key: self.key, value });
        }
    }
}

/// Returns the index of the first quote that an even number of backslashes precedes.
fn find_closing_quote(input: &[u8]) -> Option<usize> {
    let mut offset = 0;
    loop {
        let index = offset + memchr(b'"', &input[offset..])?;
        let backslashes = input[..index].iter().rev().take_while(|&&byte| byte == b'\\');
        if backslashes.count().is_multiple_of(2) {
            return Some(index);
        }
        // A prompt with code or JSON has an escaped quote every few bytes, too many to visit each.
        offset = index + 1;
        while input[offset - 2..].first_chunk().is_some_and(has_only_escaped_quotes) {
            offset += BLOCK_BYTES;
        }
    }
}

/// Returns whether each quote after the first two bytes of `block` follows exactly one backslash.
/// It has no branch, so that it compiles to vector instructions.
fn has_only_escaped_quotes(block: &[u8; BLOCK_BYTES + 2]) -> bool {
    (0..BLOCK_BYTES).fold(true, |result, index| {
        let is_escaped = (block[index] != b'\\') & (block[index + 1] == b'\\');
        result & ((block[index + 2] != b'"') | is_escaped)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::test_support::create_seeded_config;

    fn list_scalars(document: &[u8]) -> Vec<(usize, &[u8], &str)> {
        let fields = JsonScanner::new(document);
        fields.filter_map(|field| Some((field.depth, field.key, field.value.as_text()?))).collect()
    }

    #[test]
    fn fields_have_their_depth_and_key() {
        let document = br#"{"a" : 1, "b": {"c": "x\"y"}, "d": [true], "e": 12"#;
        let expected: [(_, &[u8], _); 3] =
            [(1, b"a", "1"), (2, b"c", r#"x\"y"#), (2, b"d", "true")];
        assert_eq!(list_scalars(document), expected);
    }

    proptest! {
        #![proptest_config(create_seeded_config())]

        #[test]
        fn the_scanner_agrees_with_a_parser_on_every_prefix(
            object in prop::collection::btree_map("[a-z]{1,4}", r#"[a-c{}\[\]:,"\\ é]{0,8}"#, 0..6),
            length in 0..120_usize,
        ) {
            let document = serde_json::to_vec_pretty(&json!(object)).unwrap();
            let scalars = list_scalars(&document);
            let decoded: BTreeMap<String, String> = scalars
                .iter()
                .map(|(_, key, text)| {
                    let text = serde_json::from_str(&format!("\"{text}\"")).unwrap();
                    (String::from_utf8_lossy(key).into_owned(), text)
                })
                .collect();
            prop_assert_eq!(decoded, object);

            // A key at the end of the input is indistinguishable from a string value.
            let mut prefix_scalars = list_scalars(&document[..length.min(document.len())]);
            prefix_scalars.pop();
            prop_assert!(scalars.starts_with(&prefix_scalars));
        }

        #[test]
        fn a_long_string_ends_at_its_first_unescaped_quote(
            texts in prop::array::uniform3(r#"([a"]{0,150}\\{0,3}){0,4}"#),
        ) {
            let document = json!(texts).to_string();
            let scalars = list_scalars(document.as_bytes());
            let quoted: Vec<_> = scalars.iter().map(|(_, _, text)| format!("\"{text}\"")).collect();
            prop_assert_eq!(quoted, texts.map(|text| json!(text).to_string()));
        }

        #[test]
        fn arbitrary_input_yields_at_most_one_field_for_each_byte(input in any::<Vec<u8>>()) {
            prop_assert!(JsonScanner::new(&input).nth(input.len()).is_none());
        }
    }
}
