//! Builds the inputs of this module's tests. Times are in seconds.

use super::episode::ThrottleEpisode;
use super::event::ThrottleEvent;
use super::period::{PreviousEpisode, SuccessPeriod};
use crate::pacing::primitives::rtt::RoundTrip;
use crate::pacing::primitives::server_clock::TimeBounds;
use crate::time::{Seconds, Timestamp};

/// The duration of every round trip.
pub const LATENCY: f64 = 0.001;

pub fn create_round_trip(sent_at: f64) -> RoundTrip {
    RoundTrip { sent_at: Timestamp::new(sent_at), received_at: Timestamp::new(sent_at + LATENCY) }
}

/// Creates a 429 without `Retry-After`.
pub fn create_throttle(sent_at: f64) -> ThrottleEvent {
    let round_trip = create_round_trip(sent_at);
    ThrottleEvent {
        round_trip,
        concurrency_at_send: 0,
        retry_at: None,
        is_overload: false,
        jitter: 0.5,
    }
}

/// Creates a 503 without `Retry-After`.
pub fn create_overload(sent_at: f64) -> ThrottleEvent {
    ThrottleEvent { is_overload: true, ..create_throttle(sent_at) }
}

/// Creates a 429 whose `Retry-After` is `delay` whole seconds.
pub fn create_throttle_with_delay(sent_at: f64, delay: f64) -> ThrottleEvent {
    let retry_at = TimeBounds {
        earliest: Timestamp::new(sent_at + delay - 1.0),
        latest: Timestamp::new(sent_at + delay + LATENCY),
        resolution: Seconds::new(1.0),
        delay: Seconds::new(delay),
        unix_time: None,
    };
    ThrottleEvent { retry_at: Some(retry_at), ..create_throttle(sent_at) }
}

/// Creates an episode whose requests were sent at `send_times`.
pub fn create_episode(send_times: &[f64]) -> ThrottleEpisode {
    let mut episode = ThrottleEpisode::new(&create_throttle(send_times[0]));
    for &sent_at in send_times {
        episode.record_throttle(&create_throttle(sent_at));
    }
    episode
}

/// Creates a period of `count` successes, `interval` apart from `start` on.
pub fn create_period(
    start: f64,
    count: u32,
    interval: f64,
    previous: Option<PreviousEpisode>,
) -> SuccessPeriod {
    let mut period = SuccessPeriod::new(create_round_trip(start), previous);
    for index in 1..count {
        period.record_success(create_round_trip(start + f64::from(index) * interval));
    }
    period
}

/// Summarises a burst of `count` successes at time 0 and the episode after it, which had a failed
/// probe at `blocked_until` and a successful one at `ended_at`.
pub fn create_previous(count: u32, blocked_until: f64, ended_at: f64) -> PreviousEpisode {
    let (period, episode) =
        (create_period(0.0, count, 0.0, None), create_episode(&[0.0, blocked_until]));
    PreviousEpisode::new(&period, &episode, create_round_trip(ended_at))
}
