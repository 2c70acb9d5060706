//! A request's deadline, key and scope headers, sent twice to a server.

use std::io;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use http::{HeaderMap, Request, Response};
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::http::Body;
use tower_ballast::idempotency::MemoryStore;
use tower_ballast::policy::PolicySet;
use tower_ballast::{Context, Policies};

use crate::message::Message;

const LIMIT: Duration = Duration::from_secs(3_600);

static POLICY: LazyLock<PolicySet> = LazyLock::new(|| {
    let toml = "timeout = { attempt = '1h', total = '1h' }\nidempotency.scope = 'header:x-tenant'";
    PolicySet::parse_with("server", toml, &Default::default()).unwrap()
});

pub(crate) fn check(input: &[u8]) -> bool {
    let Some(message) = Message::parse(input) else {
        return false;
    };
    let Ok(uri) = message.first_line.parse::<http::Uri>() else {
        return false;
    };
    let mut request = Request::post(uri).body(message.body.to_vec()).unwrap();
    *request.headers_mut() = message.headers;
    crate::on_paused_time(send_twice(request))
}

async fn send_twice(request: Request<Vec<u8>>) -> bool {
    let times_left = Arc::new(Mutex::new(Vec::new()));
    let noted = times_left.clone();
    let handler = service_fn(move |_: Request<Body>| {
        let noted = noted.clone();
        async move {
            let left = Context::current().deadline().unwrap() - Instant::now();
            noted.lock().unwrap().push(left);
            io::Result::Ok(Response::new(Body::empty()))
        }
    });
    let policies = Policies::from(POLICY.clone()).with_store(MemoryStore::new(10, 1 << 20));
    let server = policies.service("server").unwrap().http_server();
    let server = server.layer(handler);
    let mut replies = Vec::new();
    for _ in 0..2 {
        let sent = server.clone().oneshot(request.clone().map(Body::from));
        replies.push(sent.await.unwrap());
    }
    policies.shutdown().await;

    let allowed = time_allowed(request.headers());
    let times_left = times_left.lock().unwrap();
    if allowed.is_zero() {
        assert!(times_left.is_empty(), "an expired call was handled");
    } else if !request.headers().contains_key("idempotency-key") {
        assert_eq!(*times_left, [allowed; 2]);
    } else if times_left.is_empty() {
        assert!(replies.iter().all(|reply| !is_success(reply)));
    } else {
        assert_eq!(times_left.len(), 1, "keyed work ran twice");
        assert_eq!(replies[1].headers()["idempotent-replayed"], "true");
    }
    !times_left.is_empty()
}

fn is_success(reply: &Response<Body>) -> bool {
    reply.status().is_success() && !reply.headers().contains_key("grpc-status")
}

/// A second reading of the deadline headers, which shares no code with the first.
fn time_allowed(headers: &HeaderMap) -> Duration {
    let nanos = headers.iter().filter_map(|(name, value)| {
        let (digits, unit) = match (name.as_str(), value.as_bytes()) {
            ("grpc-timeout", [digits @ .., unit]) if digits.len() <= 8 => (digits, *unit),
            ("x-request-timeout-ms" | "connect-timeout-ms", digits) => (digits, b'm'),
            ("x-envoy-expected-rq-timeout-ms", digits) if digits.iter().any(|d| *d != b'0') => {
                (digits, b'm')
            }
            _ => return None,
        };
        let sizes = [
            1,
            1e3 as u64,
            1e6 as u64,
            1e9 as u64,
            60e9 as u64,
            3_600e9 as u64,
        ];
        let size = sizes[b"numSMH".iter().position(|known| *known == unit)?];
        let count = digits.iter().try_fold(0, |count: u64, digit| {
            let digit = char::from(*digit).to_digit(10)?;
            Some(count.saturating_mul(10).saturating_add(digit.into()))
        })?;
        (!digits.is_empty()).then_some(count.saturating_mul(size))
    });
    nanos.map(Duration::from_nanos).fold(LIMIT, Duration::min)
}
