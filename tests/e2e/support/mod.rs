//! Shared test fixtures: the proxy process, mock origins and clients.
//!
//! ```ignore
//! let throttle = build_response(429, &[("retry-after", "1")], "");
//! let origin = Origin::start_scripted(Protocol::Tls, [throttle, build_ok_response("hi")]).await;
//! let proxy = Proxy::start().await;
//! assert_eq!(proxy.get(&origin.url("/")).await.text(), "hi");
//! assert_eq!(origin.recorded_requests().len(), 2);
//! ```
#![allow(dead_code, unused_imports)]

mod blocked_queue;
mod client;
mod docker;
mod job;
mod limiter;
mod message;
mod origin;
mod proxy;
mod raw;
mod tls;

use std::time::Duration;

pub use blocked_queue::BlockedQueue;
pub use client::Client;
pub use docker::{Container, DockerNetwork, run_checked, run_docker, run_to_completion};
pub use job::{Job, build_run_command};
pub use limiter::{Limiter, ResponseCounts};
pub use message::{
    Body, BodySender, ReceivedResponse, RecordedRequest, build_full_body, build_named_request,
    build_ok_response, build_request, build_response, create_body_channel, generate_bytes,
    read_next_chunk,
};
pub use origin::{Origin, Protocol, reserve_closed_port, reserve_listen_port};
pub use proxy::{Proxy, ProxyOptions, build_isolated_command, build_paceline_command, send_signal};
pub use raw::RawConnection;
pub use tls::{ORIGIN_CA, build_client_config, configure_client_trust, write_origin_ca};

/// Much longer than any expected wait, so that it expires only on a hang.
const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Awaits `future`, and panics after `TEST_TIMEOUT`.
pub async fn with_timeout<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(TEST_TIMEOUT, future).await.expect("TEST_TIMEOUT expired")
}

/// Polls `condition` until it is true, and panics after `TEST_TIMEOUT`.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let polling = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    assert!(
        tokio::time::timeout(TEST_TIMEOUT, polling).await.is_ok(),
        "timed out waiting until {description}"
    );
}

/// Runs `test` on all `cases` concurrently, so that their waits overlap.
pub async fn run_concurrently<T>(cases: impl IntoIterator<Item = T>, test: impl AsyncFn(T)) {
    futures_util::future::join_all(cases.into_iter().map(|case| test(case))).await;
}
