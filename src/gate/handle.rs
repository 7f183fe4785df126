//! The gate's public interface.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::clock::Clock;
use super::delay_notifier::{DelayNotice, DelayNotifier};
use super::permit::Permit;
use super::registry::AccountRegistry;
use super::services::GateServices;
use super::status::Status;
use super::store_connection::StoreConnection;
use super::{status_report, store_control};
use crate::hash::{HashKey, SharedHashKey};
use crate::ids::{InstanceId, RequestId};
use crate::pacing::{RejectionCause, RequestInfo, RequestPolicy};
use crate::store::{StoreError, StoreLocation};

/// Bounds on what the gate keeps in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GateLimits {
    /// The maximum number of queued requests. One client group may use half of what the others leave.
    pub queue: usize,
    /// The maximum number of accounts. Those with no active limit are evicted first.
    pub accounts: usize,
}

/// Decides when each request may be sent.
pub struct Gate {
    registry: Arc<AccountRegistry>,
    next_request_id: AtomicU64,
}

impl Gate {
    /// Starts a gate, which keeps and shares its quotas in the store at `location` if one is given.
    /// Requires a tokio runtime.
    pub async fn start(
        limits: GateLimits,
        location: Option<StoreLocation>,
    ) -> anyhow::Result<Arc<Self>> {
        let (instance_id, clock) = (InstanceId(rand::random()), Clock::new());
        let store = match location {
            Some(location) => Some(StoreConnection::open(location, instance_id, &clock).await?),
            None => None,
        };
        let hash_key = store
            .as_ref()
            .map_or_else(HashKey::random, |connection| connection.store.get_hash_key());
        let services = GateServices {
            instance_id,
            hash_key: hash_key.into(),
            clock,
            queue_capacity: Mutex::default(),
            delay_notifier: DelayNotifier::default(),
            store,
            is_draining: AtomicBool::new(false),
        };
        let gate = Self {
            registry: Arc::new(AccountRegistry::new(services)),
            next_request_id: AtomicU64::new(0),
        };
        gate.set_limits(limits);
        store_control::start_heartbeats(&gate.registry);
        Ok(Arc::new(gate))
    }

    /// Returns the key under which credentials must be hashed.
    pub fn get_hash_key(&self) -> &SharedHashKey {
        &self.registry.services.hash_key
    }

    /// Applies new limits.
    pub fn set_limits(&self, limits: GateLimits) {
        self.registry.services.queue_capacity.lock().capacity = limits.queue;
        self.registry.set_capacity(limits.accounts);
    }

    /// Registers a request. The permit borrows nothing, and can be dropped at any time.
    pub fn create_permit(&self, info: &RequestInfo<'_>, policy: RequestPolicy) -> Permit {
        Permit::new(
            self.registry.clone(),
            RequestId(self.next_request_id.fetch_add(1, Relaxed)),
            info,
            policy,
        )
    }

    /// Returns a channel with the latest long delay. Each is also logged when it starts.
    pub fn subscribe_to_delays(&self) -> watch::Receiver<Option<DelayNotice>> {
        self.registry.services.delay_notifier.subscribe()
    }

    /// Estimates the time until the queue for `origin` is empty.
    pub fn estimate_drain_time(&self, origin: &str) -> Option<Duration> {
        let (accounts, clock) = (self.registry.list_accounts(), &self.registry.services.clock);
        let accounts = accounts.iter().filter(|account| account.origin == origin);
        let drain_times =
            accounts.filter_map(|account| account.state.lock().estimate_drain_time(clock.now()));
        Some(drain_times.max()?.to_duration())
    }

    /// Returns the gate's totals, and the state of at most `max_quota_count` quotas.
    pub fn get_status(&self, max_quota_count: usize) -> Status {
        status_report::build_status(&self.registry, max_quota_count)
    }

    /// Rejects every request that is waiting, or that would have to wait from now on.
    pub fn drain(&self) {
        self.registry.services.is_draining.store(true, Relaxed);
        for account in self.registry.list_accounts() {
            account.update(|state, now| state.reject_all(now, RejectionCause::ShuttingDown));
        }
    }

    /// Forgets the pauses, inferred limits and reported quotas of `host`, or of every host, in all
    /// instances that share the store. `host` is in lower case, with no port or brackets.
    pub async fn reset_accounts(&self, host: Option<&str>) -> Result<(), StoreError> {
        store_control::reset_accounts(&self.registry, host).await
    }

    /// Writes the last changes to the store, if there is one, and gives up this instance's leases.
    pub async fn disconnect_store(&self) {
        store_control::disconnect_store(&self.registry).await;
    }
}
