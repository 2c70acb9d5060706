use std::error::Error as StdError;

use http::header::{IF_MATCH, IF_NONE_MATCH};
use http::{Method, Request, Response, StatusCode};
use tower_ballast::{Effect, Report};

use super::rules::has_parameter;

/// A write was refused, but an earlier attempt of the same call may have made it.
///
/// The reply to a conditional write was lost, and its retry got 412 or 409; or the reply that
/// completed a multipart upload was lost, and its retry got 404. This replaces that answer, which
/// would say that another writer won or that nothing was written. Read the object to find out.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "attempt {} was refused with {status}, possibly because of this call's own earlier write; \
     read the object to find out",
    report.attempts()
)]
pub struct MaybeOwnWrite {
    status: StatusCode,
    report: Report,
}

impl MaybeOwnWrite {
    /// Finds it among the causes of a client's error.
    pub fn find<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a Self> {
        std::iter::successors(Some(error), |&error| error.source())
            .find_map(|cause| cause.downcast_ref())
    }

    /// The facts about the call.
    pub fn report(&self) -> &Report {
        &self.report
    }

    pub(super) fn in_response<B>(response: &Response<B>, refusals: &[StatusCode]) -> Option<Self> {
        let report = response.extensions().get::<Report>()?;
        let status = response.status();
        let doubtful = report.attempts() > 1 && report.effect() == Effect::Unknown;
        (doubtful && refusals.contains(&status)).then(|| Self {
            status,
            report: report.clone(),
        })
    }
}

/// The statuses that this request could get because it has already been applied.
pub(super) fn refusal_of_repeat<B>(request: &Request<B>) -> &'static [StatusCode] {
    let has = |name| request.headers().contains_key(name);
    // S3 answers 409 while the earlier attempt is still being written.
    let conditional = has(IF_NONE_MATCH) || has(IF_MATCH);
    match *request.method() {
        Method::POST if has_parameter(request, "uploadId") => &[
            StatusCode::PRECONDITION_FAILED,
            StatusCode::CONFLICT,
            StatusCode::NOT_FOUND,
        ],
        Method::PUT | Method::DELETE if conditional => {
            &[StatusCode::PRECONDITION_FAILED, StatusCode::CONFLICT]
        }
        Method::PUT | Method::DELETE => &[StatusCode::PRECONDITION_FAILED],
        _ => &[],
    }
}
