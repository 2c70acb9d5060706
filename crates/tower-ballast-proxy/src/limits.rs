//! How much the proxy takes on, and how much of that is in use.

use std::fmt::Write as _;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Context;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower_ballast::http::{limit_replay_memory, replay_memory_in_use};
#[cfg(feature = "clap")]
use tower_ballast::policy::reading::{parse_duration, parse_size};

use crate::Error;
use crate::workers::Workers;

/// For a head or trailers, in either direction and version. It is also HTTP/1.1's largest buffer.
pub(crate) const MAX_HEAD_BYTES: u32 = 256 << 10;
pub(crate) const MAX_HEADER_LINES: usize = 1_000;
pub(crate) const MAX_STREAMS: u32 = 1_000;
/// What one HTTP/2 stream may receive ahead of its reader.
pub(crate) const STREAM_WINDOW: u32 = 1 << 20;
/// Room for every stream's window, so that those that are not read starve no other.
pub(crate) const CONNECTION_WINDOW: u32 = MAX_STREAMS * STREAM_WINDOW;
/// What one HTTP/2 stream may have waiting to be sent.
pub(crate) const SEND_BUFFER: usize = 128 << 10;

const USUAL_CONNECTIONS: u64 = 10_000;
/// Callers' connections beyond the limit, which are being refused.
const EXCESS_CONNECTIONS: u32 = 64;
/// Upstream connections that wait for their next request, over all endpoints.
const IDLE_CONNECTIONS: u32 = 1_024;
const ADMIN_CONNECTIONS: u32 = 16;
const REPLAY_MEMORY: u64 = 128 << 20;
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// How much the proxy takes on.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, next_help_heading = "Limits"))]
#[non_exhaustive]
pub struct LimitOptions {
    /// Threads that serve requests [default: one for each core]
    #[cfg_attr(feature = "clap", arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024)))]
    pub threads: Option<u16>,
    /// Callers' connections; more get a 503 [default: 10000, or 3/8 of the limit on open files]
    #[cfg_attr(feature = "clap", arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000)))]
    pub max_connections: Option<u32>,
    /// Requests and tunnels in flight; more get a 503 [default: as --max-connections' default]
    #[cfg_attr(feature = "clap", arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000)))]
    pub max_requests: Option<u32>,
    /// Memory for copies of all request bodies; beyond it a body is sent once, without a copy [default: 128MiB]
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", value_parser = parse_size))]
    pub replay_memory: Option<u64>,
    /// How long a peer may read nothing, or a new connection send no request [default: 60s]
    #[cfg_attr(feature = "clap", arg(long, value_name = "TIME", value_parser = time_limit))]
    pub stall_timeout: Option<Duration>,
}

#[cfg(feature = "clap")]
pub(crate) fn time_limit(text: &str) -> Result<Duration, String> {
    let time = parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_millis(1)..=Duration::from_secs(86_400);
    let time = allowed.contains(&time).then_some(time);
    time.ok_or_else(|| "expected a duration from 1ms to 1d".to_owned())
}

/// A number of things that may exist at once.
#[derive(Clone, Debug)]
pub(crate) struct Slots {
    free: Arc<Semaphore>,
    count: u32,
}

impl Slots {
    fn new(count: u32) -> Self {
        let free = Arc::new(Semaphore::new(count as usize));
        Slots { free, count }
    }

    pub(crate) fn take(&self) -> Option<OwnedSemaphorePermit> {
        self.free.clone().try_acquire_owned().ok()
    }

    pub(crate) fn in_use(&self) -> usize {
        self.count as usize - self.free.available_permits()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.free.available_permits() == 0
    }

    pub(crate) async fn all_free(&self) {
        let _ = self.free.acquire_many(self.count).await;
    }
}

/// The limits in force, and how much of each is in use.
#[derive(Debug)]
pub struct Limits {
    pub(crate) connections: Slots,
    pub(crate) excess_connections: Slots,
    pub(crate) requests: Slots,
    pub(crate) upstream_connections: Slots,
    pub(crate) idle_connections: Slots,
    pub(crate) stall_timeout: Duration,
    pub(crate) workers: Workers,
    refusals: AtomicU64,
}

impl LimitOptions {
    /// Puts the limits in force for the whole process, and raises its limit on open files as far as it may.
    ///
    /// With more than one thread it starts them, for as long as the process lasts. With one, requests
    /// are served in the runtime that starts the [`Server`](crate::Server).
    pub fn apply(&self) -> Result<Arc<Limits>, Error> {
        let replay_memory = self.replay_memory.unwrap_or(REPLAY_MEMORY);
        limit_replay_memory(usize::try_from(replay_memory).unwrap_or(usize::MAX));
        // A request takes two descriptors. The rest are for spare connections, the store and logs.
        let usual = (raise_file_limit() / 8 * 3).clamp(1, USUAL_CONNECTIONS) as u32;
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let workers = Workers::start(self.threads.map_or_else(cores, usize::from));
        Ok(Limits::new(
            self.max_connections.unwrap_or(usual),
            self.max_requests.unwrap_or(usual),
            self.stall_timeout.unwrap_or(STALL_TIMEOUT),
            workers.context("cannot start the threads").map_err(Error)?,
        ))
    }
}

/// The usual soft limit of 1,024 open files is kept only for programs that use `select`.
#[cfg(unix)]
fn raise_file_limit() -> u64 {
    use rustix::process::{Resource, getrlimit, setrlimit};
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

#[cfg(not(unix))]
fn raise_file_limit() -> u64 {
    u64::MAX
}

impl Limits {
    fn new(
        connections: u32,
        requests: u32,
        stall_timeout: Duration,
        workers: Workers,
    ) -> Arc<Self> {
        let idle = (connections / 4).clamp(16, IDLE_CONNECTIONS);
        Arc::new(Limits {
            connections: Slots::new(connections),
            excess_connections: Slots::new(EXCESS_CONNECTIONS),
            requests: Slots::new(requests),
            // Beside those in use and the idle ones, some are on their way from one to the other.
            upstream_connections: Slots::new(2 * requests + idle),
            idle_connections: Slots::new(idle),
            stall_timeout,
            workers,
            refusals: AtomicU64::new(0),
        })
    }

    /// For either end of the admin port, which callers must not be able to crowd out.
    pub(crate) fn for_admin() -> Arc<Self> {
        Self::new(
            ADMIN_CONNECTIONS,
            1,
            Duration::from_secs(10),
            Workers::default(),
        )
    }

    pub(crate) fn count_refusal(&self) {
        self.refusals.fetch_add(1, Ordering::Relaxed);
    }

    /// What is in use, in Prometheus' text format.
    pub fn render_metrics(&self) -> String {
        let mut text = String::new();
        for (name, help, value) in [
            (
                "connections",
                "Callers' open connections.",
                self.connections.in_use(),
            ),
            (
                "requests",
                "Requests and tunnels in flight.",
                self.requests.in_use(),
            ),
            (
                "upstream_connections",
                "Open connections to upstreams.",
                self.upstream_connections.in_use(),
            ),
            (
                "replay_bytes",
                "Memory in copies of request bodies.",
                replay_memory_in_use(),
            ),
            ("tasks", "Tasks, on all threads.", self.workers.tasks()),
            (
                "refusals_total",
                "Connections and requests that were past their limit.",
                self.refusals.load(Ordering::Relaxed) as usize,
            ),
        ] {
            let kind = if name.ends_with("_total") {
                "counter"
            } else {
                "gauge"
            };
            let _ = writeln!(text, "# HELP ballast_proxy_{name} {help}");
            let _ = writeln!(
                text,
                "# TYPE ballast_proxy_{name} {kind}\nballast_proxy_{name} {value}"
            );
        }
        text
    }
}
