//! Parses the values of quota headers, and groups them into quotas.

use std::mem;
use std::rc::Rc;

use compact_str::CompactString;
use http::HeaderMap;
use smallvec::SmallVec;

use super::dialect::Dialect;
use super::header_name::{HeaderRole, ParsedHeaderName, parse_header_name, parse_words};
use super::info::{Quota, RateLimitInfo, Unit};
use super::providers::{QUOTA_OWNER_HEADER, USAGE_HEADERS};
use super::quota_builder::{MemberKey, QuotaBuilder};
use super::usage_header::parse_usage_header;
use crate::http_syntax::json::JsonScanner;
use crate::http_syntax::time::{SECOND, parse_server_time, parse_window};
use crate::http_syntax::values::{
    get_value_text, parse_count, parse_decimal, sanitize_label, split_key_value, split_unquoted,
    strip_quotes,
};

/// The maximum number of quotas that are parsed from one response, which bounds an account's state.
pub const MAX_QUOTAS: usize = 16;

/// Sets `info.quotas` and `info.quota_owner`.
pub fn parse_quotas(info: &mut RateLimitInfo, headers: &HeaderMap, dialect: Option<&Dialect>) {
    let mut parser = QuotaParser::default();
    for (name, value) in headers {
        let configured = dialect.and_then(|dialect| dialect.parse_header_name(name));
        if let Some(header) = configured.map(Rc::new).or_else(|| parse_header_name(name)) {
            match get_value_text(value) {
                None | Some("") => {}
                Some(text) if name == QUOTA_OWNER_HEADER => {
                    info.quota_owner = Some(sanitize_label(text));
                }
                Some(text) => parser.parse_value(&header, text),
            }
        } else if value.as_bytes().starts_with(b"{") && USAGE_HEADERS.contains(&name.as_str()) {
            info.quotas.extend(parse_usage_header(name.as_str(), value.as_bytes()));
        }
    }

    if !parser.builders.is_empty() {
        parser.merge_builders();
        info.quotas.extend(parser.builders.drain(..).map(|builder| builder.quota));
    }
    info.quotas.truncate(MAX_QUOTAS);
}

#[derive(Default)]
struct QuotaParser<'a> {
    builders: SmallVec<QuotaBuilder<'a>, 3>,
}

impl<'a> QuotaParser<'a> {
    fn parse_value(&mut self, header: &ParsedHeaderName, text: &'a str) {
        // Plain numbers are by far the most common, and the comma in a date is not a separator.
        let is_single_value = header.role == HeaderRole::Name
            || text.bytes().all(|byte| byte.is_ascii_digit())
            || header.role == HeaderRole::Reset
                && parse_server_time(text, header.get_time_unit()).is_some();
        if is_single_value {
            self.set_value(header, MemberKey::FIRST, header.role, text);
        } else if text.starts_with(['{', '[']) {
            self.parse_json(header, text);
        } else if is_dictionary(text) {
            self.parse_dictionary(header, text);
        } else {
            for (index, member) in split_unquoted(text, [',']).take(MAX_QUOTAS).enumerate() {
                self.parse_member(header, index, member);
            }
        }
    }

    /// Parses `{"limit": 10, "remaining": 7}`, or several such objects in an array or an object.
    fn parse_json(&mut self, header: &ParsedHeaderName, text: &'a str) {
        let mut key = MemberKey::FIRST;
        for (index, field) in JsonScanner::new(text.as_bytes()).enumerate() {
            let Some(text) = field.value.as_text() else {
                key = MemberKey::Index(index);
                continue;
            };
            let name = String::from_utf8_lossy(field.key).to_ascii_lowercase();
            // The first word is the role in `reset_at` and in `remaining_requests`.
            let word = name.split(['_', '-']).next().unwrap_or_default();
            let Some(parsed) = parse_words(&name) else { continue };
            if let Some(role) = HeaderRole::from_word(word)
                && let Some(builder) = self.get_or_create_builder(header, key)
            {
                builder.set_value(role, text, parsed.get_time_unit());
            }
        }
    }

    /// Parses `limit=10, remaining=7, reset=1` or `api-usage=120/15000`.
    fn parse_dictionary(&mut self, header: &ParsedHeaderName, text: &'a str) {
        for (key, text) in split_unquoted(text, [',', ';']).filter_map(split_key_value) {
            if let Some(role) = HeaderRole::from_word(&CompactString::from_str_to_lowercase(key)) {
                self.set_value(header, MemberKey::FIRST, role, text);
            } else if text.contains('/')
                && let Some(builder) = self.get_or_create_builder(header, MemberKey::Name(key))
            {
                builder.set_value(HeaderRole::Unspecified, text, header.get_time_unit());
                builder.is_unambiguous |= parse_words(key).is_some_and(|key| key.is_unambiguous);
            }
        }
    }

    /// Parses the member at `index` of a list, with its parameters.
    fn parse_member(&mut self, header: &ParsedHeaderName, index: usize, member: &'a str) {
        let is_numeric = member.starts_with(|char: char| char.is_ascii_digit() || char == '-')
            && find_parameter(member, &["r", "a", "q"]).is_none();
        let item = if is_numeric {
            Some(parse_numeric_item(header.role, index, member))
        } else {
            parse_named_item(header.role, member)
        };
        let Some(Item { role, key, amount }) = item else { return };
        let Some(builder) = self.get_or_create_builder(header, key) else { return };
        builder.set_value(role, amount, header.get_time_unit());

        let is_state = header.role == HeaderRole::Unspecified && role == HeaderRole::Remaining;
        for (name, text) in list_parameters(member) {
            match name {
                "t" => builder.set_value(HeaderRole::Reset, text, SECOND),
                // In a proposed revision of the IETF draft, a state's `w` is the time that remains.
                "w" if is_state => builder.set_value(HeaderRole::Reset, text, SECOND),
                "w" | "window" => builder.set_value(HeaderRole::Window, text, SECOND),
                "q" if is_state => builder.set_value(HeaderRole::Limit, text, SECOND),
                "c" if is_state => builder.quota.cost = parse_count(text),
                "name" => builder.set_value(HeaderRole::Name, text, SECOND),
                "qu" => builder.quota.unit = parse_quota_unit(text),
                _ => {}
            }
        }
    }

    fn set_value(
        &mut self,
        header: &ParsedHeaderName,
        key: MemberKey<'a>,
        role: HeaderRole,
        text: &str,
    ) {
        if let Some(builder) = self.get_or_create_builder(header, key) {
            builder.set_value(role, text, header.get_time_unit());
        }
    }

    /// Returns `None` if a new builder would exceed [`MAX_QUOTAS`].
    fn get_or_create_builder(
        &mut self,
        header: &ParsedHeaderName,
        key: MemberKey<'a>,
    ) -> Option<&mut QuotaBuilder<'a>> {
        let is_match = |builder: &QuotaBuilder| builder.key == key && builder.group == header.group;
        let index = self.builders.iter().position(is_match);
        if index.is_none() && self.builders.len() < MAX_QUOTAS {
            self.builders.push(QuotaBuilder::new(header, key));
            return self.builders.last_mut();
        }
        let builder = self.builders.get_mut(index?)?;
        builder.is_unambiguous |= header.is_unambiguous;
        Some(builder)
    }

    /// Leaves one builder for each quota.
    fn merge_builders(&mut self) {
        let builders = &mut self.builders;
        builders.iter_mut().for_each(QuotaBuilder::derive_counts);

        // A reset whose name matches no count (`-time-reset` beside `-requests-left`) is
        // unambiguous if there is only one count.
        let mut counted_indices =
            (0..builders.len()).filter(|&index| builders[index].quota.remaining.is_some());
        if let (Some(counted_index), None) = (counted_indices.next(), counted_indices.next())
            && let Some(reset_index) =
                builders.iter().position(|builder| builder.has_reset_for(&builders[counted_index]))
        {
            let quota = mem::take(&mut builders[reset_index].quota);
            builders[counted_index].merge_missing_fields(Quota { name: None, ..quota });
        }
        builders.retain(|builder| builder.is_quota());

        while let Some((duplicate_index, original_index)) = find_duplicate(builders) {
            let quota = mem::take(&mut builders[duplicate_index].quota);
            builders[original_index].merge_missing_fields(quota);
            builders.remove(duplicate_index);
        }
    }
}

/// The main value of a list member.
struct Item<'a> {
    role: HeaderRole,
    key: MemberKey<'a>,
    amount: &'a str,
}

/// Parses `10`, `10;w=60` or `10:60`.
fn parse_numeric_item(role: HeaderRole, index: usize, member: &str) -> Item<'_> {
    let item = split_unquoted(member, [';']).next().unwrap_or_default();
    let (amount, window) = match item.split_once(':') {
        Some((amount, window)) if role != HeaderRole::Reset => (amount, Some(window)),
        // The first member is the quota that plain numbers in the group's other headers describe.
        _ if index == 0 && role != HeaderRole::Policy => (item, None),
        _ => (item, find_parameter(member, &["w", "window"])),
    };
    let window = window.and_then(|window| parse_window(window, SECOND));
    Item { role, key: window.map_or(MemberKey::Index(index), MemberKey::Window), amount }
}

/// Parses `"name";r=7`, `"algorithm";"name";q=10`, `b=name;r=7` or `name;7`.
fn parse_named_item(role: HeaderRole, member: &str) -> Option<Item<'_>> {
    let mut parts = split_unquoted(member, [';']);
    let first = parts.next()?;
    let second = parts.next()?;
    let (role, amount) = match role {
        HeaderRole::Unspecified => (HeaderRole::Remaining, find_parameter(member, &["r", "a"])?),
        HeaderRole::Policy => (HeaderRole::Limit, find_parameter(member, &["q"])?),
        role => (role, second),
    };
    // A member whose amount is not a number is malformed, and is ignored as a whole.
    parse_decimal(amount)?;
    let name = if second.starts_with('"') { second } else { first };
    let name = split_key_value(name).map_or(strip_quotes(name), |(_, name)| name);
    Some(Item { role, key: MemberKey::Name(name), amount })
}

/// Returns whether `text` is `key=value` pairs that are not list members with parameters.
fn is_dictionary(text: &str) -> bool {
    split_unquoted(text, [',', ';']).next().and_then(split_key_value).is_some()
        && find_parameter(text, &["r"]).is_none()
}

fn list_parameters(member: &str) -> impl Iterator<Item = (&str, &str)> {
    split_unquoted(member, [';']).skip(1).filter_map(split_key_value)
}

fn find_parameter<'a>(member: &'a str, names: &[&str]) -> Option<&'a str> {
    list_parameters(member).find(|(name, _)| names.contains(name)).map(|(_, value)| value)
}

/// Returns the indices of a builder that duplicates another, and of that other.
fn find_duplicate(builders: &[QuotaBuilder]) -> Option<(usize, usize)> {
    let indices = || 0..builders.len();
    indices()
        .flat_map(|left| indices().map(move |right| (left, right)))
        .filter(|&(left, right)| left != right && builders[left].is_duplicate_of(&builders[right]))
        // An equal remaining amount is better evidence than a policy's equal limit.
        .min_by_key(|&(_, right)| builders[right].quota.remaining.is_none())
}

fn parse_quota_unit(text: &str) -> Unit {
    match text {
        "content-bytes" | "bytes" => Unit::ContentBytes,
        "concurrent-requests" => Unit::ConcurrentRequests,
        "tokens" => Unit::Tokens,
        _ => Unit::Requests,
    }
}
