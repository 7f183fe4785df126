//! Requests that a reported quota must not delay, because they use another one or none.

use std::ops::Range;

use super::origin::{BrokenResource, Disclosure, Endpoint, Limit, Origin, PlannedRequest};
use super::proxy::run_through_proxy;
use crate::simulation::limiter::Algorithm;

/// The longest that an untested assumption may delay a request, and a late timer, in seconds.
const MAX_DISCOVERY_DELAY: f64 = 1.01;

fn build_limit(algorithm: Algorithm, capacity: u32, window: f64) -> Limit {
    Limit {
        algorithm,
        capacity,
        window,
        disclosure: Disclosure::QuotaHeaders,
        is_per_resource: false,
    }
}

fn build_endpoint(name: &'static str, latency: f64, limit: Option<Limit>) -> Endpoint {
    Endpoint { name, latency, limit, ..Endpoint::default() }
}

/// Returns an endpoint on which each resource may have ten requests in ten minutes.
fn build_per_resource_endpoint(latency: f64) -> Endpoint {
    let limit = Limit { is_per_resource: true, ..build_limit(Algorithm::Anchored, 10, 600.0) };
    build_endpoint("items", latency, Some(limit))
}

/// Plans a request for each of `resource_ids`, which arrive evenly during `times`.
fn plan_requests(
    endpoint_index: usize,
    times: Range<f64>,
    resource_ids: impl IntoIterator<Item = u32>,
) -> Vec<PlannedRequest> {
    let resource_ids = Vec::from_iter(resource_ids);
    let interval = (times.end - times.start) / resource_ids.len() as f64;
    let plans = resource_ids.into_iter().enumerate().map(|(index, resource_id)| PlannedRequest {
        arrival_time: times.start + interval * index as f64,
        endpoint_index,
        resource_id,
        credential: 1,
        client_timeout: None,
    });
    plans.collect()
}

/// Asserts that each of `allowed_plans`, which arrive last, succeeds within the discovery delay.
#[track_caller]
fn assert_not_delayed(
    endpoints: Vec<Endpoint>,
    earlier_plans: &[Vec<PlannedRequest>],
    allowed_plans: &[PlannedRequest],
) {
    let plans = [&earlier_plans.concat(), allowed_plans].concat();
    let delays = run_through_proxy(&mut Origin::new(endpoints, Vec::new()), &plans, 0);
    let delays = &delays[plans.len() - allowed_plans.len()..];
    let is_short = |delay: &Option<f64>| delay.is_some_and(|delay| delay < MAX_DISCOVERY_DELAY);
    assert!(delays.iter().all(is_short), "{delays:.2?}");
}

#[test]
fn new_path_with_slow_responses_does_not_wait_for_an_inherited_quota() {
    let limit = build_limit(Algorithm::Bucket, 15, 5.0);
    let endpoints = vec![
        build_endpoint("items", 0.1, Some(limit)),
        Endpoint { is_post: true, ..build_endpoint("orders", 6.0, None) },
    ];
    let allowed_plans = plan_requests(1, 2.0..2.0, 0..50);
    assert_not_delayed(endpoints, &[plan_requests(0, 0.0..1.0, 0..10)], &allowed_plans);
}

#[test]
fn known_route_does_not_wait_for_the_reservations_of_unknown_paths() {
    let limit = build_limit(Algorithm::Anchored, 25, 600.0);
    let endpoints =
        vec![build_endpoint("items", 0.1, Some(limit)), build_endpoint("orders", 6.0, None)];
    let earlier_plans = [plan_requests(0, 0.0..1.0, 0..15), plan_requests(1, 1.5..2.0, 0..10)];
    assert_not_delayed(endpoints, &earlier_plans, &plan_requests(0, 3.0..4.0, 0..3));
}

#[test]
fn resource_that_exhausts_its_own_quota_delays_no_other() {
    let earlier_plans = [plan_requests(0, 0.0..0.0, [2]), plan_requests(0, 1.0..6.0, [1; 12])];
    let allowed_plans = plan_requests(0, 7.0..9.0, 2..7);
    assert_not_delayed(vec![build_per_resource_endpoint(5.0)], &earlier_plans, &allowed_plans);
}

#[test]
fn two_paths_that_each_find_a_quota_unused_have_separate_quotas() {
    let plans =
        [plan_requests(0, 0.0..0.0, [1, 2]), plan_requests(0, 4.0..4.0, [[1; 8], [2; 8]].concat())];
    let mut origin = Origin::new(vec![build_per_resource_endpoint(3.0)], Vec::new());
    let delays = run_through_proxy(&mut origin, &plans.concat(), 0);
    assert_eq!(delays[2..], [Some(0.0); 16]);
}

#[test]
fn last_unit_does_not_wait_for_slow_responses() {
    let earlier_plans = [plan_requests(0, 0.0..0.0, [1])];
    let allowed_plans = plan_requests(0, 6.0..6.0, [1; 9]);
    assert_not_delayed(vec![build_per_resource_endpoint(5.0)], &earlier_plans, &allowed_plans);
}

#[test]
fn route_is_not_delayed_by_an_equal_quota_that_appears_at_its_reset() {
    let endpoints = vec![
        build_endpoint("items", 0.1, Some(build_limit(Algorithm::Fixed, 20, 5.0))),
        build_endpoint("orders", 6.0, Some(build_limit(Algorithm::Fixed, 20, 60.0))),
    ];
    let earlier_plans = [plan_requests(0, 0.0..1.0, 0..3), plan_requests(1, 6.0..8.0, 0..30)];
    assert_not_delayed(endpoints, &earlier_plans, &plan_requests(0, 10.0..20.0, 0..10));
}

#[test]
fn overtaken_responses_of_an_equal_quota_are_not_merged_with_a_bucket() {
    let endpoints = vec![
        build_endpoint("items", 0.1, Some(build_limit(Algorithm::Bucket, 20, 600.0))),
        build_endpoint("orders", 6.0, Some(build_limit(Algorithm::Log, 20, 10.0))),
    ];
    let earlier_plans = [
        plan_requests(1, 0.0..0.0, [1, 1, 2, 3]),
        plan_requests(0, 5.0..5.6, 0..3),
        plan_requests(0, 7.0..12.0, 0..20),
    ];
    assert_not_delayed(endpoints, &earlier_plans, &plan_requests(1, 13.0..20.0, 0..7));
}

#[test]
fn quota_that_resets_before_each_response_does_not_limit_concurrency() {
    let endpoint = build_endpoint("items", 8.0, Some(build_limit(Algorithm::Bucket, 10, 4.0)));
    let earlier_plans = [plan_requests(0, 0.0..0.0, 0..3), plan_requests(0, 1.0..9.0, 0..14)];
    assert_not_delayed(vec![endpoint], &earlier_plans, &plan_requests(0, 9.0..39.0, 0..54));
}

#[test]
fn retries_keep_their_backoff_on_a_route_with_slow_responses() {
    let broken = BrokenResource { resource_id: 9, status: 429, retry_after: None };
    let endpoint =
        Endpoint { broken_resources: vec![broken], ..build_endpoint("items", 5.0, None) };
    let mut plans = plan_requests(0, 0.0..1.0, 0..3);
    let broken_plan = plan_requests(0, 10.0..10.0, [broken.resource_id])[0];
    plans.push(PlannedRequest { client_timeout: Some(8.0), ..broken_plan });
    let mut origin = Origin::new(vec![endpoint], Vec::new());
    run_through_proxy(&mut origin, &plans, 0);
    assert!(origin.throttled_count <= 8, "{} throttles", origin.throttled_count);
}
