//! The flags that several commands share, which override the config file.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use etcetera::BaseStrategy;

use super::environment::{TOKEN_VARIABLE, read_env_var};
use crate::config::{
    Config, HostPattern, Hosts, LogFormat, Mount, Rule, find_warnings, parse_duration, parse_path,
};

/// The rules in one value of a flag. clap would read a literal `Vec<Rule>` as several values.
type RuleList = Vec<Rule>;

/// The flags of `serve` and `run`.
#[derive(clap::Args)]
pub struct ProxyOptions {
    #[command(flatten)]
    config_file: ConfigFileOption,

    /// Limit each credential's requests: api.example.com=50/s, 'host/v1/**=90000 tokens/min'
    #[arg(long, env = "PACELINE_RATE", value_name = "HOST[/PATH]=RATE")]
    #[arg(value_parser = Rule::parse_rate_flag)]
    rate: Vec<Rule>,

    /// Retry these POSTs when throttled; only for an API that ignores the requests that it throttles
    #[arg(long, env = "PACELINE_RETRY_POSTS", value_name = "HOST[/PATH]")]
    #[arg(value_parser = Rule::parse_retry_posts_flag)]
    retry_posts: Vec<Rule>,

    /// Spend less quota on repeated GETs, which the upstream still confirms: api.github.com
    #[arg(long, env = "PACELINE_CACHE", value_name = "HOST[/PATH]")]
    #[arg(value_parser = Rule::parse_cache_flag)]
    cache: Vec<RuleList>,

    /// The longest that a request is queued; a longer wait gets a 429 at once [default: 65m]
    #[arg(long, env = "PACELINE_MAX_WAIT", value_name = "DURATION", value_parser = parse_duration)]
    max_wait: Option<Duration>,

    #[command(flatten)]
    upstream_ca: UpstreamCaOption,

    /// Never decrypt these hosts, and so never pace them: '*.bank.example'
    #[arg(long, env = "PACELINE_TUNNEL", value_name = "GLOB", value_delimiter = ',')]
    tunnel: Vec<HostPattern>,

    /// Decrypt only these hosts [default: all]
    #[arg(long, env = "PACELINE_INTERCEPT", value_name = "GLOB", value_delimiter = ',')]
    intercept: Vec<HostPattern>,

    /// Send /NAME/… on the proxy's port to URL, for clients that take a base URL but no proxy
    #[arg(long, env = "PACELINE_MOUNT", value_name = "NAME=URL", value_delimiter = ',')]
    mount: Vec<Mount>,

    /// Keep quota state in Valkey or Redis (redis://:PASSWORD@host), or only in `memory`
    /// [default: the state directory]
    #[arg(long, env = "PACELINE_STORE", value_name = "URL", hide_env_values = true)]
    store: Option<String>,

    #[command(flatten)]
    pub state_dir: StateDirOption,

    /// How to write log lines: text or json [default: text]
    #[arg(long, env = "PACELINE_LOG_FORMAT", value_name = "FORMAT")]
    log_format: Option<LogFormat>,

    /// Append one JSON object for each request to this file, with no path, query or credential
    #[arg(long, env = "PACELINE_ACCESS_LOG", value_name = "FILE", value_parser = parse_path)]
    access_log: Option<PathBuf>,
}

impl ProxyOptions {
    /// Loads the config file and applies the flags to it.
    pub fn load_config(&self) -> Result<Config> {
        let mut config = self.config_file.load_config()?;
        config.max_wait = self.max_wait.unwrap_or(config.max_wait);
        config.log_format = self.log_format.unwrap_or(config.log_format);
        config.access_log = self.access_log.clone().or(config.access_log);
        config.store = self.store.as_deref().map(Into::into).or(config.store);
        self.upstream_ca.apply_to(&mut config);
        config.tunnel = get_flag_values(&self.tunnel).map_or(config.tunnel, Hosts);
        config.intercept = get_flag_values(&self.intercept).map_or(config.intercept, Hosts);
        for mount in &self.mount {
            config.mounts.insert(mount.clone());
        }
        for rule in self.list_flag_rules() {
            config.rules.push(rule.clone());
        }
        Ok(config)
    }

    /// Returns the `max_wait` of `config`, unless it is only the default.
    pub fn get_explicit_max_wait(&self, config: &Config) -> Option<Duration> {
        let is_set = self.max_wait.is_some() || config.max_wait != Config::default().max_wait;
        is_set.then_some(config.max_wait)
    }

    /// Lists the flags and the keys of `config` that are set, but apply only to a proxy that paces.
    pub fn list_pacing_settings(&self, config: &Config) -> Vec<&'static str> {
        let settings = [
            ("--rate", !self.rate.is_empty()),
            ("--retry-posts", !self.retry_posts.is_empty()),
            ("--cache", !self.cache.is_empty()),
            ("--mount", config.mounts.iter().next().is_some()),
            ("--store", config.store.is_some()),
            ("the config file's rules", config.rules.count() > self.list_flag_rules().count()),
        ];
        settings.into_iter().filter_map(|(name, is_set)| is_set.then_some(name)).collect()
    }

    fn list_flag_rules(&self) -> impl Iterator<Item = &Rule> {
        self.rate.iter().chain(&self.retry_posts).chain(self.cache.iter().flatten())
    }
}

/// The `--config` flag.
#[derive(clap::Args)]
pub struct ConfigFileOption {
    /// A TOML file of settings and rules
    #[arg(long, env = "PACELINE_CONFIG", value_name = "FILE", value_parser = parse_path)]
    config: Option<PathBuf>,
}

impl ConfigFileOption {
    /// Loads the file, or the defaults if none is named, and applies `PACELINE_TOKEN`.
    pub fn load_config(&self) -> Result<Config> {
        let mut config = self.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
        config.token = read_env_var(TOKEN_VARIABLE).map(Into::into).or(config.token);
        Ok(config)
    }
}

/// The `--upstream-ca` flag.
#[derive(clap::Args)]
pub struct UpstreamCaOption {
    /// Trust the CAs in this PEM file, as well as the system's
    #[arg(long, env = "PACELINE_UPSTREAM_CA", value_name = "FILE", value_parser = parse_path)]
    upstream_ca: Vec<PathBuf>,
}

impl UpstreamCaOption {
    /// Replaces the file's `upstream_ca` if the flag is given.
    pub fn apply_to(&self, config: &mut Config) {
        if let Some(paths) = get_flag_values(&self.upstream_ca) {
            config.upstream_ca = paths;
        }
    }
}

/// The `--state-dir` flag.
#[derive(clap::Args)]
pub struct StateDirOption {
    /// Where state is kept; created if missing [default: ~/.local/state/paceline]
    #[arg(long, env = "PACELINE_STATE_DIR", value_name = "DIR", value_parser = parse_path)]
    state_dir: Option<PathBuf>,
}

impl StateDirOption {
    /// Returns the directory of the flag, else of the config file, else of the platform.
    pub fn resolve_path(&self, config: &Config) -> Result<PathBuf> {
        if let Some(path) = self.state_dir.as_ref().or(config.state_dir.as_ref()) {
            return Ok(path.clone());
        }
        let platform = etcetera::choose_base_strategy()
            .context("there is no home directory for the state; name one with --state-dir")?;
        Ok(platform.state_dir().unwrap_or_else(|| platform.data_dir()).join("paceline"))
    }
}

/// Returns the values of a repeatable flag, or `None` if it was not given.
pub fn get_flag_values<T: Clone>(values: &[T]) -> Option<Vec<T>> {
    (!values.is_empty()).then(|| values.to_vec())
}

/// Logs each setting of `config` that is probably an error.
pub fn log_config_warnings(config: &Config) {
    for warning in find_warnings(config) {
        tracing::warn!("configuration: {warning}");
    }
}
