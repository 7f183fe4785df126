//! The uses of the store that concern all accounts: heartbeats, resets and the shutdown.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};

use super::registry::AccountRegistry;
use crate::replication::StoreState;
use crate::store::StoreError;

/// How often an instance renews its membership, or tries to reconnect.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// How long the last changes may take to reach the store at shutdown.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// Starts the heartbeats, if there is a store.
pub fn start_heartbeats(registry: &Arc<AccountRegistry>) {
    if registry.services.store.is_some() {
        tokio::spawn(run_heartbeat_loop(Arc::downgrade(registry)));
    }
}

/// Writes the last changes, and gives up this instance's leases and membership.
pub async fn disconnect_store(registry: &AccountRegistry) {
    let Some(connection) = &registry.services.store else { return };
    for account in registry.list_accounts() {
        account.update(|state, _| state.scheduler.hook.release_membership());
    }
    connection.sync_tasks.close();
    if connection.get_state() == StoreState::Connected {
        let departure =
            async { tokio::join!(connection.sync_tasks.wait(), connection.store.leave()) };
        timeout(SHUTDOWN_TIMEOUT, departure).await.ok();
    }
}

/// Forgets what responses have shown about `host`, or about every host, here and in the store.
pub async fn reset_accounts(
    registry: &AccountRegistry,
    host: Option<&str>,
) -> Result<(), StoreError> {
    for account in registry.list_accounts() {
        if host.is_none_or(|host| host == account.get_host()) {
            account.update(|state, now| state.scheduler.forget_observations(now));
        }
    }
    match &registry.services.store {
        Some(connection) => connection.store.request_reset(host).await,
        None => Ok(()),
    }
}

async fn run_heartbeat_loop(registry: Weak<AccountRegistry>) {
    let mut due_at = Instant::now() + HEARTBEAT_INTERVAL;
    while let Some(registry) = registry.upgrade()
        && let Some(connection) = &registry.services.store
    {
        let has_state_changed =
            timeout_at(due_at, connection.state_changed.notified()).await.is_ok();
        if connection.sync_tasks.is_closed() {
            return;
        }
        if !has_state_changed {
            connection.maintain_connection(&registry.services.clock).await;
            registry.services.hash_key.replace_key(connection.store.get_hash_key());
            due_at = Instant::now() + HEARTBEAT_INTERVAL;
        }
        if connection.store.take_metadata_change() || has_state_changed {
            notify_accounts(&registry);
        }
    }
}

/// Makes busy and limited accounts sync, since the store may have lost their entries or hold a
/// reset. The other accounts sync when they are next used.
fn notify_accounts(registry: &AccountRegistry) {
    let now = registry.services.clock.now();
    for account in registry.list_accounts() {
        let state = account.state.lock();
        if !state.is_idle() || state.scheduler.limits.has_active_limit(now) {
            drop(state);
            account.update(|state, _| state.scheduler.hook.request_sync());
        }
    }
}
