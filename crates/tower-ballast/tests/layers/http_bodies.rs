//! Sending a request body again, and handing a response body on.

use std::io::{self, ErrorKind::ConnectionReset};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body::Body as _;
use http_body_util::{BodyExt, Channel, Full};
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::http::{Body, ReplayBody};
use tower_ballast::{BoxError, ErrorKind, Stop};

use crate::backend;
use crate::scripted::*;

const SMALL_LIMIT: &str = "http.replay_limit = '100KiB'";

fn put<B>(body: B) -> Request<B> {
    Request::put("http://node/").body(body).unwrap()
}

fn fails_once(n: usize) -> Reply {
    reply(if n == 0 { 503 } else { 200 }, &[], "")
}

#[tokio::test(start_paused = true)]
async fn a_stream_within_the_limit_is_sent_again_byte_for_byte() {
    for (count, size) in [(100, 1_024), (10, 10_240)] {
        let (client, log) = client(SMALL_LIMIT, fails_once);
        let response = client
            .oneshot(put(drip(pieces(count, size), ms(1))))
            .await
            .unwrap();
        assert_eq!(response.status(), 200);
        let bodies: Vec<_> = log.all().into_iter().map(|seen| seen.body).collect();
        assert!(bodies == vec![joined(pieces(count, size)); 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_over_the_limit_is_sent_once_and_whole() {
    let (client, log) = client(SMALL_LIMIT, fails_once);
    let response = client
        .oneshot(put(drip(pieces(101, 1_024), ms(1))))
        .await
        .unwrap();
    assert_eq!((response.status().as_u16(), log.count()), (503, 1));
    assert_eq!(report(&response).stop(), Some(Stop::NotReplayable));
    assert!(log.all()[0].body == joined(pieces(101, 1_024)));
}

#[tokio::test]
async fn bytes_in_memory_and_files_have_no_limit() {
    let data = joined(pieces(30, 10_000));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &data).unwrap();
    let boxed = Body::new(Full::new(data.clone()));

    for body in [
        Body::from(data.clone()),
        boxed,
        Body::file(&file).await.unwrap(),
    ] {
        assert_eq!(body.size_hint().exact(), Some(300_000));
        let (client, log) = client(
            &format!("{SMALL_LIMIT}\nretry.base_delay = '1ms'"),
            fails_once,
        );
        assert_eq!(client.oneshot(put(body)).await.unwrap().status(), 200);
        assert!(log.count() == 2 && log.all().iter().all(|seen| seen.body == data));
    }
}

#[tokio::test]
async fn a_file_that_changes_is_never_sent_as_if_whole() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for changed_to in ["longer than before", "cut"] {
        std::fs::write(&file, "original").unwrap();
        let body = Body::file(&file).await.unwrap();
        std::fs::write(&file, changed_to).unwrap();
        let error = format!("{:#}", body.bytes(100).await.unwrap_err());
        assert!(error.contains("changed while it was sent"), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_inner_service_receives_the_callers_own_body_type() {
    async fn echoed<B>(body: B) -> Bytes
    where
        B: ReplayBody + http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let attempts = Log::new();
        let echo = service_fn(move |request: Request<B>| {
            let status = if attempts.push(()) == 0 { 503 } else { 200 };
            async move {
                let body = request
                    .into_body()
                    .collect()
                    .await
                    .map_err(Into::into)?
                    .to_bytes();
                Ok::<_, BoxError>(Response::builder().status(status).body(Full::new(body))?)
            }
        });
        let response = policy("")
            .http_client()
            .layer(echo)
            .oneshot(put(body))
            .await
            .unwrap();
        assert_eq!(response.status(), 200);
        response.into_body().bytes(100).await.unwrap()
    }

    let stream = || drip(vec![Ok("ro".into()), Ok("pe".into())], ms(1));
    assert_eq!(echoed(String::from("rope")).await, "rope");
    assert_eq!(echoed(Full::new(Bytes::from("rope"))).await, "rope");
    assert_eq!(echoed(axum::body::Body::new(stream())).await, "rope");
    assert_eq!(
        echoed(stream().map_err(BoxError::from).boxed()).await,
        "rope"
    );
    assert_eq!(echoed(http_body_util::Empty::new()).await, "");
}

#[tokio::test(start_paused = true)]
async fn a_failure_after_the_first_chunk_revokes_that_reader_and_retries_the_whole_upload() {
    let (attempts, abandoned) = (Log::new(), Log::new());
    let outcomes = abandoned.clone();
    let upstream = service_fn(move |request: Request<Body>| {
        let (is_first, outcomes) = (attempts.push(()) == 0, outcomes.clone());
        async move {
            let mut body = request.into_body();
            if !is_first {
                return Ok::<_, BoxError>(Response::new(Body::from(body.bytes(1 << 20).await?)));
            }
            body.frame().await;
            // As hyper does, the connection goes on reading the body after the response has come.
            tokio::spawn(async move { outcomes.push(body.collect().await.is_ok()) });
            Ok(Response::builder().status(503).body(Body::empty())?)
        }
    });

    // Longer than the limit, which the first attempt never reached.
    let upload = put(drip(pieces(30, 10_000), ms(10)));
    let response = policy(SMALL_LIMIT)
        .http_client()
        .layer(upstream)
        .oneshot(upload)
        .await
        .unwrap();
    assert!(response.into_body().bytes(1 << 20).await.unwrap() == joined(pieces(30, 10_000)));
    assert_eq!(
        abandoned.all(),
        [false],
        "the first upload must not look complete"
    );
}

#[tokio::test(start_paused = true)]
async fn a_stalled_upload_opens_no_breaker_but_a_backend_that_hangs_after_one_does() {
    let timed = "breaker = { on_open = 'refuse', failure_threshold = 1 }";
    let (client, _) = client(timed, |_| backend::hang());
    for (gap, kind) in [
        (FOREVER, ErrorKind::Timeout),
        (FOREVER, ErrorKind::Timeout),
        (ms(1), ErrorKind::Timeout),
        (ms(1), ErrorKind::BreakerOpen),
    ] {
        let upload = post(drip(pieces(2, 10), gap));
        let error = client.clone().oneshot(upload).await.unwrap_err();
        assert_eq!(
            (error.kind(), error.is_outcome_unknown()),
            (kind, kind == ErrorKind::Timeout)
        );
    }
}

#[test]
fn recording_holds_no_more_than_about_the_limit() {
    let fresh =
        (0..1_000).map(|_| io::Result::Ok(http_body::Frame::data(Bytes::from(vec![0; 16_384]))));
    let mut body = Body::new(http_body_util::StreamBody::new(futures_util::stream::iter(
        fresh,
    )));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    let used = allocation_counter::measure(|| {
        let saved = body.save(1 << 20);
        runtime.block_on(async { while body.frame().await.is_some() {} });
        assert!(Body::restore(&saved).is_none());
    });
    assert!(
        (1 << 20..(1 << 20) + 65_536).contains(&used.bytes_max),
        "{used:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn trailers_are_sent_again_and_a_failed_stream_is_not() {
    let trailers = HeaderMap::from_iter([("checksum".parse().unwrap(), "7".parse().unwrap())]);
    let (mut sender, channel) = Channel::<Bytes, BoxError>::new(2);
    sender.send_data("data".into()).await.unwrap();
    sender.send_trailers(trailers.clone()).await.unwrap();
    drop(sender);
    let mut body = Body::new(channel);
    let saved = body.save(100);
    body.collect().await.unwrap();
    let again = Body::restore(&saved).unwrap().collect().await.unwrap();
    assert_eq!(again.trailers(), Some(&trailers));

    let mut broken = drip(vec![Ok("half".into()), Err(ConnectionReset.into())], ms(1));
    let saved = broken.save(100);
    broken.collect().await.unwrap_err();
    assert!(Body::restore(&saved).is_none());
}

fn cut_once(n: usize) -> Reply {
    let last = if n == 0 {
        Err(ConnectionReset.into())
    } else {
        Ok("data: 3\n\n".into())
    };
    reply(
        200,
        &[],
        drip(
            vec![Ok("data: 1\n\n".into()), Ok("data: 2\n\n".into()), last],
            ms(10),
        ),
    )
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_breaks_after_delivery_fails_visibly_and_is_not_retried() {
    let (client, log) = client("", cut_once);
    let mut body = client.oneshot(get()).await.unwrap().into_body();
    for event in ["data: 1\n\n", "data: 2\n\n"] {
        assert_eq!(
            body.frame().await.unwrap().unwrap().into_data().unwrap(),
            event
        );
    }
    assert!(body.frame().await.unwrap().is_err());
    assert!(!body.is_end_stream());
    assert_eq!(log.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_cut_response_is_retried_if_it_fits_the_buffer() {
    for (limit, attempts) in [("1KiB", 2), ("10B", 1)] {
        let (client, log) = client(&format!("http.buffer_limit = '{limit}'"), cut_once);
        let read = client
            .oneshot(get())
            .await
            .unwrap()
            .into_body()
            .bytes(100)
            .await;
        assert_eq!(log.count(), attempts);
        assert_eq!(
            read.ok().map(|bytes| bytes.len()),
            (attempts == 2).then_some(27)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_body_is_handed_on_whole_however_long_or_slow() {
    for (count, size, gap) in [(100, 10_000, ms(1)), (3, 1, secs(2))] {
        let (client, _) = client("", move |_| reply(404, &[], drip(pieces(count, size), gap)));
        let start = Instant::now();
        let response = client.oneshot(get()).await.unwrap();
        assert!(start.elapsed() <= secs(1));
        assert!(response.into_body().bytes(1 << 20).await.unwrap() == joined(pieces(count, size)));
    }
}
