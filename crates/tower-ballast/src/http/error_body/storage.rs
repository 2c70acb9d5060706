//! The errors of S3, of the servers that speak its protocol, and of Google Cloud Storage.

use http::{Method, Request};
use serde_json::Value;

use super::json;
use crate::outcome::{Category, Effect, Failure};

/// A call that S3 answers with 200 before it has done the work, and so may fail in the body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LongCall {
    Copy,
    CompleteUpload,
    DeleteMany,
}

impl LongCall {
    #[inline]
    pub(super) fn of<B>(request: &Request<B>) -> Option<Self> {
        if request.method() == Method::PUT {
            let has = |name| request.headers().contains_key(name);
            return (has("x-amz-copy-source") || has("x-goog-copy-source")).then_some(Self::Copy);
        }
        let mut pairs = request.uri().query()?.split('&');
        pairs.find_map(|pair| match pair {
            "delete" | "delete=" => Some(Self::DeleteMany),
            _ => pair
                .starts_with("uploadId=")
                .then_some(Self::CompleteUpload),
        })
    }

    /// The failure in a body that came under 200. `is_blank` is of the bytes as they were sent.
    pub(super) fn failure(self, text: &str, is_blank: bool) -> Option<Failure> {
        let root = after_declaration(text);
        let failure = if is_error(root) {
            from_xml(root).unwrap_or_else(|| Failure::from_code("S3_UnlistedError"))
        } else if root.is_empty() && !text.is_empty() {
            // The declaration is sent at once, and the result never came.
            Failure::from_code("S3_IncompleteReply")
        } else if is_blank && self == Self::Copy {
            // Clients need nothing from a copy's reply, so they would not notice. The two POSTs are
            // told only by their query, and may be another API's.
            Failure::from_code("S3_IncompleteReply")
        } else {
            return None;
        };
        // The work had begun, and only a rejection of the request shows that it came to nothing.
        let failure = if failure.is_transient() {
            failure.with_effect(Effect::Unknown)
        } else {
            failure
        };
        Some(self.mark(failure))
    }

    /// For a failure that S3's own XML has named.
    pub(super) fn mark(self, failure: Failure) -> Failure {
        match self {
            // After such a race, S3 wants the whole upload begun again.
            Self::CompleteUpload if failure.code() == "S3_ConditionalRequestConflict" => {
                failure.with_transient(false)
            }
            // It is a POST, but an upload can be completed only once.
            Self::CompleteUpload => failure.repeatable(),
            Self::Copy | Self::DeleteMany => failure,
        }
    }
}

pub(super) fn from_xml(text: &str) -> Option<Failure> {
    let (_, from_code) = text.split_once("<Code>").filter(|_| is_error(text))?;
    let (code, _) = from_code.split_once("</Code>")?;
    s3_code(code.trim())
}

pub(super) fn from_json(body: &Value) -> Option<Failure> {
    let google = || {
        let reason = json::at(body, &["error", "errors", "0", "reason"])?.as_str()?;
        Failure::listed(&format!("GCS_{reason}"))
    };
    // AWS writes `namespace#Code`.
    let aws = json::texts(body, &[&["Code"], &["Error", "Code"], &["__type"]])
        .find_map(|code| s3_code(code.rsplit('#').next()?));
    // In the places that every API uses, a word like `InternalError` is not S3's.
    let throttled = || {
        json::codes(body)
            .filter_map(s3_code)
            .find(|failure| failure.category() == Category::Throttled)
    };
    aws.or_else(google).or_else(throttled)
}

fn s3_code(code: &str) -> Option<Failure> {
    Failure::listed(&["S3_", code].concat())
}

fn after_declaration(text: &str) -> &str {
    match text.strip_prefix("<?xml") {
        Some(rest) => rest.split_once("?>").unwrap_or_default().1.trim_start(),
        None => text,
    }
}

pub(super) fn is_error(text: &str) -> bool {
    let name = after_declaration(text)
        .strip_prefix('<')
        .unwrap_or_default();
    let name = name.split(|c: char| !c.is_ascii_alphabetic()).next();
    matches!(name, Some("Error" | "ErrorResponse"))
}
