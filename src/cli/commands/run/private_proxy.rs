//! The proxy that exists for the duration of one command.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::countdown::show_countdowns;
use super::{same_user, summary};
use crate::cli::admin_client::{ServerInfo, build_local_url};
use crate::cli::runtime;
use crate::config::{Config, Networks, ProxyUrl};
use crate::gate::Gate;
use crate::proxy::{Listener, Proxy, RelayServices};
use crate::tls::AuthoritySet;

/// A proxy on loopback that other users of the machine cannot use.
pub struct PrivateProxy {
    /// The ports on which it listens.
    pub ports: Ports,
    /// The URL of the admin endpoints and the mounts.
    pub admin_url: Option<String>,
    /// The longest time for which a request is queued.
    pub longest_wait: Duration,
    proxy: Arc<Proxy>,
    /// `None` for a relay, whose server does the pacing.
    gate: Option<Arc<Gate>>,
}

impl PrivateProxy {
    /// Starts a proxy that decrypts and paces requests.
    pub fn start_pacing(
        mut config: Config,
        user_name: &str,
        authorities: AuthoritySet,
        gate: Arc<Gate>,
    ) -> Result<Self> {
        let ports = Ports::open(&mut config, user_name, None)?;
        let longest_wait = config.get_longest_wait();
        let proxy = Proxy::new(config, gate.clone(), authorities, ports.address)?;
        let admin_url = ports.unauthenticated_url.as_ref().map(ProxyUrl::to_string);
        Ok(Self { ports, admin_url, longest_wait, proxy, gate: Some(gate) })
    }

    /// Starts a proxy that relays to the server at `url`, and waits there for at most `max_wait`.
    pub fn start_relay(
        mut config: Config,
        user_name: &str,
        authorities: AuthoritySet,
        url: ProxyUrl,
        server: ServerInfo,
        max_wait: Option<Duration>,
    ) -> Result<Self> {
        let ports = Ports::open(&mut config, user_name, Some(&url))?;
        let admin_url = Some(url.to_string());
        let longest_wait = server.longest_wait.min(max_wait.unwrap_or(Duration::MAX));
        let relay = RelayServices::new(url, server.authority, max_wait);
        let proxy = Proxy::with_relay(config, relay, authorities, ports.address)?;
        Ok(Self { ports, admin_url, longest_wait, proxy, gate: None })
    }

    /// Serves until `command` completes, and then logs the summary.
    pub async fn serve_until<T>(self, command: impl Future<Output = T>) -> T {
        let Self { proxy, ports, gate, .. } = self;
        let server = tokio::spawn(proxy.clone().serve(ports.listeners, std::future::pending()));
        let countdown = tokio::spawn(show_countdowns(proxy.clone()));
        let result = command.await;

        for task in [server, countdown] {
            task.abort();
            task.await.ok();
        }
        let totals = proxy.get_metrics().get_totals();
        if totals.requests + totals.tunnels == 0 {
            summary::warn_no_requests();
        } else {
            summary::log_returned_throttles(&proxy.get_metrics().list_returned_throttles());
            summary::log_summary(&totals, gate.is_none());
        }
        if let Some(gate) = gate {
            gate.disconnect_store().await;
        }
        result
    }
}

/// The proxy's two ports.
pub struct Ports {
    /// The port that requires a secret, which this URL contains.
    pub authenticated_url: ProxyUrl,
    /// The port for Java and for mounts, whose clients cannot send the secret.
    pub unauthenticated_url: Option<ProxyUrl>,
    address: SocketAddr,
    listeners: Vec<Listener>,
}

impl Ports {
    /// Opens the ports, and replaces the access settings in `config` with a new secret.
    fn open(config: &mut Config, user_name: &str, server: Option<&ProxyUrl>) -> Result<Self> {
        let secret = format!("{:032x}", rand::random::<u128>());
        config.token = Some(secret.as_str().into());
        config.clients.remove_tokens();
        config.allow_networks = Networks::default();
        config.listener_tls = None;

        let bind_loopback = || runtime::bind_listener((Ipv4Addr::LOCALHOST, 0).into());
        let listener = bind_loopback()?;
        let address = listener.local_addr()?;
        let mut authenticated_url = build_local_url(config, address);
        authenticated_url.set_credentials(user_name, &secret);
        let listeners = vec![listener.into()];
        let mut ports = Self { authenticated_url, unauthenticated_url: None, address, listeners };

        let inherited = &config.inherited_proxies;
        let parents = [&config.parent_proxy, &inherited.http, &inherited.https].map(Option::as_ref);
        let has_parent_credentials = server.is_some_and(ProxyUrl::has_password)
            || parents.into_iter().flatten().any(|url| url.authorization.is_some());
        let authorize_peer: fn(_, _) -> bool = if same_user::is_supported() {
            same_user::is_same_user
        } else if has_parent_credentials {
            // Any local user could connect, and would be using those credentials.
            return Ok(ports);
        } else {
            |_, _| true
        };
        let listener = bind_loopback()?;
        ports.unauthenticated_url = Some(build_local_url(config, listener.local_addr()?));
        ports.listeners.push(Listener::with_peer_check(listener, authorize_peer, user_name));
        Ok(ports)
    }
}
