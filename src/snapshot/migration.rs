//! Imports the durable part of a format 1 entry: configured usage, reported quotas and pauses.
//!
//! Quotas and pauses are replayed as the responses that would have caused them, so the import does
//! not depend on how the estimators keep their state.

use std::time::Duration;

use super::format_1::{self, Format1Entry};
use super::send_logs::{insert_sends, list_sends};
use crate::ids::{AttemptId, InstanceId, RequestId, StaticLimitId};
use crate::pacing::StaticLimit;
use crate::pacing::account::{AccountLimits, AttemptOutcome};
use crate::pacing::primitives::send_log::SendLog;
use crate::pacing::profile::RequestProfile;
use crate::pacing::routes::{PathPattern, Segment};
use crate::rate_headers::{Quota, RateLimitInfo, ServerTime, ThrottleStatus};
use crate::time::{Seconds, Timestamp};

/// Format 1 stored no rates. The usage of a rule that no request has matched yet is kept this long.
const UNKNOWN_WINDOW: Duration = Duration::from_hours(31 * 24);

/// Format 1 paused whole routes. Throttles of this many different requests pause a route now.
const ROUTE_THROTTLE_COUNT: u64 = 3;

/// What an import needs besides the entry.
#[derive(Clone, Copy, Debug)]
pub struct ImportContext<'a> {
    /// The local time.
    pub now: Timestamp,
    /// The store's time minus the local time.
    pub clock_offset: Seconds,
    /// The hash of the entry's model, which was part of its id and is now part of each route.
    pub model_hash: u32,
    /// The configured limits of the requests that are waiting.
    pub configured_limits: &'a [StaticLimit],
}

/// Adds the state of `entry` to `limits`.
pub fn import_entry(limits: &mut AccountLimits, entry: &Format1Entry, context: ImportContext<'_>) {
    let (_, written_at) = entry.version;
    let clock_offset = context.clock_offset.max(Timestamp::new(written_at) - context.now);
    let mut importer = Importer { limits, context: ImportContext { clock_offset, ..context } };
    for (limit_id, usage) in &entry.limits.static_limits {
        importer.import_usage(StaticLimitId(*limit_id), &usage.sends);
    }
    for (_, route) in &entry.limits.routes.table.rows {
        importer.import_route(route, &entry.limits);
    }
    if let Some(info) = importer.build_throttle(entry.limits.paused_until) {
        let info = RateLimitInfo { is_global: true, ..info };
        importer.replay_responses(&PathPattern::default(), &info, 1);
    }
}

struct Importer<'a> {
    limits: &'a mut AccountLimits,
    context: ImportContext<'a>,
}

impl Importer<'_> {
    fn import_usage(&mut self, limit_id: StaticLimitId, log: &format_1::SendLog) {
        let entries =
            log.entries.iter().map(|&(sent_at, total)| (self.convert_time(sent_at), total));
        let log = SendLog {
            entries: entries.collect(),
            expired_total: log.expired_total,
            last_entry_started_at: None,
        };
        let known = self.context.configured_limits.iter().find(|limit| limit.id == limit_id);
        let limit = known.copied().unwrap_or(StaticLimit {
            id: limit_id,
            rate: Some((0, UNKNOWN_WINDOW)),
            ..StaticLimit::default()
        });
        insert_sends(&mut self.limits.configured, limit, list_sends(&log));
    }

    fn import_route(&mut self, route: &format_1::Route, stored: &format_1::Limits) {
        let path = PathPattern {
            model_hash: self.context.model_hash,
            segments: route.pattern.iter().copied().map(Segment).collect(),
        };
        let quotas =
            route.bindings.iter().filter_map(|binding| stored.quotas.get(binding.quota_id));
        let reported = quotas.clone().filter_map(|quota| self.build_quota(quota)).collect();
        let info = RateLimitInfo { status: 200, quotas: reported, ..RateLimitInfo::default() };
        if !info.quotas.is_empty() {
            self.replay_responses(&path, &info, 1);
        }

        let limiter = stored.inferred_limiters.get(route.inferred_limiter_id);
        let pause_ends = quotas.map(|quota| quota.paused_until);
        let paused_until =
            pause_ends.chain(limiter.map(|limiter| limiter.paused_until)).fold(0.0, f64::max);
        if let Some(throttle) = self.build_throttle(paused_until) {
            let throttle = RateLimitInfo { quotas: info.quotas, ..throttle };
            self.replay_responses(&path, &throttle, ROUTE_THROTTLE_COUNT);
        }
    }

    /// Returns `None` unless the quota's last sample belongs to a window that has not ended.
    fn build_quota(&self, quota: &format_1::Quota) -> Option<Quota> {
        let &(_, remaining) = quota.remaining.samples.first()?;
        Some(Quota {
            name: quota.key.name.clone(),
            unit: quota.key.unit,
            limit: quota.key.limit.map(|limit| limit as u64),
            remaining: Some((remaining - quota.in_flight_cost) as u64),
            reset: Some(self.build_delay(quota.reset.as_ref()?.latest)?),
            window: quota.key.window.map(|window| Seconds::new(window).to_duration()),
            ..Quota::default()
        })
    }

    fn build_throttle(&self, paused_until: f64) -> Option<RateLimitInfo> {
        Some(RateLimitInfo {
            status: 429,
            throttle: ThrottleStatus::Retryable,
            retry_after: Some(self.build_delay(paused_until)?),
            ..RateLimitInfo::default()
        })
    }

    /// Returns the delay until `stored_time`, unless that has passed.
    fn build_delay(&self, stored_time: f64) -> Option<ServerTime> {
        let delay = self.convert_time(stored_time) - self.context.now;
        (delay > Seconds::ZERO).then(|| ServerTime {
            value: delay.ceil().to_duration(),
            is_absolute: false,
            resolution: Duration::from_secs(1),
        })
    }

    /// Records `request_count` concurrent requests to `path`, each with the response `info`.
    fn replay_responses(&mut self, path: &PathPattern, info: &RateLimitInfo, request_count: u64) {
        let now = self.context.now;
        // No real attempt has this index, and these are released before any other is recorded.
        let get_attempt_id = |index| AttemptId {
            instance_id: InstanceId(0),
            request_id: RequestId(index),
            attempt_index: u32::MAX,
        };
        for index in 0..request_count {
            let profile = RequestProfile {
                path: path.clone(),
                fingerprint: index,
                ..RequestProfile::default()
            };
            let charges = self.limits.resolve_charges(&profile);
            self.limits.reserve_charges(
                now,
                get_attempt_id(index),
                &profile,
                charges,
                Seconds::ZERO,
            );
        }
        for attempt_id in (0..request_count).map(get_attempt_id) {
            self.limits.observe_response(now, attempt_id, info, 0.0);
            self.limits.release_attempt(attempt_id, AttemptOutcome::MaybeSent);
        }
    }

    fn convert_time(&self, stored_time: f64) -> Timestamp {
        Timestamp::new(stored_time) - self.context.clock_offset
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hash::HashKey;
    use crate::pacing::RequestInfo;
    use crate::pacing::account::check_charges;
    use crate::pacing::account::list_limit_statuses;
    use crate::pacing::charge::{AdmissionContext, LimitId};

    const NOW: Timestamp = Timestamp::new(1_800_000_001.0);
    const BUSY_SAMPLE: &[u8] = include_bytes!("samples/format-1-busy.bin");
    const CHAT_PATH: &str = "/v1/chat/completions";

    fn import_samples(samples: &[&[u8]], password: &str) -> AccountLimits {
        let mut limits = AccountLimits::default();
        for sample in samples {
            let entry = Format1Entry::decode(sample, &HashKey::derive(password)).unwrap();
            let context = ImportContext {
                now: NOW,
                clock_offset: Seconds::ZERO,
                model_hash: 0,
                configured_limits: &[],
            };
            import_entry(&mut limits, &entry, context);
        }
        limits
    }

    /// Returns for how many whole seconds `limits` delay a request.
    fn get_delay(limits: &AccountLimits, method: &str, path: &str, password: &str) -> Option<f64> {
        let info = RequestInfo { method, path, ..RequestInfo::default() };
        let path = PathPattern::new(&info, &HashKey::derive(password));
        let profile = RequestProfile { path, fingerprint: 77, ..RequestProfile::default() };
        let context = AdmissionContext {
            arrived_at: NOW,
            is_retryable: false,
            client_queue_length: 1,
            is_at_deadline: true,
            reserve_fraction: 0.0,
            is_evenly_paced: false,
            instance_count: 1,
            blocking_delays: &[],
        };
        let delay =
            check_charges(limits, NOW, &profile, &limits.resolve_charges(&profile), &context)?;
        Some((delay.delay.ready.get_wake_time()? - NOW).get().round())
    }

    #[test]
    fn quota_and_route_pause_are_imported() {
        let limits = import_samples(&[BUSY_SAMPLE], "password");
        assert_eq!(list_limit_statuses(&limits, NOW)[0].remaining, Some(997.0));
        assert_eq!(get_delay(&limits, "GET", "/search", "password"), Some(59.0));
        assert_eq!(get_delay(&limits, "GET", "/items", "password"), None);
        assert_eq!(limits.attempts.len(), 0);
    }

    #[test]
    fn exhausted_quota_and_long_pause_keep_their_ends() {
        for (sample, expected) in [
            (&include_bytes!("samples/format-1-reported.bin")[..], 3590.0..3601.0),
            (&include_bytes!("samples/format-1-paused.bin")[..], 7190.0..7201.0),
        ] {
            let delay = get_delay(&import_samples(&[sample], ""), "POST", CHAT_PATH, "");
            assert!(delay.is_some_and(|delay| expected.contains(&delay)), "{delay:?}");
        }
    }

    #[test]
    fn configured_usage_of_all_models_is_added_up() {
        let samples: [&[u8]; 2] = [
            include_bytes!("samples/format-1-configured.bin"),
            include_bytes!("samples/format-1-configured-model.bin"),
        ];
        let mut limits = import_samples(&samples, "");
        let usage = &mut limits.configured.usages[0];
        usage.limit.rate = Some((5, Duration::from_hours(24)));
        let limit_id = LimitId::Configured(usage.limit.id);
        assert_eq!(limits.get_available(NOW, limit_id, 0.0), 1.0);
        assert_eq!(limits.get_available(NOW + Seconds::new(86_401.0), limit_id, 0.0), 5.0);
    }

    #[test]
    fn damaged_or_foreign_entry_is_not_decoded() {
        let hash_key = HashKey::derive("password");
        assert!(Format1Entry::decode(BUSY_SAMPLE, &HashKey::derive("another")).is_none());
        assert!(Format1Entry::decode(&BUSY_SAMPLE[..BUSY_SAMPLE.len() - 1], &hash_key).is_none());
        assert!(Format1Entry::decode(&[], &hash_key).is_none());
    }
}
