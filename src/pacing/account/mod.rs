//! Everything that is known about the limits of one account.

mod admission;
mod attempt_index;
pub(crate) mod attempts;
mod costs;
pub(crate) mod discovery;
pub(crate) mod limits;
pub(crate) mod quota;
pub(crate) mod reported_limits;
mod reservations;
mod samples;
mod shares;
mod status;

pub use admission::check_charges;
pub use attempts::AttemptOutcome;
pub use costs::iter_attempt_costs;
pub use limits::{AccountLimits, ResponseAnalysis};
pub use samples::MAX_DELAY;
pub use status::{LimitKind, LimitStatus, get_inferred_rate, list_limit_statuses};
