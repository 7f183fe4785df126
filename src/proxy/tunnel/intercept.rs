//! Decrypts a tunnel, or passes it through where decryption would break it.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::server::{Accepted, ClientHello};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};
use tokio_rustls::server::StartHandshake;

use super::protocol_detection::{DetectedProtocol, TLS_HANDSHAKE_RECORD, detect_protocol};
use super::reason::TunnelReason;
use crate::net::{Address, Stream};
use crate::proxy::ca_trust_cache::{ClientFingerprint, HandshakeOutcome};
use crate::proxy::session::{Session, Tunnel};
use crate::proxy::settings::Settings;
use crate::tls::Alpn;
use crate::upstream::{InterceptStatus, Origin, UpstreamError};

/// How long a client may send nothing inside TLS before the upstream is dialled, in case its
/// protocol starts with a server message.
const SERVER_FIRST_DELAY: Duration = Duration::from_secs(1);
/// How many handshakes must fail before the origin is assumed to be incompatible.
const MAX_PROBE_COUNT: u32 = 2;

/// Why a tunnel ended before it carried a request.
#[derive(Debug, thiserror::Error)]
pub enum InterceptError {
    #[error("the client closed the tunnel")]
    ClientClosed,
    #[error("the client sent nothing within limits.client_timeout")]
    ClientTimeout,
    #[error("the host lists deny the server name in the ClientHello")]
    ServerNameDenied,
    #[error("no certificate could be issued for the host")]
    CertificateUnavailable,
    #[error("the TLS handshake with the client failed: {0}")]
    Handshake(io::Error),
    #[error("the upstream {0}")]
    Upstream(UpstreamError),
    #[error("the proxy is stopping")]
    ShuttingDown,
}

/// Returns the stream on which to serve HTTP. A tunnel with another protocol is relayed to its end,
/// and gives `None`. `upstream` is a new connection to an origin whose protocol is not yet known.
pub async fn intercept_tunnel(
    session: &Session,
    mut tunnel: Tunnel,
    client: Stream,
    upstream: Option<Stream>,
) -> Result<Option<Stream>, InterceptError> {
    let settings = session.proxy.settings.load_full();
    let origin = session.get_origins(&settings).get_origin(&tunnel.address);
    let interceptor = Interceptor {
        session,
        settings,
        origin,
        tunnel: &tunnel,
        upstream,
        opened_at: Instant::now(),
    };
    // Boxed, so that a long relay does not retain the memory of the handshakes.
    let detection =
        session.shutdown.run_until_cancelled(Box::pin(interceptor.inspect_tunnel(client)));
    match detection.await.ok_or(InterceptError::ShuttingDown)?? {
        TunnelProtocol::Http { client, is_tls } => {
            tunnel.address.is_tls = is_tls;
            session.tunnel.get_or_init(|| tunnel);
            Ok(Some(client))
        }
        TunnelProtocol::Opaque { client, upstream, reason } => {
            reason.report_tunnel(&session.proxy, &tunnel.address);
            client.splice(upstream).await;
            Ok(None)
        }
    }
}

enum TunnelProtocol {
    Http { client: Stream, is_tls: bool },
    Opaque { client: Stream, upstream: Stream, reason: TunnelReason },
}

struct Interceptor<'a> {
    session: &'a Session,
    settings: Arc<Settings>,
    /// The `https` origin at the tunnel's host and port.
    origin: Arc<Origin>,
    tunnel: &'a Tunnel,
    /// A connection to the origin that is ready to be used.
    upstream: Option<Stream>,
    opened_at: Instant,
}

impl Interceptor<'_> {
    async fn inspect_tunnel(
        mut self,
        mut client: Stream,
    ) -> Result<TunnelProtocol, InterceptError> {
        let server_bytes = async {
            // A relay's server closes the tunnel when it stops, and is then dialled again.
            if !wait_for_server_bytes(self.upstream.as_mut()).await && self.session.proxy.is_relay()
            {
                std::future::pending::<()>().await;
            }
        };
        let protocol = tokio::select! {
            biased;
            protocol = detect_protocol(&mut client) => protocol,
            () = server_bytes => DetectedProtocol::Other,
            () = sleep(self.settings.config.limits.client_timeout) => return Err(InterceptError::ClientTimeout),
        };
        match protocol {
            DetectedProtocol::Closed if self.upstream.is_none() => {
                Err(InterceptError::ClientClosed)
            }
            // A client that has only half-closed may still read what the upstream sends.
            DetectedProtocol::Closed | DetectedProtocol::Other => {
                self.pass_through(client, TunnelReason::NotHttp).await
            }
            DetectedProtocol::Http => {
                // A relay's server may have tunnelled this stream, and so gets the requests on another.
                if let Some(stream) =
                    self.upstream.take().filter(|_| !self.session.proxy.is_relay())
                {
                    let address = Address { is_tls: false, ..self.tunnel.address.clone() };
                    let origin = self.session.get_origins(&self.settings).get_origin(&address);
                    origin.probe_protocol(stream, Alpn::Http1, &self.tunnel.via).await.ok();
                }
                Ok(TunnelProtocol::Http { client, is_tls: false })
            }
            DetectedProtocol::Tls(accepted, hello_length) => {
                self.terminate_tls(client, accepted, hello_length).await
            }
        }
    }

    /// Performs the server's side of the handshake, unless the client or the origin prevents it.
    async fn terminate_tls(
        mut self,
        mut client: Stream,
        accepted: Box<Accepted>,
        hello_length: usize,
    ) -> Result<TunnelProtocol, InterceptError> {
        let address = &self.tunnel.address;
        let hello = accepted.client_hello();
        let fingerprint = self.session.proxy.ca_trust.compute_fingerprint(
            self.tunnel.client.get_name(),
            address,
            &hello,
        );
        let other_name = hello.server_name().filter(|name| !address.is_named_by(name));
        if other_name.is_some_and(|name| !self.settings.config.allows_host(name, address.port)) {
            return Err(InterceptError::ServerNameDenied);
        }
        let tunnel_reason = match select_alpn(&hello) {
            None => Some(TunnelReason::NotHttp),
            Some(_) if other_name.is_some() && address.get_ip().is_some() => {
                Some(TunnelReason::ConnectsByAddress)
            }
            Some(_) if self.session.proxy.ca_trust.is_distrusted(fingerprint) => {
                Some(TunnelReason::CaDistrusted)
            }
            // A relay sends most requests in HTTP/1, whatever its client uses.
            Some(_) if self.session.proxy.is_relay() => {
                self.probe_origin(&mut client, Alpn::Http1).await
            }
            Some(alpn) => self.probe_origin(&mut client, alpn).await,
        };
        if let Some(reason) = tunnel_reason {
            return self.pass_through(client, reason).await;
        }
        self.upstream = None;
        client.consume(hello_length);
        let client = self.complete_handshake(accepted, client, fingerprint).await?;
        self.detect_inner_protocol(client, fingerprint).await
    }

    /// Returns why the origin prevents decryption, if it does. An outage does not: the request
    /// then gets an error response that names it.
    async fn probe_origin(&mut self, client: &mut Stream, alpn: Alpn) -> Option<TunnelReason> {
        for _ in 0..MAX_PROBE_COUNT {
            match self.origin.get_intercept_status() {
                InterceptStatus::Supported => return None,
                InterceptStatus::TunnelOnly(obstacle) => {
                    return Some(TunnelReason::from_obstacle(&self.session.proxy, obstacle));
                }
                InterceptStatus::Unknown => {}
            }
            let stream = self.take_or_dial_upstream().await.ok()?;
            let result = self.origin.probe_protocol(stream, alpn, &self.tunnel.via).await;
            if let Err(UpstreamError::ConnectTimeout(_)) = result {
                return None;
            }
        }
        if self.origin.get_intercept_status() == InterceptStatus::Supported {
            return None;
        }
        // An origin that is too old for rustls may still accept the client's own ClientHello.
        let mut upstream = self.take_or_dial_upstream().await.ok()?;
        upstream.write_all(client.get_buffered()).await.and(upstream.flush().await).ok()?;
        timeout(self.settings.config.limits.connect_timeout, upstream.fill_buffer()).await.ok();
        if !upstream.get_buffered().starts_with(&[TLS_HANDSHAKE_RECORD]) {
            return None;
        }
        client.consume(client.get_buffered().len());
        self.upstream = Some(upstream);
        Some(TunnelReason::HandshakeFailed)
    }

    async fn complete_handshake(
        &self,
        accepted: Box<Accepted>,
        client: Stream,
        fingerprint: ClientFingerprint,
    ) -> Result<Stream, InterceptError> {
        let Address { host, port, .. } = &self.tunnel.address;
        let config = self.session.proxy.leaves.get_origin_config(host, *port).map_err(|error| {
            let message = format!("{error:#}");
            if self.session.proxy.should_warn(&message) {
                tracing::warn!(%host, "{message}");
            }
            InterceptError::CertificateUnavailable
        })?;
        let handshake = StartHandshake::from_parts(*accepted, client).into_stream(config);
        match timeout(self.settings.config.limits.client_timeout, handshake).await {
            Ok(Ok(session)) => Ok(Stream::from_tls(session)),
            Ok(Err(error)) => {
                self.record_outcome(fingerprint, classify_handshake_error(&error));
                Err(InterceptError::Handshake(error))
            }
            Err(_) => Err(InterceptError::ClientTimeout),
        }
    }

    /// A client that offered no ALPN may use any protocol. One other than HTTP has already been
    /// decrypted, so it is relayed over a verified connection.
    async fn detect_inner_protocol(
        &self,
        mut client: Stream,
        fingerprint: ClientFingerprint,
    ) -> Result<TunnelProtocol, InterceptError> {
        let has_alpn = client.get_alpn().is_some();
        let via = &self.tunnel.via;
        let mut upstream = None;
        let server_bytes = async {
            sleep(SERVER_FIRST_DELAY).await;
            upstream = if has_alpn { None } else { self.origin.open_tls_tunnel(via).await.ok() };
            // An upstream that only closes is an HTTP server whose idle timeout expired.
            if !wait_for_server_bytes(upstream.as_mut()).await {
                std::future::pending::<()>().await;
            }
        };
        let protocol = tokio::select! {
            biased;
            protocol = detect_protocol(&mut client) => protocol,
            () = server_bytes => DetectedProtocol::Other,
            () = sleep(self.settings.config.limits.client_timeout) => return Err(InterceptError::ClientTimeout),
        };
        if let DetectedProtocol::Closed = protocol {
            self.record_outcome(fingerprint, HandshakeOutcome::Unused);
            return Err(InterceptError::ClientClosed);
        }
        self.record_outcome(fingerprint, HandshakeOutcome::Used);
        if has_alpn || matches!(protocol, DetectedProtocol::Http) {
            return Ok(TunnelProtocol::Http { client, is_tls: true });
        }
        let upstream = match upstream {
            Some(stream) => stream,
            None => self
                .origin
                .open_tls_tunnel(via)
                .await
                .map_err(|error| self.log_dial_error(error))?,
        };
        Ok(TunnelProtocol::Opaque { client, upstream, reason: TunnelReason::NotHttp })
    }

    async fn pass_through(
        mut self,
        client: Stream,
        reason: TunnelReason,
    ) -> Result<TunnelProtocol, InterceptError> {
        Ok(TunnelProtocol::Opaque { client, upstream: self.take_or_dial_upstream().await?, reason })
    }

    async fn take_or_dial_upstream(&mut self) -> Result<Stream, InterceptError> {
        match self.upstream.take() {
            Some(stream) => Ok(stream),
            None => self
                .session
                .proxy
                .open_tunnel(&self.origin, &self.tunnel.via)
                .await
                .map_err(|error| self.log_dial_error(error)),
        }
    }

    fn record_outcome(&self, fingerprint: ClientFingerprint, outcome: HandshakeOutcome) {
        if self.session.proxy.ca_trust.record_outcome(
            fingerprint,
            outcome,
            self.opened_at.elapsed(),
        ) {
            TunnelReason::CaDistrusted.report_tunnel(&self.session.proxy, &self.tunnel.address);
        }
    }

    /// The CONNECT has already succeeded, so only the log can show `error`.
    fn log_dial_error(&self, error: UpstreamError) -> InterceptError {
        self.session.proxy.handle_upstream_error(&self.tunnel.address.format_host_port(), &error);
        InterceptError::Upstream(error)
    }
}

/// Waits for `upstream` to send data first. Returns false if it closes instead.
async fn wait_for_server_bytes(upstream: Option<&mut Stream>) -> bool {
    let Some(upstream) = upstream else { return std::future::pending().await };
    !upstream.get_buffered().is_empty() || upstream.fill_buffer().await.unwrap_or(false)
}

/// Returns the protocols to offer the origin, or `None` if `hello` offers no version of HTTP.
fn select_alpn(hello: &ClientHello<'_>) -> Option<Alpn> {
    let is_offered =
        |name: &[u8]| hello.alpn().map(|mut protocols| protocols.any(|protocol| protocol == name));
    match (is_offered(b"h2"), is_offered(b"http/1.1")) {
        (Some(true), _) => Some(Alpn::Any),
        (_, Some(true) | None) => Some(Alpn::Http1),
        (_, Some(false)) => None,
    }
}

/// Some clients send their alert unencrypted, so any TLS error counts as an alert.
fn classify_handshake_error(error: &io::Error) -> HandshakeOutcome {
    let is_tls = error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>());
    if is_tls { HandshakeOutcome::Alert } else { HandshakeOutcome::Disconnected }
}
