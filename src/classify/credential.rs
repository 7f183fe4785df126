//! Finds the values that identify a request's account.
//!
//! A value that changes with every request would give each request its own account, and so no
//! pacing at all. An ambiguous name therefore counts only if the request has no unambiguous one.

use std::time::Duration;

use http::header::COOKIE;
use http::request::Parts;

use super::authorization::{Identity, parse_credential, strip_credential_scope};
use super::jwt::JwtClaims;
use super::parameters::{decode_percent, has_any_suffix, is_any_of, list_query_parameters};
use super::providers::ACCOUNT_SELECTOR_HEADERS;
use super::signature::Validity;
use crate::hash::HashKey;
use crate::http_syntax::values::get_value_text;

/// The suffixes of the unambiguous names of credentials, in both headers and queries.
const CREDENTIAL_SUFFIXES: &[&str] = &[
    "authorization",
    "apikey",
    "apitoken",
    "accesskey",
    "accesskeyid",
    "accesstoken",
    "authkey",
    "authtoken",
    "appkey",
    "applicationkey",
    "consumerkey",
    "subscriptionkey",
    "privatetoken",
    "jobtoken",
    "amzcredential",
    "googcredential",
    "osscredential",
];
/// The suffixes of every header name that may be a credential.
const CANDIDATE_HEADER_SUFFIXES: &[&str] = &["authorization", "key", "token", "client-id"];
/// Query parameters that are credentials on some APIs and ordinary arguments on others.
const AMBIGUOUS_PARAMETERS: &[&str] = &["key", "token", "appid", "app_id", "client_id"];
/// Substrings that mark a `-key` or `-token` header as specific to one request.
const PER_REQUEST_WORDS: &[&str] = &[
    "idempoten",
    "websocket",
    "srf",
    "captcha",
    "request",
    "trace",
    "continu",
    "next",
    "page",
    "sync",
    "lock",
    "cache",
    "partition",
    "encryption",
];
/// The suffixes of the names of session cookies.
const SESSION_COOKIE_SUFFIXES: &[&str] =
    &["session", "sessionid", "sessid", "sess", "sid", "token", "auth"];
/// A longer cookie is not an id but the session itself, encrypted again for each response.
const MAX_SESSION_ID_BYTES: usize = 128;

/// How certain it is that a value identifies the account.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Confidence {
    Cookie,
    Low,
    High,
}

/// Whether a query parameter that only resembles a credential may identify the account.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AmbiguousParameters {
    Include,
    /// If a configured limit applies, since varying such a parameter would exceed that limit.
    Exclude,
}

/// The values of the highest confidence that identify a request's account.
#[derive(Default)]
pub struct Credential {
    selected: Option<(Confidence, u64)>,
    pub validity: Validity,
}

impl Credential {
    /// Searches the headers and the query. `now` is a Unix time.
    pub fn find_in(
        head: &Parts,
        ambiguous_parameters: AmbiguousParameters,
        key: &HashKey,
        now: Duration,
    ) -> Self {
        let mut credential = Self::default();
        let mut add_value = |confidence, text: &str| {
            credential.add_identity(confidence, parse_credential(text, key, now));
        };
        for (name, value) in &head.headers {
            let get_text = || get_value_text(value).filter(|text| !text.is_empty());
            if name == COOKIE {
                for session_id in list_session_ids(get_text().unwrap_or_default(), key) {
                    add_value(Confidence::Cookie, session_id);
                }
            } else if let Some(confidence) = classify_header(name.as_str())
                && let Some(text) = get_text()
            {
                add_value(confidence, text);
            }
        }
        for (name, value) in list_query_parameters(head) {
            if let Some(confidence) = classify_parameter(name, ambiguous_parameters) {
                add_value(confidence, strip_credential_scope(name, &decode_percent(value)));
            }
        }
        credential
    }

    /// Returns a keyed hash that is the same for all requests of the account.
    pub fn get_hash(&self) -> Option<u64> {
        self.selected.map(|(_, hash)| hash)
    }

    fn add_identity(&mut self, confidence: Confidence, identity: Identity) {
        match &mut self.selected {
            Some((selected, _)) if *selected > confidence => {}
            Some((selected, hash)) if *selected == confidence => {
                // A sum does not depend on the order of the headers.
                *hash = hash.wrapping_add(identity.owner_hash);
                self.validity = self.validity.intersect(identity.validity);
            }
            _ => {
                self.selected = Some((confidence, identity.owner_hash));
                self.validity = identity.validity;
            }
        }
    }
}

fn classify_header(name: &str) -> Option<Confidence> {
    if ACCOUNT_SELECTOR_HEADERS.contains(&name) {
        return Some(Confidence::High);
    }
    let is_candidate = CANDIDATE_HEADER_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
    if !is_candidate || name == "proxy-authorization" {
        None
    } else if has_any_suffix(name, CREDENTIAL_SUFFIXES) {
        Some(Confidence::High)
    } else {
        PER_REQUEST_WORDS.iter().all(|word| !name.contains(word)).then_some(Confidence::Low)
    }
}

fn classify_parameter(name: &str, ambiguous_parameters: AmbiguousParameters) -> Option<Confidence> {
    if has_any_suffix(name, CREDENTIAL_SUFFIXES) {
        return Some(Confidence::High);
    }
    let is_included = ambiguous_parameters == AmbiguousParameters::Include;
    (is_included && is_any_of(name, AMBIGUOUS_PARAMETERS)).then_some(Confidence::Low)
}

/// Returns the stable part of each session cookie.
fn list_session_ids<'a>(cookies: &'a str, key: &HashKey) -> impl Iterator<Item = &'a str> {
    cookies.split(';').filter_map(|cookie| {
        let (name, value) = cookie.trim_ascii().split_once('=')?;
        if !has_any_suffix(name, SESSION_COOKIE_SUFFIXES) || has_any_suffix(name, &["srftoken"]) {
            None
        } else if JwtClaims::parse(value.as_bytes(), key).is_some() {
            Some(value)
        } else {
            // A dot precedes a timestamp, a signature or a server's name.
            value.split('.').find(|id| !id.is_empty()).filter(|id| id.len() <= MAX_SESSION_ID_BYTES)
        }
    })
}
