//! An account's waiting requests: a queue for each set of limits, and timers for retries.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::fair_queue::FairQueue;
use super::request::PendingRequest;
use crate::ids::RequestId;
use crate::pacing::charge::{Charges, LimitDelay, LimitId, ProbeRank};
use crate::pacing::routes::RouteMatch;
use crate::time::Timestamp;

/// What requests in one queue have in common, so that the first one's delay applies to the rest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    pub probe_rank: ProbeRank,
    pub route_match: RouteMatch,
    limit_ids: SmallVec<LimitId, 4>,
    reserve_fraction_bits: u64,
    is_evenly_paced: bool,
    has_free_charge: bool,
}

impl QueueKey {
    pub fn new(request: &PendingRequest, charges: &Charges) -> Self {
        Self {
            probe_rank: charges.probe_rank,
            route_match: charges.route_match,
            limit_ids: charges.items.iter().map(|charge| charge.limit_id).collect(),
            reserve_fraction_bits: request.reserve_fraction.to_bits(),
            is_evenly_paced: request.is_evenly_paced,
            has_free_charge: charges.items.iter().any(|charge| charge.min_cost == 0.0),
        }
    }
}

/// One queue, as the status and the replication see it.
#[derive(Clone, Copy, Debug)]
pub struct QueueView<'a> {
    /// The route of its requests.
    pub route_match: RouteMatch,
    /// What delayed it at the last dispatch.
    pub delay: Option<LimitDelay>,
    /// Its first request.
    pub head: &'a PendingRequest,
    limit_ids: &'a [LimitId],
    pub(super) requests: &'a FairQueue,
}

impl<'a> QueueView<'a> {
    /// Returns whether its requests are charged to a limit.
    pub fn uses_limit(self, limit_id: LimitId) -> bool {
        self.limit_ids.contains(&limit_id)
    }

    /// Returns the name of each client's group, and the client's number of requests.
    pub fn iter_clients(self) -> impl Iterator<Item = (&'a str, usize)> {
        self.requests.iter_clients()
    }
}

#[derive(Debug, Default)]
struct Queue {
    requests: FairQueue,
    delay: Option<LimitDelay>,
}

#[derive(Debug)]
enum Location {
    Queue(QueueKey),
    RetryTimer(Timestamp),
}

#[derive(Debug)]
struct Waiter<W> {
    request: PendingRequest,
    location: Location,
    waker: W,
}

/// The waiting requests of one account, each with a `W` that wakes it.
#[derive(Debug)]
pub struct QueueSet<W> {
    waiters: HashMap<RequestId, Box<Waiter<W>>>,
    queues: BTreeMap<QueueKey, Queue>,
    retry_timers: BTreeSet<(Timestamp, RequestId)>,
    dispatch_sequence: u64,
}

impl<W> Default for QueueSet<W> {
    fn default() -> Self {
        Self {
            waiters: HashMap::default(),
            queues: BTreeMap::new(),
            retry_timers: BTreeSet::new(),
            dispatch_sequence: 0,
        }
    }
}

impl<W> QueueSet<W> {
    /// Returns what delayed the queue of a request at the last dispatch.
    pub fn get_queue_delay(&self, request_id: RequestId) -> Option<LimitDelay> {
        let Location::Queue(key) = &self.waiters.get(&request_id)?.location else { return None };
        self.get_delay(key)
    }

    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn has_queues(&self) -> bool {
        !self.queues.is_empty()
    }

    pub fn get_request(&self, request_id: RequestId) -> Option<&PendingRequest> {
        self.waiters.get(&request_id).map(|waiter| &waiter.request)
    }

    pub fn get_queue(&self, key: &QueueKey) -> Option<&FairQueue> {
        self.queues.get(key).map(|queue| &queue.requests)
    }

    pub fn iter_queues(&self) -> impl Iterator<Item = (&QueueKey, &FairQueue)> {
        self.queues.iter().map(|(key, queue)| (key, &queue.requests))
    }

    pub fn iter_views(&self) -> impl Iterator<Item = QueueView<'_>> {
        self.queues.iter().filter_map(|(key, Queue { requests, delay })| {
            let head = self.get_request(requests.get_head()?.request_id)?;
            let QueueKey { route_match, ref limit_ids, .. } = *key;
            Some(QueueView { route_match, delay: *delay, head, limit_ids, requests })
        })
    }

    /// Returns the requests that wait for their retry time, earliest first.
    pub fn iter_retries(&self) -> impl Iterator<Item = &PendingRequest> {
        self.retry_timers.iter().filter_map(|&(_, request_id)| self.get_request(request_id))
    }

    /// Returns each group's next request in `queue`, and the group's number of requests.
    pub fn iter_group_heads<'a>(
        &'a self,
        queue: &'a FairQueue,
    ) -> impl Iterator<Item = (&'a PendingRequest, usize)> {
        let heads = queue.iter_groups().filter_map(|group| self.get_request(group.head.request_id));
        heads.map(|request| (request, queue.count_group_requests(request)))
    }

    pub fn list_request_ids(&self) -> Vec<RequestId> {
        let mut request_ids: Vec<_> = self.waiters.keys().copied().collect();
        request_ids.sort_unstable();
        request_ids
    }

    /// Returns what delayed the queue with `key` at the last dispatch.
    pub fn get_delay(&self, key: &QueueKey) -> Option<LimitDelay> {
        self.queues.get(key)?.delay
    }

    /// Returns whether `request` must wait behind the queue with `key`. It need not if that queue
    /// is delayed only by the shares of other groups.
    pub fn has_request_ahead(&self, key: &QueueKey, request: &PendingRequest) -> bool {
        self.queues.get(key).is_some_and(|Queue { requests, delay }| {
            !delay.is_some_and(|delay| delay.delay.reason.is_client_specific())
                || requests.count_group_requests(request) > 0
        })
    }

    pub fn set_delay(&mut self, key: &QueueKey, delay: LimitDelay) {
        if let Some(queue) = self.queues.get_mut(key) {
            let previous = queue.delay.replace(delay);
            if previous.is_none_or(|previous| {
                (previous.limit_id, previous.delay.reason) != (delay.limit_id, delay.delay.reason)
            }) {
                tracing::debug!(limit = ?delay.limit_id, reason = ?delay.delay.reason, capacity = ?delay.capacity, "queue is delayed");
            }
        }
    }

    pub fn enqueue(&mut self, key: QueueKey, request: PendingRequest, waker: W) {
        self.queues
            .entry(key.clone())
            .or_default()
            .requests
            .insert(&request, self.dispatch_sequence);
        self.waiters.insert(
            request.get_id(),
            Box::new(Waiter { request, location: Location::Queue(key), waker }),
        );
    }

    /// Keeps `request` out of the queues until `ready_at`.
    pub fn start_retry_timer(&mut self, ready_at: Timestamp, request: PendingRequest, waker: W) {
        self.retry_timers.insert((ready_at, request.get_id()));
        self.waiters.insert(
            request.get_id(),
            Box::new(Waiter { request, location: Location::RetryTimer(ready_at), waker }),
        );
    }

    /// Returns the earliest retry timer.
    pub fn get_next_retry(&self) -> Option<(Timestamp, RequestId)> {
        self.retry_timers.first().copied()
    }

    /// Removes a request. If it `is_dispatched`, its client goes to the back of its queue.
    pub fn remove(
        &mut self,
        request_id: RequestId,
        is_dispatched: bool,
    ) -> Option<(PendingRequest, W)> {
        let Waiter { request, location, waker } = *self.waiters.remove(&request_id)?;
        match location {
            Location::RetryTimer(ready_at) => _ = self.retry_timers.remove(&(ready_at, request_id)),
            Location::Queue(key) => {
                self.dispatch_sequence += u64::from(is_dispatched);
                if let Some(queue) = self.queues.get_mut(&key) {
                    queue
                        .requests
                        .remove(&request, is_dispatched.then_some(self.dispatch_sequence));
                    if queue.requests.is_empty() {
                        self.queues.remove(&key);
                    }
                }
            }
        }
        if self.waiters.is_empty() {
            // An idle account must not keep the memory of its longest queue.
            self.waiters.shrink_to(1);
        }
        Some((request, waker))
    }

    /// Moves each queued request to the queue that `compute_key` now gives it.
    pub fn update_keys(&mut self, compute_key: impl Fn(&PendingRequest) -> QueueKey) {
        let moves = self.waiters.iter().filter_map(|(&request_id, waiter)| {
            let Location::Queue(old_key) = &waiter.location else { return None };
            let new_key = compute_key(&waiter.request);
            (new_key != *old_key).then_some((request_id, new_key))
        });
        for (request_id, key) in moves.collect::<Vec<_>>() {
            if let Some((request, waker)) = self.remove(request_id, false) {
                self.enqueue(key, request, waker);
            }
        }
    }
}
