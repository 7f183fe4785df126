//! Converts between the runtime's instants and the core's timestamps.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::time::Timestamp;

/// A timestamp is coarser than an instant, and a timer must not fire early.
const ROUNDING_MARGIN: Duration = Duration::from_micros(1);

/// The wall clock is compared with the monotonic one at most this often, to keep reads cheap.
const SUSPEND_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The wall clock gains more than this on the monotonic one only while the machine is suspended, or
/// when it is corrected.
const MIN_SUSPEND_DURATION: Duration = Duration::from_secs(2);

/// A monotonic clock that starts at Unix time, and that also counts the time in suspend.
pub struct Clock {
    started_at: Instant,
    /// The same instant on the system's clocks, which a paused runtime does not affect.
    system_start: (std::time::Instant, SystemTime),
    start_timestamp: Timestamp,
    suspended_milliseconds: AtomicU64,
    /// The number of the last check interval in which the clocks were compared.
    last_check_index: AtomicU64,
}

impl Clock {
    pub fn new() -> Self {
        let wall_time = SystemTime::now();
        Self {
            started_at: Instant::now(),
            system_start: (std::time::Instant::now(), wall_time),
            start_timestamp: Timestamp::new(
                wall_time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
            ),
            suspended_milliseconds: AtomicU64::new(0),
            last_check_index: AtomicU64::new(0),
        }
    }

    pub fn now(&self) -> Timestamp {
        let elapsed = self.started_at.elapsed();
        let check_index = elapsed.as_secs() / SUSPEND_CHECK_INTERVAL.as_secs();
        if self.last_check_index.load(Relaxed) != check_index {
            self.last_check_index.store(check_index, Relaxed);
            self.observe_wall_time(SystemTime::now());
        }
        let suspended_seconds = self.suspended_milliseconds.load(Relaxed) as f64 * 1e-3;
        Timestamp::new(self.start_timestamp.get() + suspended_seconds + elapsed.as_secs_f64())
    }

    pub fn convert_to_instant(&self, time: Timestamp) -> Instant {
        let delay = (time - self.now()).to_duration();
        Instant::now() + delay + ROUNDING_MARGIN
    }

    /// Advances the clock by what the wall clock has gained. It never goes back.
    fn observe_wall_time(&self, wall_time: SystemTime) {
        let (monotonic_start, wall_start) = self.system_start;
        let gain = wall_time
            .duration_since(wall_start)
            .unwrap_or_default()
            .saturating_sub(monotonic_start.elapsed());
        let suspended_time = Duration::from_millis(self.suspended_milliseconds.load(Relaxed));
        if gain > suspended_time + MIN_SUSPEND_DURATION {
            self.suspended_milliseconds.fetch_max(gain.as_millis() as u64, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn time_in_suspend_is_counted_once() {
        let (clock, hour) = (Clock::new(), Duration::from_hours(1));
        let started_at = clock.now();
        for wall_time in
            [SystemTime::now() + hour, SystemTime::now() - hour, SystemTime::now() + hour]
        {
            clock.observe_wall_time(wall_time);
            assert!((3590.0..3601.0).contains(&(clock.now() - started_at).get()));
        }
    }
}
