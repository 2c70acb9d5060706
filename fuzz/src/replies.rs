//! A reply's headers and error body, given to a client. The first line is a status, and the kind of
//! POST that it answers: `plain`, `keyed`, `upload` (S3) or `neo4j`.

use std::io::{self, Read};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_ENCODING;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::http::Body;
use tower_ballast::policy::PolicySet;
use tower_ballast::{Effect, Policies, Report};

use crate::message::Message;

const LIMIT: Duration = Duration::from_secs(10);

static POLICY: LazyLock<PolicySet> = LazyLock::new(|| {
    let toml = "timeout = { attempt = '10s', total = '10s' }\nretry.max_attempts = 2";
    PolicySet::parse_with("client", toml, &Default::default()).unwrap()
});

pub(crate) fn check(input: &[u8]) -> bool {
    parse(input).is_some_and(|(request, reply)| crate::on_paused_time(compare(request, reply)))
}

fn parse(input: &[u8]) -> Option<(Request<()>, Response<Bytes>)> {
    let message = Message::parse(input)?;
    let (status, kind) = message.first_line.split_once(' ')?;
    let request = match kind {
        "plain" => Request::post("/"),
        "keyed" => Request::post("/").header("idempotency-key", "k"),
        "upload" => Request::post("/bucket/key?uploadId=1"),
        "neo4j" => Request::post("/db/neo4j/tx/commit"),
        _ => return None,
    };
    let body = Bytes::copy_from_slice(message.body);
    let mut reply = Response::builder().status(status).body(body).ok()?;
    *reply.headers_mut() = message.headers;
    Some((request.body(()).ok()?, reply))
}

/// How a body is cut into frames or compressed must not change what it says.
async fn compare(request: Request<()>, reply: Response<Bytes>) -> bool {
    let whole = verdict(&request, &reply, usize::MAX).await;
    let status = reply.status().as_u16();
    let (is_plain, has_body) = (request.uri() == "/", !reply.body().is_empty());
    if let Some((_, effect)) = whole.as_ref().filter(|_| is_plain && status == 500) {
        let is_grpc = reply.headers().contains_key("grpc-status");
        assert!(is_grpc || *effect == Effect::Unknown, "a 500 was made safe");
    }
    if has_body {
        let frame = 1 + reply.body().len() / 8;
        assert_eq!(verdict(&request, &reply, frame).await, whole, "in frames");
    }
    if has_body && status >= 400 && !reply.headers().contains_key(CONTENT_ENCODING) {
        let zipped = verdict(&request, &gzip(reply), usize::MAX).await;
        assert_eq!(zipped, whole, "compressed");
    }
    whole.is_some()
}

/// The failure's code and effect, from a backend that always gives `reply`.
async fn verdict(
    request: &Request<()>,
    reply: &Response<Bytes>,
    frame: usize,
) -> Option<(String, Effect)> {
    let is_keyed = request.headers().contains_key("idempotency-key");
    let is_upload = request.uri().query().is_some();
    let attempts = Arc::new(AtomicU32::new(0));
    let (counted, sent) = (attempts.clone(), reply.clone());
    let backend = service_fn(move |_: Request<Body>| {
        counted.fetch_add(1, Ordering::Relaxed);
        std::future::ready(io::Result::Ok(
            sent.clone().map(|body| in_frames(body, frame)),
        ))
    });
    let policy = Policies::from(POLICY.clone()).with_seed(0);
    let client = policy.service("client").unwrap().http_client();
    let (start, request) = (Instant::now(), request.clone().map(|()| Body::empty()));
    let (head, body) = client
        .layer(backend)
        .oneshot(request)
        .await
        .unwrap()
        .into_parts();

    assert!(start.elapsed() <= LIMIT);
    assert_eq!(head.status, reply.status());
    assert_eq!(body.collect().await.unwrap().to_bytes(), reply.body());
    let attempts = attempts.load(Ordering::Relaxed);
    let report = head.extensions.get::<Report>();
    assert_eq!(attempts, report.map_or(1, Report::attempts));
    let failure = report?.failure();
    if attempts > 1 {
        let is_safe = match failure.code() {
            "idempotency_key_in_use" => is_keyed,
            code => is_upload && code.starts_with("S3_"),
        };
        assert!(is_safe || failure.effect() == Effect::NotApplied);
        assert!(failure.hint().is_none_or(|hint| start.elapsed() >= hint));
    }
    Some((failure.code().to_owned(), failure.effect()))
}

fn in_frames(body: Bytes, size: usize) -> Body {
    let frames = body.chunks(size).map(|chunk| body.slice_ref(chunk));
    let frames: Vec<_> = frames.map(Frame::data).map(io::Result::Ok).collect();
    Body::new(StreamBody::new(futures_util::stream::iter(frames)))
}

fn gzip(reply: Response<Bytes>) -> Response<Bytes> {
    let mut reply = reply.map(|plain| {
        let mut zipped = Vec::new();
        let mut encoder = flate2::bufread::GzEncoder::new(&plain[..], flate2::Compression::fast());
        encoder.read_to_end(&mut zipped).unwrap();
        zipped.into()
    });
    let coding = http::HeaderValue::from_static("gzip");
    reply.headers_mut().insert(CONTENT_ENCODING, coding);
    reply
}
