use aws_sdk_s3::Client;
use aws_sdk_s3::config::{BehaviorVersion, Credentials, Region, RequestChecksumCalculation};
use aws_sdk_s3::error::ProvideErrorMetadata;
use aws_sdk_s3::primitives::ByteStream;
use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};
use ballast_tests::{Fault, FaultProxy, Minio, Nginx, example, wait_until};
use tower_ballast::ServicePolicy;
use tower_ballast_clients::storage::{Connector, MaybeOwnWrite};

use crate::{content, output_of, patient, policy, stored};

const BUCKET: &str = Minio::BUCKET;

fn client(policy: &ServicePolicy, proxy: &FaultProxy) -> Client {
    let config = aws_sdk_s3::Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .credentials_provider(Credentials::new(
            Minio::ACCESS_KEY,
            Minio::SECRET_KEY,
            None,
            None,
            "test",
        ))
        .region(Region::new(Minio::REGION))
        .endpoint_url(proxy.http_url())
        .force_path_style(true);
    Client::from_conf(Connector::new(policy).aws_sdk(config).build())
}

fn start() -> (Minio, FaultProxy, Client) {
    let minio = Minio::start();
    let proxy = FaultProxy::start(minio.addr());
    let s3 = client(&policy(&[]), &proxy);
    (minio, proxy, s3)
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn attempts_do_not_multiply() {
    let (_minio, proxy, s3) = start();
    proxy.share_of_connections(1.0, 0, b"", &[Fault::Reset]);
    s3.list_objects_v2()
        .bucket(BUCKET)
        .send()
        .await
        .unwrap_err();
    assert_eq!(proxy.count_sent(b"GET /"), 5);
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_file_over_the_replay_limit_is_sent_again_with_a_valid_signature() {
    let (minio, proxy, _) = start();
    let signing = client(&policy(&["http.replay_limit = '64KiB'"]), &proxy);
    // With no checksum the SDK signs no chunks, as over HTTPS, and the file itself is reopened.
    let config = signing.config().to_builder();
    let config = config.request_checksum_calculation(RequestChecksumCalculation::WhenRequired);
    let (file, bytes) = (tempfile::NamedTempFile::new().unwrap(), content(3 << 20));
    std::fs::write(&file, &bytes).unwrap();

    for (key, s3) in [
        ("signed", signing.clone()),
        ("plain", Client::from_conf(config.build())),
    ] {
        proxy.once(b"PUT /", Fault::LoseReply);
        proxy.once(b"PUT /", Fault::Reset);
        let body = ByteStream::from_path(&file).await.unwrap();
        s3.put_object()
            .bucket(BUCKET)
            .key(key)
            .body(body)
            .send()
            .await
            .unwrap();
        assert!(stored(&minio, key) == bytes);
    }
    assert_eq!(proxy.count_sent(b"PUT /test"), 6);
    assert_eq!(proxy.count_sent(b"STREAMING-AWS4"), 3);
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn each_multipart_call_is_retried() {
    let (minio, proxy, s3) = start();
    proxy.once(b"POST /", Fault::LoseReply);
    let upload = s3
        .create_multipart_upload()
        .bucket(BUCKET)
        .key("k")
        .send()
        .await
        .unwrap();
    let id = upload.upload_id().unwrap();

    proxy.once(b"PUT /", Fault::LoseReply);
    let part = s3
        .upload_part()
        .bucket(BUCKET)
        .key("k")
        .upload_id(id)
        .part_number(1);
    let part = part.body(content(1000).into()).send().await.unwrap();

    proxy.once(b"POST /", Fault::Reset);
    let part = CompletedPart::builder()
        .part_number(1)
        .set_e_tag(part.e_tag)
        .build();
    let parts = CompletedMultipartUpload::builder().parts(part).build();
    let complete = s3
        .complete_multipart_upload()
        .bucket(BUCKET)
        .key("k")
        .upload_id(id);
    complete.multipart_upload(parts).send().await.unwrap();

    assert_eq!(proxy.struck().len(), 3);
    assert_eq!(stored(&minio, "k"), content(1000));
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_cut_listing_is_retried() {
    let (minio, proxy, s3) = start();
    minio.s3("/k", &["-X", "PUT", "-d", "x"]).unwrap();
    proxy.once(b"GET /", Fault::CutBody(120));
    let listing = s3.list_objects_v2().bucket(BUCKET).send().await.unwrap();
    assert_eq!(listing.contents()[0].key(), Some("k"));
    assert_eq!(proxy.count_sent(b"GET /"), 2);
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_412_after_our_own_lost_write_is_reported_as_possibly_ours() {
    let (minio, proxy, s3) = start();
    let create = |text: &'static str| {
        let put = s3.put_object().bucket(BUCKET).key("k").if_none_match("*");
        put.body(ByteStream::from_static(text.as_bytes())).send()
    };
    proxy.once(b"PUT /", Fault::LoseReply);
    let ours = create("first").await.unwrap_err();
    assert_eq!(MaybeOwnWrite::find(&ours).unwrap().report().attempts(), 2);

    let plain = create("second").await.unwrap_err();
    assert!(MaybeOwnWrite::find(&plain).is_none());
    assert_eq!(plain.code(), Some("PreconditionFailed"));
    assert_eq!(stored(&minio, "k"), b"first");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MinIO"]
async fn a_write_outlasts_a_restart() {
    let (mut minio, proxy, _) = start();
    let s3 = client(&patient(), &proxy);
    let put = |key| {
        s3.put_object()
            .bucket(BUCKET)
            .key(key)
            .body(content(10).into())
            .send()
    };
    put("before").await.unwrap();
    minio.stop();
    let seen = proxy.connections();
    let during = tokio::spawn(put("during"));
    wait_until("an attempt has failed", || proxy.connections() > seen + 1);
    minio.restart();
    during.await.unwrap().unwrap();
    assert_eq!(minio.keys(), ["before", "during"]);
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn the_error_code_decides_what_is_retried_whatever_the_status() {
    for (status, code, attempts) in [
        (503, "SlowDown", 5),
        (503, "SlowDownWrite", 5),
        (400, "RequestTimeout", 5),
        (200, "InternalError", 5),
        (403, "AccessDenied", 1),
        (501, "NotImplemented", 1),
    ] {
        let body = format!("<Error><Code>{code}</Code><Message>m</Message></Error>");
        let nginx = Nginx::start(&format!(
            "default_type application/xml; return {status} '{body}';"
        ));
        let proxy = FaultProxy::start(nginx.addr());
        let copy = client(&policy(&[]), &proxy)
            .copy_object()
            .bucket(BUCKET)
            .key("to");
        let error = copy.copy_source("test/from").send().await.unwrap_err();
        assert_eq!(
            (error.code(), proxy.count_sent(b"PUT /")),
            (Some(code), attempts)
        );
    }
}

#[test]
#[ignore = "needs MinIO"]
fn the_example_uploads_a_file() {
    let minio = Minio::start();
    output_of(
        example("s3")
            .envs(minio.env())
            .args([BUCKET, "LICENSE-MIT"]),
    );
    assert_eq!(minio.keys(), ["LICENSE-MIT"]);
}
