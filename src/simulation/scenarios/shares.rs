//! Client groups that share a limit, on one instance and on three.

use std::ops::Range;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::assertions::*;
use crate::pacing::StaticLimit;
use crate::simulation::fleet::Fleet;
use crate::simulation::harness::run_on;
use crate::simulation::limiter::Algorithm;

const HOUR: f64 = 3600.0;

/// Three windows of 20 s, after the first has shown how the limit works.
const STEADY_PERIOD: Range<f64> = 19.0..79.0;

/// How paceline knows of a limit.
#[derive(Clone, Copy, Debug)]
enum LimitSource {
    Reported(Algorithm),
    Configured,
}

const LIMIT_SOURCES: [LimitSource; 4] = [
    LimitSource::Reported(Fixed),
    LimitSource::Reported(Bucket),
    LimitSource::Reported(Log),
    LimitSource::Configured,
];

/// Runs `workloads` against `limit` in each `window`, on one instance and then on three. Passes
/// `check` each report, and a label for its assertions.
fn run_on_fleets(
    source: LimitSource,
    (limit, window): (u32, f64),
    workloads: &[Workload],
    check: impl Fn(&Report, &str),
) {
    let mut workloads = workloads.to_vec();
    let server = match source {
        LimitSource::Reported(algorithm) => create_server(algorithm, limit, window),
        LimitSource::Configured => {
            let rate = Some((limit, Duration::from_secs_f64(window)));
            for workload in &mut workloads {
                workload.policy.limits = [StaticLimit { rate, ..StaticLimit::default() }].into();
            }
            Server::without_headers([Quota::new(Log, limit, window)])
        }
    };
    for (index, workload) in workloads.iter_mut().enumerate() {
        workload.first_instance_index = index;
    }
    for instance_count in [1, 3] {
        let report = run_on(&Fleet::of(instance_count), &server, &workloads, 0);
        let label = format!("{source:?} on {instance_count} instances");
        assert_eq!((report.failure_count, report.throttled_at.len()), (0, 0), "{label}");
        check(&report, &label);
    }
}

fn create_server(algorithm: Algorithm, limit: u32, window: f64) -> Server {
    Server::new([Quota::new(algorithm, limit, window)], Dialect::triple(TimeFormat::Seconds))
}

/// Creates a group that sends with `worker_count` workers until `end`.
fn create_busy_group(user_name: &'static str, worker_count: usize, end: f64) -> Workload {
    Workload { end, ..Workload::new(3000, worker_count).named(user_name) }
}

fn set_max_share(mut workload: Workload, max_share: f64) -> Workload {
    workload.policy.client.max_share = Some(max_share);
    workload
}

/// Returns how many requests of each workload were served during `period`.
fn count_served<const N: usize>(report: &Report, period: Range<f64>) -> [f64; N] {
    let mut counts = [0.0; N];
    for &(_, index) in report.served.iter().filter(|(time, _)| period.contains(time)) {
        counts[index] += 1.0;
    }
    counts
}

/// Asserts that each value is within 5% of what is expected, plus 1% of the total.
#[track_caller]
fn assert_close<const N: usize>(actual: [f64; N], expected: [f64; N], label: &str) {
    let total: f64 = expected.iter().sum();
    let mut pairs = actual.into_iter().zip(expected);
    let is_close =
        pairs.all(|(actual, expected)| (actual - expected).abs() <= 0.05 * expected + 0.01 * total);
    assert!(is_close, "{label}: {actual:?} is not {expected:?}");
}

#[test]
fn a_matrix_and_a_sequential_job_get_equal_parts() {
    let matrix = Workload { is_matrix: true, ..create_busy_group("matrix", 99, 120.0) };
    let workloads = [matrix, create_busy_group("single", 1, 120.0)];
    for source in LIMIT_SOURCES {
        run_on_fleets(source, (200, 20.0), &workloads, |report, label| {
            // A sliding log is told apart from a fixed window during the second window, and the third
            // compensates for that.
            assert_close(count_served(report, 59.0..119.0), [300.0, 300.0], label);
        });
    }
}

#[test]
fn new_paths_do_not_enlarge_the_part_of_a_group() {
    let crawler = create_busy_group("crawler", 20, 80.0).at("/{word}/{word}");
    let workloads = [crawler, create_busy_group("single", 1, 80.0)];
    run_on_fleets(LimitSource::Reported(Fixed), (200, 20.0), &workloads, |report, label| {
        assert_close(count_served(report, STEADY_PERIOD), [300.0, 300.0], label);
    });
}

#[test]
fn groups_get_equal_parts_by_cost() {
    let expensive = Workload { costs: &[5.0], ..create_busy_group("expensive", 1, 80.0) };
    let workloads = [expensive.at("/reports/{n}"), create_busy_group("cheap", 8, 80.0).after(1.0)];
    run_on_fleets(LimitSource::Reported(Fixed), (400, 20.0), &workloads, |report, label| {
        assert_close(count_served(report, STEADY_PERIOD), [120.0, 600.0], label);
    });
}

#[test]
fn priorities_are_weights() {
    let workloads = ["a+low", "b", "c+high"].map(|name| create_busy_group(name, 6, 80.0));
    for source in LIMIT_SOURCES {
        run_on_fleets(source, (420, 20.0), &workloads, |report, label| {
            assert_close(count_served(report, STEADY_PERIOD), [60.0, 240.0, 960.0], label);
        });
    }
}

#[test]
fn priorities_are_weights_under_an_inferred_limit() {
    let workloads = ["a+low", "b"].map(|name| create_busy_group(name, 6, 60.0));
    let report = run(&Server::without_headers([Quota::new(Bucket, 20, 1.0)]), &workloads, 0);
    let [low_count, normal_count] = count_served(&report, 10.0..60.0);
    assert_close([normal_count / low_count], [4.0], "normal to low");
}

#[test]
fn a_light_group_leaves_the_rest_of_its_part_to_the_others() {
    let light = Workload { pause: 1.0, ..create_busy_group("light", 1, 80.0) };
    let workloads = [create_busy_group("batch", 20, 80.0), light];
    for source in LIMIT_SOURCES {
        run_on_fleets(source, (200, 20.0), &workloads, |report, label| {
            let [batch_count, light_count] = count_served(report, STEADY_PERIOD);
            assert_close([batch_count, light_count], [543.0, 57.0], label);
            assert!(batch_count + light_count >= 590.0, "{label}: {batch_count} + {light_count}");
        });
    }
}

#[test]
fn a_slow_job_does_not_delay_a_batch_if_both_fit() {
    let slow = Workload { pause: 1.0, ..Workload::new(100, 1).named("lint") };
    let workloads = [slow, Workload::new(650, 5).named("tests").after(60.0)];
    run_on_fleets(LimitSource::Reported(Fixed), (1000, HOUR), &workloads, |report, label| {
        assert!(report.max_latencies[1] < 0.5, "{label}: {:?}", report.max_latencies);
    });
}

#[test]
fn free_responses_do_not_count_towards_max_share() {
    let first = Workload::new(10, 1);
    let poller = Workload { costs: &[1.0, 0.0, 0.0, 0.0], ..Workload::new(120, 1).after(5.0) };
    let workloads = [first, poller].map(|it| set_max_share(it.named("poller"), 0.3));
    let report = run(&create_server(Fixed, 200, HOUR), &workloads, 0);
    assert!(report.duration < 20.0, "{}", report.duration);
}

#[test]
fn low_priority_leaves_a_reserve() {
    let release = Workload::new(280, 2).named("release").after(20.0);
    let workloads = [create_busy_group("crawler+low", 3, 30.0), release];
    for source in
        [LimitSource::Reported(Fixed), LimitSource::Reported(Bucket), LimitSource::Configured]
    {
        run_on_fleets(source, (1000, 600.0), &workloads, |report, label| {
            let [crawler_count, _] = count_served(report, 0.0..20.0);
            assert!((695.0..=735.0).contains(&crawler_count), "{label}: {crawler_count}");
            assert!(count_served::<2>(report, 20.0..40.0)[1] >= 235.0, "{label}");
        });
    }
}

#[test]
fn normal_priority_leaves_a_reserve_once_a_high_priority_has_been_seen() {
    let create_release = |start| Workload::new(20, 2).named("release+high").after(start);
    let batch = create_busy_group("batch", 9, 30.0).after(10.0);
    let workloads = [create_release(0.0), batch, create_release(20.0)];
    for source in [LimitSource::Reported(Fixed), LimitSource::Configured] {
        run_on_fleets(source, (500, 200.0), &workloads, |report, label| {
            assert_eq!(count_served(report, 0.0..20.0), [20.0, 430.0, 0.0], "{label}");
            assert!(report.max_latencies[2] < 0.5, "{label}: {:?}", report.max_latencies);
        });
    }
}

#[test]
fn an_idle_reserve_is_not_wasted() {
    for source in LIMIT_SOURCES {
        // A reported log is taken for a fixed window at first, which delays one reserve.
        let min_count = if matches!(source, LimitSource::Reported(Log)) { 540.0 } else { 590.0 };
        for worker_count in [1, 8] {
            let workloads = [create_busy_group("crawler+low", worker_count, 80.0)];
            run_on_fleets(source, (200, 20.0), &workloads, |report, label| {
                let [count] = count_served(report, STEADY_PERIOD);
                assert!(count >= min_count, "{label}, {worker_count} workers: {count}");
            });
        }
    }
}

#[test]
fn max_share_delays_only_the_capped_group() {
    let capped = set_max_share(create_busy_group("nightly", 6, 120.0), 0.25);
    let workloads = [capped, Workload::new(600, 6).named("tests").after(20.0)];
    for source in LIMIT_SOURCES {
        run_on_fleets(source, (1000, 60.0), &workloads, |report, label| {
            let counts = [0.0..55.0, 55.0..115.0].map(|it| count_served::<2>(report, it)[0]);
            assert_eq!(counts, [250.0; 2], "{label}");
            assert!(report.max_latencies[1] < 0.3, "{label}: {:?}", report.max_latencies);
        });
    }
}

#[test]
fn a_capped_group_can_still_use_another_quota() {
    let quotas = [("core", "/items"), ("search", "/search")]
        .map(|(name, prefix)| Quota::new(Fixed, 100, 600.0).named(name).on(prefix));
    let server = Server { quotas: quotas.into(), ..create_server(Fixed, 100, 600.0) };
    let workloads = [Workload::new(30, 1), Workload::new(5, 1).at("/search").after(10.0)]
        .map(|workload| set_max_share(workload.named("nightly"), 0.25));
    let report = run(&server, &workloads, 0);
    assert_eq!(count_served(&report, 0.0..11.0), [25.0, 5.0]);
}

#[test]
fn a_fair_share_of_one_quota_does_not_delay_requests_for_another() {
    let quotas = [("core", "/core"), ("search", "/search")]
        .map(|(name, prefix)| Quota::new(Fixed, 200, 60.0).named(name).on(prefix));
    let server = Server { quotas: quotas.into(), ..create_server(Fixed, 200, 60.0) };
    let slow = Workload { pause: 0.7, ..create_busy_group("slow", 1, 50.0).at("/core/{n}") };
    let batch = create_busy_group("batch", 8, 50.0).at("/core/{n}").after(25.0);
    let create_batch_job = |path, start| Workload::new(1, 1).at(path).named("batch").after(start);
    // The search is sent first or only while the batch waits, after other unknown paths.
    for first_path in ["/search", "/core/1"] {
        let workloads = [
            Workload::new(5, 1).at("/search").named("batch").after(31.0),
            slow.clone(),
            batch.clone(),
            create_batch_job(first_path, 1.0),
            create_batch_job("/core/teams/list", 30.0),
            create_batch_job("/core/users/list/all", 30.5),
        ];
        for instance_count in [1, 3] {
            let report = run_on(&Fleet::of(instance_count), &server, &workloads, 0);
            let latencies = &report.max_latencies;
            let label = format!("{first_path} on {instance_count} instances: {latencies:?}");
            assert!(latencies[0] < 0.5 && latencies[1] < 0.5 && latencies[2] > 10.0, "{label}");
            assert_eq!(report.throttled_at.len(), 0, "{label}");
        }
    }
}

/// An hourly quota of 5,000, a matrix of 99 jobs, a low-priority crawler that never stops, and a
/// release job of 200 requests at a random time in each hour.
fn assert_ci_hours(fleet: &Fleet, hour_count: usize, latency: Range<f64>, seed: u64) {
    let mut rng = StdRng::seed_from_u64(seed);
    let end = hour_count as f64 * HOUR;
    let mut workloads =
        vec![Workload { end, ..Workload::new(5000 * hour_count, 1).named("crawler+low") }];
    for hour_index in 0..hour_count {
        let mut choose_start = || (hour_index as f64 + rng.random::<f64>()) * HOUR;
        workloads.push(Workload::new(200, 1).named("release+high").after(choose_start()));
        // Some pushes need more than is left, and wait for the reset.
        let matrix = Workload::new(99 * 30, 99).named("matrix").after(choose_start());
        workloads.extend(rng.random_bool(0.8).then_some(Workload { is_matrix: true, ..matrix }));
    }
    for workload in &mut workloads {
        workload.policy.client.is_high_priority_configured = true;
    }
    let dialect = Dialect::triple(TimeFormat::Epoch);
    let server = Server { latency, ..Server::new([Quota::new(Fixed, 5000, HOUR)], dialect) };

    let report = run_on(fleet, &server, &workloads, seed);

    assert_eq!((report.failure_count, report.throttled_at.len()), (0, 0));
    for (index, workload) in workloads.iter().enumerate() {
        if workload.client.starts_with("release") {
            let (ended_at, _) = report.served.iter().rfind(|served| served.1 == index).unwrap();
            let mean_latency = server.latency.start.midpoint(server.latency.end);
            let wait = ended_at - workload.start - 200.0 * mean_latency;
            println!(
                "release job: {wait:.1} s, slowest request {:.1} s",
                report.max_latencies[index]
            );
            assert!(wait < 60.0, "the release job at {} s waited {wait} s", workload.start);
        }
    }
    for hour_index in 0..hour_count {
        // The first window starts at the whole second before the run.
        let starts_at = hour_index as f64 * HOUR - report.start.fract();
        let hour = starts_at..starts_at + HOUR;
        let count = report.served.iter().filter(|(time, _)| hour.contains(time)).count();
        println!("hour {hour_index}: {count} requests");
        assert!((4950..=5000).contains(&count), "hour {hour_index}: {count} requests");
    }
}

#[test]
fn release_job_does_not_wait_during_a_ci_day() {
    assert_ci_hours(&Fleet::of(1), 24, 0.1..0.4, 0);
}

#[test]
#[ignore = "takes minutes unless it is optimised"]
fn release_job_does_not_wait_with_other_seeds_and_latencies() {
    for (seed, latency) in (2..).zip([0.02..0.08, 0.1..0.4, 0.3..0.5]) {
        assert_ci_hours(&Fleet::of(1), 24, latency.clone(), seed);
        assert_ci_hours(&Fleet::of(3), 24, latency, seed + 10);
    }
}

#[test]
fn release_job_does_not_wait_on_three_instances() {
    assert_ci_hours(&Fleet::of(3), 2, 0.1..0.4, 1);
}
