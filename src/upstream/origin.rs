//! One upstream: what is known about its protocols, and how an attempt reaches it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use http::header::UPGRADE;
use http::{Response, StatusCode};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::dialer::{Dialer, start_tls, wrap_parent_error};
use super::error::{SendError, SendErrorKind, UpstreamError};
use super::http1::Http1Connection;
use super::http2::{Http2Connection, PingPolicy, select_stream_window};
use super::pool::{Pool, PooledConnection};
use super::request::OutgoingRequest;
use super::response_body::UpstreamBody;
use super::via::ViaChain;
use crate::body::RequestBody;
use crate::config::ProxyUrl;
use crate::net::{Address, Stream};
use crate::tls::{Alpn, HostConnector};

/// How long an origin that could not be intercepted is tunnelled before it is tested again.
const TUNNEL_ONLY_DURATION: Duration = Duration::from_mins(10);
/// The maximum idle time of a connection for a request that is not idempotent, which cannot be
/// resent if the server closes the connection concurrently. Common servers wait 2 s or more.
const MAX_NON_IDEMPOTENT_IDLE_TIME: Duration = Duration::from_secs(1);

/// Whether requests to an origin can be decrypted and paced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InterceptStatus {
    /// The origin has not been reached recently.
    Unknown,
    /// The last connection succeeded.
    Supported,
    /// Only the client itself can complete a handshake.
    TunnelOnly(TlsObstacle),
}

/// Why paceline cannot perform the TLS handshake on a client's behalf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsObstacle {
    /// The origin's certificate cannot be verified.
    UntrustedCertificate,
    /// The origin requests a client certificate.
    ClientCertificate,
}

/// The protocols that a connection is opened for.
#[derive(Clone, Copy)]
struct ConnectionOptions {
    alpn: Alpn,
    ping_policy: PingPolicy,
}

/// One scheme, host and port.
pub struct Origin {
    address: Address,
    name: String,
    dialer: Arc<Dialer>,
    pool: Arc<Pool>,
    connector: OnceCell<HostConnector>,
    /// The status, and when it was set.
    intercept_status: Mutex<(InterceptStatus, Instant)>,
    /// The origin selected HTTP/1 when offered both versions, or has required it.
    lacks_http2: AtomicBool,
    /// The origin failed when offered only HTTP/1.
    lacks_http1: AtomicBool,
    /// Held during a dial that may negotiate HTTP/2, so that a burst opens one connection.
    dial_lock: tokio::sync::Mutex<()>,
}

impl Origin {
    pub(super) fn new(address: Address, dialer: Arc<Dialer>) -> Self {
        Self {
            name: address.to_string(),
            address,
            pool: Pool::new(dialer.get_limits().idle_timeout),
            dialer,
            connector: OnceCell::new(),
            intercept_status: Mutex::new((InterceptStatus::Unknown, Instant::now())),
            lacks_http2: AtomicBool::default(),
            lacks_http1: AtomicBool::default(),
            dial_lock: tokio::sync::Mutex::default(),
        }
    }

    /// Returns the scheme, host and port.
    pub fn get_address(&self) -> &Address {
        &self.address
    }

    /// Returns the address as text, without a default port.
    pub fn get_name(&self) -> &str {
        &self.name
    }

    /// Returns what the last dial showed.
    pub fn get_intercept_status(&self) -> InterceptStatus {
        match *self.intercept_status.lock() {
            (InterceptStatus::TunnelOnly(_), set_at) if set_at.elapsed() > TUNNEL_ONLY_DURATION => {
                InterceptStatus::Unknown
            }
            (status, _) => status,
        }
    }

    /// Writes `request` at most once, in the preferred HTTP version if the origin supports it.
    /// The caller decides whether to send it again.
    pub async fn send_request(
        &self,
        request: &OutgoingRequest<'_>,
    ) -> Result<Response<UpstreamBody>, UpstreamError> {
        loop {
            let options = self.select_options(request);
            let pooled = self.take_connection(request, options);
            let is_reused = pooled.is_some();
            let mut connection = match pooled {
                Some(connection) => connection,
                None => self.open_connection(options, request.via).await?,
            };
            let result = match &mut connection {
                PooledConnection::Http1(http1, _) => {
                    http1.send_request(request, &self.address).await
                }
                PooledConnection::Http2(http2) => Box::pin(http2.send_request(request)).await,
            };
            match result {
                Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                    return Ok(Box::pin(complete_upgrade(response, connection)).await);
                }
                Ok(response) => return self.wrap_response(response, connection, request.body),
                Err(_) if request.body.is_aborted() => {
                    return Err(UpstreamError::RequestBodyAborted);
                }
                // An idle connection was already closed. The loop ends when the pool is empty.
                Err(SendError { kind: SendErrorKind::NotWritten, .. }) if is_reused => {
                    self.discard_connection(&connection);
                }
                Err(error) => return Err(self.classify_failure(error, &connection, is_reused)),
            }
        }
    }

    /// Returns whether a relay's server carries the origin's requests.
    pub async fn is_relayed(&self) -> bool {
        self.dialer.select_relay_server(&self.address).await.is_some()
    }

    /// Opens a byte stream to the origin.
    pub async fn open_tunnel(&self, via: &ViaChain) -> Result<Stream, UpstreamError> {
        self.dialer.with_connect_timeout(self.dialer.open_tunnel(&self.address, via)).await
    }

    /// Opens a verified TLS connection for a protocol other than HTTP.
    pub async fn open_tls_tunnel(&self, via: &ViaChain) -> Result<Stream, UpstreamError> {
        let dial = async {
            self.start_tls(self.dialer.open_tunnel(&self.address, via).await?, Alpn::Http1).await
        };
        self.dialer.with_connect_timeout(dial).await
    }

    /// Determines the [`InterceptStatus`] over `tunnel`, a new stream from [`Self::open_tunnel`],
    /// and pools the connection for the first request.
    pub async fn probe_protocol(
        &self,
        tunnel: Stream,
        alpn: Alpn,
        via: &ViaChain,
    ) -> Result<(), UpstreamError> {
        let options = ConnectionOptions { alpn, ping_policy: PingPolicy::default() };
        let handshakes = self.perform_handshakes(tunnel, None, options, via);
        let result = self.dialer.with_connect_timeout(handshakes).await;
        self.record_dial_result(result.as_ref().err());
        result.map(PooledConnection::return_to_pool)
    }

    pub(super) fn close_idle_connections(&self) {
        self.pool.close_idle_connections(Duration::ZERO);
    }

    fn select_options(&self, request: &OutgoingRequest<'_>) -> ConnectionOptions {
        let head = request.head;
        let prefers_http2 = request.prefers_http2
            || self.lacks_http1.load(Relaxed) && !head.headers.contains_key(UPGRADE);
        if prefers_http2 && self.address.is_tls && !self.lacks_http2.load(Relaxed) {
            ConnectionOptions {
                alpn: Alpn::Any,
                ping_policy: PingPolicy::from_headers(&head.headers),
            }
        } else {
            ConnectionOptions { alpn: Alpn::Http1, ping_policy: PingPolicy::default() }
        }
    }

    fn take_connection(
        &self,
        request: &OutgoingRequest<'_>,
        options: ConnectionOptions,
    ) -> Option<PooledConnection> {
        if request.requires_new_connection {
            return None;
        }
        let is_non_idempotent = !request.head.method.is_idempotent();
        match options.alpn {
            Alpn::Any => self.pool.take_http2(options.ping_policy),
            Alpn::Http1 => {
                self.pool.take_http1(is_non_idempotent.then_some(MAX_NON_IDEMPOTENT_IDLE_TIME))
            }
        }
    }

    fn discard_connection(&self, connection: &PooledConnection) {
        if let PooledConnection::Http2(http2) = connection {
            self.pool.remove_http2(http2);
        }
    }

    /// Records which HTTP versions the origin lacks, and converts the failure to an error.
    fn classify_failure(
        &self,
        SendError { kind, message }: SendError,
        connection: &PooledConnection,
        is_reused: bool,
    ) -> UpstreamError {
        self.lacks_http2.fetch_or(kind == SendErrorKind::Http1Required, Relaxed);
        // A server that supports only HTTP/2 may complete the handshake and fail the request.
        let should_try_http2 = self.address.is_tls
            && matches!(connection, PooledConnection::Http1(http1, _) if !http1.is_protocol_confirmed())
            && !self.lacks_http1.swap(true, Relaxed);
        match kind {
            SendErrorKind::NotWritten
            | SendErrorKind::Unprocessed
            | SendErrorKind::Http1Required => {
                self.discard_connection(connection);
                UpstreamError::Unprocessed(message)
            }
            SendErrorKind::Interrupted if is_reused => UpstreamError::ConnectionLost(message),
            _ if should_try_http2 => UpstreamError::ConnectionLost(message),
            _ => UpstreamError::InvalidResponse(message),
        }
    }

    fn wrap_response(
        &self,
        response: Response<Incoming>,
        connection: PooledConnection,
        request_body: &RequestBody,
    ) -> Result<Response<UpstreamBody>, UpstreamError> {
        if let PooledConnection::Http1(http1, _) = &connection {
            let status = response.status();
            if let Some(parent) = http1.get_parent()
                && status == StatusCode::PROXY_AUTHENTICATION_REQUIRED
            {
                return Err(wrap_parent_error(parent, UpstreamError::ParentStatus(status)));
            }
            if request_body.is_open() {
                return Ok(response.map(|body| UpstreamBody::with_upload_driver(body, connection)));
            }
        }
        let mut response = response.map(|body| UpstreamBody::new(body, connection));
        response.body_mut().release_connection_if_done();
        response.body_mut().charge_window(self.dialer.get_memory_budget());
        Ok(response)
    }

    async fn open_connection(
        &self,
        options: ConnectionOptions,
        via: &ViaChain,
    ) -> Result<PooledConnection, UpstreamError> {
        let dial = async {
            let mut _dial_guard = None;
            if options.alpn == Alpn::Any {
                let guard = self.dial_lock.lock().await;
                if let Some(connection) = self.pool.take_http2(options.ping_policy) {
                    return Ok(connection);
                }
                _dial_guard = (!self.lacks_http2.load(Relaxed)).then_some(guard);
            }
            let (stream, parent) = if self.address.is_tls {
                (self.dialer.open_tunnel(&self.address, via).await?, None)
            } else {
                self.dialer.open_plain_connection(&self.address).await?
            };
            self.perform_handshakes(stream, parent, options, via).await
        };
        let result = self.dialer.with_connect_timeout(dial).await;
        self.record_dial_result(result.as_ref().err());
        result
    }

    async fn perform_handshakes(
        &self,
        mut stream: Stream,
        parent: Option<&ProxyUrl>,
        ConnectionOptions { mut alpn, ping_policy }: ConnectionOptions,
        via: &ViaChain,
    ) -> Result<PooledConnection, UpstreamError> {
        if self.address.is_tls {
            stream = match self.start_tls(stream, alpn).await {
                Err(UpstreamError::Tls(error))
                    if alpn == Alpn::Http1 && is_alpn_mismatch(&error) =>
                {
                    self.lacks_http1.store(true, Relaxed);
                    alpn = Alpn::Any;
                    self.start_tls(self.dialer.open_tunnel(&self.address, via).await?, alpn).await?
                }
                result => result?,
            };
        }
        let limits = self.dialer.get_limits();
        let wrap_error = |error| UpstreamError::Connect(io::Error::other(error));
        if stream.get_alpn() == Some(b"h2") {
            let window =
                select_stream_window(self.dialer.get_memory_budget(), self.pool.count_http2());
            let http2 = Http2Connection::new(stream, limits, window, ping_policy)
                .await
                .map_err(wrap_error)?;
            self.pool.add_http2(http2.clone());
            return Ok(PooledConnection::Http2(http2));
        }
        self.lacks_http2.fetch_or(alpn == Alpn::Any, Relaxed);
        let http1 = Http1Connection::new(stream, parent, limits).await.map_err(wrap_error)?;
        Ok(PooledConnection::Http1(http1, self.pool.clone()))
    }

    async fn start_tls(&self, stream: Stream, alpn: Alpn) -> Result<Stream, UpstreamError> {
        let create_connector = || self.dialer.create_connector(&self.address);
        let connector = self.connector.get_or_try_init(create_connector).await?;
        let result = Box::pin(start_tls(connector, stream, alpn)).await;
        if !connector.is_certificate_requested() {
            return result;
        }
        // If the client certificate is optional, the current request is still served.
        self.set_intercept_status(InterceptStatus::TunnelOnly(TlsObstacle::ClientCertificate));
        result.map_err(|_| UpstreamError::ClientCertificate)
    }

    fn record_dial_result(&self, error: Option<&UpstreamError>) {
        let client_certificate = InterceptStatus::TunnelOnly(TlsObstacle::ClientCertificate);
        self.set_intercept_status(match error {
            None if self.get_intercept_status() == client_certificate => return,
            None => InterceptStatus::Supported,
            Some(UpstreamError::ClientCertificate) => client_certificate,
            Some(UpstreamError::UntrustedCertificate(_)) => {
                InterceptStatus::TunnelOnly(TlsObstacle::UntrustedCertificate)
            }
            // A relay then still accepts tunnels at once, and their requests get keepalives.
            Some(error) if self.dialer.is_relay_server_down(error) => return,
            Some(_) => InterceptStatus::Unknown,
        });
    }

    fn set_intercept_status(&self, status: InterceptStatus) {
        *self.intercept_status.lock() = (status, Instant::now());
    }
}

/// Drives `connection` until hyper releases its stream, after a 101.
async fn complete_upgrade(
    response: Response<Incoming>,
    mut connection: PooledConnection,
) -> Response<UpstreamBody> {
    connection.drive_until_free().await;
    response.map(|body| UpstreamBody::new(body, connection))
}

fn is_alpn_mismatch(error: &io::Error) -> bool {
    let alert = rustls::Error::AlertReceived(rustls::AlertDescription::NoApplicationProtocol);
    error.get_ref().and_then(|cause| cause.downcast_ref()) == Some(&alert)
}
