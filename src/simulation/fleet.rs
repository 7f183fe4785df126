//! The instances over which a run's workers are distributed, and a mock store between them.

use std::collections::BTreeSet;
use std::ops::Range;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::ids::{InstanceId, RequestId};
use crate::pacing::scheduler::AdmissionResult;
use crate::replication::{
    PendingWrite, ReplicatedScheduler, StoreEntry, StoreState, SyncInput, begin_sync,
    compute_lock_backoff, count_local_attempts, finish_sync, get_sync_due_time, set_store_state,
};
use crate::time::{Seconds, Timestamp};

/// How long a call to an unreachable store takes to fail.
const RESPONSE_TIMEOUT: Seconds = Seconds::new(0.2);

/// How often a disconnected instance tries to reconnect.
const RECONNECT_INTERVAL: Seconds = Seconds::new(1.0);

/// The settings of a fleet. Times are in seconds.
#[derive(Clone, Debug)]
pub struct Fleet {
    /// How many instances there are. A single one has no store.
    pub instances: u32,
    pub round_trip: f64,
    /// When the store is unreachable, from the start.
    pub outage: Range<f64>,
    /// For how many instances it is unreachable then.
    pub disconnected_count: u32,
    /// Whether the store is empty afterwards.
    pub is_emptied: bool,
}

/// What a run asked of the store.
#[derive(Clone, Copy, Debug, Default)]
pub struct StoreUsage {
    pub operations: usize,
    /// The largest size of the entry in bytes, sampled at every hundredth write.
    pub entry: usize,
    write_count: usize,
}

impl Fleet {
    pub fn of(instances: u32) -> Self {
        Self {
            instances,
            round_trip: 0.001,
            outage: 0.0..0.0,
            disconnected_count: instances,
            is_emptied: false,
        }
    }

    pub fn start(&self, started_at: Timestamp, seed: u64) -> Instances {
        Instances {
            fleet: self.clone(),
            instances: (0..self.instances).map(|_| Instance::default()).collect(),
            timers: BTreeSet::new(),
            entry: None,
            is_locked: false,
            started_at,
            now: started_at,
            rng: StdRng::seed_from_u64(seed),
            usage: StoreUsage::default(),
        }
    }
}

pub struct Instances {
    fleet: Fleet,
    instances: Vec<Instance>,
    timers: BTreeSet<(Timestamp, InstanceId)>,
    entry: Option<StoreEntry>,
    is_locked: bool,
    started_at: Timestamp,
    now: Timestamp,
    rng: StdRng,
    pub usage: StoreUsage,
}

#[derive(Default)]
struct Instance {
    scheduler: ReplicatedScheduler<RequestId>,
    due_at: Option<Timestamp>,
    next_step: Option<(Timestamp, SyncStep)>,
    is_disconnected: bool,
    pending_write: Option<(StoreEntry, PendingWrite<RequestId>)>,
}

#[derive(Clone, Copy)]
enum SyncStep {
    Lock { attempt_count: u32 },
    Merge,
    Unlock,
    CheckConnection,
}

impl Instances {
    /// Returns an instance's scheduler, which the next [`Instances::dispatch`] will dispatch.
    pub fn get_scheduler(
        &mut self,
        instance_id: InstanceId,
    ) -> &mut ReplicatedScheduler<RequestId> {
        self.set_timer(instance_id, Some(self.now));
        let (instance, instance_count) =
            (&mut self.instances[instance_id.0 as usize], self.fleet.instances);
        if instance_count > 1 {
            let state = if instance.is_disconnected {
                StoreState::Disconnected { instance_count }
            } else {
                StoreState::Connected
            };
            set_store_state(&mut instance.scheduler, self.now, instance_id, state);
        }
        &mut instance.scheduler
    }

    /// Dispatches and syncs each instance that is due. Returns when to call it again.
    pub fn dispatch(
        &mut self,
        now: Timestamp,
        mut wake: impl FnMut(RequestId, AdmissionResult),
    ) -> Option<Timestamp> {
        self.now = now;
        let due_timers = self.timers.range(..=(now, InstanceId(u32::MAX)));
        for instance_id in Vec::from_iter(due_timers.map(|&(_, instance_id)| instance_id)) {
            let index = instance_id.0 as usize;
            if let Some((_, step)) = self.instances[index].next_step.take_if(|step| step.0 <= now) {
                let next_step = self.run_sync_step(now, instance_id, step, &mut wake);
                self.instances[index].next_step =
                    next_step.map(|(delay, step)| (now + delay, step));
            }
            let dispatch_at = self.get_scheduler(instance_id).dispatch(now, &mut wake);
            let Instance { scheduler, next_step, .. } = &mut self.instances[index];
            let sync_at = get_sync_due_time(scheduler, now);
            if next_step.is_none() && sync_at.is_some_and(|sync_at| sync_at <= now) {
                *next_step = Some((
                    now + Seconds::new(self.fleet.round_trip / 2.0),
                    SyncStep::Lock { attempt_count: 1 },
                ));
            }
            let step_at = next_step.map(|(step_at, _)| step_at).or(sync_at);
            self.set_timer(instance_id, dispatch_at.into_iter().chain(step_at).min());
        }
        self.timers.first().map(|&(due_at, _)| due_at)
    }

    /// Returns whether no request is waiting or in flight.
    pub fn is_idle(&self) -> bool {
        let mut schedulers = self.instances.iter().map(|instance| &instance.scheduler);
        schedulers.all(|scheduler| scheduler.count_waiting() + count_local_attempts(scheduler) == 0)
    }

    fn run_sync_step(
        &mut self,
        now: Timestamp,
        instance_id: InstanceId,
        step: SyncStep,
        wake: impl FnMut(RequestId, AdmissionResult),
    ) -> Option<(Seconds, SyncStep)> {
        let (round_trip, elapsed) =
            (Seconds::new(self.fleet.round_trip), (now - self.started_at).get());
        let is_unreachable =
            self.fleet.outage.contains(&elapsed) && instance_id.0 < self.fleet.disconnected_count;
        match step {
            SyncStep::Lock { .. } if is_unreachable => {
                Some((RESPONSE_TIMEOUT, SyncStep::CheckConnection))
            }
            SyncStep::Lock { attempt_count } => {
                self.usage.operations += 1;
                if std::mem::replace(&mut self.is_locked, true) {
                    let backoff = compute_lock_backoff(
                        attempt_count,
                        self.fleet.instances,
                        self.rng.random(),
                    );
                    return Some((
                        round_trip + backoff,
                        SyncStep::Lock { attempt_count: attempt_count + 1 },
                    ));
                }
                Some((round_trip / 2.0, SyncStep::Merge))
            }
            SyncStep::Merge => {
                if elapsed > self.fleet.outage.end && std::mem::take(&mut self.fleet.is_emptied) {
                    self.entry = None;
                }
                let input = SyncInput { entry: self.entry.take().into(), ..SyncInput::default() };
                let write = begin_sync(
                    self.get_scheduler(instance_id),
                    now,
                    input,
                    wake,
                    StoreEntry::clone,
                );
                self.instances[instance_id.0 as usize].pending_write = write;
                Some((round_trip / 2.0, SyncStep::Unlock))
            }
            SyncStep::Unlock => {
                if let Some((entry, write)) =
                    self.instances[instance_id.0 as usize].pending_write.take()
                {
                    if self.usage.write_count.is_multiple_of(100) {
                        self.usage.entry =
                            self.usage.entry.max(entry.encode_entry(Seconds::ZERO).len());
                    }
                    self.entry = Some(entry);
                    finish_sync(self.get_scheduler(instance_id), write, true, wake);
                }
                self.usage.operations += 1;
                self.usage.write_count += 1;
                self.is_locked = false;
                None
            }
            SyncStep::CheckConnection => {
                self.instances[instance_id.0 as usize].is_disconnected = is_unreachable;
                is_unreachable.then(|| {
                    (
                        RECONNECT_INTERVAL * self.rng.random_range(0.9..1.1),
                        SyncStep::CheckConnection,
                    )
                })
            }
        }
    }

    fn set_timer(&mut self, instance_id: InstanceId, due_at: Option<Timestamp>) {
        if let Some(previous) =
            std::mem::replace(&mut self.instances[instance_id.0 as usize].due_at, due_at)
        {
            self.timers.remove(&(previous, instance_id));
        }
        self.timers.extend(due_at.map(|due_at| (due_at, instance_id)));
    }
}
