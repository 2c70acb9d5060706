//! What the operator asks of a running proxy.

use std::io;

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlBreak, CtrlC, CtrlShutdown, ctrl_break, ctrl_c, ctrl_shutdown};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Order {
    Stop,
    Reload,
    #[cfg_attr(windows, expect(dead_code, reason = "Windows has no signal for it"))]
    ReopenLog,
}

/// Ctrl-C, SIGTERM, SIGHUP and SIGUSR1. They are caught from the moment that this is made.
#[derive(Debug)]
pub(crate) struct Signals(
    #[cfg(unix)] (Signal, Signal, Signal, Signal),
    #[cfg(windows)] (CtrlC, CtrlShutdown, CtrlBreak),
);

impl Signals {
    pub(crate) fn catch() -> io::Result<Self> {
        #[cfg(unix)]
        let streams = (
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
            signal(SignalKind::user_defined1())?,
        );
        #[cfg(windows)]
        let streams = (ctrl_c()?, ctrl_shutdown()?, ctrl_break()?);
        Ok(Signals(streams))
    }

    pub(crate) async fn next(&mut self) -> Order {
        let (interrupt, terminate, hang_up) = (&mut self.0.0, &mut self.0.1, &mut self.0.2);
        #[cfg(unix)]
        let reopen = async {
            self.0.3.recv().await;
            Order::ReopenLog
        };
        #[cfg(windows)]
        let reopen = std::future::pending();
        tokio::select! {
            _ = interrupt.recv() => Order::Stop,
            _ = terminate.recv() => Order::Stop,
            _ = hang_up.recv() => Order::Reload,
            order = reopen => order,
        }
    }

    pub(crate) async fn stop(&mut self) {
        while self.next().await != Order::Stop {}
    }
}
