//! Signed requests that the stack sends elsewhere or later, and the credentials behind them.

use std::time::Duration;

use axum::{Json, Router};
use ballast_tests::{Fault, FaultProxy, Minio};
use object_store::ObjectStoreExt;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use tower_ballast_clients::storage::Connector;

use crate::{content, policy};

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_replica_accepts_the_signature() {
    let minio = Minio::start();
    let named = FaultProxy::start(minio.addr());
    let policy = policy(&[&format!("endpoints.urls = ['http://{}']", minio.addr())]);
    let s3 = crate::aws_sdk::client(&policy, &named);
    let put = s3.put_object().bucket(Minio::BUCKET).key("k");
    put.body(content(9).into()).send().await.unwrap();
    let store = crate::object_store::builder(&policy, &named).with_allow_http(true);
    let object = store.build().unwrap().get(&"k".into()).await.unwrap();
    assert_eq!(object.bytes().await.unwrap(), content(9));
    assert_eq!(named.connections(), 0);
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_late_resume_is_signed_again() {
    const KEY: &str = "a b/ü+c";
    let policy = policy(&["http.resume = true", "timeout.idle = '1h'"]);
    let (_minio, proxy, store) = crate::object_store::start(&policy);
    let path = object_store::path::Path::parse(KEY).unwrap();
    store.put(&path, content(3_000_000).into()).await.unwrap();
    let s3 = crate::aws_sdk::client(&policy, &proxy);
    proxy.once(b"GET /", Fault::CutBody(1_000_000));
    let by_store = store.get(&path).await.unwrap();
    proxy.once(b"GET /", Fault::CutBody(1_000_000));
    let by_sdk = s3
        .get_object()
        .bucket(Minio::BUCKET)
        .key(KEY)
        .send()
        .await
        .unwrap();

    // A signature is dated by the system's clock, in seconds.
    let signed_by = jiff::Timestamp::now().as_second();
    ballast_tests::wait_until("a new second", || {
        jiff::Timestamp::now().as_second() > signed_by
    });
    tokio::time::pause();
    tokio::time::advance(Duration::from_mins(20)).await;
    tokio::time::resume();
    assert!(by_store.bytes().await.unwrap() == content(3_000_000));
    assert!(by_sdk.body.collect().await.unwrap().to_vec() == content(3_000_000));
    let later = (signed_by + 1..=jiff::Timestamp::now().as_second()).map(|second| {
        let date = jiff::Timestamp::from_second(second).unwrap();
        proxy.count_sent(
            date.strftime("x-amz-date: %Y%m%dT%H%M%SZ")
                .to_string()
                .as_bytes(),
        )
    });
    assert_eq!(later.sum::<usize>(), 2);
}

async fn serve(router: Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

#[tokio::test]
async fn credentials_are_fetched_from_their_own_server_and_not_from_a_replica() {
    let credentials = serde_json::json!({
        "AccessKeyId": "key", "SecretAccessKey": "secret", "Token": "t", "Expiration": "2999-01-01T00:00:00Z",
    });
    let agent = serve(Router::new().fallback(async move || Json(credentials.clone()))).await;
    let replica = serve(Router::new().fallback(async || [("etag", "\"e\"")])).await;
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, "token").unwrap();
    let builder = AmazonS3Builder::new()
        .with_endpoint(&replica)
        .with_allow_http(true)
        .with_bucket_name("b")
        .with_metadata_endpoint(&agent);
    let of_a_pod = builder
        .clone()
        .with_config(AmazonS3ConfigKey::ContainerCredentialsFullUri, &agent)
        .with_config(
            AmazonS3ConfigKey::ContainerAuthorizationTokenFile,
            token.path().to_str().unwrap(),
        );
    let connector = Connector::new(&policy(&[&format!("endpoints.urls = ['{replica}']")]));
    let store = connector.s3(of_a_pod).build().unwrap();
    store.put(&"k".into(), "data".into()).await.unwrap();
}
