//! Inspects a response in up to three stages: its head, the start of its body, and the end.

use std::cell::RefCell;
use std::time::{Duration, SystemTime};

use http::header::{AGE, DATE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::body_end::BodyEndScanner;
use super::content_coding::{ContentCoding, MAX_INSPECTED_BODY_BYTES};
use super::dialect::Dialect;
use super::graphql::CostBucket;
use super::header_name::parse_header_name;
use super::info::{RateLimitInfo, ThrottleStatus};
use super::providers::USAGE_HEADERS;
use super::quota_parser::parse_quotas;
use super::response_view::ResponseView;
use super::retry_after::apply_requested_pause;
use super::throttle::{classify_throttle, may_be_throttle};
use crate::http_syntax::BodyView;
use crate::http_syntax::time::{YEAR, parse_date, to_unix_time};
use crate::http_syntax::values::{get_header_text, get_value_text, parse_count};

/// The result of inspecting the start of a body.
#[expect(clippy::large_enum_variant, reason = "the large variant is the common one")]
pub enum BodyInspection {
    /// The rest of the body is irrelevant.
    Finished(RateLimitInfo),
    /// The response is not a throttle, but the end of its body may report a quota.
    NeedsEnd(Box<BodyEndScanner>),
}

/// Inspects the head of a response that arrived at `now`.
///
/// Returns `None` if the result depends on the body, in which case call [`inspect_body`].
pub fn inspect_head(response: ResponseView, now: SystemTime) -> Option<RateLimitInfo> {
    (!depends_on_body(response)).then(|| build_info(response, &[], now))
}

/// Inspects a response that arrived at `now`, given its whole `body` or at least the first
/// [`MAX_INSPECTED_BODY_BYTES`], as they were received.
pub fn inspect_body(response: ResponseView, body: BodyView, now: SystemTime) -> BodyInspection {
    if !depends_on_body(response) {
        return BodyInspection::Finished(build_info(response, &[], now));
    }
    let coding = ContentCoding::from_headers(response.headers);
    let decoded = coding.decode_start(body.as_bytes());
    let info = build_info(response, &decoded, now);

    let is_fully_inspected =
        body.is_complete() && body.as_bytes().len().max(decoded.len()) < MAX_INSPECTED_BODY_BYTES;
    if is_fully_inspected
        || !info.quotas.is_empty()
        || info.throttle != ThrottleStatus::NotThrottled
        || !response.may_be_graphql_result()
    {
        return BodyInspection::Finished(info);
    }
    let mut scanner = BodyEndScanner::new(info, coding);
    match body {
        BodyView::Complete(bytes) => {
            scanner.push_chunk(bytes);
            BodyInspection::Finished(scanner.finish())
        }
        BodyView::Prefix(_) => BodyInspection::NeedsEnd(Box::new(scanner)),
    }
}

/// Inspects a whole response whose request is unknown, and so may have been a GraphQL request.
pub fn parse_response(
    status: StatusCode,
    headers: &HeaderMap,
    body: &[u8],
    dialect: Option<&Dialect>,
    now: SystemTime,
) -> RateLimitInfo {
    let response = ResponseView { status, headers, dialect, is_graphql: true };
    match inspect_body(response, BodyView::Complete(body), now) {
        BodyInspection::Finished(info) => info,
        BodyInspection::NeedsEnd(scanner) => scanner.finish(),
    }
}

/// Returns whether the header `name` can report a quota or a throttle.
pub fn is_rate_limit_header(name: &HeaderName, dialect: Option<&Dialect>) -> bool {
    dialect.is_some_and(|dialect| dialect.names_header(name))
        || parse_header_name(name).is_some()
        || USAGE_HEADERS.contains(&name.as_str())
        || name.as_str().contains("retry")
}

/// Returns whether a shared cache sent the response. Its quota is then that of another client at
/// an earlier time.
pub fn is_cached_response(headers: &HeaderMap) -> bool {
    get_header_text(headers, AGE).and_then(parse_count).is_some_and(|age| age > 0)
}

/// Parses a `Date` through a cache of the last one, which the responses of one second share.
fn parse_date_cached(value: &HeaderValue) -> Option<Duration> {
    thread_local! {
        static LAST: RefCell<(Vec<u8>, Option<Duration>)> = RefCell::default();
    }
    LAST.with_borrow_mut(|(text, date)| {
        if text != value.as_bytes() {
            value.as_bytes().clone_into(text);
            *date = get_value_text(value).and_then(parse_date).map(|date| date.value);
        }
        *date
    })
}

fn depends_on_body(response: ResponseView) -> bool {
    may_be_throttle(response) && !response.is_unbounded_stream()
}

/// Combines the headers with the decoded start of the `body`.
fn build_info(response: ResponseView, body: &[u8], now: SystemTime) -> RateLimitInfo {
    let ResponseView { status, headers, dialect, .. } = response;
    let mut info = RateLimitInfo { status: status.as_u16(), ..RateLimitInfo::default() };
    parse_quotas(&mut info, headers, dialect);
    let may_be_throttle = may_be_throttle(response);
    let has_signal =
        may_be_throttle || !info.quotas.is_empty() || headers.contains_key(RETRY_AFTER);
    if !has_signal && status.is_success() {
        return info;
    }

    let cost_bucket = response.is_graphql.then(|| CostBucket::find_in(body)).flatten();
    info.quotas.extend(cost_bucket.map(CostBucket::to_quota));
    let is_cached = is_cached_response(headers);
    if is_cached {
        info.quotas.clear();
    } else {
        info.date = headers.get(DATE).and_then(parse_date_cached);
    }
    let server_now = info.date.unwrap_or_else(|| to_unix_time(now));

    if may_be_throttle {
        classify_throttle(&mut info, response, body, server_now);
    }
    if info.throttle != ThrottleStatus::NotThrottled {
        if info.retry_after.is_none() {
            info.retry_after = cost_bucket.and_then(CostBucket::get_retry_delay);
            info.is_retry_after_implied = info.retry_after.is_some();
        }
    } else if status.is_success() && !is_cached {
        apply_requested_pause(&mut info, response, server_now);
    }

    let resets = info.quotas.iter_mut().filter_map(|quota| quota.reset.as_mut());
    for time in resets.chain(&mut info.retry_after).filter(|time| time.is_absolute) {
        time.value = time.value.min(server_now + YEAR);
    }
    info
}
