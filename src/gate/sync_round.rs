//! The I/O of one account's sync: lock and read the entry, merge it, and write it back.

use super::account_state::{AccountState, send_result};
use super::clock::Clock;
use super::store_connection::StoreConnection;
use crate::hash::HashKey;
use crate::ids::AccountId;
use crate::replication::{
    EntryContent, StoreEntry, StoreState, SyncInput, begin_sync, compute_lock_backoff, finish_sync,
};
use crate::snapshot::Format1Entry;
use crate::store::{Commit, StoreError};
use crate::time::Timestamp;

/// After this many expired locks in a row, the store is too slow to use.
const MAX_EXPIRED_LOCK_COUNT: u32 = 3;

/// Gives a sync access to its account, whose lock it never holds across I/O.
pub trait SyncTarget {
    /// Runs `change` under the account's lock.
    fn update_state<R>(&self, change: impl FnOnce(&mut AccountState, Timestamp) -> R) -> R;
}

/// What the syncs of one account need.
pub struct SyncRound<'a> {
    pub connection: &'a StoreConnection,
    pub clock: &'a Clock,
    pub hash_key: HashKey,
    pub account_id: AccountId,
    pub host: &'a str,
}

impl SyncRound<'_> {
    /// Syncs `account` once. A failure disconnects the store.
    pub async fn sync_account(&self, account: &impl SyncTarget) {
        let _slot = self.connection.sync_slots.acquire().await;
        if let Err(error) = self.sync_until_written(account).await {
            self.connection.handle_failure(&error);
        }
        // Applies the store's state, and sets the timer of the next sync, which a cooldown would skip.
        account.update_state(|state, _| state.cooldown_ends_at = None);
    }

    async fn sync_until_written(&self, account: &impl SyncTarget) -> Result<(), StoreError> {
        for _ in 0..MAX_EXPIRED_LOCK_COUNT {
            if self.connection.get_state() != StoreState::Connected
                || self.attempt_sync(account).await? != Some(Commit::LockExpired)
            {
                return Ok(());
            }
        }
        Err(StoreError::LockExpired)
    }

    /// Returns `None` if the store was disconnected in the meantime.
    async fn attempt_sync(&self, account: &impl SyncTarget) -> Result<Option<Commit>, StoreError> {
        let store = &self.connection.store;
        let mut imports = Vec::new();
        let (import_keys, base_version) = account.update_state(|state, _| {
            (state.scheduler.hook.list_pending_imports(), state.scheduler.hook.get_base_version())
        });
        for key in import_keys {
            let bytes = store.read_format_1_entry(key.entry_id).await?;
            imports
                .push((key, bytes.and_then(|bytes| Format1Entry::decode(&bytes, &self.hash_key))));
        }
        let compute_backoff = |failure_count| {
            compute_lock_backoff(failure_count, store.get_instance_count(), rand::random())
                .to_duration()
        };
        let (lock, bytes) = store.lock_entry(self.account_id.0, compute_backoff).await?;

        let clock_offset = store.get_clock_offset();
        let input = SyncInput {
            entry: bytes.as_ref().map_or_default(|bytes| {
                EntryContent::decode(bytes, base_version, self.clock.now(), clock_offset)
            }),
            reset_sequence: store.get_reset_sequence(self.host),
            imports,
            clock_offset,
            account_count: self.connection.sync_tasks.len(),
        };
        // An entry with thousands of attempts takes a megabyte, so its buffer is used again.
        let mut bytes = bytes.unwrap_or_default();
        bytes.clear();
        let export = |entry: &StoreEntry| {
            entry.encode_into(&mut bytes, clock_offset);
            entry.compute_ttl()
        };
        let Some((ttl, write)) = account.update_state(|state, now| {
            begin_sync(&mut state.scheduler, now, input, send_result, export)
        }) else {
            return Ok(None);
        };
        let result = store.commit_entry(lock, bytes, ttl.to_duration()).await;
        let is_written = matches!(result, Ok(Commit::Written));
        account.update_state(|state, _| {
            finish_sync(&mut state.scheduler, write, is_written, send_result)
        });
        result.map(Some)
    }
}
