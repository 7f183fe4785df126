//! Follows a quota's reported reset: its bounds, its rounding, and the start of each window.

use super::sample::QuotaSample;
use crate::pacing::primitives::server_clock::TimeBounds;
use crate::time::{Seconds, Timestamp};

/// The resolution of `Date` and `Retry-After`, and so the most by which servers pad a reset.
const SECOND: Seconds = Seconds::new(1.0);

/// A reset that is computed from two rounded clocks varies by this much between responses.
pub const RESET_JITTER: Seconds = SECOND;

/// How the upstream rounds its resets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ResetRounding {
    /// Up, or not at all.
    #[default]
    Unknown,
    /// A window has lasted into the final second before its reset.
    Exact,
    /// A window has ended before its reset.
    Up,
    /// A window has outlasted its reset.
    Down,
    /// A request that was sent before the reset, on an inferred time, was throttled.
    Unreliable,
}

/// How a sample's reset relates to the current window.
#[derive(Clone, Copy, Debug)]
pub enum WindowTransition {
    /// The sample has no reset, or a rolling one.
    NoReset,
    /// The reset is that of the current window, or the first one.
    Same,
    /// The reset has moved later before it passed.
    Postponed,
    /// The `previous` reset has passed.
    Advanced { previous: TimeBounds },
    /// The response was delayed, and belongs to a window that has ended.
    LateResponse,
}

#[derive(Clone, Debug, Default)]
pub struct ResetTracker {
    pub(crate) reset: Option<TimeBounds>,
    pub(crate) rounding: ResetRounding,
    /// Whether the reset is always a whole window away, so that it shows only the window's length.
    pub(crate) is_rolling: bool,
    /// When the first response of the current window arrived.
    pub(crate) window_started_at: Option<Timestamp>,
    /// Whether that response showed no earlier usage, so that a local request opened the window.
    pub(crate) is_opened_locally: bool,
    /// The furthest ahead that a reset has been.
    pub(crate) max_delay: Seconds,
    /// The window's length according to a `Retry-After` that disputes the reset.
    pub(crate) disputed_window: Option<Seconds>,
    /// How many windows have ended since the first sample.
    pub(crate) ended_window_count: u16,
}

impl ResetTracker {
    pub fn get_bounds(&self) -> Option<TimeBounds> {
        self.reset
    }

    /// Returns the reset if it has certainly not passed at `time`.
    pub fn get_pending_reset(&self, time: Timestamp) -> Option<TimeBounds> {
        self.reset.filter(|reset| time <= reset.earliest)
    }

    pub fn get_rounding(&self) -> ResetRounding {
        self.rounding
    }

    pub fn is_rolling(&self) -> bool {
        self.is_rolling
    }

    pub fn is_disputed(&self) -> bool {
        self.disputed_window.is_some()
    }

    pub fn get_max_delay(&self) -> Seconds {
        self.max_delay
    }

    pub fn get_window_start(&self) -> Option<Timestamp> {
        self.window_started_at
    }

    /// Returns the window's start if a local request opened it.
    pub fn get_local_window_start(&self) -> Option<Timestamp> {
        self.window_started_at.filter(|_| self.is_opened_locally)
    }

    pub fn get_ended_window_count(&self) -> u16 {
        self.ended_window_count
    }

    /// Returns the window's length as the resets show it.
    pub fn get_window(&self) -> Option<Seconds> {
        if self.is_rolling {
            return Some(self.max_delay);
        }
        let reset = self.reset?;
        if self.rounding == ResetRounding::Up || self.is_disputed() {
            return self.get_min_window();
        }
        Some(self.max_delay.max(reset.resolution))
    }

    /// Returns the window's length if its reset is reported late. A date that is rounded up, less
    /// a `Date` that is rounded down, is a second too long.
    pub fn get_min_window(&self) -> Option<Seconds> {
        let reset = self.reset?;
        let is_rounded_date = reset.unix_time.is_some() && reset.resolution >= SECOND;
        let may_be_late = is_rounded_date && self.rounding != ResetRounding::Down;
        let padding = if may_be_late { SECOND } else { Seconds::ZERO };
        self.disputed_window.or(Some((self.max_delay - padding).max(reset.resolution)))
    }

    /// Returns when the window ends if it began with a local request and its reset is reported
    /// late. Returns `None` unless that is possible and still untested.
    pub fn get_untested_end(&self) -> Option<Timestamp> {
        let (reset, min_window) = (self.reset?, self.get_min_window()?);
        let is_untested = self.rounding == ResetRounding::Unknown && min_window < self.max_delay;
        let ends_at = self.get_local_window_start()? + min_window;
        (is_untested && ends_at < reset.latest).then_some(ends_at)
    }

    /// Returns whether late resets may by now have cost a whole window, which is the most that a
    /// test of [`Self::get_untested_end`] costs.
    pub fn is_test_worthwhile(&self) -> bool {
        Some(SECOND * f64::from(self.ended_window_count)) >= self.get_min_window()
    }

    /// Returns the bounds of the reset of `sample`, corrected for the upstream's rounding.
    pub fn correct_reset(&self, sample: &QuotaSample) -> Option<TimeBounds> {
        let reset = sample.reset.filter(|_| !self.is_rolling)?;
        Some(match sample.retry_after {
            // This is the reported reset rounded down, and it does not depend on a stale `Date`.
            Some(retry_after) => TimeBounds {
                earliest: sample.round_trip.sent_at + retry_after - SECOND,
                latest: reset.latest.min(sample.round_trip.received_at + retry_after + SECOND),
                ..reset
            },
            None if self.rounding == ResetRounding::Down => reset.assume_rounded_down(),
            None => reset,
        })
    }

    /// Detects a reset that is rounded down: it is zero, although `sample` is throttled.
    pub fn detect_rounding_down(&mut self, sample: &QuotaSample) {
        let Some(reset) = sample.reset.filter(|reset| reset.delay <= Seconds::ZERO) else { return };
        let is_shown =
            self.reset.is_some_and(|known| known.get_min_offset_to(reset) <= Seconds::ZERO);
        if is_shown && self.rounding != ResetRounding::Down {
            self.set_rounding(ResetRounding::Down);
            self.reset = self.reset.map(TimeBounds::assume_rounded_down);
            self.max_delay += self.reset.map_or(Seconds::ZERO, |known| known.resolution);
        }
    }

    /// Stops inferring ends before the reported reset, after such a request was throttled.
    pub fn mark_unreliable(&mut self) {
        if self.rounding != ResetRounding::Down {
            self.set_rounding(ResetRounding::Unreliable);
        }
    }

    /// Classifies `sample`. `has_regained` returns whether its count shows that some quota returned.
    pub fn classify_sample(
        &self,
        sample: &QuotaSample,
        has_regained: impl Fn() -> bool,
    ) -> WindowTransition {
        let Some(reset) = self.correct_reset(sample) else { return WindowTransition::NoReset };
        let Some(known) = self.reset else { return WindowTransition::Same };
        let (sent_at, received_at) = (sample.round_trip.sent_at, sample.round_trip.received_at);
        let offset = known.get_min_offset_to(reset);
        let (is_later, is_sent_before_reset) = (offset > Seconds::ZERO, sent_at < known.latest);

        let is_jitter = offset.abs() <= RESET_JITTER && is_sent_before_reset;
        let is_same_date = reset.unix_time.is_some() && offset == Seconds::ZERO;
        let is_due = received_at > known.earliest;
        if offset < Seconds::ZERO
            && Some(sent_at) < self.window_started_at
            && reset.earliest < received_at
        {
            WindowTransition::LateResponse
        } else if is_due && !is_same_date && (is_later && !is_jitter || has_regained()) {
            WindowTransition::Advanced { previous: known }
        } else if is_later && is_sent_before_reset {
            WindowTransition::Postponed
        } else {
            WindowTransition::Same
        }
    }

    /// Records that the response at `received_at` is the first of a window.
    pub fn start_window(&mut self, received_at: Timestamp, is_opened_locally: bool) {
        self.ended_window_count =
            self.ended_window_count.saturating_add(self.window_started_at.is_some().into());
        (self.window_started_at, self.is_opened_locally) = (Some(received_at), is_opened_locally);
    }

    /// Records the reset of `sample`. `is_first_usage` is whether it shows no earlier usage.
    pub fn observe_reset(
        &mut self,
        sample: &QuotaSample,
        transition: WindowTransition,
        is_first_usage: bool,
    ) {
        let Some(reset) = self.correct_reset(sample) else { return };
        self.infer_rounding(sample, reset, transition);
        self.max_delay = self.max_delay.max(reset.delay);
        if is_first_usage && self.rounding != ResetRounding::Up {
            let window = sample.retry_after.filter(|&window| window > Seconds::ZERO);
            self.disputed_window = self.disputed_window.max(window);
        }
        let known = self.reset.get_or_insert(reset);
        let offset = known.get_min_offset_to(reset);
        // Of two resets for one window, the later is safe.
        if offset > Seconds::ZERO || matches!(transition, WindowTransition::Advanced { .. }) {
            *known = reset;
        } else if offset == Seconds::ZERO {
            known.intersect(reset);
        }
    }

    /// Replaces the bounds by those of `sample`, for a reset that changes with each request.
    pub fn replace_reset(&mut self, sample: &QuotaSample) {
        self.reset = self.correct_reset(sample);
        self.max_delay = self.max_delay.max(self.reset.map_or(Seconds::ZERO, |reset| reset.delay));
    }

    /// Detects a rolling reset, by which the window would outlast its own length.
    pub fn detect_rolling(&mut self, rtt: Seconds) {
        let (Some(reset), Some(started_at)) = (self.reset, self.window_started_at) else { return };
        let tolerance = if reset.resolution < RESET_JITTER { rtt } else { RESET_JITTER };
        // Within two steps of its resolution, a fixed window's reset also looks constant.
        let is_resolvable = self.max_delay > 2.0 * reset.resolution;
        if is_resolvable && reset.earliest > started_at + self.max_delay + tolerance {
            tracing::debug!(window = %self.max_delay, "rolling reset detected");
            (self.is_rolling, self.reset) = (true, None);
        }
    }

    /// Removes and returns the reset if `is_obsolete` accepts it.
    pub fn take_reset_if(
        &mut self,
        is_obsolete: impl FnOnce(&mut TimeBounds) -> bool,
    ) -> Option<TimeBounds> {
        self.reset.take_if(is_obsolete)
    }

    fn infer_rounding(
        &mut self,
        sample: &QuotaSample,
        reset: TimeBounds,
        transition: WindowTransition,
    ) {
        let is_tested = self.get_untested_end().is_some_and(|end| end <= sample.round_trip.sent_at);
        match transition {
            WindowTransition::Advanced { previous }
                if matches!(self.rounding, ResetRounding::Unknown | ResetRounding::Exact) =>
            {
                // The upstream's own `Date` shows that the window ended before the reported date.
                let date = reset.unix_time.map(|unix_time| unix_time - reset.delay);
                let is_early = |(end, date): (Seconds, Seconds)| date + SECOND <= end;
                let is_prompt = sample.round_trip.received_at < previous.latest;
                if is_prompt && previous.unix_time.zip(date).is_some_and(is_early) {
                    self.set_rounding(ResetRounding::Up);
                }
            }
            WindowTransition::Same if is_tested && !self.is_disputed() => {
                self.set_rounding(ResetRounding::Exact);
            }
            _ => {}
        }
    }

    fn set_rounding(&mut self, rounding: ResetRounding) {
        tracing::debug!(?rounding, "reset rounding inferred");
        self.rounding = rounding;
    }
}
