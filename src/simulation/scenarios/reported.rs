//! One endpoint of an upstream that reports its quota.

use super::assertions::*;
use crate::pacing::RequestPolicy;
use crate::rate_headers::Unit;

fn create_server(quota: Quota, reset: TimeFormat) -> Server {
    Server::new([quota], Dialect::triple(reset))
}

#[test]
fn fixed_window() {
    assert_scenario!(
        &create_server(Quota::new(Fixed, 50, 4.0), TimeFormat::Seconds),
        &[Workload::new(225, 32)],
        0,
        0.95
    );
}

#[test]
fn skewed_clock() {
    let server = Server::new([Quota::new(Fixed, 60, 4.0)], Dialect::github());
    let server =
        Server { retry_after: TimeFormat::Absent, throttle_status: 403, skew: -90.4, ..server };
    assert_scenario!(
        &server,
        &[Workload::new(270, 32).at("/repos/{word}/{word}/issues/{n}")],
        0,
        0.95
    );
}

#[test]
fn anchored_window_with_reordered_responses() {
    let dialect = Dialect { name: false, ..Dialect::ietf() };
    let server = Server::new([Quota::new(Anchored, 40, 5.0)], dialect);
    assert_scenario!(&Server { latency: 0.01..0.25, ..server }, &[Workload::new(140, 24)], 0, 0.93);
}

#[test]
fn sliding_log() {
    assert_scenario!(
        &create_server(Quota::new(Log, 40, 5.0), TimeFormat::Seconds),
        &[Workload::new(140, 16)],
        0,
        0.9
    );
}

#[test]
fn sliding_counter() {
    assert_scenario!(
        &create_server(Quota::new(Counter, 50, 4.0), TimeFormat::Seconds),
        &[Workload::new(200, 16)],
        3,
        0.85
    );
}

#[test]
fn token_bucket() {
    let server = create_server(Quota::new(Bucket, 100, 10.0), TimeFormat::Epoch);
    assert!(
        get_max_latency(&assert_scenario!(&server, &[Workload::new(250, 16)], 0, 0.95), 0) < 2.0
    );
}

#[test]
fn two_simultaneous_windows() {
    let quotas = [Quota::new(Fixed, 30, 1.0).named("burst"), Quota::new(Fixed, 100, 8.0)];
    assert_scenario!(&Server::new(quotas, Dialect::ietf()), &[Workload::new(230, 32)], 0, 0.93);
}

#[test]
fn two_windows_of_which_only_the_lower_count_is_reported() {
    let quotas = [Quota::new(Fixed, 30, 1.0), Quota::new(Fixed, 100, 8.0)];
    assert_scenario!(
        &Server::new(quotas, Dialect::triple(TimeFormat::Seconds)),
        &[Workload::new(430, 32)],
        0,
        0.9
    );
}

#[test]
fn more_workers_than_the_limit() {
    assert_scenario!(
        &create_server(Quota::new(Fixed, 25, 4.0), TimeFormat::Epoch),
        &[Workload::new(110, 110)],
        0,
        0.95
    );
}

#[test]
fn token_quota() {
    let tokens = Quota { unit: Unit::Tokens, ..Quota::new(Bucket, 60_000, 10.0) };
    let server = Server::new([Quota::new(Bucket, 500, 10.0), tokens], Dialect::openai());
    let workload =
        Workload { is_retryable: false, bytes: 480..6080, ..Workload::new(150, 16).at("/v1/chat") };
    assert_scenario!(&Server { latency: 0.1..0.6, ..server }, &[workload], 0, 0.9);
}

#[test]
fn token_quota_with_slow_responses_and_dated_resets() {
    let tokens = Quota { unit: Unit::Tokens, ..Quota::new(Bucket, 200_000, 60.0) };
    let dialect = Dialect { reset: TimeFormat::Epoch, ..Dialect::openai() };
    let server = Server::new([Quota::new(Bucket, 500, 60.0), tokens], dialect);
    let workload = Workload {
        is_retryable: false,
        bytes: 500..30_000,
        ..Workload::new(300, 30).at("/v1/chat")
    };
    assert_scenario!(&Server { latency: 2.0..12.0, ..server }, &[workload], 0, 0.9);
}

#[test]
fn token_bucket_with_external_usage() {
    let server = create_server(Quota::new(Bucket, 60, 3.0), TimeFormat::Seconds);
    assert_scenario!(&Server { external_rate: 8.0, ..server }, &[Workload::new(240, 8)], 2, 0.9);
}

#[test]
fn fixed_window_with_external_usage() {
    let server = create_server(Quota::new(Fixed, 300, 30.0), TimeFormat::Epoch);
    assert_scenario!(&Server { external_rate: 4.0, ..server }, &[Workload::new(1000, 16)], 2, 0.9);
}

#[test]
fn count_only() {
    let quota = Quota { initial_usage: 1.0, ..Quota::new(Bucket, 1080, 36.0) };
    let server = Server { dialect: Dialect::count_only(), ..Server::without_headers([quota]) };
    assert_scenario!(
        &Server { latency: 0.005..0.015, ..server },
        &[Workload::new(540, 10)],
        8,
        0.9
    );
}

#[test]
fn job_that_nearly_exhausts_the_quota_is_not_delayed() {
    let server = Server::new([Quota::new(Fixed, 1000, 3600.0)], Dialect::github());
    let reports = assert_scenario!(
        &Server { latency: 0.1..0.2, ..server },
        &[Workload::new(950, 16)],
        0,
        0.95
    );
    assert!(get_max_latency(&reports, 0) < 0.8);
}

#[test]
fn light_client_is_served_during_a_batch() {
    let light = Workload { client: "light", pause: 0.7, ..Workload::new(10, 1).after(1.0) };
    let server = create_server(Quota::new(Fixed, 100, 4.0), TimeFormat::Epoch);
    assert!(
        get_max_latency(&assert_scenario!(&server, &[Workload::new(430, 100), light], 0, 0.95), 1)
            < 1.5
    );
}

#[test]
fn clients_share_equally_with_any_worker_count() {
    let workloads =
        [Workload::new(600, 200), Workload { client: "other", ..Workload::new(600, 20) }];
    for report in assert_scenario!(
        &create_server(Quota::new(Bucket, 20, 2.0), TimeFormat::Millis),
        &workloads,
        0,
        0.95
    ) {
        let other_count =
            report.served[100..700].iter().filter(|&&(_, workload)| workload == 1).count();
        assert!((295..=305).contains(&other_count), "{other_count} of 600");
    }
}

#[test]
fn free_requests() {
    let server = Server::new([Quota::new(Fixed, 100, 60.0)], Dialect::github());
    assert_scenario!(
        &server,
        &[Workload { costs: &[0.0, 0.0, 0.0, 1.0], ..Workload::new(1400, 16) }],
        0,
        0.95
    );
}

#[test]
fn requests_that_cost_several_units() {
    let server = create_server(Quota::new(Fixed, 203, 10.0), TimeFormat::Seconds);
    assert_scenario!(&server, &[Workload { costs: &[5.0], ..Workload::new(180, 64) }], 0, 0.95);
}

#[test]
fn requests_with_variable_cost() {
    let server = create_server(Quota::new(Fixed, 1000, 60.0), TimeFormat::Epoch);
    assert_scenario!(
        &server,
        &[Workload { costs: &[1.0, 1.0, 3.0, 10.0], ..Workload::new(1200, 32) }],
        6,
        0.95
    );
}

#[test]
fn reset_with_jitter() {
    let dialect = Dialect { reset_jitter: 0.3, ..Dialect::github() };
    assert_scenario!(
        &Server::new([Quota::new(Fixed, 100, 60.0)], dialect),
        &[Workload::new(450, 32)],
        0,
        0.95
    );
}

#[test]
fn two_regional_counters_for_one_credential() {
    let region =
        |region, window| Quota { region: Some(region), ..Quota::new(Anchored, 500, window) };
    let quotas = [region(true, 600.0), Quota { initial_usage: 0.4, ..region(false, 570.0) }];
    assert_scenario!(&Server::new(quotas, Dialect::github()), &[Workload::new(2500, 16)], 0, 0.9);
}

#[test]
fn resets_rounded_down() {
    for reset in [TimeFormat::Seconds, TimeFormat::Epoch] {
        let dialect = Dialect { rounds_down: true, ..Dialect::triple(reset) };
        let workload = [Workload::new(330, 32)];
        assert_scenario!(
            &Server::new([Quota::new(Anchored, 60, 10.0)], dialect),
            &workload,
            1,
            0.9
        );
        assert_scenario!(
            &Server::new([Quota::new(Anchored, 60, 60.0)], dialect),
            &workload,
            0,
            0.97
        );
    }
}

#[test]
fn cold_start_with_slow_responses() {
    let server = Server {
        latency: 2.5..3.5,
        ..create_server(Quota::new(Fixed, 50, 60.0), TimeFormat::Epoch)
    };
    assert_scenario!(&server, &[Workload::new(220, 220)], 30, 0.95);

    // A cold start may delay a request by only a second, even if it cannot be retried. So a job
    // that fits is not slowed, and one that does not fit fails only before the first response.
    let create_workload = |count| [Workload { is_retryable: false, ..Workload::new(count, count) }];
    let reports = assert_scenario!(&server, &create_workload(50), 0, 0.0);
    assert!(reports.iter().flat_map(|report| &report.served).all(|&(at, _)| at < 1.1));
    for report in run_seeds(&server, &create_workload(220)) {
        assert!(report.failure_count <= 30 && report.throttled_at.iter().all(|&at| at < 1.1));
    }
}

#[test]
fn reserve_is_left_unused() {
    let policy = RequestPolicy { reserve_fraction: 0.2, ..RequestPolicy::default() };
    let server = create_server(Quota::new(Fixed, 100, 60.0), TimeFormat::Seconds);
    for report in
        assert_scenario!(&server, &[Workload { policy, ..Workload::new(300, 32) }], 0, 0.0)
    {
        assert_eq!(report.served.iter().filter(|(at, _)| *at < 59.0).count(), 80);
    }
}

#[test]
fn even_pacing_spreads_a_window() {
    let policy = RequestPolicy { is_evenly_paced: true, ..RequestPolicy::default() };
    let server = create_server(Quota::new(Fixed, 100, 100.0), TimeFormat::Seconds);
    for report in
        assert_scenario!(&server, &[Workload { policy, ..Workload::new(300, 32) }], 0, 0.0)
    {
        // The first two requests discover the quota and which paths share it.
        let mut gaps = report.served[1..].windows(2).map(|pair| pair[1].0 - pair[0].0);
        assert!(gaps.all(|gap| (0.5..4.0).contains(&gap)));
    }
}

#[test]
fn token_bucket_whose_reset_is_the_next_unit() {
    for reset in [TimeFormat::Seconds, TimeFormat::Millis, TimeFormat::Epoch] {
        assert_scenario!(
            &create_server(Quota::new(BucketNextUnit, 100, 60.0), reset),
            &[Workload::new(550, 24)],
            12,
            0.97
        );
    }
}

#[test]
fn rolling_reset() {
    for reset in [TimeFormat::Seconds, TimeFormat::Millis, TimeFormat::Epoch] {
        assert_scenario!(
            &create_server(Quota::new(LogToClear, 100, 60.0), reset),
            &[Workload::new(550, 24)],
            0,
            0.95
        );
    }
}

#[test]
fn declared_window_without_reset() {
    let dialect = Dialect { window: true, ..Dialect::triple(TimeFormat::Absent) };
    for algorithm in [Fixed, Anchored, Log] {
        let server =
            Server { dialect, ..Server::without_headers([Quota::new(algorithm, 100, 600.0)]) };
        assert_scenario!(&server, &[Workload::new(550, 24)], 0, 0.97);
    }
}

#[test]
fn long_window_with_only_a_count() {
    let server = Server::without_headers([Quota::new(Anchored, 100, 3000.0)]);
    assert_scenario!(
        &Server { dialect: Dialect::count_only(), ..server },
        &[Workload::new(1050, 8)],
        40,
        0.9
    );
}

#[test]
fn limit_changes() {
    for (before, after) in [(50, 200), (200, 50)] {
        let quotas = [
            Quota::new(Fixed, before, 10.0).during(0.0..25.0),
            Quota::new(Fixed, after, 10.0).during(25.0..1e9),
        ];
        let server = Server::new(quotas, Dialect::triple(TimeFormat::Seconds));
        assert_scenario!(
            &server,
            &[Workload::new(3 * before as usize + after as usize * 21 / 2, 16)],
            0,
            0.85
        );
    }
}

#[test]
fn slow_start_follows_a_long_delay() {
    let server = create_server(Quota::new(Anchored, 500, 600.0), TimeFormat::Millis);
    for report in assert_scenario!(&server, &[Workload::new(900, 400)], 0, 0.99) {
        let (reset_at, _) = report.served[500];
        let count_served_within =
            |time| report.served[500..].iter().filter(|(at, _)| at - reset_at < time).count();
        assert!(
            count_served_within(0.5) < 50 && count_served_within(3.0) == 400,
            "{} and {}",
            count_served_within(0.5),
            count_served_within(3.0)
        );
    }
}

#[test]
fn sliding_log_without_reset_and_with_slow_handshakes() {
    let dialect = Dialect { window: true, ..Dialect::triple(TimeFormat::Absent) };
    let server = Server { dialect, ..Server::without_headers([Quota::new(Log, 15, 5.0)]) };
    let server = Server { latency: 0.002..0.01, handshake: 0.8, ..server };
    assert_scenario!(&server, &[Workload::new(70, 8)], 0, 0.8);
}

#[test]
fn sliding_log_with_a_declared_window_does_not_wait_for_rounded_resets() {
    let dialect = Dialect { window: true, ..Dialect::triple(TimeFormat::Epoch) };
    let server = Server::new([Quota::new(Log, 40, 5.0)], dialect);
    let workload = Workload { is_retryable: false, ..Workload::new(400, 4) };
    assert_scenario!(&server, &[workload], 0, 0.88);
}
