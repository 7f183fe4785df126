//! A configured rate under random crashes, failed writes, outages and failovers.

use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::hash::HashKey;
use crate::ids::{AttemptId, InstanceId, RequestId};
use crate::pacing::account::AttemptOutcome;
use crate::pacing::scheduler::{AdmissionHook, AdmissionResult, PendingRequest};
use crate::pacing::{RequestInfo, RequestPolicy, StaticLimit};
use crate::rate_headers::RateLimitInfo;
use crate::test_support::create_seeded_config;
use crate::time::{Seconds, Timestamp};

const INSTANCE_COUNT: usize = 3;
const WINDOW: Duration = Duration::from_hours(24);

/// What becomes of a sync's write.
#[derive(Clone, Copy, Debug, PartialEq)]
enum WriteOutcome {
    Written,
    LockExpired,
    /// The store applies the write, and the instance sees a timeout.
    ResponseLost,
    KilledBeforeWrite,
    KilledAfterWrite,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Send { index: usize, request_count: usize },
    Sync { index: usize, outcome: WriteOutcome },
    Kill { index: usize },
    Wait { seconds: f64 },
}

struct Instance {
    id: InstanceId,
    scheduler: ReplicatedScheduler<AttemptId>,
    /// How many requests it has sent on its lease since the store last received a write from it.
    unwritten_count: u32,
}

/// Instances with clocks of their own, and a store that holds encoded bytes.
struct Cluster {
    limit: u32,
    instances: Vec<Instance>,
    stored: Option<Vec<u8>>,
    elapsed: f64,
    next_id: u32,
    sent_count: u32,
    /// The sum of `unwritten_count` over the killed instances.
    lost_count: u32,
}

impl Cluster {
    fn new(limit: u32) -> Self {
        let mut cluster = Self {
            limit,
            instances: Vec::new(),
            stored: None,
            elapsed: 0.0,
            next_id: 0,
            sent_count: 0,
            lost_count: 0,
        };
        for index in 0..INSTANCE_COUNT {
            let instance = cluster.create_instance();
            cluster.instances.push(instance);
            cluster.set_state(index, StoreState::Connected);
        }
        cluster
    }

    fn create_instance(&mut self) -> Instance {
        self.next_id += 1;
        Instance {
            id: InstanceId(self.next_id),
            scheduler: ReplicatedScheduler::default(),
            unwritten_count: 0,
        }
    }

    fn get_clock_offset(index: usize) -> Seconds {
        Seconds::new(index as f64 * 1000.0)
    }

    fn get_time(&self, index: usize) -> Timestamp {
        Timestamp::new(1_800_000_000.0 + self.elapsed) - Self::get_clock_offset(index)
    }

    fn set_state(&mut self, index: usize, state: StoreState) {
        let now = self.get_time(index);
        let Instance { id, scheduler, .. } = &mut self.instances[index];
        set_store_state(scheduler, now, *id, state);
    }

    fn run_step(&mut self, step: Step) {
        self.elapsed += 0.002;
        match step {
            Step::Send { index, request_count } => {
                (0..request_count).for_each(|_| self.send_request(index))
            }
            Step::Sync { index, outcome } => self.sync(index, outcome),
            Step::Kill { index } => {
                self.lost_count += self.instances[index].unwritten_count;
                self.instances[index] = self.create_instance();
                self.set_state(index, StoreState::Connected);
            }
            Step::Wait { seconds } => self.elapsed += seconds,
        }
    }

    fn send_request(&mut self, index: usize) {
        self.next_id += 1;
        let limit = StaticLimit { rate: Some((self.limit, WINDOW)), ..StaticLimit::default() };
        let policy = RequestPolicy { limits: [limit].into(), ..RequestPolicy::default() };
        let info = RequestInfo { method: "GET", path: "/items", ..RequestInfo::default() };
        let now = self.get_time(index);
        let Instance { id, scheduler, unwritten_count } = &mut self.instances[index];
        let request_id = RequestId(self.next_id.into());
        let request =
            PendingRequest::new(now, *id, request_id, &info, policy, &HashKey::derive(""));
        if scheduler.try_admit(now, &request) {
            *unwritten_count += 1;
            self.complete_attempt(index, request.attempt_id);
        } else {
            scheduler.enqueue(now, &request, request.attempt_id).ok();
        }
    }

    /// Counts an admitted request as sent, and gives it a response with no quota.
    fn complete_attempt(&mut self, index: usize, attempt_id: AttemptId) {
        self.sent_count += 1;
        let now = self.get_time(index);
        let scheduler = &mut self.instances[index].scheduler;
        let info = RateLimitInfo { status: 200, ..RateLimitInfo::default() };
        scheduler.limits.observe_response(now, attempt_id, &info, 0.5);
        scheduler.hook.record_response(now, attempt_id, &info, 0.5);
        scheduler.release_attempt(attempt_id, AttemptOutcome::MaybeSent);
    }

    fn sync(&mut self, index: usize, outcome: WriteOutcome) {
        let (now, clock_offset) = (self.get_time(index), Self::get_clock_offset(index));
        let base_version = self.instances[index].scheduler.hook.get_base_version();
        let entry = (self.stored.as_ref())
            .map_or_default(|bytes| EntryContent::decode(bytes, base_version, now, clock_offset));
        let mut admitted = Vec::new();
        let mut wake =
            |attempt_id, result: AdmissionResult| admitted.extend(result.ok().map(|()| attempt_id));
        let instance = &mut self.instances[index];
        let input = SyncInput { entry, ..SyncInput::default() };
        let export = |entry: &StoreEntry| entry.encode_entry(clock_offset);
        let (bytes, write) =
            begin_sync(&mut instance.scheduler, now, input, &mut wake, export).unwrap();
        if !matches!(outcome, WriteOutcome::LockExpired | WriteOutcome::KilledBeforeWrite) {
            self.stored = Some(bytes);
            instance.unwritten_count = 0;
        }
        let is_killed =
            matches!(outcome, WriteOutcome::KilledBeforeWrite | WriteOutcome::KilledAfterWrite);
        if !is_killed {
            finish_sync(&mut instance.scheduler, write, outcome == WriteOutcome::Written, wake);
        }
        admitted.into_iter().for_each(|attempt_id| self.complete_attempt(index, attempt_id));
        if is_killed {
            self.run_step(Step::Kill { index });
        }
    }

    fn sync_all(&mut self) {
        (0..INSTANCE_COUNT)
            .for_each(|index| self.run_step(Step::Sync { index, outcome: WriteOutcome::Written }));
    }

    /// Sends requests through every instance until the limit is exhausted.
    fn exhaust_limit(&mut self) {
        self.sync_all();
        self.run_step(Step::Wait { seconds: 4.0 });
        self.sync_all();
        for index in 0..INSTANCE_COUNT {
            self.run_step(Step::Send { index, request_count: self.limit as usize });
        }
        for _ in 0..6 {
            self.sync_all();
            self.run_step(Step::Wait { seconds: 0.5 });
        }
    }
}

fn generate_steps(
    outcomes: &'static [WriteOutcome],
    kill_weight: u32,
) -> impl Strategy<Value = Vec<Step>> {
    let step = (0..INSTANCE_COUNT, 1..5_usize, prop::sample::select(outcomes), 0.0..0.9)
        .prop_flat_map(move |(index, request_count, outcome, seconds)| {
            prop_oneof![
                8 => Just(Step::Send { index, request_count }),
                6 => Just(Step::Sync { index, outcome: WriteOutcome::Written }),
                2 => Just(Step::Sync { index, outcome }),
                1 => Just(Step::Wait { seconds }),
                kill_weight => Just(Step::Kill { index }),
            ]
        });
    prop::collection::vec(step, 0..60)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, max_shrink_iters: 100, ..create_seeded_config() })]

    #[test]
    fn kills_exceed_a_configured_rate_by_at_most_the_unwritten_part_of_their_leases(
        limit in 1..120_u32,
        steps in generate_steps(
            &[WriteOutcome::LockExpired, WriteOutcome::ResponseLost, WriteOutcome::KilledBeforeWrite, WriteOutcome::KilledAfterWrite],
            1,
        ),
    ) {
        let mut cluster = Cluster::new(limit);
        for step in steps {
            cluster.run_step(step);
            prop_assert!(cluster.instances.iter().all(|instance| instance.unwritten_count <= limit / 4));
        }
        cluster.exhaust_limit();
        prop_assert!(cluster.sent_count <= limit + cluster.lost_count, "sent {}", cluster.sent_count);
    }

    #[test]
    fn expired_locks_neither_exceed_nor_waste_a_configured_rate(
        limit in 1..120_u32,
        steps in generate_steps(&[WriteOutcome::LockExpired], 0),
    ) {
        let mut cluster = Cluster::new(limit);
        steps.into_iter().for_each(|step| cluster.run_step(step));
        cluster.exhaust_limit();
        prop_assert_eq!(cluster.sent_count, limit);
    }

    #[test]
    fn usage_survives_a_failover_to_an_old_or_empty_store(
        steps_before in generate_steps(&[WriteOutcome::Written], 0),
        lost_steps in generate_steps(&[WriteOutcome::Written], 0),
        offline_counts in prop::array::uniform3(0..5_usize),
        is_emptied: bool,
    ) {
        let mut cluster = Cluster::new(200);
        steps_before.into_iter().for_each(|step| cluster.run_step(step));
        let replica_content = if is_emptied { None } else { cluster.stored.clone() };
        lost_steps.into_iter().for_each(|step| cluster.run_step(step));
        for (index, request_count) in offline_counts.into_iter().enumerate() {
            cluster.set_state(index, StoreState::Disconnected { instance_count: INSTANCE_COUNT as u32 });
            cluster.run_step(Step::Send { index, request_count });
            cluster.set_state(index, StoreState::Connected);
        }
        cluster.stored = replica_content;
        cluster.exhaust_limit();
        prop_assert_eq!(cluster.sent_count, 200);
    }
}
