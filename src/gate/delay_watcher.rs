//! Reads how long queued requests will wait, on demand, so that dispatching pays nothing for it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::account::Account;
use super::account_state::AccountState;
use super::registry::AccountRegistry;
use crate::ids::RequestId;
use crate::pacing::DelayReason;
use crate::pacing::charge::LimitDelay;
use crate::time::Timestamp;

/// The delay of one request, in relative times that another machine can use.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DelayReport {
    /// Why the request is delayed.
    pub reason: DelayReason,
    /// The time until the delay ends.
    pub remaining_time: Duration,
    /// The estimated time until the last request that waits for the same limit is sent.
    pub drain_time: Option<Duration>,
}

/// A view of one request, which can be read while its permit waits for admission.
pub struct DelayWatcher {
    pub(super) registry: Arc<AccountRegistry>,
    pub(super) account: Arc<Account>,
    pub(super) request_id: RequestId,
    pub(super) retry_end: Option<(Timestamp, DelayReason)>,
    pub(super) is_groupable: bool,
}

impl DelayWatcher {
    /// Returns the request's delay, if its end is known.
    pub fn create_report(&self) -> Option<DelayReport> {
        let Self { registry, account, request_id, retry_end, is_groupable } = self;
        let assignment = account.origin_group.grouper.lock().get_assignment(account.id);
        let group = assignment.filter(|_| *is_groupable);
        let group = group.and_then(|assignment| registry.get_account(assignment.account_id));
        let AccountState { scheduler, drain_times, .. } =
            &mut *group.as_ref().unwrap_or(account).state.lock();
        let now = registry.services.clock.now();

        let limit_delay = scheduler.get_queue_delay(*request_id);
        let limit_end = limit_delay
            .and_then(|LimitDelay { delay, .. }| Some((delay.ready.get_end_time()?, delay.reason)));
        let (ends_at, reason) = limit_end.into_iter().chain(*retry_end).max_by_key(|end| end.0)?;
        let drained_at = limit_delay.and_then(|LimitDelay { limit_id, .. }| {
            let estimate = || Some(now + scheduler.estimate_drain_time(now, limit_id)?);
            drain_times.get_or_insert_default().get_or_estimate(now, limit_id, estimate)
        });
        Some(DelayReport {
            reason,
            remaining_time: (ends_at - now).to_duration(),
            drain_time: drained_at.map(|drained_at| (drained_at - now).to_duration()),
        })
    }
}
