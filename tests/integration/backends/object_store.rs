use ballast_tests::{Fault, FaultProxy, Minio, Nginx, wait_until};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::{ClientOptions, ObjectStore, ObjectStoreExt, PutMode};
use tower_ballast::ServicePolicy;
use tower_ballast_clients::storage::{Connector, MaybeOwnWrite};

use crate::{content, patient, policy, stored};

pub(crate) fn builder(policy: &ServicePolicy, proxy: &FaultProxy) -> AmazonS3Builder {
    let builder = AmazonS3Builder::new()
        .with_endpoint(proxy.http_url())
        .with_bucket_name(Minio::BUCKET)
        .with_region(Minio::REGION)
        .with_access_key_id(Minio::ACCESS_KEY)
        .with_secret_access_key(Minio::SECRET_KEY);
    Connector::new(policy).s3(builder)
}

pub(crate) fn start(policy: &ServicePolicy) -> (Minio, FaultProxy, AmazonS3) {
    let minio = Minio::start();
    let proxy = FaultProxy::start(minio.addr());
    let store = builder(policy, &proxy)
        .with_allow_http(true)
        .build()
        .unwrap();
    (minio, proxy, store)
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn attempts_do_not_multiply_and_a_partial_listing_is_retried() {
    // The second is whole as far as HTTP can tell.
    for reply in [
        "503 ''",
        "200 '<ListBucketResult><IsTruncated>false</IsTruncated>'",
    ] {
        let nginx = Nginx::start(&format!("default_type application/xml; return {reply};"));
        let proxy = FaultProxy::start(nginx.addr());
        let store = builder(&policy(&[]), &proxy)
            .with_allow_http(true)
            .build()
            .unwrap();
        store.list_with_delimiter(None).await.unwrap_err();
        assert_eq!(proxy.count_sent(b"GET /"), 5, "{reply}");
    }
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_copy_that_keeps_failing_under_200_is_an_error() {
    for (body, settings) in [
        ("<Error><Code>ServiceUnavailable</Code></Error>", &[][..]),
        ("<Error><Code>AccessDenied</Code></Error>", &[][..]),
        (" ", &["retry.enabled = false"][..]),
    ] {
        let nginx = Nginx::start(&format!("return 200 '{body}';"));
        let proxy = FaultProxy::start(nginx.addr());
        let store = builder(&policy(settings), &proxy).with_allow_http(true);
        let store = store.build().unwrap();
        let copied = store.copy(&"from".into(), &"to".into()).await;
        assert!(copied.is_err(), "{body:?}");
    }
}

#[tokio::test]
async fn plain_http_is_refused_unless_it_is_allowed() {
    let proxy = FaultProxy::start(ballast_tests::free_addr());
    let store = builder(&policy(&[]), &proxy).build().unwrap();
    let error = store.head(&"k".into()).await.unwrap_err();
    assert!(error.to_string().contains("allow_http"), "{error}");
    assert_eq!(proxy.connections(), 0);
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_multipart_upload_and_a_small_download_survive_broken_connections() {
    let (minio, proxy, store) = start(&policy(&[
        "http.buffer_limit = '1MiB'",
        "http.replay_limit = '1KiB'",
    ]));
    proxy.once(b"POST /", Fault::CutBody(30));
    proxy.once(b"PUT /", Fault::LoseReply);
    proxy.once(b"POST /", Fault::Reset);
    proxy.once(b"GET /", Fault::CutBody(500));
    let mut upload = store.put_multipart(&"k".into()).await.unwrap();
    upload.put_part(content(100_000).into()).await.unwrap();
    upload.complete().await.unwrap();
    let read = store.get(&"k".into()).await.unwrap().bytes().await.unwrap();
    assert!(read == content(100_000) && read == stored(&minio, "k"));
    assert_eq!(proxy.struck().len(), 4);
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_refusal_after_our_own_lost_write_is_reported_as_possibly_ours() {
    let (minio, proxy, store) = start(&policy(&[]));
    let path = "created".into();
    let create = || store.put_opts(&path, "x".into(), PutMode::Create.into());
    proxy.once(b"PUT /", Fault::LoseReply);
    assert!(MaybeOwnWrite::find(&create().await.unwrap_err()).is_some());
    assert!(matches!(
        create().await,
        Err(object_store::Error::AlreadyExists { .. })
    ));

    let mut upload = store.put_multipart(&"multipart".into()).await.unwrap();
    upload.put_part("x".into()).await.unwrap();
    proxy.once(b"POST /", Fault::LoseReply);
    assert!(MaybeOwnWrite::find(&upload.complete().await.unwrap_err()).is_some());
    assert_eq!(minio.keys(), ["created", "multipart"]);
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_conflict_with_our_own_unfinished_write_is_reported_as_possibly_ours() {
    let nginx =
        Nginx::start("return 409 '<Error><Code>ConditionalRequestConflict</Code></Error>';");
    let proxy = FaultProxy::start(nginx.addr());
    let store = builder(&policy(&[]), &proxy).with_allow_http(true);
    let (store, path) = (store.build().unwrap(), "k".into());
    let create = || store.put_opts(&path, "x".into(), PutMode::Create.into());
    proxy.once(b"PUT /", Fault::LoseReply);
    assert!(MaybeOwnWrite::find(&create().await.unwrap_err()).is_some());
    assert!(MaybeOwnWrite::find(&create().await.unwrap_err()).is_none());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MinIO"]
async fn a_multipart_upload_outlasts_a_restart() {
    let (mut minio, proxy, store) = start(&patient());
    let mut upload = store.put_multipart(&"k".into()).await.unwrap();
    minio.stop();
    let seen = proxy.connections();
    let part = tokio::spawn(upload.put_part("x".into()));
    wait_until("an attempt has failed", || proxy.connections() > seen + 1);
    minio.restart();
    part.await.unwrap().unwrap();
    upload.complete().await.unwrap();
    assert_eq!(stored(&minio, "k"), b"x");
}

/// This shows that the GCS client is wired up, and nothing about GCS: the server is a public MinIO
/// bucket, which takes the same unsigned XML requests.
#[tokio::test]
#[ignore = "needs MinIO"]
async fn the_gcs_client_goes_through_the_stack() {
    let (minio, proxy, _) = start(&policy(&[]));
    let public = r#"{"Version":"2012-10-17","Statement":[{"Effect":"Allow","Principal":"*",
        "Action":["s3:GetObject","s3:PutObject"],"Resource":"arn:aws:s3:::test/*"}]}"#;
    minio.s3("?policy=", &["-X", "PUT", "-d", public]).unwrap();
    let builder = GoogleCloudStorageBuilder::new()
        .with_base_url(&proxy.http_url())
        .with_bucket_name(Minio::BUCKET)
        .with_bearer_token("unused")
        .with_skip_signature(true)
        .with_client_options(ClientOptions::new().with_allow_http(true));
    let store = Connector::new(&policy(&[])).gcs(builder).build().unwrap();

    proxy.once(b"PUT /", Fault::LoseReply);
    store.put(&"k".into(), "x".into()).await.unwrap();
    assert_eq!(
        (stored(&minio, "k"), proxy.count_sent(b"PUT /")),
        (b"x".to_vec(), 2)
    );
}
