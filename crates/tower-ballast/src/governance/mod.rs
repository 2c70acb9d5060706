//! Checks every attempt before it is sent, and records it in a ledger.
//!
//! The rules cover consent, masked payloads, validated artifacts and restricted datasets; a [`Gate`]
//! adds your own. The subject comes from the [`Context`](crate::Context), and the other facts from the
//! request's [`Declaration`].
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_ballast::governance::Declaration;
//! use tower_ballast::{ErrorKind, FnProtocol, GovernanceLayer, Names, RetryLayer};
//!
//! #[derive(Clone)]
//! struct Upload { to: &'static str, about: Declaration }
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() {
//! let protocol = FnProtocol::<Upload, ()>::new()
//!     .names(|upload| Names::new().with_node(upload.to))
//!     .declaration(|upload| &upload.about);
//! let governance = GovernanceLayer::new(protocol.clone()).restrict("sites", &["archive"]);
//! let uploads = ServiceBuilder::new()
//!     .layer(governance.admission())
//!     .layer(RetryLayer::new(protocol))
//!     .layer(governance)
//!     .service_fn(|_: Upload| async { std::io::Result::Ok(()) });
//!
//! let upload = Upload { to: "public-mirror", about: Declaration::new().dataset("sites") };
//! assert_eq!(uploads.oneshot(upload).await.unwrap_err().kind(), ErrorKind::Denied);
//! # }
//! ```
//!
//! The layer fails closed: a gate or ledger that fails or hangs denies. A denial is not retried,
//! spends no retry budget and counts against no breaker. In a stack made from a policy, supply the
//! backends with [`Policies::with_ledger`](crate::Policies::with_ledger) and its neighbours.

mod below;
#[cfg(feature = "cedar")]
mod cedar;
mod check;
mod directory;
mod future;
mod gate;
mod governed;
mod layer;
mod ledger;
mod order;
mod plan;
mod reliance;
mod rules;
mod service;

pub(crate) use below::{RulesBelow, announce, check_replay, pass_search_on};
#[cfg(feature = "cedar")]
pub use cedar::CedarRules;
pub(crate) use check::Position;
pub(crate) use directory::KeptBackends;
pub use gate::{Attempt, Consents, Gate, Verdict};
pub(crate) use governed::Governed;
pub use layer::GovernanceLayer;
pub use ledger::{Entry, Ledger};
pub(crate) use order::OuterChecks;
pub(crate) use plan::GovernancePlan;
pub(crate) use reliance::{Grant, Reliance, confirm};
pub(crate) use rules::Denial;
pub use service::Governance;

pub use crate::protocol::{Declaration, Digest, DigestFuture};
