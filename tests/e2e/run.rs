//! `paceline run` as a wrapper.
#![cfg(unix)]

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use paceline::config::ProxyUrl;
use paceline::tls::CertificateAuthority;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::cli::{read_error_line, read_stdout};
use crate::support::*;

const BINARY: &str = env!("CARGO_BIN_EXE_paceline");

#[tokio::test]
async fn delay_is_logged_and_summarised() {
    let directory = tempfile::tempdir().unwrap();
    let origin =
        Origin::start_scripted(Protocol::Tls, [build_response(429, &[("retry-after", "2")], "")])
            .await;
    let mut command = build_run_command(&[], Job::SCRIPT);
    let job = Job::start(command.env("CURL_CA_BUNDLE", write_origin_ca(directory.path()))).await;
    assert_eq!(job.fetch_url(&origin.url("/")).await.text(), "ok");

    let (status, stderr) = job.wait_for_exit().await;
    assert!(status.success() && stderr.contains(&origin.url("")), "{stderr}");
    assert!(stderr.contains("paceline: 1 request, 1 queued for "), "{stderr}");
    assert!(stderr.ends_with("1 throttled upstream, 1 retried\n"), "{stderr}");
}

#[tokio::test]
async fn streams_and_arguments_are_passed_to_the_command() {
    let mut command = build_paceline_command();
    command.args(["run", "sh", "-c", r#"cat; printf %s "$0"; echo mine >&2; exit 42"#, "--help"]);
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"\xff\0").await.unwrap();
    let output = with_timeout(child.wait_with_output()).await.unwrap();
    assert_eq!((output.status.code(), &*output.stdout), (Some(42), &b"\xff\0--help"[..]));
    assert!(output.stderr.starts_with(b"mine\npaceline: warning: no request was seen"));
}

#[tokio::test]
async fn a_command_that_cannot_start_gets_the_shells_status() {
    let start = |program| {
        let mut command = build_paceline_command();
        command.args(["run", "--", program]);
        command
    };
    assert!(read_error_line(&mut start("no-such-program"), 127).await.contains("no-such-program"));
    assert!(
        read_error_line(build_paceline_command().args(["run", "--"]), 125)
            .await
            .contains("name a command")
    );
    assert!(read_error_line(&mut start("./Cargo.toml"), 126).await.contains("Cargo.toml"));
    assert!(read_error_line(&mut start("make test"), 127).await.contains("sh -c"));
    assert!(
        read_error_line(&mut build_run_command(&["--config", "absent"], "true"), 125)
            .await
            .contains("absent")
    );
}

#[tokio::test]
async fn death_by_a_signal_is_passed_on_and_leaves_no_file() {
    let directory = tempfile::tempdir().unwrap();
    for (name, number) in [("INT", 2), ("KILL", 9), ("SEGV", 11), ("PIPE", 13), ("TERM", 15)] {
        let script = format!(r#"test -s "$SSL_CERT_FILE" && ulimit -c 0 && kill -{name} $$"#);
        let output =
            with_timeout(build_run_command(&[], &script).env("TMPDIR", directory.path()).output())
                .await
                .unwrap();
        assert_eq!(output.status.signal(), Some(number));
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    }
}

#[tokio::test]
async fn each_signal_reaches_the_command_once_whether_sent_to_paceline_or_to_the_group() {
    let script = "for s in USR1 USR2 HUP TERM; do trap \"echo $s\" $s; done
                  echo; for i in $(seq 99); do read -r line; [ \"$line\" ] && exit 7; done";
    let mut job = Job::start(build_run_command(&[], script).process_group(0)).await;
    // A relayed signal shows that `run` has finished starting.
    send_signal(&job.child, "USR2").await;
    assert_eq!(job.read_line().await, "USR2");
    for name in ["TERM", "USR1", "HUP"] {
        let to_group = format!("kill -s {name} -- -{}", job.child.id().unwrap());
        read_stdout(Command::new("sh").args(["-c", &to_group])).await;
        assert_eq!(job.read_line().await, name);
        // A second copy would come ahead of this.
        send_signal(&job.child, "USR2").await;
        assert_eq!(job.read_line().await, "USR2");
        send_signal(&job.child, name).await;
        assert_eq!(job.read_line().await, name);
    }
    job.child.stdin.as_mut().unwrap().write_all(b"stop\n").await.unwrap();
    assert_eq!(job.wait_for_exit().await.0.code(), Some(7));
}

#[tokio::test]
async fn the_command_inherits_ignored_signals_and_the_file_limit() {
    let script =
        r#"trap '' HUP; ulimit -Sn 100; exec "$0" run -- sh -c 'kill -HUP $$; ulimit -Sn'"#;
    assert_eq!(
        read_stdout(Command::new("/bin/sh").env_clear().args(["-c", script, BINARY])).await,
        "100\n"
    );
}

#[tokio::test]
async fn user_settings_are_preserved() {
    let home = tempfile::tempdir().unwrap();
    let user_cas = ["variable", "wget", "git", "node"].map(|name| {
        let pem = CertificateAuthority::generate_ephemeral().unwrap().to_pem();
        fs::write(home.path().join(name), &pem).unwrap();
        pem
    });
    fs::write(home.path().join(".wgetrc"), "tries = 7\nca-certificate = ~/wget").unwrap();
    fs::write(home.path().join(".gitconfig"), "[http]\n\tsslCAInfo = \"~/git\"\n").unwrap();
    let mut command = build_run_command(&[], Job::SCRIPT);
    command.current_dir(&home).env("HOME", home.path()).envs([
        ("REQUESTS_CA_BUNDLE", "variable"),
        ("NODE_EXTRA_CA_CERTS", "node"),
        ("AWS_CA_BUNDLE", "absent"),
        ("GIT_CONFIG_COUNT", "1"),
        ("GIT_CONFIG_KEY_0", "user.name"),
        ("JAVA_TOOL_OPTIONS", "-Xmx1g"),
        ("NO_PROXY", "a.test"),
        ("NPM_CONFIG_PROXY", "http://old.test"),
        ("PIP_TIMEOUT", "5"),
        ("PACELINE_MAX_WAIT", "10m"),
    ]);
    let job = Job::start(&mut command).await;

    let get_value = |name: &str| job.variables[name].as_str();
    let read_file = |name| fs::read_to_string(get_value(name)).unwrap();
    let wgetrc = read_file("WGETRC");
    let wget_path = wgetrc.strip_prefix("tries = 7\nca_certificate=").unwrap().trim_end();
    let bundles = [
        read_file("REQUESTS_CA_BUNDLE"),
        fs::read_to_string(wget_path).unwrap(),
        read_file("GIT_SSL_CAINFO"),
        read_file("NODE_EXTRA_CA_CERTS"),
    ];
    for (index, bundle) in bundles.iter().enumerate() {
        let included = user_cas.each_ref().map(|pem| bundle.contains(pem));
        assert_eq!(included, std::array::from_fn(|ca_index| ca_index == index));
    }
    assert!(get_value("JAVA_TOOL_OPTIONS").starts_with("-Xmx1g -D"));
    assert!(get_value("JAVA_TOOL_OPTIONS").contains("nonProxyHosts=a.test|*.a.test "));
    for (name, expected) in [
        ("GIT_CONFIG_COUNT", "3"),
        ("GIT_CONFIG_KEY_2", "lfs.activitytimeout"),
        ("GIT_CONFIG_VALUE_2", "660"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "660"),
        ("HF_HUB_ETAG_TIMEOUT", "660"),
        ("GIT_CONFIG_KEY_0", "user.name"),
        ("GIT_CONFIG_VALUE_1", get_value("https_proxy")),
        ("NPM_CONFIG_PROXY", get_value("https_proxy")),
        ("no_proxy", "a.test"),
        ("PIP_TIMEOUT", "5"),
        ("CARGO_HTTP_TIMEOUT", "660"),
    ] {
        assert_eq!(get_value(name), expected, "{name}");
    }
    let files = fs::read_dir(Path::new(get_value("WGETRC")).parent().unwrap()).unwrap();
    let mut contents = files.map(|file| fs::read(file.unwrap().path()).unwrap());
    assert!(contents.all(|bytes| !String::from_utf8_lossy(&bytes).contains("PRIVATE KEY")));
}

#[tokio::test]
async fn the_proxy_requires_its_secret_and_mounts_are_served_without_it() {
    let origin = Origin::start_scripted(Protocol::Plain, []).await;
    let mount = format!("api={}", origin.url(""));
    let job = Job::start(&mut build_run_command(&["--mount", &mount], Job::SCRIPT)).await;
    let connect = format!("CONNECT {} HTTP/1.1\r\n\r\n", origin.addr);
    assert!(
        job.connect_to("HTTPS_PROXY")
            .await
            .0
            .send_and_read_head(connect)
            .await
            .starts_with("HTTP/1.1 407")
    );

    let (raw, url) = job.connect_to("PACELINE_URL").await;
    assert_eq!(Client::handshake(raw).await.get(&format!("{url}/api/x")).await.text(), "ok");
}

#[tokio::test]
async fn a_run_inside_a_run_goes_through_both() {
    let directory = tempfile::tempdir().unwrap();
    let origin = Origin::start_scripted(Protocol::Tls, []).await;
    let mut command = build_paceline_command();
    command.args(["run", "--upstream-ca"]).arg(write_origin_ca(directory.path()));
    let job = Job::start(command.args(["--", BINARY, "run", "--", "sh", "-c", Job::SCRIPT])).await;
    assert_eq!(job.fetch_url(&origin.url("/")).await.text(), "ok");
    assert_eq!(job.variables["JAVA_TOOL_OPTIONS"].matches("https.proxyPort").count(), 1);
    assert_eq!(job.wait_for_exit().await.1.matches("paceline: 1 request").count(), 2);
}

#[tokio::test]
async fn a_command_with_an_unsupported_proxy_keeps_it() {
    let job =
        Job::start(build_run_command(&[], Job::SCRIPT).env("https_proxy", "socks5h://a.test"))
            .await;
    assert_eq!(job.variables["https_proxy"], "socks5h://a.test");
    assert!(job.wait_for_exit().await.1.contains("runs unpaced"));
}

#[tokio::test]
async fn a_job_joins_a_shared_server_by_its_token_and_pin() {
    let proxy = ProxyOptions { token: Some("team"), ..ProxyOptions::default() }.start().await;
    let limiter = Limiter::start(Protocol::Tls, 1, Duration::from_secs(1)).await;
    let pin = paceline::tls::CertificateFingerprint::compute(&proxy.ca).to_string();
    let mut command = build_run_command(&["--proxy", &proxy.url(), "--ca-pin", &pin], Job::SCRIPT);
    assert!(read_error_line(&mut command, 125).await.contains("PACELINE_TOKEN"));

    let job = Job::start(command.env("PACELINE_TOKEN", "team")).await;
    assert!(!job.variables["https_proxy"].contains("team"));
    for _ in 0..2 {
        assert_eq!(job.fetch_url(&limiter.url("/")).await.status, 200);
    }
    assert_eq!(limiter.response_counts().throttled, 0);
    assert!(job.wait_for_exit().await.1.contains("paceline: 2 requests, 1 queued"));
}

#[tokio::test]
async fn signal_during_the_start_ends_run_and_leaves_no_file() {
    // The server accepts the connection and never responds, so `run` is still starting.
    let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", server.local_addr().unwrap());
    let directory = tempfile::tempdir().unwrap();
    let mut command = build_run_command(&["--proxy", &url], "exit 3");
    let mut child = command.env("TMPDIR", directory.path()).spawn().unwrap();
    let _connection = with_timeout(server.accept()).await.unwrap();
    send_signal(&child, "TERM").await;
    assert_eq!(with_timeout(child.wait()).await.unwrap().signal(), Some(15));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn uncommon_signals_are_relayed_and_end_run() {
    // SIGSTKFLT, SIGIO, SIGPWR and a real-time signal.
    for number in [16, 29, 30, 40] {
        let mut job = Job::start(&mut build_run_command(&[], Job::SCRIPT)).await;
        let _stdin = job.child.stdin.take();
        send_signal(&job.child, &number.to_string()).await;
        let (status, stderr) = job.wait_for_exit().await;
        // The warning shows that `run` outlived the command.
        assert!(status.signal() == Some(number) && stderr.contains("no request"), "{status}");
    }
}

#[tokio::test]
async fn ca_of_one_tool_is_not_trusted_by_another() {
    let directory = tempfile::tempdir().unwrap();
    let origin = Origin::start_scripted(Protocol::Tls, []).await;
    let mut command = build_run_command(&[], Job::SCRIPT);
    let job = Job::start(command.env("AWS_CA_BUNDLE", write_origin_ca(directory.path()))).await;
    let url = origin.url("/");
    assert_eq!(job.fetch_as_tool("AWS_CA_BUNDLE", &url).await.unwrap().text(), "ok");
    for variable in ["CURL_CA_BUNDLE", "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"] {
        assert!(job.fetch_as_tool(variable, &url).await.is_none(), "{variable}");
    }
    assert_eq!(origin.recorded_requests().len(), 1);
    assert!(job.wait_for_exit().await.1.contains("paceline: 1 request"));
}

#[tokio::test]
async fn summary_names_the_flag_that_would_absorb_a_returned_throttle() {
    let hint = "1 throttled response from 127.0.0.1";
    for (flags, expected_status) in [(&[][..], 429), (&["--retry-posts", "127.0.0.1"], 200)] {
        let origin = Origin::start_scripted(
            Protocol::Plain,
            [build_response(429, &[("retry-after", "1")], "")],
        )
        .await;
        let job = Job::start(&mut build_run_command(flags, Job::SCRIPT)).await;
        let (mut raw, _) = job.connect_to("PACELINE_URL").await;
        let head = raw
            .send_and_read_head(origin.format_head("POST", "/orders", "Content-Length: 0\r\n"))
            .await;
        assert!(head.starts_with(&format!("HTTP/1.1 {expected_status}")), "{head}");
        let (_, stderr) = job.wait_for_exit().await;
        let has_hint = stderr.contains(hint) && stderr.contains("--retry-posts 127.0.0.1");
        assert_eq!(has_hint, expected_status == 429, "{stderr}");
    }
}

#[tokio::test]
async fn settings_that_a_shared_server_overrides_are_named() {
    let proxy =
        ProxyOptions { args: &["--max-wait", "3h"], ..ProxyOptions::default() }.start().await;
    let flags = ["--proxy", &proxy.url(), "--rate", "a.test=1/s", "--store", "memory"];
    let job = Job::start(&mut build_run_command(&flags, Job::SCRIPT)).await;
    assert_eq!(job.variables["PIP_TIMEOUT"], "10860");
    assert!(job.wait_for_exit().await.1.contains("ignoring --rate, --store"));
}

#[tokio::test]
async fn only_debug_lines_and_json_lines_show_fields() {
    let directory = tempfile::tempdir().unwrap();
    let origin = Origin::start_scripted(Protocol::Tls, []).await;
    let mut logs = Vec::new();
    for format in ["text", "json"] {
        let mut command = build_run_command(&["--log-format", format], Job::SCRIPT);
        command.env("RUST_LOG", "debug").env("CURL_CA_BUNDLE", write_origin_ca(directory.path()));
        let job = Job::start(&mut command).await;
        job.fetch_url(&origin.url("/")).await;
        logs.push(job.wait_for_exit().await.1);
    }
    assert!(
        logs[0].contains("paceline: debug: loaded root certificates usable_count="),
        "{logs:?}"
    );
    assert!(logs[0].contains("paceline: 1 request\n"), "{logs:?}");
    assert!(logs[1].contains(r#""requests":1,"#), "{logs:?}");
}

#[tokio::test]
async fn job_is_named_by_its_flags_or_the_ci_system_or_the_command() {
    let ci_variables = [("GITHUB_ACTIONS", "true"), ("GITHUB_JOB", "test")];
    for (flags, variables, prefix, suffix) in [
        (&["--name", "v1.2", "--priority", "LOW"][..], &ci_variables[..], "v1-2.", "+low"),
        (&[], &ci_variables, "test.", ""),
        (&[], &[], "sh.", ""),
    ] {
        let mut command = build_run_command(flags, Job::SCRIPT);
        let job = Job::start(command.envs(variables.iter().copied())).await;
        let url: ProxyUrl = job.variables["https_proxy"].parse().unwrap();
        let (name, _) = url.get_credentials().unwrap();
        let job_id = name.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix));
        assert_eq!(job_id.map(str::len), Some(8), "{name}");
    }
}

#[tokio::test]
async fn status_inside_a_run_shows_its_proxy() {
    let script = format!("{BINARY} status --json");
    let status = read_stdout(&mut build_run_command(&["--max-wait", "7s"], &script)).await;
    assert!(status.contains(r#""max_wait_s":7,"#), "{status}");
}
