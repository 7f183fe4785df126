//! A sync: what an instance does while it holds the lock on an account's entry, and when one is due.

use super::entry::{EntryContent, Member, PendingDemand, StoreEntry};
use super::fair_share::{FairShare, build_demand};
use super::hook::Replication;
use super::lease::{Lease, OtherLeases};
use super::merge::{MergedEntry, expire_attempts, merge_entry};
use super::offline_share::OfflineShare;
use super::replica::{GracePeriod, ImportKey, Replica, StoreState};
use super::sync_schedule::{LastSync, compute_batch_interval, compute_sole_member_interval};
use super::write_history::{WriteHistory, WriteVersion, Writer};
use crate::ids::{AttemptId, InstanceId};
use crate::pacing::account::AttemptOutcome;
use crate::pacing::delay::DelayReason;
use crate::pacing::scheduler::{AdmissionResult, Scheduler};
use crate::snapshot::{Format1Entry, ImportContext, import_entry};
use crate::time::{Seconds, Timestamp};

/// Every instance tries to reconnect within this time of the first.
const RECONNECT_GRACE_PERIOD: Seconds = Seconds::new(1.5);

/// A scheduler whose account can be shared through a store.
pub type ReplicatedScheduler<W> = Scheduler<W, Replication>;

/// What a sync has read from the store.
#[derive(Debug, Default)]
pub struct SyncInput {
    /// The account's entry, which must be locked.
    pub entry: EntryContent,
    /// The latest `paceline reset` of the account's host.
    pub reset_sequence: u64,
    /// The pending imports, each with its entry if that exists.
    pub imports: Vec<(ImportKey, Option<Format1Entry>)>,
    /// The store's time minus the local time.
    pub clock_offset: Seconds,
    /// How many accounts this instance is syncing.
    pub account_count: usize,
}

/// What depends on whether the write of an entry succeeds.
#[must_use]
pub struct PendingWrite<W> {
    version: WriteVersion,
    members: Vec<Member>,
    history: WriteHistory,
    writer: Writer,
    /// Admitted requests that use a configured limit. They are woken once the store counts them.
    withheld: Vec<(AttemptId, W)>,
    import_keys: Vec<ImportKey>,
    was_authoritative: bool,
}

/// Shares the account as `instance_id`, or records that the store's state has changed.
pub fn set_store_state<W>(
    scheduler: &mut ReplicatedScheduler<W>,
    now: Timestamp,
    instance_id: InstanceId,
    state: StoreState,
) {
    let replica = scheduler.hook.0.get_or_insert_with(|| Box::new(Replica::new(instance_id, now)));
    match (std::mem::replace(&mut replica.store_state, state), state) {
        (StoreState::Connected, StoreState::Disconnected { .. }) => {
            if replica.grace_period.take().is_none_or(|grace| now >= grace.ends_at) {
                replica.offline_share = OfflineShare::default();
            }
            replica.lease = Lease::default();
            replica.journal.mark_incomplete();
            replica.last_sync.iter_mut().for_each(|last_sync| last_sync.is_member = false);
            expire_attempts(&mut scheduler.limits, |id| id.instance_id != instance_id);
        }
        (StoreState::Disconnected { instance_count }, StoreState::Connected) => {
            let ends_at = now + RECONNECT_GRACE_PERIOD;
            replica.grace_period = Some(GracePeriod { instance_count, ends_at });
            // The store may have lost the entry, and a new instance would then be throttled.
            replica.needs_immediate_sync |= scheduler.limits.has_active_limit(now);
        }
        _ => {}
    }
}

/// Returns how many of the account's attempts in flight belong to this instance.
pub fn count_local_attempts<W>(scheduler: &ReplicatedScheduler<W>) -> usize {
    let attempts = &scheduler.limits.attempts;
    match &scheduler.hook.0 {
        Some(replica) => {
            attempts.iter().filter(|(id, _)| id.instance_id == replica.instance_id).count()
        }
        None => attempts.len(),
    }
}

/// Returns when the next sync is due, if one is. The time may have passed.
pub fn get_sync_due_time<W>(
    scheduler: &ReplicatedScheduler<W>,
    now: Timestamp,
) -> Option<Timestamp> {
    let replica =
        scheduler.hook.0.as_ref().filter(|replica| replica.store_state == StoreState::Connected)?;
    let iter_delays = || scheduler.iter_queues().filter_map(|queue| Some(queue.delay?.delay));
    let Some(last_sync) = &replica.last_sync else {
        let has_changes = replica.needs_immediate_sync || !replica.journal.is_empty();
        return (has_changes || iter_delays().next().is_some()).then_some(now);
    };
    let is_urgent =
        !last_sync.is_member || last_sync.waiting_member_count > 0 || replica.lease.is_low();
    let journal_interval = if replica.needs_immediate_sync {
        Some(Seconds::ZERO)
    } else if replica.journal.is_empty() {
        last_sync.is_member.then(|| last_sync.get_heartbeat_interval())
    } else {
        let interval = if is_urgent {
            Seconds::ZERO
        } else if scheduler.limits.get_revision() == last_sync.revision {
            last_sync.batch_interval
        } else {
            last_sync.get_new_route_interval(|| scheduler.limits.has_active_limit(now))
        };
        Some(interval.max(last_sync.min_interval))
    };
    let interval = if scheduler.count_waiting() == 0 {
        journal_interval
    } else {
        iter_delays().map(|delay| last_sync.get_queue_interval(delay)).chain(journal_interval).min()
    };
    Some(last_sync.synced_at + interval?)
}

/// Merges what the store holds, and dispatches. The caller writes what `export` makes of the new
/// entry, and then calls [`finish_sync`]. Returns `None` if the store is disconnected.
pub fn begin_sync<W, E>(
    scheduler: &mut ReplicatedScheduler<W>,
    now: Timestamp,
    mut input: SyncInput,
    mut wake: impl FnMut(W, AdmissionResult),
    export: impl FnOnce(&StoreEntry) -> E,
) -> Option<(E, PendingWrite<W>)> {
    let revision = scheduler.limits.get_revision();
    let replica =
        scheduler.hook.0.as_mut().filter(|replica| replica.store_state == StoreState::Connected)?;
    let MergedEntry { other_members, generation } =
        merge_entry(replica, now, &mut scheduler.limits, std::mem::take(&mut input.entry));
    let was_authoritative = std::mem::take(&mut replica.is_authoritative);
    let version = replica.writer.start_write(now);
    let generation = generation.unwrap_or(version);
    if replica.provenance.reset_sequence < input.reset_sequence {
        replica.provenance.reset_sequence = input.reset_sequence;
        scheduler.limits.forget_observations(now);
    }
    import_entries(scheduler, now, &input);

    let replica = scheduler.hook.0.as_mut()?;
    let (instance_id, first_event_index) = (replica.instance_id, replica.journal.len());
    let is_member = |id| other_members.binary_search_by_key(&id, |member| member.id).is_ok();
    expire_attempts(&mut scheduler.limits, |id| {
        id.instance_id != instance_id && !is_member(id.instance_id)
    });
    start_fair_share(replica, now, other_members);
    // The same revision of other limits may have other routes.
    if replica.last_sync.is_none_or(|last_sync| {
        (last_sync.revision, last_sync.generation) != (revision, generation)
    }) {
        scheduler.invalidate_queue_keys();
    }
    let mut admitted = Vec::new();
    scheduler.dispatch(now, |waker, result| match result {
        Ok(()) => admitted.push(waker),
        Err(_) => wake(waker, result),
    });
    let entry = build_entry(scheduler, now, version, generation, input.account_count)?;
    let exported = export(&entry);
    let StoreEntry { limits, members, provenance, .. } = entry;
    scheduler.limits = limits;

    let replica = scheduler.hook.0.as_ref()?;
    let mut withheld = Vec::new();
    for ((attempt_id, profile), waker) in
        replica.journal.list_reservations(first_event_index).zip(admitted)
    {
        if profile.configured_limits.is_empty() {
            wake(waker, Ok(()));
        } else {
            withheld.push((attempt_id, waker));
        }
    }
    let import_keys = input.imports.iter().map(|&(key, _)| key).collect();
    let (history, writer) = (provenance.history, replica.writer.clone());
    let write = PendingWrite {
        version,
        members,
        history,
        writer,
        withheld,
        import_keys,
        was_authoritative,
    };
    Some((exported, write))
}

/// Ends a sync. Unless the entry `is_written`, the journal is kept, and the wakers of the withheld
/// requests are dropped, which must make those requests ask for admission again.
pub fn finish_sync<W>(
    scheduler: &mut ReplicatedScheduler<W>,
    write: PendingWrite<W>,
    is_written: bool,
    mut wake: impl FnMut(W, AdmissionResult),
) {
    let Some(replica) = &mut scheduler.hook.0 else { return };
    if is_written {
        replica.journal.confirm_write();
        replica.lease.confirm_renewal();
        (replica.base_version, replica.base_members) = (Some(write.version), write.members);
        replica.provenance.history = write.history;
        replica.committed_writer = Some(write.writer);
        write.withheld.into_iter().for_each(|(_, waker)| wake(waker, Ok(())));
        return;
    }
    replica.journal.mark_incomplete();
    replica.lease = Lease::default();
    replica.needs_immediate_sync = true;
    replica.is_authoritative |= write.was_authoritative;
    replica.pending_imports.extend(write.import_keys);
    for (attempt_id, _) in write.withheld {
        scheduler.release_attempt(attempt_id, AttemptOutcome::NotSent);
    }
}

/// Lets the next dispatch admit this instance's part of what `other_members` also wait for.
fn start_fair_share(replica: &mut Replica, now: Timestamp, other_members: Vec<Member>) {
    // Each admission by another member restarts the timeout of an instance that is yielding.
    let admission_times = other_members.iter().filter_map(|member| member.last_admitted_at);
    let yielding_since =
        replica.yielding_since.map(|since| admission_times.fold(since, Timestamp::max));
    let is_overdue = yielding_since
        .zip(replica.last_sync)
        .is_some_and(|(since, last_sync)| now > since + last_sync.get_yield_timeout());
    replica.yielding_since = yielding_since.filter(|_| !is_overdue);
    replica.other_leases = OtherLeases::new(&other_members);
    replica.fair_share = Some(FairShare::new(other_members, replica.last_admitted_at, is_overdue));
}

/// Imports each entry of format 1 that no instance has imported yet.
fn import_entries<W>(scheduler: &mut ReplicatedScheduler<W>, now: Timestamp, input: &SyncInput) {
    for (key, entry) in &input.imports {
        let profiles = scheduler.iter_queues().map(|queue| &queue.head.profile);
        let configured_limits =
            Vec::from_iter(profiles.flat_map(|profile| profile.configured_limits.iter().copied()));
        let Some(replica) = &mut scheduler.hook.0 else { return };
        replica.pending_imports.retain(|pending| pending != key);
        if let Some(entry) = entry
            && !replica.provenance.imported_ids.contains(&key.entry_id)
        {
            replica.provenance.imported_ids.push(key.entry_id);
            let context = ImportContext {
                now,
                clock_offset: input.clock_offset,
                model_hash: key.model_hash,
                configured_limits: &configured_limits,
            };
            import_entry(&mut scheduler.limits, entry, context);
        }
    }
}

/// Renews the lease, and records in the entry what this instance holds and waits for. The
/// scheduler's limits are moved into the entry, since a copy would have every attempt in flight.
fn build_entry<W>(
    scheduler: &mut ReplicatedScheduler<W>,
    now: Timestamp,
    version: WriteVersion,
    generation: WriteVersion,
    account_count: usize,
) -> Option<StoreEntry> {
    let demands = list_demands(scheduler);
    let is_yielding = (scheduler.iter_queues().filter_map(|queue| queue.delay))
        .any(|delay| delay.delay.reason == DelayReason::WaitingForSync);
    let (is_waiting, local_attempt_count) =
        (scheduler.count_waiting() > 0, count_local_attempts(scheduler));

    let (limits, replica) = (&scheduler.limits, scheduler.hook.0.as_mut()?);
    let (last_admitted_at, fair_share) = (replica.last_admitted_at, replica.fair_share.take()?);
    let lease = replica.lease.renew(now - replica.idle_timeout, |limit_id, terms| {
        let available = limits.get_available(now, limit_id, terms.reserve_fraction);
        let allowance =
            limits.read_shares().get_allowance(now, limit_id, &terms.share, terms.reserve_fraction);
        let usable = allowance.map_or(available, |allowance| allowance.min(available));
        fair_share.get_leasable(limit_id, usable - replica.other_leases.sum_amounts(limit_id))
    });
    let is_first = demands.is_empty()
        || demands
            .iter()
            .any(|&demand| fair_share.count_instances_ahead(demand, last_admitted_at) == 0);
    let mut members = fair_share.other_members;
    let has_recent_request = replica.last_sent_at > Some(now - replica.idle_timeout);
    let is_member =
        !replica.is_leaving && (is_waiting || local_attempt_count > 0 || has_recent_request);
    let is_sole_member = is_member && members.is_empty();
    let last_sync = LastSync {
        synced_at: now,
        generation,
        started_attempt_count: limits.attempts.get_started_count(),
        revision: limits.get_revision(),
        remote_attempt_count: limits.attempts.len() - local_attempt_count,
        member_count: members.len() + 1,
        waiting_member_count: members.iter().filter(|member| !member.demands.is_empty()).count()
            + usize::from(is_waiting),
        account_count,
        min_interval: if is_sole_member {
            compute_sole_member_interval(limits)
        } else {
            Seconds::ZERO
        },
        batch_interval: compute_batch_interval(members.len() + 1, account_count),
        is_member,
        is_next: is_first && !is_yielding,
    };
    replica.last_sync = Some(last_sync);
    replica.yielding_since =
        if is_yielding { replica.yielding_since.or(Some(now)).max(last_admitted_at) } else { None };
    // The entry includes the requests that this sync admitted.
    replica.journal.start_write();
    replica.needs_immediate_sync = false;

    let id = replica.instance_id;
    if is_member {
        let member = Member {
            id,
            expires_at: last_sync.get_membership_expiry(),
            last_admitted_at,
            demands,
            lease,
        };
        members.insert(members.partition_point(|member| member.id < id), member);
    }
    let mut provenance = replica.provenance.clone();
    provenance.history.record_write(replica.writer.clone());
    Some(StoreEntry {
        version,
        written_at: now,
        generation,
        limits: std::mem::take(&mut scheduler.limits),
        members,
        provenance,
    })
}

/// Returns one demand for each consumable limit that a queue waits for.
fn list_demands<W>(scheduler: &ReplicatedScheduler<W>) -> Vec<PendingDemand> {
    let mut demands = Vec::<PendingDemand>::new();
    // A queue that waits for its own share does not compete for the limit.
    let competing_queues = (scheduler.iter_queues())
        .filter(|queue| !queue.delay.is_some_and(|delay| delay.delay.reason.is_client_specific()));
    for queue in competing_queues {
        for charge in
            scheduler.limits.resolve_route_charges(&queue.head.profile, queue.route_match).items
        {
            if scheduler.limits.is_limit_consumable(charge.limit_id)
                && demands.iter().all(|demand| demand.limit_id != charge.limit_id)
            {
                demands.push(build_demand(charge.limit_id, queue.head));
            }
        }
    }
    demands
}
