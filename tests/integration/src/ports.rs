//! Ports for servers that are told where to listen.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::process::geteuid;

/// Below those that the kernel hands out, which it could give away again while a server starts.
const PORTS: Range<u16> = 20_000..32_000;

/// A loopback address that nothing listens on, and that no other test has lately been given.
pub fn free_addr() -> SocketAddr {
    let path = std::env::temp_dir().join(format!("ballast-ports-{}", geteuid().as_raw()));
    let mut options = File::options();
    let turn = options
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path);
    let turn = turn.expect("the temporary folder is writable");
    turn.lock().expect("the file can be locked");

    let mut last = [0; 2];
    turn.read_at(&mut last, 0).expect("the file is readable");
    let after = u16::from_le_bytes(last).clamp(PORTS.start, PORTS.end - 1) + 1;
    let addr = (after..PORTS.end)
        .chain(PORTS)
        .map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)))
        .find(|addr| TcpListener::bind(addr).is_ok())
        .expect("a free port");
    turn.write_all_at(&addr.port().to_le_bytes(), 0)
        .expect("the file is writable");
    addr
}
