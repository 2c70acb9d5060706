//! A TCP proxy that breaks chosen exchanges, whatever the protocol.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

/// What happens to a request. Each fault ends its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The request is held back, and the connection is reset.
    Reset,
    /// The request is held back, and nothing is said until the client hangs up.
    Stall,
    /// The request is delivered. Once the server replies, the connection is reset.
    LoseReply,
    /// The request is delivered. The reply is held back until the client hangs up.
    StallReply,
    /// The request is delivered. The client gets the HTTP head and this many bytes of the body.
    CutBody(usize),
}

/// Forwards a loopback port to a server, until dropped.
///
/// A fault strikes when a client sends its *marker*, such as `b"PUT /"` or `b"COMMIT"`, within one
/// read. The empty marker matches anything.
#[derive(Debug)]
pub struct FaultProxy {
    addr: SocketAddr,
    plan: Shared,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl FaultProxy {
    /// Starts it, with no fault planned.
    pub fn start(upstream: SocketAddr) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").expect("a free port");
        listener
            .set_nonblocking(true)
            .expect("a non-blocking socket");
        let addr = listener.local_addr().expect("a bound address");
        let plan = Shared::default();
        let (stop, stopped) = oneshot::channel();
        let accepting = accept(listener, upstream, plan.clone());
        let thread = thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_io()
                .build();
            let runtime = runtime.expect("a runtime");
            runtime.spawn(accepting);
            let _ = runtime.block_on(stopped);
        });
        Self {
            addr,
            plan,
            running: Some((stop, thread)),
        }
    }

    /// Where it listens.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    /// `http://` and the address, with no final slash.
    pub fn http_url(&self) -> String {
        format!("http://{}", self.addr)
    }

    /// Plans one fault, on any connection, open or new. Faults strike in the order planned.
    pub fn once(&self, marker: &[u8], fault: Fault) {
        self.plan.lock().queue.push_back(Trap {
            marker: marker.to_vec(),
            fault,
        });
    }

    /// Gives `share` of new connections one of `faults`, drawn from `seed`.
    pub fn share_of_connections(&self, share: f64, seed: u64, marker: &[u8], faults: &[Fault]) {
        self.plan.lock().by_connection = Some(Lottery::new(share, seed, marker, faults));
    }

    /// Gives `share` of the requests that contain `marker` one of `faults`, drawn from `seed`.
    pub fn share_of_requests(&self, share: f64, seed: u64, marker: &[u8], faults: &[Fault]) {
        self.plan.lock().by_request = Some(Lottery::new(share, seed, marker, faults));
    }

    /// Forgets planned faults. A connection that has drawn one keeps it.
    pub fn heal(&self) {
        let mut plan = self.plan.lock();
        plan.queue.clear();
        (plan.by_connection, plan.by_request) = (None, None);
    }

    /// The faults that have struck, in order.
    pub fn struck(&self) -> Vec<Fault> {
        self.plan.lock().struck.clone()
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> usize {
        self.plan.lock().connections
    }

    /// How often clients have sent `marker` within the first 4 KiB of a read, delivered or not.
    pub fn count_sent(&self, marker: &[u8]) -> usize {
        let plan = self.plan.lock();
        plan.sent
            .iter()
            .filter(|bytes| find(bytes, marker).is_some())
            .count()
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

#[derive(Clone, Debug)]
struct Trap {
    marker: Vec<u8>,
    fault: Fault,
}

#[derive(Debug)]
struct Lottery {
    share: f64,
    rng: StdRng,
    marker: Vec<u8>,
    faults: Vec<Fault>,
}

impl Lottery {
    fn new(share: f64, seed: u64, marker: &[u8], faults: &[Fault]) -> Self {
        Self {
            share,
            rng: StdRng::seed_from_u64(seed),
            marker: marker.to_vec(),
            faults: faults.to_vec(),
        }
    }

    fn draw(&mut self) -> Option<Fault> {
        let hit = self.rng.random_bool(self.share);
        hit.then(|| self.faults.choose(&mut self.rng).copied())?
    }
}

#[derive(Debug, Default)]
struct Plan {
    queue: VecDeque<Trap>,
    by_connection: Option<Lottery>,
    by_request: Option<Lottery>,
    struck: Vec<Fault>,
    connections: usize,
    sent: Vec<Vec<u8>>,
}

impl Plan {
    fn draw_for_connection(&mut self) -> Option<Trap> {
        self.connections += 1;
        let lottery = self.by_connection.as_mut()?;
        Some(Trap {
            fault: lottery.draw()?,
            marker: lottery.marker.clone(),
        })
    }

    fn fault_for(&mut self, request: &[u8], drawn: &mut Option<Trap>) -> Option<Fault> {
        let holds = |marker: &[u8]| find(request, marker).is_some();
        let matches = |trap: &mut Trap| holds(&trap.marker);
        let fault = match self
            .queue
            .pop_front_if(matches)
            .or_else(|| drawn.take_if(matches))
        {
            Some(trap) => trap.fault,
            None => self
                .by_request
                .as_mut()
                .filter(|lottery| holds(&lottery.marker))?
                .draw()?,
        };
        self.struck.push(fault);
        Some(fault)
    }
}

#[derive(Clone, Debug, Default)]
struct Shared(Arc<Mutex<Plan>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Plan> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The position just past the first `marker` in `bytes`.
fn find(bytes: &[u8], marker: &[u8]) -> Option<usize> {
    if marker.is_empty() {
        return Some(0);
    }
    let start = bytes
        .windows(marker.len())
        .position(|window| window == marker)?;
    Some(start + marker.len())
}

async fn accept(listener: std::net::TcpListener, upstream: SocketAddr, plan: Shared) {
    let listener = TcpListener::from_std(listener).expect("a listener");
    while let Ok((mut client, _)) = listener.accept().await {
        let plan = plan.clone();
        let drawn = plan.lock().draw_for_connection();
        tokio::spawn(async move {
            if relay(&mut client, upstream, &plan, drawn).await.is_err() {
                // Closing with no linger sends a reset.
                let _ = client.set_zero_linger();
            }
        });
    }
}

/// Relays one connection. An error means that the client is to be reset.
async fn relay(
    client: &mut TcpStream,
    upstream: SocketAddr,
    plan: &Shared,
    mut drawn: Option<Trap>,
) -> io::Result<()> {
    let reset = || Err(io::ErrorKind::ConnectionReset.into());
    let mut server = TcpStream::connect(upstream).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut request, mut reply) = (vec![0; 64 << 10], vec![0; 64 << 10]);
    let mut fault = None;
    let mut held = Vec::new();
    loop {
        tokio::select! {
            read = client.read(&mut request) => {
                let request = &request[..read?];
                if request.is_empty() {
                    return Ok(());
                }
                plan.lock().sent.push(request[..request.len().min(4096)].to_vec());
                fault = fault.or_else(|| plan.lock().fault_for(request, &mut drawn));
                match fault {
                    Some(Fault::Reset) => return reset(),
                    Some(Fault::Stall) => break,
                    _ => server.write_all(request).await?,
                }
            }
            read = server.read(&mut reply) => {
                let reply = &reply[..read?];
                match fault {
                    _ if reply.is_empty() => return client.write_all(&held).await,
                    // An interim reply: the request is not complete yet.
                    _ if reply == b"HTTP/1.1 100 Continue\r\n\r\n" => client.write_all(reply).await?,
                    Some(Fault::LoseReply) => return reset(),
                    Some(Fault::StallReply) => break,
                    Some(Fault::CutBody(keep)) => {
                        held.extend_from_slice(reply);
                        let cut = find(&held, b"\r\n\r\n").and_then(|head| held.get(..head + keep));
                        if let Some(cut) = cut {
                            return client.write_all(cut).await;
                        }
                    }
                    _ => client.write_all(reply).await?,
                }
            }
        }
    }
    tokio::io::copy(client, &mut tokio::io::sink())
        .await
        .map(drop)
}
