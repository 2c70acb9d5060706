//! What reqwest may do unseen, and what a user can declare of it.

use std::sync::{Arc, Mutex};

use axum::Router;
use ballast_tests::free_addr;
use http::{HeaderMap, StatusCode};
use tokio::net::TcpListener;
use tower_ballast::ErrorKind;
use tower_ballast::governance::Declaration;
use tower_ballast_clients::reqwest::{Ballast, SendThrough};

use crate::nginx::QUICK;
use crate::{client, client_builder, policy};

type Seen = Arc<Mutex<Vec<HeaderMap>>>;

/// The address of a server that always answers `status`, and the headers of its requests.
pub(crate) async fn server(status: StatusCode) -> (String, Seen) {
    let (listener, seen) = (
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
        Seen::default(),
    );
    let (address, notes) = (listener.local_addr().unwrap(), seen.clone());
    let app = Router::new().fallback(async move |headers: HeaderMap| {
        notes.lock().unwrap().push(headers);
        status
    });
    tokio::spawn(axum::serve(listener, app).into_future());
    (address.to_string(), seen)
}

fn client_with(name: &'static str, value: &str) -> reqwest::Client {
    let mut headers = HeaderMap::new();
    headers.insert(name, value.parse().unwrap());
    client_builder().default_headers(headers).build().unwrap()
}

#[tokio::test]
async fn a_fallback_is_skipped_until_the_client_is_said_to_add_no_headers() {
    let (other, seen) = server(StatusCode::OK).await;
    let api = policy(&format!(
        "{QUICK}fallback = [{{ urls = 'http://{other}' }}]"
    ));
    let dead = format!("http://{}", free_addr());

    let hidden = client_with("authorization", "Bearer first").get(&dead);
    assert!(hidden.send_through(&api).await.is_err());
    assert!(seen.lock().unwrap().is_empty());

    let declared = Ballast::new(&api).without_default_headers();
    let request = client().get(&dead).bearer_auth("first");
    assert_eq!(declared.send(request).await.unwrap().status(), 200);
    assert!(!seen.lock().unwrap()[0].contains_key("authorization"));
}

#[tokio::test]
async fn a_generated_key_never_replaces_the_clients_own() {
    let (address, seen) = server(StatusCode::INTERNAL_SERVER_ERROR).await;
    let api =
        policy("retry = { max_attempts = 3, base_delay = '1ms', upstream_honors_key = true }");
    let url = format!("http://{address}");
    let keys = || {
        let requests = std::mem::take(&mut *seen.lock().unwrap());
        Vec::from_iter(requests.iter().map(|it| it["idempotency-key"].clone()))
    };

    let hidden = client_with("idempotency-key", "order-17").post(&url);
    hidden.send_through(&api).await.unwrap();
    assert_eq!(keys(), ["order-17"]);

    let declared = Ballast::new(&api).without_default_headers();
    declared.send(client().post(&url)).await.unwrap();
    let generated = keys();
    assert_eq!(generated, vec![generated[0].clone(); 3]);
}

#[tokio::test]
async fn a_restricted_dataset_is_sent_only_by_a_client_that_follows_no_redirects() {
    let (listed, seen) = server(StatusCode::OK).await;
    let api = policy(&format!(
        "governance = {{ audit = 'none', restricted = ['sites -> {listed}'] }}"
    ));
    let (url, dataset) = (format!("http://{listed}"), |name| {
        Declaration::new().dataset(name)
    });
    let send = |name| {
        client()
            .post(&url)
            .send_through(&api)
            .extension(dataset(name))
    };

    let error = send("sites").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Denied);
    assert!(error.to_string().contains("without_redirects"), "{error}");
    assert!(seen.lock().unwrap().is_empty());
    send("weather").await.unwrap();

    let direct = client_builder().redirect(reqwest::redirect::Policy::none());
    let request = direct.build().unwrap().post(&url);
    let declared = Ballast::new(&api).without_redirects().send(request);
    declared.extension(dataset("sites")).await.unwrap();
}
