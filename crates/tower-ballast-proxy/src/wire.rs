//! A TCP connection, to a caller or an upstream, that cannot wait for ever on its peer.

use std::io::{self, IoSlice, Write as _};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Sleep, sleep};
use tower_ballast::idempotency::Lease;

use crate::lock;

/// After this much silence the system starts asking whether the peer still exists.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

/// Up to this many bytes, joining the slices and one `send` cost less than a `writev`.
const JOINED_BYTES: usize = 1024;

/// A connection with or without TLS.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// The leases of the keyed calls that are using a connection. A process can freeze between the stack's
/// check and the write, so they are checked once more here, as late as can be.
#[derive(Clone, Default)]
pub(crate) struct KeyLeases(Arc<Mutex<Vec<Weak<Lease>>>>);

impl KeyLeases {
    /// Adds the lease of the call in hand, for as long as the result is kept.
    pub(crate) fn add_current(&self) -> Option<Arc<Lease>> {
        let lease = Arc::new(Lease::current()?);
        lock(&self.0).push(Arc::downgrade(&lease));
        Some(lease)
    }

    pub(crate) fn has_lapsed(&self) -> bool {
        let mut leases = lock(&self.0);
        leases.retain(|lease| lease.strong_count() > 0);
        leases
            .iter()
            .filter_map(Weak::upgrade)
            .any(|lease| !lease.holds())
    }
}

pub(crate) struct Wire {
    stream: TcpStream,
    stall_timeout: Duration,
    /// Runs while a write makes no progress.
    stalled: Option<Pin<Box<Sleep>>>,
    upstream: Option<Hearing>,
    key_leases: Option<KeyLeases>,
    _slot: OwnedSemaphorePermit,
}

/// A server may refuse an upload and close. The write then fails, with the answer still unread.
struct Hearing {
    reads: Arc<AtomicU64>,
    write_error: Option<io::ErrorKind>,
    ended: bool,
}

impl Wire {
    pub(crate) fn new(
        stream: TcpStream,
        stall_timeout: Duration,
        slot: OwnedSemaphorePermit,
    ) -> Self {
        // Failing means that the peer is gone, which using the connection will find.
        let _ = stream.set_nodelay(true);
        let _ = SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE);
        Wire {
            stream,
            stall_timeout,
            stalled: None,
            upstream: None,
            key_leases: None,
            _slot: slot,
        }
    }

    /// Holds back a write's error until all that the peer sent has been read, and counts the reads.
    pub(crate) fn hearing_out(mut self, reads: Arc<AtomicU64>) -> Self {
        self.upstream = Some(Hearing {
            reads,
            write_error: None,
            ended: false,
        });
        self
    }

    /// Nothing is written while a lease that is put in the result has lapsed.
    pub(crate) fn key_leases(&mut self) -> KeyLeases {
        self.key_leases.get_or_insert_default().clone()
    }

    fn check_lease(&self) -> io::Result<()> {
        match self.key_leases.as_ref().is_some_and(KeyLeases::has_lapsed) {
            true => Err(io::Error::other(
                "the lease on the idempotency key has lapsed",
            )),
            false => Ok(()),
        }
    }

    pub(crate) fn stall_timeout(&self) -> Duration {
        self.stall_timeout
    }

    pub(crate) fn reset_on_close(&self, resets: bool) -> io::Result<()> {
        SockRef::from(&self.stream).set_linger(resets.then_some(Duration::ZERO))
    }

    fn watch_write(
        &mut self,
        cx: &mut Context<'_>,
        written: Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        match (written, &mut self.upstream) {
            (Poll::Ready(Err(error)), Some(hearing)) if !hearing.ended => {
                hearing.write_error.get_or_insert(error.kind());
            }
            (Poll::Pending, _) => {}
            (done, _) => {
                self.stalled = None;
                return done;
            }
        }
        let limit = self.stall_timeout;
        let stalled = self.stalled.get_or_insert_with(|| Box::pin(sleep(limit)));
        ready!(stalled.as_mut().poll(cx));
        let message = format!("the peer read nothing for {limit:?}");
        Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, message)))
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        let read = ready!(Pin::new(&mut self.stream).poll_read(cx, buffer));
        if let Some(hearing) = &mut self.upstream {
            hearing.reads.fetch_add(1, Ordering::Relaxed);
            hearing.ended = room > 0 && buffer.remaining() == room;
            // The system reports a reset once. The write took it, and a cut reply must not look whole.
            let reset = hearing
                .write_error
                .filter(|kind| *kind != io::ErrorKind::BrokenPipe);
            if let Some(kind) = reset.filter(|_| hearing.ended) {
                return Poll::Ready(Err(kind.into()));
            }
        }
        Poll::Ready(read)
    }
}

impl AsyncWrite for Wire {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.check_lease()?;
        let written = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.watch_write(cx, written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if slices.iter().map(|slice| slice.len()).sum::<usize>() <= JOINED_BYTES {
            let mut joined = [0; JOINED_BYTES];
            let length = (&mut joined[..]).write_vectored(slices)?;
            return self.poll_write(cx, &joined[..length]);
        }
        self.check_lease()?;
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        self.watch_write(cx, written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
