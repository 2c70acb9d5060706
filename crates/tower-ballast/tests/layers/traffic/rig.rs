//! Every way of putting the stack before the scripted backend.

pub(super) use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
pub(super) use http::{Request, Response};
pub(super) use tokio::time::{Instant, sleep, timeout};
pub(super) use tower::{Layer, Service, ServiceExt};
use tower::{ServiceBuilder, service_fn};
pub(super) use tower_ballast::http::Body;
use tower_ballast::limit::LimitStatus;
use tower_ballast::policy::PolicySet;
use tower_ballast::{
    Error, FnProtocol, LimitLayer, Names, Policies, Repeat, RetryLayer, ServicePolicy, TimeoutLayer,
};

pub(super) use crate::backend::{Backend, Reply, Script, Visit, fault, refused, status};
use crate::scripted::classify;
pub(super) use crate::scripted::{FOREVER, ms, report, secs, with_header};

pub(super) fn request(method: &str, target: impl std::fmt::Display) -> Request<Body> {
    let head = Request::builder().method(method);
    head.uri(format!("http://node/{target}"))
        .body(Body::empty())
        .unwrap()
}

/// Reads a response whole, and gives the code of the stack's own problem, or else the status.
pub(super) async fn outcome(result: Result<Response<Body>, Error>) -> String {
    let (head, body) = match result {
        Ok(response) => response.into_parts(),
        Err(error) => return error.failure().code().to_owned(),
    };
    let body = body.bytes(1_000).await.unwrap();
    let problem: serde_json::Value = serde_json::from_slice(&body).unwrap();
    let code = problem["code"].as_str();
    code.unwrap_or(head.status.as_str()).to_owned()
}

/// Starts `count` calls, `gap` apart, and gives their results in order.
pub(super) async fn together<F: Future>(
    count: u32,
    gap: Duration,
    call: impl Fn(u32) -> F,
) -> Vec<F::Output> {
    let call = &call;
    join_all((0..count).map(|n| async move {
        sleep(gap * n).await;
        call(n).await
    }))
    .await
}

pub(super) async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let began = Instant::now();
    (work.await, began.elapsed())
}

pub(super) fn count(outcomes: &[String], wanted: &str) -> usize {
    outcomes.iter().filter(|it| *it == wanted).count()
}

/// A policy and a backend, joined over HTTP.
#[derive(Clone)]
pub(super) struct Rig {
    pub(super) policies: Policies,
    pub(super) policy: ServicePolicy,
    pub(super) backend: Backend,
}

impl Rig {
    pub(super) fn new(toml: &str, script: impl Script) -> Self {
        let store = tower_ballast::idempotency::MemoryStore::new(1_000, 1 << 20);
        let policies = Policies::parse("test", toml).unwrap();
        let policies = policies.with_seed(7).with_store(store);
        Self {
            policy: policies.service("test").unwrap(),
            policies,
            backend: Backend::new(script),
        }
    }

    pub(super) fn reload(&self, toml: &str) {
        let set = PolicySet::parse("test", toml).unwrap();
        self.policies.replace(set).unwrap();
    }

    /// Through the client's stack.
    pub(super) fn send(&self, request: Request<Body>) -> Sending {
        let client = self.policy.http_client();
        let mut client = client.layer(self.backend.service.clone());
        async move { client.ready().await?.call(request).await }.boxed()
    }

    /// Through the server's stack, with the backend as its handler.
    pub(super) fn serve(&self, request: Request<Body>) -> Sending {
        let server = self.policy.http_server();
        let response = server.layer(self.backend.service.clone()).oneshot(request);
        response.map(|response| Ok(response.unwrap())).boxed()
    }

    pub(super) fn get(&self, target: impl std::fmt::Display) -> BoxFuture<'static, String> {
        self.send(request("GET", target)).then(outcome).boxed()
    }

    pub(super) fn post(&self, target: impl std::fmt::Display) -> BoxFuture<'static, String> {
        self.send(request("POST", target)).then(outcome).boxed()
    }
}

type Sending = BoxFuture<'static, Result<Response<Body>, Error>>;

#[derive(Clone, Copy, Debug)]
pub(super) enum Form {
    HttpClient,
    HttpServer,
    PlainService,
    Closure,
    ByHand,
}

pub(super) const CLIENTS: [Form; 4] = [
    Form::HttpClient,
    Form::PlainService,
    Form::Closure,
    Form::ByHand,
];

pub(super) fn all_forms() -> impl Iterator<Item = Form> {
    CLIENTS.into_iter().chain([Form::HttpServer])
}

pub(super) type Numbers = FnProtocol<u32, u16>;

pub(super) fn numbers() -> Numbers {
    Numbers::new()
        .repeat(|_| Repeat::Safe)
        .names(|_| Names::new().with_node("node"))
        .classify(classify)
}

/// Safe calls in one form, under a policy or else under the layer that says the same.
#[derive(Clone)]
pub(super) struct Caller {
    pub(super) rig: Rig,
    form: Form,
    limit: LimitLayer<Numbers>,
    retry: RetryLayer<Numbers>,
}

impl Form {
    pub(super) fn caller(
        self,
        toml: &str,
        by_hand: impl FnOnce(LimitLayer<Numbers>) -> LimitLayer<Numbers>,
        script: impl Script,
    ) -> Caller {
        Caller {
            rig: Rig::new(toml, script),
            form: self,
            limit: by_hand(LimitLayer::new(numbers())),
            retry: RetryLayer::new(numbers()).seed(7),
        }
    }
}

impl Caller {
    pub(super) fn call(&self, n: u32) -> BoxFuture<'static, String> {
        let (rig, backend) = (&self.rig, self.rig.backend.service.clone());
        let attempt = move |n| {
            let response = backend.clone().call(request("GET", n));
            response.map(|response| response.map(|response| response.status().as_u16()))
        };
        let result = match self.form {
            Form::HttpClient => return rig.get(n),
            Form::HttpServer => return rig.serve(request("GET", n)).then(outcome).boxed(),
            Form::PlainService => {
                let stack = rig.policy.stack(numbers());
                stack.layer(service_fn(attempt)).oneshot(n).boxed()
            }
            Form::Closure => {
                let call = rig.policy.call().node("node").repeat(Repeat::Safe);
                call.classifier(classify).run(move || attempt(n)).boxed()
            }
            Form::ByHand => ServiceBuilder::new()
                .layer(self.retry.clone())
                .layer(self.limit.clone())
                .layer(TimeoutLayer::new(secs(10)))
                .service_fn(attempt)
                .oneshot(n)
                .boxed(),
        };
        let describe = |result: Result<u16, Error>| match result {
            Ok(status) => status.to_string(),
            Err(error) => error.failure().code().to_owned(),
        };
        result.map(describe).boxed()
    }

    pub(super) fn backend(&self) -> &Backend {
        &self.rig.backend
    }

    pub(super) fn limits(&self) -> Vec<LimitStatus> {
        match self.form {
            Form::ByHand => self.limit.limits(),
            _ => self.rig.policy.limits(),
        }
    }

    /// The calls in flight and in the queue, by the limit's own count.
    pub(super) fn held(&self) -> (u32, usize) {
        let limit = &self.limits()[0];
        (limit.in_flight(), limit.waiting())
    }
}
