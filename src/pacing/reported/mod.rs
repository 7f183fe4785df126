//! Quotas that response headers report. `docs/reported-quotas.md` describes the design.
//!
//! A [`QuotaEstimator`] records each [`QuotaSample`] in a `history` of measurements. Each of the
//! `models` turns that history into bounds on the remaining quota, and `selection` chooses the
//! model that the evidence supports. `charge_check` admits a request by those bounds, `policy`
//! delays one that would fit, and `matching` tells apart counters that have the same key.

mod charge_check;
pub(crate) mod cost;
pub(crate) mod count_lag;
pub(crate) mod enforcement;
pub(crate) mod estimator;
pub(crate) mod history;
mod matching;
pub(crate) mod models;
mod policy;
pub(crate) mod recent_samples;
pub(crate) mod remaining_bound;
pub(crate) mod reset_tracker;
pub(crate) mod sample;
pub(crate) mod selection;
#[cfg(test)]
mod tests;
pub(crate) mod usage_residual;

pub use charge_check::check_charge;
pub use cost::{CostEstimator, CostEvidence};
pub use estimator::{QuotaEstimator, QuotaSummary};
pub use matching::SampleMatch;
pub use models::ModelKind;
pub use policy::ChargeRequest;
pub use sample::{QuotaKey, QuotaSample};
