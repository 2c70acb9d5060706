//! What a connection's socket, its task and its requests know about one another.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use http::Version;

#[derive(Debug)]
pub(crate) struct Caller {
    address: SocketAddr,
    address_text: OnceLock<Arc<str>>,
    /// The connection is past the limit, and was accepted only to be told so.
    pub(crate) is_excess: bool,
    pub(crate) speaks_http_10: AtomicBool,
    /// Whether closing first discards what the caller is still sending.
    pub(crate) lingers: AtomicBool,
    begun: AtomicU64,
    ended: AtomicU64,
}

impl Caller {
    pub(crate) fn new(address: SocketAddr, is_excess: bool) -> Self {
        Caller {
            address,
            address_text: OnceLock::new(),
            is_excess,
            speaks_http_10: AtomicBool::new(false),
            lingers: AtomicBool::new(true),
            begun: AtomicU64::new(0),
            ended: AtomicU64::new(0),
        }
    }

    /// Formatted once, for all of the connection's lines in the access log.
    pub(crate) fn address(&self) -> Arc<str> {
        let format = || self.address.to_string().into();
        self.address_text.get_or_init(format).clone()
    }

    pub(crate) fn begin_request(self: &Arc<Self>, version: Version) -> InFlight {
        if version == Version::HTTP_10 {
            self.speaks_http_10.store(true, Ordering::Relaxed);
        }
        self.begun.fetch_add(1, Ordering::Relaxed);
        InFlight(self.clone())
    }

    /// How many requests the connection has had, if none is in flight.
    pub(crate) fn idle_after(&self) -> Option<u64> {
        let ended = self.ended.load(Ordering::Relaxed);
        (self.begun.load(Ordering::Relaxed) == ended).then_some(ended)
    }
}

/// Keeps its connection from being closed as idle.
#[derive(Debug)]
pub(crate) struct InFlight(Arc<Caller>);

impl InFlight {
    pub(crate) fn caller(&self) -> &Caller {
        &self.0
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Ordering::Relaxed);
    }
}
