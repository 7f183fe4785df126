//! Every setting, and its default.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use secrecy::SecretString;
use serde::Deserialize;

use super::clients::Clients;
use super::file::{self, Document, FileError, ParseError};
use super::hosts::{Hosts, Networks, NoProxy};
use super::limits::Limits;
use super::rules::{ResolvedRules, Rules};
use super::urls::{Mounts, ProxyUrl};
use super::values::{self, InvalidValue, deserialize_from_str};
use crate::pacing::RequestPolicy;

/// Every setting. Its `Debug` output shows no secret.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Where `serve` listens.
    #[serde(deserialize_with = "values::deserialize_address")]
    pub listen: SocketAddr,
    /// The certificate with which `serve` accepts TLS on that address.
    pub listener_tls: Option<ListenerTls>,
    /// Where `serve` keeps its CA, if not in the platform's state directory.
    #[serde(deserialize_with = "values::deserialize_optional_path")]
    pub state_dir: Option<PathBuf>,
    /// How log lines are written.
    pub log_format: LogFormat,
    /// The file to which a line is appended for each request.
    #[serde(deserialize_with = "values::deserialize_optional_path")]
    pub access_log: Option<PathBuf>,

    /// The password that clients must give.
    #[serde(deserialize_with = "values::deserialize_secret")]
    pub token: Option<SecretString>,
    /// Where remote clients may come from.
    pub allow_networks: Networks,
    /// More names under which a server with no token shows its pages and mounts.
    pub server_names: Hosts,
    /// The loopback, private and link-local addresses that remote clients may reach.
    pub allow_private: Networks,
    /// If any are listed, the only hosts that may be reached.
    pub allow_hosts: Hosts,
    /// Hosts that may not be reached.
    pub deny_hosts: Hosts,

    /// Hosts never to be decrypted.
    pub tunnel: Hosts,
    /// If any are listed, the only hosts to be decrypted.
    pub intercept: Hosts,
    /// Base URLs served under the proxy's own port.
    pub mounts: Mounts,

    /// The proxy that carries upstream traffic.
    pub parent_proxy: Option<ProxyUrl>,
    /// The environment's proxies, which apply if there is no `parent_proxy`.
    #[serde(skip)]
    pub inherited_proxies: InheritedProxies,
    /// Hosts reached without the parent proxy.
    pub no_proxy: NoProxy,
    /// PEM files trusted in addition to the system's roots.
    #[serde(deserialize_with = "values::deserialize_paths")]
    pub upstream_ca: Vec<PathBuf>,
    /// The URL of the Valkey or Redis through which quotas are shared.
    #[serde(deserialize_with = "values::deserialize_secret")]
    pub store: Option<SecretString>,

    /// The maximum time for which a request is queued, unless a rule overrides it.
    #[serde(deserialize_with = "values::deserialize_duration")]
    pub max_wait: Duration,
    /// The proxy's resource limits.
    pub limits: Limits,
    /// Limits and other settings by host, method and path.
    #[serde(rename = "rule")]
    pub rules: Rules,
    /// Priorities, shares and tokens by client group.
    #[serde(rename = "client")]
    pub clients: Clients,
    /// The filter keys that the file sets to an empty list, for `find_warnings`.
    #[serde(skip)]
    pub empty_list_keys: Vec<String>,
}

impl Config {
    /// Reads the file at `path`. Relative paths in it are resolved against its directory.
    pub fn load(path: &Path) -> Result<Self, FileError> {
        let text = file::read_text(path)
            .map_err(|cause| FileError::Unreadable { path: path.into(), cause })?;
        let mut config: Self =
            text.parse().map_err(|cause| FileError::Invalid { path: path.into(), cause })?;

        let directory = path.parent().unwrap_or(path);
        let tls = config.listener_tls.iter_mut().flat_map(|tls| [&mut tls.cert, &mut tls.key]);
        let optional_paths = config.state_dir.iter_mut().chain(&mut config.access_log);
        for setting in tls.chain(optional_paths).chain(&mut config.upstream_ca) {
            *setting = directory.join(&*setting);
        }
        Ok(config)
    }

    /// Returns the settings for one request. `path` has no query.
    pub fn resolve_rules(
        &self,
        host: &str,
        port: u16,
        method: &str,
        path: &str,
    ) -> ResolvedRules<'_> {
        self.rules.resolve_request(self.max_wait, host, port, method, path)
    }

    /// Returns the longest time for which any request may be queued.
    pub fn get_longest_wait(&self) -> Duration {
        self.rules.iter().filter_map(|rule| rule.max_wait).fold(self.max_wait, Duration::max)
    }

    /// Returns whether `allow_hosts` and `deny_hosts` permit a request to `host` and `port`.
    pub fn allows_host(&self, host: &str, port: u16) -> bool {
        !self.deny_hosts.matches(host, port)
            && (self.allow_hosts.is_empty() || self.allow_hosts.matches(host, port))
    }

    /// Returns whether a CONNECT to `host` and `port` is to be decrypted.
    pub fn intercepts_host(&self, host: &str, port: u16) -> bool {
        !self.tunnel.matches(host, port)
            && (self.intercept.is_empty() || self.intercept.matches(host, port))
    }

    /// Returns the parent proxy for an upstream, if any. `is_plain` is true for an `http` URL.
    pub fn get_parent_proxy(&self, host: &str, port: u16, is_plain: bool) -> Option<&ProxyUrl> {
        let InheritedProxies { http, https } = &self.inherited_proxies;
        let inherited = if is_plain { http } else { https };
        let parent = self.parent_proxy.as_ref().or(inherited.as_ref())?;
        (!self.no_proxy.matches(host, port)).then_some(parent)
    }
}

impl FromStr for Config {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let Document { value, empty_list_keys } = file::parse_document(text)?;
        Ok(Self { empty_list_keys, ..value })
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 8429).into(),
            listener_tls: None,
            state_dir: None,
            log_format: LogFormat::Text,
            access_log: None,
            token: None,
            allow_networks: Networks::default(),
            server_names: Hosts::default(),
            allow_private: Networks::default(),
            allow_hosts: Hosts::default(),
            deny_hosts: Hosts::default(),
            tunnel: Hosts::default(),
            intercept: Hosts::default(),
            mounts: Mounts::default(),
            parent_proxy: None,
            inherited_proxies: InheritedProxies::default(),
            no_proxy: NoProxy::default(),
            upstream_ca: Vec::new(),
            store: None,
            max_wait: RequestPolicy::default().max_wait,
            limits: Limits::default(),
            rules: Rules::default(),
            clients: Clients::default(),
            empty_list_keys: Vec::new(),
        }
    }
}

/// The proxies that the environment names, by the scheme of the URLs that they are for.
#[derive(Clone, Debug, Default)]
pub struct InheritedProxies {
    /// From `http_proxy`.
    pub http: Option<ProxyUrl>,
    /// From `https_proxy`.
    pub https: Option<ProxyUrl>,
}

/// The listener's own certificate.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `cert` and `key`")]
pub struct ListenerTls {
    /// A PEM file with the certificate and its chain.
    #[serde(deserialize_with = "values::deserialize_path")]
    pub cert: PathBuf,
    /// A PEM file with the private key.
    #[serde(deserialize_with = "values::deserialize_path")]
    pub key: PathBuf,
}

/// How log lines are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    /// Plain text.
    Text,
    /// One JSON object per line.
    Json,
}

impl FromStr for LogFormat {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text.trim().to_ascii_lowercase().as_str() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err(InvalidValue::new(r#""text" or "json""#, text)),
        }
    }
}

deserialize_from_str!(LogFormat);
