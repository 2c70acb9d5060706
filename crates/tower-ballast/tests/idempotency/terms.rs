//! What a key is bound to: its caller, its headers, and where it was sent.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use http::{Request, Response, request::Builder};
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::http::{Body, Replica, Unseen};
use tower_ballast::idempotency::{Claim, Ending, Filter, Key, MemoryStore, Record, Store};
use tower_ballast::{Effect, Policies, Report};

use crate::{memory, policies, post, states, summary};

const TENANTS: &str = "scope = 'header:x-tenant'\n";
const HONORED: &str = "[retry]\nupstream_honors_key = true\nmax_attempts = 1\n";

/// A store, and the host and key of each request that an upstream got.
struct Rig {
    store: MemoryStore,
    sent: Arc<Mutex<Vec<String>>>,
}

impl Rig {
    fn new() -> Self {
        Self {
            store: memory(),
            sent: Arc::default(),
        }
    }

    async fn respond(
        &self,
        policy: &str,
        request: Builder,
        reply: Response<Body>,
    ) -> Response<Body> {
        let (sent, reply) = (self.sent.clone(), Arc::new(Mutex::new(Some(reply))));
        let upstream = service_fn(move |request: Request<Body>| {
            let (host, key) = (request.uri().host(), &request.headers()["idempotency-key"]);
            let line = format!("{} {}", host.unwrap_or("-"), key.to_str().unwrap());
            sent.lock().unwrap().push(line);
            std::future::ready(io::Result::Ok(reply.lock().unwrap().take().unwrap()))
        });
        let service = policies(&self.store, policy).service("pay").unwrap();
        let client = service.http_client().layer(upstream);
        let result = client.oneshot(request.body(Body::empty()).unwrap()).await;
        result.unwrap_or_else(|error| error.to_response())
    }

    /// The upstream would answer with `status`.
    async fn send(&self, policy: &str, request: Builder, status: u16) -> String {
        let reply = Response::builder().status(status).body("paid".into());
        summary(self.respond(policy, request, reply.unwrap()).await).await
    }

    fn sent(&self) -> Vec<String> {
        self.sent.lock().unwrap().clone()
    }

    async fn record(&self) -> Record {
        self.store.list(&Filter::default()).await.unwrap().remove(0)
    }
}

/// A keyed request with one header on each line.
fn with(headers: &str) -> Builder {
    let headers = headers.lines().map(|line| line.split_once(": ").unwrap());
    headers.fold(post("k"), |request, (name, value)| {
        request.header(name, value)
    })
}

/// What the second of two requests gets.
async fn repeat(policy: &str, first: Builder, second: Builder) -> String {
    let rig = Rig::new();
    assert_eq!(rig.send(policy, first, 200).await, "200 paid");
    let answer = rig.send(policy, second, 200).await;
    assert_eq!(rig.sent().len(), 1, "{answer}");
    answer
}

const REPLAYED: &str = "200 replayed paid";

#[tokio::test(start_paused = true)]
async fn a_result_goes_only_to_the_same_credentials() {
    for (first, second) in [
        ("authorization: ann", ""),
        ("", "authorization: bob"),
        ("authorization: Bearer ann", "authorization: Bearer bob"),
        ("cookie: id=ann", "cookie: id=bob"),
        ("x-api-key: ann", "api-key: ann"),
        ("proxy-authorization: ann", "proxy-authorization: bob"),
        ("x-datadog-api-key: ann", "x-datadog-api-key: bob"),
        (
            "x-api-key: one\nauthorization: ann",
            "x-api-key: one\nauthorization: bob",
        ),
        ("x-hub-signature-256: true", "x-hub-signature-256: forged"),
    ] {
        let refused = repeat("", with(first), with(second)).await;
        assert_eq!(refused, "422 KeyOfAnotherCaller", "{first}");
        assert_eq!(repeat("", with(first), with(first)).await, REPLAYED);
        let waived = "same_credentials = false";
        assert_eq!(repeat(waived, with(first), with(second)).await, REPLAYED);
    }
}

#[tokio::test(start_paused = true)]
async fn a_signed_request_is_known_by_its_signer() {
    for form in [
        "authorization: AWS4-HMAC-SHA256 Credential=WHO/TRY/eu/s3/aws4_request, SignedHeaders=host, Signature=TRY\nx-amz-date: TRY",
        "authorization: AWS WHO:TRY",
        "authorization: SharedKey WHO:TRY\nx-ms-date: TRY",
        "authorization: OAuth oauth_consumer_key=\"app\", oauth_token=\"WHO\", oauth_nonce=\"TRY\", oauth_signature=\"TRY\"",
        "authorization: Digest username=\"WHO\", realm=\"r\", nonce=\"TRY\", response=\"TRY\"",
        "signature-input: s=(\"@method\");created=TRY;keyid=\"WHO\"\nsignature: s=:TRY:",
        "authorization: DPoP WHO\ndpop: TRY",
        "x-api-key: WHO\nx-signature: TRY\nx-timestamp: TRY",
    ] {
        let signed = |who, attempt| with(&form.replace("WHO", who).replace("TRY", attempt));
        let again = repeat("", signed("ann", "1"), signed("ann", "2")).await;
        assert_eq!(again, REPLAYED, "{form}");
        let other = repeat("", signed("ann", "1"), signed("bob", "1")).await;
        assert_eq!(other, "422 KeyOfAnotherCaller", "{form}");
    }
}

#[tokio::test(start_paused = true)]
async fn another_caller_does_not_take_over_unknown_work() {
    let rig = Rig::new();
    rig.send(HONORED, with("authorization: ann"), 500).await;
    let other = rig.send(HONORED, with("authorization: bob"), 200).await;
    assert_eq!((&*other, rig.sent().len()), ("422 KeyOfAnotherCaller", 1));
}

#[tokio::test(start_paused = true)]
async fn a_header_counts_unless_it_describes_one_try() {
    let pair = |name: &str| (with(&format!("{name}: a")), with(&format!("{name}: b")));
    for name in
        "host x-amz-target soapaction x-http-method-override stripe-account x-amz-copy-source \
                 destination if-match content-type x-forwarded-user x-session-id x-vercel-oidc-token \
                 x-anything"
            .split_whitespace()
    {
        let (first, second) = pair(name);
        assert_eq!(repeat("", first, second).await, "422 KeyReused", "{name}");
        let ((first, second), policy) = (pair(name), format!("ignore_headers = ['{name}']"));
        assert_eq!(repeat(&policy, first, second).await, REPLAYED, "{name}");
    }
    for name in "traceparent x-request-id x-correlation-id user-agent date x-forwarded-for \
                 x-stainless-retry-count amz-sdk-invocation-id x-request-timeout-ms accept-encoding"
        .split_whitespace()
    {
        let (first, second) = pair(name);
        assert_eq!(repeat("", first, second).await, REPLAYED, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_host_counts_but_not_a_listeners_or_replicas_address() {
    let at = |url| post("k").uri(url);
    for other in ["http://b/pay", "http://a:81/pay"] {
        assert_eq!(
            repeat("", at("http://a/pay"), at(other)).await,
            "422 KeyReused"
        );
    }
    let replica = |url| at(url).extension(Replica);
    for (first, second) in [
        (at("http://a/pay"), at("http://A:80/pay")),
        (replica("http://a/pay"), replica("http://b/pay")),
        (with("host: 10.0.0.1:80"), with("host: [::1]:81")),
        (with("host: shop.test:80"), with("host: shop.test:81")),
    ] {
        assert_eq!(repeat("", first, second).await, REPLAYED);
    }
}

#[tokio::test(start_paused = true)]
async fn no_header_is_stored_and_a_record_is_bounded() {
    let rig = Rig::new();
    let many = |last| {
        let request = with("authorization: SECRET\nx-email: SECRET").header("x-z", last);
        (0..500).fold(request, |request, n| request.header(format!("x-{n}"), "v"))
    };
    rig.send("", many("1"), 200).await;
    let terms = rig.record().await.terms.unwrap();
    assert!(!terms.contains("SECRET") && terms.len() < 4000, "{terms}");
    assert_eq!(rig.send("", many("1"), 200).await, REPLAYED);
    assert_eq!(rig.send("", many("2"), 200).await, "422 KeyReused");
}

#[tokio::test(start_paused = true)]
async fn a_scope_that_may_be_a_credential_must_be_declared_public() {
    let doubtful = "scope = 'header:x-org-key'\n";
    let error = Policies::parse("pay", &format!("[idempotency]\n{doubtful}")).unwrap_err();
    assert!(error.to_string().contains("public_scope"), "{error}");
    let (rig, public) = (Rig::new(), format!("{doubtful}public_scope = true"));
    let copied = "x-org-key: 0123456789abcdef\nauthorization: Bearer 0123456789abcdef";
    for (policy, headers) in [(TENANTS, "x-tenant: eyJh.e30.c2ln"), (&public, copied)] {
        assert_eq!(
            rig.send(policy, with(headers), 200).await,
            "500 IdempotencyNotSetUp"
        );
    }
    assert_eq!(states(&rig.store).await, "");
    assert_eq!(
        rig.send(&public, with("x-org-key: 7"), 200).await,
        "200 paid"
    );
}

#[tokio::test(start_paused = true)]
async fn a_client_ignores_the_key_of_a_get() {
    let rig = Rig::new();
    for _ in 0..2 {
        assert_eq!(rig.send("", post("k").method("GET"), 200).await, "200 paid");
    }
    assert_eq!(states(&rig.store).await, "");
}

#[tokio::test(start_paused = true)]
async fn a_replay_is_in_a_coding_that_its_caller_accepts() {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(b"paid").unwrap();
    let (rig, zipped) = (Rig::new(), gzip.finish().unwrap());
    for (accepts, is_zipped) in [
        ("accept-encoding: gzip", true),
        ("accept-encoding: br, GZIP;q=0.5", true),
        ("accept-encoding: *", true),
        ("accept-encoding: identity", false),
        ("accept-encoding: gzip;q=0, *", false),
        ("", false),
    ] {
        let reply = Response::builder().header("content-encoding", "gzip");
        let reply = reply
            .header("content-length", zipped.len())
            .body(zipped.clone().into());
        let (head, body) = rig
            .respond("", with(accepts), reply.unwrap())
            .await
            .into_parts();
        let expected = if is_zipped { &zipped[..] } else { b"paid" };
        assert_eq!(body.bytes(99).await.unwrap(), expected, "{accepts}");
        assert_eq!(head.headers.contains_key("content-encoding"), is_zipped);
        assert_eq!(head.headers["content-length"], expected.len().to_string());
    }
    assert_eq!(rig.sent().len(), 1);
}

/// Upstreams store these keys, so they are a format.
#[tokio::test(start_paused = true)]
async fn the_key_that_goes_upstream_includes_the_scope() {
    let rig = Rig::new();
    let signed = "x-tenant: c\nauthorization: AWS4-HMAC-SHA256 Credential=a/1, SignedHeaders=idempotency-key, Signature=1";
    for (policy, headers) in [
        (TENANTS, "x-tenant: a"),
        (TENANTS, "x-tenant: b"),
        (TENANTS, signed),
        ("", ""),
    ] {
        rig.send(policy, with(headers), 200).await;
    }
    assert_eq!(
        rig.sent(),
        [
            "- 26228ac8-58a9-8b94-9fa6-b7074dcf19d7",
            "- c941407e-8d10-84e7-a788-7b1796aa1285",
            "- k",
            "- k"
        ]
    );
    assert_eq!(
        rig.record().await.upstream_key(),
        "26228ac8-58a9-8b94-9fa6-b7074dcf19d7"
    );
}

#[tokio::test(start_paused = true)]
async fn a_client_with_unseen_headers_sends_the_scoped_key_too() {
    let rig = Rig::new();
    let request = with("x-tenant: a").extension(Unseen::ALL);
    rig.send(TENANTS, request, 200).await;
    assert_eq!(rig.sent(), ["- 26228ac8-58a9-8b94-9fa6-b7074dcf19d7"]);
}

#[tokio::test(start_paused = true)]
async fn a_client_with_unseen_headers_is_served_only_if_the_request_says_who_is_calling() {
    let waived = format!("{TENANTS}same_credentials = false");
    for (policy, token, served) in [
        (TENANTS, None, false),
        (TENANTS, Some("Bearer a"), true),
        (&waived, None, true),
    ] {
        let rig = Rig::new();
        let request = || {
            let request = with("x-tenant: a").extension(Unseen::ALL);
            token.iter().fold(request, |request, token| {
                request.header("authorization", *token)
            })
        };
        rig.send(policy, request(), 200).await;
        let repeat = rig.send(policy, request(), 200).await;
        assert_eq!(
            (repeat.starts_with("200"), rig.sent().len()),
            (served, 1),
            "{repeat}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn unknown_work_runs_again_only_where_it_was_sent() {
    let (rig, at) = (Rig::new(), |url| post("k").uri(url).extension(Replica));
    rig.send(HONORED, at("http://a/pay"), 500).await;
    // A try that has no effect does not free the key, since the first may have had one.
    rig.send(HONORED, at("http://a/pay"), 401).await;
    assert_eq!(
        rig.send(HONORED, at("http://b/pay"), 200).await,
        "409 OutcomeUnknown"
    );
    assert_eq!(rig.send(HONORED, at("http://a/pay"), 200).await, "200 paid");
    assert_eq!(rig.sent(), ["a k"; 3]);
}

#[tokio::test(start_paused = true)]
async fn unknown_work_stays_blocked_when_the_endpoints_change() {
    let routed = format!("{HONORED}[endpoints]\nurls = ['http://b']");
    for (first, second) in [(&*routed, HONORED), (HONORED, &*routed)] {
        let (rig, request) = (Rig::new(), || post("k").uri("http://a/pay"));
        rig.send(first, request(), 500).await;
        assert_eq!(rig.send(second, request(), 200).await, "409 OutcomeUnknown");
    }
}

#[tokio::test(start_paused = true)]
async fn the_record_names_the_endpoint_that_was_chosen() {
    let (rig, at) = (Rig::new(), |url| post("k").uri(url).extension(Replica));
    let routed = format!("{HONORED}[endpoints]\nurls = ['http://b']");
    rig.send(&routed, at("http://a/pay"), 500).await;
    assert!(rig.record().await.sent_to().unwrap().starts_with('b'));
    let elsewhere = rig.send(HONORED, at("http://a/pay"), 200).await;
    assert_eq!(elsewhere, "409 OutcomeUnknown");
    assert_eq!(rig.send(HONORED, at("http://b/pay"), 200).await, "200 paid");
    assert_eq!(rig.sent(), ["b k"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_repeat_that_is_turned_away_does_not_say_that_nothing_happened() {
    let rig = Rig::new();
    rig.send(HONORED, post("k"), 500).await;
    let reply = Response::builder().status(429).body(Body::empty());
    let response = rig.respond(HONORED, post("k"), reply.unwrap()).await;
    let report = response.extensions().get::<Report>().unwrap();
    assert_eq!(report.effect(), Effect::Unknown);
}

#[tokio::test(start_paused = true)]
async fn a_record_of_an_earlier_release_keeps_its_bare_key() {
    let (rig, now) = (Rig::new(), Rig::new());
    now.send(TENANTS, with("x-tenant: a"), 500).await;
    let fingerprint = now.record().await.fingerprint;
    let old = Claim::new(Key::new("pay", "a", "k"), fingerprint);
    rig.store.claim(&old).await.unwrap();
    rig.store.settle(&old, Ending::Unknown).await.unwrap();

    let honored = format!("{TENANTS}{HONORED}");
    let blocked = rig.send(&honored, with("x-tenant: a"), 200).await;
    assert_eq!(blocked, "409 OutcomeUnknown", "nobody knows where it went");
    for status in [500, 200] {
        let rerun = format!("on_unknown = 'rerun'\n{honored}");
        rig.send(&rerun, with("x-tenant: a"), status).await;
    }
    assert_eq!(rig.sent(), ["- k"; 2]);
}
