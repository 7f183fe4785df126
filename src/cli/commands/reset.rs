//! `paceline reset`

use anyhow::{Context, Result, bail};
use http::Uri;

use crate::cli::admin_client::AdminClient;
use crate::cli::logging::{LogStyle, init_logging};
use crate::cli::options::{ConfigFileOption, StateDirOption, UpstreamCaOption};
use crate::cli::output::write_stdout;
use crate::cli::store_location::locate_store;
use crate::store::{Store, StoreLocation, read_system_time};

/// Forget pauses, inferred limits and reported quotas
///
/// Running instances follow within a second. The usage of configured rates is kept.
#[derive(clap::Args)]
pub struct Args {
    /// The upstream's host, on any port [default: all]
    #[arg(value_parser = parse_host)]
    host: Option<String>,

    /// Reset this server and its store; its token is read from PACELINE_TOKEN
    #[arg(long, env = "PACELINE_PROXY", value_name = "URL", hide_env_values = true)]
    proxy: Option<String>,

    /// Reset this Valkey or Redis [default: the embedded store]
    #[arg(long, env = "PACELINE_STORE", value_name = "URL", hide_env_values = true)]
    store: Option<String>,

    #[command(flatten)]
    state_dir: StateDirOption,

    #[command(flatten)]
    upstream_ca: UpstreamCaOption,

    #[command(flatten)]
    config_file: ConfigFileOption,
}

pub async fn run_command(args: Args) -> Result<()> {
    let mut config = args.config_file.load_config()?;
    init_logging(config.log_format, LogStyle::Prefixed);
    args.upstream_ca.apply_to(&mut config);
    config.store = args.store.as_deref().map(Into::into).or(config.store);
    let host = args.host.as_deref();

    let target = if let Some(url) = &args.proxy {
        let client = AdminClient::new(url.parse().context("cannot use --proxy")?, &config);
        client.request_reset(host).await?;
        client.url.to_string()
    } else {
        let state_directory = args.state_dir.resolve_path(&config).ok();
        let Some(location) = locate_store(&config, state_directory)? else {
            bail!("there is no store to reset; give --proxy, --store or --state-dir");
        };
        // Opening the store would create the directory, and so hide a misspelt path.
        if let StoreLocation::Embedded { state_directory, .. } = &location
            && !state_directory.exists()
        {
            let path = state_directory.display();
            return write_stdout(format!("nothing to reset: {path} does not exist\n"));
        }
        let store = Store::new(location, rand::random());
        let result = async {
            store.connect(read_system_time).await?;
            store.request_reset(host).await?;
            store.leave().await
        };
        result.await.with_context(|| format!("cannot use the store at {store}"))?;
        store.to_string()
    };
    write_stdout(format!("reset {} in {target}\n", host.unwrap_or("every host")))
}

/// Accepts a host, or a URL or authority that has one, and returns it in the form of an origin.
fn parse_host(text: &str) -> Result<String, &'static str> {
    let uri = text.trim().parse::<Uri>().ok();
    let host = uri.as_ref().and_then(Uri::host).filter(|host| !host.contains(['*', '&']));
    let host = host.ok_or("expected a host such as api.example.com, or [::1] for IPv6")?;
    Ok(host.trim_matches(['[', ']']).to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_is_taken_from_any_usual_form() {
        for text in ["API.example.com", "api.example.com:8443", "https://api.example.com/v1?x=1"] {
            assert_eq!(parse_host(text).as_deref(), Ok("api.example.com"), "{text}");
        }
        assert_eq!(parse_host("[::1]:80").as_deref(), Ok("::1"));
        assert!(parse_host("*.example.com").is_err() && parse_host("").is_err());
    }
}
