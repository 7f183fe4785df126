//! The claims of a JSON Web Token. The signature is not verified: the upstream does that.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Map, Value};

use super::parameters::has_any_suffix;
use super::parse_cache::ParseCache;
use crate::hash::HashKey;

/// The start of every JWT: `{"` in base64.
const JWT_PREFIX: &[u8] = b"eyJ";
/// The claims that identify the owner of a token that has a subject.
const OWNER_CLAIMS: &[&str] = &["iss", "sub", "azp", "client_id", "cid", "appid", "tid", "org_id"];
/// The suffixes of the claims that differ between two tokens of one owner.
const PER_TOKEN_CLAIMS: &[&str] = &[
    "iat",
    "exp",
    "nbf",
    "jti",
    "nonce",
    "timestamp",
    "time",
    "uri",
    "url",
    "path",
    "qsh",
    "hash",
];

/// What the payload of a JWT says about its owner and its validity.
#[derive(Clone, Copy)]
pub struct JwtClaims {
    /// A hash that is the same for every token of one owner.
    pub owner_hash: u64,
    /// A Unix time in seconds.
    pub expires_at: Option<f64>,
    /// Whether the token signs one request.
    pub is_single_use: bool,
}

impl JwtClaims {
    /// Returns `None` if `token` is not a JWT.
    #[inline]
    pub fn parse(token: &[u8], key: &HashKey) -> Option<Self> {
        static CACHE: ParseCache<Option<JwtClaims>> = ParseCache::new();
        let token = token.strip_prefix(JWT_PREFIX)?;
        CACHE.get_or_parse(key.hash([token]), || Self::decode_payload(token, key))
    }

    fn decode_payload(token: &[u8], key: &HashKey) -> Option<Self> {
        let payload = str::from_utf8(token).ok()?.split('.').nth(1)?;
        let payload = BASE64_URL_SAFE_NO_PAD.decode(payload.trim_end_matches('=')).ok()?;
        let claims: Map<String, Value> = serde_json::from_slice(&payload).ok()?;
        let has_subject = claims.contains_key("sub");
        let stable_claims = claims.iter().filter(|(name, _)| {
            if has_subject {
                OWNER_CLAIMS.contains(&name.as_str())
            } else {
                !has_any_suffix(name, PER_TOKEN_CLAIMS)
            }
        });
        Some(Self {
            owner_hash: key.hash(stable_claims.map(|(name, value)| format!("{name}={value}"))),
            expires_at: claims.get("exp").and_then(Value::as_f64),
            // An ID token also has a nonce, but is reusable.
            is_single_use: claims.contains_key("nonce") && !has_subject,
        })
    }
}
