//! Replication in single steps. Whole workloads are in the simulator's `replicated` scenarios.

use std::time::Duration;

use super::entry::{Member, PendingDemand};
use super::*;
use crate::hash::HashKey;
use crate::ids::{InstanceId, RequestId};
use crate::pacing::account::{AttemptOutcome, list_limit_statuses};
use crate::pacing::scheduler::PendingRequest;
use crate::pacing::{RequestInfo, RequestPolicy};
use crate::rate_headers::{Quota, RateLimitInfo, ServerTime, ThrottleStatus};
use crate::time::{Seconds, Timestamp};

/// Returns the time `seconds` after the start of a test.
fn get_time(seconds: f64) -> Timestamp {
    Timestamp::new(1_800_000_000.0 + seconds)
}

struct Instance {
    id: InstanceId,
    scheduler: ReplicatedScheduler<()>,
    request_count: u64,
}

impl Instance {
    fn new(id: u32) -> Self {
        let mut instance = Self {
            id: InstanceId(id),
            scheduler: ReplicatedScheduler::default(),
            request_count: 0,
        };
        instance.set_state(0.0, StoreState::Connected);
        instance
    }

    /// Creates an instance that has had two responses, and so knows the quota and is using it.
    fn with_known_quota(id: u32) -> Self {
        let mut instance = Self::new(id);
        instance.observe_remaining(-0.1, 999);
        instance.observe_remaining(0.0, 998);
        instance
    }

    fn set_state(&mut self, now: f64, state: StoreState) {
        set_store_state(&mut self.scheduler, get_time(now), self.id, state);
    }

    fn create_request(&mut self, now: f64) -> PendingRequest {
        self.request_count += 1;
        let info = RequestInfo { method: "GET", path: "/items", ..RequestInfo::default() };
        let key = HashKey::derive("password");
        PendingRequest::new(
            get_time(now),
            self.id,
            RequestId(self.request_count),
            &info,
            RequestPolicy::default(),
            &key,
        )
    }

    fn enqueue_requests(&mut self, now: f64, request_count: usize) {
        for _ in 0..request_count {
            let request = self.create_request(now);
            self.scheduler.enqueue(get_time(now), &request, ()).unwrap();
        }
    }

    /// Returns how many requests the sync admitted.
    fn sync(&mut self, now: f64, store: &mut Option<StoreEntry>) -> usize {
        let mut admitted_count = 0;
        let mut wake = |(), result: Result<(), _>| admitted_count += usize::from(result.is_ok());
        let input = SyncInput { entry: store.take().into(), ..SyncInput::default() };
        let (entry, write) =
            begin_sync(&mut self.scheduler, get_time(now), input, &mut wake, StoreEntry::clone)
                .unwrap();
        *store = Some(entry);
        finish_sync(&mut self.scheduler, write, true, wake);
        admitted_count
    }

    /// Sends a request without admission, whose response reports `remaining` of an hourly 1,000.
    fn observe_remaining(&mut self, now: f64, remaining: u64) {
        let value = Duration::from_secs_f64((3600.0 - now).ceil());
        let reset =
            Some(ServerTime { value, is_absolute: false, resolution: Duration::from_secs(1) });
        let mut info = RateLimitInfo { status: 200, ..RateLimitInfo::default() };
        info.quotas.push(Quota {
            limit: Some(1000),
            remaining: Some(remaining),
            reset,
            ..Quota::default()
        });
        let mut request = self.create_request(now);
        let _ = self.scheduler.observe_response(
            get_time(now),
            get_time(now - 0.01),
            &mut request,
            &info,
            true,
            0.5,
        );
        self.scheduler.release_attempt(request.attempt_id, AttemptOutcome::MaybeSent);
    }

    fn try_admit(&mut self, now: f64) -> bool {
        let request = self.create_request(now);
        self.scheduler.try_admit(get_time(now), &request)
    }

    fn get_remaining(&self, now: f64) -> Option<f64> {
        list_limit_statuses(&self.scheduler.limits, get_time(now))[0].remaining
    }
}

#[test]
fn lease_admits_requests_without_a_sync_until_it_expires() {
    let (mut instance, mut store) = (Instance::with_known_quota(1), None);
    assert!(!instance.try_admit(0.0));
    instance.sync(0.0, &mut store);
    assert!(instance.try_admit(1.0));
    assert!(!instance.try_admit(2.5));
}

#[test]
fn idle_instance_releases_its_membership_and_stops_syncing() {
    let (mut instance, mut store, mut now) = (Instance::with_known_quota(1), None, 0.0);
    while let Some(due_at) = get_sync_due_time(&instance.scheduler, get_time(now)) {
        now = (due_at - get_time(0.0)).get().max(now);
        assert!(now < 4.0);
        instance.sync(now, &mut store);
    }
    assert!(store.unwrap().members.is_empty());
}

#[test]
fn polling_instance_keeps_its_lease_between_requests() {
    let (mut instance, mut store) = (Instance::new(1), None);
    instance.observe_remaining(0.0, 999);
    instance.observe_remaining(10.0, 998);
    (10..20).for_each(|second| _ = instance.sync(second.into(), &mut store));
    assert!(instance.try_admit(20.0));
}

#[test]
fn killed_instances_lease_is_reclaimed_within_seconds() {
    let (mut killed, mut other, mut store) =
        (Instance::with_known_quota(1), Instance::new(2), None);
    killed.sync(0.0, &mut store);
    let [(_, leased)] = store.as_ref().unwrap().members[0].lease[..] else {
        panic!("expected one lease")
    };

    let mut sum_leases = |now| {
        other.sync(now, &mut store);
        let members = &store.as_ref().unwrap().members;
        members.iter().flat_map(|member| &member.lease).map(|(_, amount)| amount).sum::<f64>()
    };
    assert_eq!((sum_leases(2.0), sum_leases(3.5)), (leased, 0.0));
}

#[test]
fn instances_share_one_probe_and_replace_a_lost_one() {
    let (mut killed, mut other, mut store) = (Instance::new(1), Instance::new(2), None);
    killed.enqueue_requests(0.0, 1);
    other.enqueue_requests(0.0, 1);
    assert_eq!((killed.sync(0.0, &mut store), other.sync(0.01, &mut store)), (1, 0));
    assert_eq!(other.sync(3.5, &mut store), 1);
    assert_eq!(other.scheduler.limits.attempts.len(), 1);
}

#[test]
fn long_queue_gets_no_more_than_an_equal_share() {
    let (mut instance, mut store) = (Instance::with_known_quota(1), None);
    instance.sync(0.0, &mut store);
    let entry = store.as_mut().unwrap();
    let demand = PendingDemand {
        limit_id: entry.members[0].lease[0].0,
        client_digest: 0,
        arrived_at: get_time(0.0),
    };
    let create_member = |id| Member {
        id: InstanceId(id),
        expires_at: get_time(3.0),
        last_admitted_at: None,
        demands: vec![demand],
        lease: Vec::new(),
    };
    entry.members = [2, 3].map(create_member).into();
    instance.enqueue_requests(0.0, 2000);
    assert_eq!(instance.sync(0.1, &mut store), 998 / 3);
}

#[test]
fn store_that_lost_writes_is_brought_up_to_date() {
    let (mut stale, mut current, mut store) = (Instance::new(1), Instance::new(2), None);
    stale.observe_remaining(0.0, 999);
    stale.sync(0.0, &mut store);
    current.sync(0.0, &mut store);
    current.observe_remaining(0.5, 7);
    current.sync(0.5, &mut store);

    store = None;
    stale.sync(1.0, &mut store);
    current.sync(1.1, &mut store);
    stale.sync(1.2, &mut store);
    assert!(stale.get_remaining(1.2) <= Some(7.0));
}

#[test]
fn reconnected_instance_replays_only_newer_responses() {
    for (observed_at, remaining, expected) in [(5.0, 900, 500.0), (15.0, 499, 499.0)] {
        let (mut connected, mut disconnected, mut store) =
            (Instance::new(1), Instance::new(2), None);
        disconnected.set_state(0.0, StoreState::Disconnected { instance_count: 2 });
        disconnected.observe_remaining(observed_at, remaining);
        connected.observe_remaining(10.0, 500);
        connected.sync(10.0, &mut store);

        disconnected.set_state(20.0, StoreState::Connected);
        disconnected.sync(20.0, &mut store);
        assert_eq!(disconnected.get_remaining(20.0), Some(expected));
    }
}

#[test]
fn restored_samples_are_probed_by_one_request() {
    let (mut earlier, mut store) = (Instance::with_known_quota(1), None);
    earlier.scheduler.hook.release_membership();
    earlier.sync(0.0, &mut store);

    let mut later = Instance::new(2);
    later.enqueue_requests(60.0, 10);
    assert_eq!(later.sync(60.0, &mut store), 1);
    later.observe_remaining(60.1, 900);
    assert_eq!(later.sync(60.1, &mut store), 9);
}

/// Returns an entry with a quota, a lease, an attempt in flight and a throttle's limiter.
fn create_busy_entry() -> StoreEntry {
    let (mut instance, mut store) = (Instance::with_known_quota(1), None);
    instance.enqueue_requests(0.0, 1);
    instance.sync(0.1, &mut store);
    let value = Duration::from_mins(1);
    let info = RateLimitInfo {
        status: 429,
        throttle: ThrottleStatus::Retryable,
        retry_after: Some(ServerTime { value, is_absolute: false, resolution: Duration::ZERO }),
        date: Some(Duration::from_secs(1_800_000_300)),
        ..RateLimitInfo::default()
    };
    let mut request = instance.create_request(0.2);
    let _ = instance.scheduler.observe_response(
        get_time(0.3),
        get_time(0.2),
        &mut request,
        &info,
        true,
        0.5,
    );
    instance.scheduler.release_attempt(request.attempt_id, AttemptOutcome::MaybeSent);
    instance.sync(0.5, &mut store);
    store.unwrap()
}

/// Checks the entry of [`create_busy_entry`] on a local clock that reads `now` after one second.
fn assert_busy_entry(entry: StoreEntry, now: f64) {
    let mut reader = Instance::new(2);
    reader.sync(now, &mut Some(entry));
    let request = reader.create_request(now);
    let delay = reader.scheduler.find_delay(get_time(now), &request).unwrap().delay;
    assert_eq!((delay.ready.get_wake_time().unwrap() - get_time(now)).get().round(), 59.0);
    assert_eq!(
        (reader.get_remaining(now), reader.scheduler.limits.attempts.len()),
        (Some(997.0), 1)
    );
}

#[test]
fn entry_means_the_same_on_another_clock() {
    let bytes = create_busy_entry().encode_entry(Seconds::new(500.0));
    let (now, clock_offset) = (-7199.0, Seconds::new(7700.0));
    let entry = StoreEntry::decode_entry(&bytes, get_time(now), clock_offset).unwrap();
    assert_eq!(entry.encode_entry(clock_offset), bytes);
    assert_busy_entry(entry, now);
}

#[test]
fn unchanged_entry_is_not_decoded_and_keeps_its_members() {
    let (mut first, mut second, mut store) =
        (Instance::with_known_quota(1), Instance::with_known_quota(2), None);
    first.sync(0.0, &mut store);
    second.sync(0.0, &mut store);
    let bytes = store.unwrap().encode_entry(Seconds::ZERO);
    let [other, own] = [&first, &second].map(|instance| {
        let base_version = instance.scheduler.hook.get_base_version();
        EntryContent::decode(&bytes, base_version, get_time(0.1), Seconds::ZERO)
    });
    assert!(matches!((other, &own), (EntryContent::Decoded(_), EntryContent::Unchanged)));

    let input = SyncInput { entry: own, ..SyncInput::default() };
    let count_members = |entry: &StoreEntry| entry.members.len();
    let result = begin_sync(&mut second.scheduler, get_time(0.1), input, |(), _| (), count_members);
    assert_eq!(result.unwrap().0, 2);
}

#[test]
fn entry_from_before_a_backward_clock_step_counts_as_new() {
    let bytes = create_busy_entry().encode_entry(Seconds::new(86_400.0));
    assert_busy_entry(StoreEntry::decode_entry(&bytes, get_time(0.5), Seconds::ZERO).unwrap(), 1.0);
}

#[test]
fn expired_or_truncated_entry_is_not_decoded() {
    let bytes = create_busy_entry().encode_entry(Seconds::ZERO);
    assert!(StoreEntry::decode_entry(&bytes, get_time(90_000.0), Seconds::ZERO).is_none());
    for length in 0..bytes.len() {
        assert!(StoreEntry::decode_entry(&bytes[..length], get_time(1.0), Seconds::ZERO).is_none());
    }
}

/// If this fails, stored entries would be lost. Make the new field optional, as `define_records`
/// describes, or else raise `FORMAT` and import the old format.
#[test]
fn sample_of_format_2_keeps_its_meaning() {
    let bytes = include_bytes!("../snapshot/samples/format-2.bin");
    let entry = StoreEntry::decode_entry(bytes, get_time(1.0), Seconds::ZERO)
        .expect("a stored field has changed");
    assert_busy_entry(entry, 1.0);
}

#[test]
fn sole_members_bounded_journal_updates_an_instance_that_joins() {
    let (mut busy, mut joining, mut store) =
        (Instance::with_known_quota(1), Instance::new(2), None);
    busy.sync(0.0, &mut store);
    joining.enqueue_requests(0.0, 1);
    joining.sync(0.0, &mut store);
    for remaining in (498..998).rev() {
        busy.observe_remaining((998 - remaining) as f64 / 5000.0, remaining);
    }
    let journal_length = busy.scheduler.hook.0.as_ref().unwrap().journal.len();
    assert!(journal_length < 500, "{journal_length}");

    busy.sync(0.1, &mut store);
    joining.sync(0.2, &mut store);
    // The joining instance's own request is still in flight.
    assert_eq!(joining.get_remaining(0.2).map(f64::round), Some(497.0));
}

#[test]
fn sole_member_of_many_accounts_syncs_each_less_often() {
    for (account_count, expected_interval) in [(1, 1.0), (1000, 5.0), (100_000, 10.0)] {
        let mut instance = Instance::with_known_quota(1);
        let input = SyncInput { account_count, ..SyncInput::default() };
        let ((), write) =
            begin_sync(&mut instance.scheduler, get_time(0.0), input, |(), _| (), |_| ()).unwrap();
        finish_sync(&mut instance.scheduler, write, true, |(), _| ());
        let due_at = get_sync_due_time(&instance.scheduler, get_time(0.0));
        assert_eq!(due_at, Some(get_time(expected_interval)));
        assert!(instance.try_admit(expected_interval));
    }
}

#[test]
fn new_quota_is_batched_only_if_it_is_plentiful_and_there_are_many_accounts() {
    for (account_count, remaining, expected_interval) in
        [(1, 999, 0.0), (1000, 5, 0.0), (1000, 999, 4.9)]
    {
        let mut instance = Instance::new(1);
        instance.enqueue_requests(0.0, 1);
        let input = SyncInput { account_count, ..SyncInput::default() };
        let ((), write) =
            begin_sync(&mut instance.scheduler, get_time(0.0), input, |(), _| (), |_| ()).unwrap();
        finish_sync(&mut instance.scheduler, write, true, |(), _| ());
        instance.observe_remaining(0.05, remaining);
        let due_at = get_sync_due_time(&instance.scheduler, get_time(0.05)).unwrap();
        let interval = (due_at - get_time(0.0)).get();
        assert!((interval - expected_interval).abs() < 0.01, "{account_count}: {interval}");
    }
}
