//! What an HTTP client's error says about a call.

use std::error::Error as StdError;
use std::io;

use futures_util::FutureExt;
use http::Request;
use hyper_util::client::legacy;
use hyper_util::client::legacy::connect::{CaptureConnection, capture_connection};
use tokio::task::coop::unconstrained;

use super::NotSent;
use crate::outcome::{Category, Effect, Error, Failure, causes};

/// Shows whether hyper-util's client has found a connection for a request.
pub(super) struct ConnectionWatch(CaptureConnection);

impl ConnectionWatch {
    /// `F` is the future of the client. Any but hyper-util's own may send what this cannot see.
    #[inline]
    pub(super) fn start<F, B>(request: &mut Request<B>) -> Option<Self> {
        (typeid::of::<F>() == typeid::of::<legacy::ResponseFuture>()).then(|| {
            // A capture of the caller's own takes the place of this one.
            let callers = std::mem::take(request.extensions_mut());
            let capture = capture_connection(request);
            request.extensions_mut().extend(callers);
            Self(capture)
        })
    }

    /// Whether the request is certainly unsent. The wait also ends if the capture was dropped.
    pub(super) fn is_connecting(&mut self) -> bool {
        let connected = unconstrained(self.0.wait_for_connection_metadata());
        connected.now_or_never().is_none()
    }
}

/// `None` leaves the default, which knows I/O errors and nested calls.
pub(super) fn classify(error: &Error) -> Option<Failure> {
    let source = error.source()?;
    for cause in causes(source) {
        #[cfg(feature = "tonic-014")]
        if cause.is::<tonic::ConnectError>() {
            return Some(connecting(source));
        } else if cause.is::<tonic::TimeoutExpired>() {
            return Some(Failure::from_code(Failure::TIMEOUT));
        }
        if cause.is::<Error>() {
            return None;
        } else if let Some(unsent) = cause.downcast_ref::<NotSent>() {
            return unsent.failure.clone().or_else(|| Some(connecting(source)));
        } else if let Some(client) = cause.downcast_ref::<legacy::Error>() {
            if client.is_connect() {
                return Some(connecting(source));
            } else if client.to_string().ends_with("(Canceled)") {
                // The connection closed first, and gave the request back unwritten.
                return Some(Failure::from_code("ConnectError"));
            } else if client.source().is_none() {
                return Some(invalid_request().with_effect(Effect::NotApplied));
            }
        } else if let Some(hyper) = cause.downcast_ref::<hyper::Error>() {
            return Some(exchanging(hyper));
        }
    }
    None
}

/// Nothing has been sent yet. Only the network's faults pass; a bad URL or certificate stays.
fn connecting(error: &(dyn StdError + 'static)) -> Failure {
    use io::ErrorKind::{ConnectionRefused, InvalidData, InvalidInput, Other};

    let io_errors = causes(error).filter_map(|cause| cause.downcast_ref::<io::Error>());
    let is_lookup = || causes(error).any(|cause| cause.to_string().starts_with("dns error"));
    match io_errors.map(io::Error::kind).last() {
        Some(ConnectionRefused) => Failure::from_code(Failure::CONNECTION_REFUSED),
        // How TLS libraries report a certificate or a handshake that they reject.
        Some(InvalidData) => Failure::permanent("TlsError").with_category(Category::Connection),
        Some(Other) if is_lookup() => Failure::from_code("ConnectError"),
        None | Some(Other | InvalidInput) => invalid_request(),
        Some(_) => Failure::from_code("ConnectError"),
    }
    .with_effect(Effect::NotApplied)
}

fn exchanging(error: &hyper::Error) -> Failure {
    // On HTTP/2 hyper drops a request body's error and resets the stream, which is all that shows.
    let reset_by_us =
        || causes(error).any(|cause| cause.to_string().starts_with("stream error sent by user"));
    if was_not_processed(error) {
        Failure::from_code("RefusedStream")
    } else if error.is_user() || reset_by_us() {
        // Mostly a request body that failed, which is no fault of the backend's.
        invalid_request()
    } else if error.is_parse() {
        Failure::permanent("InvalidResponse").with_category(Category::Server)
    } else if error.is_timeout() {
        Failure::from_code(Failure::TIMEOUT)
    } else {
        Failure::from_code(Failure::CONNECTION_RESET)
    }
}

/// Whether an HTTP/2 server has promised that it did nothing with the request (RFC 9113, 8.7).
fn was_not_processed(error: &hyper::Error) -> bool {
    let http2 = causes(error).find_map(|cause| cause.downcast_ref::<h2::Error>());
    http2.is_some_and(|error| {
        let refused = error.is_reset() && error.reason() == Some(h2::Reason::REFUSED_STREAM);
        // h2 gives a `GOAWAY`, whatever its code, only to the streams that the server has not taken.
        error.is_remote() && (refused || error.is_go_away())
    })
}

fn invalid_request() -> Failure {
    Failure::permanent("InvalidRequest").with_category(Category::Client)
}
