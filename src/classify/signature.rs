//! When the signature of a request expires, and whether it may be used twice.
//!
//! Signing schemes differ in where they put their fields, but name them alike. The fields of the
//! headers, the query and a form body are therefore recognised by name, without knowing the scheme.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use http::header::COOKIE;
use http::request::Parts;
use http::{HeaderName, HeaderValue};

use super::deadline::get_time_until;
use super::jwt::JwtClaims;
use super::parameters::{
    decode_percent, has_any_suffix, is_any_of, list_query_parameters, split_form,
};
use super::providers::{
    DEFAULT_SIGNATURE_LIFETIME, SIGNATURE_LIFETIMES, SINGLE_USE_HEADERS, SINGLE_USE_PARAMETERS,
};
use crate::hash::HashKey;
use crate::http_syntax::json::JsonScanner;
use crate::http_syntax::time::{MILLISECOND, SECOND, parse_date, parse_server_time};
use crate::http_syntax::values::{get_value_text, parse_decimal, split_key_value, split_unquoted};

/// The last words of the names of signatures, other than `signature`.
const SIGNATURE_WORDS: &[&str] = &["sign", "sig", "hmac"];
/// The suffixes of the names of an expiry, or of a lifetime in seconds: `X-Amz-Expires`.
const EXPIRY_SUFFIXES: &[&str] = &["expires", "expire", "expiry", "expiration", "expiresat"];
/// Short names of an expiry: Azure's `se` and `ske`, and the `exp` of CDN tokens.
const EXPIRY_NAMES: &[&str] = &["se", "ske", "exp"];
/// The suffixes of the names of a lifetime in milliseconds: `recvWindow`.
const WINDOW_SUFFIXES: &[&str] = &["recvwindow", "receivewindow", "accesswindow"];
/// The names of the time of signing, other than those that end in `timestamp` or `-date`.
const SIGNING_TIME_NAMES: &[&str] = &["date", "created", "ts"];
/// Parameters that hold several fields separated by `~`, as Akamai's tokens do.
const COMPOUND_TOKEN_NAMES: &[&str] = &["hdnts", "hdnea", "__token__"];
/// The maximum size of a form body that is searched for a signature, in bytes.
const MAX_SIGNED_FORM_BYTES: usize = 16 * 1024;

/// How long and how often the upstream accepts a request's proofs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Validity {
    pub time_to_expiry: Option<Duration>,
    pub is_single_use: bool,
    /// Whether a signature covers the request, as opposed to a bearer token.
    pub is_signed: bool,
}

impl Validity {
    /// Returns the validity of a request that needs both `self` and `other`.
    pub fn intersect(self, other: Self) -> Self {
        Self {
            time_to_expiry: self.time_to_expiry.into_iter().chain(other.time_to_expiry).min(),
            is_single_use: self.is_single_use || other.is_single_use,
            is_signed: self.is_signed || other.is_signed,
        }
    }
}

/// Restricts the validity of the `credential` by the request's other proofs. `form` is the result
/// of [`get_form`], and `now` is a Unix time.
pub fn parse_validity(
    head: &Parts,
    form: Option<&str>,
    credential: Validity,
    key: &HashKey,
    now: Duration,
) -> Validity {
    let mut validity = credential;
    // A signature in `Authorization` covers the time or the nonce in another header.
    let mut is_signed = credential.is_signed;
    let mut add_token = |token: &[u8]| {
        if let Some(claims) = JwtClaims::parse(token, key) {
            let time_to_expiry = claims.expires_at.and_then(|expiry| get_time_until(expiry, now));
            validity = validity.intersect(Validity { time_to_expiry, ..Validity::default() });
        }
    };
    let mut is_single_use = false;
    for (name, value) in &head.headers {
        is_single_use |= SINGLE_USE_HEADERS.contains(&name.as_str());
        is_signed |= is_signature_name(name.as_str()) || find_signed_cookies(name, value).is_some();
        add_token(value.as_bytes());
    }
    for (name, value) in list_parameters(head, form) {
        is_single_use |= SINGLE_USE_PARAMETERS.contains(&name);
        is_signed |= is_signature_name(name) || COMPOUND_TOKEN_NAMES.contains(&name);
        add_token(value.as_bytes());
    }
    validity.is_single_use |= is_single_use;
    if is_signed || is_single_use {
        validity.intersect(parse_signature(head, form, now))
    } else {
        validity
    }
}

/// Returns the validity that the fields of a signed request state or imply.
fn parse_signature(head: &Parts, form: Option<&str>, now: Duration) -> Validity {
    let mut fields = SignatureFields::default();
    for (name, value) in &head.headers {
        match (name.as_str(), get_value_text(value).unwrap_or_default()) {
            _ if let Some(cookies) = find_signed_cookies(name, value) => {
                fields.add_list(cookies, [';']);
            }
            // RFC 9421, and the draft that preceded it.
            ("signature-input" | "signature", text) => fields.add_list(text, [',', ';']),
            // In an upload, this is the expiry of the object in caches.
            ("expires", _) => {}
            (name, text) => fields.add_field(name, text),
        }
    }
    for (name, value) in list_parameters(head, form) {
        if COMPOUND_TOKEN_NAMES.contains(&name) {
            fields.add_list(&decode_percent(value), ['~']);
        } else {
            fields.add_field(name, &decode_percent(value));
        }
    }

    let known_lifetime =
        SIGNATURE_LIFETIMES.iter().find(|(name, _)| head.headers.contains_key(*name));
    let default_lifetime = match known_lifetime {
        Some((_, lifetime)) => Some(*lifetime),
        // A signature that covers no time cannot expire.
        None => fields.signed_at.map(|_| DEFAULT_SIGNATURE_LIFETIME),
    };
    fields.get_validity(default_lifetime, now)
}

fn list_parameters<'a>(
    head: &'a Parts,
    form: Option<&'a str>,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    list_query_parameters(head).chain(form.into_iter().flat_map(split_form))
}

/// Returns the value of a `Cookie` header that has a signature, such as `CloudFront-Signature`.
fn find_signed_cookies<'a>(name: &HeaderName, value: &'a HeaderValue) -> Option<&'a str> {
    (name == COOKIE).then(|| get_value_text(value))?.filter(|text| text.contains("-Signature="))
}

fn is_signature_name(name: &str) -> bool {
    // This runs for every header, and nearly all fail the comparison of lengths or of one byte.
    let strip_suffix = |suffix: &str| {
        let (prefix, end) = name.as_bytes().split_at(name.len().checked_sub(suffix.len())?);
        end.eq_ignore_ascii_case(suffix.as_bytes()).then_some(prefix)
    };
    // A short name must be a whole word, because `design` is not a signature.
    let mut prefixes = SIGNATURE_WORDS.iter().filter_map(|word| strip_suffix(word));
    strip_suffix("signature").is_some()
        || prefixes.any(|prefix| matches!(prefix, [] | [.., b'-' | b'_']))
}

/// Returns `body` if it is a short URL-encoded form.
pub fn get_form<'a>(media_type: &str, body: &'a [u8]) -> Option<&'a str> {
    let is_form =
        body.len() <= MAX_SIGNED_FORM_BYTES && media_type == "application/x-www-form-urlencoded";
    is_form.then(|| str::from_utf8(body).ok())?
}

/// The fields of a signature that limit its use. Times are Unix times in seconds.
#[derive(Default)]
pub struct SignatureFields {
    signed_at: Option<f64>,
    expires_at: Option<f64>,
    lifetime: Option<Duration>,
    has_nonce: bool,
}

impl SignatureFields {
    /// Records the field `name` if it is relevant. `value` is decoded.
    pub fn add_field(&mut self, name: &str, value: &str) {
        if has_any_suffix(name, &["nonce"]) {
            self.has_nonce = true;
        } else if has_any_suffix(name, EXPIRY_SUFFIXES) || is_any_of(name, EXPIRY_NAMES) {
            self.add_expiry(value, SECOND);
        } else if has_any_suffix(name, WINDOW_SUFFIXES) {
            self.add_expiry(value, MILLISECOND);
        } else if has_any_suffix(name, &["signtime"]) {
            // Tencent's `start;end`: https://www.tencentcloud.com/document/product/436/7778
            self.add_expiry(value.rsplit(';').next().unwrap_or(value), SECOND);
        } else if has_any_suffix(name, &["policy"]) {
            self.add_policy(value);
        } else if is_signing_time_name(name)
            && let Some(time) = parse_server_time(value, SECOND).filter(|time| time.is_absolute)
        {
            self.signed_at = Some(time.value.as_secs_f64().max(self.signed_at.unwrap_or_default()));
        }
    }

    /// Returns the validity at the Unix time `now`. `default_lifetime` applies if none is stated.
    pub fn get_validity(&self, default_lifetime: Option<Duration>, now: Duration) -> Validity {
        let lifetime = match self.expires_at {
            Some(_) => self.lifetime,
            None => self.lifetime.or(default_lifetime),
        };
        let remaining_lifetime = lifetime.map(|lifetime| {
            // If the clocks disagree, the whole lifetime is still an upper bound.
            let expires_at = self.signed_at.map(|signed_at| signed_at + lifetime.as_secs_f64());
            let remaining = expires_at.and_then(|expires_at| get_time_until(expires_at, now));
            remaining.map_or(lifetime, |remaining| remaining.min(lifetime))
        });
        let time_to_expiry = self.expires_at.and_then(|expires_at| get_time_until(expires_at, now));
        Validity {
            time_to_expiry: time_to_expiry.into_iter().chain(remaining_lifetime).min(),
            is_single_use: self.has_nonce,
            is_signed: true,
        }
    }

    fn add_list<const N: usize>(&mut self, list: &str, separators: [char; N]) {
        for (name, value) in split_unquoted(list, separators).filter_map(split_key_value) {
            self.add_field(name, value);
        }
    }

    /// Records a date, or a lifetime in units of `unit`.
    fn add_expiry(&mut self, value: &str, unit: Duration) {
        // Azure allows a date without a time.
        let time =
            parse_server_time(value, unit).or_else(|| parse_date(&format!("{value}T00:00Z")));
        match time {
            Some(time) if time.is_absolute => self.add_expiry_time(time.value.as_secs_f64()),
            Some(time) if !time.value.is_zero() => {
                self.lifetime = Some(time.value.min(self.lifetime.unwrap_or(Duration::MAX)));
            }
            _ => {}
        }
    }

    fn add_expiry_time(&mut self, expires_at: f64) {
        self.expires_at = Some(expires_at.min(self.expires_at.unwrap_or(f64::MAX)));
    }

    /// Records the `DateLessThan` condition of a CloudFront custom policy.
    fn add_policy(&mut self, value: &str) {
        // CloudFront's base64 alphabet has `-`, `~` and `_` for `+`, `/` and `=`.
        let encoded = value.trim_end_matches('_').replace('-', "+").replace('~', "/");
        let policy = BASE64_STANDARD_NO_PAD.decode(encoded).unwrap_or_default();
        let mut fields = JsonScanner::new(&policy).skip_while(|field| field.key != b"DateLessThan");
        if let Some(expires_at) =
            fields.nth(1).and_then(|field| parse_decimal(field.value.as_text()?))
        {
            self.add_expiry_time(expires_at);
        }
    }
}

fn is_signing_time_name(name: &str) -> bool {
    let last_word = name.rsplit('-').next().unwrap_or(name);
    has_any_suffix(name, &["timestamp"]) || is_any_of(last_word, SIGNING_TIME_NAMES)
}
