use ballast_tests::{Fault, FaultProxy, Nginx, Rotel, curl};

use crate::program::{ENDPOINT, Program};
use crate::rotel::{spans, tree};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CALLER: &str = "b7ad6b7169203331";
const ECHO: &str = "location / { return 200 '$http_traceparent $http_tracestate'; }";

fn traceparent() -> String {
    format!("00-{TRACE}-{CALLER}-01")
}

fn get(url: &str, traceparent: &str, header: &str) -> String {
    curl(&[
        "-H",
        &format!("traceparent: {traceparent}"),
        "-H",
        header,
        url,
    ])
    .unwrap()
}

#[test]
#[ignore = "needs Rotel and nginx"]
fn a_trace_is_unbroken_through_a_proxy_a_service_and_another_proxy() {
    let (rotel, nginx) = (Rotel::start(), Nginx::start(ECHO));
    let network = FaultProxy::start(nginx.addr());
    network.once(b"GET", Fault::Reset);
    let (http, grpc) = (rotel.http_url(), rotel.grpc_url());

    let over_grpc = [
        (ENDPOINT, &*grpc),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_SERVICE_NAME", "back"),
    ];
    let mut back = Program::proxy("", &network.http_url(), &[], &over_grpc);
    let mut shop = Program::shop(&back.url("/stock?key=SECRET"), &[(ENDPOINT, &http)]);
    let mut front = Program::proxy("", &shop.url(""), &[], &[(ENDPOINT, &http)]);
    get(
        &front.url("/items/rope?token=SECRET"),
        &traceparent(),
        "ballast-subject: SECRET",
    );
    for program in [&mut front, &mut shop, &mut back] {
        program.interrupt();
    }

    let spans = spans(&rotel, 8);
    let keys = [
        "service.name",
        "Name",
        "Kind",
        "retry.attempt_number",
        "retry.tier",
        "error.category",
        "error.transient",
        "http.response.status_code",
    ];
    assert_eq!(
        tree(&spans, CALLER, &keys),
        [
            "Str(ballast) ballast.call SPAN_KIND_INTERNAL",
            "  Str(ballast) ballast.attempt SPAN_KIND_CLIENT Int(1) Int(1) Int(200)",
            "    Str(shop) GET /items/{name} SPAN_KIND_SERVER Int(200)",
            "      Str(shop) ballast.call SPAN_KIND_INTERNAL",
            "        Str(shop) ballast.attempt SPAN_KIND_CLIENT Int(1) Int(1) Int(200)",
            "          Str(back) ballast.call SPAN_KIND_INTERNAL",
            "            Str(back) ballast.attempt SPAN_KIND_CLIENT Int(1) Int(1) Str(connection) Bool(true)",
            "            Str(back) ballast.attempt SPAN_KIND_CLIENT Int(2) Int(1) Int(200)",
        ]
    );
    assert!(spans.iter().all(|span| span["Trace ID"] == TRACE));
    let failed = spans
        .iter()
        .filter(|span| span["Status code"] == "STATUS_CODE_ERROR");
    assert_eq!(failed.count(), 1);
    assert!(!rotel.log().contains("SECRET"));
}

#[test]
#[ignore = "needs Rotel and nginx"]
fn the_upstream_is_told_the_attempts_span_unless_the_header_is_signed() {
    let (rotel, nginx) = (Rotel::start(), Nginx::start(ECHO));
    let mut proxy = Program::proxy("", &nginx.http_url(), &[], &[(ENDPOINT, &rotel.http_url())]);
    let url = proxy.url("/");

    let continued = get(&url, &traceparent(), "tracestate: vendor=1");
    let restarted = get(&url, "junk", "tracestate: vendor=1");
    let signed = get(
        &url,
        &traceparent(),
        "authorization: AWS4-HMAC-SHA256 SignedHeaders=host;traceparent",
    );
    let unsampled = get(
        &url,
        &format!("00-{TRACE}-{CALLER}-00"),
        "tracestate: vendor=1",
    );
    proxy.interrupt();

    let spans = spans(&rotel, 6);
    let attempts = spans
        .iter()
        .filter(|span| span["Name"] == "ballast.attempt");
    let named: Vec<_> = attempts
        .map(|span| format!("00-{}-{}-01", span["Trace ID"], span["ID"]))
        .collect();
    assert_eq!(continued, format!("{} vendor=1", named[0]));
    assert!(continued.contains(TRACE));
    assert_eq!(restarted.trim(), named[1]);
    assert_eq!(signed.trim(), traceparent());
    assert!(
        unsampled.contains(TRACE) && unsampled.ends_with("-00 vendor=1"),
        "{unsampled}"
    );
}

#[test]
#[ignore = "needs nginx"]
fn with_export_off_nothing_is_sent_and_trace_headers_pass_untouched() {
    let (collector, nginx) = (
        Nginx::start("location / { return 200; }"),
        Nginx::start(ECHO),
    );
    let endpoint = collector.http_url();
    let call = |env: &[(&str, &str)]| {
        let mut proxy = Program::proxy("", &nginx.http_url(), &[], env);
        let told = get(&proxy.url("/"), &traceparent(), "accept: */*");
        proxy.interrupt();
        told.trim().to_owned()
    };
    assert_eq!(call(&[]), traceparent());
    assert_eq!(
        call(&[(ENDPOINT, &endpoint), ("OTEL_SDK_DISABLED", "true")]),
        traceparent()
    );
    assert_eq!(collector.requests(), [""; 0]);

    assert_ne!(call(&[(ENDPOINT, &endpoint)]), traceparent());
    ballast_tests::wait_until("the export is logged", || {
        collector.requests() == ["POST /v1/traces 200"]
    });
}

#[test]
#[ignore = "needs Rotel and nginx"]
fn a_dead_collector_fails_no_call_and_does_not_hold_up_the_exit() {
    let (mut crashed, frozen, nginx) = (Rotel::start(), Rotel::start(), Nginx::start(ECHO));
    crashed.stop();
    frozen.freeze();
    for rotel in [&crashed, &frozen] {
        for (protocol, url) in [
            ("http/protobuf", rotel.http_url()),
            ("grpc", rotel.grpc_url()),
        ] {
            // Waiting for one export would take an hour, and the queue is full after a few calls.
            let env = [
                (ENDPOINT, &*url),
                ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
                ("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000"),
                ("OTEL_BSP_MAX_QUEUE_SIZE", "8"),
                ("OTEL_BSP_SCHEDULE_DELAY", "1"),
            ];
            let mut proxy = Program::proxy("", &nginx.http_url(), &[], &env);
            let replies = curl(&[&proxy.url("/[1-100]")]).unwrap();
            assert_eq!(replies.split_whitespace().count(), 100);
            proxy.interrupt();
        }
    }
}
