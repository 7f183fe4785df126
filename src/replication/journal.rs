//! The changes that an instance has made to its copy of an account's limits since its last write.

use std::collections::VecDeque;

use foldhash::HashSet;

use crate::ids::AttemptId;
use crate::pacing::account::{AccountLimits, AttemptOutcome};
use crate::pacing::profile::RequestProfile;
use crate::rate_headers::RateLimitInfo;
use crate::time::{Seconds, Timestamp};

/// One call to [`AccountLimits`] about one attempt. Every request moves three, so they are small.
#[derive(Debug)]
pub enum LimitEvent {
    Reserved { sent_at: Timestamp, profile: Box<RequestProfile>, queue_time: Seconds },
    Observed { received_at: Timestamp, info: Box<RateLimitInfo>, jitter: f64 },
    Released(AttemptOutcome),
}

#[derive(Debug, Default)]
pub struct Journal {
    events: VecDeque<(AttemptId, LimitEvent)>,
    /// How many of the first events are in the entry that is being written.
    written_count: usize,
    /// Whether the events may differ from the changes that the store lacks.
    is_incomplete: bool,
}

impl Journal {
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn len(&self) -> usize {
        self.events.len()
    }

    pub fn is_complete(&self) -> bool {
        !self.is_incomplete
    }

    pub fn mark_incomplete(&mut self) {
        self.is_incomplete = true;
    }

    /// Records that an entry with all events so far is being written.
    pub fn start_write(&mut self) {
        self.written_count = self.events.len();
        self.is_incomplete = false;
    }

    /// Drops the events of that entry, once the store holds it.
    pub fn confirm_write(&mut self) {
        self.events.drain(..std::mem::take(&mut self.written_count));
        // An idle account must not keep the memory of its longest journal.
        if self.events.is_empty() {
            self.events.shrink_to_fit();
        }
    }

    /// Returns the attempts that were reserved by the events from `first_index` on.
    pub fn list_reservations(
        &self,
        first_index: usize,
    ) -> impl Iterator<Item = (AttemptId, &RequestProfile)> {
        self.events.range(first_index..).filter_map(|(attempt_id, event)| match event {
            LimitEvent::Reserved { profile, .. } => Some((*attempt_id, &**profile)),
            LimitEvent::Observed { .. } | LimitEvent::Released(_) => None,
        })
    }

    /// Appends `event`, and drops the oldest one if there are already `max_length`.
    pub fn push(&mut self, attempt_id: AttemptId, event: LimitEvent, max_length: usize) {
        if self.events.len() >= max_length {
            self.events.pop_front();
            self.written_count = self.written_count.saturating_sub(1);
            self.is_incomplete = true;
        }
        self.events.push_back((attempt_id, event));
    }

    /// Applies the events to `limits`, whose last response arrived at `last_response_at`. Other
    /// instances made `remote_count` attempts in an unknown order, so all count as concurrent.
    pub fn replay_events(
        &self,
        limits: &mut AccountLimits,
        last_response_at: Option<Timestamp>,
        remote_count: u64,
    ) {
        for &(attempt_id, ref event) in &self.events {
            match *event {
                LimitEvent::Reserved { sent_at, ref profile, queue_time } => {
                    let charges = limits.resolve_charges(profile);
                    limits.reserve_charges(sent_at, attempt_id, profile, charges, queue_time);
                    limits.attempts.add_concurrent(attempt_id, remote_count);
                }
                LimitEvent::Observed { received_at, ref info, jitter } => {
                    let now = received_at.max(last_response_at.unwrap_or(received_at));
                    limits.observe_response(now, attempt_id, info, jitter);
                }
                LimitEvent::Released(outcome) => limits.release_attempt(attempt_id, outcome),
            }
        }
    }

    /// Drops the attempts that a sample from `last_response_at` already includes.
    pub fn retain_events_after(&mut self, last_response_at: Option<Timestamp>) {
        let newer_responses = self.events.iter().filter(|(_, event)| {
            matches!(event, LimitEvent::Observed { received_at, .. } if Some(*received_at) > last_response_at)
        });
        let newer_ids: HashSet<_> = newer_responses.map(|&(attempt_id, _)| attempt_id).collect();
        self.events.retain(|(attempt_id, _)| newer_ids.contains(attempt_id));
    }
}
