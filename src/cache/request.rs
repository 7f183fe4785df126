//! The decisions for one request: what to send, what to return, and what to store.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{AGE, CONTENT_LENGTH, ETAG, IF_NONE_MATCH, LINK};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, request};

use super::flights::FlightGuard;
use super::headers::{
    Owner, allows_storing, copy_durable_headers, has_directive, has_plain_framing,
    merge_stored_headers,
};
use super::key::{Key, RequestKeys, derive_body_key, is_cacheable_request, is_in_key};
use super::origin::{CostClass, CostObserver, RequestKind};
use super::pagination::{PageRequest, Pagination, repeats_pagination};
use super::storage::{Entry, Record, ResponseCache};
use super::validator::{
    DIGEST_HEADER, EtagHasher, Validator, decode_body, get_opaque_tag, is_manifest_path,
};
use crate::http_syntax::values::{get_header_text, parse_count};

/// How long a request waits for an identical one, after which it still has to be sent.
const REVALIDATION_WAIT: Duration = Duration::from_secs(1);
/// How long it waits under `cache_ttl`, where the other request's response serves it too. This is
/// well below 5 s, the shortest usual client timeout.
const MERGE_WAIT: Duration = Duration::from_secs(3);
/// The statuses with which a server may show that it does not support `If-None-Match`.
const UNSUPPORTED_STATUSES: [StatusCode; 3] =
    [StatusCode::BAD_REQUEST, StatusCode::PRECONDITION_FAILED, StatusCode::NOT_IMPLEMENTED];

/// A request for an upstream whose host has the cache on.
#[derive(Clone, Copy)]
pub struct RequestView<'a> {
    /// The scheme, host and any non-default port.
    pub origin: &'a str,
    /// Whether the client is on this machine.
    pub is_local: bool,
    /// The method, target and headers.
    pub head: &'a request::Parts,
    /// The hash of the request's account, if it has a credential. It is never part of a key.
    pub account: Option<u64>,
}

/// A GET that may use the cache. Call [`look_up`](Self::look_up), then for a revalidation
/// [`finish_revalidation`](Self::finish_revalidation), and pass any new response to a recorder.
pub struct CacheRequest {
    pub(super) cache: Arc<ResponseCache>,
    observer: CostObserver,
    keys: RequestKeys,
    hasher: EtagHasher,
    page: PageRequest,
    ttl: Duration,
    /// Whether the client asks that the origin be consulted, whatever the `ttl`.
    requires_validation: bool,
    /// The origin's generation before the request was sent.
    generation: u64,
}

/// What the cache has for a request.
pub enum Lookup {
    /// A response that is within `cache_ttl`.
    Hit(Response<Bytes>),
    /// A response that the origin must confirm.
    Revalidate(Revalidation),
    /// Nothing that could save quota.
    Miss,
}

/// A stored response, and how to ask the origin about it.
pub struct Revalidation {
    /// Whether the request need not wait for an exhausted quota.
    pub is_expected_free: bool,
    pub(super) record: Arc<Record>,
    body: Bytes,
    owner: Owner,
    /// The value of `If-None-Match`, or `None` for a HEAD.
    etag: Option<HeaderValue>,
}

/// What the response to a revalidation means.
pub enum RevalidationResult {
    /// The client gets this response, which has the stored body.
    Confirmed(Response<Bytes>),
    /// The client gets the origin's response.
    Replaced,
    /// The client's own request must be sent.
    Inconclusive,
}

impl RequestView<'_> {
    /// Creates the observer of the request. One that bypasses the cache changes the counts too.
    pub fn create_observer(self, cache: &ResponseCache) -> CostObserver {
        let class = match self.account {
            _ if is_manifest_path(self.head.uri.path()) => CostClass::Manifest,
            Some(_) => CostClass::AuthenticatedEtag,
            None => CostClass::AnonymousEtag,
        };
        CostObserver { origin: cache.get_origin(self.origin), class, account: self.account }
    }
}

impl Revalidation {
    /// Returns the kind of request that [`Self::build_head`] builds.
    pub fn get_kind(&self) -> RequestKind {
        if self.etag.is_some() { RequestKind::Conditional } else { RequestKind::Head }
    }

    /// Returns what to send in place of the client's `head`.
    pub fn build_head(&self, head: &request::Parts) -> request::Parts {
        let mut head = head.clone();
        match &self.etag {
            Some(etag) => _ = head.headers.insert(IF_NONE_MATCH, etag.clone()),
            None => head.method = Method::HEAD,
        }
        head
    }
}

impl CacheRequest {
    /// Returns `None` if the request bypasses the cache. A `ttl` of zero always revalidates.
    pub fn new(
        cache: &Arc<ResponseCache>,
        request: RequestView<'_>,
        ttl: Duration,
    ) -> Option<Self> {
        let RequestView { origin, is_local, head, .. } = request;
        if !is_cacheable_request(head) || cache.get_max_body_bytes() == 0 {
            return None;
        }
        let observer = request.create_observer(cache);
        let generation = observer.origin.lock().generation;
        Some(Self {
            cache: cache.clone(),
            observer,
            keys: RequestKeys::new(&cache.secret, origin, is_local, head),
            hasher: EtagHasher::new(head),
            page: PageRequest::parse(head),
            ttl,
            requires_validation: has_directive(&head.headers, "no-cache")
                || has_directive(&head.headers, "max-age=0"),
            generation,
        })
    }

    /// Waits briefly for an identical request that is in progress. Returns the guards for which
    /// later ones wait, if this is the first.
    pub async fn join_flights(&self, read_clock: fn() -> SystemTime) -> Vec<FlightGuard> {
        let mut guards = Vec::new();
        for (key, timeout) in self.list_flights() {
            if self.find_fresh_entry(read_clock()).is_none() {
                guards.extend(self.cache.flights.join_flight(key, timeout).await);
            }
        }
        guards
    }

    /// Returns what is stored for the request.
    pub fn look_up(&self, now: SystemTime) -> Lookup {
        if let Some((record, body, age)) = self.find_fresh_entry(now) {
            return Lookup::Hit(self.build_hit(&record, body, age));
        }
        let private = self.plan_revalidation(now, self.keys.private, Owner::SameCredential);
        let revalidation = private
            .or_else(|| self.plan_revalidation(now, self.keys.shared, Owner::OtherCredential));
        revalidation.map_or(Lookup::Miss, Lookup::Revalidate)
    }

    /// Interprets the origin's `response` to `revalidation`.
    pub fn finish_revalidation<B>(
        &self,
        now: SystemTime,
        revalidation: Revalidation,
        response: &Response<B>,
    ) -> RevalidationResult {
        let Revalidation { record, body, owner, etag, .. } = revalidation;
        let (status, fresh) = (response.status(), response.headers());
        let is_confirmed = match &etag {
            Some(_) if UNSUPPORTED_STATUSES.contains(&status) => {
                // Another credential may itself be the cause.
                if owner == Owner::SameCredential {
                    self.suspend_revalidation(now);
                }
                false
            }
            Some(_) if status != StatusCode::NOT_MODIFIED => return RevalidationResult::Replaced,
            Some(etag) => {
                self.confirms_etag(now, etag, owner, fresh)
                    && self.confirms_pagination(&record.headers, fresh)
            }
            None => {
                status == StatusCode::OK
                    && fresh.get(DIGEST_HEADER) == record.headers.get(DIGEST_HEADER)
            }
        };
        if !is_confirmed {
            return RevalidationResult::Inconclusive;
        }
        let mut merged = merge_stored_headers(response, &record.headers, owner).map(|()| body);
        let headers = merged.headers_mut();
        // A server may mark its ETag as weak only where it compresses a body.
        if let Some(etag) = etag {
            headers.insert(ETAG, etag);
        }
        if allows_storing(headers, is_in_key) {
            let has_link = headers.contains_key(LINK);
            self.insert_record(Record {
                headers: copy_durable_headers(headers),
                pagination: if has_link { Pagination::Present } else { record.pagination },
                received_at: now,
                generation: self.generation,
                ..*record
            });
        } else {
            self.cache.insert_entry(self.keys.private, Entry::Unstorable);
        }
        let parameters = format!("fwd=stale; fwd-status={}", status.as_u16());
        RevalidationResult::Confirmed(add_cache_headers(merged, &parameters))
    }

    /// Returns whether the origin has a quota, and does not charge it for this request's revalidation.
    pub fn is_revalidation_free(&self) -> bool {
        self.observer.origin.lock().saves_quota(self.observer.class)
    }

    /// Returns whether to record the body of a new `response`.
    pub(super) fn accept_response<B>(&self, now: SystemTime, response: &Response<B>) -> bool {
        let (status, headers) = (response.status(), response.headers());
        if status != StatusCode::OK {
            // A throttle or an outage says nothing about the resource.
            let is_transient = status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error();
            if !is_transient {
                self.cache.insert_entry(self.keys.private, Entry::Unstorable);
            }
            return false;
        }
        let may_revalidate = (headers.contains_key(ETAG) || headers.contains_key(DIGEST_HEADER))
            && self.observer.origin.lock().get_cost(self.observer.class).is_worthwhile(now);
        let is_accepted = (may_revalidate || !self.ttl.is_zero())
            && allows_storing(headers, is_in_key)
            && has_plain_framing(response);
        if !is_accepted {
            self.record_unstorable();
        }
        is_accepted
    }

    /// Stores a complete 200, if it can be used again.
    pub(super) fn store_response(&self, received_at: SystemTime, headers: &HeaderMap, body: Bytes) {
        let (validator, pagination) = match decode_body(headers, &body) {
            Some(decoded) => {
                let validator = self.hasher.find_validator(headers, &decoded);
                let has_github_etag = validator.is_some_and(Validator::is_github_etag);
                (validator, self.page.classify_response(headers, &decoded, has_github_etag))
            }
            None => (None, Pagination::Possible),
        };
        let can_confirm = {
            let mut origin = self.observer.origin.lock();
            origin.has_hash_etags |= matches!(validator, Some(Validator::HashEtag(_)));
            validator.is_some_and(|validator| origin.can_confirm(validator, pagination))
        };
        if !can_confirm && self.ttl.is_zero() {
            return self.record_unstorable();
        }
        let is_shared = validator.is_some_and(Validator::is_hash);
        let parent_key = if is_shared { self.keys.shared } else { self.keys.private };
        let body_key = derive_body_key(parent_key, &body);
        // One credential has seen the body change, so the old one is outdated for all who had it.
        if let Some(Entry::Record(previous)) = self.cache.get_entry(self.keys.private)
            && previous.body_key != body_key
        {
            self.cache.remove_entry(previous.body_key);
        }
        self.cache.insert_entry(body_key, Entry::Body(body));
        self.insert_record(Record {
            headers: copy_durable_headers(headers),
            body_key,
            validator,
            pagination,
            received_at,
            generation: self.generation,
        });
    }

    /// Records that a 200 was not stored, so that identical requests do not wait for one another.
    pub(super) fn record_unstorable(&self) {
        self.cache.insert_entry(self.keys.private, Entry::Unstorable);
        self.cache.insert_entry(self.keys.shared, Entry::Unstorable);
    }

    /// Lists the keys under which another request may store something for this one.
    fn list_flights(&self) -> Vec<(Key, Duration)> {
        let RequestKeys { private, shared } = self.keys;
        let may_hit = !self.ttl.is_zero() && !self.requires_validation;
        let private_wait = if may_hit { MERGE_WAIT } else { REVALIDATION_WAIT };
        match (self.cache.get_entry(private), self.cache.get_entry(shared)) {
            (Some(Entry::Unstorable), _) | (None, Some(Entry::Unstorable)) => Vec::new(),
            (_, Some(Entry::Private | Entry::Unstorable)) => vec![(private, private_wait)],
            _ if may_hit => vec![(private, private_wait), (shared, REVALIDATION_WAIT)],
            _ => vec![(shared, REVALIDATION_WAIT)],
        }
    }

    /// Returns the record and the body that are within the `ttl`, and their age.
    fn find_fresh_entry(&self, now: SystemTime) -> Option<(Arc<Record>, Bytes, Duration)> {
        if self.ttl.is_zero() || self.requires_validation {
            return None;
        }
        let (record, body) = self.cache.get_response(self.keys.private)?;
        let age = now.duration_since(record.received_at).ok().filter(|&age| age < self.ttl)?;
        (record.generation == self.observer.origin.lock().generation).then_some((record, body, age))
    }

    fn build_hit(&self, record: &Record, body: Bytes, age: Duration) -> Response<Bytes> {
        let mut response = Response::new(body);
        *response.headers_mut() = record.headers.clone();
        let initial_age = get_header_text(&record.headers, AGE).and_then(parse_count).unwrap_or(0);
        response.headers_mut().insert(AGE, (initial_age + age.as_secs()).into());
        add_cache_headers(response, &format!("hit; ttl={}", (self.ttl - age).as_secs()))
    }

    fn plan_revalidation(&self, now: SystemTime, key: Key, owner: Owner) -> Option<Revalidation> {
        let (record, body) = self.cache.get_response(key)?;
        let validator = record.validator?;
        let is_expected_free = {
            let mut origin = self.observer.origin.lock();
            let cost = *origin.get_cost(self.observer.class);
            let is_useful =
                cost.is_worthwhile(now) && origin.can_confirm(validator, record.pagination);
            is_useful.then(|| cost.bypasses_quota(now))?
        };
        let etag = match (validator, owner) {
            (Validator::ManifestDigest, _) => None,
            (_, Owner::SameCredential) => Some(record.headers.get(ETAG)?.clone()),
            (Validator::HashEtag(scheme), Owner::OtherCredential) => {
                let decoded = decode_body(&record.headers, &body)?;
                Some(self.hasher.compute_etag(scheme, &decoded, record.headers.get(ETAG)?)?)
            }
            (Validator::OpaqueEtag, Owner::OtherCredential) => return None,
        };
        Some(Revalidation { is_expected_free, record, body, owner, etag })
    }

    /// Returns whether a 304 with `headers` is about `sent_etag`.
    fn confirms_etag(
        &self,
        now: SystemTime,
        sent_etag: &HeaderValue,
        owner: Owner,
        headers: &HeaderMap,
    ) -> bool {
        // Some servers omit the ETag. That is not enough to give a body to another credential.
        let is_confirmed = headers.get(ETAG).map_or(owner == Owner::SameCredential, |etag| {
            get_opaque_tag(etag) == get_opaque_tag(sent_etag)
        });
        if !is_confirmed {
            self.suspend_revalidation(now);
        }
        is_confirmed
    }

    /// Returns whether a 304 with the `fresh` headers has the pagination headers of the 200.
    fn confirms_pagination(&self, stored: &HeaderMap, fresh: &HeaderMap) -> bool {
        let is_confirmed = repeats_pagination(stored, fresh);
        if fresh.contains_key(LINK) || !is_confirmed {
            self.observer.origin.lock().repeats_link.get_or_insert(is_confirmed);
        }
        is_confirmed
    }

    fn suspend_revalidation(&self, now: SystemTime) {
        self.observer.origin.lock().get_cost(self.observer.class).suspend(now);
    }

    fn insert_record(&self, record: Record) {
        let is_shared = record.validator.is_some_and(Validator::is_hash);
        let entry = Entry::Record(Arc::new(record));
        self.cache.insert_entry(self.keys.private, entry.clone());
        self.cache.insert_entry(self.keys.shared, if is_shared { entry } else { Entry::Private });
    }
}

/// Adds the body's length, and `Cache-Status` (RFC 9211) with `parameters`.
fn add_cache_headers(mut response: Response<Bytes>, parameters: &str) -> Response<Bytes> {
    let length = response.body().len();
    let headers = response.headers_mut();
    headers.insert(CONTENT_LENGTH, length.into());
    if let Ok(status) = format!("paceline; {parameters}").try_into() {
        headers.append("cache-status", status);
    }
    response
}
