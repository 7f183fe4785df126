//! When to sync. The more instances share an account, the less often each syncs.

use super::write_history::WriteVersion;
use crate::pacing::account::AccountLimits;
use crate::pacing::delay::{Delay, DelayReason, ReadyAt};
use crate::time::{Seconds, Timestamp};

/// The members of an account together sync about this often, when each has a reason to.
const SYNC_INTERVAL: Seconds = Seconds::new(0.005);

/// The minimum time for which changes that are not urgent are batched.
const MIN_BATCH_INTERVAL: Seconds = Seconds::new(0.1);

/// The accounts of which an instance is the sole member together sync about every [`SYNC_INTERVAL`]
/// too, but each at least this often. It bounds how long a killed instance keeps its lease.
const MAX_SOLE_MEMBER_INTERVAL: Seconds = Seconds::new(10.0);

/// A sync copies each attempt, route and limiter. While no other member needs its changes, an
/// instance waits this long for each of them, so that syncs take a bounded share of its CPU.
const SOLE_MEMBER_INTERVAL_PER_ITEM: Seconds = Seconds::new(0.0002);

/// The minimum time between the syncs of a member with no changes.
const MIN_HEARTBEAT_INTERVAL: Seconds = Seconds::new(1.0);

/// After this many heartbeats without a sync, a member stops using its lease. After one more, the
/// other members reclaim it.
const MAX_MISSED_HEARTBEAT_COUNT: f64 = 2.0;

/// A queue whose delay ends within this time syncs at the batch interval, to have fresh samples.
const IMMINENT_DELAY: Seconds = Seconds::new(10.0);

/// After this many batch intervals, every other member has had the time to sync.
const YIELD_BATCH_COUNT: f64 = 1.5;

/// The first backoff after finding an entry locked, which is about one round trip.
const LOCK_BACKOFF_UNIT: Seconds = Seconds::new(0.001);

/// The lowest ceiling of that backoff, in units.
const MIN_LOCK_BACKOFF_CEILING: u32 = 16;

/// Returns the backoff after `failure_count` attempts to lock an entry, as one of `instance_count`
/// instances. `jitter` is a random number from 0 to 1.
pub fn compute_lock_backoff(failure_count: u32, instance_count: u32, jitter: f64) -> Seconds {
    let ceiling = f64::from(instance_count.max(MIN_LOCK_BACKOFF_CEILING));
    LOCK_BACKOFF_UNIT * (f64::from(failure_count).exp2().min(ceiling) * jitter)
}

/// Returns [`LastSync::batch_interval`], for an instance that is syncing `account_count` accounts.
pub fn compute_batch_interval(member_count: usize, account_count: usize) -> Seconds {
    MIN_BATCH_INTERVAL.max(match member_count {
        1 => MAX_SOLE_MEMBER_INTERVAL.min(SYNC_INTERVAL * account_count as f64),
        _ => SYNC_INTERVAL * member_count as f64,
    })
}

/// Returns [`LastSync::min_interval`] for the sole member of an account with `limits`.
pub fn compute_sole_member_interval(limits: &AccountLimits) -> Seconds {
    let item_count = limits.attempts.len() + limits.count_matchers();
    (SOLE_MEMBER_INTERVAL_PER_ITEM * item_count as f64).min(MIN_HEARTBEAT_INTERVAL)
}

/// The state of an account after its last sync.
#[derive(Clone, Copy, Debug)]
pub struct LastSync {
    pub synced_at: Timestamp,
    pub generation: WriteVersion,
    pub started_attempt_count: u64,
    pub revision: u32,
    pub remote_attempt_count: usize,
    pub member_count: usize,
    pub waiting_member_count: usize,
    /// How many accounts this instance was syncing.
    pub account_count: usize,
    /// How long any change waits.
    pub min_interval: Seconds,
    /// How long a change that is not urgent waits.
    pub batch_interval: Seconds,
    pub is_member: bool,
    /// Whether a new request would probably be admitted during the next sync.
    pub is_next: bool,
}

impl LastSync {
    /// Returns whether the lease of this sync is still valid.
    pub fn is_current(&self, now: Timestamp) -> bool {
        self.is_member
            && now < self.synced_at + self.get_heartbeat_interval() * MAX_MISSED_HEARTBEAT_COUNT
    }

    /// Returns when the other members may assume that this instance is gone.
    pub fn get_membership_expiry(&self) -> Timestamp {
        self.synced_at + self.get_heartbeat_interval() * (MAX_MISSED_HEARTBEAT_COUNT + 1.0)
    }

    /// Returns how long to yield to members that are ahead but admit nothing.
    pub fn get_yield_timeout(&self) -> Seconds {
        self.batch_interval * YIELD_BATCH_COUNT
    }

    /// Returns how long a new route or quota waits. Only an instance that joins would read that of a
    /// sole member, so it is batched once there are many accounts, unless a limit is active.
    pub fn get_new_route_interval(&self, has_active_limit: impl FnOnce() -> bool) -> Seconds {
        let interval = self.batch_interval - MIN_BATCH_INTERVAL;
        let is_batched = self.member_count == 1 && interval > Seconds::ZERO && !has_active_limit();
        if is_batched { interval } else { Seconds::ZERO }
    }

    pub fn get_heartbeat_interval(&self) -> Seconds {
        MIN_HEARTBEAT_INTERVAL.max(self.batch_interval)
    }

    /// Returns how long after this sync a queue with `delay` needs the next one.
    pub fn get_queue_interval(&self, delay: Delay) -> Seconds {
        let poll_interval = SYNC_INTERVAL * self.waiting_member_count.max(1) as f64;
        let has_remote_attempts = self.remote_attempt_count > 0;
        if !self.is_member {
            return Seconds::ZERO;
        }
        match (delay.reason, delay.ready) {
            (DelayReason::WaitingForSync, ReadyAt::NextResponse { timeout: None })
                if self.is_next =>
            {
                Seconds::ZERO
            }
            (DelayReason::WaitingForSync, _) => poll_interval,
            (DelayReason::Probing | DelayReason::Concurrency, _) if has_remote_attempts => {
                poll_interval
            }
            (_, ReadyAt::Estimate(_) | ReadyAt::NextResponse { .. }) if has_remote_attempts => {
                self.batch_interval
            }
            (_, ready) if ready.get_wake_time() > Some(self.synced_at + IMMINENT_DELAY) => {
                self.get_heartbeat_interval()
            }
            _ => self.batch_interval,
        }
    }
}
