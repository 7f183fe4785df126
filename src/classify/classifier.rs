//! Combines the parts of classification.

use std::time::{Duration, SystemTime};

use http::Method;
use http::header::{CONTENT_LENGTH, USER_AGENT};
use http::request::Parts;

use super::client_timeouts::ClientTimeoutEstimator;
use super::credential::{AmbiguousParameters, Credential};
use super::deadline::parse_client_timeout;
use super::graphql::{is_graphql_path, parse_graphql_request};
use super::model::{ModelCall, detect_model_call};
use super::parameters::{decode_percent, list_query_parameters};
use super::providers::OPERATION_HEADERS;
use super::request_view::{AccountSource, RequestView};
use super::retry_safety::{PostEffect, classify_retry_safety};
use super::signature::{get_form, parse_validity};
use crate::hash::{HashKey, SharedHashKey};
use crate::http_syntax::BodyView;
use crate::http_syntax::time::to_unix_time;
use crate::http_syntax::values::{get_header_text, get_media_type, parse_count};
use crate::pacing::{RequestInfo, RequestSize, RetrySafety};

/// The number of bytes at each end of a body that its fingerprint covers, so that the cost of
/// classification does not grow with the size of an upload.
const FINGERPRINT_SAMPLE_BYTES: usize = 512;
/// The prefixes of media types whose content is not text.
const BINARY_MEDIA_TYPES: &[&str] =
    &["audio/", "image/", "video/", "multipart/", "application/octet-stream", "application/pdf"];

/// The result of classification.
pub struct ClassifiedRequest<'a> {
    /// What pacing depends on.
    pub info: RequestInfo<'a>,
    /// Whether the response may be a GraphQL result, which can report a throttle under status 200.
    pub is_graphql: bool,
}

/// What a request's head shows about its credential.
pub struct CredentialInfo {
    /// The account's hash, which different credentials may share.
    pub account: Option<u64>,
    /// Whether a signature or a single-use proof forbids changing or repeating the request.
    pub is_bound_to_request: bool,
}

/// Classifies requests, and infers the timeouts of their clients.
pub struct Classifier {
    key: SharedHashKey,
    timeouts: ClientTimeoutEstimator,
}

impl Classifier {
    /// Creates a classifier that hashes credentials under `key`.
    pub fn new(key: impl Into<SharedHashKey>) -> Self {
        Self { key: key.into(), timeouts: ClientTimeoutEstimator::default() }
    }

    /// Classifies a request that arrived at `now`.
    pub fn classify_request<'a>(
        &self,
        request: RequestView<'a>,
        now: SystemTime,
    ) -> ClassifiedRequest<'a> {
        let RequestView { origin, client, head, body, .. } = request;
        let (now, key) = (to_unix_time(now), &self.key.get_key());
        let path = head.uri.path();
        let body_bytes = get_body_length(head, body);
        let media_type = if body_bytes > 0 { get_media_type(&head.headers) } else { "".into() };

        let is_post = head.method == Method::POST;
        let graphql = match body {
            BodyView::Complete(bytes) if is_post => {
                parse_graphql_request(head, &media_type, bytes, key)
            }
            _ => None,
        };
        let may_call_model = is_post && graphql.is_none();
        let call = may_call_model.then(|| detect_model_call(path, body, body_bytes)).flatten();
        let effect = match (graphql, &call) {
            (Some(operation), _) if operation.is_read_only => PostEffect::ReadOnly,
            (_, Some(call)) if call.is_inference => PostEffect::Inference,
            _ => PostEffect::Unknown,
        };
        let ModelCall { model, max_output_tokens, encoded_bytes, .. } = call.unwrap_or_default();
        let is_binary = BINARY_MEDIA_TYPES.iter().any(|prefix| media_type.starts_with(prefix));
        let encoded_bytes = if is_binary { body_bytes } else { encoded_bytes };

        let ambiguous_parameters = if request.has_static_limit {
            AmbiguousParameters::Exclude
        } else {
            AmbiguousParameters::Include
        };
        let credential = Credential::find_in(head, ambiguous_parameters, key, now);
        let form = get_form(&media_type, body.as_bytes());
        let validity = parse_validity(head, form, credential.validity, key, now);
        let timeouts = [
            parse_client_timeout(&head.headers, now),
            validity.time_to_expiry,
            self.timeouts.get_timeout(|| self.hash_job(client, origin, head, now), now),
        ];
        let retry_safety = if validity.is_single_use {
            RetrySafety::Never
        } else if request.retries_posts {
            classify_retry_safety(head, effect).max(RetrySafety::NotAfterServerError)
        } else {
            classify_retry_safety(head, effect)
        };

        let info = RequestInfo {
            origin,
            method: head.method.as_str(),
            path,
            operation: graphql
                .map(|operation| operation.hash)
                .or_else(|| hash_operation_header(head, key)),
            fingerprint: hash_fingerprint(head, body.as_bytes(), body_bytes, key),
            credential: hash_account(request, &credential, model.as_deref(), key),
            model,
            client,
            size: RequestSize { body_bytes, encoded_bytes, max_output_tokens },
            retry_safety,
            client_timeout: timeouts.into_iter().flatten().min(),
        };
        ClassifiedRequest { info, is_graphql: graphql.is_some() || is_graphql_path(path) }
    }

    /// Finds the credential of a request that arrived at `now`, without regard to its body.
    pub fn inspect_credential(&self, head: &Parts, now: SystemTime) -> CredentialInfo {
        let (now, key) = (to_unix_time(now), self.key.get_key());
        let credential = Credential::find_in(head, AmbiguousParameters::Include, &key, now);
        let validity = parse_validity(head, None, credential.validity, &key, now);
        CredentialInfo {
            account: credential.get_hash(),
            is_bound_to_request: validity.is_signed || validity.is_single_use,
        }
    }

    /// Records that a client disconnected after its request had been queued for `queue_time`.
    ///
    /// Returns the client's timeout if this disconnect is the first to confirm it.
    pub fn record_disconnect(
        &self,
        client: &str,
        origin: &str,
        head: &Parts,
        queue_time: Duration,
        now: SystemTime,
    ) -> Option<Duration> {
        let now = to_unix_time(now);
        self.timeouts.record_disconnect(self.hash_job(client, origin, head, now), queue_time, now)
    }

    /// Distinguishes the jobs that share a client name, since each has its own timeout.
    fn hash_job(&self, client: &str, origin: &str, head: &Parts, now: Duration) -> u64 {
        let key = self.key.get_key();
        let credential = Credential::find_in(head, AmbiguousParameters::Include, &key, now);
        let user_agent = get_header_text(&head.headers, USER_AGENT).unwrap_or_default();
        key.hash([client, origin, user_agent]) ^ credential.get_hash().unwrap_or_default()
    }
}

fn hash_account(
    request: RequestView,
    credential: &Credential,
    model: Option<&str>,
    key: &HashKey,
) -> Option<u64> {
    match (request.account, model) {
        (AccountSource::Credential, _) | (AccountSource::Model, None) => credential.get_hash(),
        (AccountSource::Model, Some(model)) => {
            let credential = credential.get_hash().unwrap_or_default().to_le_bytes();
            Some(key.hash([&credential, model.as_bytes()]))
        }
        (AccountSource::Header(name), _) => Some(key.hash([request.head.headers.get(name)?])),
        (AccountSource::QueryParameter(expected_name), _) => {
            let mut parameters = list_query_parameters(request.head);
            let (_, value) =
                parameters.find(|(name, _)| decode_percent(name) == **expected_name)?;
            Some(key.hash([&*decode_percent(value)]))
        }
        (AccountSource::Address, _) => None,
    }
}

fn hash_operation_header(head: &Parts, key: &HashKey) -> Option<u64> {
    if head.method != Method::POST {
        return None;
    }
    let (_, value) =
        head.headers.iter().find(|(name, _)| OPERATION_HEADERS.contains(&name.as_str()))?;
    Some(key.hash([value]))
}

fn hash_fingerprint(head: &Parts, body: &[u8], body_bytes: u64, key: &HashKey) -> u64 {
    let query = head.uri.query().unwrap_or_default();
    if query.is_empty() && body_bytes == 0 {
        return 0;
    }
    let (start, rest) = body.split_at(body.len().min(FINGERPRINT_SAMPLE_BYTES));
    let end = &rest[rest.len().saturating_sub(FINGERPRINT_SAMPLE_BYTES)..];
    key.hash([query.as_bytes(), &body_bytes.to_le_bytes(), start, end])
}

fn get_body_length(head: &Parts, body: BodyView) -> u64 {
    let available_bytes = body.as_bytes().len() as u64;
    if body.is_complete() {
        return available_bytes;
    }
    get_header_text(&head.headers, CONTENT_LENGTH).and_then(parse_count).unwrap_or(available_bytes)
}
