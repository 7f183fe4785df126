//! A temporary home directory and loopback addresses, in which one example runs.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::Path;
use std::process::ExitStatus;

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::mock_api::start_mock_api;
use crate::support::*;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// The processes that it has started are killed on drop.
pub struct Sandbox {
    home: TempDir,
    mock_api: Origin,
    server_socket: TcpSocket,
    store_socket: TcpSocket,
    process_group: Option<Pid>,
}

impl Sandbox {
    /// Creates a sandbox whose file `example` holds `example_text`, with its placeholders replaced.
    pub async fn create(example_text: &str) -> Self {
        let sandbox = Self {
            home: tempfile::tempdir().unwrap(),
            mock_api: start_mock_api().await,
            server_socket: reserve_listen_port(),
            store_socket: reserve_listen_port(),
            process_group: None,
        };
        let text = sandbox.replace_placeholders(example_text);
        fs::write(sandbox.home.path().join("example"), text + "\n").unwrap();
        sandbox
    }

    /// Runs `script` with the functions of `helpers.sh`. Its background processes keep running.
    /// Each program that an example names, such as `./crawl.py`, runs `job_script`.
    pub async fn run_script(&mut self, script: &str, job_script: &str) -> ExitStatus {
        let home = self.home.path();
        let binary_directory = Path::new(env!("CARGO_BIN_EXE_paceline")).parent().unwrap();
        let system_path = std::env::var("PATH").unwrap();
        let path = format!("{}:{}:{system_path}", home.display(), binary_directory.display());
        let origin_ca = write_origin_ca(home);
        let output = File::create(home.join("output")).unwrap();
        let script = format!(". \"$HELPERS\"\ninstall_job_programs\n{script}");
        let mut child = build_isolated_command("sh")
            .args(["-ec", &script])
            .current_dir(home)
            .env_remove("XDG_STATE_HOME")
            .envs([("HOME", home), ("TMPDIR", home), ("SSL_CERT_DIR", home)])
            .envs([("SSL_CERT_FILE", &origin_ca), ("CURL_CA_BUNDLE", &origin_ca)])
            .envs([("PATH", &*path), ("REPOSITORY", REPOSITORY), ("JOB_SCRIPT", job_script)])
            .env("HELPERS", format!("{REPOSITORY}/tests/e2e/manual/helpers.sh"))
            .env("ALL_PROXY", self.mock_api.url(""))
            .env("PACELINE_LISTEN", get_address(&self.server_socket).to_string())
            .env("STORE_PORT", get_address(&self.store_socket).port().to_string())
            .stdout(output.try_clone().unwrap())
            .stderr(output)
            .process_group(0)
            .spawn()
            .unwrap();
        self.process_group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        child.wait().await.unwrap()
    }

    /// Returns the stdout and stderr of all its processes so far.
    pub fn read_output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.home.path().join("output")).unwrap()).into()
    }

    fn replace_placeholders(&self, text: &str) -> String {
        let server_address = get_address(&self.server_socket).to_string();
        let store_address = get_address(&self.store_socket).to_string();
        let replacements = [
            ("127.0.0.1:8429", &*server_address),
            ("0.0.0.0:8429", &server_address),
            ("quota.internal:8429", &server_address),
            ("valkey.internal:6379", &store_address),
            ("valkey.internal", &store_address),
            ("sha256:…", "$(paceline ca --pin)"),
            ("${{ vars.PACELINE_CA_PIN }}", "$(paceline ca --pin)"),
            ("${{ secrets.PACELINE_TOKEN }}", "TOKEN"),
            ("PACELINE_TOKEN=…", "PACELINE_TOKEN=TOKEN"),
        ];
        replacements.iter().fold(text.into(), |text, (from, to)| text.replace(from, to))
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if let Some(process_group) = self.process_group {
            kill_process_group(process_group, Signal::KILL).ok();
        }
    }
}

fn get_address(socket: &TcpSocket) -> SocketAddr {
    socket.local_addr().unwrap()
}
