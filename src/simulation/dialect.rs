//! How a mock upstream reports its quotas, in the form that the header parser returns.

use std::collections::VecDeque;
use std::time::Duration;

use crate::rate_headers::{RateLimitInfo, ServerTime, ThrottleStatus};

/// The rounding error of a float timestamp, in steps of a format's resolution.
const ROUNDING_TOLERANCE: f64 = 1e-5;

/// How a time is written.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum TimeFormat {
    #[default]
    Absent,
    /// Whole seconds from now.
    Seconds,
    /// Milliseconds from now.
    Millis,
    /// A date in whole seconds.
    Epoch,
    /// A date in milliseconds.
    EpochMillis,
    /// A date plus one second, truncated to whole seconds, as Flask-Limiter writes it.
    PaddedEpoch,
    /// A date plus one second, with its fraction, as slowapi writes it.
    PaddedEpochMillis,
}

/// Which fields the responses have, and their errors.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dialect {
    pub count: bool,
    pub limit: bool,
    pub name: bool,
    pub window: bool,
    /// Whether every quota is reported, and not only the one with the lowest count.
    pub all: bool,
    pub reset: TimeFormat,
    pub rounds_down: bool,
    /// The probability that a reset is one second late.
    pub reset_jitter: f64,
    /// Whether every response has the whole seconds until its dated reset as `Retry-After`.
    pub repeats_reset: bool,
    /// If `Date` is cached for a second, the fraction of each second at which it is renewed.
    pub date_cache_phase: Option<f64>,
    /// How many seconds the count of a fixed window lags behind its usage.
    pub count_lag: f64,
}

impl Dialect {
    /// Nothing but a remaining count, as at Heroku.
    pub fn count_only() -> Self {
        Self { count: true, ..Self::default() }
    }

    /// A limit, a count and a reset.
    pub fn triple(reset: TimeFormat) -> Self {
        Self { limit: true, reset, ..Self::count_only() }
    }

    pub fn github() -> Self {
        Self { name: true, ..Self::triple(TimeFormat::Epoch) }
    }

    pub fn ietf() -> Self {
        Self { name: true, window: true, all: true, ..Self::triple(TimeFormat::Seconds) }
    }

    pub fn openai() -> Self {
        Self { all: true, ..Self::triple(TimeFormat::Millis) }
    }

    pub fn flask_limiter() -> Self {
        Self { repeats_reset: true, ..Self::triple(TimeFormat::PaddedEpoch) }
    }

    /// slowapi under uvicorn, which renews its `Date` at `date_cache_phase` of each second.
    pub fn slowapi(date_cache_phase: f64) -> Self {
        Self {
            reset: TimeFormat::PaddedEpochMillis,
            date_cache_phase: Some(date_cache_phase),
            ..Self::flask_limiter()
        }
    }
}

impl TimeFormat {
    /// Formats the Unix time `time` in a response that is written at `now`.
    pub fn format_time(self, now: f64, time: f64, rounds_down: bool) -> Option<ServerTime> {
        let (is_absolute, resolution): (_, f64) = match self {
            Self::Absent => return None,
            Self::PaddedEpoch => return Self::Epoch.format_time(now, time + 1.0, true),
            Self::PaddedEpochMillis => return Self::EpochMillis.format_time(now, time + 1.0, true),
            Self::Seconds => (false, 1.0),
            Self::Millis => (false, 0.001),
            Self::Epoch => (true, 1.0),
            Self::EpochMillis => (true, 0.001),
        };
        let steps = if is_absolute { time } else { time - now } / resolution;
        let step_count = if rounds_down {
            (steps + ROUNDING_TOLERANCE).floor()
        } else {
            (steps - ROUNDING_TOLERANCE).ceil()
        };
        let value = Duration::from_secs_f64(step_count.max(0.0).abs() * resolution);
        Some(ServerTime { value, is_absolute, resolution: Duration::from_secs_f64(resolution) })
    }
}

/// Applies the parts of a [`Dialect`] that span several fields or several responses.
#[derive(Debug, Default)]
pub struct ResponseAdjuster {
    /// The times and true counts of the responses in the current window.
    counts: VecDeque<(f64, u64)>,
}

impl ResponseAdjuster {
    /// Adjusts `info`, which is written at the Unix time `now`.
    pub fn adjust_response(&mut self, dialect: Dialect, info: &mut RateLimitInfo, now: f64) {
        if let Some(phase) = dialect.date_cache_phase {
            info.date = Some(Duration::from_secs((now - phase) as u64));
        }
        let Some(quota) = info.quotas.first_mut() else { return };
        if let Some(reset) = quota.reset.filter(|_| dialect.repeats_reset) {
            let retry_after = TimeFormat::Seconds.format_time(now, reset.value.as_secs_f64(), true);
            if info.throttle == ThrottleStatus::NotThrottled {
                quota.retry_after = retry_after.map(|time| time.value);
            } else {
                info.retry_after = retry_after;
            }
        }
        if let Some(remaining) = quota.remaining.filter(|_| dialect.count_lag > 0.0) {
            if self.counts.back().is_some_and(|&(_, previous)| remaining > previous) {
                self.counts.clear();
            }
            self.counts.push_back((now, remaining));
            let visible = self.counts.iter().rfind(|(time, _)| *time <= now - dialect.count_lag);
            quota.remaining = visible.map(|&(_, count)| count).or(quota.limit);
        }
    }
}
