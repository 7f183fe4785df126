//! The stable part of a credential, which may be signed again for every request.

use std::time::Duration;

use super::deadline::get_time_until;
use super::jwt::JwtClaims;
use super::parameters::{decode_percent, has_any_suffix, is_any_of};
use super::providers::{DEFAULT_SIGNATURE_LIFETIME, SINGLE_USE_SCHEMES};
use super::signature::{SignatureFields, Validity};
use crate::hash::HashKey;
use crate::http_syntax::values::{split_key_value, split_unquoted};

/// Substrings of the names of schemes that sign each request.
const SIGNING_SCHEMES: &[&str] = &["hmac", "sign", "sharedkey", "aws", "apiauth"];
/// The suffixes of the parameters that hold a signature.
const SIGNATURE_SUFFIXES: &[&str] = &["signature", "sig", "mac", "response"];
/// The suffixes of the parameters that name a signer: `keyId`, `oauth_consumer_key`, `Credential`.
const SIGNER_SUFFIXES: &[&str] = &["id", "key", "token", "credential", "username", "user", "skn"];

/// The owner of a credential and its validity.
pub struct Identity {
    pub owner_hash: u64,
    pub validity: Validity,
}

/// Parses a bare secret, or one after a scheme as in `Authorization`. `now` is a Unix time.
pub fn parse_credential(text: &str, key: &HashKey, now: Duration) -> Identity {
    let (scheme, secret) = text.split_once(' ').unwrap_or(("", text));
    let secret = secret.trim_ascii();
    if let Some(claims) = JwtClaims::parse(secret.as_bytes(), key) {
        let validity = Validity {
            time_to_expiry: claims.expires_at.and_then(|expiry| get_time_until(expiry, now)),
            is_single_use: claims.is_single_use,
            is_signed: false,
        };
        return Identity { owner_hash: claims.owner_hash, validity };
    }
    if is_any_of(scheme, &["", "bearer", "basic"]) {
        return Identity { owner_hash: key.hash([secret]), validity: Validity::default() };
    }
    if let Some(identity) = parse_signature_parameters(secret, key, now) {
        return identity;
    }

    // `AWS id:signature`, `ApiKey id:secret`, a signature alone or a secret alone.
    let scheme = scheme.to_ascii_lowercase();
    let is_signed = SIGNING_SCHEMES.iter().any(|word| scheme.contains(word));
    let id = match secret.split_once(':') {
        Some((id, _)) => id,
        None if is_signed => "",
        None => secret,
    };
    let validity = Validity {
        time_to_expiry: is_signed.then_some(DEFAULT_SIGNATURE_LIFETIME),
        is_single_use: SINGLE_USE_SCHEMES.contains(&scheme.as_str()),
        is_signed,
    };
    Identity { owner_hash: key.hash([id]), validity }
}

/// Returns `None` unless `secret` is a list of parameters that includes a signature.
fn parse_signature_parameters(secret: &str, key: &HashKey, now: Duration) -> Option<Identity> {
    let secret = decode_percent(secret);
    let parameters = || split_unquoted(&secret, [',', ';', '&']).filter_map(split_key_value);
    // The length excludes the padding of a base64 secret, which resembles a parameter.
    parameters()
        .find(|(name, value)| has_any_suffix(name, SIGNATURE_SUFFIXES) && value.len() > 1)?;

    let mut owner_hash = 0_u64;
    let mut fields = SignatureFields::default();
    for (name, value) in parameters() {
        fields.add_field(name, value);
        if has_any_suffix(name, SIGNER_SUFFIXES) {
            owner_hash = owner_hash.wrapping_add(key.hash([strip_credential_scope(name, value)]));
        }
    }
    let validity = fields.get_validity(Some(DEFAULT_SIGNATURE_LIFETIME), now);
    Some(Identity { owner_hash, validity })
}

/// Returns `value` without the date and region that follow the key's id in a `Credential`.
pub fn strip_credential_scope<'a>(name: &str, value: &'a str) -> &'a str {
    match value.split_once('/') {
        Some((key_id, _)) if has_any_suffix(name, &["credential"]) => key_id,
        _ => value,
    }
}
