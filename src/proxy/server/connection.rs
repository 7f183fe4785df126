//! One client connection, through each protocol that it carries in turn.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::Service;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ServerConfig;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::http1_compat::Http1Compat;
use super::http2_compat::Http2Compat;
use crate::config::Limits;
use crate::net::{MAX_HEADER_COUNT, Stream};
use crate::proxy::error_response::ErrorResponse;
use crate::proxy::relay::{SUMMARY_HEADER, ServerSummary};
use crate::proxy::request::dispatch_request;
use crate::proxy::response_body::ResponseBody;
use crate::proxy::session::{Session, Upgrade};
use crate::proxy::tunnel::{InterceptError, intercept_tunnel};

/// How long a client has to react to the closing of its connection.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// The same at shutdown. An idle client may not read its connection, and must not delay the exit.
const SHUTDOWN_CLOSE_TIMEOUT: Duration = Duration::from_millis(100);
/// The maximum number of concurrent HTTP/2 streams. It is high because queued requests count.
const MAX_STREAM_COUNT: u32 = 1024;
/// The smallest receive window of a stream, in bytes: one frame of the default size.
const MIN_STREAM_WINDOW: u32 = 16 << 10;
/// The largest receive window of a stream, in bytes. Clients are usually nearby.
const MAX_STREAM_WINDOW: u32 = 256 << 10;

/// Why a connection ended abnormally.
#[derive(Debug, thiserror::Error)]
pub enum ConnectionError {
    #[error("the TLS handshake failed: {0}")]
    Tls(io::Error),
    #[error("the TLS handshake timed out, or the proxy is stopping")]
    TlsInterrupted,
    #[error(transparent)]
    Http(#[from] hyper::Error),
    #[error(transparent)]
    Intercept(#[from] InterceptError),
}

/// Serves a connection until it ends. The rare stages are boxed, to keep every task small.
pub async fn serve_connection(
    session: &Arc<Session>,
    mut stream: Stream,
) -> Result<(), ConnectionError> {
    let listener_tls = session.proxy.settings.load().listener_tls.clone();
    if let Some(config) = listener_tls {
        stream = Box::pin(accept_tls(session, config, stream)).await?;
    }
    loop {
        let Some((client, upgrade)) = serve_http1(session, stream).await? else { return Ok(()) };
        let Some(decrypted) = Box::pin(apply_upgrade(session, client, *upgrade)).await? else {
            return Ok(());
        };
        if decrypted.get_alpn() == Some(b"h2") {
            return Box::pin(serve_http2(session, decrypted)).await;
        }
        stream = decrypted;
    }
}

async fn accept_tls(
    session: &Session,
    config: Arc<ServerConfig>,
    stream: Stream,
) -> Result<Stream, ConnectionError> {
    let handshake = TlsAcceptor::from(config).accept(stream);
    let handshake = timeout(session.proxy.get_limits().client_timeout, handshake);
    match session.shutdown.run_until_cancelled(handshake).await {
        Some(Ok(result)) => result.map(Stream::from_tls).map_err(ConnectionError::Tls),
        _ => Err(ConnectionError::TlsInterrupted),
    }
}

/// Returns the stream on which HTTP continues, or `None` once an opaque one has been relayed.
async fn apply_upgrade(
    session: &Session,
    client: Stream,
    upgrade: Upgrade,
) -> Result<Option<Stream>, InterceptError> {
    match upgrade {
        Upgrade::Splice(upstream) => {
            client.splice(upstream).await;
            Ok(None)
        }
        Upgrade::Intercept(tunnel, upstream) => {
            Box::pin(intercept_tunnel(session, tunnel, client, upstream)).await
        }
    }
}

/// Returns the stream, without hyper's buffers, if another protocol follows on it.
async fn serve_http1(
    session: &Arc<Session>,
    stream: Stream,
) -> Result<Option<(Stream, Box<Upgrade>)>, ConnectionError> {
    let max_head_bytes = session.proxy.get_limits().header_size;
    let mut connection = http1::Builder::new()
        .preserve_header_case(true)
        .auto_date_header(false)
        // `Http1Compat` detects disconnects instead.
        .half_close(true)
        .max_headers(MAX_HEADER_COUNT)
        .max_header_size(max_head_bytes)
        .max_buf_size(max_head_bytes.max(Stream::BULK_READ_BYTES))
        .serve_connection(
            TokioIo::new(Http1Compat::new(stream, session)),
            RequestService(session.clone()),
        );
    let result = drive_connection(
        session,
        &mut connection,
        http1::Connection::poll_without_shutdown,
        http1::Connection::graceful_shutdown,
    )
    .await;

    let (stream, has_suppressed_error) = {
        let parts = connection.into_parts();
        let compat = parts.io.into_inner();
        let has_suppressed_error = compat.has_suppressed_error();
        let mut stream = compat.into_stream();
        stream.unread(&parts.read_buf);
        (stream, has_suppressed_error)
    };
    let error_response = match (result, session.take_upgrade()) {
        (Some(Ok(())), Some(upgrade)) => return Ok(Some((stream, upgrade))),
        (Some(Err(error)), _) if has_suppressed_error => {
            Some(ErrorResponse::from_parse_error(&error, max_head_bytes))
        }
        (Some(Err(error)), _) => {
            // A response body failed. If the close delimits it, only a reset can show that.
            if error.is_user() {
                stream.abort();
            }
            return Err(error.into());
        }
        // A request that is on its way would otherwise fail with no proof that it was not read.
        _ if session.shutdown.is_cancelled() && session.is_from_relay.load(Relaxed) => Some(
            ErrorResponse::stopping()
                .with_header(SUMMARY_HEADER.clone(), ServerSummary::UNREAD.to_json()),
        ),
        (None, _) if !stream.get_buffered().is_empty() => Some(ErrorResponse::request_timeout()),
        _ => None,
    };
    let final_response = error_response.map(|response| response.into_bytes(&session.proxy.metrics));
    Box::pin(close_gracefully(session, stream, final_response.unwrap_or_default())).await;
    Ok(None)
}

async fn close_gracefully(session: &Session, mut stream: Stream, final_response: Vec<u8>) {
    let write = async { stream.write_all(&final_response).await.and(stream.shutdown().await) };
    let Ok(Ok(())) = timeout(session.proxy.get_limits().idle_timeout, write).await else { return };
    // Unread bytes would cause a reset, which can discard the last response.
    let drain = async {
        while let Ok(true) = stream.fill_buffer().await {
            stream.consume(stream.get_buffered().len());
        }
    };
    let duration =
        if session.shutdown.is_cancelled() { SHUTDOWN_CLOSE_TIMEOUT } else { CLOSE_TIMEOUT };
    timeout(duration, drain).await.ok();
}

async fn serve_http2(session: &Arc<Session>, stream: Stream) -> Result<(), ConnectionError> {
    let budget = &session.proxy.resources.memory;
    let select_window =
        || budget.compute_stream_window(MAX_STREAM_COUNT, MIN_STREAM_WINDOW..=MAX_STREAM_WINDOW);
    let stream_window = *session.stream_window.get_or_init(select_window);
    let mut connection = http2::Builder::new(TokioExecutor::new())
        .auto_date_header(false)
        .max_concurrent_streams(MAX_STREAM_COUNT)
        // A client may cancel a whole batch of requests that it has just sent.
        .max_pending_accept_reset_streams(MAX_STREAM_COUNT as usize)
        .initial_stream_window_size(stream_window)
        // The sum of all stream windows, so that queued uploads cannot starve an admitted one.
        .initial_connection_window_size(stream_window * MAX_STREAM_COUNT)
        .max_header_list_size(session.proxy.get_limits().header_size.try_into().unwrap_or(u32::MAX))
        .serve_connection(
            TokioIo::new(Http2Compat::new(stream, || session.get_started_count())),
            RequestService(session.clone()),
        );
    let poll = |connection: &mut _, cx: &mut Context<'_>| Future::poll(Pin::new(connection), cx);
    let result =
        drive_connection(session, &mut connection, poll, http2::Connection::graceful_shutdown);
    Ok(result.await.unwrap_or(Ok(()))?)
}

/// Polls `connection`, and shuts it down gracefully when it is idle or the proxy stops. Returns
/// `None` if it then does not finish.
async fn drive_connection<C: Unpin, T>(
    session: &Arc<Session>,
    connection: &mut C,
    poll: impl Fn(&mut C, &mut Context<'_>) -> Poll<T>,
    shut_down: impl FnOnce(Pin<&mut C>),
) -> Option<T> {
    // In this task, the timer and the token would be polled twice for every request.
    let monitor = AbortOnDropHandle::new(tokio::spawn(wait_for_idle_or_shutdown(session.clone())));
    tokio::select! {
        biased;
        result = poll_fn(|cx| poll(connection, cx)) => return Some(result),
        _ = monitor => {}
    }
    shut_down(Pin::new(connection));
    tokio::select! {
        result = poll_fn(|cx| poll(connection, cx)) => Some(result),
        () = session.wait_until_idle(CLOSE_TIMEOUT) => None,
    }
}

fn wait_for_idle_or_shutdown(session: Arc<Session>) -> impl Future<Output = ()> {
    let Limits { client_timeout, idle_timeout, .. } = session.proxy.get_limits();
    let initial_sequence = session.get_idle_sequence();
    async move {
        let idle = async {
            // The first request must arrive within `client_timeout`.
            tokio::time::sleep(client_timeout.min(idle_timeout)).await;
            if session.get_idle_sequence() != initial_sequence {
                session.wait_until_idle(idle_timeout).await;
            }
        };
        // `run_until_cancelled` would hold `idle` twice, in a task that every connection has.
        tokio::select! {
            () = idle => {}
            () = session.shutdown.cancelled() => {}
        }
    }
}

struct RequestService(Arc<Session>);

impl Service<Request<Incoming>> for RequestService {
    type Response = Response<ResponseBody>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Infallible>> + Send>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let guard = self.0.start_request();
        let (mut head, body) = request.into_parts();
        Box::pin(async move { Ok(dispatch_request(guard, &mut head, body).await) })
    }
}
