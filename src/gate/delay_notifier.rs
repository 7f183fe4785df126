//! Tells the user about long delays, without flooding the log.

use std::fmt;
use std::time::Instant;

use jiff::SignedDuration;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::watch;

use super::clock::Clock;
use crate::pacing::DelayReason;
use crate::time::{Seconds, Timestamp};

/// A user does not notice a shorter delay.
const MIN_NOTICE_DELAY: Seconds = Seconds::new(1.0);

/// After a log line about an account, its delays that end within this time are not logged.
const ACCOUNT_LOG_INTERVAL: Seconds = Seconds::new(30.0);

/// The minimum time between two log lines, however many accounts are delayed.
const MIN_LOG_INTERVAL: Seconds = Seconds::new(0.5);

/// A delay of over a second that is in progress.
#[derive(Clone, Debug, PartialEq)]
pub struct DelayNotice {
    /// The upstream.
    pub origin: String,
    /// Why its requests are delayed.
    pub reason: DelayReason,
    /// When the delay ends.
    pub until: Instant,
}

/// What has been announced about one account.
#[derive(Default)]
pub struct NoticeState {
    /// The end of its latest long delay, on the core's clock and as subscribers have it.
    ends_at: Option<(Timestamp, Instant)>,
    log_suppressed_until: Option<Timestamp>,
}

/// Announces long delays.
#[derive(Default)]
pub struct DelayNotifier {
    latest_notice: watch::Sender<Option<DelayNotice>>,
    last_logged_at: Mutex<Option<Timestamp>>,
}

impl DelayNotifier {
    pub fn subscribe(&self) -> watch::Receiver<Option<DelayNotice>> {
        self.latest_notice.subscribe()
    }

    /// Records the end and the reason of an account's longest delay, or that it has none.
    pub fn update_notice(
        &self,
        clock: &Clock,
        state: &mut NoticeState,
        origin: &str,
        delay: Option<(Timestamp, DelayReason)>,
    ) {
        let Some((ends_at, reason)) = delay else {
            if let Some((_, until)) = state.ends_at.take() {
                self.latest_notice.send_if_modified(|notice| {
                    notice.take_if(|notice| notice.until == until).is_some()
                });
            }
            return;
        };
        let now = clock.now();
        let is_announced = state
            .ends_at
            .is_some_and(|(announced, _)| (ends_at - announced).abs() < MIN_NOTICE_DELAY);
        if ends_at - now <= MIN_NOTICE_DELAY || is_announced {
            return;
        }
        let until = clock.convert_to_instant(ends_at).into_std();
        state.ends_at = Some((ends_at, until));
        self.latest_notice.send_replace(Some(DelayNotice { origin: origin.into(), reason, until }));

        if state.log_suppressed_until < Some(ends_at) && self.try_start_log_interval(now) {
            state.log_suppressed_until =
                Some((now + ACCOUNT_LOG_INTERVAL).max(ends_at + MIN_NOTICE_DELAY));
            let delay = SignedDuration::from_secs((ends_at - now).get().round() as i64);
            tracing::info!(
                origin,
                delay_s = delay.as_secs(),
                // The name that the status has.
                reason = %fmt::from_fn(|formatter| reason.serialize(formatter)),
                "delaying requests to {origin} for {delay:#}: {reason}"
            );
        }
    }

    fn try_start_log_interval(&self, now: Timestamp) -> bool {
        let mut last_logged_at = self.last_logged_at.lock();
        let is_due = *last_logged_at <= Some(now - MIN_LOG_INTERVAL);
        if is_due {
            *last_logged_at = Some(now);
        }
        is_due
    }
}
