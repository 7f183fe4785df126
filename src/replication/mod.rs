//! Shares an account's limits among instances, through a store that holds only bytes and a lock.
//!
//! Each instance paces by its own copy, and keeps a journal of its changes. In a sync it locks the
//! store's entry, replays the journal onto that, and adopts the result. While it holds the lock it
//! admits its fair share of queued requests, and takes a lease on whatever is plentiful, so that
//! later requests need no sync. While the store is unreachable, it keeps to an offline share.

mod admission;
#[cfg(test)]
mod crash_tests;
mod entry;
mod fair_share;
mod hook;
mod journal;
mod lease;
mod merge;
mod offline_share;
mod replica;
mod sync;
mod sync_schedule;
#[cfg(test)]
mod tests;
mod write_history;

pub use entry::{EntryContent, StoreEntry};
pub use replica::{ImportKey, StoreState};
#[cfg(test)]
pub use sync::PendingWrite;
pub use sync::{
    ReplicatedScheduler, SyncInput, begin_sync, count_local_attempts, finish_sync,
    get_sync_due_time, set_store_state,
};
pub use sync_schedule::compute_lock_backoff;
