use aws_sdk_s3::Client;
use aws_sdk_s3::config::{BehaviorVersion, Credentials, Region};
use aws_sdk_s3::error::ProvideErrorMetadata;
use aws_sdk_s3::primitives::ByteStream;
use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};
use ballast_tests::{Fault, FaultProxy, Minio, Nginx, example, wait_until};
use hyper_util::{client::legacy, rt::TokioExecutor};
use tower::ServiceExt;
use tower_ballast::ServicePolicy;
use tower_ballast::http::Body;
use tower_ballast_clients::storage::{Connector, MaybeOwnWrite};

use crate::{content, output_of, patient, policy, stored};

const BUCKET: &str = Minio::BUCKET;

pub(crate) fn client(policy: &ServicePolicy, proxy: &FaultProxy) -> Client {
    client_at(&Connector::new(policy), proxy.http_url())
}

fn client_at(connector: &Connector, endpoint: String) -> Client {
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
        .endpoint_url(endpoint)
        .force_path_style(true);
    Client::from_conf(connector.aws_sdk(config).build())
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
    let no_recording = policy(&["http.replay_limit = '64KiB'"]);
    let signing = client(&no_recording, &proxy);
    // For HTTPS the SDK signs no chunks, and the file itself is reopened. This client leaves out the
    // encryption, so that the proxy can see the requests.
    let unencrypted = legacy::Client::builder(TokioExecutor::new()).build_http();
    let unencrypted = unencrypted.map_request(|mut request: http::Request<Body>| {
        *request.uri_mut() = request
            .uri()
            .to_string()
            .replace("https:", "http:")
            .parse()
            .unwrap();
        request
    });
    let connector = Connector::with_client(&no_recording, unencrypted);
    let reopening = client_at(&connector, format!("https://{}", proxy.addr()));
    let (file, bytes) = (tempfile::NamedTempFile::new().unwrap(), content(3 << 20));
    std::fs::write(&file, &bytes).unwrap();

    for (key, s3) in [("signed", signing), ("reopened", reopening)] {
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
    assert_eq!(proxy.count_sent(b"STREAMING-UNSIGNED"), 3);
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
#[ignore = "needs MinIO and nginx"]
fn the_example_uploads_a_file_over_https_only_to_a_server_that_it_trusts() {
    let (minio, folder) = (Minio::start(), tempfile::tempdir().unwrap());
    let save = |name, pem: String| {
        let path = folder.path().join(name);
        std::fs::write(&path, pem).unwrap();
        path.display().to_string()
    };
    let [ours, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let (cert, key) = (
        save("cert", ours.cert.pem()),
        save("key", ours.signing_key.serialize_pem()),
    );
    let (tls, upstream) = (ballast_tests::free_addr(), minio.http_url());
    let _nginx = Nginx::start(&format!(
        "listen {tls} ssl; ssl_certificate {cert}; ssl_certificate_key {key};
         location / {{ proxy_pass {upstream}; proxy_set_header Host $http_host; }}"
    ));
    let mut upload = example("s3");
    upload
        .current_dir(ballast_tests::repo_root())
        .args([BUCKET, "LICENSE-MIT"]);
    upload
        .envs(minio.env())
        .env("AWS_ENDPOINT_URL", format!("https://{tls}"));

    let refused = upload
        .env("SSL_CERT_FILE", save("other", other.cert.pem()))
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&refused.stderr).contains("TlsError"),
        "{refused:?}"
    );
    output_of(upload.env("SSL_CERT_FILE", cert));
    assert_eq!(minio.keys(), ["LICENSE-MIT"]);
}
