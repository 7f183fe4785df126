//! A parent proxy that serves every HTTPS host itself, so that no example reaches a real one.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::IF_NONE_MATCH;
use http::{Request, Response};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::net::TcpStream;

use crate::support::*;

/// Longer than any test case, so that none depends on a reset.
const WINDOW: Duration = Duration::from_mins(30);
const CORE_LIMIT: u32 = 5000;
const SEARCH_LIMIT: u32 = 30;

/// Starts the proxy. Its hosts share one [`MockApi`].
pub async fn start_mock_api() -> Origin {
    let api = Arc::new(Mutex::new(MockApi {
        resets_at: Instant::now() + WINDOW,
        core_remaining: CORE_LIMIT,
        throttled_paths: HashSet::new(),
    }));
    Origin::start_raw(Protocol::Plain, move |client| serve_tunnel(client, api.clone())).await
}

async fn serve_tunnel(mut client: RawConnection, api: Arc<Mutex<MockApi>>) {
    let head = client.read_head().await;
    let (host, _) = head.strip_prefix("CONNECT ").unwrap().split_once(':').unwrap();
    let tls = Protocol::Tls.get_server_config(host);
    let handler = move |request| std::future::ready(api.lock().handle_request(&request));
    let origin = Origin::serve_at("127.0.0.1", tls, handler).await;
    let mut upstream = TcpStream::connect(origin.addr).await.unwrap();
    client.send("HTTP/1.1 200 OK\r\n\r\n").await;
    tokio::io::copy_bidirectional(&mut client, &mut upstream).await.ok();
}

/// Throttles the first request for each path with the query `throttle`. `/search` reports an
/// exhausted quota, and other paths a large one that does not count a 304.
struct MockApi {
    resets_at: Instant,
    core_remaining: u32,
    throttled_paths: HashSet<String>,
}

impl MockApi {
    fn handle_request(&mut self, request: &Request<Incoming>) -> Response<Body> {
        let path = request.uri().path();
        if request.uri().query() == Some("throttle") && self.throttled_paths.insert(path.into()) {
            return build_response(429, &[("retry-after-ms", "10")], "");
        }
        let is_unmodified = request.headers().contains_key(IF_NONE_MATCH);
        let (name, limit, remaining) = if path == "/search" {
            ("search", SEARCH_LIMIT, 0)
        } else {
            self.core_remaining -= u32::from(!is_unmodified);
            ("core", CORE_LIMIT, self.core_remaining)
        };
        let reset = self.resets_at.duration_since(Instant::now()).as_secs_f64().ceil();
        let headers = [
            ("etag", "\"1\""),
            ("x-ratelimit-resource", name),
            ("x-ratelimit-limit", &limit.to_string()),
            ("x-ratelimit-remaining", &remaining.to_string()),
            ("x-ratelimit-reset", &reset.to_string()),
        ];
        let (status, body) = if is_unmodified { (304, "") } else { (200, "ok\n") };
        build_response(status, &headers, body)
    }
}
