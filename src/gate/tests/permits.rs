//! A permit's lifetime, and the gate's bounds.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::poll_immediate;
use tokio::time::{Instant, sleep};

use super::mock_api::MockApi;
use super::support::*;
use crate::gate::{Gate, Permit};
use crate::pacing::{
    AttemptFailure, DelayReason, NoRetry, RejectionCause, RequestInfo, RequestPolicy, StaticLimit,
};
use crate::rate_headers::{RateLimitInfo, ThrottleStatus};

/// Creates a permit for an account that allows one request at a time.
fn create_serial_permit(gate: &Gate) -> Permit {
    let limit = StaticLimit { concurrency: Some(1), ..StaticLimit::default() };
    gate.create_permit(
        &build_request(1),
        RequestPolicy { limits: [limit].into(), ..RequestPolicy::default() },
    )
}

fn build_daily_policy(request_count: u32) -> RequestPolicy {
    let limit = StaticLimit {
        rate: Some((request_count, Duration::from_hours(24))),
        ..StaticLimit::default()
    };
    RequestPolicy { limits: [limit].into(), ..RequestPolicy::default() }
}

fn count_tasks() -> usize {
    tokio::runtime::Handle::current().metrics().num_alive_tasks()
}

#[tokio::test(start_paused = true)]
async fn undelayed_request_needs_no_task() {
    let gate = start_gate(10, 10).await;
    let mut permit = create_serial_permit(&gate);
    assert_eq!(permit.admit().now_or_never(), Some(Ok(())));
    assert_eq!(
        (count_requests(&gate), count_tasks(), permit.take_queue_time()),
        ((0, 1), 0, Duration::ZERO)
    );
    drop(permit);
    assert_eq!(count_requests(&gate), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn cancelled_request_is_released_before_and_after_its_admission() {
    for is_admitted in [false, true] {
        let gate = start_gate(10, 10).await;
        let first = run_attempt(create_serial_permit(&gate), &build_success()).await;
        let mut second = create_serial_permit(&gate);
        let mut admission = Box::pin(second.admit());
        assert_eq!(poll_immediate(&mut admission).await, None);
        assert_eq!(count_requests(&gate), (1, 1));

        let first = (!is_admitted).then_some(first);
        drop(admission);
        drop(first);
        sleep(SECOND).await;
        assert_eq!((count_requests(&gate), count_tasks()), ((0, 0), 0));
    }
}

#[tokio::test(start_paused = true)]
async fn retry_is_announced_and_precedes_later_requests() {
    let (gate, started_at) = (start_gate(10, 10).await, Instant::now());
    let mut first = run_attempt(create_serial_permit(&gate), &build_throttle(20)).await;
    let mut second = create_serial_permit(&gate);
    let mut later_admission = Box::pin(second.admit());
    assert_eq!(poll_immediate(&mut later_admission).await, None);
    let mut retry = Box::pin(first.admit());
    assert_eq!(poll_immediate(&mut retry).await, None);

    assert_eq!(
        gate.subscribe_to_delays().borrow().as_ref().unwrap().reason,
        DelayReason::RetryAfter
    );
    let quota = gate.get_status(9).quotas.remove(0);
    assert_eq!((quota.labels.name.as_str(), quota.waiters[0].requests), ("/", 2));
    assert_eq!(quota.history.last().unwrap().throttled_count, 1);

    retry.await.unwrap();
    assert!((20 * SECOND..22 * SECOND).contains(&started_at.elapsed()));
    assert_eq!(first.take_queue_time(), started_at.elapsed());
    assert_eq!(first.take_queue_time(), Duration::ZERO);
    assert_eq!(poll_immediate(&mut later_admission).await, None);
}

#[tokio::test(start_paused = true)]
async fn only_a_job_that_exceeds_its_quota_is_announced() {
    for (limit, request_count) in [(20, 20), (30, 30), (100, 100), (30, 40)] {
        let gate = start_gate(200, 10).await;
        let notices = gate.subscribe_to_delays();
        MockApi::new(limit, 60, |_| 0).run_job(&gate, 1, request_count, 1).await;
        let exceeds_quota = u64::from(request_count) > limit;
        assert_eq!(notices.has_changed().unwrap(), exceeds_quota, "{request_count} of {limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn full_queue_and_drain_reject_requests() {
    let gate = start_gate(2, 10).await;
    let mut first = run_attempt(create_serial_permit(&gate), &build_throttle(20)).await;
    let mut retry = Box::pin(first.admit());
    assert_eq!(poll_immediate(&mut retry).await, None);
    assert_eq!(
        create_serial_permit(&gate).admit().await.unwrap_err().cause,
        RejectionCause::QueueFull
    );

    gate.drain();
    let rejection = retry.await.unwrap_err();
    assert_eq!(rejection.cause, RejectionCause::ShuttingDown);
    assert!(rejection.retry_after >= 19 * SECOND);
    assert_eq!(
        create_serial_permit(&gate).admit().await.unwrap_err().cause,
        RejectionCause::ShuttingDown
    );
    assert_eq!(count_requests(&gate), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn paused_and_busy_accounts_are_evicted_last() {
    let gate = start_gate(10, 16).await;
    run_attempt(create_permit(&gate, 1), &build_throttle(9000)).await;
    let _busy = run_attempt(create_permit(&gate, 2), &build_success()).await;
    for credential in 3..200 {
        run_attempt(create_permit(&gate, credential), &build_success()).await;
        assert!(gate.get_status(0).tracked <= 16);
    }
    assert_eq!(count_requests(&gate), (0, 1));
    assert_eq!(create_permit(&gate, 1).admit().await.unwrap_err().cause, RejectionCause::MaxWait);
}

#[tokio::test(start_paused = true)]
async fn configured_rate_spans_models_and_survives_eviction() {
    let gate = start_gate(10, 16).await;
    let create_model_permit = |credential, model: &str| {
        gate.create_permit(
            &RequestInfo { model: Some(model.into()), ..build_request(credential) },
            build_daily_policy(2),
        )
    };
    for credential in 1..100 {
        run_attempt(create_model_permit(credential, "small"), &build_success()).await;
        run_attempt(create_model_permit(credential, "medium"), &build_success()).await;
    }
    let rejection = create_model_permit(1, "large").admit().await.unwrap_err();
    assert_eq!(
        (rejection.reason, rejection.retry_after.as_secs() / 60),
        (DelayReason::Configured, 24 * 60)
    );
    let quotas = gate.get_status(999).quotas;
    assert!(quotas.iter().any(|quota| quota.kind == "configured" && quota.remaining == Some(0)));
}

#[tokio::test(start_paused = true)]
async fn unsent_request_is_not_charged() {
    let gate = start_gate(10, 10).await;
    for _ in 0..5 {
        let mut permit = gate.create_permit(&build_request(1), build_daily_policy(1));
        assert_eq!(permit.admit().now_or_never(), Some(Ok(())));
        assert_eq!(
            permit.observe_failure(AttemptFailure::ConnectFailed, true),
            Err(NoRetry::Permanent)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn usage_counts_lost_attempts_but_not_throttled_or_free_ones() {
    let gate = start_gate(10, 10).await;
    let mut permit = run_attempt(create_permit(&gate, 1), &build_throttle(1)).await;
    permit.admit().await.unwrap();
    permit.observe_failure(AttemptFailure::ConnectionLost, true).unwrap();
    run_attempt(permit, &build_success()).await;
    let free = RateLimitInfo { is_free: Some(true), ..build_success() };
    run_attempt(create_permit(&gate, 1), &free).await;

    let usages = gate.get_status(9).quotas.into_iter().flat_map(|quota| quota.usage);
    assert_eq!(Vec::from_iter(usages.map(|(_, usage)| (usage.requests, usage.cost))), [(2, 2.0)]);
}

#[tokio::test(start_paused = true)]
async fn long_pause_is_probed_every_ten_minutes_but_a_ban_is_not() {
    for (throttle, expected_probe_count) in
        [(ThrottleStatus::Retryable, 6), (ThrottleStatus::Banned, 0)]
    {
        let gate = start_gate(10, 10).await;
        let response = RateLimitInfo { throttle, ..build_throttle(86_400) };
        run_attempt(create_permit(&gate, 1), &response).await;
        let mut probe_count = 0;
        for _ in 0..60 {
            sleep(61 * SECOND).await;
            let mut permit = create_permit(&gate, 1);
            if permit.admit().await.is_ok() {
                permit.observe_response(&response, true).unwrap_err();
                probe_count += 1;
            }
        }
        assert_eq!(probe_count, expected_probe_count);
    }
}

#[tokio::test(start_paused = true)]
async fn changes_share_a_dispatch_while_there_are_many_queues() {
    let gate = start_gate(1000, 10).await;
    let create_limited_permit = |limit_id: u64| {
        let limit =
            StaticLimit { id: limit_id.into(), concurrency: Some(1), ..StaticLimit::default() };
        let policy = RequestPolicy { limits: [limit].into(), ..RequestPolicy::default() };
        gate.create_permit(&build_request(1), policy)
    };
    let (mut running, mut tasks) = (Vec::new(), tokio::task::JoinSet::new());
    for limit_id in 0..200 {
        running.push(run_attempt(create_limited_permit(limit_id), &build_success()).await);
        let permit = create_limited_permit(limit_id);
        tasks.spawn(async move { run_attempt(permit, &build_success()).await });
    }
    sleep(SECOND).await;
    assert_eq!(count_requests(&gate), (200, 200));

    let released_at = Instant::now();
    running.clear();
    assert_eq!(gate.get_status(0).in_flight, 1);
    assert_eq!(tasks.join_all().await.len(), 200);
    assert!(released_at.elapsed() < Duration::from_millis(10));
}
