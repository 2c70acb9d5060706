//! The status page in a browser, and staged incidents.

use std::io;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use axum::Router;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::IntoResponse;
use ballast_tests::{Postgres, ballast, repo_root};
use tower_ballast::Policies;
use tower_ballast::http::Admin;

const MARKUP: &str = "<img src=x onerror=\"document.title='run'\"></table>&amp;";

/// The page as it stands after five seconds of the browser's virtual time.
async fn browse(url: String) -> String {
    let profile = tempfile::tempdir().unwrap();
    let mut chromium = Command::new("chromium");
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--virtual-time-budget=5000",
        "--dump-dom",
    ]);
    chromium.args(
        rustix::process::geteuid()
            .is_root()
            .then_some("--no-sandbox"),
    );
    chromium
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .arg(url);
    let output = tokio::task::spawn_blocking(move || chromium.output()).await;
    let output = output.unwrap().expect("chromium is on PATH");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_page_refreshes_itself_keeps_names_as_text_and_says_when_it_is_stale() {
    let policies = Policies::parse("api", "retry.enabled = false").unwrap();
    let api = policies.service("api").unwrap();
    let state = Arc::new((AtomicUsize::new(0), AtomicBool::new(false)));
    let seen = state.clone();
    // Trouble begins only after the page has been loaded.
    let stage = move |request: Request, next: Next| {
        let (api, state) = (api.clone(), state.clone());
        async move {
            let (requests, is_down) = &*state;
            assert_eq!(request.uri(), "/ops", "the page needs no other file");
            if requests.fetch_add(1, Ordering::SeqCst) == 0 {
                return next.run(request).await;
            }
            if is_down.load(Ordering::SeqCst) {
                return http::StatusCode::BAD_GATEWAY.into_response();
            }
            for _ in 0..3 {
                let reset =
                    || async { Err::<(), _>(io::Error::from(io::ErrorKind::ConnectionReset)) };
                api.call().node(MARKUP).run(reset).await.unwrap_err();
            }
            next.run(request).await
        }
    };
    let app = Router::new().nest("/ops", Admin::new(&policies).router());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/ops", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app.layer(from_fn(stage))).into_future());

    let page = browse(url.clone()).await;
    assert!(
        page.contains("things are wrong - ballast</title>"),
        "{page}"
    );
    assert!(page.contains("broken connections") && page.contains(r#"class="failed" d="M"#));
    assert!(page.contains("&lt;img src=x") && page.contains("&amp;amp;") && !page.contains("<img"));
    assert!(!page.contains("<p id=\"stale\" role=\"alert\">"));

    seen.0.store(0, Ordering::SeqCst);
    seen.1.store(true, Ordering::SeqCst);
    let page = browse(url).await;
    assert!(
        page.contains("<p id=\"stale\" role=\"alert\">The program does not answer."),
        "{page}"
    );
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_status_names_the_cause_of_each_staged_incident() {
    let postgres = Postgres::start();
    let mut script = Command::new("python3");
    script.arg(repo_root().join("tests/incidents.py"));
    script.arg(ballast().get_program()).arg(postgres.url());
    let output = script.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
