//! Several endpoints, and which of them share a quota.

use super::assertions::*;

#[test]
fn a_named_quota_delays_no_other() {
    let search = Quota::new(Fixed, 10, 4.0).named("search").on("/search");
    let server =
        Server::new([search, Quota::new(Fixed, 5000, 3600.0).on("/repos")], Dialect::github());
    let workloads = [
        Workload::new(45, 16).at("/search/code"),
        Workload::new(200, 4).at("/repos/{word}/{word}").after(1.0),
    ];
    assert!(get_max_latency(&assert_scenario!(&server, &workloads, 0, 0.95), 1) < 1.0);
}

#[test]
fn dissimilar_paths_share_an_unnamed_quota() {
    let server = Server::new([Quota::new(Fixed, 40, 4.0)], Dialect::triple(TimeFormat::Epoch));
    let paths = ["/users/{word}", "/orders/{n}/lines", "/{word}/stats"];
    assert_scenario!(&server, &paths.map(|path| Workload::new(60, 12).at(path)), 0, 0.95);
}

#[test]
fn paths_that_never_repeat_share_one() {
    let server = Server::new([Quota::new(Fixed, 40, 4.0)], Dialect::triple(TimeFormat::Epoch));
    let paths = ["/{word}", "/{word}/{word}", "/{word}/{word}/{word}"];
    // Until the paths are merged, a new one probes the exhausted quota instead of waiting for it.
    assert_scenario!(&server, &paths.map(|path| Workload::new(100, 12).at(path)), 3, 0.95);
}

fn create_equal_quota_server(window: f64) -> Server {
    let quotas = ["/v2/users", "/v2/posts"].map(|prefix| Quota::new(Fixed, 30, window).on(prefix));
    Server::new(quotas, Dialect::triple(TimeFormat::Epoch))
}

#[test]
fn equal_limits_with_a_counter_each() {
    let workloads = [
        Workload::new(135, 16).at("/v2/users/{n}"),
        Workload::new(20, 2).at("/v2/posts/{n}").after(1.0),
    ];
    assert!(
        get_max_latency(&assert_scenario!(&create_equal_quota_server(4.0), &workloads, 0, 0.95), 1)
            < 1.0
    );
}

#[test]
fn equal_counters_that_start_together() {
    let workloads = ["/v2/users/{n}", "/v2/posts/{n}"].map(|path| Workload::new(135, 16).at(path));
    assert_scenario!(&create_equal_quota_server(4.0), &workloads, 0, 0.95);
}

#[test]
fn an_equal_counter_that_arrives_late_in_a_window() {
    let workloads = [
        Workload::new(135, 16).at("/v2/users/{n}"),
        Workload::new(20, 2).at("/v2/posts/{n}").after(57.0),
    ];
    assert!(
        get_max_latency(
            &assert_scenario!(&create_equal_quota_server(60.0), &workloads, 0, 0.95),
            1
        ) < 1.0
    );
}

#[test]
fn a_quota_nested_in_another() {
    let quotas =
        [Quota::new(Fixed, 100, 10.0), Quota::new(Fixed, 20, 10.0).named("search").on("/search")];
    let workloads = [Workload::new(70, 8).at("/search/{n}"), Workload::new(300, 16)];
    assert_scenario!(&Server::new(quotas.clone(), Dialect::ietf()), &workloads, 0, 0.7);
    assert_scenario!(
        &Server::new(quotas, Dialect::triple(TimeFormat::Seconds)),
        &workloads,
        4,
        0.7
    );
}

#[test]
fn one_bucket_name_split_by_a_path_id() {
    let channels = ["/channels/11/messages", "/channels/22/messages", "/channels/33/messages"];
    let quotas = channels.map(|path| Quota::new(Anchored, 5, 5.0).on(path));
    let server = Server::new(quotas, Dialect { name: true, ..Dialect::triple(TimeFormat::Millis) });
    assert_scenario!(
        &server,
        &channels.map(|path| Workload { is_retryable: false, ..Workload::new(28, 8).at(path) }),
        0,
        0.95,
    );
}

#[test]
fn an_endpoint_with_no_quota_waits_for_none() {
    let server =
        Server::new([Quota::new(Fixed, 30, 60.0).on("/items")], Dialect::triple(TimeFormat::Epoch));
    let workloads = [Workload::new(80, 16), Workload::new(500, 8).at("/assets/{n}").after(5.0)];
    assert!(get_max_latency(&assert_scenario!(&server, &workloads, 0, 0.95), 1) < 0.5);
}

#[test]
fn a_throttled_endpoint_delays_no_other() {
    let server = Server::without_headers([Quota::new(Fixed, 5, 30.0).on("/reports")]);
    let workloads = [Workload::new(8, 1).at("/reports/{n}"), Workload::new(1500, 4)];
    assert!(get_max_latency(&assert_scenario!(&server, &workloads, 16, 0.4), 1) < 0.5);
}

/// Responses overtake each other, so the counts of different ids often seem to continue each other.
#[test]
fn many_ids_with_equal_quotas_are_not_delayed() {
    let paths: Vec<&str> = (0..900).map(|id| &*format!("/shops/{id}/orders").leak()).collect();
    let quotas = paths.iter().map(|path| Quota::new(Fixed, 10, 60.0).on(path));
    let server = Server::new(Vec::from_iter(quotas), Dialect::triple(TimeFormat::Epoch));
    let workloads = Vec::from_iter(paths.iter().map(|path| Workload::new(8, 4).at(path)));
    let report = run(&Server { latency: 0.02..1.5, ..server }, &workloads, 0);
    let max_latency = report.max_latencies.iter().copied().fold(0.0, f64::max);
    // The slowest response, and twice the discovery delay. A merged quota would add whole windows.
    assert!(max_latency < 1.5 + 2.0 && report.throttled_at.is_empty(), "{max_latency} s");
}
