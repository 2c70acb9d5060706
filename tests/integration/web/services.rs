//! reqwest's client as a tower service, and its errors in a closure.

use std::time::Duration;

use http::StatusCode;
use tower::{ServiceBuilder, ServiceExt};
use tower_ballast::http::Http;
use tower_ballast::{Repeat, RetryLayer};
use tower_ballast_clients::reqwest::{Ballast, ReqwestLayer, classify};

use crate::declared::server;
use crate::nginx::QUICK;
use crate::{client, policy, report};

#[tokio::test]
async fn a_client_goes_in_a_service_builder_with_a_policy_or_by_hand() {
    let (address, seen) = server(StatusCode::INTERNAL_SERVER_ERROR).await;
    let with_policy = ServiceBuilder::new()
        .layer(Ballast::new(&policy(QUICK)))
        .service(client());
    let (http, short) = (Http::new(), Duration::from_millis(1));
    let layers = (
        RetryLayer::new(http.clone())
            .max_attempts(3)
            .backoff(short, short),
        http.adapter(),
    );
    let by_hand = ServiceBuilder::new()
        .layer(ReqwestLayer::new(layers))
        .service(client());
    for service in [with_policy.boxed_clone(), by_hand.boxed_clone()] {
        for (method, attempts) in [(http::Method::PUT, 3), (http::Method::POST, 1)] {
            let request = client()
                .request(method, format!("http://{address}"))
                .body("5");
            let response = service
                .clone()
                .oneshot(request.build().unwrap())
                .await
                .unwrap();
            assert_eq!(report(&response).attempts(), attempts);
        }
    }
    assert_eq!(seen.lock().unwrap().len(), 8);
}

#[tokio::test]
async fn a_status_that_a_closure_makes_an_error_is_classified_for_the_whole_service() {
    let api = policy(QUICK);
    api.clone().set_classifier(classify);
    for (status, repeat, attempts) in [
        (503, Repeat::Safe, 3),
        (429, Repeat::Never, 1),
        (404, Repeat::Safe, 1),
    ] {
        let (address, _) = server(StatusCode::from_u16(status).unwrap()).await;
        let get = async || {
            client()
                .get(format!("http://{address}"))
                .send()
                .await?
                .error_for_status()
        };
        let error = api.call().repeat(repeat).run(&get).await.unwrap_err();
        assert_eq!(error.failure().code(), format!("HTTP_{status}"));
        assert_eq!(error.attempts(), attempts);
    }
}
