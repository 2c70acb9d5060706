//! A caller's connection, which is closed so that a whole reply arrives and a cut one shows.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

use super::caller::Caller;
use super::wire::Wire;

/// A caller that has sent nothing for this long has finished its upload.
const LINGER_GAP: Duration = Duration::from_secs(1);

pub(crate) struct Socket {
    wire: Wire,
    caller: Arc<Caller>,
    /// HTTP/1.0 has no chunks, so a reply of unknown length ends where its connection does. For such
    /// a caller, every end but an orderly shutdown is made a reset, even the death of the process.
    resets: bool,
    lingering: Option<Lingering>,
}

struct Lingering {
    gap: Pin<Box<Sleep>>,
    until: Instant,
}

impl Socket {
    pub(crate) fn new(wire: Wire, caller: Arc<Caller>) -> Self {
        Socket {
            wire,
            caller,
            resets: false,
            lingering: None,
        }
    }

    fn reset_on_close(&mut self, resets: bool) -> io::Result<Pin<&mut Wire>> {
        if resets != self.resets {
            self.wire.reset_on_close(resets)?;
            self.resets = resets;
        }
        Ok(Pin::new(&mut self.wire))
    }

    fn writer(&mut self) -> io::Result<Pin<&mut Wire>> {
        self.reset_on_close(self.caller.speaks_http_10.load(Ordering::Relaxed))
    }

    /// Discards what the caller is still sending. Closing on unread data resets the connection,
    /// which can destroy the reply before it is read (RFC 9112, 9.6).
    fn poll_linger(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Lingering { gap, until } = self.lingering.get_or_insert_with(|| Lingering {
            gap: Box::pin(sleep(LINGER_GAP)),
            until: Instant::now() + self.wire.stall_timeout(),
        });
        let mut scrap = [0; 16 << 10];
        while Instant::now() < *until {
            let mut scrap = ReadBuf::new(&mut scrap);
            match Pin::new(&mut self.wire).poll_read(cx, &mut scrap) {
                Poll::Ready(Ok(())) if !scrap.filled().is_empty() => {
                    gap.as_mut().reset(Instant::now() + LINGER_GAP);
                }
                Poll::Ready(_) => break,
                Poll::Pending => return gap.as_mut().poll(cx),
            }
        }
        Poll::Ready(())
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.wire).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.writer()?.poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.writer()?.poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.wire.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.wire).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.lingering.is_none() {
            ready!(self.reset_on_close(false)?.poll_shutdown(cx))?;
        }
        if self.caller.lingers.load(Ordering::Relaxed) {
            ready!(self.poll_linger(cx));
        }
        Poll::Ready(Ok(()))
    }
}
