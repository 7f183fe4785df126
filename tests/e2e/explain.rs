//! `paceline explain`.

use std::fs::{self, File};
use std::process::Output;

use serde_json::{Value, json};

use crate::cache::forge::{Behavior, Forge};
use crate::support::*;

/// Runs `explain` with `stdin`, in a directory that has the origins' CA and `config`.
async fn run_explain(args: &[&str], config: &str, stdin: &str) -> Output {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("config"), config).unwrap();
    fs::write(directory.path().join("stdin"), stdin).unwrap();
    let mut command = build_paceline_command();
    command.current_dir(&directory).args(["explain", "--config", "config", "--upstream-ca"]);
    command.arg(write_origin_ca(directory.path())).args(args);
    with_timeout(command.stdin(File::open(directory.path().join("stdin")).unwrap()).output())
        .await
        .unwrap()
}

#[tokio::test]
async fn a_url_is_fetched_once_and_only_its_rate_limit_headers_are_shown() {
    let headers = [("retry-after", "90"), ("ratelimit", "core;r=0;t=9"), ("set-cookie", "secret")];
    let origin = Origin::start_scripted(Protocol::H2, [build_response(429, &headers, "")]).await;
    let output = run_explain(&[&origin.url("/a?b"), "-H", "X-Api-Key: k"], "", "").await;
    let text = String::from_utf8(output.stdout).unwrap();
    for expected in ["429 Too Many Requests", "  retry-after: 90", "waits 1m 30s", "\ncore "] {
        assert!(text.contains(expected), "no {expected:?} in:\n{text}");
    }
    assert!(output.status.success() && !text.contains("secret"));
    let [recorded] = &origin.recorded_requests()[..] else { panic!("not sent exactly once") };
    assert_eq!((recorded.target(), recorded.headers["x-api-key"].as_bytes()), ("/a?b", &b"k"[..]));
}

#[tokio::test]
async fn response_that_the_cache_could_revalidate_is_pointed_out() {
    let forge = Forge::start(Protocol::Tls, Behavior::default()).await;
    for (path, expected) in [
        ("/repos/1", Some("by its ETag, for any credential.")),
        ("/faulty", Some("by its ETag, for the same credential.")),
        ("/contents", None),
    ] {
        let output =
            run_explain(&[&forge.origin.url(path), "-H", "Authorization: a"], "", "").await;
        let text = String::from_utf8(output.stdout).unwrap();
        let prefix = "With --cache, paceline would revalidate it ";
        assert_eq!(text.lines().find_map(|line| line.strip_prefix(prefix)), expected, "{text}");
    }
}

#[tokio::test]
async fn a_transcript_is_parsed_in_the_dialect_of_its_host() {
    let config = "[[rule]]\nhost = 'api.example'\ndialect = { remaining = 'x-credits' }";
    let transcript = "HTTP/2 301 \r\nlocation: /b\r\n\r\nHTTP/2 200 \r\nx-credits: 7\r\n\r\n{}";
    let output =
        run_explain(&["--json", "-", "--from", "https://api.example"], config, transcript).await;
    let quota = json!({
        "name": "custom", "unit": "requests", "limit": null, "remaining": 7,
        "reset_s": null, "window_s": null,
    });
    assert_eq!(
        serde_json::from_slice::<Value>(&output.stdout).unwrap(),
        json!({ "throttled": false, "retryable": false, "retry_after_s": null, "quotas": [quota] })
    );
}

#[tokio::test]
async fn the_described_action_accounts_for_bans_caches_and_max_wait() {
    for (head, expected) in [
        ("418\nretry-after: 120", "pauses the account for 2m 00s"),
        ("429\nretry-after: 60", "waits 1m 00s"),
        ("429\nretry-after: 61", "a wait of 1m 01s exceeds --max-wait"),
        ("429\nratelimit: a;r=0;t=90", "a wait of 1m 30s exceeds --max-wait"),
        ("429\nretry-after: 9999999", "backs off"),
        ("200\nratelimit: a;r=5\nage: 4", "ignores any quota"),
    ] {
        let output = run_explain(&["-"], "max_wait = '1m'", &format!("HTTP/2 {head}")).await;
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(text.contains(expected), "no {expected:?} in:\n{text}");
    }
}

#[tokio::test]
async fn upstream_text_cannot_control_the_terminal() {
    let output = run_explain(&["-"], "", "HTTP/2 200\nratelimit: \"a\u{9b}2J\u{202e}\";r=1").await;
    assert!(output.status.success() && output.stdout.is_ascii());
}

#[tokio::test]
async fn bad_input_is_one_line_with_the_fix() {
    for (source, stdin, fix) in
        [("-", "", "curl -i"), ("-", "{}", "curl -i"), ("a.txt", "", "< FILE")]
    {
        let output = run_explain(&[source], "", stdin).await;
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && output.stdout.is_empty());
        assert!(error.contains(fix) && error.lines().count() == 1, "{error}");
    }
}
