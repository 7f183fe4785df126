//! Limits that no header reports, and servers that have none.

use std::time::Duration;

use super::assertions::*;
use crate::pacing::{RequestPolicy, StaticLimit};

#[test]
fn a_slow_server_with_no_limits_is_not_slowed() {
    let server = Server { latency: 2.9..3.0, ..Server::without_headers([]) };
    assert_scenario!(&server, &[Workload::new(192, 64).at("/{word}/{word}")], 0, 0.9);
}

#[test]
fn bare_429s_from_a_bucket() {
    assert_scenario!(
        &Server::without_headers([Quota::new(Bucket, 25, 1.0)]),
        &[Workload::new(500, 16)],
        25,
        0.9
    );
}

#[test]
fn bare_503s_from_a_bucket_with_no_burst() {
    let server =
        Server { throttle_status: 503, ..Server::without_headers([Quota::new(Bucket, 2, 0.2)]) };
    assert_scenario!(&server, &[Workload::new(400, 8)], 40, 0.75);
}

/// Each throttled request fails, and the successes between them look like exclusions.
#[test]
fn a_bucket_is_inferred_from_requests_that_cannot_be_retried() {
    let server = Server::without_headers([Quota::new(Bucket, 5, 0.5)]);
    let reports = run_seeds(&server, &[Workload { is_retryable: false, ..Workload::new(300, 1) }]);
    assert_baseline(get_test_path!(), &reports);
    assert!(reports.iter().all(|report| report.failure_count <= 20));
}

#[test]
fn a_bucket_with_retry_after() {
    let server = Server::new([Quota::new(Bucket, 50, 5.0)], Dialect::default());
    assert_scenario!(&server, &[Workload::new(600, 16)], 30, 0.9);
}

#[test]
fn a_window_with_only_retry_after() {
    let server = Server::without_headers([Quota::new(Fixed, 60, 4.0)]);
    assert_scenario!(
        &Server { retry_after: TimeFormat::Epoch, skew: 40.3, ..server },
        &[Workload::new(330, 16)],
        30,
        0.85,
    );
}

#[test]
fn minute_long_windows_with_bare_429s() {
    assert_scenario!(
        &Server::without_headers([Quota::new(Fixed, 100, 60.0)]),
        &[Workload::new(1950, 16)],
        60,
        0.9
    );
}

#[test]
fn a_sliding_log_with_bare_429s() {
    assert_scenario!(
        &Server::without_headers([Quota::new(Log, 40, 10.0)]),
        &[Workload::new(780, 8)],
        60,
        0.8
    );
}

#[test]
fn a_concurrency_limit() {
    let server = Server::new([Quota::new(Fixed, 5000, 3600.0)], Dialect::triple(TimeFormat::Epoch));
    let server =
        Server { retry_after: TimeFormat::Absent, latency: 0.1..0.2, max_in_flight: 5, ..server };
    assert_scenario!(&server, &[Workload::new(500, 20)], 25, 0.85);
}

#[test]
fn a_hidden_burst_limit_under_an_hourly_one() {
    let quotas = [Quota::new(Fixed, 5000, 3600.0), Quota::new(Fixed, 90, 10.0).hidden()];
    assert_scenario!(&Server::new(quotas, Dialect::github()), &[Workload::new(1000, 16)], 30, 0.9);
}

#[test]
fn an_outage_with_retry_after() {
    let server =
        Server { latency: 0.1..0.2, outage: 2.0..6.0, ..Server::new([], Dialect::default()) };
    assert_scenario!(&server, &[Workload::new(2000, 32)], 32, 0.88);
}

#[test]
fn an_outage_without_retry_after() {
    let server = Server { latency: 0.1..0.2, outage: 2.0..6.0, ..Server::without_headers([]) };
    assert_scenario!(&server, &[Workload::new(2000, 32)], 42, 0.6);
}

#[test]
fn random_503s_are_not_inferred_as_a_limit() {
    let server = Server {
        random_throttle_probability: 0.03,
        throttle_status: 503,
        ..Server::without_headers([])
    };
    assert_scenario!(&server, &[Workload::new(4000, 16)], 170, 0.5);
}

#[test]
fn random_429s_are_not_inferred_as_a_limit() {
    let server = Server {
        random_throttle_probability: 0.1,
        throttle_status: 429,
        ..Server::without_headers([])
    };
    // Each retry's backoff is many times the latency, so no client can approach the ideal.
    assert_scenario!(&server, &[Workload::new(4000, 16)], 520, 0.1);
}

#[test]
fn a_configured_rate_causes_no_throttling() {
    let limit = StaticLimit {
        rate: Some((40, Duration::from_secs(10))),
        concurrency: None,
        ..Default::default()
    };
    let policy = RequestPolicy { limits: [limit].into(), ..RequestPolicy::default() };
    assert_scenario!(
        &Server::without_headers([Quota::new(Log, 40, 10.0)]),
        &[Workload { policy, ..Workload::new(300, 64) }],
        0,
        0.97,
    );
}

#[test]
fn a_limit_per_second_with_retry_after() {
    let server = Server::new([Quota::new(Fixed, 10, 1.0)], Dialect::default());
    assert_scenario!(&server, &[Workload::new(1200, 8)], 30, 0.75);
}

#[test]
fn a_concurrency_limit_with_retry_after() {
    let server =
        Server { latency: 0.1..0.2, max_in_flight: 8, ..Server::new([], Dialect::default()) };
    assert_scenario!(&server, &[Workload::new(3000, 32)], 35, 0.65);
}

#[test]
fn full_speed_returns_once_a_limit_is_removed() {
    for algorithm in [Bucket, Fixed] {
        let server = Server::without_headers([Quota::new(algorithm, 50, 5.0).during(0.0..60.0)]);
        let reports = assert_scenario!(&server, &[Workload::new(10_000, 16)], 60, 0.0);
        for report in reports {
            let rate = 1000.0 / (report.duration - report.served[9000].0);
            assert!(rate > 280.0 && report.duration < 240.0, "{rate}/s at {}", report.duration);
        }
    }
}

#[test]
fn a_limit_that_is_lowered() {
    let quotas = [Quota::new(Bucket, 50, 1.0), Quota::new(Bucket, 10, 1.0).during(20.0..1e9)];
    assert_scenario!(&Server::without_headers(quotas), &[Workload::new(2000, 16)], 70, 0.9);
}
