//! The routes that operators use.

use std::fmt;
use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use http::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, WWW_AUTHENTICATE,
};
use http::{HeaderMap, HeaderValue, StatusCode};
use serde_json::json;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::problem::problem;
use crate::breaker::{Breaker, BreakerState, Status};
use crate::event::DEFAULT_BREAKER;
use crate::protocol::Names;
use crate::stack::{BreakerRegistry, Policies, ServicePolicy};
use crate::status::page;

const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Makes a router that serves a status page at `/`, and `/status`, `/breakers`, `/limits`, `/healthz`
/// and `/metrics`. It is read-only unless it is given a [`token`](Self::token).
///
/// Reading needs no token and shows the names of nodes, so mount it where only operators reach it.
///
/// ```
/// use tower_ballast::{Policies, http::Admin};
///
/// let policies = Policies::parse("weather", "")?;
/// let app: axum::Router = axum::Router::new().nest("/admin", Admin::new(&policies).router());
/// # Ok::<(), tower_ballast::BoxError>(())
/// ```
#[derive(Clone)]
pub struct Admin {
    policies: Policies,
    registry: BreakerRegistry,
    metrics: Option<Arc<dyn Fn() -> String + Send + Sync>>,
    /// A digest, so that comparing takes the same time whatever the lengths.
    token: Option<[u8; 32]>,
}

impl Admin {
    /// For the services of `policies`.
    pub fn new(policies: &Policies) -> Self {
        Self {
            policies: policies.clone(),
            registry: policies.breakers(),
            metrics: None,
            token: None,
        }
    }

    /// Serves what `render` gives, in Prometheus' text format, at `/metrics`.
    #[must_use]
    pub fn metrics(mut self, render: impl Fn() -> String + Send + Sync + 'static) -> Self {
        self.metrics = Some(Arc::new(render));
        self
    }

    /// Lets requests with `Authorization: Bearer TOKEN` force and reset breakers. White space around
    /// the token is ignored, and an empty one leaves the router read-only.
    #[must_use]
    pub fn token(mut self, token: &str) -> Self {
        let token = token.trim();
        self.token = (!token.is_empty()).then(|| Sha256::digest(token).into());
        self
    }

    /// The routes, to serve alone or to `nest` in an application.
    pub fn router<S: Clone + Send + Sync + 'static>(self) -> Router<S> {
        let mut router = Router::new()
            .route("/", get(status_page))
            .route("/status", get(status))
            .route("/healthz", get(health))
            .route("/limits", get(limits))
            .route("/breakers", get(list))
            .route("/breakers/check", get(check))
            .route("/breakers/open", change("open", Breaker::force_open))
            .route("/breakers/close", change("close", Breaker::force_closed))
            .route("/breakers/reset", change("reset", Breaker::reset));
        if let Some(render) = self.metrics.clone() {
            let metrics = async move || ([(CONTENT_TYPE, PROMETHEUS_TEXT)], render());
            router = router.route("/metrics", get(metrics));
        }
        router.with_state(self)
    }

    fn authorize(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let Some(expected) = &self.token else {
            let why = "this admin router is read-only, because it was given no token";
            return Err(Refusal(StatusCode::FORBIDDEN, "ReadOnly", why.into()));
        };
        let header = headers.get(AUTHORIZATION).map(HeaderValue::as_bytes);
        let given = header.and_then(|header| header.split_at_checked("bearer ".len()));
        let accepted = given.is_some_and(|(scheme, token)| {
            let digest: [u8; 32] = Sha256::digest(token.trim_ascii()).into();
            scheme.eq_ignore_ascii_case(b"bearer ") && bool::from(digest[..].ct_eq(expected))
        });
        let why = "the admin token is missing or wrong";
        accepted
            .then_some(())
            .ok_or_else(|| Refusal(StatusCode::UNAUTHORIZED, "BadToken", why.into()))
    }

    /// The service of that name, or the only one.
    fn service(&self, name: Option<&str>) -> Result<ServicePolicy, Refusal> {
        let services = self.registry.services();
        let known: Vec<_> = services.iter().map(ServicePolicy::name).collect();
        let known = known.join(", ");
        match (name, &services[..]) {
            (None, [only]) => Ok(only.clone()),
            (None, _) => Err(Refusal::bad_query(format!("name a service: {known}"))),
            (Some(name), _) => {
                let found = services.iter().find(|s| s.name() == name).cloned();
                let why = || format!("no service `{name}` is in use; these are: {known}");
                found.ok_or_else(|| Refusal::not_found(why()))
            }
        }
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin")
            .field("read_only", &self.token.is_none())
            .finish_non_exhaustive()
    }
}

/// A name left out selects every key, so a misspelt or empty one must not pass for that.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Selection {
    service: Option<String>,
    breaker: Option<String>,
    node: Option<String>,
    transport: Option<String>,
    stage: Option<String>,
    operation: Option<String>,
}

type Selected = Result<Query<Selection>, QueryRejection>;

impl Selection {
    fn read(query: Selected) -> Result<Self, Refusal> {
        let Query(this) = query.map_err(|error| Refusal::bad_query(error.body_text()))?;
        let names = [&this.node, &this.transport, &this.stage, &this.operation];
        if names.into_iter().flatten().any(String::is_empty) {
            let why = "a name is empty; leave it out to select every key";
            return Err(Refusal::bad_query(why));
        }
        Ok(this)
    }

    fn names(&self) -> Names<'_> {
        let [node, transport, stage, operation] =
            [&self.node, &self.transport, &self.stage, &self.operation]
                .map(|name| name.as_deref().unwrap_or_default());
        Names {
            node,
            transport,
            stage,
            operation,
            traits: None,
        }
    }

    fn breaker(&self, admin: &Admin) -> Result<Breaker, Refusal> {
        let service = admin.service(self.service.as_deref())?;
        let name = self.breaker.as_deref().unwrap_or(DEFAULT_BREAKER);
        service
            .breaker(name)
            .map_err(|error| Refusal::not_found(error.to_string().trim_start_matches("error: ")))
    }
}

async fn status_page(State(admin): State<Admin>) -> Response {
    let (page, policy) = page::render(&admin.policies.status());
    let headers = [
        (CONTENT_SECURITY_POLICY, policy),
        (CACHE_CONTROL, "no-store".into()),
    ];
    (headers, Html(page)).into_response()
}

async fn status(State(admin): State<Admin>) -> Response {
    ([(CACHE_CONTROL, "no-store")], Json(admin.policies.status())).into_response()
}

/// Always 200: an open breaker is a backend's fault, which restarting this process would not cure.
async fn health(State(admin): State<Admin>) -> Response {
    let summary = admin.registry.summary();
    let open = summary
        .iter()
        .filter(|s| s.state() != BreakerState::Closed)
        .count();
    let troubles = admin.policies.status().troubles.len();
    let status = if troubles == 0 { "ok" } else { "degraded" };
    let health =
        json!({ "status": status, "troubles": troubles, "breakers": summary.len(), "open": open });
    Json(health).into_response()
}

async fn list(State(admin): State<Admin>, query: Selected) -> Result<Response, Refusal> {
    let wanted = Selection::read(query)?;
    if wanted.service.is_some() {
        admin.service(wanted.service.as_deref())?;
    }
    Ok(listing(selected(&admin, &wanted)))
}

async fn limits(State(admin): State<Admin>) -> Response {
    let limits = Vec::from_iter(
        admin
            .registry
            .services()
            .iter()
            .flat_map(ServicePolicy::limits),
    );
    Json(json!({ "limits": limits })).into_response()
}

fn selected(admin: &Admin, wanted: &Selection) -> Vec<Status> {
    let fits = |wanted: &Option<String>, name: &str| wanted.as_ref().is_none_or(|w| w == name);
    let mut summary = admin.registry.summary();
    summary.retain(|status| {
        fits(&wanted.service, status.service())
            && fits(&wanted.breaker, status.key().breaker())
            && status.key().names().includes(wanted.names())
    });
    summary
}

async fn check(State(admin): State<Admin>, query: Selected) -> Result<Response, Refusal> {
    let wanted = Selection::read(query)?;
    // A call with no names would be admitted, whatever has become of the named ones.
    let is_keyed = |status: &Status| status.key().names() != Names::new();
    if wanted.names() == Names::new() && selected(&admin, &wanted).iter().any(is_keyed) {
        let why = "name the node, transport, stage or operation to check";
        return Err(Refusal::bad_query(why));
    }
    let verdict = match wanted.breaker {
        Some(_) => wanted.breaker(&admin)?.would_admit(wanted.names()),
        None => admin
            .service(wanted.service.as_deref())?
            .would_admit(wanted.names()),
    };
    let refusal = verdict.err();
    let wait = refusal.as_ref().and_then(|refusal| refusal.retry_after());
    let answer = json!({
        "admitted": refusal.is_none(),
        "reason": refusal.as_ref().map(|refusal| refusal.message()),
        "retry_after_ms": wait.map(|wait| wait.as_millis() as u64),
    });
    Ok(Json(answer).into_response())
}

fn change(
    action: &'static str,
    apply: fn(&Breaker, Names<'_>) -> Vec<Status>,
) -> MethodRouter<Admin> {
    post(
        async move |State(admin): State<Admin>, headers: HeaderMap, query: Selected| {
            admin.authorize(&headers)?;
            let wanted = Selection::read(query)?;
            let changed = apply(&wanted.breaker(&admin)?, wanted.names());
            let Some(first) = changed.first() else {
                let why = "the breaker has no key with those names";
                return Err(Refusal::not_found(why));
            };
            let (service, breaker, keys) = (first.service(), first.key().breaker(), changed.len());
            tracing::warn!(
                service,
                breaker,
                action,
                keys,
                "an operator changed a breaker"
            );
            Ok(listing(changed))
        },
    )
}

fn listing(breakers: Vec<Status>) -> Response {
    Json(json!({ "breakers": breakers })).into_response()
}

struct Refusal(StatusCode, &'static str, String);

impl Refusal {
    fn bad_query(why: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, "BadQuery", why.into())
    }

    fn not_found(why: impl Into<String>) -> Self {
        Self(StatusCode::NOT_FOUND, "NotFound", why.into())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(status, code, why) = self;
        let mut response = problem(status, &why, code).map(axum::body::Body::new);
        if status == StatusCode::UNAUTHORIZED {
            let scheme = HeaderValue::from_static("Bearer");
            response.headers_mut().insert(WWW_AUTHENTICATE, scheme);
        }
        response
    }
}
