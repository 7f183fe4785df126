//! The queues of one account: which request is sent next, and which is rejected.

mod checker;
mod dispatcher;
mod drain_time;
mod fair_queue;
mod hook;
mod queue_set;
mod request;
mod round_robin;
mod selection;

pub use dispatcher::{AdmissionResult, Scheduler};
pub use hook::AdmissionHook;
pub use request::PendingRequest;
