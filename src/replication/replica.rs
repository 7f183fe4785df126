//! What an instance keeps in order to share one account.

use super::entry::{Member, Provenance};
use super::fair_share::FairShare;
use super::journal::{Journal, LimitEvent};
use super::lease::{Lease, OtherLeases};
use super::offline_share::OfflineShare;
use super::sync_schedule::LastSync;
use super::write_history::{WriteVersion, Writer};
use crate::ids::{AttemptId, InstanceId};
use crate::time::{Seconds, Timestamp};

/// An instance stays a member for twice its longest gap between requests, within these bounds.
const MIN_IDLE_TIMEOUT: Seconds = Seconds::new(2.0);
const MAX_IDLE_TIMEOUT: Seconds = Seconds::new(60.0);

/// How many events a journal keeps while no other instance reads its changes. The latest samples
/// include the rest.
const MAX_JOURNAL_LENGTH: usize = 256;

/// The accounts of an instance share this many events, but each keeps a few requests' worth.
const TOTAL_JOURNAL_LENGTH: usize = 16_384;
const MIN_JOURNAL_LENGTH: usize = 8;

/// Whether the store can be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreState {
    /// The store is reachable.
    Connected,
    /// The store is unreachable.
    Disconnected {
        /// How many instances last used the store, including this one.
        instance_count: u32,
    },
}

/// Names an entry of store format 1 that may hold part of an account.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImportKey {
    /// The entry's id.
    pub entry_id: u64,
    /// The hash of its model, or 0.
    pub model_hash: u32,
}

/// After a reconnect, the limits stay divided until the other instances have reconnected too.
#[derive(Clone, Copy, Debug)]
pub struct GracePeriod {
    pub instance_count: u32,
    pub ends_at: Timestamp,
}

/// One instance's state for one shared account.
#[derive(Debug)]
pub struct Replica {
    pub instance_id: InstanceId,
    pub store_state: StoreState,
    pub journal: Journal,
    /// What has gone into the local limits. Its history lists only confirmed writes.
    pub provenance: Provenance,
    /// The stored entry that the local limits are known to include.
    pub base_version: Option<WriteVersion>,
    /// The members in that entry.
    pub base_members: Vec<Member>,
    /// This instance's totals now, and at its last confirmed write.
    pub writer: Writer,
    pub committed_writer: Option<Writer>,
    /// The entries that must be imported before a request is admitted.
    pub pending_imports: Vec<ImportKey>,
    /// While set, the samples are old, so only one request to a reported quota may be in flight.
    pub restore_probe_ends_at: Option<Timestamp>,
    /// Whether the process is about to exit.
    pub is_leaving: bool,
    /// Whether the journal has something that the other instances need at once.
    pub needs_immediate_sync: bool,
    /// Whether the next sync replaces the store's limits with this instance's.
    pub is_authoritative: bool,
    pub lease: Lease,
    pub other_leases: OtherLeases,
    pub offline_share: OfflineShare,
    pub grace_period: Option<GracePeriod>,
    /// Present during a sync.
    pub fair_share: Option<FairShare>,
    pub last_sync: Option<LastSync>,
    pub last_sent_at: Option<Timestamp>,
    /// When a request was last admitted during a sync.
    pub last_admitted_at: Option<Timestamp>,
    /// How long after `last_sent_at` the instance gives up its lease and stops syncing.
    pub idle_timeout: Seconds,
    /// Since when the queue has yielded to other instances, none of which has admitted a request.
    pub yielding_since: Option<Timestamp>,
}

impl Replica {
    pub fn new(instance_id: InstanceId, now: Timestamp) -> Self {
        Self {
            instance_id,
            store_state: StoreState::Connected,
            journal: Journal::default(),
            provenance: Provenance::default(),
            base_version: None,
            base_members: Vec::new(),
            writer: Writer::new(instance_id, now),
            committed_writer: None,
            pending_imports: Vec::new(),
            restore_probe_ends_at: None,
            is_leaving: false,
            needs_immediate_sync: false,
            is_authoritative: false,
            lease: Lease::default(),
            other_leases: OtherLeases::default(),
            offline_share: OfflineShare::default(),
            grace_period: None,
            fair_share: None,
            last_sync: None,
            last_sent_at: None,
            last_admitted_at: None,
            idle_timeout: MIN_IDLE_TIMEOUT,
            yielding_since: None,
        }
    }

    pub fn get_instance_count(&self, now: Timestamp) -> u32 {
        match (self.store_state, self.grace_period) {
            (StoreState::Disconnected { instance_count }, _) => instance_count,
            (StoreState::Connected, Some(grace)) if now < grace.ends_at => grace.instance_count,
            (StoreState::Connected, _) => 1,
        }
    }

    /// Returns whether the other members still count on this instance, and so leave its lease.
    pub fn is_lease_valid(&self, now: Timestamp) -> bool {
        self.last_sync.is_some_and(|last_sync| last_sync.is_current(now))
    }

    /// Records that a request is sent at `now`, and adapts the idle timeout to the gap before it.
    pub fn record_send_time(&mut self, now: Timestamp) {
        let idle_timeout =
            self.last_sent_at.map(|sent_at| self.idle_timeout.max((now - sent_at) * 2.0));
        self.idle_timeout =
            idle_timeout.filter(|&timeout| timeout <= MAX_IDLE_TIMEOUT).unwrap_or(MIN_IDLE_TIMEOUT);
        self.last_sent_at = Some(now);
    }

    pub fn record_event(&mut self, attempt_id: AttemptId, event: LimitEvent) {
        let max_length = match self.last_sync {
            _ if self.store_state != StoreState::Connected => MAX_JOURNAL_LENGTH,
            // A sole member replays its journal only if another instance joins. During a sync,
            // the requests that it admits are found by their index.
            Some(LastSync { member_count: 1, account_count, .. }) if self.fair_share.is_none() => {
                (TOTAL_JOURNAL_LENGTH / account_count.max(1))
                    .clamp(MIN_JOURNAL_LENGTH, MAX_JOURNAL_LENGTH)
            }
            _ => usize::MAX,
        };
        self.journal.push(attempt_id, event, max_length);
    }
}
