//! The decisions, with the test as the origin and the clock.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Request, Response};
use proptest::prelude::*;

use super::key::RequestKeys;
use super::*;
use crate::rate_headers::{Quota, RateLimitInfo, ServerTime};
use crate::test_support::create_seeded_config;

type Fields<'a> = &'a [(&'a str, &'a str)];

const ORIGIN: &str = "https://api.test";
const TTL: Duration = Duration::from_mins(1);
const BODY: &str = r#"{"id":1}"#;
const FIRST_USER: Fields = &[("accept", "*/*"), ("authorization", "Bearer a")];
const SECOND_USER: Fields = &[("accept", "*/*"), ("authorization", "Bearer b")];
const OPAQUE_ETAG: (&str, &str) = ("etag", "\"v1\"");
/// From `printf '*/*:Bearer a:{"id":1}' | sha256sum`.
const HASH_ETAG: (&str, &str) =
    ("etag", "W/\"11906b11129e3e6b71917f0abcca8cd79bc75e51491c0537a3d94e2dfc663fe3\"");

struct Fixture {
    cache: Arc<ResponseCache>,
    now: SystemTime,
    ttl: Duration,
    is_local: bool,
    target: String,
}

impl Fixture {
    fn new(ttl: Duration) -> Self {
        let (cache, now) = (ResponseCache::new(1 << 20), SystemTime::UNIX_EPOCH);
        Self { cache, now, ttl, is_local: true, target: "/".into() }
    }

    fn create_request(&self, fields: Fields) -> Option<CacheRequest> {
        let head = &build_head(&self.target, fields);
        let view = RequestView { origin: ORIGIN, is_local: self.is_local, head, account: Some(1) };
        CacheRequest::new(&self.cache, view, self.ttl)
    }

    fn start_recording(&self, request: Fields, response: Fields) -> Option<Box<BodyRecorder>> {
        let mut response = build_response(200, response);
        *response.version_mut() = http::Version::HTTP_2;
        BodyRecorder::start(self.create_request(request)?, self.now, &response, Vec::new())
    }

    fn store_response(&self, request: Fields, response: Fields, body: impl AsRef<[u8]>) {
        let recorder = self.start_recording(request, response);
        let recorder = recorder.and_then(|recorder| recorder.push_chunk(body.as_ref()));
        recorder.into_iter().for_each(BodyRecorder::finish);
    }

    fn look_up(&self, fields: Fields) -> Lookup {
        self.create_request(fields).unwrap().look_up(self.now)
    }

    fn is_miss(&self, fields: Fields) -> bool {
        matches!(self.look_up(fields), Lookup::Miss)
    }

    fn is_hit(&self, fields: Fields) -> bool {
        matches!(self.look_up(fields), Lookup::Hit(_))
    }

    /// Answers a revalidation with a 304 that has `fields`, and by default the ETag that was sent.
    fn revalidate(&self, request: Fields, fields: Fields) -> Option<Response<Bytes>> {
        let Lookup::Revalidate(revalidation) = self.look_up(request) else { panic!("not stored") };
        let sent_etag =
            revalidation.build_head(&build_head("/", &[])).headers["if-none-match"].clone();
        let mut response = build_response(304, fields);
        response.headers_mut().entry("etag").or_insert(sent_etag);
        match self.create_request(request)?.finish_revalidation(self.now, revalidation, &response) {
            RevalidationResult::Confirmed(response) => Some(response),
            _ => None,
        }
    }
}

fn build_headers(fields: Fields) -> HeaderMap {
    fields.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

fn build_head(target: &str, fields: Fields) -> Parts {
    let (mut head, ()) = Request::get(target).body(()).unwrap().into_parts();
    head.headers = build_headers(fields);
    head
}

fn build_response(status: u16, fields: Fields) -> Response<()> {
    let mut response = Response::builder().status(status).body(()).unwrap();
    *response.headers_mut() = build_headers(fields);
    response
}

#[test]
fn confirmation_has_the_stored_body_and_the_fresh_headers() {
    let fixture = Fixture::new(Duration::ZERO);
    let json = ("content-type", "application/json");
    let outdated = [("x-ratelimit-remaining", "9"), ("x-request-id", "1"), ("x-version", "1")];
    let stored = [&[OPAQUE_ETAG, json, ("x-scopes", "repo")], &outdated[..]].concat();
    fixture.store_response(FIRST_USER, &stored, BODY);
    let fresh = [("x-version", "2"), ("content-type", "text/html"), ("content-length", "0")];
    let response = fixture.revalidate(FIRST_USER, &fresh).unwrap();
    let expected = [
        OPAQUE_ETAG,
        json,
        ("x-scopes", "repo"),
        ("x-version", "2"),
        ("content-length", "8"),
        ("cache-status", "paceline; fwd=stale; fwd-status=304"),
    ];
    assert_eq!(*response.headers(), build_headers(&expected));
    assert_eq!((response.status().as_u16(), response.body()), (200, &Bytes::from(BODY)));
}

#[test]
fn opaque_etag_serves_only_identical_credentials() {
    let fixture = Fixture::new(TTL);
    for name in ["authorization", "cookie", "x-api-key", "x-unheard-of"] {
        fixture.store_response(&[(name, "id:secret")], &[OPAQUE_ETAG], BODY);
        assert!(fixture.is_hit(&[(name, "id:secret"), ("traceparent", "1")]));
        assert!(fixture.is_miss(&[(name, "id:guess")]) && fixture.is_miss(&[]), "{name}");
    }
}

#[test]
fn hash_etag_serves_another_credential_without_its_headers_and_only_after_confirmation() {
    let fixture = Fixture::new(TTL);
    fixture.store_response(
        FIRST_USER,
        &[HASH_ETAG, ("x-oauth-scopes", "admin"), ("content-disposition", "inline")],
        BODY,
    );
    let response = fixture.revalidate(SECOND_USER, &[]).unwrap();
    assert!(response.body() == BODY && !response.headers().contains_key("x-oauth-scopes"));
    assert_eq!(response.headers()["content-disposition"], "inline");
    assert_ne!(response.headers()["etag"], HASH_ETAG.1);

    let third_user = &[("accept", "*/*"), ("authorization", "Bearer c")];
    assert!(fixture.revalidate(third_user, &[HASH_ETAG]).is_none());
}

#[test]
fn local_and_remote_clients_share_nothing() {
    let mut fixture = Fixture::new(TTL);
    fixture.store_response(FIRST_USER, &[HASH_ETAG], BODY);
    fixture.is_local = false;
    assert!(fixture.is_miss(FIRST_USER) && fixture.is_miss(SECOND_USER));
}

#[test]
fn partial_and_conditional_requests_bypass_the_cache() {
    for field in [
        ("range", "bytes=0-1"),
        ("if-none-match", "\"a\""),
        ("if-modified-since", "Thu, 01 Jan 2026 00:00:00 GMT"),
        ("cache-control", "max-age=5, No-Store"),
        ("upgrade", "websocket"),
    ] {
        assert!(Fixture::new(TTL).create_request(&[field]).is_none(), "{field:?}");
    }
}

#[test]
fn responses_that_forbid_it_or_are_incomplete_are_not_stored() {
    for field in [
        ("set-cookie", "a=b"),
        ("cache-control", "private, no-store"),
        ("vary", "accept, *"),
        ("vary", "X-Request-Id"),
        ("content-type", "text/event-stream"),
        ("trailer", "x-checksum"),
        ("transfer-encoding", "gzip, chunked"),
        ("content-length", "9"),
    ] {
        let fixture = Fixture::new(TTL);
        fixture.store_response(FIRST_USER, &[OPAQUE_ETAG, field], BODY);
        assert!(fixture.is_miss(FIRST_USER), "{field:?}");
    }
    let fixture = Fixture::new(TTL);
    let (request, close_delimited) =
        (fixture.create_request(&[]).unwrap(), build_response(200, &[]));
    assert!(BodyRecorder::start(request, fixture.now, &close_delimited, Vec::new()).is_none());
}

#[test]
fn etag_that_may_not_cover_the_body_is_not_used() {
    let mut fixture = Fixture::new(Duration::ZERO);
    fixture.store_response(FIRST_USER, &[OPAQUE_ETAG], r#"{"url":"https://a.test/?token=1"}"#);
    assert!(fixture.is_miss(FIRST_USER));

    fixture.store_response(FIRST_USER, &[OPAQUE_ETAG], BODY);
    assert!(!fixture.is_miss(FIRST_USER));
    fixture.target = "/other".into();
    fixture.store_response(FIRST_USER, &[HASH_ETAG], BODY);
    fixture.target = "/".into();
    assert!(fixture.is_miss(FIRST_USER));
}

#[test]
fn unsupported_condition_is_not_passed_on_or_sent_again() {
    let fixture = Fixture::new(Duration::ZERO);
    fixture.store_response(FIRST_USER, &[OPAQUE_ETAG], BODY);
    let request = fixture.create_request(FIRST_USER).unwrap();
    let Lookup::Revalidate(revalidation) = request.look_up(fixture.now) else {
        panic!("not stored")
    };
    let result = request.finish_revalidation(fixture.now, revalidation, &build_response(412, &[]));
    assert!(matches!(result, RevalidationResult::Inconclusive) && fixture.is_miss(FIRST_USER));
}

#[test]
fn page_is_revalidated_only_where_a_304_has_its_link() {
    let [old_link, new_link] = ["</2>; rel=last", "</3>; rel=last"].map(|link| ("link", link));
    for repeats_link in [true, false] {
        let mut fixture = Fixture::new(Duration::ZERO);
        fixture.target = "/?per_page=2".into();
        fixture.store_response(FIRST_USER, &[OPAQUE_ETAG], "[1,2]");
        assert!(fixture.is_miss(FIRST_USER));

        fixture.store_response(FIRST_USER, &[OPAQUE_ETAG, old_link], "[1,2]");
        let response = fixture.revalidate(FIRST_USER, &[new_link][..repeats_link.into()]);
        let link = response.map(|response| response.headers()["link"].clone());
        assert_eq!(link, repeats_link.then(|| new_link.1.parse().unwrap()));
        assert_eq!(fixture.is_miss(FIRST_USER), !repeats_link);

        fixture.store_response(FIRST_USER, &[OPAQUE_ETAG], "[1,2]");
        assert_eq!(fixture.is_miss(FIRST_USER), !repeats_link);
    }
}

#[test]
fn count_that_a_304_states_needs_no_second_request() {
    let fixture = Fixture::new(Duration::ZERO);
    fixture.store_response(FIRST_USER, &[OPAQUE_ETAG, ("x-message-count", "4")], BODY);
    let response = fixture.revalidate(FIRST_USER, &[("x-message-count", "3")]).unwrap();
    assert_eq!(response.headers()["x-message-count"], "3");
}

#[test]
fn freshness_ends_at_the_ttl_and_a_confirmation_renews_it() {
    let mut fixture = Fixture::new(TTL);
    fixture.store_response(FIRST_USER, &[OPAQUE_ETAG], BODY);
    fixture.now += TTL - Duration::from_secs(1);
    let Lookup::Hit(response) = fixture.look_up(FIRST_USER) else { panic!("not fresh") };
    assert_eq!(response.headers()["age"], "59");
    assert_eq!(response.headers()["cache-status"], "paceline; hit; ttl=1");
    assert!(!fixture.is_hit(&[FIRST_USER, &[("cache-control", "no-cache")]].concat()));

    fixture.now += Duration::from_secs(1);
    assert!(fixture.revalidate(FIRST_USER, &[]).is_some() && fixture.is_hit(FIRST_USER));
}

#[test]
fn write_or_reload_ends_the_freshness_of_stored_and_pending_responses() {
    let invalidations: [fn(&ResponseCache); 2] =
        [|cache| cache.record_write(ORIGIN), |cache| cache.reconfigure(1 << 20)];
    for invalidate in invalidations {
        let fixture = Fixture::new(TTL);
        fixture.store_response(FIRST_USER, &[], BODY);
        let pending = fixture.start_recording(SECOND_USER, &[]).unwrap();
        fixture.cache.record_write("https://other.test");
        assert!(fixture.is_hit(FIRST_USER));
        invalidate(&fixture.cache);
        pending.finish();
        assert!(fixture.is_miss(FIRST_USER) && fixture.is_miss(SECOND_USER));
    }
}

#[test]
fn cost_of_a_revalidation_is_stated_only_once_it_is_known() {
    let Fixture { cache, now, .. } = Fixture::new(Duration::ZERO);
    let head = &build_head("/", &[]);
    let view = RequestView { origin: ORIGIN, is_local: true, head, account: None };
    // Adding this to a `SystemTime` would overflow.
    let reset = ServerTime { value: Duration::MAX, is_absolute: true, resolution: TTL };
    let verdicts = [9, 8, 8, 7].map(|remaining| {
        let (limit, remaining) = (Some(10), Some(remaining));
        let quota = Quota { limit, remaining, reset: Some(reset), ..Quota::default() };
        let info = RateLimitInfo { status: 304, quotas: [quota].into(), ..Default::default() };
        view.create_observer(&cache).observe_response(now, RequestKind::Conditional, &info)
    });
    assert_eq!(verdicts, [None, Some(false), Some(true), Some(true)]);
}

#[test]
fn many_credentials_share_one_copy_of_a_body() {
    let fixture = Fixture::new(Duration::ZERO);
    let padded_body = format!("{BODY}{}", " ".repeat(100_000));
    fixture.store_response(FIRST_USER, &[HASH_ETAG], padded_body);
    for index in 0..50 {
        let user = [("accept", "*/*"), ("authorization", &*format!("Bearer {index}"))];
        assert!(fixture.revalidate(&user, &[]).is_some());
    }
    assert!(fixture.cache.get_used_bytes() < 150_000);
}

proptest! {
    #![proptest_config(create_seeded_config())]

    #[test]
    fn private_keys_are_equal_only_for_equal_headers(
        lists in prop::array::uniform2(prop::collection::vec(("a|ab|cookie", "[ab]{0,2}"), 0..3)),
    ) {
        let heads = lists.map(|list| {
            build_head("/", &Vec::from_iter(list.iter().map(|(name, value)| (&**name, &**value))))
        });
        let keys = heads.each_ref().map(|head| RequestKeys::new(&[0; 32], ORIGIN, true, head));
        prop_assert_eq!(keys[0].private == keys[1].private, heads[0].headers == heads[1].headers);
        prop_assert_ne!(keys[0].private, keys[1].shared);
    }

    /// Bodies that are arriving, and evicted ones that a client still reads, count as well.
    #[test]
    fn memory_stays_within_the_limit(
        steps in prop::collection::vec((0..20_u8, 0..6000_usize, 0..3_u8), 0..100),
    ) {
        const LIMIT_BYTES: usize = 40_000;
        let mut fixture = Fixture { cache: ResponseCache::new(LIMIT_BYTES), ..Fixture::new(TTL) };
        let (mut recorders, mut bodies, mut held_bytes) = (Vec::new(), Vec::new(), 0);
        for (index, (resource, length, action)) in steps.into_iter().enumerate() {
            fixture.target = format!("/{resource}");
            let body = vec![index as u8; length];
            if action == 0 {
                let recorder = fixture.start_recording(&[], &[]).unwrap().push_chunk(&body);
                held_bytes += recorder.as_ref().map_or(0, |_| length);
                recorders.push(recorder);
            } else {
                fixture.store_response(&[], &[], &body);
            }
            if let (1, Lookup::Hit(response)) = (action, fixture.look_up(&[])) {
                prop_assert_eq!(response.body(), &body);
                held_bytes += length;
                bodies.push(response);
            }
            prop_assert!((held_bytes..=LIMIT_BYTES).contains(&fixture.cache.get_used_bytes()));
        }
        drop((recorders, bodies));
        fixture.cache.reconfigure(0);
        prop_assert_eq!(fixture.cache.get_used_bytes(), 0);
    }
}
