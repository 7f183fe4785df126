//! The byte stream to a client or an upstream.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

use super::batched_socket::BatchedSocket;

/// The size of a read that inspects a peer's first bytes: enough for most request heads.
const PEEK_BYTES: usize = 4 << 10;

/// TCP under any number of layers of TLS, whose next bytes can be inspected before they are read.
pub struct Stream {
    buffer: BytesMut,
    transport: Transport,
}

enum Transport {
    /// `is_bulk_transfer`: the last read was large, so more data is probably available.
    Tcp { socket: BatchedSocket, is_bulk_transfer: bool },
    /// `deferred_error`: an error that followed data in one read, returned by the next read.
    Tls { session: Box<TlsStream<Stream>>, deferred_error: Option<io::Error> },
}

impl Stream {
    /// The size of a read during a bulk transfer, which amortizes the system call.
    pub const BULK_READ_BYTES: usize = 128 << 10;

    /// Wraps a connected socket.
    pub fn from_tcp(socket: TcpStream) -> Self {
        let socket = BatchedSocket::new(socket);
        Self {
            buffer: BytesMut::new(),
            transport: Transport::Tcp { socket, is_bulk_transfer: false },
        }
    }

    /// Wraps a TLS session whose handshake has completed.
    pub fn from_tls(session: impl Into<TlsStream<Self>>) -> Self {
        let mut session = Box::new(session.into());
        // So that the result of one bulk read leaves in one write.
        let limit = Some(Self::BULK_READ_BYTES);
        match &mut *session {
            TlsStream::Client(client) => client.get_mut().1.set_buffer_limit(limit),
            TlsStream::Server(server) => server.get_mut().1.set_buffer_limit(limit),
        }
        Self {
            buffer: BytesMut::new(),
            transport: Transport::Tls { session, deferred_error: None },
        }
    }

    /// Returns the protocol that the outermost TLS handshake negotiated.
    pub fn get_alpn(&self) -> Option<&[u8]> {
        match &self.transport {
            Transport::Tcp { .. } => None,
            Transport::Tls { session, .. } => session.get_ref().1.alpn_protocol(),
        }
    }

    /// Takes the socket's pending error, such as a reset that arrived after the peer's FIN.
    pub fn take_error(&self) -> Option<io::Error> {
        self.get_socket().take_error()
    }

    /// Waits until a read would complete, and returns whether it would report the end of the
    /// stream. Consumes nothing.
    pub fn poll_is_at_eof(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        if !self.buffer.is_empty() {
            return Poll::Ready(Ok(false));
        }
        match &mut self.transport {
            Transport::Tcp { socket, .. } => socket.poll_is_at_eof(cx),
            Transport::Tls { session, .. } => {
                ready!(poll_session_ready(session, cx))?;
                match ready!(Pin::new(&mut **session).poll_fill_buf(cx)) {
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                        Poll::Ready(Ok(true))
                    }
                    result => Poll::Ready(result.map(<[u8]>::is_empty)),
                }
            }
        }
    }

    fn get_socket(&self) -> &BatchedSocket {
        match &self.transport {
            Transport::Tcp { socket, .. } => socket,
            Transport::Tls { session, .. } => session.get_ref().0.get_socket(),
        }
    }

    /// Returns the bytes that have been received and will be read next.
    pub fn get_buffered(&self) -> &[u8] {
        &self.buffer
    }

    /// Waits for more bytes to be buffered. Returns false at the end of the stream.
    pub async fn fill_buffer(&mut self) -> io::Result<bool> {
        Ok(poll_fn(|cx| self.poll_fill_buffer(cx, PEEK_BYTES)).await? > 0)
    }

    /// Discards the first `count` buffered bytes.
    pub fn consume(&mut self, count: usize) {
        self.buffer.advance(count);
        if self.buffer.is_empty() {
            self.buffer = BytesMut::new();
        }
    }

    /// Prepends `bytes` to the buffer, so that they are read again.
    pub fn unread(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.buffer = [bytes, &self.buffer].concat().as_slice().into();
        }
    }

    /// Closes with a reset, so that the peer cannot mistake a truncated message for a complete one.
    pub fn abort(self) {
        self.get_socket().abort();
    }

    /// Relays bytes both ways until both sides have finished, or one fails.
    pub async fn splice(mut self, mut other: Self) {
        let (mut is_sent, mut is_received) = (false, false);
        let relay = poll_fn(|cx| {
            is_sent = is_sent || self.poll_copy(cx, &mut other)?.is_ready();
            is_received = is_received || other.poll_copy(cx, &mut self)?.is_ready();
            if is_sent && is_received { Poll::Ready(io::Result::Ok(())) } else { Poll::Pending }
        });
        if relay.await.is_err() {
            self.abort();
            other.abort();
        }
    }

    /// Unlike `tokio::io::copy`, this holds no buffer while the stream is idle. A closed `sink` is not
    /// an error, because its final bytes may still be in transit in the other direction.
    fn poll_copy(&mut self, cx: &mut Context<'_>, sink: &mut Self) -> Poll<io::Result<()>> {
        let mut sink = Pin::new(sink);
        loop {
            if !self.buffer.is_empty() {
                let Ok(written) = ready!(sink.as_mut().poll_write(cx, &self.buffer)) else { break };
                self.consume(written);
            } else if ready!(sink.as_mut().poll_flush(cx)).is_err()
                || ready!(self.poll_fill_buffer(cx, Self::BULK_READ_BYTES))? == 0
            {
                _ = ready!(sink.poll_shutdown(cx));
                break;
            }
        }
        Poll::Ready(Ok(()))
    }

    fn get_writer(self: Pin<&mut Self>) -> Pin<&mut (dyn AsyncWrite + Unpin)> {
        Pin::new(match &mut self.get_mut().transport {
            Transport::Tcp { socket, .. } => socket,
            Transport::Tls { session, .. } => &mut **session,
        })
    }

    fn poll_fill_buffer(&mut self, cx: &mut Context<'_>, size: usize) -> Poll<io::Result<usize>> {
        self.buffer.reserve(size);
        let read = pin!(self.transport.read_buf(&mut self.buffer)).poll(cx);
        self.consume(0);
        read
    }
}

/// Waits until a read from `session` may complete. hyper tries several reads for each that
/// succeeds, and rustls needs four times as long to find that the socket has no data.
fn poll_session_ready(session: &TlsStream<Stream>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
    let (stream, state) = session.get_ref();
    if !state.wants_read() || !stream.buffer.is_empty() {
        return Poll::Ready(Ok(()));
    }
    match &stream.transport {
        Transport::Tcp { socket, .. } => socket.poll_read_ready(cx),
        Transport::Tls { .. } => Poll::Ready(Ok(())),
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.buffer.is_empty() {
            // rustls reads one record at a time, which in a download is mostly system calls.
            let is_bulk_transfer =
                matches!(self.transport, Transport::Tcp { is_bulk_transfer: true, .. });
            if !is_bulk_transfer || buf.remaining() >= Self::BULK_READ_BYTES / 4 {
                return Pin::new(&mut self.transport).poll_read(cx, buf);
            }
            ready!(self.poll_fill_buffer(cx, Self::BULK_READ_BYTES))?;
        }
        let count = self.buffer.len().min(buf.remaining());
        buf.put_slice(&self.buffer[..count]);
        self.consume(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Transport {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.get_mut() {
            Self::Tcp { socket, is_bulk_transfer } => {
                let capacity = buf.remaining();
                let read = Pin::new(socket).poll_read(cx, buf);
                *is_bulk_transfer = capacity - buf.remaining() >= PEEK_BYTES;
                read
            }
            Self::Tls { session, deferred_error } => {
                if let Some(error) = deferred_error.take() {
                    return Poll::Ready(Err(error));
                }
                ready!(poll_session_ready(session, cx))?;
                // A read yields one record, so continue while the records are large.
                let capacity = buf.remaining();
                loop {
                    let before = buf.remaining();
                    match Pin::new(&mut **session).poll_read(cx, buf) {
                        Poll::Ready(Ok(()))
                            if before - buf.remaining() >= PEEK_BYTES && buf.remaining() > 0 =>
                        {
                            continue;
                        }
                        // Closing without close_notify is routine; HTTP framing detects truncation.
                        Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                        }
                        read if before == capacity => return read,
                        Poll::Ready(Err(error)) => *deferred_error = Some(error),
                        Poll::Ready(Ok(())) | Poll::Pending => {}
                    }
                    return Poll::Ready(Ok(()));
                }
            }
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_writer().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_writer().poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_writer().poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_writer().poll_shutdown(cx)
    }
}
