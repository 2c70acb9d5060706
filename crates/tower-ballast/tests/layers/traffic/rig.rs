//! One scripted backend, and every way of putting the stack before it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
pub(super) use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, stream};
use http::HeaderMap;
pub(super) use http::{Request, Response};
use http_body_util::StreamBody;
pub(super) use tokio::time::{Instant, sleep, timeout};
use tower::util::BoxCloneSyncService;
pub(super) use tower::{Layer, Service, ServiceExt};
use tower::{ServiceBuilder, service_fn};
pub(super) use tower_ballast::http::Body;
use tower_ballast::limit::LimitStatus;
use tower_ballast::policy::PolicySet;
use tower_ballast::{
    Error, FnProtocol, LimitLayer, Names, Policies, Repeat, RetryLayer, ServicePolicy, TimeoutLayer,
};

pub(super) use crate::scripted::{FOREVER, ms, report, secs, with_header};
use crate::scripted::{Log, Upstream, classify, transport_error};

/// A request, as the backend saw it.
#[derive(Clone, Debug)]
pub(super) struct Visit {
    /// How many came before it.
    pub(super) number: usize,
    /// Since the backend was made.
    pub(super) at: Duration,
    pub(super) node: String,
    pub(super) target: String,
    pub(super) headers: HeaderMap,
}

#[derive(Clone, Copy)]
pub(super) struct Answer {
    status: Result<u16, io::ErrorKind>,
    head_after: Duration,
    body_after: Duration,
    retry_after: Option<u32>,
}

pub(super) fn status(status: u16) -> Answer {
    Answer {
        status: Ok(status),
        head_after: Duration::ZERO,
        body_after: Duration::ZERO,
        retry_after: None,
    }
}

pub(super) fn fault(kind: io::ErrorKind) -> Answer {
    Answer {
        status: Err(kind),
        ..status(200)
    }
}

pub(super) fn refused() -> Answer {
    fault(io::ErrorKind::ConnectionRefused)
}

impl Answer {
    pub(super) fn after(self, head_after: Duration) -> Self {
        Self { head_after, ..self }
    }

    pub(super) fn body_after(self, body_after: Duration) -> Self {
        Self { body_after, ..self }
    }

    pub(super) fn retry_after(mut self, seconds: u32) -> Self {
        self.retry_after = Some(seconds);
        self
    }
}

pub(super) trait Script: Fn(&Visit) -> Answer + Send + Sync + 'static {}

impl<F: Fn(&Visit) -> Answer + Send + Sync + 'static> Script for F {}

#[derive(Default)]
struct Busy {
    now: AtomicUsize,
    most: AtomicUsize,
}

struct Working(Arc<Busy>);

impl Working {
    fn begin(busy: &Arc<Busy>) -> Self {
        busy.most
            .fetch_max(busy.now.fetch_add(1, SeqCst) + 1, SeqCst);
        Self(busy.clone())
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        self.0.now.fetch_sub(1, SeqCst);
    }
}

/// Stands for every node. A response's body is the number of its visit.
#[derive(Clone)]
pub(super) struct Backend {
    pub(super) service: Upstream,
    visits: Log<Visit>,
    busy: Arc<Busy>,
}

impl Backend {
    pub(super) fn new(script: impl Script) -> Self {
        let (visits, busy, began) = (Log::new(), Arc::<Busy>::default(), Instant::now());
        let (log, gauge, script) = (visits.clone(), busy.clone(), Arc::new(script));
        let service = service_fn(move |request: Request<Body>| {
            let uri = request.uri();
            let visit = Visit {
                number: log.count(),
                at: began.elapsed(),
                node: uri.authority().map(ToString::to_string).unwrap_or_default(),
                target: uri.path_and_query().unwrap().to_string(),
                headers: request.headers().clone(),
            };
            respond(script(&visit), log.push(visit), Working::begin(&gauge))
        });
        Self {
            service: BoxCloneSyncService::new(service),
            visits,
            busy,
        }
    }

    pub(super) fn visits(&self) -> Vec<Visit> {
        self.visits.all()
    }

    pub(super) fn count(&self) -> usize {
        self.visits.count()
    }

    pub(super) fn count_at(&self, node: &str) -> usize {
        self.visits().iter().filter(|it| it.node == node).count()
    }

    pub(super) fn nodes(&self) -> Vec<String> {
        self.visits().into_iter().map(|it| it.node).collect()
    }

    pub(super) fn targets(&self) -> Vec<String> {
        self.visits().into_iter().map(|it| it.target).collect()
    }

    pub(super) fn millis(&self) -> Vec<u128> {
        self.visits().iter().map(|it| it.at.as_millis()).collect()
    }

    pub(super) fn at_work(&self) -> usize {
        self.busy.now.load(SeqCst)
    }

    /// The most requests that it has had at once, each until the end of its body.
    pub(super) fn most_at_work(&self) -> usize {
        self.busy.most.load(SeqCst)
    }
}

async fn respond(answer: Answer, number: usize, working: Working) -> io::Result<Response<Body>> {
    if !answer.head_after.is_zero() {
        sleep(answer.head_after).await;
    }
    let mut head = Response::builder().status(answer.status.map_err(transport_error)?);
    if let Some(seconds) = answer.retry_after {
        head = head.header("retry-after", seconds);
    }
    let text = Bytes::from(number.to_string());
    let body = match answer.body_after {
        Duration::ZERO => text.into(),
        wait => Body::new(StreamBody::new(stream::once(async move {
            sleep(wait).await;
            drop(working);
            io::Result::Ok(http_body::Frame::data(text))
        }))),
    };
    Ok(head.body(body).unwrap())
}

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
    pub(super) fn send(&self, request: Request<Body>) -> Reply {
        let client = self.policy.http_client();
        let mut client = client.layer(self.backend.service.clone());
        async move { client.ready().await?.call(request).await }.boxed()
    }

    /// Through the server's stack, with the backend as its handler.
    pub(super) fn serve(&self, request: Request<Body>) -> Reply {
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

type Reply = BoxFuture<'static, Result<Response<Body>, Error>>;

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
