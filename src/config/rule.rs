//! One `[[rule]]` table, or the flag that stands for one.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer};

use super::account::AccountSetting;
use super::dialect::DialectSetting;
use super::hosts::{HostPattern, Hosts};
use super::path_pattern::PathPattern;
use super::rate::Rate;
use super::values::{
    Fraction, InvalidValue, deserialize_from_str, deserialize_list, deserialize_optional_count,
    deserialize_optional_duration,
};
use crate::rate_headers::Unit;

/// The requests that a rule matches, and the settings that it gives them.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[rule]] table")]
pub struct Rule {
    #[serde(rename = "host", deserialize_with = "deserialize_required_hosts")]
    pub(super) hosts: Hosts,
    #[serde(rename = "method", default, deserialize_with = "deserialize_list")]
    pub(super) methods: Vec<MethodName>,
    #[serde(rename = "path", default, deserialize_with = "deserialize_list")]
    pub(super) paths: Vec<PathPattern>,

    pub(super) rate: Option<Rate>,
    #[serde(default, deserialize_with = "deserialize_optional_count")]
    pub(super) concurrency: Option<u32>,
    pub(super) reserve: Option<Fraction>,
    pub(super) even: Option<bool>,
    #[serde(default, deserialize_with = "deserialize_optional_duration")]
    pub(super) max_wait: Option<Duration>,
    pub(super) account: Option<AccountSetting>,
    pub(super) dialect: Option<Box<DialectSetting>>,
    pub(super) retry_posts: Option<bool>,
    pub(super) cache: Option<bool>,
    #[serde(default, deserialize_with = "deserialize_optional_duration")]
    pub(super) cache_ttl: Option<Duration>,
}

impl Rule {
    /// Parses the value of `--rate`: `HOST[/PATH]=RATE`.
    pub fn parse_rate_flag(text: &str) -> Result<Self, InvalidValue> {
        let expected = "HOST[/PATH]=RATE, such as api.example.com=50/s";
        let (target, rate) =
            text.rsplit_once('=').ok_or_else(|| InvalidValue::new(expected, text))?;
        Ok(Self { rate: Some(rate.parse()?), ..Self::parse_target(target)? })
    }

    /// Parses the value of `--retry-posts`: `HOST[/PATH]`.
    pub fn parse_retry_posts_flag(text: &str) -> Result<Self, InvalidValue> {
        Ok(Self { retry_posts: Some(true), ..Self::parse_target(text)? })
    }

    /// Parses the value of `--cache`: one `HOST[/PATH]` or several, separated by commas.
    pub fn parse_cache_flag(text: &str) -> Result<Vec<Self>, InvalidValue> {
        // A comma between braces separates the alternatives of a glob.
        let mut brace_depth = 0;
        let targets = text.split(move |char| {
            brace_depth += i32::from(char == '{') - i32::from(char == '}');
            char == ',' && brace_depth == 0
        });
        targets.map(|text| Ok(Self { cache: Some(true), ..Self::parse_target(text)? })).collect()
    }

    /// Returns whether the rule turns the cache on or off, if it does either.
    pub(super) fn get_cache_switch(&self) -> Option<bool> {
        self.cache.or(self.cache_ttl.map(|_| true))
    }

    fn parse_target(text: &str) -> Result<Self, InvalidValue> {
        let text = text.trim();
        // The slash of a network such as 10.0.0.0/8 does not start a path.
        let path_offset = text.find('/').filter(|_| text.parse::<HostPattern>().is_err());
        let (host, path) = text.split_at(path_offset.unwrap_or(text.len()));
        let expected = "a single HOST[/PATH] with no scheme, such as api.example.com/v1/**";
        let host = host.parse().ok().filter(|_| !text.contains("://"));
        let host = host.ok_or_else(|| InvalidValue::new(expected, text))?;
        let paths = if matches!(path, "" | "/") { Vec::new() } else { vec![path.parse()?] };
        Ok(Self { hosts: Hosts(vec![host]), paths, ..Self::default() })
    }

    /// If the rule matches the request, returns the literal prefix of the matching `path`, which
    /// is empty if the rule has no `path`.
    pub(super) fn match_request(
        &self,
        host: &str,
        port: u16,
        method: &str,
        path: &str,
    ) -> Option<&str> {
        let is_match = self.hosts.matches(host, port)
            && (self.methods.is_empty() || self.methods.iter().any(|name| name.0 == method));
        if !is_match {
            return None;
        }
        if self.paths.is_empty() {
            return Some("");
        }
        let pattern = self.paths.iter().find(|pattern| pattern.matches_path(path))?;
        Some(pattern.get_literal_prefix())
    }

    /// Returns the strings whose hash identifies the rule's limit. Stored counts depend on them.
    pub(super) fn list_identity_parts(&self) -> Vec<String> {
        let mut parts: Vec<String> = (self.hosts.0.iter().map(HostPattern::to_canonical))
            .chain(self.methods.iter().map(|method| method.0.to_string()))
            .chain(self.paths.iter().map(|pattern| pattern.as_str().to_owned()))
            .chain(self.rate.map(|rate| rate.window.as_nanos().to_string()))
            .collect();
        if self.rate.is_some_and(|rate| rate.unit == Unit::Tokens) {
            parts.push("tokens".to_owned());
        }
        parts.sort();
        parts
    }
}

fn deserialize_required_hosts<'de, D: Deserializer<'de>>(input: D) -> Result<Hosts, D::Error> {
    let hosts = Hosts(deserialize_list(input)?);
    if hosts.is_empty() {
        return Err(serde::de::Error::custom(r#"expected a host, or "*" for all hosts"#));
    }
    Ok(hosts)
}

/// An HTTP method, which the file may write in any letter case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct MethodName(pub http::Method);

impl FromStr for MethodName {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let name = text.trim().to_ascii_uppercase();
        let is_word = name.chars().all(|c| c.is_ascii_alphabetic() || c == '-');
        match name.parse() {
            Ok(method) if is_word => Ok(Self(method)),
            _ => Err(InvalidValue::new(r#"a method, or a list like ["POST", "PUT"]"#, text)),
        }
    }
}

deserialize_from_str!(MethodName);
