//! Opens a connection to an upstream, directly or through a parent proxy.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http::header::PROXY_AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::error::UpstreamError;
use super::happy_eyeballs::connect_to_any;
use super::via::ViaChain;
use crate::body::MemoryBudget;
use crate::config::{Config, Limits, ProxyUrl};
use crate::net::{Address, AddressPolicy, MAX_HEADER_COUNT, Resolver, Stream};
use crate::net::{encode_head, is_private_address};
use crate::tls::{self, Alpn, HostConnector, TrustStore};

/// The delay between dials at the descriptor limit, in which other requests can finish.
const DESCRIPTOR_RETRY_DELAY: Duration = Duration::from_millis(25);

/// The process-wide resources that every dialler uses, across reloads.
#[derive(Clone)]
pub struct SharedResources {
    /// The budget to which HTTP/2 receive windows are charged.
    pub memory: Arc<MemoryBudget>,
    /// Notified when a dial needs idle connections to be closed, to free a file descriptor.
    pub descriptor_shortage: Arc<Notify>,
}

impl SharedResources {
    /// Creates the resources that `limits` allow.
    pub fn new(limits: &Limits) -> Self {
        Self { memory: MemoryBudget::new(limits.buffered), descriptor_shortage: Arc::default() }
    }
}

/// The paceline server through which a relay reaches upstreams.
#[derive(Clone)]
pub struct RelayServer {
    /// Its address, and the job's credentials.
    pub url: ProxyUrl,
    /// Only its CA, so that no request meant for it is sent to a host that it tunnels.
    pub trust: Arc<TrustStore>,
}

impl RelayServer {
    /// Returns why this server could not be reached, if that is what `error` reports.
    pub fn find_outage<'a>(&self, error: &'a UpstreamError) -> Option<&'a UpstreamError> {
        let UpstreamError::Parent(parent, cause) = error else { return None };
        (*parent == self.url.to_string() && cause.is_unreachable()).then_some(cause)
    }
}

/// Decides how each upstream is reached, and whether it may be.
pub struct Dialer {
    config: Arc<Config>,
    trust: Arc<TrustStore>,
    resources: SharedResources,
    resolver: Resolver,
    listen_address: Option<SocketAddr>,
    denies_private_addresses: bool,
    relay_server: Option<RelayServer>,
}

impl Dialer {
    /// Creates a dialler that reaches any address, through the parent proxies in `config`.
    pub fn new(config: Arc<Config>, trust: Arc<TrustStore>, resources: SharedResources) -> Self {
        Self {
            config,
            trust,
            resources,
            resolver: Resolver::default(),
            listen_address: None,
            denies_private_addresses: false,
            relay_server: None,
        }
    }

    /// Treats a connection to `listen_address`, this proxy's own, as a loop.
    pub fn with_listen_address(self, listen_address: SocketAddr) -> Self {
        Self { listen_address: Some(listen_address), ..self }
    }

    /// Denies the private addresses that `allow_private` does not list.
    pub fn deny_private_addresses(self) -> Self {
        Self { denies_private_addresses: true, ..self }
    }

    /// Uses `relay_server`, if given, as the parent proxy for every upstream that it can reach.
    pub fn with_relay_server(self, relay_server: Option<RelayServer>) -> Self {
        Self { relay_server, ..self }
    }

    pub(super) fn get_limits(&self) -> &Limits {
        &self.config.limits
    }

    pub(super) fn get_memory_budget(&self) -> &Arc<MemoryBudget> {
        &self.resources.memory
    }

    /// Opens a byte stream to `address`.
    pub(super) async fn open_tunnel(
        &self,
        address: &Address,
        via: &ViaChain,
    ) -> Result<Stream, UpstreamError> {
        let Some(parent) = self.select_parent(address, Traffic::Tunnel).await? else {
            return self.connect_directly(address, self.get_address_policy()).await;
        };
        let tunnel = async {
            let mut stream = self.connect_to_parent(parent).await?;
            let mut headers = HeaderMap::new();
            add_proxy_headers(parent, via, &mut headers);
            let status = send_connect(&mut stream, address, &headers, self.get_limits()).await;
            match status.map_err(UpstreamError::Connect)? {
                status if status.is_success() => Ok(stream),
                status => Err(UpstreamError::ParentStatus(status)),
            }
        };
        tunnel.await.map_err(|error| wrap_parent_error(parent, error))
    }

    /// Opens a connection for plain HTTP: to `address`, or to the parent proxy that is returned.
    pub(super) async fn open_plain_connection(
        &self,
        address: &Address,
    ) -> Result<(Stream, Option<&ProxyUrl>), UpstreamError> {
        let Some(parent) = self.select_parent(address, Traffic::PlainHttp).await? else {
            return Ok((self.connect_directly(address, self.get_address_policy()).await?, None));
        };
        let stream = self.connect_to_parent(parent).await;
        Ok((stream.map_err(|error| wrap_parent_error(parent, error))?, Some(parent)))
    }

    /// Limits `dial`, with its handshakes, to `limits.connect_timeout`. It is boxed, because it
    /// would add kilobytes to the future of every caller, most of which never dial.
    pub(super) fn with_connect_timeout<T>(
        &self,
        dial: impl Future<Output = Result<T, UpstreamError>>,
    ) -> impl Future<Output = Result<T, UpstreamError>> {
        let timeout = self.get_limits().connect_timeout;
        let dial = Box::pin(tokio::time::timeout(timeout, dial));
        async move { dial.await.map_err(|_| UpstreamError::ConnectTimeout(timeout))? }
    }

    /// Creates the TLS connector for the origin at `address`.
    pub(super) async fn create_connector(
        &self,
        address: &Address,
    ) -> Result<HostConnector, UpstreamError> {
        let trust = self.relay_server.as_ref().map_or(&self.trust, |server| &server.trust);
        create_connector(trust.clone(), address.clone()).await
    }

    /// Returns the relay's server, unless it is remote and `address` is private.
    pub(super) async fn select_relay_server(&self, address: &Address) -> Option<&ProxyUrl> {
        let server = &self.relay_server.as_ref()?.url;
        let server_ips = self.resolver.resolve_host(&server.host.as_str().into()).await;
        let is_local = server_ips.is_ok_and(|ips| ips.iter().all(IpAddr::is_loopback));
        let is_reachable =
            is_local || !self.list_ips(address).await.iter().copied().any(is_private_address);
        is_reachable.then_some(server)
    }

    pub(super) fn is_relay_server_down(&self, error: &UpstreamError) -> bool {
        self.relay_server.as_ref().is_some_and(|server| server.find_outage(error).is_some())
    }

    /// Returns no addresses for a host that does not resolve here, since it may at the parent.
    async fn list_ips(&self, address: &Address) -> Arc<[IpAddr]> {
        self.resolver.resolve_host(&address.host).await.unwrap_or_default()
    }

    fn get_address_policy(&self) -> AddressPolicy<'_> {
        if self.denies_private_addresses {
            AddressPolicy::PublicOr(&self.config.allow_private)
        } else {
            AddressPolicy::Any
        }
    }

    async fn select_parent(
        &self,
        address: &Address,
        traffic: Traffic,
    ) -> Result<Option<&ProxyUrl>, UpstreamError> {
        let is_plain = traffic == Traffic::PlainHttp;
        if self.relay_server.is_some()
            && (is_plain || self.config.intercepts_host(&address.host, address.port))
        {
            return Ok(self.select_relay_server(address).await);
        }
        let parent = self.config.get_parent_proxy(&address.host, address.port, is_plain);
        // The parent may dial any of the addresses, so all must be allowed.
        let policy = self.get_address_policy();
        if parent.is_some()
            && self.denies_private_addresses
            && !self.list_ips(address).await.iter().all(|ip| policy.allows_address(*ip))
        {
            return Err(UpstreamError::PrivateAddress);
        }
        Ok(parent)
    }

    async fn connect_to_parent(&self, parent: &ProxyUrl) -> Result<Stream, UpstreamError> {
        let address =
            Address { is_tls: parent.tls, host: parent.host.as_str().into(), port: parent.port };
        // Shorter than the whole dial's, so that the error names the parent.
        let timeout = self.get_limits().connect_timeout * 2 / 3;
        let stream =
            tokio::time::timeout(timeout, self.connect_directly(&address, AddressPolicy::Any));
        let stream = stream.await.map_err(|_| UpstreamError::ConnectTimeout(timeout))??;
        if !address.is_tls {
            return Ok(stream);
        }
        start_tls(&create_connector(self.trust.clone(), address).await?, stream, Alpn::Http1).await
    }

    /// At the descriptor limit, waits for a descriptor for half of `limits.connect_timeout`, so
    /// that the error names the true cause.
    async fn connect_directly(
        &self,
        address: &Address,
        policy: AddressPolicy<'_>,
    ) -> Result<Stream, UpstreamError> {
        let started_at = Instant::now();
        let socket = loop {
            match self.open_socket(address, policy).await {
                Err(UpstreamError::DescriptorLimit)
                    if started_at.elapsed() < self.get_limits().connect_timeout / 2 =>
                {
                    self.resources.descriptor_shortage.notify_one();
                    tokio::time::sleep(DESCRIPTOR_RETRY_DELAY).await;
                }
                result => break result?,
            }
        };
        if self
            .listen_address
            .is_some_and(|listen_address| is_connected_to(&socket, listen_address))
        {
            return Err(UpstreamError::Loop);
        }
        Ok(Stream::from_tcp(socket))
    }

    async fn open_socket(
        &self,
        address: &Address,
        policy: AddressPolicy<'_>,
    ) -> Result<TcpStream, UpstreamError> {
        let ips = self.resolver.resolve_host(&address.host).await;
        let ips = ips.map_err(|error| UpstreamError::from_io(error, UpstreamError::Dns))?;
        connect_to_any(&ips, address.port, policy, TcpStream::connect).await
    }
}

/// What a connection will carry, which decides the parent proxy.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Traffic {
    PlainHttp,
    Tunnel,
}

/// Runs on a blocking thread, because the first connector reads the system's roots from disk.
async fn create_connector(
    trust: Arc<TrustStore>,
    address: Address,
) -> Result<HostConnector, UpstreamError> {
    let task =
        tokio::task::spawn_blocking(move || trust.create_connector(&address.host, address.port));
    let connector = task.await.map_err(|error| UpstreamError::Tls(error.into()))?;
    connector.map_err(|error| UpstreamError::Tls(io::Error::other(error)))
}

/// Performs a TLS handshake over `stream`, and verifies the peer.
pub(super) async fn start_tls(
    connector: &HostConnector,
    stream: Stream,
    alpn: Alpn,
) -> Result<Stream, UpstreamError> {
    match connector.connect(stream, alpn).await {
        Ok(session) => Ok(Stream::from_tls(session)),
        Err(error) if tls::is_untrusted(&error) => Err(UpstreamError::UntrustedCertificate(error)),
        Err(error) => Err(UpstreamError::Tls(error)),
    }
}

/// Adds the headers that are addressed to `parent`.
pub(super) fn add_proxy_headers(parent: &ProxyUrl, via: &ViaChain, headers: &mut HeaderMap) {
    headers.extend(parent.authorization.clone().map(|value| (PROXY_AUTHORIZATION, value)));
    via.add_header(headers);
}

/// Attributes `error` to `parent`, unless it concerns this proxy.
pub(super) fn wrap_parent_error(parent: &ProxyUrl, error: UpstreamError) -> UpstreamError {
    match error {
        UpstreamError::ParentStatus(StatusCode::LOOP_DETECTED) => UpstreamError::Loop,
        UpstreamError::Loop | UpstreamError::DescriptorLimit => error,
        _ => UpstreamError::Parent(parent.to_string(), Box::new(error)),
    }
}

fn is_connected_to(socket: &TcpStream, listen_address: SocketAddr) -> bool {
    let (Ok(local), Ok(remote)) = (socket.local_addr(), socket.peer_addr()) else { return false };
    let ip = remote.ip().to_canonical();
    let is_this_machine = ip.is_loopback() || local.ip() == remote.ip();
    let is_wildcard =
        listen_address.ip().is_unspecified() && (listen_address.is_ipv6() || ip.is_ipv4());
    remote.port() == listen_address.port()
        && (ip == listen_address.ip() || is_wildcard && is_this_machine)
}

/// Sends a CONNECT for `address` to a parent proxy, and returns the status of its response.
async fn send_connect(
    stream: &mut Stream,
    address: &Address,
    headers: &HeaderMap,
    limits: &Limits,
) -> io::Result<StatusCode> {
    let target = address.format_host_port();
    let start_line = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}");
    stream.write_all(&encode_head(&start_line, headers)).await?;
    stream.flush().await?;

    while stream.get_buffered().len() < limits.header_size && stream.fill_buffer().await? {
        let mut fields = [httparse::EMPTY_HEADER; MAX_HEADER_COUNT];
        let mut response = httparse::Response::new(&mut fields);
        let parsed = response.parse(stream.get_buffered()).map_err(io::Error::other)?;
        if let (httparse::Status::Complete(length), Some(code)) = (parsed, response.code) {
            stream.consume(length);
            return StatusCode::from_u16(code).map_err(io::Error::other);
        }
    }
    Err(io::Error::other("no response to CONNECT"))
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;
    use crate::config::Networks;

    /// Returns a listener, and its port under a host name that the test resolves.
    async fn bind_listener() -> (TcpListener, Address) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        (listener, Address { is_tls: false, host: "api.test".into(), port })
    }

    fn create_dialer(config: Config, ip: &str) -> Dialer {
        let resources = SharedResources::new(&config.limits);
        let dialer = Dialer::new(config.into(), Arc::default(), resources);
        dialer.resolver.mock_host("api.test", &[ip.parse().unwrap()]);
        dialer
    }

    #[tokio::test]
    async fn the_address_policy_checks_the_ip_and_not_the_name() {
        let ((_listener, address), via) = (bind_listener().await, ViaChain::default());
        let dialer = create_dialer(Config::default(), "127.0.0.1");
        assert!(dialer.open_tunnel(&address, &via).await.is_ok());
        let dialer = dialer.deny_private_addresses();
        assert!(matches!(
            dialer.open_tunnel(&address, &via).await,
            Err(UpstreamError::PrivateAddress)
        ));
        assert!(matches!(
            dialer.open_plain_connection(&address).await,
            Err(UpstreamError::PrivateAddress)
        ));

        let allow_private = Networks(vec!["127.0.0.1".parse().unwrap()]);
        let dialer = create_dialer(Config { allow_private, ..Config::default() }, "127.0.0.1");
        assert!(dialer.deny_private_addresses().open_tunnel(&address, &via).await.is_ok());
    }

    #[tokio::test]
    async fn the_address_policy_applies_behind_a_parent() {
        let (parent, address) = bind_listener().await;
        let parent_proxy = parent.local_addr().unwrap().to_string().parse().ok();
        let config = Config { parent_proxy, ..Config::default() };
        let private = create_dialer(config.clone(), "10.0.0.1").deny_private_addresses();
        let result = private.select_parent(&address, Traffic::PlainHttp).await;
        assert!(matches!(result, Err(UpstreamError::PrivateAddress)));
        let public = create_dialer(config, "203.0.113.1").deny_private_addresses();
        assert!(matches!(public.open_plain_connection(&address).await, Ok((_, Some(_)))));
    }

    #[tokio::test]
    async fn the_listen_address_is_a_loop_under_any_name() {
        let (_listener, address) = bind_listener().await;
        for ip in ["127.0.0.1", "0.0.0.0", "::"] {
            let listen_address = SocketAddr::new(ip.parse().unwrap(), address.port);
            let dialer =
                create_dialer(Config::default(), "127.0.0.1").with_listen_address(listen_address);
            assert!(
                matches!(dialer.open_plain_connection(&address).await, Err(UpstreamError::Loop)),
                "{ip}"
            );
        }
    }

    #[tokio::test]
    async fn private_addresses_bypass_only_a_remote_relay_server() {
        let address = Address::parse(true, "api.test").unwrap();
        for (server, ip, is_relayed) in [
            ("203.0.113.9:1", "203.0.113.1", true),
            ("203.0.113.9:1", "10.0.0.1", false),
            ("127.0.0.1:1", "10.0.0.1", true),
        ] {
            let server = RelayServer { url: server.parse().unwrap(), trust: Arc::default() };
            let dialer = create_dialer(Config::default(), ip).with_relay_server(Some(server));
            let parent = dialer.select_parent(&address, Traffic::Tunnel).await.unwrap();
            assert_eq!(parent.is_some(), is_relayed);
        }
    }
}
