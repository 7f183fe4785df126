//! The delay that a response's headers ask for.

use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{HeaderName, StatusCode};

use super::header_name::parse_header_name;
use super::info::{Quota, RateLimitInfo};
use super::providers::{MILLISECOND_RETRY_HEADERS, POLLING_HEADER_PREFIXES};
use super::response_view::ResponseView;
use crate::http_syntax::time::{MILLISECOND, SECOND, ServerTime, parse_server_time};
use crate::http_syntax::values::{get_value_text, split_unquoted};

/// The difference within which a delay equals a reset. Each is rounded to 1 s, and `Date` can be
/// several seconds old on a busy server. slowapi under load has shown a difference of 3.4 s.
const RESET_TOLERANCE: Duration = Duration::from_secs(5);

/// The kinds of header that hold a delay, from the lowest precedence to the highest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum HeaderPrecedence {
    Vendor,
    Standard,
    Duration,
    Milliseconds,
    Configured,
}

/// Returns the longest delay among the headers of the most precise kind.
pub fn parse_retry_after(response: ResponseView, server_now: Duration) -> Option<ServerTime> {
    let delays = response.headers.iter().filter_map(|(name, value)| {
        let dialect = response.dialect.filter(|dialect| dialect.retry_after.as_ref() == Some(name));
        let (precedence, is_milliseconds) = match name.as_str() {
            _ if let Some(dialect) = dialect => {
                (HeaderPrecedence::Configured, dialect.milliseconds)
            }
            name if name.ends_with("retry-after-ms")
                || MILLISECOND_RETRY_HEADERS.contains(&name) =>
            {
                (HeaderPrecedence::Milliseconds, true)
            }
            name if name.ends_with("retry-in") => (HeaderPrecedence::Duration, false),
            "retry-after" => (HeaderPrecedence::Standard, false),
            name if name.contains("retry-after") || name.ends_with("limit-after") => {
                (HeaderPrecedence::Vendor, name.contains("milli"))
            }
            _ => return None,
        };
        let unit = if is_milliseconds { MILLISECOND } else { SECOND };
        let text = get_value_text(value)?;
        let delay = parse_server_time(text, unit).or_else(|| {
            // An intermediary may have joined two header lines with a comma.
            let delays =
                split_unquoted(text, [',']).filter_map(|text| parse_server_time(text, unit));
            delays.max_by_key(|delay| delay.get_delay(server_now))
        })?;
        Some((precedence, delay))
    });
    let selected =
        delays.max_by_key(|(precedence, delay)| (*precedence, delay.get_delay(server_now)));
    selected.map(|(_, delay)| delay)
}

/// Returns whether `retry_after` asks the client to wait.
///
/// Some servers send the header on every response: as 0 (Jira Data Center), or as the time until
/// the reset of one of `quotas` (Flask-Limiter).
pub fn is_wait_requested(retry_after: ServerTime, quotas: &[Quota], server_now: Duration) -> bool {
    let delay = retry_after.get_delay(server_now);
    let mut resets = quotas.iter().filter_map(|quota| quota.reset);
    !delay.is_zero()
        && resets.all(|reset| reset.get_delay(server_now).abs_diff(delay) > RESET_TOLERANCE)
}

/// Sets `info.retry_after` if a successful response asks for a pause beside its quota headers.
pub fn apply_requested_pause(
    info: &mut RateLimitInfo,
    response: ResponseView,
    server_now: Duration,
) {
    let names = || response.headers.keys();
    let is_polling_header = |name: &HeaderName| {
        POLLING_HEADER_PREFIXES.iter().any(|prefix| name.as_str().starts_with(prefix))
    };
    let is_quota_header = |name| parse_header_name(name).is_some_and(|name| name.is_unambiguous);
    if !response.headers.contains_key(RETRY_AFTER)
        || matches!(response.status, StatusCode::CREATED | StatusCode::ACCEPTED)
        || names().any(is_polling_header)
        || info.quotas.is_empty() && !names().any(is_quota_header)
    {
        return;
    }
    let Some(retry_after) = parse_retry_after(response, server_now) else { return };
    if !is_wait_requested(retry_after, &info.quotas, server_now) {
        record_earlier_reset(&mut info.quotas, retry_after, server_now);
        return;
    }
    info.retry_after = Some(retry_after);
    // The IETF draft gives `Retry-After` precedence over a reset.
    for quota in info.quotas.iter_mut().filter(|quota| quota.is_exhausted()) {
        quota.reset = Some(retry_after);
    }
}

/// Sets `retry_after` in each of `quotas` whose reset is slightly later than that delay.
fn record_earlier_reset(quotas: &mut [Quota], retry_after: ServerTime, server_now: Duration) {
    for quota in quotas {
        if let Some(reset) = quota.reset
            && let Some(difference) = reset.get_delay(server_now).checked_sub(retry_after.value)
            && !retry_after.is_absolute
            && !difference.is_zero()
            && difference <= RESET_TOLERANCE
        {
            quota.retry_after = Some(retry_after.value);
        }
    }
}
