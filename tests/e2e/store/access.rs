//! URLs, passwords, permissions and TLS.

use super::helpers::*;
use super::server::{PASSWORD, RedisServer};
use crate::manual::find_example;
use crate::support::*;

/// Returns the one line with which `run` fails to start.
async fn get_startup_error(url: &str) -> String {
    let output = run_to_completion(
        build_paceline_command().args(["run", "--store", url, "--", "echo", "ran"]),
    )
    .await;
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && output.stdout.is_empty(), "{url}: {error}");
    assert!(error.lines().count() == 1 && !error.contains("5ecret"), "{error}");
    error
}

#[tokio::test]
async fn malformed_url_is_an_error_that_does_not_quote_it() {
    for url in [
        "valkey:6379",
        "http://:5ecret@localhost",
        "redis://:5ecret/x@localhost",
        "redis+cluster://:5ecret/x@localhost",
        "redis://",
    ] {
        assert!(get_startup_error(url).await.contains("redis://:PASSWORD@host:6379"), "{url}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn configuration_error_is_reported_at_start() {
    let server = RedisServer::start().await;
    let format_url = |user_info: &str, suffix: &str| {
        format!("redis://{user_info}127.0.0.1:{}{suffix}", server.port)
    };
    for (url, expected) in [
        (format_url(":wrong-5ecret@", ""), "refused the password"),
        (format_url(":wrong-5ecret@", "?protocol=resp3"), "refused the password"),
        (format_url("nobody:5ecret@", ""), "refused the password"),
        (format_url("", ""), "needs a password"),
        (format_url(&format!(":{PASSWORD}@"), "/99"), "out of range"),
    ] {
        let error = get_startup_error(&url).await;
        assert!(error.contains(expected), "{url}: {error}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn documented_permissions_are_sufficient_and_each_is_checked_at_start() {
    let server = RedisServer::start().await;
    let url = format!("valkey://paceline:5ecret%2F%40@127.0.0.1:{}/2", server.port);
    let rule = find_example("ACL SETUSER").replace("PASSWORD", "5ecret/@");

    for permission in rule.split(' ').filter_map(|word| word.strip_prefix('+')) {
        server.query::<()>("SCRIPT FLUSH").await;
        server.query::<()>(&format!("{rule} -{permission}")).await;
        assert!(get_startup_error(&url).await.contains("permission"), "{permission}");
    }

    server.query::<()>(&rule).await;
    let proxies = [start_proxy(&url, "").await];
    send_load(&proxies, &Limiter::start(Protocol::Plain, 5, SECOND).await, 2, 4).await;
    wait_until_connected(&proxies).await;
    assert!(!proxies[0].read_log().contains("permission"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn certificate_is_verified() {
    let server = RedisServer::start_with_tls().await;
    let url = server.get_url().replace("redis:", "rediss:");
    assert!(get_startup_error(&url).await.contains("SSL_CERT_FILE"));

    let certificate = server.directory.path().join("cert.pem");
    let env = [("SSL_CERT_FILE", certificate.to_str().unwrap())];
    let start_trusting_proxy = async || {
        ProxyOptions { args: &["--store", &url], env: &env, ..ProxyOptions::default() }
            .start()
            .await
    };
    assert_quota_is_shared(&[start_trusting_proxy().await, start_trusting_proxy().await]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn password_rotation_keeps_counts_and_is_logged_by_old_instances() {
    let mut server = RedisServer::start().await;
    let origin = Origin::start_recording(Protocol::Plain, |_| build_ok_response("ok")).await;
    let old_proxies = start_fleet(&server.get_url(), DAILY_RULE, 1).await;
    assert_eq!(count_successes(&old_proxies[0], &origin.url("/"), 3).await, 3);

    server.query::<()>("CONFIG SET requirepass rotated").await;
    server.password = "rotated";
    server.query::<()>("CLIENT KILL TYPE normal").await;
    wait_until_disconnected(&old_proxies).await;
    old_proxies[0].wait_for_log("refused the password").await;
    assert!(!old_proxies[0].read_log().contains(PASSWORD));

    let new_proxy = start_proxy(&server.get_url(), DAILY_RULE).await;
    assert_eq!(count_successes(&new_proxy, &origin.url("/"), 3).await, 2);

    // An instance that starts during an outage learns the key only when it connects.
    server.send_signal("STOP").await;
    let late_proxies = [start_proxy(&server.get_url(), DAILY_RULE).await];
    server.send_signal("CONT").await;
    wait_until_connected(&late_proxies).await;
    assert_eq!(count_successes(&late_proxies[0], &origin.url("/"), 1).await, 0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn stores_with_no_password_have_different_keys() {
    let origin = Origin::start_recording(Protocol::Plain, |_| build_ok_response("ok")).await;
    let mut entry_keys = Vec::new();
    for _ in 0..2 {
        let mut server = RedisServer::new("");
        server.launch().await;
        let proxy = start_proxy(&server.get_url(), "").await;
        proxy.get(&origin.url("/")).await;
        entry_keys.push(server.wait_for_entry().await);
    }
    assert_ne!(entry_keys[0], entry_keys[1]);
}
