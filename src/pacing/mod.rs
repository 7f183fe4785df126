//! The pacing core. It has no socket, clock or random source: callers pass in the time and what
//! they observed, and ask which requests may be sent. `docs/architecture.md` is the guide.

pub(crate) mod account;
pub(crate) mod charge;
pub(crate) mod client;
pub(crate) mod delay;
pub(crate) mod grouping;
pub(crate) mod id_table;

pub(crate) mod inferred;
pub(crate) mod primitives;
pub(crate) mod profile;

pub(crate) mod reported;
pub(crate) mod request_info;
mod retry;
mod retry_safety;
pub(crate) mod routes;
pub(crate) mod scheduler;
pub(crate) mod scope;
pub(crate) mod shares;
pub(crate) mod static_limits;

pub(crate) use account::MAX_DELAY;
pub use client::{ClientGroup, ClientIdentity, InvalidPriority, Priority};
pub use delay::{DelayReason, Rejection, RejectionCause};
pub use request_info::{ClientPolicy, RequestInfo, RequestPolicy, RequestSize, StaticLimit};
pub use retry::{AttemptFailure, NoRetry};
pub use retry_safety::RetrySafety;
