//! What all connections of a proxy share.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use arc_swap::ArcSwap;
use quick_cache::sync::Cache;

use super::ca_trust_cache::CaTrustCache;
use super::error_response::ErrorResponse;
use super::forbidden_detector::ForbiddenDetector;
use super::relay::RelayServices;
use super::settings::Settings;
use crate::cache::ResponseCache;
use crate::classify::Classifier;
use crate::config::{Config, Limits};
use crate::gate::Gate;
use crate::metrics::{AccessLog, Metrics};
use crate::net::Stream;
use crate::tls::{AuthoritySet, LeafCertificateCache, TrustStore};
use crate::upstream::{Dialer, Origin, SharedResources, UpstreamError, ViaChain};

/// The minimum interval between identical warnings, so that a lasting fault does not fill the log.
const WARNING_INTERVAL: Duration = Duration::from_hours(1);
/// The maximum number of warnings remembered. An evicted one may be logged early.
const MAX_WARNING_COUNT: usize = 1024;

/// What a proxy does with requests.
pub enum Role {
    /// Paces them.
    Pace(Box<PacingServices>),
    /// Relays them to a server that paces them.
    Relay(Box<RelayServices>),
}

/// The services that pace requests.
pub struct PacingServices {
    pub gate: Arc<Gate>,
    pub classifier: Classifier,
    pub forbidden_detector: ForbiddenDetector,
}

impl PacingServices {
    pub fn new(gate: Arc<Gate>) -> Self {
        Self {
            classifier: Classifier::new(gate.get_hash_key().clone()),
            gate,
            forbidden_detector: ForbiddenDetector::new(),
        }
    }
}

/// The state of one proxy.
pub struct ProxyState {
    pub settings: ArcSwap<Settings>,
    pub resources: SharedResources,
    pub metrics: Metrics,
    pub cache: Arc<ResponseCache>,
    pub leaves: LeafCertificateCache,
    pub ca_trust: CaTrustCache,
    pub role: Role,
    listen_address: SocketAddr,
    /// When each warning was last logged.
    warnings: Cache<String, Instant>,
}

impl ProxyState {
    pub fn new(
        role: Role,
        config: Config,
        authorities: AuthoritySet,
        listen_address: SocketAddr,
    ) -> Result<Self> {
        let access_log = config.access_log.as_deref().map(AccessLog::open).transpose()?;
        let resources = SharedResources::new(&config.limits);
        let leaves = LeafCertificateCache::new(authorities, config.limits.certificates)?;
        let settings = build_settings(config, &role, &leaves, &resources, listen_address)?;
        Ok(Self {
            cache: ResponseCache::new(settings.config.limits.cache),
            settings: ArcSwap::from_pointee(settings),
            resources,
            metrics: Metrics::new(access_log),
            leaves,
            ca_trust: CaTrustCache::new(),
            role,
            listen_address,
            warnings: Cache::new(MAX_WARNING_COUNT),
        })
    }

    /// Replaces the settings, and wakes the requests that are queued under the old ones.
    pub fn replace_settings(&self, config: Config) -> Result<()> {
        let settings =
            build_settings(config, &self.role, &self.leaves, &self.resources, self.listen_address)?;
        self.resources.memory.set_limit(settings.config.limits.buffered);
        let cache_bytes = settings.config.limits.cache;
        let previous = self.settings.swap(Arc::new(settings));
        self.cache.reconfigure(cache_bytes);
        previous.replaced.cancel();
        // A request in flight can keep the old settings alive for a long time.
        previous.close_idle_connections();
        Ok(())
    }

    /// Returns the current limits.
    pub fn get_limits(&self) -> Limits {
        self.settings.load().config.limits
    }

    /// Returns the pacing services, which a relay does not have.
    pub fn get_pacing_services(&self) -> Option<&PacingServices> {
        match &self.role {
            Role::Pace(services) => Some(services),
            Role::Relay(_) => None,
        }
    }

    /// Returns whether this proxy leaves the pacing to a server.
    pub fn is_relay(&self) -> bool {
        matches!(self.role, Role::Relay(_))
    }

    /// Opens a byte stream to `origin`.
    pub async fn open_tunnel(
        &self,
        origin: &Origin,
        via: &ViaChain,
    ) -> Result<Stream, UpstreamError> {
        match &self.role {
            Role::Pace(_) => origin.open_tunnel(via).await,
            Role::Relay(relay) => Box::pin(relay.open_tunnel(origin, via)).await,
        }
    }

    /// Returns the response for an `error` of `upstream`. A connect error is also logged, because
    /// few clients display the response.
    pub fn handle_upstream_error(&self, upstream: &str, error: &UpstreamError) -> ErrorResponse {
        let response = ErrorResponse::from_upstream_error(upstream, error);
        if error.is_connect_error() && self.should_warn(&response.message) {
            tracing::warn!(upstream, %error, "{}", response.message);
        }
        response
    }

    /// Returns true at most once per `WARNING_INTERVAL` for each `key`.
    pub fn should_warn(&self, key: &str) -> bool {
        let is_due =
            self.warnings.get(key).is_none_or(|logged_at| logged_at.elapsed() > WARNING_INTERVAL);
        if is_due {
            self.warnings.insert(key.into(), Instant::now());
        }
        is_due
    }
}

fn build_settings(
    config: Config,
    role: &Role,
    leaves: &LeafCertificateCache,
    resources: &SharedResources,
    listen_address: SocketAddr,
) -> Result<Settings> {
    let relay_server = match role {
        Role::Pace(_) => None,
        Role::Relay(relay) => Some(&relay.server),
    };
    let trust = Arc::new(TrustStore::new(&config.upstream_ca)?.with_scopes(leaves.get_scopes()));
    let config = Arc::new(config);
    Settings::new(config.clone(), || {
        Dialer::new(config.clone(), trust.clone(), resources.clone())
            .with_listen_address(listen_address)
            .with_relay_server(relay_server.cloned())
    })
}
