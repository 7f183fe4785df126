//! A timer whose task exists only while it is set. It has no lock, since its account has one.

use std::sync::Arc;

use tokio::sync::Notify;
use tokio::time::timeout_at;

use super::clock::Clock;
use crate::time::{Seconds, Timestamp};

/// The longest single sleep. The runtime's timers stop during a suspend, so the clock is read again.
const MAX_SLEEP: Seconds = Seconds::new(5.0);

#[derive(Clone, Default)]
pub struct Timer {
    due_at: Option<Timestamp>,
    /// Wakes the timer's task, while there is one.
    task_waker: Option<Arc<Notify>>,
}

impl Timer {
    /// Sets or clears the timer. Returns whether the caller must start a task that calls
    /// [`wait_until_due`].
    #[must_use]
    pub fn set_due_time(&mut self, due_at: Option<Timestamp>) -> bool {
        let previous_due_at = std::mem::replace(&mut self.due_at, due_at);
        let Some(task_waker) = &self.task_waker else {
            self.task_waker = due_at.map(|_| Arc::default());
            return due_at.is_some();
        };
        if due_at < previous_due_at {
            task_waker.notify_one();
        }
        false
    }

    /// Returns a copy for the timer's task, and records that the task ends if the timer is cleared.
    pub fn copy_for_task(&mut self) -> Self {
        self.task_waker.take_if(|_| self.due_at.is_none());
        self.clone()
    }
}

/// Waits until a timer is due. Returns false once it is cleared, and the task must then end.
/// `read_timer` calls [`Timer::copy_for_task`].
pub async fn wait_until_due(clock: &Clock, read_timer: impl Fn() -> Timer) -> bool {
    while let Timer { due_at: Some(due_at), task_waker: Some(task_waker) } = read_timer() {
        let now = clock.now();
        if due_at <= now {
            tokio::task::coop::consume_budget().await;
            return true;
        }
        let wake_at = clock.convert_to_instant(due_at.min(now + MAX_SLEEP));
        timeout_at(wake_at, task_waker.notified()).await.ok();
    }
    false
}
