//! A rule's `dialect` table.

use std::str::FromStr;
use std::time::Duration;

use http::{HeaderName, StatusCode};
use serde::{Deserialize, Deserializer};

use super::values::{
    InvalidValue, deserialize_from_str, deserialize_list, deserialize_optional_duration,
    deserialize_scalar,
};
use crate::rate_headers::{Dialect, Unit};

/// A dialect with at least one key.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "DialectTable")]
pub(super) struct DialectSetting(pub Dialect);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { remaining = 'X-Calls-Left' }")]
struct DialectTable {
    limit: Option<Header>,
    remaining: Option<Header>,
    used: Option<Header>,
    reset: Option<Header>,
    retry_after: Option<Header>,
    milliseconds: bool,
    unit: Unit,
    #[serde(deserialize_with = "deserialize_optional_duration")]
    window: Option<Duration>,
    #[serde(deserialize_with = "deserialize_list")]
    throttle_status: Vec<Status>,
    throttle_body: Option<String>,
}

impl TryFrom<DialectTable> for DialectSetting {
    type Error = &'static str;

    fn try_from(table: DialectTable) -> Result<Self, Self::Error> {
        let get_name = |header: Option<Header>| header.map(|header| header.0);
        let dialect = Dialect {
            limit: get_name(table.limit),
            remaining: get_name(table.remaining),
            used: get_name(table.used),
            reset: get_name(table.reset),
            retry_after: get_name(table.retry_after),
            milliseconds: table.milliseconds,
            unit: table.unit,
            window: table.window,
            throttle_status: table.throttle_status.into_iter().map(|status| status.0).collect(),
            throttle_body: table.throttle_body,
        };
        if dialect.throttle_body.as_deref().is_some_and(|text| text.trim().is_empty()) {
            Err("`throttle_body` is empty, so it would match every error")
        } else if dialect == Dialect::default() {
            Err("the dialect is empty; name a header such as `remaining`, or a `throttle_status`")
        } else {
            Ok(Self(dialect))
        }
    }
}

struct Header(HeaderName);

impl FromStr for Header {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        text.trim().parse().map(Self).map_err(|_| InvalidValue::new("a header name", text))
    }
}

struct Status(StatusCode);

impl<'de> Deserialize<'de> for Status {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        deserialize_scalar(input, |text| match text.parse::<StatusCode>() {
            Ok(status) if (200..600).contains(&status.as_u16()) => Ok(Self(status)),
            _ => Err(InvalidValue::new("a status from 200 to 599", text)),
        })
    }
}

deserialize_from_str!(Header);
