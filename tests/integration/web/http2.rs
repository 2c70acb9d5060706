use http::Response;
use tokio::net::TcpListener;
use tower_ballast::Effect;
use tower_ballast_clients::reqwest::SendThrough;

use crate::{client_builder, policy};

/// Redirects `/order`, and refuses every other stream.
async fn serve(listener: TcpListener) {
    while let Ok((socket, _)) = listener.accept().await {
        tokio::spawn(async move {
            let mut connection = h2::server::handshake(socket).await.unwrap();
            while let Some(Ok((request, mut respond))) = connection.accept().await {
                if request.uri().path() == "/order" {
                    let done = Response::builder().status(303).header("location", "/busy");
                    respond.send_response(done.body(()).unwrap(), true).unwrap();
                } else {
                    respond.send_reset(h2::Reason::REFUSED_STREAM);
                }
            }
        });
    }
}

#[tokio::test]
async fn a_post_is_not_repeated_when_the_stream_that_it_redirects_to_is_refused() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let addr = listener.local_addr().unwrap();
    tokio::spawn(serve(listener));
    let client = client_builder().http2_prior_knowledge().build().unwrap();
    let policy = policy("retry = { max_attempts = 3, base_delay = '1ms' }");
    for (path, expected) in [
        ("order", (1, Effect::Unknown)),
        ("busy", (3, Effect::NotApplied)),
    ] {
        let request = client
            .post(format!("http://{addr}/{path}"))
            .body("an order");
        let error = request.send_through(&policy).await.unwrap_err();
        assert_eq!((error.attempts(), error.effect()), expected, "{error:#}");
    }
}
