//! The image, the Compose file, and clients that really are on another machine.

use std::time::Duration;

use tokio::process::Command;

use crate::manual::find_example;
use crate::support::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[tokio::test]
#[ignore = "needs Docker, redis-server and curl"]
async fn a_remote_client_reaches_only_what_it_is_allowed_to() {
    let docker_network = DockerNetwork::start().await;
    let api = Origin::start_recording_at(&docker_network.gateway, Protocol::Tls, |_| {
        build_ok_response("reached")
    })
    .await;
    let serve = async |host, config: &str| {
        let script = r#"echo "$CONFIG" > /tmp/c.toml; exec paceline serve --config /tmp/c.toml"#;
        let config = format!(
            "listen = '0.0.0.0:8429'\nstate_dir = '/tmp'\nupstream_ca = '/origin-ca.pem'\n{config}"
        );
        docker_network.run(host, &[("CONFIG", &config)], &["sh", "-c", script]).await
    };
    let private = format!("allow_private = '{}'", docker_network.gateway);
    let _closed = serve("closed", "token = 't'").await;
    let _open = serve("open", &format!("token = 't'\n{private}")).await;
    let _allowed =
        serve("near", &format!("allow_networks = '{}/16'\n{private}", docker_network.gateway))
            .await;
    let _denied = serve("far", &format!("allow_networks = '192.0.2.0/24'\n{private}")).await;
    let job = docker_network.run("job", &[], &["sleep", "600"]).await;
    for host in ["closed", "open", "near", "far"] {
        let health = format!("curl -s http://{host}:8429/healthz");
        wait_until("the proxy listens", async || {
            job.try_run_script(&health).await.status.success()
        })
        .await;
    }
    let fetch_through_proxy = async |proxy: &str, target: &str| {
        let statuses = "-o /dev/null -w '%{http_connect} %{http_code}'";
        job.run_script(&format!("curl -sk {statuses} -x {proxy}:8429 {target} || true")).await
    };

    for (proxy, status) in [("open", "407"), ("j:t@closed", "403"), ("far", "403")] {
        assert!(fetch_through_proxy(proxy, &api.url("/")).await.contains(status), "{proxy}");
    }
    // Each of these is a listener on the test network: the proxy's, or another container's.
    for host in ["127.0.0.1", "localhost", "0.0.0.0", "[::ffff:127.0.0.1]", "closed"] {
        for form in ["", "--proxytunnel"] {
            let response =
                fetch_through_proxy("j:t@open", &format!("{form} http://{host}:8429/healthz"))
                    .await;
            assert!(response.contains("403"), "{form} {host}: {response}");
        }
    }
    assert_eq!(api.connection_count(), 0);

    for proxy in ["j:t@open", "near"] {
        assert_eq!(fetch_through_proxy(proxy, &api.url("/")).await, "200 200");
    }
    let page =
        job.run_script("curl -s -o /dev/null -w '%{http_code}' http://far:8429/status.json").await;
    assert_eq!(page, "403");
}

#[tokio::test]
#[ignore = "needs Docker, docker-compose, nginx, redis-server and Debian's gcc; builds paceline"]
async fn compose_builds_the_image_and_runs_a_job_beside_it() {
    let docker_network = DockerNetwork::start().await;
    let tools = format!("{}:tools", docker_network.name);
    let images = [
        ("BUILD_IMAGE", build_image(&docker_network).await),
        // Like the real one, it has a C library and no shell.
        (
            "RUNTIME_IMAGE",
            docker_network.create_image("runtime", &["any-rust-program=cargo", "true"]).await,
        ),
        ("API_IMAGE", docker_network.create_image("api", &["nginx"]).await),
        (
            "VALKEY_IMAGE",
            docker_network.create_image("valkey", &["valkey-server=redis-server"]).await,
        ),
        ("JOB_IMAGE", tools),
    ];
    let project = format!("{}-app", docker_network.name);
    let compose = |args: &[&str]| {
        let mut command = Command::new("docker-compose");
        command.current_dir(ROOT).args(["-p", &project]).args(args).envs(images.clone());
        // The classic builder is on every engine, and an unoptimised build is much quicker.
        command.envs([
            ("COMPOSE_DOCKER_CLI_BUILD", "0"),
            ("DOCKER_BUILDKIT", "0"),
            ("PROFILE", "dev"),
        ]);
        command
    };

    let log = run_checked(&mut compose(&["up", "--exit-code-from", "job"])).await;
    assert_eq!(log.matches("200 http://api/items").count(), 20, "{log}");
    let id = async |service| run_checked(&mut compose(&["ps", "-q", service])).await;
    let inspect = async |service, template| {
        run_docker(&["inspect", "-f", template, &id(service).await]).await
    };
    assert_eq!(inspect("paceline", "{{.Config.User}} {{.State.ExitCode}}").await, "65532:65532 0");
    assert_eq!(inspect("job", "{{range .Mounts}}{{.Destination}} {{end}}").await, "/job.sh");
    let ca = run_checked(&mut compose(&["run", "--rm", "-T", "paceline", "ca"])).await;

    // Again in a new container, with the store, and with an API that uses HTTPS.
    let api =
        Limiter::start_at(&docker_network.gateway, Protocol::H2, 10, Duration::from_secs(2)).await;
    let directory = tempfile::tempdir().unwrap();
    let extra = directory.path().join("extra.yml");
    let overrides = serde_json::json!({
        "services": { "paceline": {
            "command": ["serve", "--upstream-ca", "/origin-ca.pem"],
            "volumes": [format!("{}:/origin-ca.pem:ro", write_origin_ca(directory.path()).display())],
        }},
        "networks": { "default": { "external": true, "name": docker_network.name } },
    });
    std::fs::write(&extra, overrides.to_string()).unwrap();
    run_checked(&mut compose(&["down"])).await;
    let files = ["-f", "docker-compose.yml", "-f", extra.to_str().unwrap()];
    let mut up = compose(&[&files[..], &["--profile", "store", "up", "-d"]].concat());
    run_checked(up.env("API_URL", api.url("/")).env("PACELINE_STORE", "redis://valkey")).await;

    assert_eq!(run_docker(&["wait", &id("job").await]).await, "0");
    assert_eq!(api.response_counts(), ResponseCounts { served: 20, throttled: 0 });
    let sidecar = id("paceline").await;
    wait_until("the proxy is connected to the store", async || {
        let status = run_docker(&["exec", &sidecar, "paceline", "status", "--json"]).await;
        serde_json::from_str::<serde_json::Value>(&status).unwrap()["store"]["connected"] == true
    })
    .await;
    assert_eq!(run_docker(&["exec", &sidecar, "paceline", "ca"]).await, ca);

    // As a team's proxy, it requires a token.
    let image = inspect("paceline", "{{.Image}}").await;
    let tokenless_output =
        run_to_completion(Command::new("docker").args(["run", "--rm", "--network=none", &image]))
            .await;
    assert!(
        !tokenless_output.status.success()
            && String::from_utf8_lossy(&tokenless_output.stderr).contains("TOKEN")
    );

    // The manual's commands, with the substitute base images, this test's names and a free port.
    let (network, team) = (&docker_network.name, format!("{}-team", docker_network.name));
    let build_arguments =
        "--build-arg BUILD_IMAGE --build-arg RUNTIME_IMAGE --build-arg PROFILE=dev";
    let script = (["docker build", "docker run", "docker exec"].map(find_example).join("\n"))
        .replace("-t paceline", &format!("-t {team} {build_arguments}"))
        .replace("--name paceline", &format!("--name {team} --network {network}"))
        .replace("-p 8429:", "-p 127.0.0.1::")
        .replace("-v paceline", &format!("-v {team}"))
        .replace(" paceline\n", &format!(" {team}\n"))
        .replace("exec paceline", &format!("exec {team}"));
    let mut shell = Command::new("sh");
    shell.args(["-ec", &script]).current_dir(ROOT).envs(images.clone()).env("DOCKER_BUILDKIT", "0");
    let output = run_checked(&mut shell).await;
    assert!(output.lines().last().unwrap().starts_with("sha256:"), "{output}");
    let health = ["inspect", "-f", "{{.State.Health.Status}}", &team];
    wait_until("the container is healthy", async || run_docker(&health).await == "healthy").await;
}

/// A substitute for `rust`: this machine's toolchain and C compiler, and the crates it has fetched.
async fn build_image(docker_network: &DockerNetwork) -> String {
    let (home, directory) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let list = r#"
        mkdir "$0/registry"
        cp -R "${CARGO_HOME:-$HOME/.cargo}"/registry/{cache,index} "$0/registry"
        rust=$(rustc --print sysroot)
        printf '+%s\n' "$0" "$rust"/{bin/{cargo,rustc},lib/*.so*} "$(dirname "$(rustc --print target-libdir)")" \
            /usr/{include,lib/gcc,bin/{cc,ar,as,ld}} \
            $(dpkg-query --listfiles libc6 libc6-dev | grep -v gconv | grep -E '\.(a|o|so[.0-9]*)$')"#;
    let list = run_checked(Command::new("bash").args(["-ec", list]).arg(home.path())).await;
    let items = Vec::from_iter(list.lines().chain(["sh", "mkdir", "rm"]));
    let files = docker_network.create_image("toolchain", &items).await;

    let rust = run_checked(Command::new("rustc").args(["--print", "sysroot"])).await;
    let home = home.path().display();
    let env = format!("PATH={rust}/bin:$PATH CARGO_HOME={home} CARGO_NET_OFFLINE=true");
    std::fs::write(directory.path().join("Dockerfile"), format!("FROM {files}\nENV {env}"))
        .unwrap();
    let image = format!("{}:build", docker_network.name);
    run_docker(&["build", "-t", &image, directory.path().to_str().unwrap()]).await;
    image
}
