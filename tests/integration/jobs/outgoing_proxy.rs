//! Inputs behind a site's outgoing proxy.

use std::sync::{Arc, Mutex};

use axum::{Router, extract::Request};
use http::{Method, StatusCode, header::HeaderName};
use tower_ballast::governance::Digest;

use crate::site::{Site, output};

/// It serves `data` for any URL, refuses every tunnel, and notes what it is asked.
async fn server() -> (String, Arc<Mutex<Vec<String>>>) {
    let asked = Arc::<Mutex<Vec<String>>>::default();
    let notes = asked.clone();
    let answer = async move |request: Request| {
        let has = |name| {
            request
                .headers()
                .contains_key(HeaderName::from_static(name))
        };
        let (method, uri, login) = (request.method(), request.uri(), has("proxy-authorization"));
        notes
            .lock()
            .unwrap()
            .push(format!("{method} {uri} {login}"));
        let is_served = method == Method::GET && has("user-agent");
        let status = if is_served {
            StatusCode::OK
        } else {
            StatusCode::FORBIDDEN
        };
        (
            status,
            [
                ("etag", "\"e\""),
                ("last-modified", "Sun, 06 Nov 1994 08:49:37 GMT"),
            ],
            "data",
        )
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
    (address, asked)
}

#[tokio::test]
async fn each_input_goes_the_way_that_the_variables_say() {
    let ((origin, direct), (proxy, proxied)) = (server().await, server().await);
    let digest = Digest::of("data").to_string().replace("sha256:", "");
    let (web, s3) = (format!("http://{origin}/d"), "s3://b/k".to_owned());
    for (uri, variable, no_proxy, asked) in [
        (&web, "http_proxy", "", format!("GET {web} true")),
        (&web, "http_proxy", "127.0.0.1", "GET /d false".into()),
        (&web, "https_proxy", "", "GET /d false".into()),
        (
            &s3,
            "HTTP_PROXY",
            "",
            format!("GET http://{origin}/b/k true"),
        ),
        (
            &s3,
            "AWS_PROXY_URL",
            "",
            format!("GET http://{origin}/b/k true"),
        ),
        (
            &format!("https://{origin}/d"),
            "https_proxy",
            "",
            format!("CONNECT {origin} true"),
        ),
    ] {
        let env = [
            (variable, format!("http://ann:secret@{proxy}")),
            ("no_proxy", no_proxy.into()),
            ("AWS_ENDPOINT_URL", format!("http://{origin}")),
            ("AWS_ACCESS_KEY_ID", "key".into()),
            ("AWS_SECRET_ACCESS_KEY", "secret".into()),
            ("BALLAST_WEB__RETRY__MAX_ATTEMPTS", "1".into()),
        ];
        let site = Site::new(None, &env).await;
        let input = format!("inputs.x = {{ uri = '{uri}', sha256 = '{digest}' }}");
        match site.run(&input, "cp in/x out/o").await {
            Ok(run) => assert_eq!(output(&run), "data"),
            Err(error) => assert!(
                uri.starts_with("https") && !error.to_string().contains("secret"),
                "{error}"
            ),
        }
        let seen = [&direct, &proxied].map(|notes| std::mem::take(&mut *notes.lock().unwrap()));
        assert_eq!(seen.concat(), [asked]);
    }
}
