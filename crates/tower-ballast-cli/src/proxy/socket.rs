//! A caller's connection, which is reset where a plain close would make a cut reply look whole.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// HTTP/1.0 has no chunks, so a reply of unknown length ends where its connection does. For such a
/// caller, every end but an orderly shutdown is made a reset, even the death of the process.
pub(super) struct Socket {
    stream: TcpStream,
    speaks_http_10: Arc<AtomicBool>,
    resets: bool,
}

impl Socket {
    pub(super) fn new(stream: TcpStream, speaks_http_10: Arc<AtomicBool>) -> Self {
        // Failing means that the peer is gone, which serving it will find.
        let _ = stream.set_nodelay(true);
        Socket {
            stream,
            speaks_http_10,
            resets: false,
        }
    }

    fn reset_on_close(&mut self, resets: bool) -> io::Result<Pin<&mut TcpStream>> {
        if resets != self.resets {
            #[allow(deprecated, reason = "only a linger above zero blocks")]
            self.stream.set_linger(resets.then_some(Duration::ZERO))?;
            self.resets = resets;
        }
        Ok(Pin::new(&mut self.stream))
    }

    fn writer(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        self.reset_on_close(self.speaks_http_10.load(Ordering::Relaxed))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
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
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.reset_on_close(false)?.poll_shutdown(cx)
    }
}
