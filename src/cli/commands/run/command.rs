//! Starts the proxy and the command.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::process::Command;
use tokio::task::{JoinHandle, spawn_blocking};

use super::child::{Child, SignalRelay, exit_with_status};
use super::private_proxy::PrivateProxy;
use crate::cli::admin_client::{AdminClient, NoServerError, ServerInfo};
use crate::cli::client_setup::{
    ProxyEndpoint, ToolTrust, TrustFiles, build_variables, discover_tool_trust,
    warn_about_restricted_tools,
};
use crate::cli::environment::{SHARING_VARIABLE, URL_VARIABLE, read_env_var};
use crate::cli::job_identity::JobOptions;
use crate::cli::logging::{LogStyle, init_logging};
use crate::cli::options::{ProxyOptions, log_config_warnings};
use crate::cli::output::{flush_stderr, report_error};
use crate::cli::parent_proxy::inherit_proxies;
use crate::cli::runtime;
use crate::cli::store_location::parse_store_setting;
use crate::config::Config;
use crate::proxy::OutageTracker;
use crate::store::StoreSetting;
use crate::tls::{AuthoritySet, CertificateAuthority, CertificateFingerprint};

/// The exit status for paceline's own failures, as `env` and `timeout` use it.
const WRAPPER_FAILURE_STATUS: u8 = 125;

const EXAMPLES: &str = "\
Examples:
  paceline run -- ./sync-issues.py
  paceline run --rate api.example.com=5/s --retry-posts api.example.com -- ./import.py
  paceline run --max-wait 5m --tunnel '*.bank.example' -- make release
  paceline run --proxy http://quota.internal:8429 --ca-pin sha256:… -- make release";

/// Run a command behind a private proxy, with nothing to set up
///
/// The proxy listens on a free loopback port and decrypts HTTPS with a temporary CA, which only
/// the command trusts. A proxy in HTTPS_PROXY or HTTP_PROXY carries its upstream traffic.
///
/// Stdin, stdout, signals and the exit status are the command's. paceline's own failures exit with
/// 125, or 126 if the command cannot be run, or 127 if it is not found.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, override_usage = "paceline run [OPTIONS] -- <CMD>...")]
pub struct Args {
    #[command(flatten)]
    options: ProxyOptions,

    /// Leave the pacing to this shared server; its token is read from PACELINE_TOKEN
    #[arg(long, env = "PACELINE_PROXY", value_name = "URL", hide_env_values = true)]
    proxy: Option<String>,

    /// That server's CA pin; a remote server needs it unless its URL is https
    #[arg(long, env = "PACELINE_CA_PIN", value_name = "sha256:HEX")]
    ca_pin: Option<CertificateFingerprint>,

    #[command(flatten)]
    job: JobOptions,

    /// The command and its arguments
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run_command(args: Args) -> ExitCode {
    match runtime::run_on_current_thread(run_child(&args)) {
        Ok(status) => {
            flush_stderr();
            exit_with_status(status)
        }
        Err(error) => {
            report_error(&error);
            error.downcast_ref().map_or(WRAPPER_FAILURE_STATUS, SpawnError::get_exit_status).into()
        }
    }
}

async fn run_child(args: &Args) -> Result<ExitStatus> {
    let mut config = args.options.load_config()?;
    init_logging(config.log_format, LogStyle::Prefixed);
    let (program, arguments) = args
        .command
        .split_first()
        .context("name a command to run, as in `paceline run -- make`")?;
    let mut command = Command::new(program);
    command.args(arguments);
    // From here on, a signal is either relayed or ends the start, and no file is left behind.
    let mut signals = SignalRelay::install()?;

    if let Err(error) = inherit_proxies(&mut config) {
        // The command can use that proxy, and bypassing it could disconnect or expose the command.
        tracing::warn!(%error, "the command runs unpaced: {error:#}");
        return Ok(spawn_child(&mut command, signals)?.wait_for_exit().await?);
    }
    if matches!(parse_store_setting(&config)?, StoreSetting::Redis(_)) {
        if read_env_var(SHARING_VARIABLE).is_some() {
            config.store = None;
        }
        command.env(SHARING_VARIABLE, "1");
    }

    let (proxy, trust_files) = tokio::select! {
        started = start_proxy(args, config, program.as_ref()) => started?,
        status = signals.wait_for_termination() => return Ok(status),
    };
    let ca_directory = (tempfile::Builder::new().prefix("paceline-").tempdir())
        .context("cannot create a directory for the CA files; check TMPDIR")?;
    let endpoint = ProxyEndpoint {
        url: &proxy.ports.authenticated_url,
        unauthenticated_url: proxy.ports.unauthenticated_url.as_ref(),
        is_remote: false,
        longest_wait: proxy.longest_wait,
    };
    command.envs(build_variables(&endpoint, trust_files.write_files(ca_directory.path())?));
    command.envs(proxy.admin_url.as_ref().map(|url| (URL_VARIABLE, url)));

    let child = spawn_child(&mut command, signals)?;
    // After the spawn, since the command may rely on a low limit, as programs that use select() do.
    runtime::raise_file_limit();
    Ok(proxy.serve_until(child.wait_for_exit()).await?)
}

async fn start_proxy(
    args: &Args,
    config: Config,
    program: &Path,
) -> Result<(PrivateProxy, TrustFiles)> {
    // Reading the roots takes longer than any other step, so it overlaps the connection to the
    // store or the server.
    let tools = spawn_blocking(discover_tool_trust);
    let program_name = program.file_stem().unwrap_or_default().to_string_lossy();
    let server = args.proxy.as_deref().map(str::parse).transpose().context("cannot use --proxy")?;
    let client = server.map(|url| AdminClient::new(url, &config));
    let server = client.as_ref().map(|client| &client.url);
    let user_name = args.job.create_user_name(server, &program_name);
    match client {
        Some(client) => start_relay(args, config, &user_name, client, tools).await,
        None => start_pacing(args, config, &user_name, tools).await,
    }
}

async fn start_pacing(
    args: &Args,
    config: Config,
    user_name: &str,
    tools: JoinHandle<Vec<ToolTrust>>,
) -> Result<(PrivateProxy, TrustFiles)> {
    if args.ca_pin.is_some() {
        tracing::warn!("--ca-pin has no effect without --proxy");
    }
    log_config_warnings(&config);
    let state_directory = args.options.state_dir.resolve_path(&config).ok();
    let gate = runtime::start_gate(&config, state_directory).await?;
    let tools = tools.await?;
    let authorities = AuthoritySet::generate_scoped(tools.iter().map(|tool| &tool.roots))?;
    let files = TrustFiles::new(tools, |roots| authorities.list_certificates(roots));
    Ok((PrivateProxy::start_pacing(config, user_name, authorities, gate)?, files))
}

async fn start_relay(
    args: &Args,
    config: Config,
    user_name: &str,
    mut client: AdminClient,
    tools: JoinHandle<Vec<ToolTrust>>,
) -> Result<(PrivateProxy, TrustFiles)> {
    client.url.set_user_name(user_name);
    let max_wait = args.options.get_explicit_max_wait(&config);
    let server = wait_for_server(&client, args.ca_pin.as_ref(), max_wait).await?;
    let settings = args.options.list_pacing_settings(&config).join(", ");
    if !settings.is_empty() {
        tracing::warn!(settings, "with --proxy, the server's settings apply; ignoring {settings}");
    }
    let tools = tools.await?;
    warn_about_restricted_tools(&tools);
    let authorities = AuthoritySet::from(CertificateAuthority::generate_ephemeral()?);
    let files = TrustFiles::new(tools, |roots| {
        // The server may decrypt a connection that the relay passes through.
        let mut certificates = authorities.list_certificates(roots);
        certificates.insert_all(&server.authority);
        certificates
    });
    let proxy =
        PrivateProxy::start_relay(config, user_name, authorities, client.url, server, max_wait)?;
    Ok((proxy, files))
}

async fn wait_for_server(
    client: &AdminClient,
    pin: Option<&CertificateFingerprint>,
    max_wait: Option<Duration>,
) -> Result<ServerInfo> {
    let outages = OutageTracker::new(&client.url, max_wait);
    loop {
        let result = client.fetch_server_info(pin).await;
        match result.as_ref().err().and_then(anyhow::Error::downcast_ref) {
            Some(NoServerError { cause, is_unreachable: true, .. })
                if outages.wait_to_reconnect(cause.clone()).await => {}
            _ => return result,
        }
    }
}

fn spawn_child(command: &mut Command, signals: SignalRelay) -> Result<Child, SpawnError> {
    let program = command.as_std().get_program().to_owned();
    Child::spawn(command, signals).map_err(|cause| SpawnError { program, cause })
}

#[derive(Debug, thiserror::Error)]
#[error("cannot run {program:?}: {}", self.describe_cause())]
struct SpawnError {
    program: OsString,
    cause: io::Error,
}

impl SpawnError {
    fn describe_cause(&self) -> String {
        let has_shell_syntax = self.program.to_string_lossy().contains([' ', '=']);
        match self.cause.kind() {
            ErrorKind::NotFound if has_shell_syntax => {
                "command not found; for shell syntax, use `paceline run -- sh -c '…'`".into()
            }
            ErrorKind::PermissionDenied => {
                "permission denied; check that it is a file, and executable (chmod +x)".into()
            }
            ErrorKind::NotFound => "command not found; check its name, PATH and any #! line".into(),
            _ => self.cause.to_string(),
        }
    }

    /// Returns the status with which a shell would exit.
    fn get_exit_status(&self) -> u8 {
        if self.cause.kind() == ErrorKind::NotFound { 127 } else { 126 }
    }
}
