//! Infers the limits that no header reports, from throttled responses alone.
//!
//! Traffic alternates between success periods and throttle episodes. During an episode, a circuit
//! breaker sends one probe at a time. When the episode ends, it is classified together with the
//! period before it, which selects a concurrency, rate or window limit. Each limit keeps testing
//! itself, and is removed by successes beyond it. `docs/inferred-limits.md` gives the reasons.

pub(crate) mod attempts;
pub(crate) mod breaker;
mod classify;
pub(crate) mod concurrency;
pub(crate) mod episode;
pub(crate) mod event;
#[cfg(test)]
pub(crate) mod fixtures;
mod forecast;
pub(crate) mod limit;
pub(crate) mod limiter;
pub(crate) mod noise;
pub(crate) mod period;
pub(crate) mod rate;
pub(crate) mod recovery;
mod selection;
mod summary;
pub(crate) mod window;

pub use event::ThrottleEvent;
pub use limiter::InferredLimiter;
pub use summary::InferredLimitSummary;
