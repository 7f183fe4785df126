//! The rate-limiting algorithms of mock upstreams.

use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// Windows that end on whole seconds, back to back.
    Fixed,
    /// A window that starts with the first request after the last one ended.
    Anchored,
    /// Each unit returns one window after it was used. The reset is the next return.
    Log,
    /// The previous window still counts, with a weight that falls to zero during this one.
    Counter,
    /// A counter that rounds its usage down, and whose reset is when the next unit returns.
    CounterNextUnit,
    /// Refills steadily. The reset is when it is full.
    Bucket,
    /// A bucket whose reset is when the next unit comes.
    BucketNextUnit,
    /// A log whose reset is when the last unit returns.
    LogToClear,
}

#[derive(Clone, Debug)]
pub struct Limiter {
    pub algorithm: Algorithm,
    pub limit: f64,
    pub window: f64,
    /// The end of the window, or when the bucket is full.
    end: f64,
    used: f64,
    previous: f64,
    expiries: VecDeque<(f64, f64)>,
}

impl Limiter {
    pub fn new(algorithm: Algorithm, limit: f64, window: f64) -> Self {
        let expiries = VecDeque::new();
        Self { algorithm, limit, window, end: 0.0, used: 0.0, previous: 0.0, expiries }
    }

    pub fn get_remaining(&mut self, now: f64) -> f64 {
        self.advance_to(now);
        let remaining_fraction = (self.end - now).max(0.0) / self.window;
        match self.algorithm {
            Algorithm::Bucket | Algorithm::BucketNextUnit => {
                self.limit * (1.0 - remaining_fraction) + 1e-3
            }
            Algorithm::Counter => self.limit - self.used - self.previous * remaining_fraction,
            Algorithm::CounterNextUnit => {
                self.limit - self.used - (self.previous * remaining_fraction).floor()
            }
            _ => self.limit - self.used,
        }
    }

    pub fn charge(&mut self, now: f64, cost: f64) {
        self.advance_to(now);
        self.used += cost;
        match self.algorithm {
            Algorithm::Bucket | Algorithm::BucketNextUnit => {
                self.end = self.end.max(now) + cost * self.window / self.limit
            }
            Algorithm::Log | Algorithm::LogToClear => {
                self.expiries.push_back((now + self.window, cost))
            }
            _ => {}
        }
    }

    /// Returns the reset that such a server reports.
    pub fn get_reset_time(&mut self, now: f64) -> f64 {
        self.advance_to(now);
        match self.algorithm {
            Algorithm::Log => self.expiries.front().map_or(now, |&(at, _)| at),
            Algorithm::LogToClear => self.expiries.back().map_or(now, |&(at, _)| at),
            Algorithm::BucketNextUnit => {
                let next = self.get_remaining(now).floor() + 1.0;
                self.predict_available_at(now, next)
            }
            Algorithm::CounterNextUnit if self.previous > 0.0 => {
                now + (self.end - now) % (self.window / self.previous)
            }
            _ => self.end.max(now),
        }
    }

    /// Returns when `cost` is available, if there is no other usage.
    pub fn predict_available_at(&mut self, now: f64, cost: f64) -> f64 {
        let missing = cost - self.get_remaining(now);
        match self.algorithm {
            Algorithm::Bucket | Algorithm::BucketNextUnit => {
                now + missing * self.window / self.limit
            }
            Algorithm::Counter if self.used + cost <= self.limit => {
                now + missing * self.window / self.previous
            }
            Algorithm::Counter => {
                self.end + (self.used + cost - self.limit) * self.window / self.used.max(1.0)
            }
            Algorithm::CounterNextUnit => self.get_reset_time(now),
            _ => self.expiries.front().map_or(self.end.max(now), |&(at, _)| at),
        }
    }

    fn advance_to(&mut self, now: f64) {
        match self.algorithm {
            Algorithm::Fixed | Algorithm::Counter | Algorithm::CounterNextUnit => {
                if self.end == 0.0 {
                    self.end = now.floor() + self.window;
                }
                while now >= self.end {
                    (self.end, self.previous, self.used) = (self.end + self.window, self.used, 0.0);
                }
            }
            Algorithm::Anchored if now >= self.end => {
                (self.end, self.used) = (now + self.window, 0.0);
            }
            Algorithm::Log | Algorithm::LogToClear => {
                while let Some((_, cost)) = self.expiries.pop_front_if(|(at, _)| *at <= now) {
                    self.used -= cost;
                }
            }
            Algorithm::Anchored | Algorithm::Bucket | Algorithm::BucketNextUnit => {}
        }
    }
}
