//! One account behind its lock, and the tasks that dispatch and sync it on time.

use std::sync::Arc;

use compact_str::CompactString;
use parking_lot::Mutex;

use super::account_state::{AccountState, send_result};
use super::origin_group::OriginGroup;
use super::services::GateServices;
use super::sync_round::{SyncRound, SyncTarget};
use super::timer::wait_until_due;
use crate::hash::HashKey;
use crate::ids::AccountId;
use crate::replication::{ImportKey, get_sync_due_time, set_store_state};
use crate::snapshot::compute_format_1_id;
use crate::time::{Seconds, Timestamp};

/// For how many of an account's models an entry of store format 1 is looked up.
const MAX_IMPORTED_MODEL_COUNT: usize = 64;

/// A dispatch checks every queue. The next one waits this long for each queue beyond
/// [`FREE_QUEUE_COUNT`], so that dispatches take a bounded share of the CPU.
const COOLDOWN_PER_QUEUE: Seconds = Seconds::new(1e-5);
const FREE_QUEUE_COUNT: usize = 32;

/// What distinguishes accounts.
#[derive(Clone, Copy)]
pub struct AccountKey<'a> {
    pub origin: &'a str,
    pub credential: Option<u64>,
}

impl AccountKey<'_> {
    pub fn compute_id(self, hash_key: &HashKey) -> AccountId {
        AccountId(
            hash_key
                .hash([self.origin.as_bytes(), &self.credential.unwrap_or_default().to_le_bytes()]),
        )
    }
}

/// One credential at one origin.
pub struct Account {
    pub id: AccountId,
    pub origin: CompactString,
    pub credential: Option<u64>,
    pub origin_group: Arc<OriginGroup>,
    pub state: Mutex<AccountState>,
    services: Arc<GateServices>,
    /// The hashes of the models whose format 1 entry has been looked up.
    imported_model_hashes: Mutex<Vec<u32>>,
}

impl Account {
    pub fn new(
        id: AccountId,
        key: AccountKey<'_>,
        origin_group: Arc<OriginGroup>,
        services: Arc<GateServices>,
    ) -> Self {
        Self {
            id,
            origin: key.origin.into(),
            credential: key.credential,
            origin_group,
            state: Mutex::default(),
            services,
            imported_model_hashes: Mutex::default(),
        }
    }

    /// Returns the origin's host, with no port or brackets.
    pub fn get_host(&self) -> &str {
        let authority = self.origin.split_once("://").map_or(&*self.origin, |(_, rest)| rest);
        match authority.strip_prefix('[') {
            Some(address) => address.split(']').next(),
            None => authority.split(':').next(),
        }
        .unwrap_or(authority)
    }

    /// Returns a hash of the credential that is safe to show.
    pub fn get_credential_digest(&self) -> Option<u64> {
        let hash = self.credential?;
        Some(
            self.services
                .store
                .as_ref()
                .map_or(hash, |connection| connection.store.conceal_hash(hash)),
        )
    }

    /// Schedules the import of `model`'s entry, since store format 1 had one for each model.
    pub fn register_model(self: &Arc<Self>, model: Option<&str>) {
        if self.services.store.as_ref().is_none_or(|connection| connection.store.is_embedded()) {
            return;
        }
        let hash_key = self.services.hash_key.get_key();
        let mut known_hashes = self.imported_model_hashes.lock();
        // The entry with no model holds the account's other requests, which count too.
        for model in [None, model] {
            let model_hash = model.map_or(0, |model| hash_key.hash([model]) as u32);
            if known_hashes.len() < MAX_IMPORTED_MODEL_COUNT && !known_hashes.contains(&model_hash)
            {
                known_hashes.push(model_hash);
                let entry_id = compute_format_1_id(&hash_key, &self.origin, self.credential, model);
                self.update(|state, _| {
                    state.scheduler.hook.add_pending_import(ImportKey { entry_id, model_hash })
                });
            }
        }
    }

    /// Runs `change` under the lock, and then admits whichever requests it has made ready.
    pub fn update<R>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut AccountState, Timestamp) -> R,
    ) -> R {
        let state = &mut *self.state.lock();
        let now = self.prepare_state(state);
        let had_waiting_requests = state.scheduler.count_waiting() > 0;
        let result = change(state, now);
        self.apply_change(state, now, had_waiting_requests);
        result
    }

    /// Returns the time, which is read under the lock so that the scheduler never sees it go back.
    fn prepare_state(&self, state: &mut AccountState) -> Timestamp {
        let GateServices { clock, store, instance_id, .. } = &*self.services;
        let now = clock.now();
        if let Some(store) = store {
            set_store_state(&mut state.scheduler, now, *instance_id, store.get_state());
        }
        now
    }

    /// Dispatches the queues and sets the timers, or leaves both to the end of a cooldown.
    fn apply_change(
        self: &Arc<Self>,
        state: &mut AccountState,
        now: Timestamp,
        had_waiting_requests: bool,
    ) {
        let has_waiting_requests = state.scheduler.count_waiting() > 0;
        if has_waiting_requests && state.cooldown_ends_at > Some(now) {
            return self.schedule_dispatch(state.cooldown_ends_at, state);
        }
        if had_waiting_requests || has_waiting_requests {
            self.dispatch_queues(state, now);
        }
        if let Some(store) = &self.services.store
            && state.sync_timer.set_due_time(get_sync_due_time(&state.scheduler, now))
        {
            store.sync_tasks.spawn(self.clone().run_sync_loop());
        }
    }

    fn dispatch_queues(self: &Arc<Self>, state: &mut AccountState, now: Timestamp) {
        self.schedule_dispatch(state.scheduler.dispatch(now, send_result), state);
        let excess_count = state.scheduler.iter_queues().skip(FREE_QUEUE_COUNT).count();
        state.cooldown_ends_at = Some(now + COOLDOWN_PER_QUEUE * excess_count as f64);
        let GateServices { clock, delay_notifier, .. } = &*self.services;
        let longest_delay = state.find_longest_delay();
        delay_notifier.update_notice(clock, &mut state.notice, &self.origin, longest_delay);
    }

    fn schedule_dispatch(self: &Arc<Self>, due_at: Option<Timestamp>, state: &mut AccountState) {
        if state.dispatch_timer.set_due_time(due_at) {
            tokio::spawn(self.clone().run_dispatch_loop());
        }
    }

    async fn run_dispatch_loop(self: Arc<Self>) {
        let read_timer = || self.state.lock().dispatch_timer.copy_for_task();
        while wait_until_due(&self.services.clock, read_timer).await {
            self.update(|_, _| ());
        }
    }

    async fn run_sync_loop(self: Arc<Self>) {
        let GateServices { store, clock, hash_key, .. } = &*self.services;
        let Some(connection) = store else { return };
        let hash_key = hash_key.get_key();
        let round =
            SyncRound { connection, clock, hash_key, account_id: self.id, host: self.get_host() };
        while wait_until_due(clock, || self.state.lock().sync_timer.copy_for_task()).await {
            // The task of an account that waits for its next sync stays small.
            Box::pin(round.sync_account(&self)).await;
        }
    }
}

impl SyncTarget for Arc<Account> {
    fn update_state<R>(&self, change: impl FnOnce(&mut AccountState, Timestamp) -> R) -> R {
        self.update(change)
    }
}
