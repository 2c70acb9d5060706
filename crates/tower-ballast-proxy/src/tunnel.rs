//! A connection that has switched protocols, whose bytes are passed on unread.

use std::io;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering;
use std::time::Duration;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, split};
use tokio::time::timeout;
use tower::BoxError;

use super::access_log::Ending;
use super::delivery::Exchange;

/// A caller's request to switch protocols.
pub(crate) struct Offer {
    pub(crate) caller: OnUpgrade,
    pub(crate) consent_ended: Pin<Box<dyn Future<Output = ()> + Send>>,
}

pub(crate) fn open(offer: Offer, upstream: OnUpgrade, mut exchange: Exchange) {
    // Closing one direction must not discard what comes in the other.
    exchange
        .in_flight
        .caller()
        .lingers
        .store(false, Ordering::Relaxed);
    tokio::spawn(async move {
        let ended = tokio::select! {
            ended = join(offer.caller, upstream, exchange.stall_timeout) => ended,
            () = offer.consent_ended => Err("consent is no longer in force".into()),
        };
        if let Some(entry) = &mut exchange.entry {
            entry.ended(if ended.is_ok() {
                Ending::Complete
            } else {
                Ending::Cut
            });
        }
        if let Err(error) = ended {
            tracing::debug!(%error, "a tunnel ended early");
        }
        drop(exchange);
    });
}

/// Once one side has closed, the other has `closing_time` to finish.
async fn join(
    caller: OnUpgrade,
    upstream: OnUpgrade,
    closing_time: Duration,
) -> Result<(), BoxError> {
    let (caller, upstream) = tokio::try_join!(caller, upstream)?;
    let (from_caller, to_caller) = split(TokioIo::new(caller));
    let (from_upstream, to_upstream) = split(TokioIo::new(upstream));
    let mut up = pin!(pass(from_caller, to_upstream));
    let mut down = pin!(pass(from_upstream, to_caller));
    tokio::select! {
        ended = &mut up => { ended?; timeout(closing_time, down).await?? }
        ended = &mut down => { ended?; timeout(closing_time, up).await?? }
    }
    Ok(())
}

async fn pass(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    copy(&mut from, &mut to).await?;
    // Failing means that the peer has closed already.
    let _ = to.shutdown().await;
    Ok(())
}
