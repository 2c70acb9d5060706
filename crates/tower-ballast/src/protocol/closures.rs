use std::fmt;
use std::sync::Arc;

use super::{Declaration, Digest, DigestFuture, Names, Protocol, Stamp, Traits};
use crate::outcome::{Error, Failure, Repeat};
use crate::quota::Cost;

type Classify<Res> = dyn Fn(Result<&Res, &Error>) -> Option<Failure> + Send + Sync;
type Repeats<Req> = dyn Fn(&Req) -> Repeat + Send + Sync;
type Costs<Req> = dyn Fn(&Req) -> Cost + Send + Sync;
type Name<Req> = dyn Fn(&Req) -> Names<'_> + Send + Sync;
type AddsTraits<Req> = dyn Fn(&Req, &mut Traits) + Send + Sync;
type Declares<Req> = dyn Fn(&Req) -> &Declaration + Send + Sync;
type Digests<Req> = dyn Fn(&Req) -> Digest + Send + Sync;
type Stamps<Req> = dyn Fn(&mut Req, Stamp<'_>) + Send + Sync;

/// A [`Protocol`] made of closures, for requests that can be cloned.
///
/// ```
/// use tower_ballast::{Failure, FnProtocol, Names, Repeat};
///
/// #[derive(Clone)]
/// struct Query { shard: String, writes: bool }
///
/// let protocol = FnProtocol::<Query, u16>::new()
///     .repeat(|query| if query.writes { Repeat::Never } else { Repeat::Safe })
///     .names(|query| Names::new().with_node(&query.shard))
///     .classify(|result| matches!(result, Ok(0)).then(|| Failure::transient("EmptyReply")));
/// ```
pub struct FnProtocol<Req, Res>(Arc<Parts<Req, Res>>);

struct Parts<Req, Res> {
    classify: Option<Arc<Classify<Res>>>,
    repeat: Option<Arc<Repeats<Req>>>,
    names: Option<Arc<Name<Req>>>,
    cost: Option<Arc<Costs<Req>>>,
    traits: Option<Arc<AddsTraits<Req>>>,
    declaration: Option<Arc<Declares<Req>>>,
    digest: Option<Arc<Digests<Req>>>,
    stamp: Option<Arc<Stamps<Req>>>,
    strips_credentials: bool,
}

impl<Req, Res> FnProtocol<Req, Res> {
    /// A protocol whose requests have no names and are not safe to repeat.
    pub fn new() -> Self {
        Self(Arc::new(Parts {
            classify: None,
            repeat: None,
            names: None,
            cost: None,
            traits: None,
            declaration: None,
            digest: None,
            stamp: None,
            strips_credentials: false,
        }))
    }

    /// Sets [`Protocol::classify`].
    #[must_use]
    pub fn classify(
        mut self,
        f: impl Fn(Result<&Res, &Error>) -> Option<Failure> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).classify = Some(Arc::new(f));
        self
    }

    /// Sets [`Protocol::repeat`].
    #[must_use]
    pub fn repeat(mut self, f: impl Fn(&Req) -> Repeat + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).repeat = Some(Arc::new(f));
        self
    }

    /// Sets [`Protocol::names`].
    #[must_use]
    pub fn names(mut self, f: impl Fn(&Req) -> Names<'_> + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).names = Some(Arc::new(f));
        self
    }

    /// Sets [`Protocol::cost`].
    #[must_use]
    pub fn cost(mut self, f: impl Fn(&Req) -> Cost + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).cost = Some(Arc::new(f));
        self
    }

    /// Sets [`Protocol::traits`].
    #[must_use]
    pub fn traits(mut self, f: impl Fn(&Req, &mut Traits) + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).traits = Some(Arc::new(f));
        self
    }

    /// Sets [`Protocol::declaration`].
    #[must_use]
    pub fn declaration(mut self, f: impl Fn(&Req) -> &Declaration + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).declaration = Some(Arc::new(f));
        self
    }

    /// Sets [`Protocol::digest`].
    #[must_use]
    pub fn digest(mut self, f: impl Fn(&Req) -> Digest + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).digest = Some(Arc::new(f));
        self
    }

    /// Sets [`Protocol::stamp`].
    #[must_use]
    pub fn stamp(mut self, f: impl Fn(&mut Req, Stamp<'_>) + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).stamp = Some(Arc::new(f));
        self
    }

    /// Makes [`Protocol::strips_credentials`] true.
    #[must_use]
    pub fn strips_credentials(mut self) -> Self {
        Arc::make_mut(&mut self.0).strips_credentials = true;
        self
    }
}

impl<Req: Clone, Res> Protocol<Req, Res> for FnProtocol<Req, Res> {
    type Saved = Req;

    fn save(&self, request: &mut Req) -> Req {
        request.clone()
    }

    fn restore(&self, saved: &Req) -> Option<Req> {
        Some(saved.clone())
    }

    fn duplicate(&self, saved: &Req) -> Option<Req> {
        Some(saved.clone())
    }

    fn classify(&self, result: Result<&Res, &Error>) -> Option<Failure> {
        self.0.classify.as_ref()?(result)
    }

    fn repeat(&self, request: &Req) -> Repeat {
        self.0.repeat.as_ref().map_or(Repeat::Never, |f| f(request))
    }

    fn names<'a>(&'a self, request: &'a Req) -> Names<'a> {
        self.0
            .names
            .as_ref()
            .map_or_else(Names::new, |f| f(request))
    }

    fn cost(&self, request: &Req) -> Option<Cost> {
        Some(self.0.cost.as_ref()?(request))
    }

    fn traits(&self, request: &Req, traits: &mut Traits) {
        if let Some(f) = &self.0.traits {
            f(request, traits);
        }
    }

    fn declaration<'a>(&'a self, request: &'a Req) -> Option<&'a Declaration> {
        Some(self.0.declaration.as_ref()?(request))
    }

    fn digest(&self, request: &mut Req) -> Option<DigestFuture> {
        Some(self.0.digest.as_ref()?(request).into_future())
    }

    fn stamp(&self, request: &mut Req, stamp: Stamp<'_>) {
        if let Some(f) = &self.0.stamp {
            f(request, stamp);
        }
    }

    fn strips_credentials(&self) -> bool {
        self.0.strips_credentials
    }
}

impl<Req, Res> Default for FnProtocol<Req, Res> {
    fn default() -> Self {
        Self::new()
    }
}

impl<Req, Res> Clone for FnProtocol<Req, Res> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Req, Res> Clone for Parts<Req, Res> {
    fn clone(&self) -> Self {
        Self {
            classify: self.classify.clone(),
            repeat: self.repeat.clone(),
            names: self.names.clone(),
            cost: self.cost.clone(),
            traits: self.traits.clone(),
            declaration: self.declaration.clone(),
            digest: self.digest.clone(),
            stamp: self.stamp.clone(),
            strips_credentials: self.strips_credentials,
        }
    }
}

impl<Req, Res> fmt::Debug for FnProtocol<Req, Res> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FnProtocol").finish_non_exhaustive()
    }
}
