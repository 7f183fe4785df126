//! The differential test, and credential groups on the same origin.

use super::origin::{BrokenResource, Disclosure, Endpoint, Limit, Origin, PlannedRequest};
use super::proxy::run_through_proxy;
use super::workload::generate_workload;
use crate::simulation::limiter::Algorithm;

const WORKLOAD_COUNT: u64 = 500;

/// The size of the draw that is too slow for an unoptimised build.
const LARGE_WORKLOAD_COUNT: u64 = 5000;

/// Later seeds whose workloads combine a broken or limited resource with a wide scope.
const REGRESSION_SEEDS: [u64; 17] = [
    610, 617, 1018, 1140, 1556, 1799, 2407, 2752, 2846, 3074, 3837, 4211, 4499, 4764, 4839, 4913,
    103_832,
];

/// The longest delay, in seconds, of a request that no limit of the origin forbids: a nearly
/// exhausted quota, whose remainder only a slow response or a probe shows.
const MAX_DELAY: f64 = 10.0;

/// The longest cold start, in seconds. It can move a request into an outage that begins this soon.
const MAX_COLD_START: f64 = 1.0;

/// A request that succeeds without paceline, and that is under no limit which the workload reaches.
#[derive(Debug)]
struct AllowedRequest {
    seed: u64,
    plan: PlannedRequest,
    /// Its delay in seconds, or `None` if it failed or timed out.
    delay: Option<f64>,
}

fn list_allowed_requests(seed: u64) -> Vec<AllowedRequest> {
    let (mut origin, plans) = generate_workload(seed);
    let mut direct_origin = origin.clone();
    let direct_statuses: Vec<_> = plans
        .iter()
        .map(|plan| direct_origin.respond(plan.arrival_time, plan).info.status)
        .collect();
    let delays = run_through_proxy(&mut origin, &plans, seed);

    let mut allowed_requests = Vec::new();
    for ((plan, direct_status), delay) in plans.into_iter().zip(direct_statuses).zip(delays) {
        let endpoint = &origin.endpoints[plan.endpoint_index];
        let key = origin.get_counter_key(&plan);
        let is_limited = direct_origin.exhausted_counters.contains(&key)
            || origin.exhausted_counters.contains(&key);
        let precedes_outage = (origin.outages.iter())
            .any(|outage| (0.0..MAX_COLD_START).contains(&(outage.start - plan.arrival_time)));
        if direct_status == 200 && !is_limited && !precedes_outage {
            let is_in_time = |delay: &f64| {
                plan.client_timeout.is_none_or(|timeout| delay + endpoint.latency < timeout)
            };
            allowed_requests.push(AllowedRequest { seed, plan, delay: delay.filter(is_in_time) });
        }
    }
    allowed_requests
}

#[test]
fn no_allowed_request_fails_or_exceeds_the_delay_bound() {
    assert_no_violation((0..WORKLOAD_COUNT).chain(REGRESSION_SEEDS).collect());
}

/// `--nocapture` prints the figures of `docs/performance.md`.
#[test]
#[ignore = "takes minutes without optimisation"]
fn large_draw_has_no_allowed_request_that_fails_or_exceeds_the_delay_bound() {
    assert_no_violation((0..LARGE_WORKLOAD_COUNT).collect());
}

fn assert_no_violation(seeds: Vec<u64>) {
    let requests: Vec<_> = seeds.iter().copied().flat_map(list_allowed_requests).collect();
    let mut delays: Vec<_> = requests.iter().filter_map(|request| request.delay).collect();
    delays.sort_by(f64::total_cmp);
    let get_percentile = |fraction: f64| delays[((delays.len() - 1) as f64 * fraction) as usize];
    println!(
        "{} workloads, {} allowed requests; delay: median {:.2} s, 99th percentile {:.2} s, worst {:.2} s",
        seeds.len(),
        requests.len(),
        get_percentile(0.5),
        get_percentile(0.99),
        get_percentile(1.0),
    );

    let is_violation =
        |request: &&AllowedRequest| request.delay.is_none_or(|delay| delay > MAX_DELAY);
    let mut violations: Vec<_> = requests.iter().filter(is_violation).collect();
    violations.dedup_by_key(|request| request.seed);
    let violations: Vec<_> = violations
        .iter()
        .map(|AllowedRequest { seed, plan, delay }| {
            format!("seed {seed}: delay {delay:?} for {plan:?}")
        })
        .collect();
    assert!(violations.is_empty(), "{} workloads:\n{}", violations.len(), violations.join("\n"));
}

/// Returns the worst delay of a working resource, from 5 s after an outage that covers the account.
/// Every fourth request is for a resource that always fails with `status`.
fn measure_delay_beside_broken_resource(is_post: bool, status: u16, seed: u64) -> f64 {
    let broken = BrokenResource { resource_id: 2, status, retry_after: None };
    let endpoint = Endpoint { name: "items", is_post, latency: 0.05, ..Endpoint::default() };
    let endpoints = vec![
        Endpoint { broken_resources: vec![broken], ..endpoint.clone() },
        Endpoint { name: "orders", ..endpoint },
    ];
    let mut origin = Origin::new(endpoints, Vec::from([2.0..4.5]));
    let plans = (0..200).map(|index| {
        let is_broken = index > 30 && index % 4 == 0;
        PlannedRequest {
            arrival_time: f64::from(index) / 5.0,
            endpoint_index: index as usize % 2,
            resource_id: if is_broken { broken.resource_id } else { 10 + index },
            credential: 1,
            client_timeout: None,
        }
    });
    let plans: Vec<_> = plans.collect();
    let delays = run_through_proxy(&mut origin, &plans, seed);
    let results = plans
        .iter()
        .zip(delays)
        .filter(|(plan, _)| plan.arrival_time > 9.5 && plan.resource_id != broken.resource_id);
    results.map(|(_, delay)| delay.unwrap_or(f64::INFINITY)).fold(0.0, f64::max)
}

#[test]
fn broken_resource_does_not_inherit_the_scope_of_an_outage() {
    for (is_post, status) in [(false, 429), (false, 503), (true, 429), (true, 503)] {
        for seed in 0..4 {
            let delay = measure_delay_beside_broken_resource(is_post, status, seed);
            assert!(delay < 3.0, "POST: {is_post}, status {status}, seed {seed}: {delay} s");
        }
    }
}

/// Returns an origin with a reported quota of 50 a minute, and `request_count` requests, ten a
/// second, that rotate through four credentials.
fn build_rotating_workload(
    is_quota_shared: bool,
    request_count: u32,
) -> (Origin, Vec<PlannedRequest>) {
    let limit = Limit {
        algorithm: Algorithm::Fixed,
        capacity: 50,
        window: 60.0,
        disclosure: Disclosure::QuotaHeaders,
        is_per_resource: false,
    };
    let mut origin = Origin::new(
        vec![Endpoint { name: "items", latency: 0.05, limit: Some(limit), ..Endpoint::default() }],
        Vec::new(),
    );
    origin.is_quota_shared = is_quota_shared;
    let plans = (0..request_count).map(|index| PlannedRequest {
        arrival_time: f64::from(index) / 10.0,
        endpoint_index: 0,
        resource_id: index,
        credential: u64::from(index % 4 + 1),
        client_timeout: None,
    });
    (origin, plans.collect())
}

#[test]
fn credentials_on_one_quota_are_paced_together() {
    let (mut origin, plans) = build_rotating_workload(true, 90);
    let delays = run_through_proxy(&mut origin, &plans, 0);
    assert_eq!((delays.iter().flatten().count(), origin.throttled_count), (90, 0));
}

#[test]
fn credentials_with_equal_quotas_are_paced_apart() {
    let (mut origin, plans) = build_rotating_workload(false, 200);
    let delays = run_through_proxy(&mut origin, &plans, 0);
    assert!(delays.iter().all(|delay| delay.is_some_and(|delay| delay < 0.5)), "{delays:?}");
    assert_eq!(origin.throttled_count, 0);
}
