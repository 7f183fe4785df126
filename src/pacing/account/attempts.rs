//! The attempts that are in flight, and what each has reserved.

use foldhash::HashMap;

use super::attempt_index::{AttemptIndex, AttemptKey};
use crate::ids::{AttemptId, RouteId};
use crate::pacing::charge::Charges;
use crate::pacing::profile::RequestProfile;
use crate::pacing::routes::PathPattern;
use crate::pacing::scope::LimiterMemberships;
use crate::time::Timestamp;

/// Up to this many attempts are visited one by one, which is faster than indexing them.
const MAX_SCANNED_COUNT: usize = 16;

/// The index is dropped once it has had this many insertions for each attempt in flight. That bounds
/// its stale entries, and a rebuild then costs little for each insertion.
const MAX_INDEX_GROWTH: usize = 4;

/// How an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttemptOutcome {
    /// The upstream may have counted the request.
    MaybeSent,
    /// The upstream certainly did not count the request, so its charges are refunded.
    NotSent,
}

/// An admitted request, until its response body ends.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub profile: RequestProfile,
    pub sent_at: Timestamp,
    /// The charges that are still reserved. Each is released exactly once, when it is removed.
    pub charges: Charges,
    pub memberships: LimiterMemberships,
    pub has_response: bool,
    /// How many of the account's attempts had ended before this one started.
    pub(crate) ended_count_at_send: u64,
}

/// The attempts of one account.
#[derive(Clone, Debug, Default)]
pub struct AttemptTable {
    pub(crate) attempts: HashMap<AttemptId, Attempt>,
    pub(crate) started_count: u64,
    /// Present only while routes keep changing.
    pub(crate) index: Option<Box<AttemptIndex>>,
}

impl AttemptTable {
    pub fn len(&self) -> usize {
        self.attempts.len()
    }

    /// Returns how many attempts have ever started.
    pub fn get_started_count(&self) -> u64 {
        self.started_count
    }

    pub fn get(&self, attempt_id: AttemptId) -> Option<&Attempt> {
        self.attempts.get(&attempt_id)
    }

    pub fn get_mut(&mut self, attempt_id: AttemptId) -> Option<&mut Attempt> {
        self.attempts.get_mut(&attempt_id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (AttemptId, &Attempt)> {
        self.attempts.iter().map(|(&attempt_id, attempt)| (attempt_id, attempt))
    }

    /// Returns the attempts whose response head has not arrived.
    pub fn iter_unanswered(&mut self) -> impl Iterator<Item = &mut Attempt> {
        self.attempts.values_mut().filter(|attempt| !attempt.has_response)
    }

    /// Calls `update` with each unanswered attempt whose path `pattern` matches, or whose route is
    /// among `route_ids`, and possibly with others.
    pub fn update_unanswered(
        &mut self,
        pattern: Option<&PathPattern>,
        route_ids: impl Iterator<Item = Option<RouteId>>,
        mut update: impl FnMut(&mut Attempt),
    ) {
        if self.len() <= MAX_SCANNED_COUNT || pattern.is_some_and(PathPattern::has_wildcard) {
            self.index = None;
            return self.iter_unanswered().for_each(update);
        }
        let index = self.index.get_or_insert_with(|| {
            let mut index = Box::<AttemptIndex>::default();
            for (&attempt_id, Attempt { profile, charges, .. }) in &self.attempts {
                index.insert(attempt_id, &profile.path, charges.route_match);
            }
            index
        });
        let path_key = pattern.map(|pattern| AttemptKey::Path(pattern.get_digest()));
        for attempt_id in index.take_attempts(route_ids.map(AttemptKey::Route).chain(path_key)) {
            if let Some(attempt) = self.attempts.get_mut(&attempt_id)
                && !attempt.has_response
            {
                update(attempt);
                index.insert(attempt_id, &attempt.profile.path, attempt.charges.route_match);
            }
        }
    }

    pub fn insert(
        &mut self,
        attempt_id: AttemptId,
        sent_at: Timestamp,
        profile: RequestProfile,
        charges: Charges,
        memberships: LimiterMemberships,
    ) {
        let ended_count_at_send = self.started_count.saturating_sub(self.len() as u64);
        self.started_count += 1;
        let max_insertion_count = MAX_INDEX_GROWTH * self.len();
        self.index.take_if(|index| index.get_insertion_count() > max_insertion_count);
        if let Some(index) = &mut self.index {
            index.insert(attempt_id, &profile.path, charges.route_match);
        }
        let attempt = Attempt {
            profile,
            sent_at,
            charges,
            memberships,
            has_response: false,
            ended_count_at_send,
        };
        self.attempts.insert(attempt_id, attempt);
    }

    pub fn remove(&mut self, attempt_id: AttemptId) -> Option<Attempt> {
        self.attempts.remove(&attempt_id)
    }

    /// Returns how many other attempts have been in flight at some time since `attempt` started.
    pub fn count_concurrent(&self, attempt: &Attempt) -> u64 {
        self.started_count.saturating_sub(attempt.ended_count_at_send + 1)
    }

    /// Returns how many of the attempts that were concurrent with this one have ended.
    pub fn count_overtaking(&self, attempt_id: AttemptId) -> u64 {
        let concurrent_count = self.get(attempt_id).map_or(0, |it| self.count_concurrent(it));
        (concurrent_count + 1).saturating_sub(self.len() as u64)
    }

    /// Returns how many attempts to `path` have no response yet. This visits every attempt.
    pub fn count_unanswered(&self, path: &PathPattern) -> usize {
        self.attempts.values().filter(|it| !it.has_response && it.profile.path == *path).count()
    }

    /// Assumes that `attempt_count` more attempts, which the table never held, were concurrent.
    pub fn add_concurrent(&mut self, attempt_id: AttemptId, attempt_count: u64) {
        if let Some(attempt) = self.get_mut(attempt_id) {
            attempt.ended_count_at_send = attempt.ended_count_at_send.saturating_sub(attempt_count);
        }
    }
}
