//! Starting a server, and the small commands.

use std::fs;
use std::process::Output;

use tokio::process::Command;

use crate::support::{
    Origin, Protocol, Proxy, ProxyOptions, RawConnection, build_paceline_command, build_response,
    send_signal, with_timeout,
};

/// Returns the stdout of a command that must succeed.
pub async fn read_stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = with_timeout(command.output()).await.unwrap();
    assert!(status.success(), "{status}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

/// Returns the one line with which a command must fail.
pub async fn read_error_line(command: &mut Command, code: i32) -> String {
    let Output { status, stdout, stderr } = with_timeout(command.output()).await.unwrap();
    let line = String::from_utf8(stderr).unwrap();
    assert_eq!((status.code(), line.lines().count(), stdout.len()), (Some(code), 1, 0), "{line}");
    line
}

#[tokio::test]
async fn serve_prints_how_to_connect() {
    let proxy = Proxy::start().await;
    let pin = read_stdout(
        build_paceline_command().args(["ca", "--pin", "--state-dir"]).arg(proxy.path("state")),
    )
    .await;
    proxy.wait_for_log(&pin).await;
    proxy.wait_for_log(&format!(r#"eval "$(paceline env --proxy {})""#, proxy.url())).await;
}

#[tokio::test]
async fn a_server_that_cannot_start_gives_a_one_line_error() {
    let directory = tempfile::tempdir().unwrap();
    let serve = |listen: &str, extra_args: &[&str]| {
        let mut command = build_paceline_command();
        command
            .current_dir(&directory)
            .args(["serve", "--state-dir", ".", "--listen", listen])
            .args(extra_args);
        command
    };
    let bound_address = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (bound_address, free) = (&*bound_address.local_addr().unwrap().to_string(), "127.0.0.1:0");
    for (listen, extra_args, cause) in [
        (bound_address, &[][..], "the port is in use"),
        ("0.0.0.0:0", &[], "set a token"),
        (free, &["--config", "absent.toml"], "absent.toml"),
        (free, &["--upstream-ca", "absent.pem"], "absent.pem"),
    ] {
        let line = read_error_line(&mut serve(listen, extra_args), 1).await;
        assert!(line.contains(cause), "{line}");
    }
    let line =
        read_error_line(serve(free, &[]).env("ALL_PROXY", "socks5://a:5ecret@b.test"), 1).await;
    assert!(line.contains("ALL_PROXY") && !line.contains("5ecret"), "{line}");

    fs::write(directory.path().join("ca.key"), "invalid").unwrap();
    assert!(read_error_line(&mut serve(free, &[]), 1).await.contains("paceline ca --replace"));
    assert_eq!(fs::read(directory.path().join("ca.key")).unwrap(), b"invalid");
}

#[tokio::test]
async fn an_invalid_value_is_reported_with_its_flag_or_variable_and_no_secret() {
    for (flags, (variable, value), expected) in [
        (&[][..], ("PACELINE_MAX_WAIT", "90"), "cannot use PACELINE_MAX_WAIT: expected a duration"),
        (&["--max-wait=90"], ("PACELINE_MAX_WAIT", "1s"), "cannot use --max-wait: expected"),
        (&[], ("PACELINE_MOUNT", "a=https://b:5ecret@c.test"), "cannot use PACELINE_MOUNT"),
    ] {
        let mut command = build_paceline_command();
        command.arg("run").args(flags).args(["--", "true"]).env(variable, value);
        let line = read_error_line(&mut command, 2).await;
        assert!(line.contains(expected) && !line.contains("5ecret"), "{line}");
    }
}

#[tokio::test]
async fn the_ca_changes_only_on_request() {
    let directory = tempfile::tempdir().unwrap();
    let ca = async |flags: &[&str]| {
        read_stdout(
            build_paceline_command()
                .arg("ca")
                .args(flags)
                .env("PACELINE_STATE_DIR", directory.path()),
        )
        .await
    };
    let first = ca(&[]).await;
    assert!(first.starts_with("-----BEGIN CERTIFICATE") && !first.contains("KEY-"));
    assert_eq!(ca(&[]).await, first);
    let second = ca(&["--replace"]).await;
    assert!(second != first && second == ca(&[]).await);
}

#[tokio::test]
async fn reset_reports_a_missing_state_directory_and_does_not_create_it() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("misspelt");
    let output =
        read_stdout(build_paceline_command().args(["reset", "--state-dir"]).arg(&path)).await;
    assert_eq!(output, format!("nothing to reset: {} does not exist\n", path.display()));
    assert!(!path.exists());
}

#[tokio::test]
async fn flags_override_variables_which_override_the_file() {
    let origin = Origin::start_scripted(Protocol::Plain, []).await;
    let mount = |name: &str, from: &str| format!("{name}={}", origin.url(from));
    let config = format!("mounts.a = '{}'", origin.url("/file"));
    let (variable, flag) = (mount("a", "/variable"), mount("a", "/flag"));
    for (env, args) in [("", &[][..]), (&variable, &[]), (&variable, &["--mount", &flag])] {
        let env = &[("PACELINE_MOUNT", env), ("PACELINE_MAX_WAIT", "\r"), ("PACELINE_TOKEN", "")];
        let proxy =
            ProxyOptions { config: &config, env, args, ..ProxyOptions::default() }.start().await;
        assert_eq!(proxy.fetch_direct("GET", "/a/x", &[]).await.status, 200);
    }
    let targets: Vec<_> =
        origin.recorded_requests().iter().map(|recorded| recorded.target().to_owned()).collect();
    assert_eq!(targets, ["/file/x", "/variable/x", "/flag/x"]);
}

#[tokio::test]
async fn a_parent_proxy_with_the_listeners_address_is_ignored() {
    let (proxy, origin) = (Proxy::start().await, Origin::start_scripted(Protocol::Tls, []).await);
    let config = format!("parent_proxy = 'http://localhost:{}'", proxy.addr.port());
    fs::write(proxy.path("paceline.toml"), config).unwrap();
    proxy.send_signal("HUP").await;
    proxy.wait_for_log("reloaded").await;
    assert_eq!(proxy.get(&origin.url("/")).await.text(), "ok");
}

#[tokio::test]
async fn json_logs_are_json_from_the_first_line() {
    let mut proxy =
        ProxyOptions { args: &["--log-format", "json"], ..ProxyOptions::default() }.start().await;
    proxy.send_signal("INT").await;
    assert!(proxy.wait_for_exit().await.success());
    let parse = |line| serde_json::from_str(line).unwrap();
    let lines: Vec<serde_json::Value> = proxy.read_log().lines().map(parse).collect();
    assert_eq!((lines[0]["url"].as_str(), lines.len()), (Some(&*proxy.url()), 2));
}

#[tokio::test]
async fn check_names_the_file_line_and_key() {
    assert!(
        read_stdout(build_paceline_command().args(["check", "config/example.toml"]))
            .await
            .contains("3 rules")
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, location) in [
        ("[[rule]]\nhost = 'a'\nrte = '1/s'", "line 3, key `rule.rte`"),
        ("upstream_ca = 'absent.pem'", "key `upstream_ca`"),
        ("store = 'http://a'", "key `store`"),
        ("token = '${TOKEN}'", "line 1, key `token`"),
        ("[[rule]]\nhost = 'a'\nmethod = 'PSOT'\nrate = '1/s'", "rule 1 (a): `method` has PSOT"),
    ] {
        fs::write(&file, text).unwrap();
        let line = read_error_line(build_paceline_command().arg("check").arg(file.path()), 1).await;
        assert!(line.contains(&format!("{}, {location}", file.path().display())), "{line}");
    }
}

#[tokio::test]
async fn completions_include_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(
            read_stdout(build_paceline_command().args(["completions", shell]))
                .await
                .contains("max-wait")
        );
    }
}

#[tokio::test]
async fn env_survives_a_shell_and_can_be_evaluated_twice() {
    let token = "p@ss 'w/rd$";
    let proxy = ProxyOptions { token: Some(token), ..ProxyOptions::default() }.start().await;
    let directory = proxy.path("it's $(false) `here`");
    let script = r#"
        eval "$("$0" env --dir "$1")"; first=$(env)
        eval "$("$0" env --dir "$1")"; test "$first" = "$(env)"
        echo "$https_proxy"; cat "$SSL_CERT_FILE""#;
    let mut shell = Command::new("/bin/sh");
    shell.env_clear().envs([("PACELINE_TOKEN", token), ("PACELINE_PROXY", &proxy.url())]);
    let printed =
        read_stdout(shell.args(["-ec", script, env!("CARGO_BIN_EXE_paceline")]).arg(directory))
            .await;
    let after_name = printed.strip_prefix("http://shell.").unwrap().split_once(':').unwrap().1;
    assert!(after_name.starts_with(&format!("p%40ss%20%27w%2Frd%24@{}\n", proxy.addr)));
    assert!(printed.contains(&fs::read_to_string(proxy.path("state/ca.pem")).unwrap()));
}

#[tokio::test]
async fn env_fails_unless_the_server_is_authenticated() {
    let proxy = ProxyOptions { token: Some("right"), ..ProxyOptions::default() }.start().await;
    let (url, pin) = (&*proxy.url(), &*format!("sha256:{:064}", 0));
    for (args, token, cause) in [
        (&[url][..], "", "set PACELINE_TOKEN"),
        (&[url], "wrong", "rejected the token"),
        (&[url, "--ca-pin", pin], "right", "does not match --ca-pin"),
        (&["http://quota.test:8429"], "right", "give --ca-pin"),
    ] {
        let mut env = build_paceline_command();
        let line = read_error_line(
            env.args(["env", "--proxy"]).args(args).env("PACELINE_TOKEN", token),
            1,
        )
        .await;
        assert!(line.contains(cause), "{line}");
    }
}

#[tokio::test]
async fn env_raises_timeouts_above_the_servers_longest_wait() {
    let proxy = Proxy::with_config("[[rule]]\nhost = 'a.test'\nmax_wait = '3h'").await;
    let mut env = build_paceline_command();
    env.args(["env", "--proxy", &proxy.url(), "--dir"]).arg(proxy.path("ca-files"));
    assert!(read_stdout(&mut env).await.contains("export PIP_TIMEOUT='10860'"));
}

#[tokio::test]
async fn env_shares_no_ca_between_tools_and_warns_of_a_restricted_one() {
    let proxy = Proxy::start().await;
    let ca_path = proxy.path("origin-ca.pem");
    let mut env = build_paceline_command();
    env.args(["env", "--format", "env-file", "--proxy", &proxy.url(), "--dir"]);
    env.arg(proxy.path("ca-files")).env("AWS_CA_BUNDLE", &ca_path);
    let output = with_timeout(env.output()).await.unwrap();

    let ca = fs::read_to_string(ca_path).unwrap();
    let has_ca = |path| fs::read_to_string(path).is_ok_and(|bundle| bundle.contains(&ca));
    let variables =
        str::from_utf8(&output.stdout).unwrap().lines().filter_map(|line| line.split_once('='));
    let names = variables.filter_map(|(name, value)| has_ca(value).then_some(name));
    assert_eq!(Vec::from_iter(names), ["AWS_CA_BUNDLE"]);
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("read AWS_CA_BUNDLE trusted no public")
    );
}

#[tokio::test]
async fn reload_warns_of_restart_keys_and_ineffective_rules() {
    let proxy = Proxy::start().await;
    proxy.reload("limits.certificates = 7\n[[rule]]\nhost = 'a.test'").await;
    proxy.wait_for_log("a new `limits.certificates` takes effect only after a restart").await;
    proxy.wait_for_log("rule 1 (a.test): no setting is given").await;
}

#[cfg(unix)]
#[tokio::test]
async fn blocked_stderr_blocks_neither_requests_nor_the_exit() {
    use std::io::Write;
    use std::os::fd::OwnedFd;
    use std::process::Stdio;

    use tokio::io::{AsyncBufReadExt, BufReader};

    let (mut stderr, _unread_end) = std::os::unix::net::UnixStream::pair().unwrap();
    stderr.set_nonblocking(true).unwrap();
    while stderr.write(&[b'x'; 4096]).is_ok() {}
    stderr.set_nonblocking(false).unwrap();

    let directory = tempfile::tempdir().unwrap();
    let mut serve = build_paceline_command();
    serve.args(["serve", "--listen", "127.0.0.1:0", "--state-dir"]).arg(directory.path());
    let mut child = serve.stdout(Stdio::piped()).stderr(OwnedFd::from(stderr)).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let announcement = with_timeout(lines.next_line()).await.unwrap().unwrap();
    let address = announcement.rsplit('/').next().unwrap().parse().unwrap();

    // A delay of over a second is logged.
    let origin =
        Origin::start_scripted(Protocol::Plain, [build_response(429, &[("retry-after", "2")], "")])
            .await;
    let head = RawConnection::connect(address)
        .await
        .send_and_read_head(origin.format_head("GET", "/", ""))
        .await;
    assert!(head.starts_with("HTTP/1.1 200"), "{head}");
    send_signal(&child, "TERM").await;
    assert!(with_timeout(child.wait()).await.unwrap().success());
}
