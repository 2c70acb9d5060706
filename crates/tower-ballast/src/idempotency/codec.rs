use std::borrow::Cow;

use super::{Ending, Field, Fingerprint};
use crate::outcome::{BoxError, Effect};

/// Tells the idempotency layer how to read a family of requests and store their responses.
///
/// [`JsonCodec`](super::JsonCodec) does it for serde types, and `http::HttpCodec` for HTTP.
#[allow(unused_variables)]
pub trait Codec<Req, Res>: Clone + Send + Sync + 'static {
    /// The request's key, or why it is malformed. It runs on every call, so keep `None` cheap.
    fn key<'a>(&'a self, request: &'a Req) -> Result<Option<Cow<'a, str>>, &'static str>;

    /// Whose key it is: the value of `header` under [`Scope::Header`](super::Scope::Header), and
    /// otherwise what the user's code says. Unless the scope is `None`, giving none refuses the call.
    fn scope(&self, request: &Req, header: Option<&str>) -> Option<String> {
        None
    }

    /// Digests what makes the request this request, and hands it back. Leave out whatever changes
    /// between tries, such as a token or a trace id.
    fn fingerprint(
        &self,
        request: Req,
    ) -> impl Future<Output = Result<(Req, Fingerprint), BoxError>> + Send;

    /// The request's credentials, and any other named parts that a repeat must have unchanged. Only
    /// their digests are stored.
    fn fields(&self, request: &Req) -> Vec<Field> {
        Vec::new()
    }

    /// What the request asks for, such as `POST /orders`. It is stored as it is, for a person who has
    /// to resolve the key, so leave out anything secret.
    fn path(&self, request: &Req) -> Option<String> {
        None
    }

    /// Whether the request's [`key`](crate::Protocol::key) goes to an upstream, and may be replaced by
    /// one that includes the scope.
    fn may_replace_key(&self, request: &Req) -> bool {
        true
    }

    /// Whether to keep a response, or else the effect that its work had. `judged` is what the
    /// protocol's classification implies.
    fn judge(&self, response: &Res, judged: Result<(), Effect>) -> Result<(), Effect> {
        judged
    }

    /// Makes what is stored for a response, and hands the response back whole. There is no need to
    /// read more than `limit` bytes of it.
    fn encode(&self, response: Res, limit: usize) -> impl Future<Output = (Res, Ending)> + Send;

    /// Makes the response for a repeat.
    fn decode(&self, stored: Vec<u8>) -> Result<Res, BoxError>;

    /// Like [`decode`](Self::decode), for a response whose form depends on the repeat that asks.
    fn replay(&self, stored: Vec<u8>, request: &Req) -> Result<Res, BoxError> {
        self.decode(stored)
    }
}

/// The codec of a stack that has been given none. Such a stack refuses a request that needs a key.
#[derive(Clone, Copy, Debug)]
pub enum NoCodec {}

impl<Req, Res> Codec<Req, Res> for NoCodec {
    fn key<'a>(&'a self, _: &'a Req) -> Result<Option<Cow<'a, str>>, &'static str> {
        match *self {}
    }

    fn fingerprint(
        &self,
        _: Req,
    ) -> impl Future<Output = Result<(Req, Fingerprint), BoxError>> + Send {
        std::future::pending()
    }

    fn encode(&self, _: Res, _: usize) -> impl Future<Output = (Res, Ending)> + Send {
        std::future::pending()
    }

    fn decode(&self, _: Vec<u8>) -> Result<Res, BoxError> {
        match *self {}
    }
}

/// What follows the first line of a stored result, which names its format and version.
pub(crate) fn after_format<'a>(stored: &'a [u8], format: &str) -> Result<&'a [u8], BoxError> {
    let rest = stored
        .strip_prefix(format.as_bytes())
        .and_then(|rest| rest.strip_prefix(b"\n"));
    rest.ok_or_else(|| {
        format!("the stored result is not in the format `{format}`: a newer release or another kind of call wrote it")
            .into()
    })
}
