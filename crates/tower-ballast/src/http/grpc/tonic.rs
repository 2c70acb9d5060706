//! Our errors as tonic's `Status`.

use std::sync::Arc;

use http::Response;
use http_body_util::BodyExt;
use tonic::Status;

use super::{GRPC, annotate, translate};
use crate::http::Body;
use crate::outcome::{Error, ErrorKind};

/// Lets a handler pass a nested call's error on with `?`.
impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let mut status = status_of(&error, error.to_handler_response());
        status.set_source(Arc::new(error));
        status
    }
}

/// Puts a `Status` under the error. tonic takes its code from the first one that it finds there.
pub(super) fn with_status(mut error: Error) -> Error {
    if error.kind() == ErrorKind::Service && error.downcast_ref::<Status>().is_some() {
        return error;
    }
    let mut response = translate(error.to_problem(), &GRPC);
    annotate(response.headers_mut(), error.report());
    let mut status = status_of(&error, response);
    if let Some(cause) = error.take_source() {
        status.set_source(cause.into());
    }
    error.with_source(status)
}

/// Does the same for the error of a stream that runs out of time.
pub(super) fn with_statuses(body: Body) -> Body {
    Body::new(body.map_err(with_status))
}

fn status_of(error: &Error, problem: Response<Body>) -> Status {
    Status::from_header_map(translate(problem, &GRPC).headers())
        .unwrap_or_else(|| Status::unknown(error.failure().code()))
}
