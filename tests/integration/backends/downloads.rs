//! Downloads from MinIO that are cut on their way.

use std::time::Duration;

use aws_sdk_s3::Client;
use aws_sdk_s3::presigning::PresigningConfig;
use aws_sdk_s3::types::{ChecksumAlgorithm, ChecksumMode};
use ballast_tests::{Fault, FaultProxy, Minio};
use object_store::ObjectStoreExt;
use tower_ballast::ServicePolicy;
use tower_ballast_clients::reqwest::SendThrough;

use crate::{content, policy};

const LENGTH: usize = 3_000_000;

fn resuming() -> ServicePolicy {
    policy(&["http.resume = true"])
}

async fn start() -> (Minio, FaultProxy, Client) {
    let minio = Minio::start();
    let proxy = FaultProxy::start(minio.addr());
    let s3 = crate::aws_sdk::client(&resuming(), &proxy);
    put(&s3, content(LENGTH)).await;
    (minio, proxy, s3)
}

async fn put(s3: &Client, bytes: Vec<u8>) {
    let put = s3.put_object().bucket(Minio::BUCKET).key("k");
    let put = put.checksum_algorithm(ChecksumAlgorithm::Crc32);
    put.body(bytes.into()).send().await.unwrap();
}

fn cut_after(proxy: &FaultProxy, lengths: &[usize]) {
    for length in lengths {
        proxy.once(b"GET /", Fault::CutBody(*length));
    }
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn the_sdk_reads_a_cut_object_whole_and_never_two_versions() {
    let (_minio, proxy, s3) = start().await;
    let get = || s3.get_object().bucket(Minio::BUCKET).key("k");

    cut_after(&proxy, &[1_000_000, 1_000_000]);
    let object = get().checksum_mode(ChecksumMode::Enabled).send().await;
    let object = object.unwrap();
    // So the SDK checks the joined bytes against it.
    assert!(object.checksum_crc32().is_some());
    assert!(object.body.collect().await.unwrap().to_vec() == content(LENGTH));
    assert_eq!(proxy.count_sent(b"GET /"), 3);
    assert_eq!(proxy.count_sent(b"if-range: \""), 2);

    // The SDK signs this header.
    cut_after(&proxy, &[300_000]);
    let part = get().range("bytes=1000-999999").send().await.unwrap();
    assert!(part.body.collect().await.unwrap().to_vec() == content(LENGTH)[1_000..1_000_000]);
    assert_eq!(proxy.count_sent(b"range: bytes=1000-999999"), 2);

    cut_after(&proxy, &[1_000_000]);
    let old = get().send().await.unwrap();
    put(&s3, vec![7; LENGTH]).await;
    assert!(old.body.collect().await.is_err());
    assert_eq!((proxy.count_sent(b"GET /"), proxy.struck().len()), (7, 4));
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn reqwest_reads_a_cut_object_whole_and_never_two_versions() {
    let (_minio, proxy, s3) = start().await;
    let valid = PresigningConfig::expires_in(Duration::from_secs(600)).unwrap();
    let get = s3.get_object().bucket(Minio::BUCKET).key("k");
    let link = get.presigned(valid).await.unwrap();
    #[allow(deprecated, reason = "ring builds without CMake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let (get, files) = (|| client.get(link.uri()), resuming());

    cut_after(&proxy, &[1_000_000, 1_000_000]);
    let response = get().send_through(&files).await.unwrap();
    assert_eq!(response.content_length(), Some(LENGTH as u64));
    assert!(response.bytes().await.unwrap() == content(LENGTH));
    assert_eq!(proxy.count_sent(b"if-range: \""), 2);
    assert_eq!(proxy.count_sent(b"range: bytes=0-"), 0);

    cut_after(&proxy, &[300_000]);
    let part = get().header("range", "bytes=1000-999999");
    let part = part.send_through(&files).await.unwrap().bytes().await;
    assert!(part.unwrap() == content(LENGTH)[1_000..1_000_000]);
    assert_eq!(proxy.count_sent(b"range: bytes=1000-999999"), 1);

    cut_after(&proxy, &[1_000_000]);
    let old = get().send_through(&files).await.unwrap();
    put(&s3, vec![7; LENGTH]).await;
    assert!(old.bytes().await.is_err());
    assert_eq!((proxy.count_sent(b"GET /"), proxy.struck().len()), (7, 4));
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn object_store_reads_a_cut_range_whole() {
    let (_minio, proxy, store) = crate::object_store::start(&resuming());
    let path = "k".into();
    store.put(&path, content(LENGTH).into()).await.unwrap();
    cut_after(&proxy, &[300_000]);
    let part = store.get_range(&path, 1_000..1_000_000).await.unwrap();
    assert!(part == content(LENGTH)[1_000..1_000_000]);
    assert_eq!((proxy.count_sent(b"GET /"), proxy.struck().len()), (2, 1));
}
