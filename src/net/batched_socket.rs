//! A TCP socket whose small writes are flushed together with those of other sockets.
//!
//! A busy thread that alternates between its own code and the kernel's runs both with cold caches,
//! and wakes its peers once for each message. So a small write is buffered until the tasks that are
//! already runnable have run. No timer is involved, and a single write is flushed immediately.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::deferred_error::DeferredError;

/// The idle time before the first TCP keepalive probe, which is below common NAT timeouts.
const KEEPALIVE_IDLE_TIME: Duration = Duration::from_mins(1);
/// The largest write that is batched. Copying a larger one would cost more than it saves.
const MAX_BATCHED_BYTES: usize = 4 << 10;

type Batch = Mutex<Vec<Arc<Mutex<SocketState>>>>;

thread_local! {
    /// The sockets that this thread has written to since its last batch was flushed.
    static BATCH: RefCell<Weak<Batch>> = RefCell::default();
}

/// A connected socket. Accepted bytes are sent even after a drop, if the kernel's buffer has
/// space. If it has none, the writer is woken and its next flush waits.
pub struct BatchedSocket(Arc<Mutex<SocketState>>);

struct SocketState {
    tcp: TcpStream,
    unsent: Vec<u8>,
    /// The task that wrote `unsent`, while that waits in a batch.
    writer: Option<Waker>,
    /// The error of a batched write. The kernel reports a reset once, and the reader needs it too.
    write_error: DeferredError,
}

impl BatchedSocket {
    pub fn new(tcp: TcpStream) -> Self {
        // Probes find dead peers, and keep the NAT mapping of a queued request alive.
        let keepalive = TcpKeepalive::new().with_time(KEEPALIVE_IDLE_TIME);
        // These fail only on a socket that is already dead, which the first read reports.
        _ = SockRef::from(&tcp).set_tcp_keepalive(&keepalive);
        _ = tcp.set_nodelay(true);
        Self(Arc::new(Mutex::new(SocketState {
            tcp,
            unsent: Vec::new(),
            writer: None,
            write_error: DeferredError::default(),
        })))
    }

    /// Takes the pending error of a batched write or of the kernel's socket.
    pub fn take_error(&self) -> Option<io::Error> {
        let state = self.0.lock();
        state.write_error.get_error().or_else(|| state.tcp.take_error().unwrap_or_else(Some))
    }

    /// Waits until a read may complete.
    pub fn poll_read_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.lock().tcp.poll_read_ready(cx)
    }

    /// Waits until a read would complete, and returns whether it would report the end.
    pub fn poll_is_at_eof(&self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        self.0.lock().tcp.poll_peek(cx, &mut ReadBuf::new(&mut [0])).map_ok(|count| count == 0)
    }

    /// Makes the socket close with a reset.
    pub fn abort(&self) {
        _ = self.0.lock().tcp.set_zero_linger();
    }

    fn join_batch(&self) {
        let batch = BATCH.with_borrow_mut(|current| {
            current.upgrade().unwrap_or_else(|| {
                let batch = Arc::default();
                *current = Arc::downgrade(&batch);
                batch
            })
        });
        let mut sockets = batch.lock();
        sockets.push(self.0.clone());
        if sockets.len() == 1 {
            let batch = batch.clone();
            tokio::spawn(tokio::task::unconstrained(async move {
                let sockets = std::mem::take(&mut *batch.lock());
                sockets.iter().for_each(|socket| socket.lock().flush_batched_write());
            }));
        }
    }
}

impl SocketState {
    fn flush_batched_write(&mut self) {
        let Some(writer) = self.writer.take() else { return };
        if let Poll::Ready(Err(error)) = self.poll_send(&mut Context::from_waker(&writer)) {
            self.write_error.set_error(&error);
            writer.wake();
        }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            let sent = ready!(Pin::new(&mut self.tcp).poll_write(cx, &self.unsent))?;
            self.unsent = self.unsent[sent..].to_vec();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for BatchedSocket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let SocketState { tcp, write_error, .. } = &mut *self.0.lock();
        write_error.poll_read(tcp, cx, buf)
    }
}

impl AsyncWrite for BatchedSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let (mut state, size) = (self.0.lock(), slices.iter().map(|slice| slice.len()).sum());
        if size > MAX_BATCHED_BYTES || !state.unsent.is_empty() {
            ready!(state.poll_send(cx))?;
            return Pin::new(&mut state.tcp).poll_write_vectored(cx, slices);
        }
        state.unsent = Vec::with_capacity(size);
        slices.iter().for_each(|slice| state.unsent.extend_from_slice(slice));
        state.writer = Some(cx.waker().clone());
        self.join_batch();
        Poll::Ready(Ok(size))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        if state.writer.is_some() { Poll::Ready(Ok(())) } else { state.poll_send(cx) }
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        ready!(state.poll_send(cx))?;
        Pin::new(&mut state.tcp).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    async fn create_socket_pair() -> (BatchedSocket, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let local = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (BatchedSocket::new(local), listener.accept().await.unwrap().0)
    }

    #[tokio::test]
    async fn accepted_bytes_are_sent_after_a_drop() {
        let ((mut local, mut remote), mut received) = (create_socket_pair().await, String::new());
        local.write_all(b"final bytes").await.unwrap();
        drop(local);
        remote.read_to_string(&mut received).await.unwrap();
        assert_eq!(received, "final bytes");
    }

    #[tokio::test]
    async fn a_full_send_buffer_loses_and_reorders_nothing() {
        let ((mut local, mut remote), mut sent, mut received) =
            (create_socket_pair().await, Vec::new(), Vec::new());
        while local.0.lock().unsent.is_empty() {
            let chunk = [sent.len() as u8; MAX_BATCHED_BYTES - 1];
            local.write_all(&chunk).await.unwrap();
            sent.extend(chunk);
            while local.0.lock().writer.is_some() {
                tokio::task::yield_now().await;
            }
        }
        let write = async {
            for chunk in [&b"small"[..], b"next", &[7; MAX_BATCHED_BYTES + 1], b"last"] {
                local.write_all(chunk).await?;
                sent.extend(chunk);
            }
            local.shutdown().await
        };
        tokio::try_join!(write, remote.read_to_end(&mut received)).unwrap();
        assert!(received == sent);
    }

    #[tokio::test]
    async fn a_reset_during_a_batched_write_is_not_read_as_eof() {
        let (mut local, remote) = create_socket_pair().await;
        remote.set_zero_linger().unwrap();
        drop(remote);
        while local.0.lock().write_error.get_error().is_none() {
            local.write_all(b"probe").await.unwrap();
            while local.0.lock().writer.is_some() {
                tokio::task::yield_now().await;
            }
        }
        assert!(local.read(&mut [0]).await.is_err());
    }
}
