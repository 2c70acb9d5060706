use std::sync::Arc;

use ballast_tests::{Fault, example};
use tower_ballast_clients::publish::{Publisher, Release};

use crate::object_store::start;
use crate::{content, output_of, policy, stored};

fn release(id: &str) -> Release {
    Release::new(id)
        .bytes("one", id.to_owned())
        .bytes("two", id.to_owned())
}

async fn history(publisher: &Publisher) -> Vec<String> {
    let pointers = publisher.history().await.unwrap();
    pointers
        .iter()
        .map(|pointer| pointer.release().to_owned())
        .collect()
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn lost_replies_at_every_write_publish_once() {
    let (minio, proxy, store) = start(&policy(&[]));
    let publisher = Publisher::new(Arc::new(store), "out");
    for write in [
        "PUT /test/out/manifests",
        "PUT /test/out/releases",
        "POST /test/out/releases/v1/large?uploadId",
        "PUT /test/out/history",
    ] {
        proxy.once(write.as_bytes(), Fault::LoseReply);
    }
    let large = content(6 << 20);
    publisher
        .publish(&Release::new("v1").bytes("large", large.clone()))
        .await
        .unwrap();
    assert_eq!(proxy.struck().len(), 4);
    assert_eq!(history(&publisher).await, ["v1"]);
    assert!(stored(&minio, "out/releases/v1/large") == large);
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn a_failure_at_any_write_shows_nothing_and_a_retry_finishes() {
    let (_minio, proxy, store) = start(&policy(&["retry.max_attempts = 1"]));
    let publisher = Publisher::new(Arc::new(store), "out");
    publisher.publish(&release("v1")).await.unwrap();
    for write in ["manifests", "releases/v2/two", "history"] {
        proxy.once(format!("PUT /test/out/{write}").as_bytes(), Fault::Reset);
        publisher.publish(&release("v2")).await.unwrap_err();
        assert_eq!(history(&publisher).await, ["v1"]);
        // What is only staged cannot be made current by the back door.
        publisher.rollback("v1", "v2").await.unwrap_err();
    }
    publisher.publish(&release("v2")).await.unwrap();
    proxy.once(b"PUT /test/out/history", Fault::LoseReply);
    publisher.rollback("v2", "v1").await.unwrap();
    assert_eq!(history(&publisher).await, ["v1", "v2", "v1"]);
}

#[tokio::test]
#[ignore = "needs MinIO"]
async fn racing_writers_each_publish_once() {
    let (_minio, _proxy, store) = start(&policy(&[]));
    let publisher = Publisher::new(Arc::new(store), "out");
    let mut writers = tokio::task::JoinSet::new();
    for id in ["a", "b", "c", "a", "b", "c"] {
        let publisher = publisher.clone();
        writers.spawn(async move { publisher.publish(&release(id)).await.unwrap() });
    }
    writers.join_all().await;
    let mut history = history(&publisher).await;
    history.sort();
    assert_eq!(history, ["a", "b", "c"]);
}

#[test]
#[ignore = "needs MinIO"]
fn the_example_publishes_once_however_often_it_is_run() {
    let (minio, _proxy, _) = start(&policy(&[]));
    for _ in 0..2 {
        output_of(
            example("publish")
                .envs(minio.env())
                .args(["test", "v1", "LICENSE-MIT"]),
        );
    }
    let expected = [
        "history/000000000001.json",
        "manifests/v1.json",
        "releases/v1/LICENSE-MIT",
    ];
    assert_eq!(minio.keys(), expected.map(|key| format!("published/{key}")));
}
