//! The asynchronous shell around the pacing core: its locks, clock and timers.
//!
//! Each request has a [`Permit`] for its account, which is a scheduler behind a lock. A request that
//! is admitted at once needs no timer or channel. One that must wait takes a queue slot, and is
//! woken by a response or by its account's timer.

mod account;
mod account_binding;
mod account_state;
mod clock;
mod delay_notifier;
mod delay_watcher;
mod drain_time_cache;
mod handle;
mod origin_group;
mod permit;
mod queue_capacity;
mod quota_usage;
mod registry;
mod remote_delays;
mod request_usage;
mod services;
mod status;
mod status_report;
mod store_connection;
mod store_control;
mod sync_round;
#[cfg(test)]
mod tests;
mod timer;
mod traffic_history;
mod usage_window;

pub use delay_notifier::DelayNotice;
pub use delay_watcher::{DelayReport, DelayWatcher};
pub use handle::{Gate, GateLimits};
pub use permit::Permit;
pub use remote_delays::RemoteDelays;
pub use status::{
    ClientQueueStatus, QuotaLabels, QuotaStatus, Status, StoreStatus, TrafficBucket, UsageCounts,
};
