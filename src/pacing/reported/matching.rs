//! Whether a sample comes from a known counter, or from another one with the same key.

use super::history::QuotaHistory;
use super::models::{LimiterModel, ModelKind};
use super::reset_tracker::RESET_JITTER;
use super::sample::QuotaSample;
use super::selection::ModelCandidates;
use crate::time::Seconds;

/// A count within this many units of an upper bound is at it, because counts are whole numbers.
const COUNT_TOLERANCE: f64 = 0.5;

/// How well a sample matches a counter, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SampleMatch {
    /// It cannot come from this counter.
    Inconsistent,
    /// Its count is lower than local requests explain.
    BelowExpected,
    /// Any count would match, as after a reset.
    Inconclusive,
    /// It continues the previous counts.
    Consistent,
}

/// Matches `sample` against a counter. `is_other_path` is whether the counter's last sample had
/// another path, without which a high count is no evidence of another counter.
pub fn match_sample(
    history: &QuotaHistory,
    candidates: &ModelCandidates,
    sample: &QuotaSample,
    is_other_path: bool,
) -> SampleMatch {
    let (limit, baseline) = (history.get_limit(), history.find_baseline(sample));
    let (sent_at, received_at) = (sample.round_trip.sent_at, sample.round_trip.received_at);
    let cost = sample.cost.max(1.0);
    let concurrent_cost = cost * (1.0 + sample.concurrent_count);
    let is_too_low = sample.remaining < history.remaining.get_minimum() - concurrent_cost - cost;
    let count_match = if baseline.is_some_and(|baseline| sample.remaining >= baseline.remaining) {
        SampleMatch::Inconclusive
    } else if is_too_low {
        SampleMatch::BelowExpected
    } else {
        SampleMatch::Consistent
    };

    if is_other_path && history.is_first_use_repeated(sample) {
        return SampleMatch::Inconsistent;
    }

    let resets = &history.resets;
    let (Some(known), Some(reset)) = (resets.get_bounds(), resets.correct_reset(sample)) else {
        return count_match;
    };
    let offset = known.get_min_offset_to(reset);
    let may_be_late_response =
        offset < Seconds::ZERO && Some(sent_at.max(reset.earliest)) < resets.get_window_start();
    if received_at > known.earliest || may_be_late_response {
        let is_same_reset = offset == Seconds::ZERO;
        return if is_same_reset {
            count_match
        } else {
            count_match.min(SampleMatch::Inconclusive)
        };
    }

    // The reset is not due, so only a bucket's may have moved.
    let bucket = candidates.get_token_bucket();
    let has_other_reset =
        offset.abs() > RESET_JITTER && !bucket.intersect_with_sample(history, sample).is_possible();
    let Some(baseline) = baseline else {
        return if has_other_reset { SampleMatch::Inconsistent } else { count_match };
    };

    // Any quota may prove to be a sliding counter, but that is never full before its reset.
    let model = candidates.select_model(history);
    let counter_bound =
        candidates.get_sliding_counter().get_upper_bound(history, baseline, sample.round_trip);
    let is_full = sample.remaining >= limit - concurrent_cost;
    let is_static = model.get_kind() == ModelKind::FixedWindow && !bucket.is_possible();
    let is_too_high = sample.remaining
        > model.get_upper_bound(history, baseline, sample.round_trip)
        && (sample.remaining > counter_bound || is_full && is_static);

    // Only one request can be the first of a window.
    let is_second_first_request = sample.cost > 0.0
        && sample.remaining >= limit - 1.0
        && baseline.remaining < limit
        && counter_bound < baseline.remaining + COUNT_TOLERANCE;
    let is_inconsistent = is_other_path && (is_too_high || is_second_first_request)
        || has_other_reset && (is_too_high || is_too_low || offset < Seconds::ZERO);
    if is_inconsistent { SampleMatch::Inconsistent } else { count_match }
}
