//! The grammar of header names.
//!
//! A name is an unordered set of words. Some give the header its role (`remaining`, `reset`), some
//! only give its topic (`rate`, `limit`), and the rest name the quota. `x-ratelimit-reset-tokens`
//! and `acme-tokens-rate-limit-reset` therefore parse alike, and no provider needs an entry.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use compact_str::CompactString;
use foldhash::HashMap;
use http::HeaderName;

use super::info::Unit;
use super::providers::UNENFORCED_HEADER_PREFIXES;
use crate::http_syntax::time::{
    MILLISECOND, SECOND, YEAR, parse_duration, parse_period_name, parse_unit_name,
};

/// The capacity of each thread's cache of parsed names. One API uses up to about 40.
const MAX_CACHED_NAMES: usize = 512;
/// The maximum length of a quota header's name, in bytes, which bounds the memory of that cache.
const MAX_NAME_BYTES: usize = 128;
/// The name of every quota header contains one of these parts of a word.
const STEMS: [&str; 8] = ["limi", "quot", "rott", "rema", "left", "avai", "used", "rese"];
/// The maximum length of a word that is split into parts, in bytes, which bounds the recursion.
const MAX_COMPOUND_BYTES: usize = 32;

/// The meaning of a header's name.
#[derive(Debug, Default)]
pub struct ParsedHeaderName {
    pub role: HeaderRole,
    pub group: HeaderGroup,
    pub unit: Unit,
    /// The window in the name: `minute`, `24hour`.
    pub window: Option<Duration>,
    /// Whether a plain delay is in milliseconds.
    pub is_milliseconds: bool,
    /// Whether the name is certainly about request rates. `x-quota-remaining` may be about storage.
    pub is_unambiguous: bool,
    /// Whether a word after the topic is not in the grammar, as in `x-ratelimit-limit-uploads`.
    pub has_unknown_qualifier: bool,
}

impl ParsedHeaderName {
    /// Returns the unit of a plain delay.
    pub fn get_time_unit(&self) -> Duration {
        if self.is_milliseconds { MILLISECOND } else { SECOND }
    }
}

/// What the names of one quota's headers have in common.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HeaderGroup {
    pub name: CompactString,
    /// A gateway's `RateLimit-` and an application's `X-RateLimit-` can be different quotas.
    pub has_x_prefix: bool,
}

/// The meaning of a value. If a name has words for several roles, the later variant applies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum HeaderRole {
    /// The name has no word for a role, so the value or the group's other headers decide.
    #[default]
    Unspecified,
    Name,
    Policy,
    Window,
    /// `count`, which alone means the used amount, but can follow the word for any other role.
    Count,
    Limit,
    Used,
    Remaining,
    Reset,
}

impl HeaderRole {
    /// Returns the role of a lower-case `word` in a header's name, or of a key in its value.
    pub fn from_word(word: &str) -> Option<Self> {
        Some(match word {
            "name" | "resource" | "bucket" => Self::Name,
            "policy" => Self::Policy,
            "window" | "period" | "interval" => Self::Window,
            "count" => Self::Count,
            "limit" | "max" | "maximum" | "total" | "allowed" | "capacity" => Self::Limit,
            "used" | "usage" | "observed" | "consumed" | "current" => Self::Used,
            "remaining" | "remain" | "remains" | "left" | "available" => Self::Remaining,
            "reset" | "resets" | "expires" | "expiry" => Self::Reset,
            _ => return None,
        })
    }
}

/// Returns `None` if `name` is unrelated to quotas. Every response of an API repeats the same
/// names, so a cache makes this one lookup.
pub fn parse_header_name(name: &HeaderName) -> Option<Rc<ParsedHeaderName>> {
    thread_local! {
        static CACHE: RefCell<HashMap<HeaderName, Option<Rc<ParsedHeaderName>>>> = RefCell::default();
    }
    CACHE.with_borrow_mut(|cache| {
        if let Some(parsed) = cache.get(name) {
            return parsed.clone();
        }
        let text = name.as_str();
        if text.len() > MAX_NAME_BYTES {
            return None;
        }
        if cache.len() == MAX_CACHED_NAMES {
            cache.clear();
        }
        let has_stem = STEMS.iter().any(|stem| text.contains(stem));
        let parsed = has_stem.then(|| parse_words(text)).flatten().map(Rc::new);
        cache.insert(name.clone(), parsed.clone());
        parsed
    })
}

/// Parses any lower-case `name` by the grammar. Returns `None` if a word excludes it.
pub fn parse_words(name: &str) -> Option<ParsedHeaderName> {
    if UNENFORCED_HEADER_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
        return None;
    }
    let mut parser = NameParser::default();
    name.split(['-', '_']).try_for_each(|word| parser.push_word(word))?;
    let mut parsed = parser.parsed;
    if parser.is_time && parsed.role == HeaderRole::Remaining {
        parsed.role = HeaderRole::Reset;
    }
    Some(parsed)
}

#[derive(Default)]
struct NameParser {
    parsed: ParsedHeaderName,
    /// The first `limit` is the topic, as in `rate-limit`. Only a second one is a role.
    has_topic: bool,
    /// Whether the value is a time, so that `remaining` means the reset.
    is_time: bool,
    /// The previous word, if it was a number.
    previous_number: Option<u16>,
}

impl NameParser {
    /// Applies the next `word`. Returns `None` if the word excludes the header.
    fn push_word(&mut self, word: &str) -> Option<()> {
        let parsed = &mut self.parsed;
        match word {
            // The size of a page of results.
            "page" | "pages" | "pagination" => return None,
            // A fraction is not a count.
            "utilization" | "percent" | "percentage" | "pct" | "ratio" | "fraction" => return None,
            "x" => parsed.group.has_x_prefix = true,
            "ratelimit" => {
                parsed.is_unambiguous = true;
                self.has_topic = true;
            }
            "limit" if !self.has_topic => self.has_topic = true,
            "rate" | "throttle" | "throttling" | "api" | "call" | "calls" => {
                parsed.is_unambiguous = true;
            }
            "ms" | "millis" | "milliseconds" => {
                // Before the role, `ms` stands for Microsoft.
                parsed.is_milliseconds = word != "ms" || parsed.role != HeaderRole::Unspecified;
                self.is_time |= parsed.is_milliseconds;
            }
            "time" | "seconds" | "secs" if self.previous_number.is_none() => self.is_time = true,
            "" | "quota" | "info" | "per" | "in" | "at" | "after" | "until" | "utc" | "epoch"
            | "timestamp" | "date" => {}
            _ => match HeaderRole::from_word(word) {
                Some(role) => parsed.role = parsed.role.max(role),
                None => return self.push_compound(word),
            },
        }
        Some(())
    }

    /// Splits a `word` that joins several: `readratelimit`, `concurrentremaining`.
    fn push_compound(&mut self, word: &str) -> Option<()> {
        if word.len() <= MAX_COMPOUND_BYTES {
            for stem in ["ratelimit", "limit", "remaining", "reset"] {
                if let Some((before, after)) = word.split_once(stem) {
                    return [before, stem, after]
                        .into_iter()
                        .try_for_each(|part| self.push_word(part));
                }
            }
        }
        self.push_qualifier(word);
        Some(())
    }

    /// Applies a `word` that distinguishes this quota from others.
    fn push_qualifier(&mut self, word: &str) {
        let parsed = &mut self.parsed;
        let unit = match word {
            "requests" | "request" | "req" => Some(parsed.unit),
            "tokens" => Some(Unit::Tokens),
            "bytes" => Some(Unit::ContentBytes),
            "concurrent" | "concurrency" => Some(Unit::ConcurrentRequests),
            _ => None,
        };
        parsed.unit = unit.unwrap_or(parsed.unit);
        parsed.is_unambiguous |= matches!(word, "requests" | "concurrent" | "concurrency");

        let window = match self.previous_number {
            Some(count) => parse_unit_name(word).map(|unit| (unit * count.into()).min(YEAR)),
            None => parse_period_name(word).or_else(|| Some(parse_duration(word)?.value)),
        };
        parsed.window = window.filter(|window| !window.is_zero()).or(parsed.window);
        self.previous_number = word.parse().ok();

        let is_known = unit.is_some() || window.is_some() || self.previous_number.is_some();
        parsed.has_unknown_qualifier |= self.has_topic && !is_known;
        if !parsed.group.name.is_empty() {
            parsed.group.name.push('-');
        }
        parsed.group.name.push_str(word);
    }
}
