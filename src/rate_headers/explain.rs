//! A [`RateLimitInfo`] in plain numbers, as `paceline explain --json` prints it.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::info::{RateLimitInfo, ThrottleStatus, Unit};
use crate::http_syntax::time::{ServerTime, to_unix_time};

/// A [`RateLimitInfo`] whose times are seconds after the response.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct ExplainOutput {
    /// Whether the request was throttled because of a rate, a quota or overload.
    pub throttled: bool,
    /// Whether the request was throttled and a later retry can succeed.
    pub retryable: bool,
    /// The delay that a throttled response states.
    pub retry_after_s: Option<f64>,
    /// The delay that paceline applies: `retry_after_s`, a delay that the provider documents, or a
    /// pause that a successful response asks for.
    #[serde(skip)]
    pub delay_s: Option<f64>,
    /// The quotas that the response reports.
    pub quotas: Vec<ExplainQuota>,
}

/// One quota in an [`ExplainOutput`]. A field is `None` if the response does not report it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct ExplainQuota {
    /// A name from a header's value or name.
    pub name: Option<String>,
    /// What the quota counts.
    pub unit: Unit,
    /// The capacity.
    pub limit: Option<u64>,
    /// The remaining amount.
    pub remaining: Option<u64>,
    /// When some or all of the quota is restored.
    pub reset_s: Option<f64>,
    /// The length of the window.
    pub window_s: Option<f64>,
}

impl ExplainOutput {
    /// Describes a response that arrived at `now`, which is used only if it has no `Date`.
    pub fn new(info: &RateLimitInfo, now: SystemTime) -> Self {
        let server_now = info.date.unwrap_or_else(|| to_unix_time(now));
        let to_seconds = |time: ServerTime| time.get_delay(server_now).as_micros() as f64 / 1e6;
        let quotas = info.quotas.iter().map(|quota| ExplainQuota {
            name: quota.name.as_deref().map(str::to_owned),
            unit: quota.unit,
            limit: quota.limit,
            remaining: quota.remaining,
            reset_s: quota.reset.map(to_seconds),
            window_s: quota.window.map(|window| window.as_secs_f64()),
        });
        let is_throttled = info.throttle != ThrottleStatus::NotThrottled;
        let delay_s = info.retry_after.map(to_seconds);
        Self {
            throttled: is_throttled,
            retryable: info.throttle == ThrottleStatus::Retryable,
            retry_after_s: delay_s.filter(|_| is_throttled && !info.is_retry_after_implied),
            delay_s,
            quotas: quotas.collect(),
        }
    }
}
