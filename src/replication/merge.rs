//! Combines the store's entry with an instance's copy of the same account.

use super::entry::{EntryContent, Member, StoreEntry};
use super::replica::Replica;
use super::write_history::WriteVersion;
use crate::ids::{AttemptId, InstanceId, StaticLimitId};
use crate::pacing::account::{AccountLimits, AttemptOutcome};
use crate::pacing::static_limits::StaticLimits;
use crate::snapshot::{insert_sends, list_sends};
use crate::time::{Seconds, Timestamp};

/// Samples that are older than this when an instance first reads them are probed.
const MAX_FRESH_SAMPLE_AGE: Seconds = Seconds::new(2.0);

/// How long that probe may delay other requests, which is the bound on any cold start.
const RESTORE_PROBE_TIMEOUT: Seconds = Seconds::new(1.0);

/// The result of a merge.
pub struct MergedEntry {
    pub other_members: Vec<Member>,
    /// `None` if the local limits replace the store's.
    pub generation: Option<WriteVersion>,
}

/// Brings `local` up to date with `content`.
pub fn merge_entry(
    replica: &mut Replica,
    now: Timestamp,
    local: &mut AccountLimits,
    content: EntryContent,
) -> MergedEntry {
    let mut generation =
        replica.last_sync.map(|it| it.generation).filter(|_| !replica.is_authoritative);
    match content {
        EntryContent::Missing => {
            (replica.base_version, replica.base_members, generation) = (None, Vec::new(), None);
        }
        EntryContent::Unchanged => {}
        EntryContent::Decoded(mut entry) => {
            replica.base_members = std::mem::take(&mut entry.members);
            if replica.base_version.replace(entry.version) != Some(entry.version) {
                generation = merge_changed_entry(replica, now, local, *entry);
            }
        }
    }
    let is_other = |member: &&Member| member.id != replica.instance_id && member.expires_at > now;
    let other_members = replica.base_members.iter().filter(is_other).cloned().collect();
    MergedEntry { other_members, generation }
}

/// Merges an entry that `local` does not include. Returns the generation.
fn merge_changed_entry(
    replica: &mut Replica,
    now: Timestamp,
    local: &mut AccountLimits,
    entry: StoreEntry,
) -> Option<WriteVersion> {
    let (stored_response_at, local_response_at) =
        (entry.provenance.last_response_at, replica.provenance.last_response_at);
    if replica.last_sync.is_none() && stored_response_at < Some(now - MAX_FRESH_SAMPLE_AGE) {
        replica.restore_probe_ends_at = Some(now + RESTORE_PROBE_TIMEOUT);
    } else if stored_response_at > local_response_at {
        replica.restore_probe_ends_at = None;
    }
    if !is_journal_sufficient(replica, now, &entry) {
        return reconcile_limits(replica, local, entry);
    }
    adopt_limits(replica, local, entry.limits, entry.generation, stored_response_at);
    replica.provenance = entry.provenance;
    replica.provenance.last_response_at = stored_response_at.max(local_response_at);
    Some(entry.generation)
}

/// Returns whether the journal holds exactly the changes that `entry` lacks.
fn is_journal_sufficient(replica: &Replica, now: Timestamp, entry: &StoreEntry) -> bool {
    replica.journal.is_complete()
        && !replica.is_authoritative
        && replica.is_lease_valid(now)
        && entry.provenance.history.includes_history(&replica.provenance.history)
}

/// Merges after a period without syncs, or after the store has lost writes. Observations come from
/// the copy with the later response, and configured usage from both. Returns the generation.
fn reconcile_limits(
    replica: &mut Replica,
    local: &mut AccountLimits,
    entry: StoreEntry,
) -> Option<WriteVersion> {
    let StoreEntry { limits, provenance: stored, generation, .. } = entry;
    let known = &replica.provenance;
    let has_lost_writes = !stored.history.includes_history(&known.history);
    let mut configured = limits.configured.clone();
    for usage in local.configured.iter() {
        let missing_cost = stored.history.compute_missing_cost(
            &known.history,
            &replica.writer,
            replica.committed_writer.as_ref(),
            usage.limit.id,
        );
        let sends = list_sends(&usage.sends);
        // The history lists only recent writers, so after a loss the local total is a lower bound.
        let shortfall = if has_lost_writes {
            compute_shortfall(&configured, usage.limit.id, &sends)
        } else {
            0.0
        };
        insert_sends(
            &mut configured,
            usage.limit,
            select_latest(&sends, missing_cost.max(shortfall)),
        );
    }

    let is_local_newer = has_lost_writes && known.last_response_at > stored.last_response_at;
    let generation = if replica.is_authoritative || is_local_newer {
        copy_attempts(&limits, local, |owner_id| owner_id != replica.instance_id);
        None
    } else {
        replica.journal.retain_events_after(stored.last_response_at);
        adopt_limits(replica, local, limits, generation, stored.last_response_at);
        replica.provenance.reset_sequence = stored.reset_sequence;
        Some(generation)
    };
    replace_sends(&mut local.configured, configured);
    replica.journal.mark_incomplete();

    let known = &mut replica.provenance;
    let history = std::mem::replace(&mut known.history, stored.history);
    known.history.merge_history(&history);
    known.last_response_at = known.last_response_at.max(stored.last_response_at);
    known.imported_ids.retain(|id| has_lost_writes && !stored.imported_ids.contains(id));
    known.imported_ids.extend(stored.imported_ids);
    generation
}

/// Replaces `local` with `stored`, to which it applies the journal and the local attempts.
fn adopt_limits(
    replica: &Replica,
    local: &mut AccountLimits,
    mut stored: AccountLimits,
    generation: WriteVersion,
    last_response_at: Option<Timestamp>,
) {
    let remote_count = replica.last_sync.map_or(0, |last_sync| {
        let started_count =
            stored.attempts.get_started_count().saturating_sub(last_sync.started_attempt_count);
        last_sync.remote_attempt_count as u64
            + if generation == last_sync.generation { started_count } else { 0 }
    });
    replica.journal.replay_events(&mut stored, last_response_at, remote_count);
    copy_attempts(local, &mut stored, |owner_id| owner_id == replica.instance_id);
    *local = stored;
}

/// Returns by how much `sends` exceed the usage in `stored` over the period that they cover.
fn compute_shortfall(
    stored: &StaticLimits,
    limit_id: StaticLimitId,
    sends: &[(Timestamp, f64)],
) -> f64 {
    let stored_sum_since =
        |time| stored.get(limit_id).map_or(0.0, |usage| usage.sends.sum_since(time));
    // A log keeps two windows, so the stored one may have dropped what the local one still has.
    let Some((_, window)) = stored.get(limit_id).and_then(|usage| usage.limit.rate) else {
        return sends.iter().map(|(_, cost)| cost).sum();
    };
    let Some(&(last_sent_at, _)) = sends.last() else { return 0.0 };
    let since = last_sent_at - Seconds::from(window);
    let recent_sends = sends.iter().filter(|(sent_at, _)| *sent_at > since);
    recent_sends.map(|(_, cost)| cost).sum::<f64>() - stored_sum_since(since)
}

/// Returns the latest of `sends` whose costs add up to `total_cost`.
fn select_latest(sends: &[(Timestamp, f64)], mut total_cost: f64) -> Vec<(Timestamp, f64)> {
    let selected = sends.iter().rev().map_while(|&(sent_at, cost)| {
        let remaining_cost = total_cost;
        total_cost -= cost;
        (remaining_cost > 0.0).then_some((sent_at, cost.min(remaining_cost)))
    });
    selected.collect()
}

/// Gives `target` the send logs of `source`, and keeps its counts of requests in flight.
fn replace_sends(target: &mut StaticLimits, mut source: StaticLimits) {
    for usage in &mut source.usages {
        usage.in_flight_count = target.get(usage.limit.id).map_or(0, |usage| usage.in_flight_count);
    }
    *target = source;
}

/// Ends the selected attempts, whose responses will never be known.
pub fn expire_attempts(limits: &mut AccountLimits, is_selected: impl Fn(AttemptId) -> bool) {
    let attempt_ids = limits.attempts.iter().map(|(id, _)| id);
    for attempt_id in Vec::from_iter(attempt_ids.filter(|&id| is_selected(id))) {
        limits.release_attempt(attempt_id, AttemptOutcome::MaybeSent);
    }
}

/// Makes the selected instances' attempts in `target` the same as in `source`.
fn copy_attempts(
    source: &AccountLimits,
    target: &mut AccountLimits,
    is_selected: impl Fn(InstanceId) -> bool,
) {
    expire_attempts(target, |id| is_selected(id.instance_id) && source.attempts.get(id).is_none());
    for (id, attempt) in source.attempts.iter() {
        if is_selected(id.instance_id) && target.attempts.get(id).is_none() {
            let charges = target.resolve_charges(&attempt.profile);
            target.reserve_charges(attempt.sent_at, id, &attempt.profile, charges, Seconds::ZERO);
        }
    }
}
