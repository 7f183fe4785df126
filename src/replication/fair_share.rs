//! How much of each limit an instance may take while it holds the store's lock.

use std::net::IpAddr;

use foldhash::HashMap;
use siphasher::sip::SipHasher13;

use super::entry::{Member, PendingDemand};
use crate::pacing::charge::{Charge, LimitId};
use crate::pacing::scheduler::PendingRequest;
use crate::time::{Seconds, Timestamp};

/// An inferred limit admits one request at a time, and passing each to another instance would waste
/// much of it. So it is passed only to an instance that has admitted nothing for this long.
const STARVATION_TIMEOUT: Seconds = Seconds::new(0.25);

/// An indivisible amount goes to any instance in the first of this many parts of the waiting order,
/// since the very first of many instances may be slow to sync.
const ORDER_PART_COUNT: usize = 4;

/// One sync's view of the other members.
#[derive(Debug)]
pub struct FairShare {
    pub other_members: Vec<Member>,
    /// How much of each limit this sync has admitted.
    admitted_costs: HashMap<LimitId, f64>,
    /// When this instance last admitted a request during a sync.
    last_admitted_at: Option<Timestamp>,
    /// Whether the instances ahead of this one have had time to take their share.
    is_overdue: bool,
}

impl FairShare {
    pub fn new(
        other_members: Vec<Member>,
        last_admitted_at: Option<Timestamp>,
        is_overdue: bool,
    ) -> Self {
        Self { other_members, admitted_costs: HashMap::default(), last_admitted_at, is_overdue }
    }

    pub fn record_admission(&mut self, charge: Charge) {
        *self.admitted_costs.entry(charge.limit_id).or_default() += charge.cost;
    }

    /// Returns whether `cost` may be taken of a limit of which `available` is left, including what
    /// other members have `leased`. Each waiting member gets an equal part.
    pub fn allows_cost(
        &self,
        now: Timestamp,
        demand: PendingDemand,
        cost: f64,
        available: f64,
        leased: f64,
    ) -> bool {
        if leased > 0.0 && available - leased < cost {
            return false;
        }
        let competitor_count = self.list_competitors(demand.limit_id).count();
        if competitor_count == 0 || self.is_overdue {
            return true;
        }
        let is_next = || {
            self.count_instances_ahead(demand, self.last_admitted_at)
                <= competitor_count / ORDER_PART_COUNT
        };
        if matches!(demand.limit_id, LimitId::Inferred(_)) {
            let mut competitors = self.list_competitors(demand.limit_id);
            return !competitors
                .any(|(member, _)| member.last_admitted_at < Some(now - STARVATION_TIMEOUT))
                || is_next();
        }
        let admitted = self.admitted_costs.get(&demand.limit_id).copied().unwrap_or(0.0);
        let share = (available - leased + admitted) / (competitor_count + 1) as f64;
        admitted + cost <= share || admitted == 0.0 && is_next()
    }

    /// Returns how many members are ahead of `demand`, whose instance last admitted a request at
    /// `last_admitted_at`. As in one proxy, clients alternate and each keeps its order.
    pub fn count_instances_ahead(
        &self,
        demand: PendingDemand,
        last_admitted_at: Option<Timestamp>,
    ) -> usize {
        let mut admission_times = HashMap::from_iter([(demand.client_digest, last_admitted_at)]);
        for (member, other_demand) in self.list_competitors(demand.limit_id) {
            let latest = admission_times.entry(other_demand.client_digest).or_default();
            *latest = member.last_admitted_at.max(*latest);
        }
        let get_position =
            |demand: PendingDemand| (admission_times[&demand.client_digest], demand.arrived_at);
        self.list_competitors(demand.limit_id)
            .filter(|&(_, other)| get_position(other) < get_position(demand))
            .count()
    }

    /// Returns this instance's part of `unleased`, or 0 if another instance waits for the limit.
    pub fn get_leasable(&self, limit_id: LimitId, unleased: f64) -> f64 {
        if self.list_competitors(limit_id).next().is_some() {
            return 0.0;
        }
        unleased.max(0.0) / (self.other_members.len() + 1) as f64
    }

    fn list_competitors(
        &self,
        limit_id: LimitId,
    ) -> impl Iterator<Item = (&Member, PendingDemand)> {
        self.other_members.iter().filter_map(move |member| {
            Some((
                member,
                member.demands.iter().copied().find(|demand| demand.limit_id == limit_id)?,
            ))
        })
    }
}

/// Returns the demand of `request` for a limit.
pub fn build_demand(limit_id: LimitId, request: &PendingRequest) -> PendingDemand {
    // Each sidecar's job connects from loopback, and is a separate client.
    let is_loopback = request.client.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    let name_digest = SipHasher13::new().hash(request.client.as_bytes()) as u32;
    let client_digest = if is_loopback { request.attempt_id.instance_id.0 } else { name_digest };
    PendingDemand { limit_id, client_digest, arrived_at: request.arrived_at }
}
