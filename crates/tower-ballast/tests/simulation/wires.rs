//! The two kinds of request: plain structs under a protocol of their own, and HTTP.

use http::{Method, Request, Response, Uri};
use serde::{Deserialize, Serialize};
use tower::util::BoxCloneService;
use tower::{Layer, ServiceExt};
use tower_ballast::http::{Body, Http, HttpCodec, plain};
use tower_ballast::idempotency::{Codec, JsonCodec};
use tower_ballast::{
    BoxError, Category, Effect, Error, Failure, Names, Protocol, Repeat, Report, ServicePolicy,
};

use crate::backend::{Reply, classify_unsent};
use crate::scenario::{Millis, NODES};
use crate::stacks::{Boxed, boxed};
use crate::trace::{CallId, Job, NoteId, Outcome};
use crate::world::ms;

pub(crate) trait Wire: Sized + 'static {
    type Request: Send + 'static;
    type Response: Send + 'static;
    type Protocol: Protocol<Self::Request, Self::Response, Saved: Send> + Default + Send + 'static;
    type Codec: Codec<Self::Request, Self::Response>;

    /// Whether a retry layer can give a key to a request that has none.
    const TAKES_KEYS: bool;

    fn codec() -> Self::Codec;
    fn request(call: CallId, job: Job) -> Self::Request;
    fn call_of(request: &Self::Request) -> CallId;
    fn response(reply: Reply) -> Self::Response;
    fn outcome(response: &Self::Response) -> Outcome;
    fn by_policy(policy: &ServicePolicy, inner: Boxed<Self>) -> Boxed<Self>;

    /// What goes below layers that are built by hand.
    fn adapt(inner: Boxed<Self>) -> Boxed<Self> {
        inner
    }
}

fn outcome(receipt: Option<NoteId>, report: Option<&Report>) -> Outcome {
    match receipt {
        Some(receipt) => Outcome::Done { receipt },
        None => Outcome::Failed {
            kind: None,
            effect: report.map(Report::effect),
        },
    }
}

#[derive(Clone, Default)]
pub(crate) struct Plain;

#[derive(Clone, Serialize)]
pub(crate) struct Order {
    #[serde(skip)]
    call: CallId,
    #[serde(skip)]
    job: Job,
    key: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Receipt {
    reply: Reply,
    #[serde(skip)]
    report: Option<Report>,
}

impl Protocol<Order, Receipt> for Plain {
    type Saved = Order;

    fn save(&self, order: &mut Order) -> Order {
        order.clone()
    }

    fn restore(&self, saved: &Order) -> Option<Order> {
        Some(saved.clone())
    }

    fn classify(&self, result: Result<&Receipt, &Error>) -> Option<Failure> {
        let refusal = |code, category| {
            Failure::transient(code)
                .with_category(category)
                .with_effect(Effect::NotApplied)
        };
        let receipt = match result {
            Ok(receipt) => receipt,
            Err(error) => return classify_unsent(error),
        };
        Some(match receipt.reply {
            Reply::Done { .. } => return None,
            Reply::Throttled { hint: None } => refusal("Throttled", Category::Throttled),
            Reply::Throttled { hint: Some(hint) } => {
                refusal("Throttled", Category::Throttled).with_hint(ms(hint))
            }
            Reply::Unavailable { hint } => {
                refusal("Unavailable", Category::Server).with_hint(ms(hint))
            }
            Reply::Starting => refusal("Starting", Category::Warmup),
            Reply::Crashed => Failure::transient("Crashed"),
            Reply::Rejected => Failure::permanent("Rejected").with_category(Category::Client),
        })
    }

    fn repeat(&self, order: &Order) -> Repeat {
        if order.job.safe {
            Repeat::Safe
        } else {
            Repeat::Never
        }
    }

    fn names<'a>(&'a self, order: &'a Order) -> Names<'a> {
        Names::new().with_node(NODES[order.job.node])
    }

    fn key<'a>(&'a self, order: &'a Order) -> Option<&'a str> {
        order.key.as_deref()
    }

    fn annotate(&self, receipt: &mut Receipt, report: Report) {
        receipt.report = Some(report);
    }
}

impl Wire for Plain {
    type Request = Order;
    type Response = Receipt;
    type Protocol = Self;
    type Codec = JsonCodec<Order>;

    const TAKES_KEYS: bool = false;

    fn codec() -> JsonCodec<Order> {
        JsonCodec::new(|order: &Order| order.key.as_deref())
    }

    fn request(call: CallId, job: Job) -> Order {
        Order {
            call,
            job,
            key: job.key.map(|key| key.to_string()),
        }
    }

    fn call_of(order: &Order) -> CallId {
        order.call
    }

    fn response(reply: Reply) -> Receipt {
        Receipt {
            reply,
            report: None,
        }
    }

    fn outcome(receipt: &Receipt) -> Outcome {
        match receipt.reply {
            Reply::Done { receipt } => Outcome::Done { receipt },
            _ => outcome(None, receipt.report.as_ref()),
        }
    }

    fn by_policy(policy: &ServicePolicy, inner: Boxed<Self>) -> Boxed<Self> {
        boxed(policy.stack(Plain).codec(Self::codec()).layer(inner))
    }
}

pub(crate) struct OverHttp;

impl OverHttp {
    pub(crate) fn hint(response: &Response<Body>) -> Option<Millis> {
        number(response, "retry-after-ms")
            .or_else(|| Some(number(response, "retry-after")? * 1_000))
    }
}

fn number(response: &Response<Body>, header: &str) -> Option<u64> {
    Some(
        response
            .headers()
            .get(header)?
            .to_str()
            .unwrap()
            .parse()
            .unwrap(),
    )
}

impl Wire for OverHttp {
    type Request = Request<Body>;
    type Response = Response<Body>;
    type Protocol = Http;
    type Codec = HttpCodec;

    const TAKES_KEYS: bool = true;

    fn codec() -> HttpCodec {
        Http::new().client_codec()
    }

    fn request(call: CallId, job: Job) -> Request<Body> {
        let mut request = Request::new(Body::from(String::from("an order")));
        *request.method_mut() = if job.safe { Method::PUT } else { Method::POST };
        *request.uri_mut() = Uri::from_static(["http://a/", "http://b/"][job.node]);
        request.extensions_mut().insert::<CallId>(call);
        if let Some(key) = job.key {
            request.headers_mut().insert("idempotency-key", key.into());
        }
        request
    }

    fn call_of(request: &Request<Body>) -> CallId {
        *request.extensions().get().unwrap()
    }

    fn response(reply: Reply) -> Response<Body> {
        const LOADING: &str =
            r#"{"error":{"code":503,"message":"Loading model","type":"unavailable_error"}}"#;
        let (head, mut body) = (Response::builder(), "");
        let head = match reply {
            Reply::Done { receipt } => head.header("receipt", receipt),
            Reply::Throttled { hint: None } => head.status(429),
            Reply::Throttled { hint: Some(hint) } => {
                head.status(429).header("retry-after-ms", hint)
            }
            Reply::Unavailable { hint } => head.status(503).header("retry-after-ms", hint),
            Reply::Crashed => head.status(500),
            Reply::Rejected => head.status(400),
            Reply::Starting => {
                body = LOADING;
                head.status(503).header("content-type", "application/json")
            }
        };
        head.body(Body::from(body.to_owned())).unwrap()
    }

    fn outcome(response: &Response<Body>) -> Outcome {
        let receipt = number(response, "receipt").map(|receipt| receipt as NoteId);
        outcome(receipt, response.extensions().get())
    }

    fn by_policy(policy: &ServicePolicy, inner: Boxed<Self>) -> Boxed<Self> {
        boxed(policy.http_client().layer(plain(inner)))
    }

    fn adapt(inner: Boxed<Self>) -> Boxed<Self> {
        BoxCloneService::new(
            Http::new()
                .adapter()
                .layer(plain(inner))
                .map_err(Into::<BoxError>::into),
        )
    }
}
