//! Parses scalar values: durations, sizes, fractions, addresses, paths and lists.

use std::fmt;
use std::marker::PhantomData;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use jiff::fmt::friendly::SpanParser;
use secrecy::SecretString;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error, IntoDeserializer, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Value;

/// Keeps sums of configured times far from overflow.
const MAX_DURATION: Duration = Duration::from_hours(366 * 24);
/// How much of an invalid value an error quotes.
const MAX_QUOTED_CHARS: usize = 80;

/// Implements `Deserialize` with `FromStr`, so that a file and a flag accept the same text.
macro_rules! deserialize_from_str {
    ($($name:ty),+) => {$(
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                $crate::config::values::deserialize_parsed(input)
            }
        }
    )+};
}
pub(super) use deserialize_from_str;

/// A value that cannot be parsed, and the form that is expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected {expected}{}", found.as_ref().map(|found| format!(", found {found:?}")).unwrap_or_default())]
pub struct InvalidValue {
    expected: &'static str,
    /// `None` if the value may contain a secret.
    found: Option<String>,
}

impl InvalidValue {
    pub(super) fn new(expected: &'static str, found: &str) -> Self {
        let ellipsis = if found.chars().nth(MAX_QUOTED_CHARS).is_some() { "…" } else { "" };
        Self { expected, found: Some(format!("{found:.MAX_QUOTED_CHARS$}{ellipsis}")) }
    }

    /// Creates an error that does not quote the value.
    pub(super) fn new_redacted(expected: &'static str) -> Self {
        Self { expected, found: None }
    }
}

/// Parses a file path, and expands a leading `~`, which no shell does in a file or a variable.
pub fn parse_path(text: &str) -> Result<PathBuf, InvalidValue> {
    let text = text.trim();
    let path = Path::new(text);
    let expanded = match path.strip_prefix("~") {
        Ok(relative_path) => std::env::home_dir().map(|home| home.join(relative_path)),
        Err(_) if text.is_empty() || text.starts_with('~') => None,
        Err(_) => Some(path.to_owned()),
    };
    expanded.ok_or_else(|| InvalidValue::new("a path, in which only ~/ is expanded", text))
}

/// A path in the config file.
struct FilePath(PathBuf);

impl FromStr for FilePath {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        parse_path(text).map(Self)
    }
}

deserialize_from_str!(FilePath);

/// Parses a duration such as `500ms`, `90s`, `1h 5m` or `2 days`.
pub fn parse_duration(text: &str) -> Result<Duration, InvalidValue> {
    let parse = || {
        let span = SpanParser::new().parse_span(text.trim().to_ascii_lowercase()).ok()?;
        let signed = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?;
        Duration::try_from(signed).ok().filter(|duration| *duration <= MAX_DURATION)
    };
    let expected = r#"a duration with a unit, such as "90s" or "1h", of at most 366 days"#;
    let zero = (text.trim() == "0").then_some(Duration::ZERO);
    zero.or_else(parse).ok_or_else(|| InvalidValue::new(expected, text))
}

/// Parses an IP address and port, or `localhost` and a port.
pub fn parse_address(text: &str) -> Result<SocketAddr, InvalidValue> {
    let address = match text.trim().split_once(':') {
        Some((host, port)) if host.eq_ignore_ascii_case("localhost") => {
            port.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into()).ok()
        }
        _ => text.trim().parse().ok(),
    };
    let expected = r#"an IP address and port, such as "127.0.0.1:8429" or "[::]:8429""#;
    address.ok_or_else(|| InvalidValue::new(expected, text))
}

/// A fraction of a quota, from 0 to below 1: `20%` or `0.2`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Fraction(pub f64);

impl<'de> Deserialize<'de> for Fraction {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        deserialize_scalar(input, |text| {
            let expected = r#"a fraction of the quota below 100%, such as "20%""#;
            (parse_fraction(text).filter(|fraction| (0.0..1.0).contains(fraction)).map(Self))
                .ok_or_else(|| InvalidValue::new(expected, text))
        })
    }
}

/// Parses `0.2` or `20%`.
pub(super) fn parse_fraction(text: &str) -> Option<f64> {
    let (number, scale) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent, 100.0));
    Some(number.trim().parse::<f64>().ok()? / scale)
}

pub(super) fn deserialize_address<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<SocketAddr, D::Error> {
    deserialize_scalar(input, parse_address)
}

pub(super) fn deserialize_duration<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Duration, D::Error> {
    deserialize_scalar(input, parse_duration)
}

pub(super) fn deserialize_optional_duration<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Duration>, D::Error> {
    deserialize_duration(input).map(Some)
}

pub(super) fn deserialize_timeout<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Duration, D::Error> {
    deserialize_scalar(input, |text| match parse_duration(text)? {
        Duration::ZERO => Err(InvalidValue::new("a timeout longer than zero", text)),
        timeout => Ok(timeout),
    })
}

pub(super) fn deserialize_count<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    deserialize_scalar(input, |text| {
        (text.parse().ok().filter(|count| (1..=100_000_000).contains(count)))
            .ok_or_else(|| InvalidValue::new("a whole number from 1 to 100000000", text))
    })
}

pub(super) fn deserialize_optional_count<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<u32>, D::Error> {
    deserialize_count(input).map(|count| count.try_into().ok())
}

pub(super) fn deserialize_size<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    let expected = r#"a size of at most 1 TiB, such as "8 MiB""#;
    deserialize_scalar(input, |text| parse_size(text, ByteSize::b(0)..=ByteSize::tib(1), expected))
}

pub(super) fn deserialize_header_size<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<usize, D::Error> {
    let expected = r#"a size from "8 KiB" to "16 MiB""#;
    deserialize_scalar(input, |text| {
        parse_size(text, ByteSize::kib(8)..=ByteSize::mib(16), expected)
    })
}

fn parse_size(
    text: &str,
    range: std::ops::RangeInclusive<ByteSize>,
    expected: &'static str,
) -> Result<usize, InvalidValue> {
    let size = text.parse().ok().filter(|size| range.contains(size));
    size.and_then(|size| size.as_u64().try_into().ok())
        .ok_or_else(|| InvalidValue::new(expected, text))
}

pub(super) fn deserialize_path<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
    FilePath::deserialize(input).map(|path| path.0)
}

pub(super) fn deserialize_optional_path<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<PathBuf>, D::Error> {
    deserialize_path(input).map(Some)
}

pub(super) fn deserialize_paths<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Vec<PathBuf>, D::Error> {
    Ok(deserialize_list(input)?.into_iter().map(|FilePath(path)| path).collect())
}

/// Reads a secret without quoting it in an error.
pub(super) fn deserialize_secret<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<SecretString>, D::Error> {
    match Value::deserialize(input)? {
        Value::String(text) if !text.trim().is_empty() => Ok(Some(text.trim().into())),
        _ => Err(Error::custom("expected a string in quotes that is not empty")),
    }
}

/// Parses a value's text, so that `90` gets the same error as `"90"`. Pasted text may have
/// no-break spaces.
pub(super) fn deserialize_scalar<'de, D: Deserializer<'de>, T>(
    input: D,
    parse: impl FnOnce(&str) -> Result<T, InvalidValue>,
) -> Result<T, D::Error> {
    match Value::deserialize(input)? {
        Value::String(text) => parse(text.replace(char::is_whitespace, " ").trim()),
        other => parse(&other.to_string()),
    }
    .map_err(Error::custom)
}

/// Parses a string inside the visitor, so that an error has the location of the list item.
pub(super) fn deserialize_parsed<'de, D: Deserializer<'de>, T: FromStr<Err = InvalidValue>>(
    input: D,
) -> Result<T, D::Error> {
    struct Parsed<T>(PhantomData<T>);

    impl<T: FromStr<Err = InvalidValue>> Visitor<'_> for Parsed<T> {
        type Value = T;

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("a string in quotes")
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }
    }

    input.deserialize_str(Parsed(PhantomData))
}

/// Reads a list, or one string or number as a list of one.
pub(super) fn deserialize_list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    struct List<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("a value or a list of values")
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<Vec<T>, E> {
            Ok(vec![T::deserialize(text.into_deserializer())?])
        }

        fn visit_i64<E: Error>(self, number: i64) -> Result<Vec<T>, E> {
            Ok(vec![T::deserialize(number.into_deserializer())?])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(items))
        }
    }

    input.deserialize_any(List(PhantomData))
}
