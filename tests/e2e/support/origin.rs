//! Origins on loopback.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::net::TcpSocket;
use tokio_util::task::AbortOnDropHandle;

use super::{Body, ORIGIN_CA, RawConnection, RecordedRequest, build_ok_response};

/// The protocol of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// HTTP/1.1 without TLS.
    Plain,
    /// HTTP/1.1 over TLS.
    Tls,
    /// HTTP/2 over TLS.
    H2,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Tls, Self::H2];

    /// Every supported pair of client protocol and origin protocol.
    pub const PAIRS: [(Self, Self); 5] = [
        (Self::Plain, Self::Plain),
        (Self::Tls, Self::Tls),
        (Self::Tls, Self::H2),
        (Self::H2, Self::Tls),
        (Self::H2, Self::H2),
    ];

    pub fn alpn(self) -> &'static str {
        if self == Self::H2 { "h2" } else { "http/1.1" }
    }

    /// Returns the TLS config for an origin. An HTTP/2 origin also offers HTTP/1.1.
    pub fn get_server_config(self, host: &str) -> Option<Arc<ServerConfig>> {
        let mut config = Arc::unwrap_or_clone(ORIGIN_CA.get_server_config(host).unwrap());
        config.alpn_protocols = vec![self.alpn().into(), Self::Tls.alpn().into()];
        config.alpn_protocols.dedup();
        (self != Self::Plain).then(|| config.into())
    }
}

/// Returns an address that refuses connections, and is reserved until the socket is dropped.
pub fn reserve_closed_port() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let addr = socket.local_addr().unwrap();
    (socket, addr)
}

/// Reserves a port on which a server can listen, since both sockets allow address reuse.
pub fn reserve_listen_port() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    socket
}

/// A server that listens until it is dropped.
pub struct Origin {
    pub addr: SocketAddr,
    scheme: &'static str,
    recorded: Arc<Mutex<Vec<RecordedRequest>>>,
    connections: Arc<AtomicUsize>,
    _accept_task: AbortOnDropHandle<()>,
}

impl Origin {
    /// Sends `responses` in order, then 200 with the body `ok`. Records each request.
    pub async fn start_scripted(
        protocol: Protocol,
        responses: impl IntoIterator<Item = Response<Body>>,
    ) -> Self {
        let responses = Mutex::new(VecDeque::from_iter(responses));
        Self::start_recording(protocol, move |_| {
            responses.lock().pop_front().unwrap_or_else(|| build_ok_response("ok"))
        })
        .await
    }

    /// Reads and records each complete request, and responds with the result of `handler`.
    pub async fn start_recording(
        protocol: Protocol,
        handler: impl Fn(&RecordedRequest) -> Response<Body> + Send + Sync + 'static,
    ) -> Self {
        Self::start_recording_at("127.0.0.1", protocol, handler).await
    }

    /// Like [`Self::start_recording`], but listens on `ip`.
    pub async fn start_recording_at(
        ip: &str,
        protocol: Protocol,
        handler: impl Fn(&RecordedRequest) -> Response<Body> + Send + Sync + 'static,
    ) -> Self {
        let recorded = Arc::<Mutex<Vec<_>>>::default();
        let shared = Arc::new((handler, recorded.clone()));
        let origin = Self::serve_at(ip, protocol.get_server_config(ip), move |request| {
            let shared = shared.clone();
            async move {
                let (handler, recorded) = &*shared;
                let Ok(request) = RecordedRequest::read(request).await else {
                    return super::build_response(400, &[], "truncated request");
                };
                let response = handler(&request);
                recorded.lock().push(request);
                response
            }
        });
        Self { recorded, ..origin.await }
    }

    /// Calls `handler` on each request head, and records nothing.
    pub async fn serve<H, F>(protocol: Protocol, handler: H) -> Self
    where
        H: Fn(Request<Incoming>) -> F + Send + Sync + 'static,
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        Self::serve_at("127.0.0.1", protocol.get_server_config("127.0.0.1"), handler).await
    }

    /// Like [`Self::serve`], but listens on `ip` with the given `tls` config.
    pub async fn serve_at<H, F>(ip: &str, tls: Option<Arc<ServerConfig>>, handler: H) -> Self
    where
        H: Fn(Request<Incoming>) -> F + Send + Sync + 'static,
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let handler = Arc::new(handler);
        Self::listen(ip, tls, move |raw| {
            let handler = handler.clone();
            let service = service_fn(move |request| {
                let response = handler(request);
                async { Ok::<_, Infallible>(response.await) }
            });
            async {
                let _ = if raw.is_h2() {
                    let mut builder = http2::Builder::new(TokioExecutor::new());
                    builder.max_header_list_size(1 << 20);
                    builder.serve_connection(TokioIo::new(raw), service).await
                } else {
                    let mut builder = http1::Builder::new();
                    builder.max_headers(1000);
                    builder.serve_connection(TokioIo::new(raw), service).with_upgrades().await
                };
            }
        })
    }

    /// Calls `handler` on each connection, after the TLS handshake if there is one.
    pub async fn start_raw<H, F>(protocol: Protocol, handler: H) -> Self
    where
        H: Fn(RawConnection) -> F + Send + Sync + 'static,
        F: Future<Output = ()> + Send + 'static,
    {
        Self::listen("127.0.0.1", protocol.get_server_config("127.0.0.1"), handler)
    }

    /// The URL of a path that starts with a slash.
    pub fn url(&self, path: &str) -> String {
        format!("{}://{}{path}", self.scheme, self.addr)
    }

    /// Formats an absolute-form request head for this origin. `fields` are CRLF-terminated lines.
    pub fn format_head(&self, method: &str, path: &str, fields: &str) -> String {
        format!("{method} {} HTTP/1.1\r\nHost: {}\r\n{fields}\r\n", self.url(path), self.addr)
    }

    /// The requests recorded so far.
    pub fn recorded_requests(&self) -> Vec<RecordedRequest> {
        self.recorded.lock().clone()
    }

    /// The number of accepted connections.
    pub fn connection_count(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }

    fn listen<H, F>(ip: &str, tls: Option<Arc<ServerConfig>>, handler: H) -> Self
    where
        H: Fn(RawConnection) -> F + Send + Sync + 'static,
        F: Future<Output = ()> + Send + 'static,
    {
        let bind_address = SocketAddr::new(ip.parse().unwrap(), 0);
        let socket = if bind_address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        let socket = socket.unwrap();
        socket.bind(bind_address).unwrap();
        let listener = socket.listen(4096).unwrap();
        let addr = listener.local_addr().unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let connections = Arc::<AtomicUsize>::default();

        let (count, handler) = (connections.clone(), Arc::new(handler));
        let accept_task = tokio::spawn(async move {
            loop {
                let Ok((stream, _)) = listener.accept().await else { continue };
                count.fetch_add(1, Ordering::SeqCst);
                let (tls, handler) = (tls.clone(), handler.clone());
                tokio::spawn(async move {
                    if let Ok(raw) = RawConnection::accept(stream, tls).await {
                        handler(raw).await;
                    }
                });
            }
        });
        let _accept_task = AbortOnDropHandle::new(accept_task);
        Self { addr, scheme, recorded: Arc::default(), connections, _accept_task }
    }
}
