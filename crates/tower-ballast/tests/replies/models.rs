//! Model APIs: streams until their first output, and replies about a quota.

use std::time::Duration;

use tokio::time::Instant;

use crate::script::{Upstream, reply, report, request, stream};

const MODEL: &str = "preset = 'model'";
const CHAT: &str = "POST /v1/chat/completions";
const EVENTS: &[(&str, &str)] = &[("content-type", "text/event-stream; charset=utf-8")];
const TEXT: &str = "data: {\"text\":\"overloaded_error\",\"error\":null}\n\n";
const BUSY: &str = "event: error\r\ndata: {\"error\":{\"type\":\"overloaded_error\"}}\r\n\r\n";
const OPENINGS: [&str; 7] = [
    ": waiting\n\nretry: 5\n\n",
    "event: ping\ndata: 1\n\n",
    "event: response.created\ndata: {\"type\":\"response.created\",\"response\":{\"error\":null}}\n\n",
    "data: {\"type\":\"response.output_item.added\",\"item\":{\"type\":\"message\",\"content\":[]}}\n\n",
    "data: {\"type\":\"message_start\"}\n\ndata: {\"type\":\"content_block_start\",\"content_block\":{\"type\":\"text\",\"text\":\"\"}}\n\n",
    "data: {\"choices\":[],\"prompt_filter_results\":[{}]}\n\n",
    "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":null},\"finish_reason\":null}]}\n\n",
];

type Pieces = Vec<(u64, Option<&'static str>)>;

fn at_once(pieces: &[&'static str]) -> Pieces {
    pieces.iter().map(|piece| (0, Some(*piece))).collect()
}

/// The failure that was retried, if any was, when the first attempt streams this.
async fn retried_for(first: Pieces) -> Option<String> {
    let upstream = Upstream::new(MODEL, move |n, _| {
        let pieces = if n == 0 {
            first.clone()
        } else {
            at_once(&[TEXT])
        };
        reply(200, EVENTS, stream(pieces))
    });
    let response = upstream.send(request(CHAT, &[])).await.unwrap();
    if upstream.arrivals().len() == 1 {
        return None;
    }
    let code = report(&response).failure().code().to_owned();
    assert_eq!(response.into_body().bytes(999).await.unwrap(), TEXT);
    Some(code)
}

#[tokio::test(start_paused = true)]
async fn an_error_a_hang_up_or_silence_is_retried_after_any_opening() {
    let (start, end) = BUSY.split_at(30);
    for opening in OPENINGS {
        for (rest, code) in [
            (at_once(&[start, end]), "model_overloaded"),
            (vec![(20, Some(BUSY))], "model_overloaded"),
            (vec![], "model_stream_empty"),
            (vec![(1, None)], "ConnectionResetError"),
            (vec![(31, Some(TEXT))], "ReadTimeoutError"),
        ] {
            let retried = retried_for([at_once(&[opening]), rest].concat()).await;
            assert_eq!(retried.as_deref(), Some(code), "{opening}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_apis_stream_error_is_retried_unless_it_blames_the_request() {
    #[rustfmt::skip]
    let errors = [
        (r#"data: {"type":"error","error":{"code":"server_is_overloaded"}}"#, Some("model_overloaded")),
        (r#"data: {"type":"error","code":"rate_limit_exceeded"}"#, Some("model_rate_limited")),
        (r#"data: {"type":"response.failed","response":{"error":{"code":"server_error"}}}"#, Some("model_stream_error")),
        (r#"data:{"error":"Model is overloaded","error_type":"overloaded"}"#, Some("model_overloaded")),
        (r#"{"error":"server busy, please try again."}"#, Some("model_overloaded")),
        ("event: error\ndata: upstream went away", Some("model_stream_error")),
        (r#"data: {"type":"response.failed","response":{"error":{"code":"invalid_prompt"}}}"#, None),
        (r#"data: {"error":{"code":400,"message":"too long"}}"#, None),
        (r#"data: {"error":{"code":"insufficient_quota"}}"#, None),
    ];
    for (event, code) in errors {
        assert_eq!(
            retried_for(at_once(&[event])).await.as_deref(),
            code,
            "{event}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_retried_after_output() {
    let tool =
        "data: {\"type\":\"response.output_item.added\",\"item\":{\"type\":\"mcp_call\"}}\n\n";
    let long_opening = ": padding\n".repeat(30_000).leak();
    for output in [TEXT, tool, "data: [DONE]\n\n", long_opening] {
        for end in [Some(BUSY), None] {
            assert_eq!(retried_for(vec![(0, Some(output)), (0, end)]).await, None);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_head_is_held_until_the_first_output_and_only_for_safe_inference() {
    let impatient = "preset = 'model'\ntimeout.attempt = '2s'";
    for (policy, line, held) in [
        (MODEL, CHAT, 5),
        (impatient, CHAT, 2),
        ("repeat = 'safe'", "POST /notifications", 0),
        ("", CHAT, 0),
    ] {
        let upstream = Upstream::new(policy, |_, _| {
            let pieces = vec![(0, Some(OPENINGS[1])), (5, Some(TEXT)), (3, Some(TEXT))];
            reply(200, EVENTS, stream(pieces))
        });
        let start = Instant::now();
        let response = upstream.send(request(line, &[])).await.unwrap();
        assert_eq!(start.elapsed().as_secs(), held, "{policy} {line}");
        let body = response.into_body().bytes(999).await.unwrap();
        assert_eq!(body, [OPENINGS[1], TEXT, TEXT].concat());
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_larger_than_the_providers_whole_limit_is_sent_once() {
    let body = r#"{"error":{"code":"rate_limit_exceeded","message":"Request too large for big-1 on tokens per min"}}"#;
    let upstream = Upstream::new(MODEL, move |_, _| reply(429, &[], body));
    let response = upstream.send(request(CHAT, &[])).await.unwrap();
    assert_eq!(
        report(&response).failure().code(),
        "model_request_too_large"
    );
    assert_eq!(upstream.arrivals().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_spent_quota_is_waited_for_until_it_has_room() {
    let spent = |reset| {
        [
            ("x-ratelimit-remaining-requests", "0"),
            ("x-ratelimit-reset-requests", reset),
        ]
    };
    let with_limit = [&spent("59s")[..], &[("x-ratelimit-limit-requests", "600")]].concat();
    for (headers, seconds) in [
        (spent("20.5s").to_vec(), 20),
        (with_limit, 10),
        (vec![("ratelimit", "limit=9, remaining=0, reset=5")], 5),
    ] {
        let upstream = Upstream::new(MODEL, move |n, _| match n {
            0 => reply(429, &headers, ""),
            _ => reply(200, &[], ""),
        });
        upstream.send(request(CHAT, &[])).await.unwrap();
        let wait = upstream.arrivals()[1] - Duration::from_secs(seconds);
        assert!(wait < Duration::from_secs(2), "{wait:?}");
    }
}
