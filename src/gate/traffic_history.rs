//! Each route's label and its last five minutes of traffic.

use std::collections::BTreeMap;

use compact_str::CompactString;

use super::status::TrafficBucket;
use crate::ids::RouteId;
use crate::pacing::routes::RouteTable;
use crate::rate_headers::ThrottleStatus;
use crate::time::{Seconds, Timestamp};

const BUCKET_DURATION: Seconds = Seconds::new(10.0);
const BUCKET_COUNT: usize = 30;

/// What may be displayed about a route, which the core knows only by its hashes.
#[derive(Clone, Debug, Default)]
pub struct RouteLabel {
    /// The path prefix that a rule names.
    pub path: Option<CompactString>,
    pub model: Option<CompactString>,
}

impl RouteLabel {
    /// Returns `None` if there is nothing to display, as for most requests.
    pub fn create(path: Option<CompactString>, model: &Option<CompactString>) -> Option<Box<Self>> {
        (path.is_some() || model.is_some()).then(|| Box::new(Self { path, model: model.clone() }))
    }
}

#[derive(Clone)]
struct RouteTraffic {
    label: RouteLabel,
    /// Oldest first.
    buckets: [TrafficBucket; BUCKET_COUNT],
    /// The number of the last bucket, counted from the clock's epoch.
    last_bucket_index: u64,
}

impl RouteTraffic {
    fn advance_to(&mut self, now: Timestamp) {
        let bucket_index = (now.get() / BUCKET_DURATION.get()) as u64;
        let elapsed_count =
            bucket_index.saturating_sub(self.last_bucket_index).min(BUCKET_COUNT as u64) as usize;
        if elapsed_count > 0 {
            self.buckets.copy_within(elapsed_count.., 0);
            self.buckets[BUCKET_COUNT - elapsed_count..].fill(TrafficBucket::default());
        }
        self.last_bucket_index = bucket_index;
    }
}

/// The traffic of an account's routes. The key `None` stands for requests with no route.
#[derive(Default)]
pub struct TrafficHistory(BTreeMap<Option<RouteId>, Box<RouteTraffic>>);

impl TrafficHistory {
    pub fn record_response(
        &mut self,
        now: Timestamp,
        route_id: Option<RouteId>,
        label: Option<&RouteLabel>,
        throttle: ThrottleStatus,
        routes: &RouteTable,
    ) {
        // Pruning only once half of the routes are gone keeps its cost constant on average.
        if self.0.len() > 2 * routes.len() + 1 {
            self.0.retain(|&route_id, _| route_id.is_none() || routes.get(route_id).is_some());
        }
        let traffic = self.0.entry(route_id).or_insert_with(|| {
            Box::new(RouteTraffic {
                label: label.cloned().unwrap_or_default(),
                buckets: Default::default(),
                last_bucket_index: 0,
            })
        });
        traffic.advance_to(now);
        let TrafficBucket { success_count, throttled_count } =
            &mut traffic.buckets[BUCKET_COUNT - 1];
        let count =
            if throttle == ThrottleStatus::NotThrottled { success_count } else { throttled_count };
        *count = count.saturating_add(1);
    }

    /// Returns the label of the first of `route_ids` that has had a response.
    pub fn find_label(&self, route_ids: &[Option<RouteId>]) -> Option<&RouteLabel> {
        route_ids.iter().find_map(|route_id| self.0.get(route_id)).map(|traffic| &traffic.label)
    }

    pub fn sum_traffic(&self, now: Timestamp, route_ids: &[Option<RouteId>]) -> Vec<TrafficBucket> {
        let mut sums = vec![TrafficBucket::default(); BUCKET_COUNT];
        for mut traffic in route_ids.iter().filter_map(|route_id| self.0.get(route_id)).cloned() {
            traffic.advance_to(now);
            for (sum, bucket) in sums.iter_mut().zip(traffic.buckets) {
                sum.success_count = sum.success_count.saturating_add(bucket.success_count);
                sum.throttled_count = sum.throttled_count.saturating_add(bucket.throttled_count);
            }
        }
        sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn traffic_ages_and_then_expires() {
        let (mut history, routes) = (TrafficHistory::default(), RouteTable::default());
        let route_ids = [Some(RouteId(1)), Some(RouteId(2))];
        history.record_response(
            Timestamp::new(1000.0),
            route_ids[0],
            None,
            ThrottleStatus::NotThrottled,
            &routes,
        );
        history.record_response(
            Timestamp::new(1021.0),
            route_ids[1],
            None,
            ThrottleStatus::Retryable,
            &routes,
        );
        let buckets = history.sum_traffic(Timestamp::new(1035.0), &route_ids);
        assert_eq!((buckets[26].success_count, buckets[28].throttled_count), (1, 1));
        let buckets = history.sum_traffic(Timestamp::new(1400.0), &route_ids);
        assert!(buckets.iter().all(|bucket| bucket.success_count + bucket.throttled_count == 0));
    }
}
