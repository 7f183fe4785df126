//! Decides what caused a throttle episode.

use super::episode::ThrottleEpisode;
use super::limit::InferredLimit;
use super::period::SuccessPeriod;
use super::window::WindowLimit;
use crate::time::{Seconds, Timestamp};

/// An episode is long only beyond this, which exceeds the first backoff.
const MIN_LONG_DURATION: Seconds = Seconds::new(0.5);

/// An episode is long only if a steady rate would have served more than this many requests in it.
const MIN_MISSED_COUNT: f64 = 3.0;

/// Under a window limit, an episode is long only beyond this fraction of the window.
const MIN_LONG_WINDOW_FRACTION: f64 = 0.2;

/// A period that lasts at most this long is one burst.
const MAX_BURST_DURATION: Seconds = Seconds::new(1.0);

/// A period that lasts longer than this before a 5xx was not draining a bucket.
const MAX_DRAIN_DURATION: Seconds = Seconds::new(1.5);

/// The cause of a throttle episode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EpisodeCause {
    /// One episode does not tell. The next period measures how much capacity has returned.
    Unknown,
    /// The upstream failed regardless of the traffic.
    Outage,
    /// The upstream throttles at random, so a lower rate does not help.
    Noise,
    Concurrency,
    /// A request arrived just before a tested window had capacity for it.
    Jitter,
    /// Capacity returns gradually.
    Rate,
    /// Capacity returns at once, as the current window limit predicts.
    SameWindow,
    /// Capacity returns at once, and the period was one window.
    NewWindow,
}

/// Classifies `episode`, which followed `period` under `limit` and was over at `ended_at`.
pub fn classify_episode(
    period: &SuccessPeriod,
    episode: &ThrottleEpisode,
    ended_at: Timestamp,
    limit: Option<&InferredLimit>,
) -> EpisodeCause {
    let throttled_at = episode.first.sent_at;
    let period_duration = throttled_at - period.started_at;
    let measured_rate = period.measure_rate(throttled_at);
    let rate = measured_rate.unwrap_or_else(|| {
        f64::from(period.success_count) / period_duration.max(MAX_BURST_DURATION).get()
    });
    let blocked_duration = episode.get_blocked_duration();
    let was_long =
        blocked_duration > MIN_LONG_DURATION && blocked_duration.get() * rate > MIN_MISSED_COUNT;
    let is_burst = period_duration <= MAX_BURST_DURATION;
    // `Retry-After: 1` or a late probe hides whether the episode was long. A repeated count
    // suggests that it was.
    let duration = ended_at - throttled_at;
    let may_be_window = period.repeats_previous_count()
        && period.success_count > 1
        && duration > MIN_LONG_DURATION
        && (is_burst || !episode.is_overload && period_duration < duration);
    let is_outage = episode.is_overload && was_long && !may_be_window;

    match limit {
        Some(InferredLimit::Window(window)) => classify_under_window(window, episode),
        Some(InferredLimit::Concurrency(_)) if !was_long => EpisodeCause::Concurrency,
        None if measured_rate.is_none() && (is_burst || !is_outage) => EpisodeCause::Unknown,
        _ if is_outage => EpisodeCause::Outage,
        // The throttled resources have not succeeded since, so no capacity is known to have returned.
        None if episode.is_resource_specific => EpisodeCause::Unknown,
        Some(InferredLimit::Rate(limit)) if !was_long && limit.is_ineffective(period, episode) => {
            EpisodeCause::Noise
        }
        Some(InferredLimit::Rate(limit)) if !was_long || limit.has_replaced_window() => {
            EpisodeCause::Rate
        }
        _ if was_long || may_be_window => EpisodeCause::NewWindow,
        _ if episode.is_overload && period_duration > MAX_DRAIN_DURATION => EpisodeCause::Outage,
        _ => EpisodeCause::Rate,
    }
}

fn classify_under_window(window: &WindowLimit, episode: &ThrottleEpisode) -> EpisodeCause {
    let blocked_duration = episode.get_blocked_duration();
    let is_long =
        blocked_duration > MIN_LONG_DURATION.max(window.get_length() * MIN_LONG_WINDOW_FRACTION);
    if window.explains_throttle() {
        return if window.explains_duration(episode) {
            EpisodeCause::SameWindow
        } else {
            EpisodeCause::NewWindow
        };
    }
    let has_limit_fallen = window.is_confirmed() && (is_long || episode.failed_probe_count > 0);
    if has_limit_fallen && window.explains_duration(episode) || is_long && window.is_shortened() {
        EpisodeCause::SameWindow
    } else if is_long {
        EpisodeCause::NewWindow
    } else if window.is_confirmed() && episode.failed_probe_count == 0 {
        EpisodeCause::Jitter
    } else {
        EpisodeCause::Rate
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pacing::inferred::fixtures::*;
    use crate::pacing::inferred::rate::RateLimit;

    #[test]
    fn episodes_without_a_limit_are_classified_by_their_period() {
        use EpisodeCause::*;
        let after_short = Some(create_previous(40, 0.0, 5.0));
        let after_long = Some(create_previous(40, 4.0, 5.0));
        // The period starts at 5 s. The columns are: the previous episode, the period's count and
        // interval, how long the episode is blocked and lasts, and whether its status is a 5xx.
        let cases = [
            ("first burst", None, 40, 0.001, 4.0, 5.0, false, Unknown),
            ("first burst of 503s", None, 40, 0.001, 4.0, 5.0, true, Unknown),
            ("503s after steady traffic", None, 400, 0.01, 3.0, 4.0, true, Outage),
            ("repeated count", after_long, 40, 0.001, 4.0, 5.0, false, NewWindow),
            ("repeated count of 503s", after_long, 40, 0.001, 4.0, 5.0, true, NewWindow),
            ("repeated outage", after_long, 40, 0.05, 3.0, 4.0, true, Outage),
            ("rounded Retry-After", after_short, 40, 0.001, 0.0, 1.0, false, NewWindow),
            ("partial refill", after_short, 10, 0.001, 0.0, 1.0, false, Rate),
            ("short episode", after_short, 40, 0.001, 0.0, 0.25, true, Rate),
            ("one request in 5 s", after_long, 1, 0.001, 4.0, 5.0, true, Rate),
        ];
        for (name, previous, count, interval, blocked, duration, is_overload, expected) in cases {
            let period = create_period(5.0, count, interval, previous);
            let start = 5.0 + f64::from(count) * interval;
            let episode =
                ThrottleEpisode { is_overload, ..create_episode(&[start, start + blocked]) };
            let actual =
                classify_episode(&period, &episode, Timestamp::new(start + duration), None);
            assert_eq!(actual, expected, "{name}");
        }
    }

    #[test]
    fn episodes_under_a_window_limit_are_classified_by_count_and_duration() {
        let first_period = create_period(5.0, 40, 0.0, Some(create_previous(40, 4.0, 5.0)));
        for (count, blocked, expected) in [
            (40, 0.0, EpisodeCause::SameWindow),
            (10, 0.0, EpisodeCause::Rate),
            (10, 4.0, EpisodeCause::NewWindow),
        ] {
            let mut window = WindowLimit::new(
                &first_period,
                &create_episode(&[5.0, 9.0]),
                create_round_trip(10.0),
            );
            (1..count).for_each(|_| window.record_success(create_round_trip(10.0)));
            let (period, episode) =
                (create_period(10.0, count, 0.0, None), create_episode(&[10.1, 10.1 + blocked]));
            let limit = InferredLimit::Window(window);
            let actual = classify_episode(&period, &episode, Timestamp::new(15.0), Some(&limit));
            assert_eq!(actual, expected, "{count} successes, blocked for {blocked} s");
        }
    }

    #[test]
    fn long_episode_under_a_rate_limit_is_a_window_unless_one_has_failed() {
        let period = create_period(5.0, 40, 0.05, Some(create_previous(40, 0.0, 5.0)));
        let (episode, start) = (create_episode(&[7.0, 9.0]), Timestamp::new(5.0));
        let classify = |limit| {
            classify_episode(
                &period,
                &episode,
                Timestamp::new(10.0),
                Some(&InferredLimit::Rate(limit)),
            )
        };
        assert_eq!(classify(RateLimit::new(start, 20.0, 40)), EpisodeCause::NewWindow);
        assert_eq!(
            classify(RateLimit::replace_window(start, (20.0, 20.0), 40)),
            EpisodeCause::Rate
        );
    }
}
